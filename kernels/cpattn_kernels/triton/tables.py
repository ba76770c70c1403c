"""The tile table: which program computes what, so that one launch covers all of a round's bands.

A program owns one tile of rows, and no other program writes to them. Its entries are the bands that
meet those rows, cut to them. Along an entry it takes steps over the other axis. Steps in the core lie
wholly inside the band and need no mask, and hidden steps are not listed at all.

           edge   core core   edge
    tile  | . # # | # # | # # | # . . |
    rows  | . . # | # # | # # | # # . |

Bands that share rows form a run, such as a document, and tiles are cut from the start of each run. So a
tile never holds padding or two documents, and a causal diagonal starts at the corner of a step.

For `dk` and `dv` the same table is built from the transposed bands. There a block takes one program for one key head,
and so for all of its query heads. With few key heads that leaves multiprocessors idle, so several blocks then share
those query heads, and add to the same rows. See `splits`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ..bands import Bands
from ..indexing.ranges import Ints, cdiv, expand, runs
from ..indexing.rows import Rows
from ..kernel import Block
from ..runtime import gpu
from ..runtime.records import TileTable
from ..runtime.uploads import upload

_LEAST_WAVES = 4  # of the heaviest block. With fewer, the last wave leaves much of the device idle.
_LEAST_SPLIT_WORK = 1024  # the queries of a block, over its heads. Fewer would not pay for its loads and stores.


class Program(NamedTuple):
    """A line of `TileTable.programs`."""

    batch: int
    start: int  # its rows
    stop: int
    first_entry: int
    end_entry: int


class Entry(NamedTuple):
    """A line of `TileTable.entries`: a band, and which of its steps are the core. Step 0 begins at `other_start`."""

    own_start: int
    own_stop: int
    other_start: int
    other_stop: int
    lo: int  # the band shows the pairs with `lo <= other - own <= hi`
    hi: int
    core_start: int
    core_stop: int


class Table(NamedTuple):
    lines: TileTable
    program_count: int
    gaps: Rows | None  # the rows that no program owns
    heaviest: int  # the rows of the other axis that a program walks over: the most, and their sum
    total: int


def _gaps(starts: Ints, stops: Ints, length: int) -> Rows | None:
    """What lies between ascending runs."""
    gap_starts, gap_stops = np.append(0, stops), np.append(starts, length)
    found = gap_starts < gap_stops
    return Rows(gap_starts[found], gap_stops[found], packed=True) if found.any() else None


def build(bands: Bands, batch: int, rows: int, block_m: int, block_n: int, device: torch.device) -> Table:
    """The table for tiles of `block_m` of the `rows` rows, and steps of `block_n`."""
    # Lay the batch rows end to end, and find the runs.
    which, batch_row = bands.by_batch_row(batch)
    order = np.lexsort((bands.q0[which], batch_row))
    bands, batch_row = bands[which[order]], batch_row[order]
    starts, stops = batch_row * rows + bands.q0, batch_row * rows + bands.q1
    reached = np.maximum.accumulate(stops)
    first, last = runs(starts[1:] < reached[:-1])
    run_start, run_stop = starts[first], reached[last]
    run_of_band = np.arange(len(first)).repeat(last + 1 - first)

    # An entry for each band and each tile that it meets.
    origin = run_start[run_of_band]
    band, tile = expand((starts - origin) // block_m, cdiv(stops - origin, block_m))
    flat_top = origin[band] + tile * block_m
    order = flat_top.argsort(kind="stable")
    band, flat_top = band[order], flat_top[order]
    top = flat_top - batch_row[band] * rows
    bottom = top + np.minimum(run_stop[run_of_band[band]] - flat_top, block_m)
    cut = bands[band].clip(top, bottom)

    core_start = cdiv(cut.lower_corner, block_n)
    fills_tile = cut.q1 - cut.q0 == block_m
    core_stop = np.where(fills_tile, (cut.k1 - cut.k0 - cut.upper_corner) // block_n, 0)
    core_stop = np.maximum(core_start, core_stop)
    entries = np.stack([cut.q0, cut.q1, cut.k0, cut.k1, cut.lo, cut.hi, core_start, core_stop], axis=1)

    first, last = runs(flat_top[1:] == flat_top[:-1])
    programs = np.stack([batch_row[band[first]], top[first], bottom[first], first, last + 1], axis=1)
    work = np.add.reduceat(cut.k1 - cut.k0, first)
    programs = programs[(-work).argsort(kind="stable")]  # heaviest first, so that the tail is short
    lines = TileTable(upload(programs.astype(np.int32), device), upload(entries.astype(np.int32), device))
    return Table(lines, len(programs), _gaps(run_start, run_stop, batch * rows), int(work.max()), int(work.sum()))


def by_queries(block: Block, q: torch.Tensor, block_m: int, block_n: int) -> Table:
    """The table whose programs own queries. It is built once for each block."""
    sizes = q.shape[0], q.shape[1], block_m, block_n, q.device
    return block.derive((by_queries, *sizes), lambda: build(block.bands, *sizes))


def by_keys(block: Block, k: torch.Tensor, block_m: int, block_n: int) -> Table:
    """The table whose programs own keys."""
    sizes = k.shape[0], k.shape[1], block_m, block_n, k.device
    return block.derive((by_keys, *sizes), lambda: build(block.bands.transpose(), *sizes))


def splits(table: Table, kv_heads: int, group: int, device: torch.device) -> int:
    """How many blocks share the `group` query heads of a key head, for a table from `by_keys`. It divides `group`."""
    per_multiprocessor = table.total * kv_heads * group / gpu.multiprocessors(device)
    chosen = 1
    for count in range(2, group + 1):
        is_even_enough = table.heaviest * (group // chosen) * _LEAST_WAVES <= per_multiprocessor
        if is_even_enough or table.heaviest * (group // count) < _LEAST_SPLIT_WORK:
            break
        if group % count == 0:
            chosen = count
    return chosen
