"""Stand-ins for the helpers that the models with an indexer share. Each model's file has its own copy of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .....utils.torch_state import unguarded, untraced
from ... import internals, patches, quirks
from ...batch.shard import current_shard
from ...batch.whole import WholeShard
from ...checks.keywords import refuse_unknown
from ...checks.trial import OwnValue
from ...wrapping import Forward
from .blocks import ChoosesBlocks
from .compressed import AttendsToPooled, Compression
from .masks import Chosen, IndexedMask
from .scores import KeepsScores, Scores, UnknownScoresError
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


def files_with_indexers(model: nn.Module) -> list[str]:
    return patches.files_with(model, [internals.MAKE_INDEXED_MASK])


def _with_own(model: nn.Module, name: str) -> list[Any]:
    """The modules that have this attribute themselves. A wrapper of PEFT's only passes it on."""
    return [each for each in model.modules() if name in vars(each) or name in dict(each.named_children())]


def _block_indexers(model: nn.Module) -> list[Any]:
    return _with_own(model, "topk_blocks")


def counts_padding(model: nn.Module) -> bool:
    """Whether a token's group depends on the padding before it."""
    return bool(_block_indexers(model))


def reasons_to_refuse(model: nn.Module) -> Iterator[str]:
    for compressor in _with_own(model, "overlap_groups"):
        if not internals.reads_only(compressor, "forward", internals.NAMES_IN_COMPRESSOR):
            yield f"its compressor is not the one that cpattn knows; {internals.cure('transformers')}"
        elif quirks.follows_length(compressor.rotary_emb):
            yield "the RoPE of its pooled keys depends on the length of the batch; use a fixed one, such as YaRN"
        elif compressor.compress_rate < 2:
            yield "it pools groups of one token; give it compress_rates of 2 or more"
    for indexer in _block_indexers(model):
        if not internals.reads_only(indexer, "forward", internals.NAMES_IN_BLOCK_INDEXER):
            yield f"its indexer is not the one that cpattn knows; {internals.cure('transformers')}"
        elif indexer.local_blocks > indexer.topk_blocks:
            yield "it has more local blocks than it may choose; raise index_topk_blocks"


def wrap_layers(model: nn.Module) -> list[Forward]:
    """The wrappers pass every unsharded call on."""
    if not files_with_indexers(model):
        return []
    if indexers := _block_indexers(model):
        return [ChoosesBlocks(each) for each in indexers]
    keeping = [KeepsScores(each.indexer) for each in _with_own(model, "indexer") if each.indexer is not None]
    return keeping + [AttendsToPooled(each) for each in _with_own(model, "compressor") if each.compressor is not None]
