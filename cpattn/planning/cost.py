"""A model of what each strategy costs, in forward plus backward. It picks the strategy for `"auto"`.

A strategy is a list of phases. In a phase the ranks compute and transfer at once, and it lasts as long
as the slowest rank needs for either. Work and bytes come from the real schedule.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from cpattn_kernels.caches import cached
from cpattn_kernels.ranges import cdiv, ints

from ..sequence.geometry import bands
from ..sequence.layout import in_blocks, runs_of
from . import plan
from .heads import Stage, width
from .machine import Machine
from .problem import Problem

Bytes = TypeVar("Bytes", float, np.ndarray)
_TILE = 128  # along a diagonal, kernels compute tiles this tall, half of them hidden
_COPIES = 4  # passes over the bytes that travel: packing and sorting, each a read and a write
_PRECISION = 1.02  # times within this factor are a tie


class _Direction(NamedTuple):
    name: str
    work: float  # in units of forward's: five matrix products to two
    query_passes: int  # over a round's query rows in fp32, to merge or to sum
    key_trips: int  # keys come, and in backward their gradients go back


_FORWARD = _Direction("forward", work=1, query_passes=3, key_trips=1)
_BACKWARD = _Direction("backward", work=2.5, query_passes=5, key_trips=2)


class Phase(NamedTuple):
    direction: str
    compute: float
    transfer: float


@dataclass(frozen=True)
class Estimate:
    strategy: str
    a2a_size: int
    phases: list[Phase]
    balance: float  # the busiest rank's work over the mean
    sent: float  # bytes, on the mean rank
    memory: float  # bytes at the peak, on the fullest rank, beyond q, k, v and the gradient of out

    @property
    def name(self) -> str:
        return f"a2a+p2p, a2a_size={self.a2a_size}" if self.strategy == "a2a+p2p" else self.strategy

    @property
    def seconds(self) -> float:
        return sum(max(phase.compute, phase.transfer) for phase in self.phases)


def _overlap(direction: str, compute: list[float], fetch: list[float], give_back: list[float]) -> list[Phase]:
    """Phase `i` computes `compute[i]`, fetches for the next phase and returns what the last one made."""
    transfer = np.zeros(len(compute))
    transfer[: len(fetch)] += fetch
    transfer[2 : 2 + len(give_back)] += give_back
    return [Phase(direction, *times) for times in zip(compute, transfer.tolist(), strict=True)]


class _RingCost(NamedTuple):
    phases: list[Phase]
    sent: float  # bytes, on the mean rank
    buffers: float  # bytes


class _StageCost(NamedTuple):
    """One stage of `a2a` in one direction."""

    inward: float  # seconds
    phases: list[Phase]
    outward: float


class _Model:
    def __init__(self, problem: Problem, machine: Machine, nodes: tuple[int, ...]) -> None:
        self.problem = problem
        self.machine = machine
        self.nodes = ints(nodes)
        self.ranks = len(nodes)
        self.shard = runs_of(problem.layout).longest_shard
        self.kv_shard = runs_of(problem.kv_layout).longest_shard
        self.accum_growth = max(problem.element_size, 4) / problem.element_size  # of a tensor's bytes, in fp32
        # Of one token and head: the bytes of q and out together, or of k and v.
        self.row_bytes = problem.batch * (problem.qk_dim + problem.v_dim) * problem.element_size
        self.q_bytes = self.shard * problem.heads * self.row_bytes / 2
        self.kv_bytes = self.kv_shard * problem.kv_heads * self.row_bytes

        whole = bands(problem.mask, problem.layout.seq_len, problem.kv_layout.seq_len)
        diagonal_length = float((whole.lower_corner + whole.upper_corner).sum())
        waste = _TILE / 2 * diagonal_length / max(int(whole.pairs().sum()), 1)
        flop_per_pair = problem.batch * 2 * (problem.qk_dim + problem.v_dim)
        self.pair_seconds = flop_per_pair * (1 + waste) / machine.flops  # in forward, for one head

    def wire(self, near: np.ndarray | float, far: np.ndarray | float, messages: int = 1) -> float:
        """The time in which the ranks move these bytes inside their nodes and between nodes."""
        seconds = np.maximum(near / self.machine.node_bandwidth, far / self.machine.network_bandwidth).max()
        return float(seconds) + messages * self.machine.latency if seconds else 0.0

    def copying(self, size: Bytes) -> Bytes:
        return size / self.machine.memory_bandwidth

    def totals(self) -> float:
        """The bytes in out, in the gradients' fp32 sums, and in one call's results."""
        return self.q_bytes + (self.q_bytes + self.kv_bytes) * (1 + self.accum_growth)

    def balance(self, a2a_size: int, most_heads: int) -> float:
        work = plan.schedule(self.problem.mask, self.problem.layout, self.problem.kv_layout).work
        busiest = work.reshape(-1, a2a_size).sum(axis=1).max() * most_heads / self.problem.heads
        return float(busiest / work.mean()) if busiest else 1.0

    def ring(self, a2a_size: int, q_heads: int, kv_heads: int) -> _RingCost:
        """`p2p` among blocks of `a2a_size` ranks."""
        blocks = in_blocks(self.problem.layout, a2a_size)
        kv_blocks = in_blocks(self.problem.kv_layout, a2a_size)
        load = plan.schedule(self.problem.mask, blocks, kv_blocks).load(self.nodes[::a2a_size])
        row_bytes = self.row_bytes * kv_heads
        pair_seconds = self.pair_seconds * q_heads

        # These are by round, for its slowest rank.
        fetch = [self.wire(near * row_bytes, far * row_bytes) for near, far in zip(load.near, load.far, strict=True)]
        key_bytes = (load.near + load.far).max(axis=1, initial=0) * row_bytes
        # Keys that few queries see touch few rows of the running result.
        touched_rows = np.minimum(2 * load.work / np.maximum(load.near + load.far, 1), self.shard * a2a_size)
        query_bytes = touched_rows.max(axis=1, initial=0) * q_heads * self.row_bytes / 2 * self.accum_growth
        attention = load.work.max(axis=1, initial=0) * pair_seconds

        def rounds(direction: _Direction) -> list[float]:
            copied = direction.query_passes * query_bytes + direction.key_trips * _COPIES * key_bytes
            return (attention * direction.work + self.machine.launch + self.copying(copied)).tolist()

        local = float(load.local.max()) * pair_seconds
        half_local = local * _BACKWARD.work / 2
        phases = _overlap("forward", [local, *rounds(_FORWARD)], fetch, give_back=[])
        phases += _overlap("backward", [half_local, *rounds(_BACKWARD), half_local], fetch, give_back=fetch)

        # In backward: a round's keys, its gradients and their fp32 sums, and the next round's and the last's in flight.
        in_flight = 2 if len(fetch) > 1 else 0
        buffers = key_bytes.max(initial=0) * (2 + self.accum_growth + in_flight)
        trips = _FORWARD.key_trips + _BACKWARD.key_trips
        return _RingCost(phases, sent=trips * load.rows * row_bytes / len(load.local), buffers=float(buffers))

    def p2p(self) -> Estimate:
        ring = self.ring(1, self.problem.heads, self.problem.kv_heads)
        return Estimate(
            strategy="p2p",
            a2a_size=1,
            phases=ring.phases,
            balance=self.balance(1, self.problem.heads),
            sent=ring.sent,
            memory=self.totals() + ring.buffers,
        )

    def all_gather(self) -> Estimate:
        problem = self.problem
        schedule = plan.schedule(problem.mask, problem.layout, problem.kv_layout)
        load = schedule.load(self.nodes)
        groups = min(problem.kv_heads, self.ranks)

        # These are for one group of heads.
        row_bytes = self.row_bytes * problem.kv_heads / groups
        gathered = (self.ranks - 1) * self.kv_shard * row_bytes if load.rows else 0.0
        needed = float(schedule.fetched.max()) * row_bytes
        # An all-gather crosses each node's boundary once, over the links of all its ranks.
        _, ranks_by_node = np.unique(self.nodes, return_counts=True)
        gather = self.wire(gathered, gathered / ranks_by_node.min() if len(ranks_by_node) > 1 else 0.0)
        give_back = self.wire(load.near.sum(axis=0) * row_bytes, load.far.sum(axis=0) * row_bytes)
        pair_seconds = self.pair_seconds * problem.heads / groups
        attention = float(schedule.work.max()) * pair_seconds
        local = min(attention, float(load.own.min()) * pair_seconds)

        phases = []
        for direction in (_FORWARD, _BACKWARD):
            query_copies = (direction.query_passes + 2) * self.q_bytes * self.accum_growth / groups
            copied = gathered + _COPIES * needed * direction.key_trips + query_copies
            each = attention * direction.work + 2 * self.machine.launch + self.copying(copied)
            # Local work hides the first gather, and in backward the last return.
            opening = local * direction.work
            closing = opening / 2 if direction is _BACKWARD else 0.0
            compute = [opening, *[each] * (groups - 1), each - opening - closing, closing]
            returns = [give_back] * groups if direction is _BACKWARD else []
            phases += _overlap(direction.name, compute, [gather] * groups, returns)

        buffers = min(groups, 2) * gathered + needed * (2 + self.accum_growth)
        return Estimate(
            strategy="all_gather",
            a2a_size=1,
            phases=phases,
            balance=self.balance(1, problem.heads),
            sent=groups * (2 * gathered + load.rows * row_bytes / self.ranks),
            memory=self.totals() + buffers,
        )

    def _exchange(self, size: int, moved: float, tensors: int) -> float:
        """The time of the all-to-alls that move these bytes in blocks of `size` ranks."""
        blocks = self.nodes.reshape(-1, size)
        far_share = float((blocks != blocks[:, :1]).mean(axis=1).max())
        near_share = 1 - 1 / size - far_share
        return self.wire(moved * near_share, moved * far_share, tensors)

    def _stage(self, size: int, direction: _Direction, q: float, kv: float, ring: _RingCost) -> _StageCost:
        """`q` and `kv` are the bytes of the stage's queries, and of its keys and values."""
        if direction is _FORWARD:
            inward, inward_tensors, outward = q + kv, 3, q
        else:  # it brings q, out and out's gradient, since only this rank's own rows were saved
            inward, inward_tensors, outward = 3 * q + kv, 6, q + kv
        packing = Phase(direction.name, self.machine.launch + self.copying(_COPIES * (inward + q)), 0)
        return _StageCost(
            inward=self._exchange(size, inward, inward_tensors),
            phases=[packing, *(phase for phase in ring.phases if phase.direction == direction.name)],
            outward=self._exchange(size, outward, inward_tensors // 2),
        )

    def _exchanged_bytes(self, stage: Stage, size: int) -> float:
        """By the mean rank. Six tensors like `q` travel, and the keys and values three times."""
        q_heads = sum(map(width, stage.q)) / size
        kv_heads = sum(map(width, stage.new_kv)) / size
        return (size - 1) * (3 * self.shard * q_heads + 3 * self.kv_shard * kv_heads) * self.row_bytes

    def a2a(self, size: int) -> Estimate:
        """`a2a`, or `a2a+p2p` where `size` is less than all the ranks."""
        stages = self.problem.a2a_stages(size)
        costs: dict[_Direction, list[_StageCost]] = {_FORWARD: [], _BACKWARD: []}
        sent = buffers = 0.0
        for stage in stages:
            q_heads = max(map(width, stage.q))
            kv_heads = max(map(width, stage.new_kv))
            ring = self.ring(size, q_heads, max(kv_heads, 1))
            q = size * self.shard * q_heads * self.row_bytes / 2
            kv = size * self.kv_shard * kv_heads * self.row_bytes
            for direction, found in costs.items():
                found.append(self._stage(size, direction, q, kv, ring))
            sent += ring.sent + self._exchanged_bytes(stage, size)
            arrived = (3 * q + kv) * (1 + min(len(stages), 2))  # sorted, and as messages of two stages
            buffers = max(buffers, arrived + (q + kv) * self.accum_growth + ring.buffers)

        is_pipelined = size == self.ranks
        phases = []
        for direction, found in costs.items():
            phases += _pipelined(direction.name, found) if is_pipelined else _in_turn(direction.name, found)
        return Estimate(
            strategy="a2a" if size == self.ranks else "a2a+p2p",
            a2a_size=size,
            phases=phases,
            balance=self.balance(size, most_heads=cdiv(self.problem.heads, size)),
            sent=sent,
            memory=2 * self.q_bytes + self.kv_bytes + buffers,
        )


def _pipelined(direction: str, stages: list[_StageCost]) -> list[Phase]:
    compute = [sum(phase.compute for phase in stage.phases) for stage in stages]
    inward, outward = [stage.inward for stage in stages], [stage.outward for stage in stages]
    return _overlap(direction, [0.0, *compute, 0.0], inward, outward)


def _in_turn(direction: str, stages: list[_StageCost]) -> list[Phase]:
    phases = []
    for stage in stages:
        phases += [Phase(direction, 0, stage.inward), *stage.phases, Phase(direction, 0, stage.outward)]
    return phases


def estimates(problem: Problem, machine: Machine, nodes: tuple[int, ...]) -> list[Estimate]:
    """Every strategy, and `a2a+p2p` at each size that leaves no rank without a head. `nodes` has each rank's."""
    model, ranks = _Model(problem, machine, nodes), len(nodes)
    sizes = [size for size in range(2, min(ranks, problem.heads + 1)) if ranks % size == 0]
    return [model.p2p(), model.all_gather(), *(model.a2a(size) for size in (*sizes, ranks))]


def estimate(problem: Problem, machine: Machine, nodes: tuple[int, ...], strategy: str, a2a_size: int) -> Estimate:
    model = _Model(problem, machine, nodes)
    if strategy == "all_gather":
        return model.all_gather()
    return model.a2a(a2a_size) if a2a_size > 1 else model.p2p()


def best(candidates: list[Estimate]) -> Estimate:
    """The fastest. Those within the model's precision of it tie, and the one that sends least wins."""
    fastest = min(each.seconds for each in candidates)
    tied = [each for each in candidates if each.seconds <= _PRECISION * fastest]
    return min(tied, key=lambda each: each.sent)


@cached(plan.CACHED_PLANS)
def choose(problem: Problem, machine: Machine, nodes: tuple[int, ...]) -> tuple[str, int]:
    candidates = estimates(problem, machine, nodes)
    if problem.dense_options:  # they would have to follow their queries through an exchange of heads
        candidates = [each for each in candidates if each.a2a_size == 1]
    chosen = best(candidates)
    return chosen.strategy, chosen.a2a_size
