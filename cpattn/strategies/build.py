"""From a `CallPlan` to the object that runs one rank's part of a call."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..distributed.comm import Group
from ..distributed.group_spec import GroupSpec
from ..planning.arrival import block_arrival
from ..planning.blocks import local_block
from ..planning.call_plan import CallPlan, PlanRequest, plan_call
from ..planning.gather import GatherPlan
from ..planning.problem import Problem
from .a2a import AllToAll, Kept
from .all_gather import AllGather
from .base import Local, Strategy
from .head_exchange import HeadExchange
from .latent import ExpandsFirst, SendsLatent
from .p2p import Ring


def for_groups(
    group_spec: GroupSpec, problem: Problem, groups: Sequence[Group], device: torch.device, kept: Kept | None
) -> Strategy:
    rank = groups[0].rank if len(groups) == 1 else groups[1].rank * groups[0].size + groups[0].rank
    request = PlanRequest(
        problem,
        group_spec.strategy,
        group_spec.a2a_size,
        rank,
        groups[-1].meet(device),
        has_two_groups=len(groups) == 2,
    )
    return from_plan(plan_call(request), problem, groups, kept)


def from_plan(plan: CallPlan, problem: Problem, groups: Sequence[Group], kept: Kept | None = None) -> Strategy:
    strategy = _moving_rows(plan, problem, groups, kept)
    if problem.latent is None:
        return strategy
    return SendsLatent.of(strategy, problem) if plan.sends_latent else ExpandsFirst(strategy)


def _moving_rows(plan: CallPlan, problem: Problem, groups: Sequence[Group], kept: Kept | None) -> Strategy:
    """`a2a` around `p2p`. With one rank in either group, that is the other strategy alone."""
    layout, kv_layout = problem.layout, problem.kv_layout
    if isinstance(plan.inner, GatherPlan):
        gather = plan.inner
        return AllGather(gather, kv_layout, groups[0]) if gather.is_needed else Local(gather.local)
    a2a, p2p = groups if len(groups) == 2 else groups[0].split(plan.a2a_size)
    inner: Local | Ring
    if plan.inner is None:
        inner = Local(local_block(problem.mask, layout.seq_len, kv_layout.seq_len))
    else:
        inner = Ring(plan.inner, p2p)
    if a2a.size == 1:
        return inner
    first_rank = p2p.rank * a2a.size
    return AllToAll(
        stages=plan.stages,
        queries=HeadExchange(a2a, block_arrival(layout, first_rank, a2a.size)),
        keys=HeadExchange(a2a, block_arrival(kv_layout, first_rank, a2a.size)),
        inner=inner,
        has_two_groups=len(groups) == 2,
        kept=kept,
    )
