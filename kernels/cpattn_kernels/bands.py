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

Tightening shrinks each bound to what the others allow, in this order:

    queries      q0 = max(q0, k0 - hi)         q1 = min(q1, k1 - lo)
    keys         k0 = max(k0, q0 + lo)         k1 = min(k1, q1 + hi)
    diagonals    lo = max(lo, k0 - q1 + 1)     hi = min(hi, k1 - 1 - q0)

Each diagonal then cuts a triangle off a corner, so with `T(n) = n * (n + 1) / 2` a band shows

    (q1 - q0) * (k1 - k0) - T(lower_corner) - T(upper_corner)    pairs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .indexing.ranges import Bools, Ints, Ranges, cdiv, expand, overlaps, runs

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


class _Slabs(NamedTuple):
    """Runs of queries, each within one band."""

    band: Ints
    first: Ints
    last: Ints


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
        bounds = np.maximum(self.table, other.table)  # the fields alternate between lower and upper bounds
        bounds[1::2] = np.minimum(self.table[1::2], other.table[1::2])
        return Bands.of(*bounds)

    def shift(self, dq: Column, dk: Column) -> Bands:
        """Move the queries by `dq` and the keys by `dk`."""
        diagonals = self.lo + dk - dq, self.hi + dk - dq
        return Bands.of(self.q0 + dq, self.q1 + dq, self.k0 + dk, self.k1 + dk, *diagonals, self.b0, self.b1)

    def with_keys_moved(self, starts: Ints, stops: Ints, places: Ints) -> Bands:
        """These bands after each run of keys, of which `starts` ascend, has moved to begin at its place.

        A band falls into a piece for each run. Rectangles that come to lie side by side, with the same queries, join.
        """
        band, run = overlaps(self.k0, self.k1, starts, stops)
        pieces = self[band].clip(k0=starts[run], k1=stops[run]).shift(0, (places - starts)[run])
        is_rectangle = pieces.is_rectangle
        rectangles = pieces[is_rectangle]
        if len(rectangles) < 2:
            return pieces
        sides = np.stack([rectangles.b1, rectangles.b0, rectangles.q1, rectangles.q0])
        order = np.lexsort((rectangles.k0, *sides))
        rectangles = rectangles[order]
        has_same_queries = ~np.diff(sides[:, order]).any(axis=0)
        first, last = runs(has_same_queries & (rectangles.k0[1:] == rectangles.k1[:-1]))
        left = rectangles[first]
        joined = Bands.of(left.q0, left.q1, left.k0, rectangles.k1[last], b0=left.b0, b1=left.b1)
        return Bands.join([joined, pieces[~is_rectangle]])

    def transpose(self) -> Bands:
        """The same bands with queries and keys exchanged."""
        return Bands(np.stack([self.k0, self.k1, self.q0, self.q1, -self.hi, -self.lo, self.b0, self.b1]))

    def by_batch_row(self, batch: int) -> tuple[Ints, Ints]:
        """For each band in each of its batch rows: the band's number, and that row."""
        return expand(self.b0, np.minimum(self.b1, batch))

    def end_to_end(self, batch: int, queries: int, keys: int) -> Bands:
        """A band for each batch row, with the batch rows laid end to end. Each has so many queries and keys."""
        which, row = self.by_batch_row(batch)
        moved = self[which].shift(row * queries, row * keys)
        return Bands.of(*moved.table[:6])

    def split_queries(self, height: Column) -> Bands:
        """Cut each band into slabs of `height` queries. Its last slab may have fewer."""
        count = cdiv(self.q1 - self.q0, height)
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
    def is_rectangle(self) -> Bools:
        return (self.lower_corner == 0) & (self.upper_corner == 0)

    @property
    def _batch_rows(self) -> Ints:
        return np.where(self.b1 == FAR, 1, self.b1 - self.b0)

    def pairs(self) -> Ints:
        """The visible pairs of each band. A band that covers every batch row counts one row."""
        lower, upper = self.lower_corner, self.upper_corner
        hidden = (lower * (lower + 1) + upper * (upper + 1)) // 2
        return ((self.q1 - self.q0) * (self.k1 - self.k0) - hidden) * self._batch_rows

    def pairs_per_full_key(self) -> Ints:
        """The visible pairs of a key that neither diagonal hides from any query, counted as in `pairs`."""
        return (self.q1 - self.q0) * self._batch_rows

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

    def _slabs(self, queries: Ranges, keys: Ranges) -> _Slabs:
        """Cut the held queries of each band wherever a diagonal enters or leaves the held keys or the band's own."""
        band, held = overlaps(self.q0, self.q1, queries.starts, queries.stops)
        top = np.maximum(self.q0[band], queries.starts[held])
        bottom = np.minimum(self.q1[band], queries.stops[held])

        # A piece is one band in one run of held queries. A cut is a piece and the query at which a slab begins.
        each_piece = np.arange(len(band))
        cuts = [(each_piece, top), (each_piece, (self.k0 - self.lo)[band]), (each_piece, (self.k1 - self.hi)[band])]
        key_edges = np.stack([keys.starts, keys.stops], axis=1).ravel()
        for diagonal in (self.lo[band], self.hi[band]):
            enters, leaves = np.maximum(top + diagonal, self.k0[band]), np.minimum(bottom + diagonal, self.k1[band] + 1)
            piece, edge = expand(key_edges.searchsorted(enters), key_edges.searchsorted(leaves))
            cuts.append((piece, key_edges[edge] - diagonal[piece]))
        piece, query = (np.concatenate(column) for column in zip(*cuts, strict=True))

        is_inside = (top[piece] <= query) & (query < bottom[piece])
        stride = bottom.max(initial=1)
        piece, first = np.divmod(np.unique(piece[is_inside] * stride + query[is_inside]), stride)
        last = bottom[piece] - 1
        last[:-1] = np.where(piece[1:] == piece[:-1], first[1:] - 1, last[:-1])
        return _Slabs(band[piece], first, last)

    def localize(self, queries: Ranges, keys: Ranges) -> Bands:
        """The bands among the given positions, in the rows of two buffers that hold just those.

        Both buffers ascend, so a query sees one run of key rows per band, and from one query row to the
        next each end of that run stays or moves on. Rows whose ends move as a band's do come out as one
        band. So the two zigzag chunks of a rank against themselves are a single causal triangle:

            positions   0 1 . . 4 5         rows   0 1 2 3
                    0   # . . . . .            0   # . . .
                    1   # # . . . .            1   # # . .
                    4   # # . . # .            2   # # # .
                    5   # # . . # #            3   # # # #
        """
        if not len(keys):
            return self[:0]
        band, first, last = self._slabs(queries, keys)
        if not len(band):
            return self[:0]
        whole = self[band]

        # The run of key rows at each slab's first and last query.
        first_start, last_start, next_start = keys.below(
            np.maximum(whole.k0, np.stack([first, last, first + 1]) + whole.lo)
        )
        first_stop, last_stop, earlier_stop = keys.below(
            np.minimum(whole.k1, np.stack([first, last, first - 1]) + whole.hi + 1)
        )
        # How far each end moves per query within a slab, and from one slab to the next.
        start_slope, stop_slope = next_start - first_start, first_stop - earlier_stop
        start_step, stop_step = first_start[1:] - last_start[:-1], first_stop[1:] - last_stop[:-1]

        # In a band, the start rests and then moves; the stop moves and then rests.
        start_fits = (start_slope[:-1] <= start_step) & (start_step <= start_slope[1:])
        stop_fits = (stop_slope[:-1] >= stop_step) & (stop_step >= stop_slope[1:])
        head, tail = runs((band[1:] == band[:-1]) & start_fits & stop_fits)
        q0, q1 = queries.below(first[head]), queries.below(last[tail]) + 1
        lo, hi = last_start[tail] - (q1 - 1), first_stop[head] - 1 - q0
        return Bands.of(q0, q1, first_start[head], last_stop[tail], lo, hi, whole.b0[head], whole.b1[head])
