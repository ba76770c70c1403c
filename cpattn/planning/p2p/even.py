"""The schedule where all pairs of ranks have about the same work, as under the zigzag layout.

Takes: `Needs`, `Nodes`, and the work of a full round.
Gives: a `Schedule`. Each rank derives only its own hops, so this stays fast on thousands of ranks.

It is a ring of rings, like the double ring of LoongTrain (https://arxiv.org/abs/2406.18485). The first rounds go round
the ranks of a node. The others go round the nodes: each rank fetches from the rank with the same local rank, and
relays what its node needs. A whole node's keys would be too many for one round, so they are cut into chunks.
With four ranks on each node:

    round    0    1    2    3        4        5        6        7
    keys of  own node       the node before                     the one before that
             -1   -2   -3   chunk 0  chunk 1  chunk 2  chunk 3  chunk 0 ...
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from cpattn_kernels.indexing.ranges import Bools, Ints, Ranges, cdiv, expand, ints

from ..hardware.topology import Nodes
from ..needs import KeyRanges, KeyRequests, Needs, remote_requests
from .schedule import INTER_NODE, INTRA_NODE, Hops, Load, Schedule

# The size of the receive buffer, which also holds what the rank relays next. The plain ring's holds one shard.
_SHARDS_PER_INTER_NODE_ROUND = 1.5
_MIN_CHUNK_ROWS = 16  # a shorter run of the layout goes whole into one chunk
_RUNS_PER_RANK_IN_PLACE = 4  # with more runs in the layout, rows are copied into messages and out of them


class EvenSchedule(Schedule):
    """`full_round` is the work that makes a round long beside its fixed costs. Smaller rounds are joined in pairs."""

    def __init__(self, needs: Needs, nodes: Nodes, full_round: int) -> None:
        self.needs = needs
        self.least_own_work = int(needs.work.min()) // needs.ranks
        # With one rank on each node there is nothing to relay, so all ranks form one ring.
        self._nodes = nodes if nodes.count < needs.ranks else Nodes([0] * needs.ranks)
        self._node_size = node_size = int(self._nodes.sizes.max())
        self._steps_per_round = 2 if needs.work.max() // needs.ranks < full_round else 1
        self._intra_rounds = intra_rounds = cdiv(node_size - 1, self._steps_per_round)
        self._chunks = int(np.ceil((node_size + 1) / (_SHARDS_PER_INTER_NODE_ROUND * self._steps_per_round)))

        self.rounds = intra_rounds + (self._nodes.count - 1) * self._chunks
        self.max_lookahead = 1 if self._nodes.count == 1 else 2
        self.startup = 1
        self.wind_down = self.max_lookahead

        self._intra_peers = np.bincount(np.arange(node_size - 1) // self._steps_per_round)
        self.most_peers = np.zeros((self.max_lookahead, self.rounds), dtype=np.int64)
        self.most_peers[0, :intra_rounds] = self._intra_peers
        self.most_peers[0, intra_rounds:] = node_size - 1
        self.most_peers[1:, intra_rounds:] = cdiv(node_size, int(self._nodes.sizes.min()))

    @cached_property
    def _chunked_keys(self) -> tuple[KeyRanges, Ints]:
        """The runs of the layout in pieces, and the chunk that each piece belongs to."""
        keys = self.needs.keys
        parts = np.where(keys.lengths >= _MIN_CHUNK_ROWS * self._chunks, self._chunks, 1)
        run, part = expand(np.zeros_like(parts), parts)
        start, length, parts = keys.starts[run], keys.lengths[run], parts[run]
        pieces = KeyRanges(keys.owners[run], start + length * part // parts, start + length * (part + 1) // parts)
        chunk_of_whole_run = keys.first_rows[run] * self._chunks // keys.longest_shard
        return pieces, np.where(parts > 1, part, chunk_of_whole_run)

    def _intra_node_hops(self, requests: KeyRequests) -> Hops:
        """Within a node, the owner sends. The round follows from the distance on the node's ring."""
        nodes = self._nodes
        requests = requests.select(~nodes.on_different_nodes(requests.receiver, requests.owner))
        node_size = nodes.sizes[nodes.of_rank[requests.owner]]
        distance = (nodes.local_rank[requests.receiver] - nodes.local_rank[requests.owner]) % node_size
        return Hops.of(requests, (distance - 1) // self._steps_per_round)

    def _inter_node_requests(self, wanted: KeyRanges, is_owner: Bools) -> tuple[KeyRequests, Ints, Ints]:
        """The parts of `wanted` that these owners hold on other nodes; and the round and the relay of each."""
        nodes = self._nodes
        pieces, chunk_of_piece = self._chunked_keys
        requests = remote_requests(wanted, pieces.select(is_owner[pieces.rank]))
        requests = requests.select(nodes.on_different_nodes(requests.receiver, requests.owner))
        node = nodes.of_rank[requests.receiver]
        distance = (node - nodes.of_rank[requests.owner]) % nodes.count
        chunk = chunk_of_piece[pieces.stop.searchsorted(requests.start, "right")]
        round_ = self._intra_rounds + (distance - 1) * self._chunks + chunk
        return requests, round_, nodes.rank_at(node, nodes.local_rank[requests.owner])

    def _hops_from_relays(self, is_receiver: Bools, is_owner: Bools) -> Hops:
        seen = self.needs.seen
        requests, round_, relay = self._inter_node_requests(seen.select(is_receiver[seen.rank]), is_owner)
        return Hops.of(requests, round_, sender=relay)

    def _hops_to_relays(self, relays: Ints, is_owner: Bools) -> Hops:
        """Each relay fetches all that its node needs of these owners. No two of `relays` share a node."""
        needs, nodes, seen = self.needs, self._nodes, self.needs.seen
        relay_of_node = np.full(nodes.count, -1)
        relay_of_node[nodes.of_rank[relays]] = relays
        relay = relay_of_node[nodes.of_rank[seen.rank]]
        for_node = Ranges(*needs.to_rank_axes(seen._replace(rank=relay).select(relay >= 0)))
        for_itself = Ranges(*needs.to_rank_axes(seen.select(relay == seen.rank)))
        parts = []
        for wanted, is_needed in ((for_itself, True), (for_node.without(for_itself), False)):
            requests, round_, _ = self._inter_node_requests(needs.from_rank_axes(wanted), is_owner)
            parts.append(Hops.of(requests, round_, lookahead=2, is_needed=is_needed))
        return Hops.join(*parts)

    def hops_of(self, rank: int) -> tuple[Hops, Hops]:
        incoming, outgoing = map(self._intra_node_hops, self.needs.requests_of(rank))
        nodes = self._nodes
        if nodes.count == 1:
            return incoming, outgoing
        is_self = np.arange(self.needs.ranks) == rank
        is_on_same_node = nodes.of_rank == nodes.of_rank[rank]
        is_relayed_by_self = nodes.rank_at(nodes.of_rank[[rank]], nodes.local_rank) == rank
        relays_of_self = nodes.rank_at(np.arange(nodes.count), nodes.local_rank[[rank]])
        received = Hops.join(
            incoming,
            self._hops_to_relays(ints(rank), is_owner=is_relayed_by_self),
            self._hops_from_relays(is_receiver=is_self, is_owner=~is_on_same_node),
        )
        sent = Hops.join(
            outgoing,
            self._hops_to_relays(relays_of_self, is_owner=is_self),
            self._hops_from_relays(is_receiver=is_on_same_node, is_owner=is_relayed_by_self),
        )
        return received, sent

    def load(self, nodes: Nodes) -> Load:
        """The ranks are alike, so one stands for all."""
        needs, node_size, intra_rounds = self.needs, self._node_size, self._intra_rounds
        work_per_peer = int(needs.work.max()) // needs.ranks
        rows_per_peer = int(needs.fetched.max()) // (needs.ranks - 1)
        inter_rounds = self.rounds - intra_rounds
        work_per_chunk = node_size * work_per_peer // self._chunks
        remote_work = np.concatenate([self._intra_peers * work_per_peer, np.full(inter_rounds, work_per_chunk)])

        rows = np.zeros((self.max_lookahead, 2, 2, self.rounds, 1), dtype=np.int64)
        link = INTER_NODE if nodes.count == needs.ranks else INTRA_NODE
        rows[0, link, :, :intra_rounds, 0] = self._intra_peers * rows_per_peer
        if inter_rounds:
            rows[0, INTRA_NODE, :, intra_rounds:] = (node_size - 1) * rows_per_peer // self._chunks
            rows[1, INTER_NODE, :, intra_rounds:] = rows_per_peer // self._chunks
        is_packed = len(needs.keys.owners) > _RUNS_PER_RANK_IN_PLACE * needs.ranks
        return Load(ints(work_per_peer), remote_work[:, None], rows, float(needs.fetched.mean()), is_packed)
