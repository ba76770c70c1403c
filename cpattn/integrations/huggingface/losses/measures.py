"""What a token's logits are reduced to. With `p` the model's distribution and `t` a teacher's:

    entropy        H(p) = -sum p log p
    divergence     beta KL(t || m) + (1 - beta) KL(p || m),   where m = beta t + (1 - beta) p

That is the generalised Jensen-Shannon divergence of https://arxiv.org/abs/2306.13649. At the ends of its range it would
vanish. There it is replaced, as in TRL: by KL(t || p) for `beta = 0`, and by KL(p || t) for `beta = 1`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cpattn_kernels.merge import accum_dtype


def _weighted_sum(log_weights: Tensor, values: Tensor) -> Tensor:
    """A token that cannot occur adds nothing, whatever its value is."""
    return (log_weights.exp() * values.where(log_weights > -math.inf, 0)).sum(-1, keepdim=True)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return _weighted_sum(first, first - second)


def _divergence(own: Tensor, teachers: Tensor, beta: float) -> Tensor:
    if beta == 0:
        return _kl(teachers, own)
    if beta == 1:
        return _kl(own, teachers)
    lowest = torch.finfo(own.dtype).min  # between two infinities, `logaddexp` has no gradient
    mixture = torch.logaddexp(own.clamp(min=lowest) + math.log1p(-beta), teachers + math.log(beta))
    return beta * _kl(teachers, mixture) + (1 - beta) * _kl(own, mixture)


class Measure(NamedTuple):
    temperature: float = 1.0
    with_entropy: bool = False
    beta: float = 1.0

    @property
    def width(self) -> int:
        return 1 + self.with_entropy

    def _log_probs(self, logits: Tensor) -> Tensor:
        logits = logits.to(accum_dtype(logits.dtype))
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)

    def of(self, logits: Tensor, labels: Tensor, teacher_logits: Tensor | None = None) -> Tensor:
        """`labels` has the axes of `logits`, with any number of labels in place of the vocabulary.

        The result has one more axis, of `width` numbers: the label's log-probability, or with a teacher the divergence;
        and then the entropy.
        """
        own = self._log_probs(logits)
        if teacher_logits is None:
            found = [own.gather(-1, labels)]
        else:
            found = [_divergence(own, self._log_probs(teacher_logits).to(own.dtype), self.beta)]
        if self.with_entropy:
            found.append(-_weighted_sum(own, own))
        return torch.stack([x.expand(labels.shape) for x in found], dim=-1)
