"""A model of what each strategy costs, in forward plus backward. It picks the strategy for `"auto"`.

A strategy is a list of phases, in each of which the ranks compute and transfer at once. Work and bytes come from
the real schedule. Beside attention it counts the copies, kernel calls and latency that one device would not have.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from cpattn_kernels.caches import cached
from cpattn_kernels.ranges import Ints, cdiv, ints, sum_by

from ..sequence.layout import runs_of
from . import plan
from .heads import Stage, width
from .machine import Machine
from .needs import needs_of
from .pacing import own_work_by_phase
from .problem import Problem
from .ring_plan import pace_of
from .schedule import FAR, NEAR, RECEIVED, SENT, Load, Nodes
from .timeline import Phase, by_rank, overlap
from .topology import numbered

Bytes = TypeVar("Bytes", float, np.ndarray)
_TILE = 128  # along a diagonal, kernels compute tiles this tall, half of them hidden
_COPIES = 4  # passes over the bytes that travel: packing and sorting, each a read and a write
_PRECISION = 1.02  # times within this factor are a tie


class _Direction(NamedTuple):
    name: str
    work: float  # in units of forward's: five matrix products to two
    key_trips: int  # keys come, and in backward their gradients go back


_FORWARD = _Direction("forward", work=1, key_trips=1)
_BACKWARD = _Direction("backward", work=2.5, key_trips=2)
# Passes in fp32 over the query rows of one more call. Our GPU kernels merge by themselves, and always sum dq in fp32.
_QUERY_PASSES = {"cpu": {_FORWARD: 3, _BACKWARD: 5}, "cuda": {_FORWARD: 2, _BACKWARD: 0}}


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
        return sum(phase.seconds for phase in self.phases)


class _RingCost(NamedTuple):
    phases: list[Phase]
    sent: float  # bytes, on the mean rank
    buffers: float  # bytes


_NO_RING = _RingCost([], 0, 0)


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

        self.query_passes = _QUERY_PASSES.get(problem.device_type, _QUERY_PASSES["cuda"])
        self.needs = needs_of(problem.mask, problem.layout, problem.kv_layout)

        whole = self.needs.bands
        diagonal_length = float((whole.lower_corner + whole.upper_corner).sum())
        waste = _TILE / 2 * diagonal_length / max(int(whole.pairs().sum()), 1)
        flop_per_pair = problem.batch * 2 * (problem.qk_dim + problem.v_dim)
        self.pair_seconds = flop_per_pair * (1 + waste) / machine.flops  # in forward, for one head

    def wire(self, near: Bytes, far: Bytes, messages: int = 1) -> Bytes:
        """The time in which a rank moves these bytes inside its node and between nodes."""
        machine = self.machine
        near_seconds = near / machine.node_bandwidth + (near > 0) * messages * machine.latency
        far_seconds = far / machine.network_bandwidth + (far > 0) * messages * machine.network_latency
        return np.maximum(near_seconds, far_seconds)

    def copying(self, size: Bytes) -> Bytes:
        return size / self.machine.memory_bandwidth

    def totals(self) -> float:
        """The bytes in out, in the gradients' fp32 sums, and in one call's results."""
        return self.q_bytes + (self.q_bytes + self.kv_bytes) * (1 + self.accum_growth)

    def balance(self, a2a_size: int, most_heads: int) -> float:
        work = self.needs.work
        busiest = work.reshape(-1, a2a_size).sum(axis=1).max() * most_heads / self.problem.heads
        return float(busiest / work.mean()) if busiest else 1.0

    def _ring_copies(self, load: Load, direction: _Direction, row_bytes: float, shard: int) -> np.ndarray:
        """`[rounds, ranks]`: the bytes of keys and their gradients that are read or written beside attention."""
        sent = load.rows[:, :, SENT].sum(axis=(0, 1))
        copied = _COPIES * direction.key_trips * load.is_packed * sent.astype(float)
        if direction is _BACKWARD:  # each returned row is read, and the rows that it is added to are read and written
            copied += sent + (1 + self.accum_growth) * np.minimum(sent, shard)
        return copied * row_bytes

    def ring(self, a2a_size: int, q_heads: int, kv_heads: int) -> _RingCost:
        """`p2p` among blocks of `a2a_size` ranks."""
        nodes = numbered(self.nodes[::a2a_size].tolist())
        ring = self.problem.ring(nodes, a2a_size)
        schedule = plan.schedule_of(ring)
        load = schedule.load(Nodes(nodes))
        row_bytes, shard = self.row_bytes * kv_heads, self.shard * a2a_size
        query_row_bytes = q_heads * self.row_bytes / 2
        received = load.rows[:, :, RECEIVED].sum(axis=(0, 1))
        # Keys that few queries see touch few rows of the running result.
        touched_rows = np.minimum(2 * load.remote / np.maximum(received, 1), shard)

        phases = []
        for direction in (_FORWARD, _BACKWARD):
            pace = pace_of(schedule, ring.full_round, is_backward=direction is _BACKWARD, head_start=False)
            moved = _rows_by_phase(load, pace.startup, pace.wind_down).max(axis=1) * row_bytes
            transfer = self.wire(moved[NEAR], moved[FAR])
            work = own_work_by_phase(load.own, load.remote, transfer > 0, pace)
            calls = (work > 0).astype(np.int64)
            rounds = slice(pace.startup, pace.startup + schedule.rounds)
            work[rounds] += load.remote
            calls[rounds] += load.remote > 0
            copied = np.zeros(work.shape)
            copied[rounds] = self._ring_copies(load, direction, row_bytes, self.kv_shard * a2a_size)
            copied[rounds] += self.query_passes[direction] * touched_rows * query_row_bytes * self.accum_growth
            # With several calls, out or dk and dv are written in fp32 and then cast.
            total_bytes = shard * (query_row_bytes if direction is _FORWARD else row_bytes)
            copied[-1] += (calls.sum(axis=0) > 1) * total_bytes * 2 * self.accum_growth
            calls[0] -= calls[0] > 0  # one device has that one too
            attention = work * (self.pair_seconds * q_heads * direction.work)
            phases += by_rank(direction.name, attention + calls * self.machine.launch + self.copying(copied), transfer)

        # In backward: the keys and the gradients of the rounds under way, and the returned gradients.
        turns = min(schedule.longest_lead + 1, schedule.rounds)
        buffers = received.max(initial=0) * row_bytes * (2 * turns + 1 + load.is_packed * 3)
        trips = _FORWARD.key_trips + _BACKWARD.key_trips
        return _RingCost(phases, sent=trips * load.mean_rows * row_bytes, buffers=float(buffers))

    def _direct_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """What each rank sends or receives inside its node and between nodes, if owners send to all that need."""
        needs, nodes = self.needs, Nodes(self.nodes)
        near, _ = needs.within_groups(needs.seen, nodes.of_rank)
        rows = near.rows * (near.receiver != near.owner)
        received, sent = sum_by(near.receiver, rows, self.ranks), sum_by(near.owner, rows, self.ranks)
        return np.maximum(received, sent), np.maximum(needs.fetched - received, needs.wanted_of - sent)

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
        needs, (near_rows, far_rows) = self.needs, self._direct_rows()
        groups = min(problem.kv_heads, self.ranks)

        # These are for one group of heads.
        row_bytes = self.row_bytes * problem.kv_heads / groups
        gathered = (self.ranks - 1) * self.kv_shard * row_bytes if needs.fetched.any() else 0.0
        needed = float(needs.fetched.max()) * row_bytes
        # An all-gather crosses each node's boundary once, over the links of all its ranks.
        _, ranks_by_node = np.unique(self.nodes, return_counts=True)
        gather = self.wire(gathered, gathered / ranks_by_node.min() if len(ranks_by_node) > 1 else 0.0)
        give_back = float(self.wire(near_rows * row_bytes, far_rows * row_bytes).max())
        pair_seconds = self.pair_seconds * problem.heads / groups
        attention = float(needs.work.max()) * pair_seconds
        local = min(attention, float(needs.own_work.min()) * pair_seconds)

        phases = []
        for direction in (_FORWARD, _BACKWARD):
            query_copies = (self.query_passes[direction] + 2) * self.q_bytes * self.accum_growth / groups
            copied = gathered + _COPIES * needed * direction.key_trips + query_copies
            each = attention * direction.work + 2 * self.machine.launch + self.copying(copied)
            # Local work hides the first gather, and in backward the last return.
            opening = local * direction.work
            closing = opening / 2 if direction is _BACKWARD else 0.0
            compute = [opening, *[each] * (groups - 1), each - opening - closing, closing]
            returns = [give_back] * groups if direction is _BACKWARD else []
            phases += overlap(direction.name, compute, [gather] * groups, returns)

        buffers = min(groups, 2) * gathered + needed * (2 + self.accum_growth)
        return Estimate(
            strategy="all_gather",
            a2a_size=1,
            phases=phases,
            balance=self.balance(1, problem.heads),
            sent=groups * (2 * gathered + float(needs.fetched.mean()) * row_bytes),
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
        elif self.problem.keeps_exchanged:
            inward, inward_tensors, outward = q, 1, q + kv
        else:  # it brings q, out and out's gradient, since only this rank's own rows were saved
            inward, inward_tensors, outward = 3 * q + kv, 6, q + kv
        packing = Phase.of(direction.name, self.machine.launch + self.copying(_COPIES * (inward + outward)), 0)
        return _StageCost(
            inward=self._exchange(size, inward, inward_tensors),
            phases=[packing, *(phase for phase in ring.phases if phase.direction == direction.name)],
            outward=self._exchange(size, outward, 2 if direction is _FORWARD else 3),
        )

    def _exchanged_bytes(self, stage: Stage, size: int) -> float:
        """By the mean rank. Six tensors like `q` travel, and the keys and values three times, less the kept."""
        q_heads = sum(map(width, stage.q)) / size
        kv_heads = sum(map(width, stage.new_kv)) / size
        trips = 2 if self.problem.keeps_exchanged else 3
        return (size - 1) * trips * (self.shard * q_heads + self.kv_shard * kv_heads) * self.row_bytes

    def least_a2a_seconds(self, size: int) -> float:
        """A bound that needs no schedule: attention, the exchange's copies, and its first and last transfers."""
        problem, stages = self.problem, self.problem.a2a_stages(size)
        work = self.needs.work.reshape(-1, size).sum(axis=1).max() * cdiv(problem.heads, size)
        seconds = float(work) * self.pair_seconds * (_FORWARD.work + _BACKWARD.work)
        for direction in (_FORWARD, _BACKWARD):
            costs = [self._stage(size, direction, *self._stage_bytes(stage, size), _NO_RING) for stage in stages]
            seconds += costs[0].inward + sum(each.phases[0].seconds for each in costs) + costs[-1].outward
        return seconds

    def _stage_bytes(self, stage: Stage, size: int) -> tuple[float, float]:
        """Of its queries, and of its keys and values, on the rank with the most heads."""
        q = size * self.shard * max(map(width, stage.q)) * self.row_bytes / 2
        return q, size * self.kv_shard * max(map(width, stage.new_kv)) * self.row_bytes

    def a2a(self, size: int) -> Estimate:
        """`a2a`, or `a2a+p2p` where `size` is less than all the ranks."""
        stages = self.problem.a2a_stages(size)
        costs: dict[_Direction, list[_StageCost]] = {_FORWARD: [], _BACKWARD: []}
        sent = buffers = 0.0
        rings: dict[tuple[int, int], _RingCost] = {}
        for stage in stages:
            q_heads = max(map(width, stage.q))
            kv_heads = max(map(width, stage.new_kv))
            shape = q_heads, max(kv_heads, 1)
            ring = rings[shape] = rings.get(shape) or self.ring(size, *shape)
            q, kv = self._stage_bytes(stage, size)
            for direction, found in costs.items():
                found.append(self._stage(size, direction, q, kv, ring))
            sent += ring.sent + self._exchanged_bytes(stage, size)
            arrived = (3 * q + kv) * (1 + min(len(stages), 2))  # sorted, and as messages of two stages
            buffers = max(buffers, arrived + (q + kv) * self.accum_growth + ring.buffers)

        phases = []
        for direction, found in costs.items():
            phases += _pipelined(direction.name, found)
        return Estimate(
            strategy="a2a" if size == self.ranks else "a2a+p2p",
            a2a_size=size,
            phases=phases,
            balance=self.balance(size, most_heads=cdiv(self.problem.heads, size)),
            sent=sent,
            memory=2 * self.q_bytes + self.kv_bytes + buffers,
        )


def _rows_by_phase(load: Load, startup: int, wind_down: int) -> Ints:
    """`[NEAR or FAR, SENT or RECEIVED, phases, ranks]`."""
    rounds, ranks = load.remote.shape
    early = len(load.rows)  # room at both ends, for hops that no round has
    table = np.zeros((2, 2, early + startup + rounds + wind_down + early, ranks), dtype=np.int64)
    first = early + startup
    for lead, rows in enumerate(load.rows, 1):
        table[:, :, first - lead : first - lead + rounds] += rows
        if wind_down:
            table[:, :, first + lead : first + lead + rounds] += rows[:, ::-1]
    return table[:, :, early:-early]


def _pipelined(direction: str, stages: list[_StageCost]) -> list[Phase]:
    """The exchanges beside a stage share its links with the ring's transfers, and hold them up."""
    inward, outward = [stage.inward for stage in stages], [stage.outward for stage in stages]
    first, *beside, last = overlap(direction, [0.0] * (len(stages) + 2), inward, outward)
    phases = [first]
    for (packing, opening, *others), exchange in zip((stage.phases for stage in stages), beside, strict=True):
        transfer = opening.transfer + exchange.transfer
        phases += [packing, opening._replace(transfer=transfer, seconds=max(opening.seconds, transfer)), *others]
    return [*phases, last]


def _a2a_sizes(problem: Problem, ranks: int) -> list[int]:
    """Those that leave no rank without a head, and all the ranks."""
    return [*(size for size in range(2, min(ranks, problem.heads + 1)) if ranks % size == 0), ranks]


def estimates(problem: Problem, machine: Machine, nodes: tuple[int, ...]) -> list[Estimate]:
    """Every strategy, and `a2a+p2p` at each size that leaves no rank without a head. `nodes` has each rank's."""
    model = _Model(problem, machine, nodes)
    return [model.p2p(), model.all_gather(), *map(model.a2a, _a2a_sizes(problem, len(nodes)))]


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
    model = _Model(problem, machine, nodes)
    candidates = [model.p2p(), model.all_gather()]
    # Dense options would have to follow their queries through an exchange of heads.
    for size in [] if problem.dense_options else reversed(_a2a_sizes(problem, len(nodes))):
        if model.least_a2a_seconds(size) <= _PRECISION * min(each.seconds for each in candidates):
            candidates.append(model.a2a(size))
    chosen = best(candidates)
    return chosen.strategy, chosen.a2a_size
