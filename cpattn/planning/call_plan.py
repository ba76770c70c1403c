"""All that one rank plans for a call. It can be made ahead, in another process too.

Takes: a `PlanRequest`: the problem, the strategy that the user named, the rank and its cluster.
Gives: a `CallPlan`: the stages of `a2a`, and the plan of `p2p` or `all_gather`.
"""

from __future__ import annotations

import pickle
import zlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import cpattn_kernels
from cpattn_kernels.runtime.caches import cached, on_clear

from . import cost
from .blocks import CACHED_PLANS
from .gather import GatherPlan, gather_plan
from .hardware.machine import Cluster
from .hardware.topology import numbered
from .heads import Stage
from .p2p.rank_plan import P2PPlan, PlanOptions, p2p_plan
from .problem import Problem

# The code that makes plans, and that of the classes in them.
_SOURCES = {
    Path(__file__).parent.parent: ("planning/**/*.py", "sequence/*.py", "utils/encoding.py"),
    Path(cpattn_kernels.__file__).parent: ("bands.py", "kernel.py", "indexing/*.py", "runtime/caches.py"),
}


class PlanRequest(NamedTuple):
    problem: Problem
    strategy: str
    a2a_size: int | None
    rank: int
    cluster: Cluster  # of the one group, or of the second of two
    has_two_groups: bool = False


@dataclass(frozen=True, eq=False)
class CallPlan:
    a2a_size: int
    stages: list[Stage]  # of the exchange of heads
    inner: P2PPlan | GatherPlan | None  # `None` under `a2a` alone
    sends_latent: bool = True  # if there is one; otherwise each rank expands its own, and sends the keys


_MADE_AHEAD: WeakValueDictionary[PlanRequest, CallPlan] = WeakValueDictionary()
on_clear(_MADE_AHEAD.clear)


def _make(request: PlanRequest) -> CallPlan:
    problem, strategy = request.problem, request.strategy
    nodes, machine = request.cluster
    ranks = problem.layout.ranks
    a2a_size = request.a2a_size or (ranks if strategy == "a2a" else 1)
    if strategy == "auto" and cost.prefers_keys(problem, machine, nodes):
        return replace(_make(request._replace(problem=problem.with_keys_expanded())), sends_latent=False)
    if strategy == "auto":
        strategy, a2a_size = cost.choose(problem, machine, nodes)
    if strategy == "all_gather":
        return CallPlan(1, [], gather_plan(problem.mask, problem.layout, problem.kv_layout, request.rank))
    stages = problem.a2a_stages(machine, a2a_size) if a2a_size > 1 else []
    if a2a_size == ranks:
        return CallPlan(a2a_size, stages, None)

    p2p_rank, a2a_rank = divmod(request.rank, a2a_size)
    ring_nodes = nodes if request.has_two_groups else numbered(nodes[a2a_rank::a2a_size])
    rings_in_group = 1 if request.has_two_groups else a2a_size
    options = PlanOptions(
        head_start=request.has_two_groups and len(stages) > 1,
        is_for_cpu=problem.device_type == "cpu",
        most_direct_peers=problem.most_direct_peers(machine, nodes, rings_in_group),
    )
    return CallPlan(a2a_size, stages, p2p_plan(problem.ring(machine, ring_nodes, a2a_size), p2p_rank, options))


@cached(CACHED_PLANS)
def plan_call(request: PlanRequest) -> CallPlan:
    return _MADE_AHEAD.get(request) or _make(request)


def _source_files() -> list[Path]:
    return [file for root, patterns in _SOURCES.items() for each in patterns for file in sorted(root.glob(each))]


@cache
def _planner_version() -> int:
    """Ranks must not mix the plans of two versions, so a pickled plan is only as good as the code that made it."""
    return zlib.crc32(b"".join(file.read_bytes() for file in _source_files()))


class PlannedAhead:
    """Plans that later calls find, for as long as this lives. Another version of cpattn unpickles it as empty."""

    def __init__(self) -> None:
        self._plans: dict[PlanRequest, CallPlan] = {}

    def make(self, request: PlanRequest) -> None:
        self._plans[request] = _MADE_AHEAD[request] = _MADE_AHEAD.get(request) or _make(request)

    def __getstate__(self) -> tuple[int, bytes]:
        return _planner_version(), pickle.dumps(self._plans)

    def __setstate__(self, state: tuple[int, bytes]) -> None:
        version, content = state
        found = pickle.loads(content) if version == _planner_version() else {}
        self._plans = {request: _MADE_AHEAD.setdefault(request, plan) for request, plan in found.items()}
