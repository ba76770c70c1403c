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
from ..needs import Needs, needs_of, remote_requests
from .even import EvenSchedule
from .schedule import Schedule
from .uneven import UnevenSchedule

_MAX_RING_IMBALANCE = 1.02  # the work of the ring's rounds, each at its slowest rank, over the busiest rank's


class P2PProblem(NamedTuple):
    """All that a schedule depends on."""

    mask: Mask
    layout: Layout
    kv_layout: Layout
    nodes: tuple[int, ...]  # of each rank
    full_round: int  # the visible pairs that make a round long beside its fixed costs


def _has_even_ring(needs: Needs) -> bool:
    """Whether every round of the plain ring has work, and about as much on every rank."""
    ranks = needs.ranks
    if ranks < 3 or needs.runs_needed.min() < ranks - 1:
        return False
    requests = remote_requests(needs.seen, needs.held)
    distance = (requests.receiver - requests.owner) % ranks
    table = sum_by(distance * ranks + requests.receiver, needs.work_on(requests.wanted), ranks * ranks)
    by_round = table.reshape(ranks, ranks)[1:].max(axis=1)
    return bool(by_round.all() and needs.own_work.max() + by_round.sum() <= _MAX_RING_IMBALANCE * needs.work.max())


@cached(16)
def schedule_of(problem: P2PProblem) -> Schedule:
    needs, nodes = needs_of(problem.mask, problem.layout, problem.kv_layout), Nodes(problem.nodes)
    are_nodes_alike = nodes.sizes.min() == nodes.sizes.max()
    if needs.is_fine_grained or (are_nodes_alike and _has_even_ring(needs)):
        return EvenSchedule(needs, nodes, problem.full_round)
    return UnevenSchedule(needs, nodes, problem.full_round)
