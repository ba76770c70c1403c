"""The balancing loss of a mixture of experts, from sums over the ranks.

    loss = experts * sum over experts of (share of the tokens that choose it) * (its mean probability)

The models call a function of their own file for it. That function is wrapped, and unchanged for plain router logits.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...utils.torch_state import untraced

_NAME = "load_balancing_loss_func"


class OwnRouterLogits(tuple[Tensor, ...]):
    """This rank's router logits. As a tuple it holds NaN, so that no other reader takes a part for the whole."""

    layers: Sequence[Tensor]
    call: Any

    @classmethod
    def of(cls, layers: Sequence[Tensor], call: Any) -> OwnRouterLogits:
        result = cls(x.new_full((1, x.shape[-1]), torch.nan) for x in layers)
        result.layers, result.call = layers, call
        return result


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

    def __call__(self, gate_logits: Any, *arguments: Any, **keywords: Any) -> Any:
        function = self._over_ranks if isinstance(gate_logits, OwnRouterLogits) else self.__wrapped__
        return function(gate_logits, *arguments, **keywords)

    @untraced
    def _over_ranks(
        self, logits: OwnRouterLogits, num_experts: Any = None, top_k: int = 2, attention_mask: Tensor | None = None
    ) -> Tensor:
        cp, sharding = logits.call.cp, logits.call.shard.sharding
        real = None if attention_mask is None else sharding.shard(attention_mask.bool(), 1)
        own = _sums(logits.layers, top_k, real)
        return _loss(cp.sharding(cp.size).unshard(own[None], 0).sum(0))


def _has_the_formula(function: Callable[..., Any]) -> bool:
    layers = tuple(torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0), device="cpu"))
    masks = None, torch.tensor([[1, 1, 0], [1, 1, 1]], device="cpu")
    try:
        return all(torch.allclose(function(layers, 4, 2, real), _loss(_sums(layers, 2, real))) for real in masks)
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False


def take_over(module_names: Sequence[str]) -> bool:
    """Wrap the function in the first of these modules that has it. False if the logits must be gathered instead."""
    files = (vars(sys.modules[name]) for name in module_names if name in sys.modules)
    file = next((each for each in files if _NAME in each), None)
    if file is None or "router_z_loss_func" in file:
        return False
    if not isinstance(file[_NAME], _BalancingLoss) and _has_the_formula(file[_NAME]):
        file[_NAME] = _BalancingLoss(file[_NAME])
    return isinstance(file[_NAME], _BalancingLoss)
