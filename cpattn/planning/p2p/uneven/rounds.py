"""The schedule for any mask and layout: each rank's foreign keys are cut into rounds of equal work.

                the ring                 equal rounds
    rank 0    | 222222 | 11     |      | 1122 | 2222 |      A digit is a unit of work
    rank 1    | 00     | 222222 |      | 2222 | 0022 |      on the keys of that rank.
    rank 2    | 1111   | 00     |      | 001  | 111  |

Keys of its own node are cut for each rank alone. Keys from other nodes cross once, so all ranks of a node must take
them in the same round. They are sorted into *audiences*, by which of those ranks need them, and each audience's keys
are cut. So every rank still has an equal share of its work in each round.

Those keys take two hops to come, and their gradients two to go back. A first and a last round with only keys of
the rank's own node hide the extra hop.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import Bools, Ints, Ranges, cdiv, distinct, expand, offsets, sum_by

from ...hardware.topology import Nodes
from ...needs import Needs, Transfers
from ..schedule import NEAR, RECEIVED, SENT, Load, Moves, Schedule
from .partition import Parts, cut
from .segments import Segments

_SHARDS_PER_ROUND = 2  # what the busiest receiver gets in an average round, or twice that if its work is too little
_CROSSING_SHARDS = 1 / 3  # per round and rank; more than that between nodes is spread over more rounds,
_MOST_FOR_CROSSINGS = 3  # up to so many
_LEAST_WORK_FOR_ENDS = 0.5  # in full rounds
_SPARSE_SHARDS = 4  # rows that carry little work still count: this many shards of them make a round
_PIECES_PER_SHARD = 32  # pieces are not cut finer than this, since each may be a band
# In shards per round. A rank that moves more between nodes is helped by its node's other ranks.
_BUSY_RECEIVER = 0.25
_BUSY_SENDER = 0.7  # help for a sender costs one more hop
_RELAY_GROUP = 8  # ranks; in a larger node, groups of this size relay too, so that no owner serves all


class _Crossings(NamedTuple):
    """Runs of keys, each with its way into a node."""

    segment: Ints
    owner: Ints
    start: Ints
    stop: Ints
    round: Ints
    relay: Ints

    def select(self, which: Ints | Bools) -> _Crossings:
        return _Crossings._make(column[which] for column in self)

    def to(self, receiver: Ints) -> Transfers:
        return Transfers(receiver, self.owner, self.start, self.stop)


class CutSchedule(Schedule):
    """`full_round` is the work that makes a round long beside its fixed costs."""

    def __init__(self, needs: Needs, nodes: Nodes, full_round: int) -> None:
        self.needs = needs
        self.least_own_work = int(needs.own_work.min())
        self._shard = max(needs.keys.longest_shard, 1)
        self._least_piece = cdiv(self._shard, _PIECES_PER_SHARD)
        self._nodes = Nodes(np.arange(needs.ranks) // _RELAY_GROUP) if nodes.count == 1 else nodes
        self._segments = segments = Segments(needs, self._nodes)
        self._foreign_work = np.maximum(needs.work - needs.own_work, 1)

        self._most_rounds = cdiv(int(needs.fetched.max()), _SHARDS_PER_ROUND * self._shard)
        # A round costs a call, so those at the ends need work that is worth one.
        is_relayed = (segments.needers[segments.far_segment] > 1).any()
        self._has_near_ends = bool(is_relayed and self._foreign_work.max() >= full_round * _LEAST_WORK_FOR_ENDS)
        self._far_rounds = self._count_far_rounds(full_round)
        self.rounds = self._far_rounds + 2 * self._has_near_ends

        self._near, self._near_work = self._cut_near()
        crossings, sender = self._spread_senders(self._cut_far())
        self._crossings = crossings
        self._is_needed = segments.is_needed_by(crossings.segment, crossings.relay)
        is_dealt = sender != crossings.owner
        has_second_hop = (segments.needers[crossings.segment] > self._is_needed).any()
        lead = 2 if has_second_hop or is_dealt.any() else 1
        self._far = Moves.join(
            self._dealt(crossings.to(sender).select(is_dealt), crossings.round[is_dealt]),
            Moves.of(crossings.to(crossings.relay), crossings.round, lead, sender, self._is_needed),
        )
        self.longest_lead = int(self._far.lead.max(initial=1))
        self.startup = int((self._far.lead - self._far.round).max(initial=1))
        self.wind_down = int((self._far.lead + self._far.round + 1 - self.rounds).max(initial=1))
        self.most_peers = self._count_peers()

    def _count_far_rounds(self, full_round: int) -> int:
        # Each round has fixed costs, but makes the first transfer, which little can hide, a smaller part of the whole.
        # The sum of the two is least at about the square root.
        best = math.isqrt(int(self._foreign_work.max()) // full_round)
        if self._has_near_ends:
            far, nodes = self._segments.far, self._nodes
            rows_per_port = (sum_by(far.receiver, far.rows, nodes.count) / nodes.sizes).max()
            best = max(best, min(math.ceil(rows_per_port / self._shard / _CROSSING_SHARDS), _MOST_FOR_CROSSINGS))
        return int(np.clip(best, cdiv(self._most_rounds, 2), self._most_rounds))

    def _count_peers(self) -> Ints:
        moves, ranks = Moves.join(self._near, self._far), self.needs.ranks
        hop = (moves.lead - 1) * self.rounds + moves.round
        hop, pair = np.divmod(distinct((hop * ranks + moves.sender) * ranks + moves.receiver), ranks * ranks)
        most = np.zeros((self.longest_lead, self.rounds), dtype=np.int64)
        for rank in np.divmod(pair, ranks):
            peers = np.bincount(hop * ranks + rank, minlength=most.size * ranks)
            most = np.maximum(most, peers.reshape(*most.shape, ranks).max(axis=2))
        # The relays' hops are not listed. A relay has as many peers as need its rows.
        crossings = self._crossings
        np.maximum.at(most[0], crossings.round, self._segments.needers[crossings.segment] - self._is_needed)
        return most

    def _weight_per_row(self, work_per_row: np.ndarray, rank: Ints) -> np.ndarray:
        """In rounds."""
        return np.maximum(
            work_per_row * self._most_rounds / self._foreign_work[rank], 1 / (_SPARSE_SHARDS * self._shard)
        )

    def _near_shares(self) -> np.ndarray:
        """`[ranks, rounds]`. A rank's near keys fill the rounds at the ends first."""
        shares = np.ones((self.needs.ranks, self.rounds))
        if self._has_near_ends:
            near = np.maximum(1 - self._segments.far_work / self._foreign_work, 1e-3)
            at_each_end = np.minimum(near / 2, 1 / self.rounds)
            rest = near - 2 * at_each_end
            shares[:, 1:-1] = np.where(rest > at_each_end / 2, rest / self._far_rounds / at_each_end, 0)[:, None]
        return shares

    def _cut_near(self) -> tuple[Moves, np.ndarray]:
        """The moves inside nodes that come straight from the owner, and the work that each brings."""
        near, ranks = self._segments.near, self.needs.ranks
        # In the order of the ring, or all would ask the same owners at once.
        order = (near.receiver * ranks + (near.receiver - near.owner) % ranks).argsort(kind="stable")
        near, work_per_row = near.select(order), (self._segments.near_work / near.rows)[order]
        weight = self._weight_per_row(work_per_row, near.receiver) * near.rows
        pieces = cut(near.start, near.stop, weight, near.receiver, Parts.of_table(self._near_shares()))
        moves = Moves.of(near.select(pieces.which)._replace(start=pieces.start, stop=pieces.stop), pieces.part)
        return moves, work_per_row[pieces.which] * moves.rows

    def _cut_far(self) -> _Crossings:
        """Cut each audience's keys into rounds, and each round's into a piece for each relay."""
        nodes, segments, rounds = self._nodes, self._segments, max(self._far_rounds, 1)
        weight_per_row = np.zeros(len(segments.needers))
        by_entry = self._weight_per_row(segments.work_per_far_row, segments.entry_rank)
        np.maximum.at(weight_per_row, segments.entry_segment, by_entry)
        # Each node begins with another node's keys. The sort is stable, so neighbours stay neighbours.
        distance = (segments.far.receiver - nodes.of_rank[segments.far.owner]) % nodes.count
        order = (segments.audience[segments.far_segment] * nodes.count + distance).argsort(kind="stable")
        far, segment = segments.far.select(order), segments.far_segment[order]
        audience = segments.audience[segment]
        audience_rows = sum_by(segments.audience, segments.far_rows, len(segments.audience))
        parts = np.clip(audience_rows // self._least_piece, 1, rounds)
        by_round = cut(far.start, far.stop, weight_per_row[segment] * far.rows, audience, Parts.equal(parts))
        audience = audience[by_round.which]
        round_ = self._has_near_ends + (by_round.part + audience * (parts < rounds)[audience]) % rounds

        # The ranks that need the keys relay them, unless they are too few for so many.
        is_new = np.diff(audience * rounds + by_round.part, prepend=-1) > 0
        group, first = is_new.cumsum() - 1, by_round.which[is_new]
        rows = by_round.stop - by_round.start
        needers, node = segments.needers[segment[first]], far.receiver[first]
        is_helped = audience_rows[audience[is_new]] > needers * self._rows_in_all_rounds(_BUSY_RECEIVER)
        relays = np.where(is_helped, nodes.sizes[node], needers)
        parts = np.clip(sum_by(group, rows, len(first)) // self._least_piece, 1, relays)
        by_relay = cut(by_round.start, by_round.stop, rows / self._shard, group, Parts.equal(parts))
        which, group = by_round.which[by_relay.which], group[by_relay.which]
        turn = offsets(parts)[group] + by_relay.part
        relay = np.where(is_helped[group], nodes.rank_at(node[group], turn), segments.needer(segment[which], turn))
        return _Crossings(
            segment[which], far.owner[which], by_relay.start, by_relay.stop, round_[by_relay.which], relay
        )

    def _rows_in_all_rounds(self, shards_per_round: float) -> float:
        return shards_per_round * self._shard * max(self._far_rounds, 2)

    def _spread_senders(self, crossings: _Crossings) -> tuple[_Crossings, Ints]:
        """Each crossing's sender. A busy owner's rows are dealt over its node in tiles."""
        nodes, tile, owner = self._nodes, self._least_piece, crossings.owner
        sent = sum_by(owner, crossings.stop - crossings.start, self.needs.ranks)
        node_mean = sum_by(nodes.of_rank, sent, nodes.count) / nodes.sizes
        is_busy = (sent > np.maximum(self._rows_in_all_rounds(_BUSY_SENDER), 2 * node_mean[nodes.of_rank]))[owner]
        if not is_busy.any():
            return crossings, owner
        first_tile = crossings.start // tile
        which, number = expand(first_tile, np.where(is_busy, cdiv(crossings.stop, tile), first_tile + 1))
        pieces, is_busy, owner = crossings.select(which), is_busy[which], owner[which]
        start = np.maximum(pieces.start, number * tile)
        stop = np.where(is_busy, np.minimum(pieces.stop, (number + 1) * tile), pieces.stop)
        sender = np.where(is_busy, nodes.rank_at(nodes.of_rank[owner], number), owner)
        return pieces._replace(start=start, stop=stop), sender

    def _dealt(self, runs: Transfers, round_: Ints) -> Moves:
        """The hops to the senders. A row that several nodes take in one round makes this hop once."""
        stride, ranks = self.needs.stride, self.needs.ranks
        routes, route = np.unique((round_ * ranks + runs.receiver) * ranks + runs.owner, return_inverse=True)
        once = Ranges(runs.start + route * stride, runs.stop + route * stride)
        route, start = np.divmod(once.starts, stride)
        round_, receiver, owner = np.unravel_index(routes[route], (self.rounds, ranks, ranks))
        runs = Transfers(receiver, owner, start, start + once.stops - once.starts)
        return Moves.of(runs, round_, lead=3, is_needed=False)

    def moves_of(self, rank: int) -> tuple[Moves, Moves]:
        crossings, segments = self._crossings, self._segments
        needed = crossings.select(segments.is_needed_by(crossings.segment, rank))
        passed_to_it = Moves.of(needed.to(np.full_like(needed.relay, rank)), needed.round, sender=needed.relay)
        relayed = crossings.select(crossings.relay == rank)
        which, entry = segments.entries_of(relayed.segment)
        relayed = relayed.select(which)
        passed_on = Moves.of(relayed.to(segments.entry_rank[entry]), relayed.round, sender=relayed.relay)
        listed = self._near, self._far
        return (
            Moves.join(passed_to_it, *(moves.select(moves.receiver == rank) for moves in listed)),
            Moves.join(passed_on, *(moves.select(moves.sender == rank) for moves in listed)),
        )

    def load(self, nodes: Nodes) -> Load:
        crossings, segments, ranks = self._crossings, self._segments, self.needs.ranks

        def by_round_and_rank(round_: Ints, rank: Ints, values: np.ndarray) -> Ints:
            return sum_by(round_ * ranks + rank, values.astype(np.int64), self.rounds * ranks).reshape(-1, ranks)

        table = np.zeros((self.longest_lead, 2, 2, self.rounds, ranks), dtype=np.int64)
        for moves in (self._near, self._far):
            link = (moves.lead - 1) * 2 + nodes.are_apart(moves.sender, moves.receiver)
            for side, rank in ((SENT, moves.sender), (RECEIVED, moves.receiver)):
                np.add.at(table.reshape(-1), ((link * 2 + side) * self.rounds + moves.round) * ranks + rank, moves.rows)

        # The relays' hops are too many to list, so they are counted by segment and round.
        rows = crossings.stop - crossings.start
        peers = segments.needers[crossings.segment] - self._is_needed
        table[0, NEAR, SENT] += by_round_and_rank(crossings.round, crossings.relay, rows * peers)
        table[0, NEAR, RECEIVED] -= by_round_and_rank(crossings.round, crossings.relay, rows * self._is_needed)
        is_new = (np.diff(crossings.segment, prepend=-1) != 0) | (np.diff(crossings.round, prepend=-1) != 0)
        which, entry = segments.entries_of(crossings.segment[is_new])
        round_, rank = crossings.round[is_new][which], segments.entry_rank[entry]
        delivered = sum_by(is_new.cumsum() - 1, rows, int(is_new.sum()))[which]
        table[0, NEAR, RECEIVED] += by_round_and_rank(round_, rank, delivered)
        remote = by_round_and_rank(round_, rank, delivered * segments.work_per_far_row[entry])
        remote += by_round_and_rank(self._near.round, self._near.receiver, self._near_work)
        is_packed = len(self.needs.keys.owners) > 16 * ranks
        return Load(self.needs.own_work, remote, table, float(table[:, :, SENT].sum()) / ranks, is_packed)
