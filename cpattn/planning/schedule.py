"""Which key rows travel between which ranks, and in which round.

This is a pure function of mask and layouts, so every rank derives the same answer without a word.

In the plain ring, round `s` brings rank `r` what it needs of rank `r - 1 - s`. A round lasts as long as its
slowest rank, so the ring is kept only if its rounds are even. Otherwise each rank's foreign keys are cut
anew into rounds of equal work, and work on its own keys (`.`) fills what is left:

                the ring                 equal rounds
    rank 0    | 222222 | 11     |      | 1122 | 2222 |      A digit is a unit of work
    rank 1    | 00     | 222222 |      | 2222 | 0022 |      on the keys of that rank.
    rank 2    | 1111   | 00     |      | 001. | 111. |
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from cpattn_kernels.bands import Bands
from cpattn_kernels.ranges import Bools, Ints, Ranges, cdiv, expand, offsets, overlaps

from ..sequence.layout import Layout, runs_of

_EVEN = 1.02  # the ring is kept if its rounds cost no more than this factor over the busiest rank's work
_SHARDS_PER_ROUND = 2  # what the busiest sender or receiver moves in an average round
_SPARSE_SHARDS = 4  # rows that carry little work still count: this many shards of them make a round
_ALL = slice(None)


class Transfers(NamedTuple):
    """Runs of keys, each inside one run of the layout, that `receiver` needs from `owner`."""

    receiver: Ints
    owner: Ints
    start: Ints
    stop: Ints
    round: Ints

    def select(self, which: Ints | Bools | slice) -> Transfers:
        return Transfers._make(column[which] for column in self)

    @property
    def rows(self) -> Ints:
        return self.stop - self.start


class EqualRounds(NamedTuple):
    transfers: Transfers
    rounds: int
    opening_work: int  # on their own keys, which all ranks can do before the first round


class Load(NamedTuple):
    """Work is in visible pairs. The tables are `[rounds, ranks]`."""

    own: Ints  # each rank's work on its own keys
    local: Ints  # the part of that which is in no round
    work: Ints
    near: Ints  # the rows received or sent inside the node, whichever are more
    far: Ints  # the same between nodes
    rows: int  # all the rows that travel


class _Needs(NamedTuple):
    """The runs of keys that each rank's queries see, its own among them."""

    rank: Ints
    start: Ints
    stop: Ints


class _WeighedRing(NamedTuple):
    transfers: Transfers
    work: Ints  # of each transfer
    own_work: Ints  # of each rank, on its own keys


def top_up(work: Ints, spare: Ints) -> Ints:
    """Spread each rank's `spare` work over its rounds, `[rounds, ranks]`, so that the longest is shortest.

    As water fills a vessel: `level = min over n of (spare + the n lightest rounds) / n`.
    """
    lightest = np.sort(work, axis=0).cumsum(axis=0)
    n = np.arange(1, len(work) + 1)[:, None]
    level = ((lightest + spare) // n).min(axis=0)
    return np.maximum(level - work, 0)


def _sum_by(group: Ints, values: Ints, groups: int) -> Ints:
    totals = np.zeros(groups, dtype=np.int64)
    np.add.at(totals, group, values)
    return totals


class Schedule:
    def __init__(self, bands: Bands, layout: Layout, kv_layout: Layout) -> None:
        self.bands = bands
        self.layout = layout
        self.kv_layout = kv_layout
        self.ranks = layout.ranks
        self._keys = runs_of(kv_layout)
        # Each rank gets its own copy of the key axis, so that one array operation serves all ranks.
        self._stride = kv_layout.seq_len + 1

        queries = runs_of(layout)
        band, run = overlaps(bands.q0, bands.q1, queries.starts, queries.stops)
        rank = queries.owners[run]
        self._pieces = bands[band].clip(queries.starts[run], queries.stops[run]).shift(0, rank * self._stride)
        self.work = _sum_by(rank, self._pieces.pairs(), self.ranks)  # visible pairs per rank

        seen = Ranges(self._pieces.k0, self._pieces.k1)
        needer, start = np.divmod(seen.starts, self._stride)
        self._needs = _Needs(needer, start, start + seen.stops - seen.starts)

    def _on_own_axis(self, rank: Ints, positions: Ints) -> Ints:
        return positions + rank * self._stride

    def _ring(self, needed: Bools | slice = _ALL, held: Bools | slice = _ALL) -> Transfers:
        """Where some needs meet some runs of the layout."""
        needs = _Needs._make(column[needed] for column in self._needs)
        run_starts, run_stops = self._keys.starts[held], self._keys.stops[held]
        need, run = overlaps(needs.start, needs.stop, run_starts, run_stops)
        receiver, owner = needs.rank[need], self._keys.owners[held][run]
        transfers = Transfers(
            receiver=receiver,
            owner=owner,
            start=np.maximum(needs.start[need], run_starts[run]),
            stop=np.minimum(needs.stop[need], run_stops[run]),
            round=(receiver - 1 - owner) % self.ranks,
        )
        return transfers.select(receiver != owner)

    def ring_transfers(self, rank: int) -> tuple[Transfers, Transfers]:
        """What `rank` receives and sends in ring order."""
        return self._ring(needed=self._needs.rank == rank), self._ring(held=self._keys.owners == rank)

    @cached_property
    def fetched(self) -> Ints:
        """The number of foreign rows that each rank needs."""
        keys, needs = self._keys, self._needs
        held = Ranges(self._on_own_axis(keys.owners, keys.starts), self._on_own_axis(keys.owners, keys.stops))
        starts = self._on_own_axis(needs.rank, needs.start)
        stops = self._on_own_axis(needs.rank, needs.stop)
        own_rows = held.below(stops) - held.below(starts)
        return _sum_by(needs.rank, stops - starts - own_rows, self.ranks)

    def _work_of(self, transfers: Transfers) -> Ints:
        """The visible pairs that each transfer brings. The transfers ascend by receiver and start."""
        starts = self._on_own_axis(transfers.receiver, transfers.start)
        stops = self._on_own_axis(transfers.receiver, transfers.stop)
        piece, transfer = overlaps(self._pieces.k0, self._pieces.k1, starts, stops)
        pairs = self._pieces[piece].clip(k0=starts[transfer], k1=stops[transfer]).pairs()
        return _sum_by(transfer, pairs, len(starts))

    @cached_property
    def _weighed_ring(self) -> _WeighedRing | None:
        """`None` where the tokens are so finely dealt, as by per-document zigzag, that listing all would be slow.

        All pairs of ranks are then alike, and the ring is even.
        """
        bounds = self._keys.bounds
        meetings = (bounds.searchsorted(self._needs.stop) - bounds.searchsorted(self._needs.start)).sum()
        if meetings > max(4 * self.ranks**2, 30_000) and len(bounds) > 16 * self.ranks:
            return None
        transfers = self._ring()
        work = self._work_of(transfers)
        return _WeighedRing(transfers, work, own_work=self.work - _sum_by(transfers.receiver, work, self.ranks))

    def _table(self, round_: Ints, rank: Ints, values: Ints, rounds: int) -> Ints:
        """`[rounds, ranks]`: the sums of `values`."""
        return _sum_by(round_ * self.ranks + rank, values, rounds * self.ranks).reshape(rounds, self.ranks)

    @cached_property
    def equal_rounds(self) -> EqualRounds | None:
        """`None` where the ring's rounds are even already."""
        ring = self._weighed_ring
        if ring is None or len(ring.work) == 0:
            return None
        table = self._table(ring.transfers.round, ring.transfers.receiver, ring.work, self.ranks)
        duration = ring.own_work.max() + table.max(axis=1).sum()
        if duration <= _EVEN * self.work.max():
            return None
        foreign_work = self.work - ring.own_work
        transfers, rounds = self._cut(ring.transfers, share=ring.work / foreign_work[ring.transfers.receiver])
        return EqualRounds(transfers, rounds, opening_work=int(ring.own_work.min()))

    def _cut(self, transfers: Transfers, share: np.ndarray) -> tuple[Transfers, int]:
        """Cut each receiver's transfers, in order, into rounds with equal shares of its foreign work."""
        shard = self._keys.longest_shard
        most_sent = _sum_by(transfers.owner, transfers.rows, self.ranks).max()
        rounds = cdiv(int(max(self.fetched.max(), most_sent)), _SHARDS_PER_ROUND * shard)
        weight = np.maximum(share * rounds, transfers.rows / (_SPARSE_SHARDS * shard))

        # Lay each receiver's weights end to end. In integers, so that owner and receiver cut at the very same row.
        weight = np.ceil(weight * 2**20).astype(np.int64) * rounds
        total = _sum_by(transfers.receiver, weight, self.ranks)
        begin = offsets(weight)[:-1] - offsets(total)[transfers.receiver]
        per_round = total[transfers.receiver] // rounds

        # A piece for each transfer and each round that it reaches into.
        which, round_ = expand(begin // per_round, cdiv(begin + weight, per_round))
        whole = transfers.select(which)

        def first_key_of(round_: Ints) -> Ints:
            weight_before = np.clip(round_ * per_round[which] - begin[which], 0, weight[which])
            return whole.start + weight_before * whole.rows // weight[which]

        staggered = (round_ + whole.receiver) % rounds  # or all would ask the same owners at once
        pieces = whole._replace(start=first_key_of(round_), stop=first_key_of(round_ + 1), round=staggered)
        return pieces.select(pieces.start < pieces.stop), rounds

    def _even_load(self, nodes: Ints) -> Load:
        """Where all pairs of ranks are alike."""
        owners = np.arange(self.ranks) - np.arange(1, self.ranks)[:, None]
        is_far = nodes != nodes[owners]
        work = self.work // self.ranks
        rows = self.fetched // (self.ranks - 1)
        return Load(
            own=work,
            local=work,
            work=np.broadcast_to(work, is_far.shape),
            near=rows * ~is_far,
            far=rows * is_far,
            rows=int(self.fetched.sum()),
        )

    def load(self, nodes: Ints) -> Load:
        """What each round of `p2p` asks of each rank, when rank `r` is on node `nodes[r]`."""
        ring = self._weighed_ring
        if ring is None:
            return self._even_load(nodes)
        if self.equal_rounds is None:
            transfers, rounds, work, local = ring.transfers, self.ranks, ring.work, ring.own_work
        else:
            transfers, rounds, opening_work = self.equal_rounds
            work, local = self._work_of(transfers), np.full_like(ring.own_work, opening_work)
        table = self._table(transfers.round, transfers.receiver, work, rounds)
        table += top_up(table, ring.own_work - local)
        has_work = table.any(axis=1)

        def moved_rows(counted: Bools) -> Ints:
            received = self._table(transfers.round, transfers.receiver, transfers.rows * counted, rounds)
            sent = self._table(transfers.round, transfers.owner, transfers.rows * counted, rounds)
            return np.maximum(received, sent)[has_work]

        is_far = nodes[transfers.receiver] != nodes[transfers.owner]
        return Load(
            own=ring.own_work,
            local=local,
            work=table[has_work],
            near=moved_rows(~is_far),
            far=moved_rows(is_far),
            rows=int(self.fetched.sum()),
        )
