"""Finding the bands of two tables that share a pair, without trying each against each.

A band is a range along each of four axes: queries, keys, diagonals and batch rows. Only bands whose ranges overlap
along every axis can meet. So one axis is swept, if that leaves few candidates. If none does, the longer table is
halved, and each half is tried against those of the other table that reach it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import Bools, Ints, expand

_AXES = 4
_FEW_CANDIDATES = 2**14
_CANDIDATES_PER_BAND = 4
_TESTED_AT_ONCE = 2**18


class _Boxes(NamedTuple):
    """Some bands of a table, by their numbers in it."""

    numbers: Ints
    starts: Ints  # `[axes, bands]`
    stops: Ints

    @classmethod
    def of(cls, bands: Bands) -> _Boxes:
        return cls(np.arange(len(bands)), bands.table[::2], np.stack([bands.q1, bands.k1, bands.hi + 1, bands.b1]))

    def select(self, which: Ints | Bools) -> _Boxes:
        return _Boxes(self.numbers[which], self.starts[:, which], self.stops[:, which])

    def reach(self, others: _Boxes) -> Bools:
        """Whether each overlaps the box around all `others`."""
        low, high = others.starts.min(axis=1, keepdims=True), others.stops.max(axis=1, keepdims=True)
        return ((self.starts < high) & (low < self.stops)).all(axis=0)


class _Sweep(NamedTuple):
    """For each outer box, the inner ones that start inside it: `order[first:stop]`."""

    order: Ints
    first: Ints
    stop: Ints

    @classmethod
    def of(cls, outer: _Boxes, inner: _Boxes, axis: int, *, with_ties: bool) -> _Sweep:
        order = inner.starts[axis].argsort(kind="stable")
        starts = inner.starts[axis, order]
        first = starts.searchsorted(outer.starts[axis], "left" if with_ties else "right")
        return cls(order, first, starts.searchsorted(outer.stops[axis]))

    def size(self) -> int:
        return int((self.stop - self.first).sum())

    def pairs(self) -> tuple[Ints, Ints]:
        outer, place = expand(self.first, self.stop)
        return outer, self.order[place]


def _swept(a: _Boxes, b: _Boxes) -> tuple[Ints, Ints] | None:
    """The pairs that overlap along an axis on which they are few."""
    most = _FEW_CANDIDATES + _CANDIDATES_PER_BAND * (len(a.numbers) + len(b.numbers))
    for axis in range(_AXES):
        sweeps = _Sweep.of(a, b, axis, with_ties=True), _Sweep.of(b, a, axis, with_ties=False)
        if sum(sweep.size() for sweep in sweeps) <= most:
            (a_earlier, b_later), (b_earlier, a_later) = (sweep.pairs() for sweep in sweeps)
            return a.numbers[np.concatenate([a_earlier, a_later])], b.numbers[np.concatenate([b_later, b_earlier])]
    return None


def _halved(longer: _Boxes, other: _Boxes) -> list[tuple[_Boxes, _Boxes]]:
    """Along the axis that leaves the halves the fewest of the other table."""
    ways = []
    for axis in range(_AXES):
        order = (longer.starts[axis] + longer.stops[axis]).argsort(kind="stable")
        halves = [longer.select(half) for half in np.array_split(order, 2)]
        ways.append([(half, other.reach(half)) for half in halves])
    best = min(ways, key=lambda way: sum(int(reaches.sum()) for _, reaches in way))
    return [(half, other.select(reaches)) for half, reaches in best]


def _candidates(a: _Boxes, b: _Boxes) -> Iterator[tuple[Ints, Ints]]:
    if (pairs := _swept(a, b)) is not None:
        yield pairs
    elif len(a.numbers) >= len(b.numbers):
        for half, near in _halved(a, b):
            yield from _candidates(half, near)
    else:
        for half, near in _halved(b, a):
            yield from _candidates(near, half)


def _meet(a: Bands, b: Bands) -> Bools:
    """Whether each band shows a pair that its counterpart shows too."""
    q0, k0, lo, b0 = np.maximum(a.table[::2], b.table[::2])
    q1, k1, hi, b1 = np.minimum(a.table[1::2], b.table[1::2])
    return (q0 < q1) & (k0 < k1) & (b0 < b1) & (np.maximum(lo, k0 - q1 + 1) <= np.minimum(hi, k1 - 1 - q0))


def pairs(a: Bands, b: Bands) -> Iterator[tuple[Ints, Ints]]:
    """The numbers of the bands that meet, some at a time. Each pair comes once."""
    for all_first, all_second in _candidates(_Boxes.of(a), _Boxes.of(b)):
        for begin in range(0, len(all_first), _TESTED_AT_ONCE):
            first, second = (each[begin : begin + _TESTED_AT_ONCE] for each in (all_first, all_second))
            meets = _meet(a[first], b[second])
            yield first[meets], second[meets]
