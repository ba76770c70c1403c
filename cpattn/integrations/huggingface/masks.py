"""Reading the mask that a model asks transformers for."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from ...utils.torch_state import untraced
from .shard import Attends, Edges


def _edges(function: Callable[..., Any]) -> dict[str, Any]:
    """The fields of `Edges` that a mask function stands for. Some models state their window nowhere else."""
    maker = function.__qualname__.split(".")[0]
    held = inspect.getclosurevars(function).nonlocals
    parts = [_edges(part) for part in held.get("mask_functions", ())]
    merged = {name: value for part in parts for name, value in part.items()}
    has_each_field_once = len(merged) == sum(map(len, parts))
    if maker == "and_masks" and has_each_field_once:
        return merged
    if maker == "or_masks" and has_each_field_once and sum(part.keys() != {"blocks"} for part in parts) == 1:
        return merged
    if maker == "causal_mask_function":
        return {"causal": True}
    if maker == "bidirectional_mask_function":
        return {}
    if maker == "sliding_window_overlay":
        return {"window": (held["sliding_window"] - 1, -1)}
    if maker == "sliding_window_bidirectional_overlay":
        return {"window": (held["sliding_window"],) * 2}
    if maker == "chunked_overlay":
        return {"chunk": held["chunk_size"]}
    if maker == "blockwise_overlay":
        return {"blocks": held["block_sequence_ids"]}
    raise NotImplementedError(f"the model's mask uses {maker}, which cpattn cannot read in global positions")


class _TouchedMaskError(NotImplementedError, AttributeError):
    """`hasattr` takes it for a no."""

    def __init__(self) -> None:
        super().__init__("the model computes with its dense attention mask, which cpattn never builds")


class LazyMask:
    """What the model asked for, in place of a mask of this rank's tokens. A layer may never use it."""

    def __init__(self, shard: Attends, function: Callable[..., Any]) -> None:
        self.shard = shard
        self._function = function
        self._mask: Any = None

    @untraced
    def resolve(self) -> Any:
        if self._mask is None:
            self._mask = self.shard.mask(Edges(**_edges(self._function)))
        return self._mask

    def __getattr__(self, name: str) -> NoReturn:
        raise _TouchedMaskError

    def __getitem__(self, index: Any) -> NoReturn:
        raise _TouchedMaskError

    @classmethod
    def __torch_function__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise _TouchedMaskError
