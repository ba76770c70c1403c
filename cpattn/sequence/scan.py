"""Finding the bands of a mask that is given as a function, a few queries at a time.

Each query's visible keys are read as runs. A run continues one of the query before it if each of its ends stays or
moves on by one key. A chain of such runs is a band as long as its start rests and then moves, and its stop moves and
then rests.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.bands import FAR, Bands
from cpattn_kernels.indexing.ranges import Bools, Ints, ints

from ..utils import limits

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
_PAIRS_AT_ONCE = 2**21
_MOST_RUNS = 256  # per query
_DENSE_CURE = "pass it to attention as a boolean tensor, with visible="


class _Runs(NamedTuple):
    """Ordered by query, and then by key."""

    query: Ints
    start: Ints
    stop: Ints

    def select(self, which: Ints | Bools) -> _Runs:
        return _Runs._make(column[which] for column in self)


def _evaluate(function: MaskFunction, shape: tuple[int, int, int, int], device: torch.device | str) -> Tensor:
    from torch.nn.attention.flex_attention import create_mask  # importing it takes a second

    visible = create_mask(function, *shape, device=device)
    if visible.dtype != torch.bool or visible.shape != shape:
        raise TypeError(f"the mask function must return one boolean for each pair, got {visible.dtype} values")
    return visible


def axes_read(function: MaskFunction, device: torch.device | str) -> tuple[bool, bool]:
    """Whether its result is computed from the batch row, and from the head. `vmap` expands an axis that is unread."""
    probe = _evaluate(lambda b, h, q, kv: function(b * 0, h * 0, q, kv), (2, 2, 1, 1), device)
    return probe.stride(0) != 0, probe.stride(1) != 0


def _telling_rows(visible: Bools) -> Ints:
    """All but those that are like the two rows before and the one after them: no band begins, bends or ends there."""
    repeats = (visible[1:] == visible[:-1]).all(axis=1)
    is_telling = np.ones(len(visible), dtype=bool)
    is_telling[2:-1] = ~(repeats[:-2] & repeats[1:-1] & repeats[2:])
    return np.flatnonzero(is_telling)


def _runs_of(visible: Bools, queries: Ints) -> _Runs:
    """Their queries are counted by the rows of `visible`, which stand for `queries`."""
    padded = np.pad(visible, ((0, 0), (1, 1)))
    row, key = np.divmod(np.flatnonzero(padded[:, 1:] != padded[:, :-1]), visible.shape[1] + 1)
    counts = np.bincount(row[::2], minlength=1)
    if counts.max() > _MOST_RUNS:
        raise ValueError(
            f"the mask is too scattered for bands: query {queries[counts.argmax()]} sees {counts.max()} separate "
            f"runs of keys, and the limit is {_MOST_RUNS}. Reorder the tokens so that a query's keys lie together, "
            f"or {_DENSE_CURE}"
        )
    return _Runs(row[::2], key[::2], key[1::2])


def _slabs(function: MaskFunction, row: int, q_len: int, kv_len: int, device: torch.device | str) -> Iterator[Bools]:
    """What a few queries at a time see. A last query that sees nothing ends every band."""
    height = max(_PAIRS_AT_ONCE // kv_len, 1)
    for first in range(0, q_len, height):

        def moved(b: Tensor, h: Tensor, q: Tensor, kv: Tensor, first: int = first) -> Tensor:
            return function(b + row, h, q + first, kv)

        yield _evaluate(moved, (1, 1, min(height, q_len - first), kv_len), device)[0, 0].cpu().numpy()
    yield np.zeros((1, kv_len), dtype=bool)


def _predecessors(runs: _Runs, kv_len: int) -> Ints:
    """The run that each run continues in one band, or itself."""
    itself = np.arange(len(runs.query))
    stride = kv_len + 2
    place = runs.query * stride + runs.start
    before = place.searchsorted(place - stride - 1)
    start_step, stop_step = runs.start - runs.start[before], runs.stop - runs.stop[before]
    continues = (runs.query[before] == runs.query - 1) & np.isin(start_step, (0, 1)) & np.isin(stop_step, (0, 1))
    turns_back = continues[before] & ((start_step < start_step[before]) | (stop_step > stop_step[before]))
    return np.where(continues & ~turns_back, before, itself)


def _fuse(slabs: Iterator[Bools], kv_len: int, batch_rows: tuple[int, int]) -> Iterator[Bands]:
    """The bands that end in each slab. The two rows before it are read again, since its runs may continue theirs."""
    before, first_query = np.zeros((2, kv_len), dtype=bool), -2
    open_heads = _Runs(ints([]), ints([]), ints([]))  # the first run of each band that reaches the row before the slab
    for slab in slabs:
        visible = np.concatenate([before, slab])
        rows = _telling_rows(visible)
        runs = _runs_of(visible[rows], first_query + rows)
        row, itself = runs.query, np.arange(len(runs.query))
        head = np.where(row < 2, itself, _predecessors(runs, kv_len))
        has_ended = (row > 0) & (row < len(rows) - 1)
        has_ended[head[head != itself]] = False
        while (head[head] != head).any():  # each pass doubles the distance covered
            head = head[head]

        runs = runs._replace(query=first_query + rows[row])
        heads = _Runs._make(column.copy() for column in runs)
        for column, carried in zip(heads, open_heads, strict=True):
            column[row == 1] = carried
        first, last = heads.select(head[has_ended]), runs.select(has_ended)
        lo, hi = last.start - last.query, first.stop - 1 - first.query
        yield Bands.of(first.query, last.query + 1, first.start, last.stop, lo, hi, *batch_rows)

        open_heads = heads.select(head[row == len(rows) - 1])
        before, first_query = visible[-2:], first_query + len(slab)


def bands_of(function: MaskFunction, q_len: int, kv_len: int, batch: int | None, device: torch.device | str) -> Bands:
    if not q_len or not kv_len:
        return Bands(ints([]).reshape(8, 0))
    reads_row, reads_head = axes_read(function, device)
    if reads_head:
        raise ValueError(
            "the mask function depends on the head, but a Mask holds for all heads; "
            f"call attention once for each kind of head, or {_DENSE_CURE}"
        )
    if reads_row and batch is None:
        raise ValueError("the mask function depends on the batch row; pass batch=, the number of rows")
    parts, count = [], 0
    for row in range(batch or 1):
        batch_rows = (0, FAR) if batch is None else (row, row + 1)
        for ended in _fuse(_slabs(function, row, q_len, kv_len, device), kv_len, batch_rows):
            parts.append(ended)
            count = limits.check("the mask function", count + len(ended), "bands", or_more=True)
    return Bands.join(parts)


def _listed(counts: Tensor | None, indices: Tensor | None, columns: int) -> Tensor | None:
    """From a `BlockMask`'s lists of key blocks to `[batch, heads, query blocks, key blocks]`."""
    if counts is None or indices is None:
        return None
    is_listed = torch.arange(indices.shape[3], device=indices.device) < counts[..., None]
    table = torch.zeros(*indices.shape[:3], columns + 1, dtype=torch.bool, device=indices.device)
    return table.scatter_(3, indices.long().where(is_listed, columns), True)[..., :columns]


def function_of(block_mask: Any) -> MaskFunction:
    """As FlexAttention's kernel reads it: full blocks show all, and partial ones what `mask_mod` shows."""
    height, width = block_mask.BLOCK_SIZE
    columns = max(-(-block_mask.seq_lengths[1] // width), block_mask.kv_indices.shape[3])
    partial: Any = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, columns)
    full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, columns)
    tables = torch.stack([partial, torch.zeros_like(partial) if full is None else full])
    if (tables != tables[:, :, :1]).any():
        raise ValueError(f"the BlockMask differs by head, but a Mask holds for all heads; {_DENSE_CURE}")

    def function(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        row = b if tables.shape[1] > 1 else 0
        is_partial, is_full = (table[row, 0][q // height][kv // width] for table in tables)
        return is_full | (is_partial & block_mask.mask_mod(b, h, q, kv))

    return function
