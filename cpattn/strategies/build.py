"""From a strategy's name to the object that runs one rank's part of a call."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..distributed.comm import Group
from ..distributed.team import Team
from ..planning import cost, machine, plan
from ..planning.problem import Problem
from ..sequence.layout import in_blocks
from .a2a import AllToAll
from .all_gather import AllGather
from .base import Local, Strategy
from .head_exchange import HeadExchange
from .p2p import Ring


def for_team(team: Team, problem: Problem, groups: Sequence[Group], device: torch.device) -> Strategy:
    if len(groups) == 2:
        return grid(problem, *groups)
    (group,) = groups
    if team.strategy != "auto":
        return named(team.strategy, team.a2a_size, problem, group)
    hosts = group.meet(device)
    nodes = tuple(host.node for host in hosts)
    strategy, a2a_size = cost.choose(problem, machine.of_hosts(hosts, device.type), nodes)
    return named(strategy, a2a_size, problem, group)


def named(strategy: str, a2a_size: int | None, problem: Problem, group: Group) -> Strategy:
    if strategy == "all_gather":
        gather = plan.gather_plan(problem.mask, problem.layout, problem.kv_layout, group.rank)
        return AllGather(gather, problem.kv_layout, group) if gather.rounds else Local(gather.local)
    if a2a_size is None:
        a2a_size = group.size if strategy == "a2a" else 1
    return grid(problem, *group.split(a2a_size))


def grid(problem: Problem, a2a: Group, p2p: Group) -> Strategy:
    """`a2a` around `p2p`. With one rank in either group, that is the other strategy alone."""
    layout, kv_layout = problem.layout, problem.kv_layout
    inner: Strategy
    if p2p.size == 1:
        inner = Local(plan.local_block(problem.mask, layout.seq_len, kv_layout.seq_len))
    else:
        blocks, kv_blocks = in_blocks(layout, a2a.size), in_blocks(kv_layout, a2a.size)
        inner = Ring(plan.ring_plan(problem.mask, blocks, kv_blocks, p2p.rank), p2p)
    if a2a.size == 1:
        return inner
    first_rank = p2p.rank * a2a.size
    return AllToAll(
        stages=problem.a2a_stages(a2a.size),
        queries=HeadExchange(a2a, plan.block_arrival(layout, first_rank, a2a.size)),
        keys=HeadExchange(a2a, plan.block_arrival(kv_layout, first_rank, a2a.size)),
        inner=inner,
        pipelined=p2p.size == 1,
    )
