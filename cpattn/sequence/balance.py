"""Dealing tokens to ranks so that each gets equal attention work and few foreign keys, under any mask.

`packing.py` does better for plain packed documents.

The documents are lined up from the lightest per token to the heaviest, each with its own light tokens
first. A rank takes some tokens from the heavy end and the rest from the light end:

    [a][bb][ccc][ddddd][eeeeeeeeeeeee]
    rank 0 -->                 <-- rank 0

Because the light end adds so little work, a rank takes as much of the heaviest document as balance
allows, and short documents go whole. What remains is lined up anew for the next rank.

A rank with `n` tokens that takes `h` of them from the heavy end has the work

    load(h) = work(the h heaviest places) + work(the n - h lightest)

It takes the `h` whose load is nearest to `remaining work / remaining ranks`. An `h` at which one end
stops between two documents is preferred, if no rank then needs more than `_SLACK` times the mean.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import Ints, offsets, runs

_SLACK = 1.005  # a rank may exceed the mean work by this factor to avoid cutting a document
_BLOCKS_PER_RANK = 4


def _document_bounds(bands: Bands, seq_len: int) -> Ints:
    """Cuts between queries that no band crosses."""
    order = bands.q0.argsort(kind="stable")
    starts = bands.q0[order]
    stops = np.maximum.accumulate(bands.q1[order])
    if len(starts):
        # Neighbours that share keys, such as a prefix and its continuation, belong together.
        share_keys = bands.k0[order][1:] < np.maximum.accumulate(bands.k1[order])[:-1]
        share_queries = starts[1:] < stops[:-1]
        first, last = runs(share_queries | share_keys)
        starts, stops = starts[first], stops[last]
    return np.unique(np.concatenate([[0, seq_len], starts, stops]))


class _End(NamedTuple):
    """The first `count` tokens from one end of the line."""

    begins: Ints  # where each document begins among them, and then `count`
    places: Ints  # their places in the line

    def shares(self, taken: int) -> Ints:
        """How many of the first `taken` lie in each document."""
        return np.diff(np.minimum(self.begins, taken))


def _end(outermost: Ints, sizes: Ints, count: int, direction: int) -> _End:
    """The documents come in the order seen from that end, each with its size and its outermost place."""
    begins = offsets(sizes)
    begins = np.minimum(begins[: begins.searchsorted(count) + 1], count)
    origins = outermost[: len(begins) - 1] - direction * begins[:-1]
    return _End(begins, origins.repeat(np.diff(begins)) + direction * np.arange(count))


class _Line:
    """The tokens that are still to be dealt. Document `i` has the places `start[i]:stop[i]` left."""

    def __init__(self, work: Ints, bounds: Ints, ranks: int) -> None:
        self._work = work
        self._work_before = offsets(work)
        self._start = bounds[:-1].copy()
        self._stop = bounds[1:].copy()
        self._remaining = int(self._work_before[-1])
        self._allowed = self._work_before[-1] / ranks * _SLACK

    def _sort_documents(self) -> None:
        is_left = self._start < self._stop
        start, stop = self._start[is_left], self._stop[is_left]
        work_per_token = (self._work_before[stop] - self._work_before[start]) / (stop - start)
        order = work_per_token.argsort(kind="stable")
        self._start, self._stop = start[order], stop[order]

    def _choose(self, load: Ints, clean: Ints, later_ranks: int) -> int:
        """How many tokens to take from the heavy end. The `clean` numbers spare a cut."""
        miss = np.abs(load - self._remaining / (later_ranks + 1))
        suits_this_rank = load[clean] <= self._allowed
        suits_later_ranks = self._remaining - load[clean] <= self._allowed * later_ranks
        clean = clean[suits_this_rank & suits_later_ranks]
        if len(clean):
            return int(clean[miss[clean].argmin()])
        return int(len(miss) - 1 - miss[::-1].argmin())  # the largest of the best

    def deal(self, count: int, later_ranks: int) -> Ints:
        """Remove one rank's tokens, and return their places."""
        self._sort_documents()
        sizes = self._stop - self._start
        light = _end(self._start, sizes, count, direction=1)
        heavy = _end(self._stop[::-1] - 1, sizes[::-1], count, direction=-1)
        load = offsets(self._work[heavy.places]) + offsets(self._work[light.places])[::-1]
        taken = self._choose(load, np.concatenate([heavy.begins, count - light.begins]), later_ranks)

        self._remaining -= int(load[taken])
        from_light, from_heavy = light.shares(count - taken), heavy.shares(taken)
        self._start[: len(from_light)] += from_light
        self._stop[::-1][: len(from_heavy)] -= from_heavy
        return np.concatenate([heavy.places[:taken], light.places[: count - taken]])


def _lightest_first(work: Ints, bounds: Ints, block: int) -> Ints:
    """The position at each place of the line: within each document, by the ascending work of blocks of tokens."""
    if block > 1:
        firsts = np.arange(0, len(work), block)
        sizes = np.diff(firsts, append=len(work))
        work = (np.add.reduceat(work, firsts) // sizes).repeat(sizes)
    drops = np.flatnonzero(work[1:] < work[:-1]) + 1
    if np.isin(drops, bounds).all():
        return np.arange(len(work))
    document = np.arange(len(bounds) - 1).repeat(np.diff(bounds))
    return np.lexsort((work, document))


def balance(bands: Bands, counts: Ints) -> tuple[Ints, Ints]:
    """The lengths and owners of the runs of a layout in which rank `r` holds `counts[r]` tokens."""
    seq_len, ranks = int(counts.sum()), len(counts)
    if ranks == 1 or seq_len == 0:
        return counts, np.arange(ranks)
    work = bands.pairs_per_query(seq_len)
    bounds = _document_bounds(bands, seq_len)
    # Where batch rows differ, work goes up and down. Sorting single tokens would scatter them, and the bands too.
    has_unlike_rows = len(np.unique(bands.b0)) > 1
    position = _lightest_first(work, bounds, max(seq_len // ranks // _BLOCKS_PER_RANK, 1) if has_unlike_rows else 1)
    line = _Line(work[position], bounds, ranks)

    owner = np.empty(seq_len, dtype=np.int64)
    heaviest_position = np.zeros(ranks, dtype=np.int64)
    for rank, count in enumerate(counts[counts > 0].tolist()):
        dealt = position[line.deal(count, later_ranks=ranks - 1 - rank)]
        owner[dealt] = rank
        heaviest_position[rank] = dealt[0]

    # Ranks that share a document become neighbours, and so tend to share a node.
    renamed = np.lexsort((heaviest_position, -counts)).argsort()
    first, last = runs(owner[1:] == owner[:-1])
    return last + 1 - first, renamed[owner[first]]
