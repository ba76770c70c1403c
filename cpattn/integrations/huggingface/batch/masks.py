"""Reading the mask that a model asks transformers for."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
from torch import Tensor

from cpattn_kernels.indexing.ranges import runs

from ....sequence.mask import Mask
from ....utils.torch_state import untraced
from .. import internals
from . import mask_meanings
from .host import HostCopies

Function = Callable[..., Any]


class Edges(NamedTuple):
    """A layer's mask, without the batch's documents."""

    causal: bool = False
    window: tuple[int, int] | None = None
    chunk: int | None = None
    blocks: Tensor | None = None  # `[batch, tokens]`: tokens with the same number from 0 up also see each other


class Attends(Protocol):
    def mask(self, function: Function) -> Any: ...

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor: ...

    def attend_to_latent(
        self, q: Tensor, parts: tuple[Tensor, Tensor, Tensor], mask: Any, **options: Any
    ) -> Tensor: ...


def _fields(function: Function) -> dict[str, Any]:
    """Those of `Edges`."""
    maker, kind, held = opened = internals.open_mask(function)
    mask_meanings.check(function, opened)
    parts = [_fields(part) for part in held.get("parts", ())]
    merged = {name: value for part in parts for name, value in part.items()}
    has_each_field_once = len(merged) == sum(map(len, parts))
    if kind == "and" and has_each_field_once:
        return merged
    if kind == "or" and has_each_field_once and sum(part.keys() != {"blocks"} for part in parts) == 1:
        return merged
    if kind == "within documents":  # the batch's documents stand for this and the next
        return _fields(held["inner"])
    if kind in ("documents", "full"):
        return {}
    if kind == "causal":
        return {"causal": True}
    if kind == "window":
        return {"window": (held["size"] - 1, -1)}
    if kind == "window on both sides":
        return {"window": (held["size"],) * 2}
    if kind == "chunks":
        return {"chunk": held["size"]}
    if kind == "blocks":
        return {"blocks": held["blocks"]}
    raise NotImplementedError(f"the model's mask uses {maker}, which cpattn cannot read in global positions")


def edges_of(function: Function) -> Edges:
    """What a mask function stands for. Some models state their window nowhere else."""
    return Edges(**_fields(function))


def blocks_in(made: Any) -> list[Tensor]:
    """The block numbers in a mask that a model has made, or in its masks by kind of layer."""
    lazy = [x for x in (made.values() if isinstance(made, dict) else [made]) if isinstance(x, LazyMask)]
    return [blocks for x in lazy if (blocks := edges_of(x.function).blocks) is not None]


def of_blocks(numbers: Tensor, on_host: HostCopies) -> Mask:
    rows = []
    for row in on_host.of(numbers):
        first, last = runs(row[1:] == row[:-1])
        first, last = first[row[first] >= 0], last[row[first] >= 0]
        if len(np.unique(row[first])) < len(first):  # a block in several parts
            length, device = numbers.shape[1], numbers.device

            def function(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
                return (numbers[b, q] == numbers[b, kv]) & (numbers[b, q] >= 0)

            return Mask.from_function(function, length, length, batch=len(numbers), device=device)
        rows.append(np.stack([first, last + 1], axis=1).tolist())
    return Mask(documents=rows)


def of_whole_function(function: Function, of_edges: Callable[[Edges], Mask], on_host: HostCopies) -> Mask:
    """For a function whose tensors cover the whole batch, such as one with the blocks of its images."""
    _, kind, held = internals.open_mask(function)
    if kind == "blocks":
        return of_blocks(held["blocks"], on_host) & of_edges(Edges())
    edges = edges_of(function)
    if edges.blocks is None or not (on_host.of(edges.blocks) >= 0).any():
        return of_edges(edges._replace(blocks=None))
    if kind == "within documents":
        return of_whole_function(held["inner"], of_edges, on_host)
    parts = [of_whole_function(part, of_edges, on_host) for part in held["parts"]]
    return reduce(operator.and_ if kind == "and" else operator.or_, parts)


def of_tensor(dense: Tensor, batch: int) -> Mask:
    """From `[batch, 1, queries, keys]`: boolean, or 0 where visible and very negative where hidden."""
    is_visible = dense == 0 if dense.is_floating_point() else dense.bool()
    if dense.shape[1] != 1 or (dense.is_floating_point() and not (is_visible | (dense <= -1e4)).all()):
        raise ValueError("a 4-D attention_mask must be alike for all heads, and only show or hide: it cannot be a bias")
    table = is_visible[:, 0].expand(batch, -1, -1)
    return Mask.from_function(lambda b, h, q, kv: table[b, q, kv], *table.shape[1:], batch=batch, device=table.device)


class _TouchedMaskError(NotImplementedError, AttributeError):
    """`hasattr` takes it for a no."""

    def __init__(self) -> None:
        super().__init__("the model computes with its dense attention mask, which cpattn never builds")


@untraced
def _refuse_operation() -> NoReturn:
    """`torch.compile` takes a checkpoint around a layer for an operation on its mask. It must then run that eagerly."""
    raise _TouchedMaskError


class LazyMask:
    """What the model asked for, in place of a mask of this rank's tokens. A layer may never use it."""

    def __init__(self, shard: Attends, function: Function, padding: Tensor | None = None, mask: Any = None) -> None:
        self.shard = shard
        self.function = function
        self.padding = padding  # the model's 2-D `attention_mask`
        self._mask = mask

    @untraced
    def resolve(self) -> Any:
        if self._mask is None:
            self._mask = self.shard.mask(self.function)
        return self._mask

    def __getattr__(self, name: str) -> NoReturn:
        raise _TouchedMaskError

    def __getitem__(self, index: Any) -> LazyMask:
        """Slices that keep all of it change nothing."""
        slices = index if isinstance(index, tuple) else (index,)
        if not all(
            each is ... or (isinstance(each, slice) and each in (slice(None), slice(0, None))) for each in slices
        ):
            raise _TouchedMaskError
        return self

    @classmethod
    def __torch_function__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        _refuse_operation()
