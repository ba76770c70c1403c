"""Stand-ins for the helpers that the models with an indexer share. Each model's file has its own copy of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .....utils.torch_state import unguarded, untraced
from ... import internals, patches
from ...batch.shard import current_shard
from ...batch.whole import WholeShard
from ...checks.keywords import refuse_unknown
from ...checks.trial import OwnValue
from .compressed import Compression
from .masks import Chosen, IndexedMask
from .scores import Scores, UnknownScoresError
from .steps import Alone, Sharded


def _refuse_unknown(mask: Any, keywords: dict[str, Any]) -> None:
    refuse_unknown(keywords, "its indexer", mask.shard.for_others)


def _keys(keys: Tensor, attention_mask: IndexedMask, **keywords: Any) -> Tensor:
    """The model's own function moves the padding to the end."""
    _refuse_unknown(attention_mask, keywords)
    return keys


def _groups(states: Tensor, attention_mask: IndexedMask, group_size: int, **keywords: Any) -> tuple[Tensor, None]:
    """The second result is for a cache."""
    _refuse_unknown(attention_mask, keywords)
    return attention_mask.steps.tokens_by_group(states, group_size), None


def _pooled(
    kv: Tensor, gate: Tensor, position_bias: Tensor, attention_mask: Any, overlap_groups: int = 0, **keywords: Any
) -> tuple[Tensor, Tensor, None, None]:
    """The pooled keys, their positions for RoPE, and two results for a cache."""
    _refuse_unknown(attention_mask, keywords)
    if not isinstance(attention_mask, Compression) or overlap_groups > 1:
        raise NotImplementedError("the model pools its keys in a way that cpattn does not know")
    return *attention_mask.steps.pool(kv, gate, position_bias, bool(overlap_groups)), None, None


def _select(scores: Any, mask: IndexedMask, budget: int, group: int = 1, unfinished: bool = False) -> Chosen:
    if not isinstance(scores, Scores) or scores.heads is not None:
        raise UnknownScoresError("no sum over the heads of a product of queries and keys")
    options = {"group": group, "pooled": group > 1, "unfinished": unfinished and group > 1, "relu": scores.has_relu}
    return Chosen(mask, mask.steps.select(scores.q, scores.k, scores.weights, budget, **options), group)


def _best_tokens(scores: Any, attention_mask: IndexedMask, budget: int, **keywords: Any) -> Chosen:
    _refuse_unknown(attention_mask, keywords)
    return _select(scores, attention_mask, budget)


def _best_groups(
    scores: Any, attention_mask: IndexedMask, budget: int, group_size: int, include_tail: bool = True, **keywords: Any
) -> Chosen:
    """Where attention is over pooled keys, the budget counts groups. Elsewhere it counts their tokens."""
    _refuse_unknown(attention_mask, keywords)
    if isinstance(attention_mask, Compression):
        return _select(scores, attention_mask, budget, group_size)
    if isinstance(scores, Scores):
        scores = scores.with_keys(attention_mask.steps.at_last_tokens(scores.k, group_size))
    return _select(scores, attention_mask, budget // group_size, group_size, include_tail)


def _mask_of_tokens(config: Any, topk_indices: Chosen, *arguments: Any, **keywords: Any) -> Chosen:
    return topk_indices


def _mask_of_pooled(chosen: Chosen, length: int) -> Tensor:
    if not isinstance(chosen.of, Compression):
        raise NotImplementedError("the model builds a dense mask of the keys that it has chosen")
    chosen.of.indices = chosen.indices
    return chosen.indices.new_zeros(1, 0, length, dtype=torch.bool)


_BY_KIND: dict[str, Callable[..., Any]] = {
    "keys": _keys,
    "groups": _groups,
    "pooled": _pooled,
    "best tokens": _best_tokens,
    "best groups": _best_groups,
    "mask of tokens": _mask_of_tokens,
    "mask of pooled": _mask_of_pooled,
}


class _Helper(patches.StandIn):
    """A call is sharded if an argument is ours. That holds too when a checkpointed layer runs again."""

    def __init__(self, sharded: Callable[..., Any], own: Callable[..., Any]) -> None:
        super().__init__(own)
        self._sharded = sharded

    @unguarded
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        is_sharded = any(isinstance(x, IndexedMask | Chosen) for x in (*arguments, *keywords.values()))
        return (self._sharded if is_sharded else self.__wrapped__)(*arguments, **keywords)


class _MakesMask(patches.StandIn):
    @untraced
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        shard = current_shard()
        if isinstance(shard, WholeShard):
            return IndexedMask(shard, Sharded(shard))
        counts = self.__wrapped__(*arguments, **keywords)
        return IndexedMask(shard, Alone(shard), counts) if isinstance(shard, OwnValue) else counts


STAND_INS: patches.StandIns = {
    internals.MAKE_INDEXED_MASK: _MakesMask,
    **{name: partial(_Helper, _BY_KIND[kind]) for name, kind in internals.INDEXER_FUNCTIONS.items()},
}
