"""Sets of integer positions, held as half-open ranges."""

from __future__ import annotations

from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Counts = TypeVar("Counts", int, Ints)


def cdiv(a: Counts, b: Counts | int) -> Counts:
    """`a / b`, rounded up."""
    return -(-a // b)


def next_power_of_2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def ints(values: ArrayLike) -> Ints:
    return np.array(values, dtype=np.int64, ndmin=1)


def offsets(counts: Ints) -> Ints:
    """`[0, c0, c0 + c1, ...]`: where pieces of these sizes begin when laid back to back."""
    result = np.zeros(len(counts) + 1, dtype=np.int64)
    counts.cumsum(out=result[1:])
    return result


def sum_by(group: Ints, values: Ints, groups: int) -> Ints:
    totals = np.zeros(groups, dtype=np.int64)
    np.add.at(totals, group, values)
    return totals


def distinct(values: Ints) -> Ints:
    """As `np.unique`, whose hash table is slower than a sort."""
    values = np.sort(values)
    return values[np.diff(values, prepend=values[:1] - 1) > 0]


def expand(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Every integer of every range in order, as (index of its range, the integer)."""
    counts = np.maximum(stops - starts, 0)
    which = np.arange(len(counts)).repeat(counts)
    return which, np.arange(len(which)) + (starts + counts - counts.cumsum()).repeat(counts)


def overlaps(starts: Ints, stops: Ints, sorted_starts: Ints, sorted_stops: Ints) -> tuple[Ints, Ints]:
    """The index pairs of ranges that meet. The second list is ascending and disjoint."""
    return expand(sorted_stops.searchsorted(starts, "right"), sorted_starts.searchsorted(stops))


def runs(joined: Bools) -> tuple[Ints, Ints]:
    """The first and last index of each run, where `joined[i]` ties item `i` to item `i + 1`."""
    breaks = (~joined).nonzero()[0]
    return np.concatenate(([0], breaks + 1)), np.concatenate((breaks, [len(joined)]))


class OrderedRanges:
    """Disjoint ranges of positions, in any order. A buffer that holds them has one row for each, in that order."""

    def __init__(self, starts: Ints, stops: Ints) -> None:
        self.starts = starts
        self.stops = stops

    @cached_property
    def _offsets(self) -> Ints:
        return offsets(self.stops - self.starts)

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def positions(self) -> Ints:
        return expand(self.starts, self.stops)[1]


class Ranges(OrderedRanges):
    """An ascending set of positions."""

    def __init__(self, starts: Ints, stops: Ints) -> None:
        """The union of any ranges, which may be empty, overlap or come unsorted."""
        order = (starts < stops).nonzero()[0]
        order = order[starts[order].argsort(kind="stable")]
        starts, stops = starts[order], np.maximum.accumulate(stops[order])
        if len(starts) > 1:
            first, last = runs(starts[1:] <= stops[:-1])
            starts, stops = starts[first], stops[last]
        super().__init__(starts, stops)

    @classmethod
    def whole(cls, length: int) -> Ranges:
        return cls(ints(0), ints(length))

    def below(self, positions: Ints) -> Ints:
        """How many members lie below each position. For a member, that is its buffer row."""
        if not len(self.starts):
            return np.zeros_like(positions)
        which = np.maximum(self.starts.searchsorted(positions, "right") - 1, 0)
        inside = np.maximum(np.minimum(positions, self.stops[which]) - self.starts[which], 0)
        return self._offsets[which] + inside

    def without(self, other: Ranges) -> Ranges:
        edges = distinct(np.concatenate([self.starts, self.stops, other.starts, other.stops]))
        is_kept = np.diff(self.below(edges)) > np.diff(other.below(edges))
        return Ranges(edges[:-1][is_kept], edges[1:][is_kept])
