"""The balancing loss of a mixture of experts, from sums over the ranks.

    loss = experts * sum over experts of (share of the tokens that choose it) * (its mean probability)

The models call a function of their own file for it. That function is wrapped, and unchanged unless the router
logits are deferred.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...utils.torch_state import untraced
from . import deferred
from .shard import current_shard
from .whole import WholeCall

_NAME = "load_balancing_loss_func"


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


class _BalancingLoss:
    def __init__(self, own: Callable[..., Any]) -> None:
        self.__wrapped__ = own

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


def take_over(module_names: Sequence[str]) -> None:
    """Wrap the function in the first of these modules that has it, unless it has another formula."""
    files = (vars(sys.modules[name]) for name in module_names if name in sys.modules)
    file = next((each for each in files if _NAME in each), None)
    if file is not None and not isinstance(file[_NAME], _BalancingLoss) and _has_the_formula(file[_NAME]):
        file[_NAME] = _BalancingLoss(file[_NAME])
