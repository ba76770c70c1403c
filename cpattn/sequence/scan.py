"""Finding the bands of a mask that is given as a function, a few queries at a time.

Each query's visible keys are read as runs. A run continues one of the query before it if each of its ends stays or
moves on by one key. A chain of such runs is a band as long as its start rests and then moves, and its stop moves and
then rests.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cpattn_kernels.bands import FAR, Bands
from cpattn_kernels.indexing.ranges import Bools, Ints, ints

from ..utils import limits

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
PAIRS_AT_ONCE = 2**21
DENSE_CURE = "pass it to attention as a boolean tensor, with visible="
_MOST_RUNS = 256  # per query


class Runs(NamedTuple):
    """Ordered by query, and then by key."""

    query: Ints
    start: Ints
    stop: Ints

    def select(self, which: Ints | Bools) -> Runs:
        return Runs._make(column[which] for column in self)

    @staticmethod
    def join(*parts: Runs) -> Runs:
        return Runs._make(np.concatenate(column) for column in zip(*parts, strict=True))


_NO_RUNS = Runs(ints([]), ints([]), ints([]))


class Slab(NamedTuple):
    """What a few consecutive queries see. Only their `telling_rows` are listed, and `runs.query` counts those."""

    queries: Ints
    runs: Runs


def evaluate(function: MaskFunction, shape: tuple[int, int, int, int], device: torch.device | str) -> Tensor:
    from torch.nn.attention.flex_attention import create_mask  # importing it takes a second

    visible = create_mask(function, *shape, device=device)
    if visible.dtype != torch.bool or visible.shape != shape:
        raise TypeError(f"the mask function must return one boolean for each pair, got {visible.dtype} values")
    return visible


class _PlainConstants(TorchFunctionMode):
    """`and_masks` begins with `b.new_ones(())`, which `vmap` takes for a value of each batch row."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (Tensor.new_ones, Tensor.new_zeros, Tensor.new_full):
            like, *rest = arguments
            arguments = torch.empty(0, dtype=like.dtype, device=like.device), *rest
        return function(*arguments, **(keywords or {}))


def reads_batch_row(function: MaskFunction, device: torch.device | str) -> bool:
    """Whether its result is computed from the batch row. `vmap` expands an axis that is unread."""

    def at_first_row_and_head(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        with _PlainConstants():
            return function(b * 0, h * 0, q, kv)

    probe = evaluate(at_first_row_and_head, (2, 2, 1, 1), device)
    if probe.stride(1) != 0:
        raise ValueError(
            "the mask function depends on the head, but a Mask holds for all heads; "
            f"call attention once for each kind of head, or {DENSE_CURE}"
        )
    return probe.stride(0) != 0


def telling_rows(repeats: Bools) -> Ints:
    """All but those that are like the two rows before and the one after them: no band begins, bends or ends there.

    `repeats[i]` says that row `i + 1` is like row `i`.
    """
    is_telling = np.ones(len(repeats) + 1, dtype=bool)
    is_telling[2:-1] = ~(repeats[:-2] & repeats[1:-1] & repeats[2:])
    return np.flatnonzero(is_telling)


def runs_in(visible: Bools) -> Runs:
    """Their queries are counted by the rows of `visible`."""
    padded = np.pad(visible, ((0, 0), (1, 1)))
    row, key = np.divmod(np.flatnonzero(padded[:, 1:] != padded[:, :-1]), visible.shape[1] + 1)
    return Runs(row[::2], key[::2], key[1::2])


def _slabs(function: MaskFunction, q_len: int, kv_len: int, device: torch.device | str, row: int) -> Iterator[Slab]:
    height = max(PAIRS_AT_ONCE // kv_len, 1)
    for first in range(0, q_len, height):

        def moved(b: Tensor, h: Tensor, q: Tensor, kv: Tensor, first: int = first) -> Tensor:
            return function(b + row, h, q + first, kv)

        visible = evaluate(moved, (1, 1, min(height, q_len - first), kv_len), device)[0, 0].cpu().numpy()
        rows = telling_rows((visible[1:] == visible[:-1]).all(axis=1))
        yield Slab(first + rows, runs_in(visible[rows]))


def _refuse_scattered(slab: Slab) -> None:
    counts = np.bincount(slab.runs.query, minlength=1)
    if counts.max() > _MOST_RUNS:
        raise ValueError(
            f"the mask is too scattered for bands: query {slab.queries[counts.argmax()]} sees {counts.max()} separate "
            f"runs of keys, and the limit is {_MOST_RUNS}. Reorder the tokens so that a query's keys lie together, "
            f"or {DENSE_CURE}"
        )


def _predecessors(runs: Runs, kv_len: int) -> Ints:
    """The run that each run continues in one band, or itself."""
    itself = np.arange(len(runs.query))
    stride = kv_len + 2
    place = runs.query * stride + runs.start
    before = place.searchsorted(place - stride - 1)
    start_step, stop_step = runs.start - runs.start[before], runs.stop - runs.stop[before]
    continues = (runs.query[before] == runs.query - 1) & np.isin(start_step, (0, 1)) & np.isin(stop_step, (0, 1))
    turns_back = continues[before] & ((start_step < start_step[before]) | (stop_step > stop_step[before]))
    return np.where(continues & ~turns_back, before, itself)


def _fuse(slabs: Iterator[Slab], q_len: int, kv_len: int, batch_rows: tuple[int, int]) -> Iterator[Bands]:
    """The bands that end in each slab. The two rows before it are read again, since its runs may continue theirs."""
    before = Slab(ints([-2, -1]), _NO_RUNS)
    open_heads = _NO_RUNS  # the first run of each band that reaches the row before the slab
    ending = Slab(ints(q_len), _NO_RUNS)  # a last query that sees nothing ends every band
    for slab in chain(slabs, [ending]):
        _refuse_scattered(slab)
        queries = np.concatenate([before.queries, slab.queries])
        runs = Runs.join(before.runs, slab.runs._replace(query=slab.runs.query + 2))
        row, itself, last_row = runs.query, np.arange(len(runs.query)), len(queries) - 1
        before = Slab(queries[-2:], runs._replace(query=row - (last_row - 1)).select(row >= last_row - 1))

        head = np.where(row < 2, itself, _predecessors(runs, kv_len))
        has_ended = (row > 0) & (row < last_row)
        has_ended[head[head != itself]] = False
        while (head[head] != head).any():  # each pass doubles the distance covered
            head = head[head]

        runs = runs._replace(query=queries[row])
        heads = Runs._make(column.copy() for column in runs)
        for column, carried in zip(heads, open_heads, strict=True):
            column[row == 1] = carried
        first, last = heads.select(head[has_ended]), runs.select(has_ended)
        lo, hi = last.start - last.query, first.stop - 1 - first.query
        yield Bands.of(first.query, last.query + 1, first.start, last.stop, lo, hi, *batch_rows)
        open_heads = heads.select(head[row == last_row])


def fused(slabs_of_row: Callable[[int], Iterator[Slab]], q_len: int, kv_len: int, batch: int | None) -> Bands:
    """The bands of all batch rows."""
    parts, count = [], 0
    for row in range(batch or 1):
        batch_rows = (0, FAR) if batch is None else (row, row + 1)
        for ended in _fuse(slabs_of_row(row), q_len, kv_len, batch_rows):
            parts.append(ended)
            count = limits.check("the mask function", count + len(ended), "bands", or_more=True)
    return Bands.join(parts)


def bands_of(function: MaskFunction, q_len: int, kv_len: int, batch: int | None, device: torch.device | str) -> Bands:
    if not q_len or not kv_len:
        return Bands(ints([]).reshape(8, 0))
    if reads_batch_row(function, device) and batch is None:
        raise ValueError("the mask function depends on the batch row; pass batch=, the number of rows")
    return fused(partial(_slabs, function, q_len, kv_len, device), q_len, kv_len, batch)
