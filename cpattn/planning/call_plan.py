"""All that one rank plans for a call: the strategy and its plan. It can be made ahead, in another process too."""

from __future__ import annotations

import pickle
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from cpattn_kernels.runtime.caches import cached, on_clear

from . import cost
from .blocks import CACHED_PLANS
from .gather import GatherPlan, gather_plan
from .hardware.machine import Cluster
from .hardware.topology import numbered
from .heads import Stage
from .p2p.rank_plan import PlanOptions, RingPlan, p2p_plan
from .problem import Problem


class Job(NamedTuple):
    problem: Problem
    strategy: str
    a2a_size: int | None
    rank: int
    cluster: Cluster  # of the one group, or of the second of two
    has_two_groups: bool = False


@dataclass(frozen=True, eq=False)
class Blueprint:
    a2a_size: int
    stages: list[Stage]  # of the exchange of heads
    plan: RingPlan | GatherPlan | None  # `None` under `a2a` alone


_MADE_AHEAD: WeakValueDictionary[Job, Blueprint] = WeakValueDictionary()
on_clear(_MADE_AHEAD.clear)


def _make(job: Job) -> Blueprint:
    problem, strategy, (nodes, machine) = job.problem, job.strategy, job.cluster
    ranks = problem.layout.ranks
    size = job.a2a_size or (ranks if strategy == "a2a" else 1)
    if strategy == "auto":
        strategy, size = cost.choose(problem, machine, nodes)
    if strategy == "all_gather":
        return Blueprint(1, [], gather_plan(problem.mask, problem.layout, problem.kv_layout, job.rank))
    stages = problem.a2a_stages(machine, size) if size > 1 else []
    if size == ranks:
        return Blueprint(size, stages, None)
    block, place = divmod(job.rank, size)
    ring = problem.ring(machine, nodes if job.has_two_groups else numbered(nodes[place::size]), size)
    options = PlanOptions(
        head_start=job.has_two_groups and len(stages) > 1,
        is_for_cpu=problem.device_type == "cpu",
        most_direct_peers=problem.most_direct_peers(machine, nodes, 1 if job.has_two_groups else size),
    )
    return Blueprint(size, stages, p2p_plan(ring, block, options))


@cached(CACHED_PLANS)
def blueprint_of(job: Job) -> Blueprint:
    return _MADE_AHEAD.get(job) or _make(job)


@cache
def _planner_version() -> int:
    """Ranks must not mix the plans of two versions, so a pickled plan is only as good as the code that made it."""
    return zlib.crc32(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))))


class Ahead:
    """Blueprints that later calls find, for as long as this lives. Another version of cpattn unpickles it as empty."""

    def __init__(self) -> None:
        self._blueprints: dict[Job, Blueprint] = {}

    def make(self, job: Job) -> None:
        self._blueprints[job] = _MADE_AHEAD[job] = _MADE_AHEAD.get(job) or _make(job)

    def __getstate__(self) -> tuple[int, bytes]:
        return _planner_version(), pickle.dumps(self._blueprints)

    def __setstate__(self, state: tuple[int, bytes]) -> None:
        version, content = state
        found = pickle.loads(content) if version == _planner_version() else {}
        self._blueprints = {job: _MADE_AHEAD.setdefault(job, blueprint) for job, blueprint in found.items()}
