"""The schedule where all pairs of ranks are alike, as under zigzag. Each rank derives only its own part.

The first rounds go round the ring of a node's own ranks. The others go round the ring of nodes: each rank fetches
from the rank in its lane, and passes on what its node needs. A whole node's keys would be too many for one round,
so every run of the layout is cut into stripes:

    round    0    1    2    3         4         5         6
    keys of  own node       the node before               the one before that
             -1   -2   -3   stripe 0  stripe 1  stripe 2  stripe 0 ...
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from cpattn_kernels.indexing.ranges import Bools, Ints, Ranges, cdiv, expand, ints

from ..hardware.topology import Nodes
from ..needs import Needs, Spans, Transfers, meet
from .schedule import FAR, NEAR, Load, Moves, Schedule

_SHARDS_PER_FAR_ROUND = 1.5  # of one buffer, which also holds the rank's own crossing. The plain ring's have one.
_LEAST_STRIPE = 16  # rows; shorter runs go whole to one stripe


class RingSchedule(Schedule):
    """`full_round` is the work that makes a round long beside its fixed costs. Smaller rounds are joined in pairs."""

    def __init__(self, needs: Needs, nodes: Nodes, full_round: int) -> None:
        self.needs = needs
        self._nodes = nodes if nodes.count < needs.ranks else Nodes([0] * needs.ranks)
        self._lanes = int(self._nodes.sizes.max())
        self.least_own_work = int(needs.work.min()) // needs.ranks
        self._joined = 2 if needs.work.max() // needs.ranks < full_round else 1
        self._near_rounds = cdiv(self._lanes - 1, self._joined)
        self._stripes = int(np.ceil((self._lanes + 1) / (_SHARDS_PER_FAR_ROUND * self._joined)))
        self.rounds = self._near_rounds + (self._nodes.count - 1) * self._stripes
        self.longest_lead = 1 if self._nodes.count == 1 else 2
        self.startup, self.wind_down = 1, self.longest_lead
        self._near_peers = np.bincount(np.arange(self._lanes - 1) // self._joined)
        self.most_peers = np.zeros((self.longest_lead, self.rounds), dtype=np.int64)
        self.most_peers[0, : self._near_rounds] = self._near_peers
        self.most_peers[0, self._near_rounds :] = self._lanes - 1
        self.most_peers[1:, self._near_rounds :] = cdiv(self._lanes, int(self._nodes.sizes.min()))

    @cached_property
    def _striped(self) -> tuple[Spans, Ints]:
        """The runs of the layout in pieces, and each piece's stripe."""
        keys = self.needs.keys
        parts = np.where(keys.lengths >= _LEAST_STRIPE * self._stripes, self._stripes, 1)
        run, part = expand(np.zeros_like(parts), parts)
        start, length, parts = keys.starts[run], keys.lengths[run], parts[run]
        pieces = Spans(keys.owners[run], start + length * part // parts, start + length * (part + 1) // parts)
        return pieces, np.where(parts > 1, part, keys.first_rows[run] * self._stripes // keys.longest_shard)

    def _direct(self, transfers: Transfers) -> Moves:
        nodes = self._nodes
        near = transfers.select(~nodes.are_apart(transfers.receiver, transfers.owner))
        distance = (nodes.lane[near.receiver] - nodes.lane[near.owner]) % nodes.sizes[nodes.of_rank[near.owner]]
        return Moves.of(near, (distance - 1) // self._joined)

    def _from_afar(self, wanted: Spans, is_owner: Bools) -> tuple[Transfers, Ints, Ints]:
        """What is wanted of some ranks' keys on other nodes, then its rounds and its relays."""
        nodes, (pieces, stripes) = self._nodes, self._striped
        transfers = meet(wanted, pieces.select(is_owner[pieces.rank]))
        far = transfers.select(nodes.are_apart(transfers.receiver, transfers.owner))
        node = nodes.of_rank[far.receiver]
        distance = (node - nodes.of_rank[far.owner]) % nodes.count
        stripe = stripes[pieces.stop.searchsorted(far.start, "right")]
        round_ = self._near_rounds + (distance - 1) * self._stripes + stripe
        return far, round_, nodes.rank_at(node, nodes.lane[far.owner])

    def _passed_on(self, is_receiver: Bools, is_owner: Bools) -> Moves:
        seen = self.needs.seen
        far, round_, relay = self._from_afar(seen.select(is_receiver[seen.rank]), is_owner)
        return Moves.of(far, round_, sender=relay)

    def _crossings(self, relays: Ints, is_owner: Bools) -> Moves:
        """The first hops to these relays, of which no two share a node."""
        needs, nodes = self.needs, self._nodes
        relay_of_node = np.full(nodes.count, -1)
        relay_of_node[nodes.of_rank[relays]] = relays
        relay = relay_of_node[nodes.of_rank[needs.seen.rank]]
        by_node = Ranges(*needs.on_own_axes(needs.seen._replace(rank=relay).select(relay >= 0)))
        by_relay = Ranges(*needs.on_own_axes(needs.seen.select(relay == needs.seen.rank)))
        parts = []
        for wanted, is_needed in ((by_relay, True), (by_node.without(by_relay), False)):
            far, round_, _ = self._from_afar(needs.spans_of(wanted), is_owner)
            parts.append(Moves.of(far, round_, lead=2, is_needed=is_needed))
        return Moves.join(*parts)

    def moves_of(self, rank: int) -> tuple[Moves, Moves]:
        incoming, outgoing = map(self._direct, self.needs.transfers_of(rank))
        nodes, everyone = self._nodes, np.arange(self.needs.ranks)
        if nodes.count == 1:
            return incoming, outgoing
        is_self, is_mate = everyone == rank, nodes.of_rank == nodes.of_rank[rank]
        is_in_lane = nodes.rank_at(nodes.of_rank[[rank]], nodes.lane) == rank
        its_relays = nodes.rank_at(np.arange(nodes.count), nodes.lane[[rank]])
        return (
            Moves.join(incoming, self._crossings(ints(rank), is_in_lane), self._passed_on(is_self, ~is_mate)),
            Moves.join(outgoing, self._crossings(its_relays, is_self), self._passed_on(is_mate, is_in_lane)),
        )

    def load(self, nodes: Nodes) -> Load:
        needs, lanes = self.needs, self._lanes
        work, rows = int(needs.work.max()) // needs.ranks, int(needs.fetched.max()) // (needs.ranks - 1)
        peers = self._near_peers
        far_rounds = self.rounds - self._near_rounds
        remote = np.concatenate([peers * work, np.full(far_rounds, lanes * work // self._stripes)])
        table = np.zeros((self.longest_lead, 2, 2, self.rounds, 1), dtype=np.int64)
        table[0, FAR if nodes.count == needs.ranks else NEAR, :, : self._near_rounds, 0] = peers * rows
        if far_rounds:
            table[0, NEAR, :, self._near_rounds :] = (lanes - 1) * rows // self._stripes
            table[1, FAR, :, self._near_rounds :] = rows // self._stripes
        is_packed = len(needs.keys.owners) > 4 * needs.ranks
        return Load(ints(work), remote[:, None], table, float(needs.fetched.mean()), is_packed)
