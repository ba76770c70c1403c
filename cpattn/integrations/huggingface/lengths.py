"""Layers that read the sequence's length off their input. They get the whole sequence's, and run their own code."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from cpattn_kernels.runtime.uploads import upload

from ...utils.torch_state import untraced
from .masks import LazyMask
from .shard import Shard, current_shard
from .wrapping import Forward

_HIGHEST = "cpattn_highest_position"  # an attribute of the positions, where a recomputed layer still finds it


def _may_follow_length(rotary: Any) -> bool:
    kinds = getattr(rotary, "rope_type", "default")
    return any(kind != "default" for kind in (kinds.values() if isinstance(kinds, dict) else [kinds]))


class _SeesHighestPosition(Forward):
    """Dynamic RoPE and LongRoPE choose their frequencies by the highest position. It is added as one more token."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not _may_follow_length(self.module):
            return self.__wrapped__(*arguments, **keywords)
        keywords = self.by_name(arguments, keywords)
        positions = _with_highest(keywords.get("position_ids"))
        if positions is None:
            return self.__wrapped__(**keywords)

        def without_last(table: Any) -> Tensor:
            if not isinstance(table, Tensor) or table.shape[-2:-1] != positions.shape[-1:]:
                raise NotImplementedError(f"{type(self.module).__name__} does not return a row for each position")
            return table[..., :-1, :].contiguous()

        tables = self.__wrapped__(**keywords | {"position_ids": positions})
        return tuple(map(without_last, tables)) if isinstance(tables, tuple) else without_last(tables)


@untraced
def _with_highest(positions: Tensor | None) -> Tensor | None:
    """`None` in an unsharded call."""
    shard = current_shard()
    if positions is not None and hasattr(shard, "highest_position"):
        setattr(positions, _HIGHEST, shard.highest_position)  # type: ignore[union-attr]
    highest = getattr(positions, _HIGHEST, None)
    if positions is None or highest is None:
        return None
    return torch.cat([positions, positions.new_full((*positions.shape[:-1], 1), highest)], dim=-1)


class _TokensElsewhere:
    """Stands in for a cache. It holds nothing, and tells how many tokens on other ranks come before each token."""

    def __init__(self, counts: Tensor) -> None:
        self._counts = counts

    def get_seq_length(self, layer: int) -> Tensor:
        return self._counts

    def update(self, key: Tensor, value: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        return key, value


class _CountsWholeSequence(Forward):
    """Llama 4's attention sets a token's temperature by its row, plus the length of the cache."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        keywords = self.by_name(arguments, keywords)
        mask = keywords.get("attention_mask")
        if self.module.attn_temperature_tuning and not self.module.use_rope and isinstance(mask, LazyMask):
            name = next(name for name in ("cache", "past_key_values") if name in self.__signature__.parameters)
            keywords = keywords | {name: _tokens_elsewhere(mask.shard, keywords["hidden_states"])}
        return self.__wrapped__(**keywords)


@untraced
def _tokens_elsewhere(shard: Any, hidden_states: Tensor) -> _TokensElsewhere:
    """A trial puts every token first."""
    rows = torch.arange(hidden_states.shape[1], device=hidden_states.device)
    return _TokensElsewhere(upload(shard.own_places(), rows.device) - rows if isinstance(shard, Shard) else -rows)


class _EmbedsGivenPositions(Forward):
    """The decoders of BART and its kin take no `position_ids`. They count their rows, and hand those to this layer."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        positions = _given_positions()
        if positions is None:
            return self.__wrapped__(*arguments, **keywords)
        embedded = self.__wrapped__(**self.by_name(arguments, keywords) | {"position_ids": positions.flatten()})
        return embedded.reshape(*positions.shape, -1)


@untraced
def _given_positions() -> Tensor | None:
    return getattr(current_shard(), "position_ids", None)


def _takes_positions(module: nn.Module) -> bool:
    return "position_ids" in inspect.signature(module.forward).parameters


def stand_in(model: nn.Module) -> None:
    """The wrappers pass every unsharded call on."""
    for parent in model.modules():
        for name, module in parent.named_children():
            if isinstance(module.forward, _SeesHighestPosition | _CountsWholeSequence | _EmbedsGivenPositions):
                continue
            if hasattr(module, "rope_type") and _takes_positions(module):
                _SeesHighestPosition(module)
            elif hasattr(module, "attn_temperature_tuning"):
                _CountsWholeSequence(module)
            elif name == "embed_positions" and _takes_positions(module) and not _takes_positions(parent):
                _EmbedsGivenPositions(module)
