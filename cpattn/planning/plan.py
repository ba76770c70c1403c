"""The plans of the strategies, kept in bounded caches."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Ints, Ranges, ints, offsets, sum_by
from cpattn_kernels.indexing.rows import RowMap, Rows
from cpattn_kernels.kernel import Block
from cpattn_kernels.runtime.caches import Derives, cached
from cpattn_kernels.runtime.uploads import upload

from ..sequence.geometry import bands
from ..sequence.layout import Layout, runs_of
from ..sequence.mask import Mask
from . import ring_plan
from .cut_schedule import CutSchedule
from .needs import Needs, meet, needs_of
from .ring_plan import PlanOptions, RingPlan, pairs_of, split_by_work
from .ring_schedule import RingSchedule
from .schedule import Nodes, Schedule

# A model has a few masks per batch, and a pipeline stage a few batches in flight.
CACHED_PLANS = 32
_EVEN = 1.02  # the ring is kept if its rounds cost no more than this factor over the busiest rank's work
_PLAIN = PlanOptions()


class RingProblem(NamedTuple):
    """All that a schedule depends on."""

    mask: Mask
    layout: Layout
    kv_layout: Layout
    nodes: tuple[int, ...]  # of each rank
    full_round: int  # the visible pairs that make a round long beside its fixed costs


def _has_even_ring(needs: Needs) -> bool:
    """Whether every round of the plain ring has work, and about as much on every rank."""
    ranks = needs.ranks
    if ranks < 3 or needs.runs_met.min() < ranks - 1:
        return False
    transfers = meet(needs.seen, needs.held)
    distance = (transfers.receiver - transfers.owner) % ranks
    table = sum_by(distance * ranks + transfers.receiver, needs.work_on(transfers.wanted), ranks * ranks)
    by_round = table.reshape(ranks, ranks)[1:].max(axis=1)
    return bool(by_round.all() and needs.own_work.max() + by_round.sum() <= _EVEN * needs.work.max())


@cached(16)
def schedule_of(problem: RingProblem) -> Schedule:
    needs, nodes = needs_of(problem.mask, problem.layout, problem.kv_layout), Nodes(problem.nodes)
    are_nodes_alike = nodes.sizes.min() == nodes.sizes.max()
    if needs.is_finely_dealt or (are_nodes_alike and _has_even_ring(needs)):
        return RingSchedule(needs, nodes, problem.full_round)
    return CutSchedule(needs, nodes, problem.full_round)


@cached(CACHED_PLANS)
def p2p_plan(problem: RingProblem, rank: int, options: PlanOptions = _PLAIN) -> RingPlan:
    return ring_plan.make(schedule_of(problem), rank, problem.full_round, options)


def _counts(peers: Ints, rows: Ints) -> dict[int, int]:
    counts: dict[int, int] = {}
    for peer, count in zip(peers.tolist(), rows.tolist(), strict=True):
        counts[peer] = counts.get(peer, 0) + count
    return counts


class Arrival(Derives):
    """Runs of positions that arrive owner by owner, and the way to and from ascending order."""

    def __init__(self, owners: Ints, starts: Ints, stops: Ints) -> None:
        order = np.lexsort((starts, owners))
        self._owners = owners[order]
        self._starts = starts[order]
        self._rows = (stops - starts)[order]
        self._ascending = self._starts.argsort()
        self.counts = _counts(self._owners, self._rows)
        self.positions = Ranges(starts, stops)

    def _picks(self, first_rows: Ints) -> Rows:
        return Rows(first_rows[self._ascending], (first_rows + self._rows)[self._ascending])

    @cached_property
    def sort(self) -> Rows:
        return self._picks(offsets(self._rows)[:-1])

    def sort_gathered(self, layout: Layout) -> Rows:
        """As `sort`, but out of every rank's whole shard, each padded to the longest."""
        runs = runs_of(layout)
        return self.derive(layout, lambda: self._picks(self._owners * runs.longest_shard + runs.row_of(self._starts)))

    def owner_of_each_row(self, device: torch.device) -> Tensor:
        ascending = self._ascending
        return self.derive(device, lambda: upload(self._owners[ascending].repeat(self._rows[ascending]), device))

    @cached_property
    def unsort(self) -> Rows:
        first_rows = self.positions.below(self._starts)
        return Rows(first_rows, first_rows + self._rows)


@dataclass(frozen=True)
class GatherPlan:
    """The plan of `all_gather`."""

    local: Block
    remote: Block
    arrival: Arrival
    send: Rows  # the rows of this rank's keys that others need, peer after peer; their gradients return so
    send_counts: dict[int, int]
    is_needed: bool  # by any rank

    @cached_property
    def returned(self) -> RowMap:
        """From the gradients that come back to this rank's keys."""
        return RowMap(Rows([0], [self.send.count]), self.send)

    @cached_property
    def own_keys(self) -> Rows:
        """All of this rank's key rows."""
        return Rows([0], [len(self.local.keys)])

    @cached_property
    def local_halves(self) -> list[Block]:
        """For backward, where local work must also hide the last return of gradients."""
        pairs = pairs_of(self.local)
        return split_by_work(self.local, ints([pairs // 2, pairs - pairs // 2]))


@cached(CACHED_PLANS)
def gather_plan(mask: Mask, layout: Layout, kv_layout: Layout, rank: int) -> GatherPlan:
    needs, queries = needs_of(mask, layout, kv_layout), runs_of(layout).held_by(rank)
    own_bands = needs.bands[queries.below(needs.bands.q1) > queries.below(needs.bands.q0)]
    incoming, outgoing = needs.transfers_of(rank)
    arrival = Arrival(incoming.owner, incoming.start, incoming.stop)
    first_rows = needs.keys.row_of(outgoing.start)
    return GatherPlan(
        local=Block.between(own_bands, queries, needs.keys.held_by(rank)),
        remote=Block.between(own_bands, queries, arrival.positions),
        arrival=arrival,
        send=Rows(first_rows, first_rows + outgoing.rows),
        send_counts=_counts(outgoing.receiver, outgoing.rows),
        is_needed=bool(needs.fetched.any()),
    )


@cached(CACHED_PLANS)
def local_block(mask: Mask, q_len: int, kv_len: int) -> Block:
    return Block(bands(mask, q_len, kv_len), Ranges.whole(q_len), Ranges.whole(kv_len))


@cached(CACHED_PLANS)
def block_arrival(layout: Layout, first_rank: int, size: int) -> Arrival:
    """How the shards of `size` consecutive ranks come together. Owners count from `first_rank`."""
    runs = runs_of(layout)
    owners = runs.owners - first_rank
    inside = (owners >= 0) & (owners < size)
    return Arrival(owners[inside], runs.starts[inside], runs.stops[inside])


@cached(CACHED_PLANS)
def one_row_each(ranks: int) -> Arrival:
    owners = np.arange(ranks)
    return Arrival(owners, owners, owners + 1)
