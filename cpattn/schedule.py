"""Which key rows travel between which ranks, and in which round.

This is a pure function of mask and layouts, so every rank derives the same answer without a word.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from cpattn_kernels.bands import Bands
from cpattn_kernels.ranges import Bools, Ints, Ranges, expand, offsets, overlaps

from .layout import Layout

_EVEN = 1.02  # the ring is kept if its rounds cost no more than this factor over the busiest rank's work
_SHARDS_PER_ROUND = 2  # what the busiest sender or receiver moves in an average round
_SPARSE_SHARDS = 4  # rows that carry little work still count: this many shards of them make a round


class Parcels(NamedTuple):
    """Runs of keys, each inside one run of the layout, that `receiver` needs from `owner`."""

    receiver: Ints
    owner: Ints
    start: Ints
    stop: Ints
    round: Ints

    def select(self, which: Ints | Bools | slice) -> Parcels:
        return Parcels(*(column[which] for column in self))

    @property
    def rows(self) -> Ints:
        return self.stop - self.start


class Load(NamedTuple):
    """Work is in visible pairs. The tables are `[rounds, ranks]`."""

    own: Ints  # each rank's work on its own keys
    local: Ints  # the part of that which is in no round
    work: Ints
    near: Ints  # the rows received or sent inside the node, whichever are more
    far: Ints  # the same between nodes
    rows: int  # all the rows that travel


def top_up(work: Ints, spare: Ints) -> Ints:
    """Spread each rank's `spare` work over its rounds, `[rounds, ranks]`, so that the longest is shortest."""
    level = ((np.sort(work, axis=0).cumsum(axis=0) + spare) // np.arange(1, len(work) + 1)[:, None]).min(axis=0)
    return np.maximum(level - work, 0)


def _sum_by(group: Ints, values: Ints, groups: int) -> Ints:
    totals = np.zeros(groups, dtype=np.int64)
    np.add.at(totals, group, values)
    return totals


class Schedule:
    def __init__(self, bands: Bands, layout: Layout, kv_layout: Layout) -> None:
        self.bands, self.layout, self.kv_layout, self.ranks = bands, layout, kv_layout, layout.ranks
        starts, stops = layout._bounds[:-1], layout._bounds[1:]
        band, run = overlaps(bands.q0, bands.q1, starts, stops)
        rank = layout._owners[run]
        # Each rank gets its own copy of the key axis, so that one array operation serves all ranks.
        self._stride = kv_layout.seq_len + 1
        self._pieces = bands[band].clip(starts[run], stops[run]).shift(0, rank * self._stride)
        self.work = _sum_by(rank, self._pieces.pairs(), self.ranks)  # visible pairs per rank
        needs = Ranges(self._pieces.k0, self._pieces.k1)
        self._needer, self._need_starts = np.divmod(needs.starts, self._stride)
        self._need_stops = self._need_starts + needs.stops - needs.starts

    def _ring(self, needs: Bools | slice = slice(None), held: Bools | slice = slice(None)) -> Parcels:
        """Where some needs meet some runs of the layout. Round `s` brings the keys of rank `r - 1 - s`."""
        bounds = self.kv_layout._bounds
        starts, stops, run_starts, run_stops = (
            self._need_starts[needs], self._need_stops[needs], bounds[:-1][held], bounds[1:][held]
        )  # fmt: skip
        need, run = overlaps(starts, stops, run_starts, run_stops)
        receiver, owner = self._needer[needs][need], self.kv_layout._owners[held][run]
        start, stop = np.maximum(starts[need], run_starts[run]), np.minimum(stops[need], run_stops[run])
        return Parcels(receiver, owner, start, stop, (receiver - 1 - owner) % self.ranks).select(receiver != owner)

    def ring_parcels(self, rank: int) -> tuple[Parcels, Parcels]:
        """What `rank` receives and sends in ring order."""
        return self._ring(needs=self._needer == rank), self._ring(held=self.kv_layout._owners == rank)

    @cached_property
    def fetched(self) -> Ints:
        """The number of foreign rows that each rank needs."""
        bounds, owners = self.kv_layout._bounds, self.kv_layout._owners
        held = Ranges(bounds[:-1] + owners * self._stride, bounds[1:] + owners * self._stride)
        starts, stops = (side + self._needer * self._stride for side in (self._need_starts, self._need_stops))
        return _sum_by(self._needer, stops - starts - (held.below(stops) - held.below(starts)), self.ranks)

    def _work_of(self, parcels: Parcels) -> Ints:
        """The visible pairs that each parcel brings. The parcels ascend by receiver and start."""
        starts, stops = (side + parcels.receiver * self._stride for side in (parcels.start, parcels.stop))
        piece, parcel = overlaps(self._pieces.k0, self._pieces.k1, starts, stops)
        return _sum_by(parcel, self._pieces[piece].clip(k0=starts[parcel], k1=stops[parcel]).pairs(), len(starts))

    @cached_property
    def _weighed(self) -> tuple[Parcels, Ints, Ints] | None:
        """All parcels in ring order, their work, and each rank's work on its own keys.

        `None` where the tokens are so finely dealt, as by per-document zigzag, that listing the parcels
        would be slow. All pairs of ranks are then alike, and the ring is even.
        """
        bounds = self.kv_layout._bounds
        meetings = (bounds.searchsorted(self._need_stops) - bounds.searchsorted(self._need_starts)).sum()
        if meetings > max(4 * self.ranks**2, 30_000) and len(bounds) > 16 * self.ranks:
            return None
        parcels = self._ring()
        work = self._work_of(parcels)
        return parcels, work, self.work - _sum_by(parcels.receiver, work, self.ranks)

    def _per_round(self, rounds: Ints, ranks: Ints, values: Ints, count: int) -> Ints:
        return _sum_by(rounds * self.ranks + ranks, values, count * self.ranks).reshape(count, self.ranks)

    @cached_property
    def equal_rounds(self) -> tuple[Parcels, int, int] | None:
        """Rounds of equal work, or `None` where the ring's are even already.

        Returns the parcels, the number of rounds, and the local work that every rank can do first.
        """
        if self._weighed is None:
            return None
        parcels, work, own = self._weighed
        table = self._per_round(parcels.round, parcels.receiver, work, self.ranks)
        if not len(work) or own.max() + table.max(axis=1).sum() <= _EVEN * self.work.max():
            return None
        cut, rounds = self._cut(parcels, work / (self.work - own)[parcels.receiver])
        return cut, rounds, int(own.min())

    def load(self, nodes: Ints) -> Load:
        """What each round of `p2p` asks of each rank, when rank `r` is on node `nodes[r]`."""
        rows = int(self.fetched.sum())
        if self._weighed is None:
            far = nodes != nodes[np.arange(self.ranks) - np.arange(1, self.ranks)[:, None]]
            share, each = self.work // self.ranks, self.fetched // (self.ranks - 1)
            return Load(share, share, np.broadcast_to(share, far.shape), each * ~far, each * far, rows)
        parcels, work, own = self._weighed
        count, local = self.ranks, own
        if self.equal_rounds is not None:
            parcels, count, first = self.equal_rounds
            work, local = self._work_of(parcels), np.full_like(own, first)
        table = self._per_round(parcels.round, parcels.receiver, work, count)
        table += top_up(table, own - local)
        far = nodes[parcels.receiver] != nodes[parcels.owner]
        near_rows, far_rows = (
            np.maximum(*(self._per_round(parcels.round, end, parcels.rows * kind, count) for end in parcels[:2]))
            for kind in (~far, far)
        )
        busy = table.any(axis=1)
        return Load(own, local, table[busy], near_rows[busy], far_rows[busy], rows)

    def _cut(self, parcels: Parcels, share: np.ndarray) -> tuple[Parcels, int]:
        """Cut each receiver's parcels, in order, into rounds with equal shares of its foreign work."""
        shard = int(self.kv_layout._counts.max())
        most = max(self.fetched.max(), _sum_by(parcels.owner, parcels.rows, self.ranks).max())
        rounds = int(np.ceil(most / (_SHARDS_PER_ROUND * shard)))
        weight = np.maximum(share * rounds, parcels.rows / (_SPARSE_SHARDS * shard))
        # From here on in integers, so that owner and receiver cut at the very same row.
        weight = np.ceil(weight * 2**20).astype(np.int64) * rounds
        total = _sum_by(parcels.receiver, weight, self.ranks)
        begin = offsets(weight)[:-1] - offsets(total)[parcels.receiver]
        step = total[parcels.receiver] // rounds
        which, round_ = expand(begin // step, -(-(begin + weight) // step))
        parcels, begin, weight, step = parcels.select(which), begin[which], weight[which], step[which]
        start, stop = (
            parcels.start + np.clip(edge * step - begin, 0, weight) * parcels.rows // weight
            for edge in (round_, round_ + 1)
        )
        round_ = (round_ + parcels.receiver) % rounds  # or all would ask the same owners at once
        return Parcels(parcels.receiver, parcels.owner, start, stop, round_).select(start < stop), rounds
