"""A block as intervals of keys for each query, the form of mask that `cudnn.flex_attention` takes.

A query sees one run of keys in each of its bands. Its runs, in ascending order, give an odd number of endpoints
`F0, F1, ...`, which stand for the keys `[0, F0)`, `[F1, F2)`, `[F3, F4)` and so on:

    keys  0 1 2 3 4 5        F0  F1 F2  F3 F4
          # . . . . .         0   0  1   1  1
          # # . . . .         0   0  2   2  2      A query with fewer runs than the others
          # # # # . .         0   0  4   4  4      repeats its last endpoint.
          # # . . # .         0   0  2   4  5
          # # . . # #         0   0  2   4  6

Hidden tiles cost nothing, so any block is one call on its buffers as they are, with two exceptions:

- The kernel multiplies a tile's hidden values by zero, which keeps a NaN. So if the mask has padding, the call gets
  only the rows that take part.
- Backward passes over every row several times. So where few rows take part, it is cheaper to gather those.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..bands import Bands
from ..indexing.ranges import Ints, Ranges, expand, offsets, runs
from ..indexing.rows import Rows
from ..kernel import Block
from ..runtime.caches import Derives
from .fused import Call

_LEAST_SHARE_IN_PLACE = 0.5  # of the rows between the first and the last that take part


@dataclass(frozen=True)
class IntervalCall(Call, Derives):
    batch: int
    bands: Bands  # in the rows of the call

    def endpoints(self) -> NDArray[np.int32]:
        """`[1, odd, batch * queries]`"""
        bands, height = self.bands, self.queries.count
        which, batch_row = bands.by_batch_row(self.batch)
        entry, query = expand(bands.q0[which], bands.q1[which])
        band = which[entry]
        start = np.maximum(bands.k0[band], query + bands.lo[band])
        stop = np.minimum(bands.k1[band], query + bands.hi[band] + 1)
        return endpoints_of(batch_row[entry] * height + query, start, stop, self.batch * height)[None]


def endpoints_of(query: Ints, start: Ints, stop: Ints, queries: int) -> NDArray[np.int32]:
    """`[odd, queries]`, from disjoint runs of keys in any order, each with its query."""
    if not len(query):
        return np.zeros((1, queries), dtype=np.int32)
    order = np.lexsort((start, query))
    query, start, stop = query[order], start[order], stop[order]
    first, last = runs((query[1:] == query[:-1]) & (start[1:] == stop[:-1]))
    query, start, stop = query[first], start[first], stop[last]

    counts = np.bincount(query, minlength=queries)
    place = np.arange(len(query)) - offsets(counts)[query]
    table = np.zeros((2 * counts.max() + 1, queries), dtype=np.int32)
    table[2 * place + 1, query] = start
    table[2 * place + 2, query] = stop
    return np.maximum.accumulate(table, axis=0, out=table)


def _rows_to_pass(starts: Ints, stops: Ints, has_padding: bool) -> Ranges:
    used = Ranges(starts, stops)
    spanned = Ranges(used.starts[:1], used.stops[-1:])
    return used if has_padding or len(used) < _LEAST_SHARE_IN_PLACE * len(spanned) else spanned


def interval_call(block: Block, batch: int, has_padding: bool) -> IntervalCall:
    bands = block.bands
    # Padding may differ between batch rows. Laid end to end, they can leave out different rows.
    is_packed = has_padding and bool((bands.b0 > 0).any() or (bands.b1 < batch).any())
    if is_packed:
        bands, batch = bands.end_to_end(batch, len(block.queries), len(block.keys)), 1
    queries = _rows_to_pass(bands.q0, bands.q1, has_padding)
    keys = _rows_to_pass(bands.k0, bands.k1, has_padding)
    return IntervalCall(
        queries=Rows(queries.starts, queries.stops, packed=is_packed),
        keys=Rows(keys.starts, keys.stops, packed=is_packed),
        batch=batch,
        bands=bands.shift(queries.below(bands.q0) - bands.q0, keys.below(bands.k0) - bands.k0),
    )
