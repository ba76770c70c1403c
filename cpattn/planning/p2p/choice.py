"""Which schedule `p2p` follows.

Takes: a `P2PProblem`.
Gives: the even schedule if the plain ring has about equal work on every rank in every round, and else the uneven one.
"""

from __future__ import annotations

from typing import NamedTuple

from cpattn_kernels.indexing.ranges import sum_by
from cpattn_kernels.runtime.caches import cached

from ...sequence.layout import Layout
from ...sequence.mask import Mask
from ..hardware.topology import Nodes
from ..needs import Needs, meet, needs_of
from .even import RingSchedule
from .schedule import Schedule
from .uneven.rounds import CutSchedule

_EVEN = 1.02  # the ring is kept if its rounds cost no more than this factor over the busiest rank's work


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
