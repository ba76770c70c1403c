"""A model of what each strategy costs, in forward plus backward. It picks the strategy for `"auto"`.

A strategy is a list of phases. In a phase the ranks compute and transfer at once, and it lasts as long
as the slowest rank needs for either. Work and bytes come from the real schedule.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cpattn_kernels.caches import cached
from cpattn_kernels.ranges import ints

from . import plan
from .geometry import bands
from .layout import in_blocks
from .machine import Machine
from .strategies import heads
from .strategies.build import Problem, a2a_stages

_BACKWARD = 2.5  # five matrix products to forward's two
_QUERY_PASSES = 3, 5  # over a round's query rows in fp32, to merge in forward and to sum in backward
_TILE = 128  # along a diagonal, kernels compute tiles this tall, half of them hidden
_COPIES = 4  # passes over the bytes that travel: packing and sorting, each a read and a write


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


class _Model:
    def __init__(self, problem: Problem, machine: Machine, nodes: tuple[int, ...]) -> None:
        self.problem, self.machine, self.nodes, self.ranks = problem, machine, ints(nodes), len(nodes)
        self.shard, self.kv_shard = (int(layout._counts.max()) for layout in (problem.layout, problem.kv_layout))
        self.wide = max(problem.element_size, 4) / problem.element_size
        # Per head: the bytes in a row of q and out, or of k and v, and the forward seconds per visible pair.
        self.row = problem.batch * (problem.qk_dim + problem.v_dim) * problem.element_size
        whole = bands(problem.mask, problem.layout.seq_len, problem.kv_layout.seq_len)
        waste = _TILE / 2 * float((whole.lower_corner + whole.upper_corner).sum()) / max(int(whole.pairs().sum()), 1)
        self.pair = problem.batch * 2 * (problem.qk_dim + problem.v_dim) * (1 + waste) / machine.flops
        self.q_bytes = self.shard * problem.heads * self.row / 2
        self.kv_bytes = self.kv_shard * problem.kv_heads * self.row

    def wire(self, near: np.ndarray, far: np.ndarray, count: int = 1) -> float:
        """The time in which the ranks move these bytes inside their nodes and between nodes."""
        seconds = np.maximum(near / self.machine.node_bandwidth, far / self.machine.network_bandwidth).max()
        return float(seconds) + count * self.machine.latency if seconds else 0.0

    def copying(self, size: float) -> float:
        return size / self.machine.memory_bandwidth

    def ring(self, a2a_size: int, q_heads: int, kv_heads: int) -> tuple[list[Phase], float, float]:
        """The phases of `p2p` among blocks of ranks, the mean bytes sent, and the bytes in buffers."""
        layouts = (in_blocks(layout, a2a_size) for layout in (self.problem.layout, self.problem.kv_layout))
        load = plan.schedule(self.problem.mask, *layouts).load(self.nodes[::a2a_size])
        row, pair = self.row * kv_heads, self.pair * q_heads
        fetch = [self.wire(near * row, far * row) for near, far in zip(load.near, load.far, strict=True)]
        moved = (load.near + load.far).max(axis=1, initial=0) * row
        # Keys that few queries see touch few rows of the running result.
        touched = np.minimum(2 * load.work / np.maximum(load.near + load.far, 1), self.shard * a2a_size)
        query_bytes = touched.max(axis=1, initial=0) * q_heads * self.row / 2 * self.wide
        work, local = load.work.max(axis=1, initial=0) * pair, float(load.local.max()) * pair
        forward, backward = (
            (
                work * factor + self.machine.launch + self.copying(passes * query_bytes + trips * _COPIES * moved)
            ).tolist()
            for factor, passes, trips in zip((1, _BACKWARD), _QUERY_PASSES, (1, 2), strict=True)
        )
        half = local * _BACKWARD / 2
        phases = _overlap("forward", [local, *forward], fetch, [])
        phases += _overlap("backward", [half, *backward, half], fetch, fetch)
        buffers = moved.max(initial=0) * (2 + self.wide + 2 * (len(fetch) > 1))
        return phases, 3 * load.rows * row / len(load.local), float(buffers)

    def totals(self, share: float = 1) -> float:
        """The bytes in out, in the wide sums of the gradients, and in one call's results."""
        return self.q_bytes + share * (self.q_bytes + self.kv_bytes) * (1 + self.wide)

    def p2p(self) -> Estimate:
        phases, sent, buffers = self.ring(1, self.problem.heads, self.problem.kv_heads)
        return Estimate("p2p", 1, phases, self.balance(1, self.problem.heads), sent, self.totals() + buffers)

    def balance(self, a2a_size: int, most_heads: int) -> float:
        work = plan.schedule(self.problem.mask, self.problem.layout, self.problem.kv_layout).work
        busiest = work.reshape(-1, a2a_size).sum(axis=1).max() * most_heads / self.problem.heads
        return float(busiest / work.mean()) if busiest else 1.0

    def all_gather(self) -> Estimate:
        problem, machine = self.problem, self.machine
        schedule = plan.schedule(problem.mask, problem.layout, problem.kv_layout)
        load, groups = schedule.load(self.nodes), min(problem.kv_heads, self.ranks)
        row = self.row * problem.kv_heads / groups
        gathered = (self.ranks - 1) * self.kv_shard * row * bool(load.rows)
        # An all-gather crosses each node's boundary once, over the links of all its ranks.
        on_node = np.unique(self.nodes, return_counts=True)[1].min()
        gather = self.wire(np.array(gathered), np.array(gathered / on_node * (on_node < self.ranks)))
        give_back = self.wire(load.near.sum(axis=0) * row, load.far.sum(axis=0) * row)
        work = float(schedule.work.max()) * self.pair * problem.heads / groups
        local = min(work, float(load.own.min()) * self.pair * problem.heads / groups)
        needed, phases = float(schedule.fetched.max()) * row, []
        for direction, factor, passes in zip(("forward", "backward"), (1, _BACKWARD), _QUERY_PASSES, strict=True):
            copies = gathered + _COPIES * needed * (1 + (factor > 1)) + (passes + 2) * self.q_bytes * self.wide / groups
            each = work * factor + 2 * machine.launch + self.copying(copies)
            closing = local * factor / 2 * (factor > 1)
            compute = [local * factor, *[each] * (groups - 1), each - local * factor - closing, closing]
            phases += _overlap(direction, compute, [gather] * groups, [give_back] * groups * (factor > 1))
        sent = groups * (2 * gathered + load.rows * row / self.ranks)
        buffers = min(groups, 2) * gathered + needed * (2 + self.wide)
        return Estimate("all_gather", 1, phases, self.balance(1, problem.heads), sent, self.totals() + buffers)

    def a2a(self, size: int) -> Estimate:
        """`a2a`, or `a2a+p2p` where `size` is less than all the ranks."""
        blocks = self.nodes.reshape(-1, size)
        far = float((blocks != blocks[:, :1]).mean(axis=1).max())
        stages = a2a_stages(self.problem, size)
        steps: dict[str, list[tuple[float, list[Phase], float]]] = {"forward": [], "backward": []}
        sent = buffers = 0.0
        for stage in stages:
            q_heads, kv_heads = max(map(heads.width, stage.q)), max(map(heads.width, stage.new_kv))
            inner, ring_sent, ring_buffers = self.ring(size, q_heads, max(kv_heads, 1))
            q, kv = size * self.shard * q_heads * self.row / 2, size * self.kv_shard * kv_heads * self.row
            # Backward brings q, out and out's gradient, since only this rank's own rows were saved.
            for direction, inward, tensors in (("forward", q + kv, 3), ("backward", 3 * q + kv, 6)):
                trips = (
                    self.wire(np.array(moved * (1 - 1 / size - far)), np.array(moved * far), count)
                    for moved, count in (
                        (inward, tensors),
                        (q + kv * (direction == "backward"), tensors // 2),
                    )
                )
                middle = [phase for phase in inner if phase.direction == direction]
                middle.insert(0, Phase(direction, self.machine.launch + self.copying(_COPIES * (inward + q)), 0))
                steps[direction].append((next(trips), middle, next(trips)))
            mean_q, mean_kv = (sum(map(heads.width, side)) / size for side in stage[:2])
            sent += ring_sent + (size - 1) * (3 * self.shard * mean_q + 3 * self.kv_shard * mean_kv) * self.row
            buffers = max(buffers, (3 * q + kv) * (1 + min(len(stages), 2)) + (q + kv) * self.wide + ring_buffers)
        phases = []
        for direction, parts in steps.items():
            if size == self.ranks:
                compute = [0.0, *(sum(phase.compute for phase in middle) for _, middle, _ in parts), 0.0]
                phases += _overlap(direction, compute, [part[0] for part in parts], [part[2] for part in parts])
            else:
                for inward, middle, outward in parts:
                    phases += [Phase(direction, 0, inward), *middle, Phase(direction, 0, outward)]
        most_heads = -(-self.problem.heads // size)
        memory = 2 * self.q_bytes + self.kv_bytes + buffers
        return Estimate(
            "a2a" if size == self.ranks else "a2a+p2p",
            size,
            phases,
            self.balance(size, most_heads),
            sent,
            memory,
        )


def estimates(problem: Problem, machine: Machine, nodes: tuple[int, ...]) -> list[Estimate]:
    """Every strategy, and `a2a+p2p` at each size that leaves no rank without a head. `nodes` has each rank's."""
    model, ranks = _Model(problem, machine, nodes), len(nodes)
    sizes = [size for size in range(2, min(ranks, problem.heads + 1)) if ranks % size == 0]
    return [model.p2p(), model.all_gather(), *(model.a2a(size) for size in (*sizes, ranks))]


def estimate(problem: Problem, machine: Machine, nodes: tuple[int, ...], strategy: str, a2a_size: int) -> Estimate:
    model = _Model(problem, machine, nodes)
    return model.all_gather() if strategy == "all_gather" else model.a2a(a2a_size) if a2a_size > 1 else model.p2p()


def best(candidates: list[Estimate]) -> Estimate:
    """The fastest. Those within the model's precision of it tie, and the one that sends least wins."""
    fastest = min(each.seconds for each in candidates)
    return min((each for each in candidates if each.seconds <= 1.02 * fastest), key=lambda each: each.sent)


@cached(plan.CACHED_PLANS)
def choose(problem: Problem, machine: Machine, nodes: tuple[int, ...]) -> tuple[str, int]:
    # Options of a value per pair would have to follow their queries through a head trade.
    chosen = best(
        [each for each in estimates(problem, machine, nodes) if each.a2a_size == 1 or not problem.dense_options]
    )
    return chosen.strategy, chosen.a2a_size
