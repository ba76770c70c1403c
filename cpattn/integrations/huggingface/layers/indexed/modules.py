"""Finding a model's indexers and compressors, and standing in front of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from ... import internals, patches, quirks
from ...wrapping import Forward
from .blocks import ChoosesBlocks
from .compressed import AttendsToPooled
from .scores import KeepsScores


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
