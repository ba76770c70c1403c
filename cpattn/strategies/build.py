"""From a strategy's name to the object that runs one rank's part of a call."""

from __future__ import annotations

from dataclasses import dataclass

from .. import plan
from ..comm import Group
from ..layout import Layout, in_blocks
from ..mask import Mask
from . import heads
from .a2a import AllToAll
from .all_gather import AllGather
from .base import Local, Strategy
from .p2p import Ring
from .trade import Trade

NAMES = ("auto", "p2p", "all_gather", "a2a", "a2a+p2p")
_MOST_STAGES = 4
# The query rows times heads that a stage needs to run at full speed: 512 tiles fill a GPU.
_STAGE_ROWS = {"cpu": 8192, "cuda": 65_536}


@dataclass(frozen=True)
class Problem:
    """A call as every rank of the group sees it alike."""

    mask: Mask
    layout: Layout
    kv_layout: Layout
    batch: int
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    element_size: int
    device_type: str
    dense_options: bool = False  # whether options with a value per pair belong to the queries


def a2a_stages(problem: Problem, a2a_size: int) -> list[heads.Stage]:
    wanted = 1
    if a2a_size == problem.layout.ranks and not problem.dense_options:  # those would travel once per stage
        rows = problem.batch * problem.layout.seq_len * problem.heads // a2a_size
        wanted = min(max(rows // _STAGE_ROWS.get(problem.device_type, _STAGE_ROWS["cuda"]), 1), _MOST_STAGES)
    return heads.stages(problem.heads, problem.kv_heads, a2a_size, wanted)


def named(strategy: str, a2a_size: int | None, problem: Problem, group: Group) -> Strategy:
    if strategy != "all_gather":
        return grid(problem, *group.split(a2a_size or (group.size if strategy == "a2a" else 1)))
    gather = plan.gather_plan(problem.mask, problem.layout, problem.kv_layout, group.rank)
    return AllGather(gather, problem.kv_layout, group) if gather.rounds else Local(gather.local)


def grid(problem: Problem, a2a: Group, p2p: Group) -> Strategy:
    """`a2a` around `p2p`. With one rank in either group, that is the other strategy alone."""
    layouts = problem.layout, problem.kv_layout
    inner: Strategy
    if p2p.size == 1:
        inner = Local(plan.local_block(problem.mask, *(layout.seq_len for layout in layouts)))
    else:
        blocks, kv_blocks = in_blocks(problem.layout, a2a.size), in_blocks(problem.kv_layout, a2a.size)
        inner = Ring(plan.ring_plan(problem.mask, blocks, kv_blocks, p2p.rank), p2p)
    if a2a.size == 1:
        return inner
    queries, keys = (Trade(a2a, plan.block_arrival(layout, p2p.rank * a2a.size, a2a.size)) for layout in layouts)
    return AllToAll(a2a_stages(problem, a2a.size), queries, keys, inner, pipelined=p2p.size == 1)
