"""The schedule for any mask and layout: the remote keys of each rank are cut into rounds of equal work.

Takes: `Needs`, `Nodes`, and the work of a full round.
Gives: a `Schedule`.

In the ring, each round brings the keys of one peer, and lasts as long as its busiest rank works. Here a round takes
keys from any peers. A digit is one unit of work on the keys of that rank:

                  the ring: 6 + 6        equal rounds: 4 + 4
    rank 0     | 222222 | 11     |         | 2222 | 2211 |
    rank 1     | 00     | 222222 |         | 0022 | 2222 |
    rank 2     | 1111   | 0000   |         | 1111 | 0000 |

Keys from a rank's own node are cut for that rank alone. Keys from other nodes are sent to a node only once, so all its
ranks must take them in the same round. Those keys are sorted into *multicast groups*, by which of the node's ranks need
them, and the keys of each group are cut. So every rank still has an equal share of its work in each round:

    needed by       round 0   round 1
    ranks 0 and 1   [ half  ) [ half  )
    rank 1 alone    [ half  ) [ half  )

Those keys take two hops to come, and their gradients two to go back. A first and a last round with only keys of
the rank's own node hide the extra hop.

DCP (https://arxiv.org/abs/2510.10620, section 4.3) also groups a rank's work into balanced rounds, by a greedy search
over blocks. Here ranges are cut at any row, so no search is needed.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import Bools, Ints, Ranges, cdiv, distinct, expand, offsets, sum_by

from ...hardware.topology import Nodes
from ...needs import KeyRequests, Needs
from ..schedule import INTRA_NODE, RECEIVED, SENT, Hops, Load, Schedule
from .partition import Shares, partition
from .segments import Segments

# A shard is as many rows as one rank holds.
_SHARDS_PER_ROUND = 2  # what the busiest receiver gets in an average round, or twice that if its work is too little
_INTER_NODE_SHARDS_PER_ROUND = 1 / 3  # for each rank; more than that is spread over more rounds
_MAX_ROUNDS_FOR_NETWORK = 3  # but not over more than so many
_MIN_WORK_FOR_END_ROUNDS = 0.5  # in full rounds
_MIN_INTRA_NODE_SHARE = 1e-3  # of a rank's remote work, so that no share is 0
_SPARSE_SHARDS_PER_ROUND = 4  # rows that carry little work still count: this many shards of them make a round
_PIECES_PER_SHARD = 32  # pieces are not cut finer than this, since each may be a band
# In shards per round. A rank that moves more between nodes is helped by its node's other ranks.
_BUSY_RECEIVER = 0.25
_BUSY_SENDER = 0.7  # help for a sender costs one more hop
_RELAY_GROUP = 8  # ranks; in a larger node, groups of this size relay too, so that no owner serves all
_RUNS_PER_RANK_IN_PLACE = 16  # with more runs in the layout, rows are copied into messages and out of them


class _Relayed(NamedTuple):
    """Ranges of keys that a node needs from another, each with its round and the rank that receives it there."""

    segment: Ints
    owner: Ints
    start: Ints
    stop: Ints
    round: Ints
    relay: Ints

    def select(self, which: Ints | Bools) -> _Relayed:
        return _Relayed._make(column[which] for column in self)

    def to(self, receiver: Ints) -> KeyRequests:
        return KeyRequests(receiver, self.owner, self.start, self.stop)


class UnevenSchedule(Schedule):
    """`full_round` is the work that makes a round long beside its fixed costs.

    The hops from the relays to their nodes' ranks are too many to list. `hops_of` derives those of one rank.
    """

    def __init__(self, needs: Needs, nodes: Nodes, full_round: int) -> None:
        self.needs = needs
        self.least_own_work = int(needs.own_work.min())
        self._shard = max(needs.keys.longest_shard, 1)
        self._min_piece = cdiv(self._shard, _PIECES_PER_SHARD)
        self._nodes = Nodes(np.arange(needs.ranks) // _RELAY_GROUP) if nodes.count == 1 else nodes
        self._segments = segments = Segments(needs, self._nodes)
        self._remote_work = np.maximum(needs.work - needs.own_work, 1)

        self._max_rounds = cdiv(int(needs.fetched.max()), _SHARDS_PER_ROUND * self._shard)
        # A round costs a call, so those at the ends need work that is worth one.
        has_multicast = (segments.receivers[segments.inter_node_segment] > 1).any()
        self._has_end_rounds = bool(has_multicast and self._remote_work.max() >= full_round * _MIN_WORK_FOR_END_ROUNDS)
        self._middle_rounds = self._count_middle_rounds(full_round)
        self.rounds = self._middle_rounds + 2 * self._has_end_rounds

        self._intra_hops, self._intra_work = self._cut_intra_node_keys()
        self._relayed, sender = self._spread_senders(self._choose_relays(*self._cut_inter_node_keys()))
        self._relay_needs_it = segments.is_needed_by(self._relayed.segment, self._relayed.relay)
        self._inter_hops = inter_hops = self._hops_to_relays(sender)

        self.max_lookahead = int(inter_hops.lookahead.max(initial=1))
        self.startup = int((inter_hops.lookahead - inter_hops.round).max(initial=1))
        self.wind_down = int((inter_hops.lookahead + inter_hops.round + 1 - self.rounds).max(initial=1))
        self.most_peers = self._count_peers()

    def _count_middle_rounds(self, full_round: int) -> int:
        """Those that may have keys from other nodes: all rounds but the two at the ends, if there are such."""
        # Each round has fixed costs, but makes the first transfer, which little can hide, a smaller part of the whole.
        # The sum of the two is least at about the square root.
        best = math.isqrt(int(self._remote_work.max()) // full_round)
        if self._has_end_rounds:
            requests, nodes = self._segments.inter_node, self._nodes
            rows_per_port = (sum_by(requests.receiver, requests.rows, nodes.count) / nodes.sizes).max()
            for_network = math.ceil(rows_per_port / self._shard / _INTER_NODE_SHARDS_PER_ROUND)
            best = max(best, min(for_network, _MAX_ROUNDS_FOR_NETWORK))
        return int(np.clip(best, cdiv(self._max_rounds, 2), self._max_rounds))

    def _weight_per_row(self, work_per_row: np.ndarray, rank: Ints) -> np.ndarray:
        """The part of a round that one key takes up, by its work or else by its place in the buffer."""
        by_work = work_per_row * self._max_rounds / self._remote_work[rank]
        return np.maximum(by_work, 1 / (_SPARSE_SHARDS_PER_ROUND * self._shard))

    def _intra_node_shares(self) -> np.ndarray:
        """`[ranks, rounds]`. The keys from a rank's own node fill the rounds at the ends first."""
        shares = np.ones((self.needs.ranks, self.rounds))
        if self._has_end_rounds:
            intra_node = np.maximum(1 - self._segments.inter_node_work / self._remote_work, _MIN_INTRA_NODE_SHARE)
            at_each_end = np.minimum(intra_node / 2, 1 / self.rounds)
            rest = intra_node - 2 * at_each_end
            shares[:, 1:-1] = np.where(rest > at_each_end / 2, rest / self._middle_rounds / at_each_end, 0)[:, None]
        return shares

    def _cut_intra_node_keys(self) -> tuple[Hops, np.ndarray]:
        """The hops inside nodes that come straight from the owner, and the work that each brings."""
        requests, ranks = self._segments.intra_node, self.needs.ranks
        # In the order of the ring, or all would ask the same owners at once.
        distance = (requests.receiver - requests.owner) % ranks
        order = (requests.receiver * ranks + distance).argsort(kind="stable")
        work_per_row = (self._segments.intra_node_work / requests.rows)[order]
        requests = requests.select(order)

        weight = self._weight_per_row(work_per_row, requests.receiver) * requests.rows
        shares = Shares.of_table(self._intra_node_shares())
        pieces = partition(requests.start, requests.stop, weight, requests.receiver, shares)
        hops = Hops.of(requests.select(pieces.source)._replace(start=pieces.start, stop=pieces.stop), pieces.part)
        return hops, work_per_row[pieces.source] * hops.rows

    def _rows_by_multicast_group(self) -> Ints:
        segments = self._segments
        return sum_by(segments.multicast_group, segments.inter_node_rows, len(segments.multicast_group))

    def _cut_inter_node_keys(self) -> tuple[KeyRequests, Ints, Ints]:
        """Cut each multicast group's keys into rounds.

        It gives the pieces, whose receiver is a node, and the segment and the round of each.
        """
        nodes, segments = self._nodes, self._segments
        rounds = max(self._middle_rounds, 1)
        # A key weighs as much as it does for the receiver to which it weighs most.
        weight_per_row = np.zeros(len(segments.receivers))
        by_entry = self._weight_per_row(segments.entry_work_per_row, segments.entry_rank)
        np.maximum.at(weight_per_row, segments.entry_segment, by_entry)

        # Each node begins with another node's keys. The sort is stable, so neighbours stay neighbours.
        requests, segment = segments.inter_node, segments.inter_node_segment
        distance = (requests.receiver - nodes.of_rank[requests.owner]) % nodes.count
        order = (segments.multicast_group[segment] * nodes.count + distance).argsort(kind="stable")
        requests, segment = requests.select(order), segment[order]

        group = segments.multicast_group[segment]
        parts = np.clip(self._rows_by_multicast_group() // self._min_piece, 1, rounds)
        weight = weight_per_row[segment] * requests.rows
        pieces = partition(requests.start, requests.stop, weight, group, Shares.equal(parts))
        # Groups with too few keys for all rounds begin in different ones.
        group = group[pieces.source]
        first_round = group * (parts < rounds)[group]
        round_ = self._has_end_rounds + (first_round + pieces.part) % rounds
        cut = requests.select(pieces.source)._replace(start=pieces.start, stop=pieces.stop)
        return cut, segment[pieces.source], round_

    def _choose_relays(self, requests: KeyRequests, segment: Ints, round_: Ints) -> _Relayed:
        """Cut what a multicast group gets in one round, a *batch*, into a piece for each of its relays."""
        nodes, segments = self._nodes, self._segments
        group = segments.multicast_group[segment]
        begins_batch = (np.diff(group, prepend=-1) != 0) | (np.diff(round_, prepend=-1) != 0)
        batch = begins_batch.cumsum() - 1
        receivers, node = segments.receivers[segment[begins_batch]], requests.receiver[begins_batch]

        # The ranks that need the keys relay them. If they are too few for so many, all ranks of the node do.
        group_rows = self._rows_by_multicast_group()[group[begins_batch]]
        needs_help = group_rows > receivers * self._rows_in_all_rounds(_BUSY_RECEIVER)
        relays = np.where(needs_help, nodes.sizes[node], receivers)
        parts = np.clip(sum_by(batch, requests.rows, len(node)) // self._min_piece, 1, relays)
        pieces = partition(requests.start, requests.stop, requests.rows / self._shard, batch, Shares.equal(parts))

        # The relays take turns, from one batch to the next.
        source, batch = pieces.source, batch[pieces.source]
        turn = offsets(parts)[batch] + pieces.part
        relay = np.where(needs_help[batch], nodes.rank_at(node[batch], turn), segments.receiver(segment[source], turn))
        return _Relayed(segment[source], requests.owner[source], pieces.start, pieces.stop, round_[source], relay)

    def _rows_in_all_rounds(self, shards_per_round: float) -> float:
        return shards_per_round * self._shard * max(self._middle_rounds, 2)

    def _spread_senders(self, relayed: _Relayed) -> tuple[_Relayed, Ints]:
        """The pieces and the sender of each. A busy owner's keys go out through all ranks of its node, in tiles."""
        nodes, tile, owner = self._nodes, self._min_piece, relayed.owner
        sent = sum_by(owner, relayed.stop - relayed.start, self.needs.ranks)
        node_mean = sum_by(nodes.of_rank, sent, nodes.count) / nodes.sizes
        busy_from = np.maximum(self._rows_in_all_rounds(_BUSY_SENDER), 2 * node_mean[nodes.of_rank])
        is_busy = (sent > busy_from)[owner]
        if not is_busy.any():
            return relayed, owner
        first_tile = relayed.start // tile
        source, tile_number = expand(first_tile, np.where(is_busy, cdiv(relayed.stop, tile), first_tile + 1))
        pieces, is_busy, owner = relayed.select(source), is_busy[source], owner[source]
        start = np.maximum(pieces.start, tile_number * tile)
        stop = np.where(is_busy, np.minimum(pieces.stop, (tile_number + 1) * tile), pieces.stop)
        sender = np.where(is_busy, nodes.rank_at(nodes.of_rank[owner], tile_number), owner)
        return pieces._replace(start=start, stop=stop), sender

    def _hops_to_senders(self, requests: KeyRequests, round_: Ints) -> Hops:
        """From busy owners. A key that several nodes take in one round makes this hop once."""
        stride, ranks = self.needs.stride, self.needs.ranks
        routes, route = np.unique((round_ * ranks + requests.receiver) * ranks + requests.owner, return_inverse=True)
        merged = Ranges(requests.start + route * stride, requests.stop + route * stride)
        route, start = np.divmod(merged.starts, stride)
        round_, receiver, owner = np.unravel_index(routes[route], (self.rounds, ranks, ranks))
        requests = KeyRequests(receiver, owner, start, start + merged.stops - merged.starts)
        return Hops.of(requests, round_, lookahead=3, is_needed=False)

    def _hops_to_relays(self, sender: Ints) -> Hops:
        """Those between nodes, and before them those from a busy owner to its senders."""
        relayed = self._relayed
        has_helper = sender != relayed.owner
        lookahead = 2 if self._peers_of_relays().any() or has_helper.any() else 1
        return Hops.join(
            self._hops_to_senders(relayed.to(sender).select(has_helper), relayed.round[has_helper]),
            Hops.of(relayed.to(relayed.relay), relayed.round, lookahead, sender, self._relay_needs_it),
        )

    def _peers_of_relays(self) -> Ints:
        """For each relayed piece, the number of ranks to which it is forwarded."""
        return self._segments.receivers[self._relayed.segment] - self._relay_needs_it

    def _count_peers(self) -> Ints:
        hops, ranks = Hops.join(self._intra_hops, self._inter_hops), self.needs.ranks
        step = (hops.lookahead - 1) * self.rounds + hops.round  # the index into the flattened result
        step, pair = np.divmod(distinct((step * ranks + hops.sender) * ranks + hops.receiver), ranks * ranks)
        most = np.zeros((self.max_lookahead, self.rounds), dtype=np.int64)
        for rank in np.divmod(pair, ranks):  # the senders, and then the receivers
            peers = np.bincount(step * ranks + rank, minlength=most.size * ranks)
            most = np.maximum(most, peers.reshape(*most.shape, ranks).max(axis=2))
        np.maximum.at(most[0], self._relayed.round, self._peers_of_relays())
        return most

    def hops_of(self, rank: int) -> tuple[Hops, Hops]:
        relayed, segments = self._relayed, self._segments
        needed = relayed.select(segments.is_needed_by(relayed.segment, rank))
        from_relays = Hops.of(needed.to(np.full_like(needed.relay, rank)), needed.round, sender=needed.relay)

        its_own = relayed.select(relayed.relay == rank)
        source, entry = segments.entries_of(its_own.segment)
        forwarded = its_own.select(source)
        as_relay = Hops.of(forwarded.to(segments.entry_rank[entry]), forwarded.round, sender=forwarded.relay)

        listed = self._intra_hops, self._inter_hops
        received = Hops.join(from_relays, *(hops.select(hops.receiver == rank) for hops in listed))
        sent = Hops.join(as_relay, *(hops.select(hops.sender == rank) for hops in listed))
        return received, sent

    def load(self, nodes: Nodes) -> Load:
        relayed, segments, ranks = self._relayed, self._segments, self.needs.ranks

        def by_round_and_rank(round_: Ints, rank: Ints, values: np.ndarray) -> Ints:
            return sum_by(round_ * ranks + rank, values.astype(np.int64), self.rounds * ranks).reshape(-1, ranks)

        table = np.zeros((self.max_lookahead, 2, 2, self.rounds, ranks), dtype=np.int64)
        for hops in (self._intra_hops, self._inter_hops):
            link = nodes.on_different_nodes(hops.sender, hops.receiver).astype(np.int64)
            for side, rank in ((SENT, hops.sender), (RECEIVED, hops.receiver)):
                cell = np.ravel_multi_index((hops.lookahead - 1, link, side, hops.round, rank), table.shape)
                np.add.at(table.reshape(-1), cell, hops.rows)

        # The hops from the relays are counted by segment and round. A relay that needs a key does not receive it again.
        rows = relayed.stop - relayed.start
        table[0, INTRA_NODE, SENT] += by_round_and_rank(relayed.round, relayed.relay, rows * self._peers_of_relays())
        table[0, INTRA_NODE, RECEIVED] -= by_round_and_rank(relayed.round, relayed.relay, rows * self._relay_needs_it)
        is_new = (np.diff(relayed.segment, prepend=-1) != 0) | (np.diff(relayed.round, prepend=-1) != 0)
        source, entry = segments.entries_of(relayed.segment[is_new])
        round_, rank = relayed.round[is_new][source], segments.entry_rank[entry]
        delivered = sum_by(is_new.cumsum() - 1, rows, int(is_new.sum()))[source]
        table[0, INTRA_NODE, RECEIVED] += by_round_and_rank(round_, rank, delivered)

        remote_work = by_round_and_rank(round_, rank, delivered * segments.entry_work_per_row[entry])
        remote_work += by_round_and_rank(self._intra_hops.round, self._intra_hops.receiver, self._intra_work)
        mean_rows = float(table[:, :, SENT].sum()) / ranks
        is_packed = len(self.needs.keys.owners) > _RUNS_PER_RANK_IN_PLACE * ranks
        return Load(self.needs.own_work, remote_work, table, mean_rows, is_packed)
