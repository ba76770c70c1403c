"""Bands: the one shape that every mask is made of.

A band is a rectangle of queries and keys cut by two diagonals, in a range of batch rows:

         k0        k1
      q0  # # # . .       visible where  q0 <= q < q1,  k0 <= k < k1,
          # # # # .       lo <= k - q <= hi  and  b0 <= batch row < b1
          . # # # #
      q1  . . # # #

A `Bands` is a table of disjoint bands, so that planning is array arithmetic. Its bands are always
tight: each query sees a key, each key is seen, and both diagonals touch the rectangle. A kernel
therefore never meets an empty row and never reads padding.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .ranges import Bools, Ints, Ranges, expand, overlaps, runs

FAR = 1 << 40  # beyond any position or batch row: "unbounded"
Column = Ints | int


class Band(NamedTuple):
    q0: int
    q1: int
    k0: int
    k1: int
    lo: int
    hi: int
    b0: int
    b1: int


class Bands:
    def __init__(self, table: Ints) -> None:
        """`table` is `[8, n]`, in the order of `Band`'s fields, and already tight."""
        self.table = table
        self.q0, self.q1, self.k0, self.k1, self.lo, self.hi, self.b0, self.b1 = table

    @classmethod
    def of(
        cls,
        q0: Column,
        q1: Column,
        k0: Column,
        k1: Column,
        lo: Column = -FAR,
        hi: Column = FAR,
        b0: Column = 0,
        b1: Column = FAR,
    ) -> Bands:
        """Tighten the given bands and drop the empty ones. The others keep their order."""
        q0, q1 = np.maximum(q0, k0 - hi), np.minimum(q1, k1 - lo)
        k0, k1 = np.maximum(k0, q0 + lo), np.minimum(k1, q1 + hi)
        lo, hi = np.maximum(lo, k0 - q1 + 1), np.minimum(hi, k1 - 1 - q0)
        keep = np.atleast_1d((q0 < q1) & (k0 < k1) & (lo <= hi) & (b0 < b1))
        table = np.empty((8, len(keep)), dtype=np.int64)
        for field, column in enumerate((q0, q1, k0, k1, lo, hi, b0, b1)):
            table[field] = column
        return cls(table if keep.all() else table[:, keep])

    @classmethod
    def join(cls, parts: Sequence[Bands]) -> Bands:
        return cls(np.concatenate([part.table for part in parts], axis=1))

    def __len__(self) -> int:
        return self.table.shape[1]

    def __iter__(self) -> Iterator[Band]:
        return map(Band._make, self.table.T.tolist())

    def __getitem__(self, which: Ints | Bools | slice) -> Bands:
        return Bands(self.table[:, which])

    def clip(self, q0: Column = 0, q1: Column = FAR, k0: Column = 0, k1: Column = FAR) -> Bands:
        """What lies inside a rectangle: the same one for all bands, or one for each."""
        queries = np.maximum(self.q0, q0), np.minimum(self.q1, q1)
        keys = np.maximum(self.k0, k0), np.minimum(self.k1, k1)
        return Bands.of(*queries, *keys, self.lo, self.hi, self.b0, self.b1)

    def intersect(self, other: Bands) -> Bands:
        """Each band cut to its counterpart in `other`."""
        bounds = np.maximum(self.table, other.table)
        bounds[1::2] = np.minimum(self.table[1::2], other.table[1::2])
        return Bands.of(*bounds)

    def shift(self, dq: Column, dk: Column) -> Bands:
        diagonals = self.lo + dk - dq, self.hi + dk - dq
        return Bands.of(self.q0 + dq, self.q1 + dq, self.k0 + dk, self.k1 + dk, *diagonals, self.b0, self.b1)

    def transpose(self) -> Bands:
        """The same bands with queries and keys exchanged."""
        return Bands(np.stack([self.k0, self.k1, self.q0, self.q1, -self.hi, -self.lo, self.b0, self.b1]))

    def split_queries(self, height: Column) -> Bands:
        """Cut each band into slabs of `height` queries. Its last slab may have fewer."""
        count = -((self.q0 - self.q1) // height)
        which, slab = expand(np.zeros_like(count), count)
        height = np.broadcast_to(height, count.shape)[which]
        q0 = self.q0[which] + slab * height
        return self[which].clip(q0, q0 + height)

    @property
    def lower_corner(self) -> Ints:
        """The side of the triangle that `lo` cuts off the rectangle; 0 if it cuts nothing."""
        return self.lo - (self.k0 - self.q1 + 1)

    @property
    def upper_corner(self) -> Ints:
        """The side of the triangle that `hi` cuts off the rectangle; 0 if it cuts nothing."""
        return (self.k1 - 1 - self.q0) - self.hi

    @property
    def _batch_rows(self) -> Ints:
        return np.where(self.b1 == FAR, 1, self.b1 - self.b0)

    def pairs(self) -> Ints:
        """The visible pairs of each band. A band that covers every batch row counts one row."""
        lower, upper = self.lower_corner, self.upper_corner
        hidden = (lower * (lower + 1) + upper * (upper + 1)) // 2
        return ((self.q1 - self.q0) * (self.k1 - self.k0) - hidden) * self._batch_rows

    def pairs_per_query(self, queries: int) -> Ints:
        """The visible pairs in each of the first `queries` rows, counted as in `pairs`."""
        # A row's count is piecewise linear in the row, so its second difference is sparse.
        bends = np.zeros(queries + 2, dtype=np.int64)
        first = np.minimum(self.k1, self.q0 + self.hi + 1) - self.k0
        last = self.k1 - np.maximum(self.k0, self.q1 - 1 + self.lo)
        for row, change in (
            (self.q0, first),
            (self.q0 + 1, 1 - first),
            (self.q0 + 1 + self.upper_corner, -1),
            (self.q1 - self.lower_corner, -1),
            (self.q1, 1 - last),
            (self.q1 + 1, last),
        ):
            np.add.at(bends, row, change * self._batch_rows)
        return bends.cumsum().cumsum()[:queries]

    def localize(self, queries: Ranges, keys: Ranges) -> Bands:
        """The bands among the given positions, in the rows of two buffers that hold just those.

        Both buffers ascend, so a query sees one run of key rows per band, and from one query row to the
        next each end of that run stays or moves on. Rows whose ends move as a band's do come out as one
        band: the two zigzag chunks of a rank against themselves are a single causal triangle.
        """
        band, held = overlaps(self.q0, self.q1, queries.starts, queries.stops)
        if not len(band) or not len(keys):
            return self[:0]
        top, bottom = (
            np.maximum(self.q0[band], queries.starts[held]),
            np.minimum(self.q1[band], queries.stops[held]),
        )

        # Cut into slabs wherever a diagonal enters or leaves the held keys or the band's own.
        edges = np.stack([keys.starts, keys.stops], axis=1).ravel()
        piece = np.arange(len(band))
        cuts = [(piece, top), (piece, (self.k0 - self.lo)[band]), (piece, (self.k1 - self.hi)[band])]
        for diagonal in (self.lo[band], self.hi[band]):
            which, edge = expand(edges.searchsorted(top + diagonal), edges.searchsorted(bottom + diagonal))
            cuts.append((which, edges[edge] - diagonal[which]))
        piece, row = (np.concatenate(column) for column in zip(*cuts, strict=True))
        inside = (top[piece] <= row) & (row < bottom[piece])
        span = bottom.max()
        piece, first = np.divmod(np.unique(piece[inside] * span + row[inside]), span)
        last = bottom[piece] - 1
        last[:-1] = np.where(piece[1:] == piece[:-1], first[1:] - 1, last[:-1])

        # The run of key rows at each slab's first and last query, and how its ends move within the slab.
        slabs = self[band[piece]]
        start = keys.below(np.maximum(slabs.k0, np.stack([first, last, first + 1]) + slabs.lo))
        stop = keys.below(np.minimum(slabs.k1, np.stack([first, last, first - 1]) + slabs.hi + 1))
        start_slope, stop_slope = start[2] - start[0], stop[0] - stop[2]
        start_step, stop_step = start[0, 1:] - start[1, :-1], stop[0, 1:] - stop[1, :-1]

        # In a band, the start rests and then moves; the stop moves and then rests.
        head, tail = runs(
            (np.diff(band[piece]) == 0)
            & (start_slope[:-1] <= start_step) & (start_step <= start_slope[1:])
            & (stop_slope[:-1] >= stop_step) & (stop_step >= stop_slope[1:])
        )  # fmt: skip
        q0, q1 = queries.below(first[head]), queries.below(last[tail]) + 1
        diagonals = start[1, tail] - (q1 - 1), stop[0, head] - 1 - q0
        return Bands.of(q0, q1, start[0, head], stop[1, tail], *diagonals, slabs.b0[head], slabs.b1[head])
