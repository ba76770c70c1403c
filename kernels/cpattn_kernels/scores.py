"""The options that shape attention scores.

Every tensor option has the axes of `q`, `[batch, query rows, heads, ...]`, with 1 where it broadcasts.
So a strategy slices and moves them all alike, without knowing what they mean.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .fp8 import Fp8

# A bias below this hides its pair, as -inf does. Beside so large a score, `lse` would round away the logarithm of
# the number of keys, and backward's weights `exp(score - lse)` would no longer sum to 1.
LEAST_BIAS = {torch.float32: -(2.0**17), torch.float64: -(2.0**46)}  # by the dtype of the scores


class Dense(NamedTuple):
    """A value per query and key: `[batch, query rows, heads, all keys in natural order]`."""

    values: Tensor
    grad: Tensor | None = None  # like `values`; backward adds to it
    rows: Tensor | None = None  # each query's row in `values`, where runs of queries share one


class UpProjection(NamedTuple):
    """What makes keys and values from a latent. See `latent.py`."""

    weight: Tensor  # `[heads, a key's plain part and then the value, the latent's width]`
    v_dim: int
    grad: Tensor | None = None  # like `weight`; backward adds to it

    def for_heads(self, heads: slice) -> UpProjection:
        return UpProjection(self.weight[heads], self.v_dim, None if self.grad is None else self.grad[heads])


def _heads(x: Any, heads: slice) -> Any:
    return x if x is None or x.shape[2] == 1 else x[:, :, heads]


@dataclass(frozen=True)
class Scores:
    """A score is `scale * q.k`, then capped, then less ALiBi's penalty, plus the bias."""

    scale: float
    softcap: float | None = None
    slopes: Tensor | None = None  # ALiBi's, `[batch, 1, heads, 1]`
    diagonal: Tensor | None = None  # the key from which ALiBi measures, `[batch, all queries]`; None is the query
    bias: Dense | None = None
    visible: Dense | None = None
    dropout_p: float = 0.0
    seed: Tensor | None = None
    first_head: int = 0  # the global index of the tensors' head 0
    max_logit: Tensor | None = None  # `[1, 1, heads, 1]`; forward raises it to the largest score
    fp8: Fp8 | None = None
    up: UpProjection | None = None

    def out_dim(self, v: Tensor) -> int:
        return v.shape[3] if self.up is None else self.up.v_dim

    @cached_property
    def dense(self) -> dict[str, Dense]:
        """The options that belong to the query rows, and go where those go."""
        return {name: option for name, option in vars(self).items() if isinstance(option, Dense)}

    @cached_property
    def has_terms(self) -> bool:
        """Whether anything is added to the scores, pair by pair."""
        return self.slopes is not None or bool(self.dense)

    def for_heads(self, heads: slice) -> Scores:
        changes: dict[str, Any] = {name: _heads(getattr(self, name), heads) for name in ("slopes", "max_logit")}
        for name, (values, grad, rows) in self.dense.items():
            changes[name] = Dense(_heads(values, heads), _heads(grad, heads), rows)
        if self.up is not None:
            changes["up"] = self.up.for_heads(heads)
        return replace(self, first_head=self.first_head + heads.start, **changes)
