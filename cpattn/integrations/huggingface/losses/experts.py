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

import torch
from torch import Tensor

from ....utils.torch_state import untraced
from .. import internals, patches
from ..batch.shard import current_shard
from ..batch.whole import WholeCall
from . import deferred


def _sums(layers: Sequence[Tensor], top_k: int, real: Tensor | None) -> Tensor:
    """`[3, experts]`: how many tokens choose each, the sum of its probabilities, and the number of tokens."""
    total = []
    for logits in layers:
        probabilities = logits.flatten(0, -2).softmax(1)
        weights = torch.ones(len(probabilities), device=logits.device) if real is None else real.flatten().float()
        chosen = probabilities.topk(top_k).indices.flatten()
        counts = weights.new_zeros(logits.shape[-1]).index_add_(0, chosen, weights.repeat_interleave(top_k))
        summed = (probabilities.float() * weights[:, None]).sum(0)
        total.append(torch.stack([counts, summed, weights.sum().expand_as(counts)]))
    return torch.stack(total).sum(0)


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
        if attention_mask is None:
            call.note_scored(None)
        real = None if attention_mask is None else call.shard.sharding.shard(attention_mask.bool(), 1)
        own = _sums([deferred.own_part(each) for each in logits], top_k, real)
        return _loss(call.cp.sharding(call.cp.size).unshard(own[None], 0).sum(0))


@cache
def _has_the_formula(function: Callable[..., Any]) -> bool:
    layers = tuple(torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0), device="cpu"))
    masks = None, torch.tensor([[1, 1, 0], [1, 1, 1]], device="cpu")
    try:
        return all(torch.allclose(function(layers, 4, 2, real), _loss(_sums(layers, 2, real))) for real in masks)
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
