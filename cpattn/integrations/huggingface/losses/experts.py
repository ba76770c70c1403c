"""The balancing loss of a mixture of experts, from sums over the ranks.

    loss = experts * sum over experts of (share of the tokens that choose it) * (its mean probability)

The models call a function of their own file for it. During a call whose router logits are deferred, a stand-in
replaces that function.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.runtime.uploads import upload

from ....utils.torch_state import untraced
from .. import internals, patches
from ..batch.shard import current_shard
from ..batch.whole import WholeCall
from . import deferred


def _terms(layers: Sequence[Tensor], top_k: int, real: Tensor | None) -> Tensor:
    """`[tokens, 3, experts]`, summed over the layers: whether a token chooses each, its probability, and 1."""
    summed = layers[0].new_zeros(layers[0].shape[:-1].numel(), layers[0].shape[-1], dtype=torch.float32)
    counts = torch.zeros_like(summed)
    for logits in layers:
        probabilities = logits.flatten(0, -2).softmax(1)
        chosen = probabilities.topk(top_k).indices
        counts.scatter_add_(1, chosen, torch.ones_like(chosen, dtype=torch.float32))
        summed = summed + probabilities.float()
    terms = torch.stack([counts, summed, torch.full_like(counts, len(layers))], dim=1)
    return terms if real is None else terms * real.reshape(-1, 1, 1)


def _loss(sums: Tensor) -> Tensor:
    counts, probabilities, tokens = sums
    return len(counts) * (counts / tokens * probabilities / tokens).sum()


class _BalancingLoss(patches.StandIn):
    @untraced
    def __call__(self, gate_logits: Any, *arguments: Any, **keywords: Any) -> Any:
        is_deferred = isinstance(gate_logits, tuple) and gate_logits and all(map(deferred.may_bypass, gate_logits))
        function = self._over_ranks if is_deferred and isinstance(current_shard(), WholeCall) else self.__wrapped__
        return function(gate_logits, *arguments, **keywords)

    def _over_ranks(
        self, logits: Sequence[Any], num_experts: Any = None, top_k: int = 2, attention_mask: Tensor | None = None
    ) -> Tensor:
        call: Any = current_shard()
        shard, placement = call.shard, call.shard.placement
        counted = np.ones_like(shard.kept) if attention_mask is None else shard.structure.on_host.of(attention_mask) > 0
        shard.note_use(counted)
        real = placement.take(upload(counted, placement.device))
        terms = _terms([deferred.own_part(each) for each in logits], top_k, real)
        return _loss(placement.total(terms.unflatten(0, placement.held_shape)))


@cache
def _has_the_formula(function: Callable[..., Any]) -> bool:
    layers = tuple(torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0), device="cpu"))
    masks = None, torch.tensor([[1, 1, 0], [1, 1, 1]], device="cpu")
    try:
        return all(
            torch.allclose(function(layers, 4, 2, real), _loss(_terms(layers, 2, real).sum(0))) for real in masks
        )
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False


@untraced
def standing_in(files: Sequence[str]) -> AbstractContextManager[None]:
    """For the function in the first of these Python modules that has it, unless it has another formula."""
    name = internals.BALANCING_LOSS
    file = next((file for file in files if file in sys.modules and name in vars(sys.modules[file])), None)
    if file is None or not _has_the_formula(patches.unpatched(file, name)):
        return nullcontext()
    return patches.patched(file, name, _BalancingLoss)
