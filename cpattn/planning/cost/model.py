"""A model of what each strategy costs, in forward plus backward. It picks the strategy for `"auto"`.

Takes: a `Problem`, a `Machine`, and the node of each rank.
Gives: an `Estimate` for each strategy, or the name of the best.

A strategy is a list of phases, in each of which the ranks compute and transfer at once. Work and bytes come from
the real schedule. Beside attention it counts the copies, kernel calls and latency that one device would not have.

The host is charged for each message, collective and launch. It runs ahead of a GPU, so the slower of the two decides.
On a CPU their times add up.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import cdiv, sum_by
from cpattn_kernels.runtime.caches import cached

from ..blocks import CACHED_PLANS
from ..hardware import host
from ..hardware.machine import HostWork, Machine
from ..hardware.topology import Nodes
from ..heads import Stage, width
from ..problem import Problem
from .p2p import NO_P2P, P2PCost, P2PModel
from .prices import BACKWARD, FORWARD, Direction, Prices
from .timeline import PhaseTime, pipeline

_COPIES = 4  # passes over the bytes that travel: packing and sorting, each a read and a write
_OUTWARD_MESSAGES = 2  # of a stage of `a2a`: out and lse, or dq and the keys' and values' gradients
_PRECISION = 1.02  # times within this factor are a tie


@dataclass(frozen=True)
class Estimate:
    strategy: str
    a2a_size: int
    phases: list[PhaseTime]
    balance: float  # the busiest rank's work over the mean
    sent: float  # bytes, on the mean rank
    memory: float  # bytes at the peak, on the fullest rank, beyond q, k, v and the gradient of out
    host_work: HostWork  # of the busiest rank
    host_seconds: float
    seconds: float

    @property
    def name(self) -> str:
        return f"a2a+p2p, a2a_size={self.a2a_size}" if self.strategy == "a2a+p2p" else self.strategy


class _StageCost(NamedTuple):
    """One stage of `a2a` in one direction."""

    inward: float  # seconds
    phases: list[PhaseTime]
    outward: float
    host_work: HostWork  # of the exchanges


class _Model(Prices):
    def totals(self) -> float:
        """The bytes in out, in the gradients' fp32 sums, and in one call's results."""
        return self.q_bytes + (self.q_bytes + self.kv_bytes) * (1 + self.accum_growth)

    def balance(self, a2a_size: int, most_heads: int) -> float:
        work = self.needs.work
        busiest = work.reshape(-1, a2a_size).sum(axis=1).max() * most_heads / self.problem.heads
        return float(busiest / work.mean()) if busiest else 1.0

    def estimate(
        self, strategy: str, a2a_size: int, phases: list[PhaseTime], work: HostWork, **rest: float
    ) -> Estimate:
        on_device, on_host = sum(phase.seconds for phase in phases), self.machine.host_seconds(work, self.ranks)
        seconds = on_device + on_host if self.problem.device_type == "cpu" else max(on_device, on_host)
        return Estimate(strategy, a2a_size, phases, host_work=work, host_seconds=on_host, seconds=seconds, **rest)

    def _direct_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """What each rank sends or receives inside its node and between nodes, if owners send to all that need."""
        needs, nodes = self.needs, Nodes(self.nodes)
        intra, _ = needs.within_groups(needs.seen, nodes.of_rank)
        rows = intra.rows * (intra.receiver != intra.owner)
        received, sent = sum_by(intra.receiver, rows, self.ranks), sum_by(intra.owner, rows, self.ranks)
        return np.maximum(received, sent), np.maximum(needs.fetched - received, needs.requested - sent)

    def p2p(self) -> Estimate:
        ring = P2PModel(self, 1, self.problem.heads, self.problem.kv_heads).cost()
        return self.estimate(
            strategy="p2p",
            a2a_size=1,
            phases=ring.phases,
            work=ring.host_work,
            balance=self.balance(1, self.problem.heads),
            sent=ring.sent,
            memory=self.totals() + ring.buffers,
        )

    def all_gather(self) -> Estimate:
        problem = self.problem
        needs, (intra_rows, inter_rows) = self.needs, self._direct_rows()
        groups = min(problem.kv_heads, self.ranks)

        # These are for one group of heads.
        row_bytes = self.kv_row_bytes * problem.kv_heads / groups
        gathered = (self.ranks - 1) * self.kv_shard * row_bytes if needs.fetched.any() else 0.0
        needed = float(needs.fetched.max()) * row_bytes
        # An all-gather crosses each node's boundary once, over the links of all its ranks.
        _, ranks_by_node = np.unique(self.nodes, return_counts=True)
        gather = self.wire(gathered, gathered / ranks_by_node.min() if len(ranks_by_node) > 1 else 0.0)
        grad_return = float(self.wire(intra_rows * row_bytes, inter_rows * row_bytes).max())
        pair_seconds = self.pair_seconds * problem.heads / groups
        attention = float(needs.work.max()) * pair_seconds
        local = min(attention, float(needs.own_work.min()) * pair_seconds)

        phases = []
        for direction in (FORWARD, BACKWARD):
            query_copies = (self.query_passes[direction] + 2) * self.q_bytes * self.accum_growth / groups
            copied = gathered + _COPIES * needed * direction.key_trips + query_copies
            each = attention * direction.work + 2 * self.machine.launch + self.copying(copied)
            each += float(needs.fetched.max()) * problem.heads * self.expanding(direction)
            # Local work hides the first gather, and in backward the last return.
            opening = local * direction.work
            closing = opening / 2 if direction is BACKWARD else 0.0
            compute = [opening, *[each] * (groups - 1), each - opening - closing, closing]
            returns = [grad_return] * groups if direction is BACKWARD else []
            phases += pipeline(direction.name, compute, [gather] * groups, returns)

        buffers = min(groups, 2) * gathered + needed * (2 + self.accum_growth)
        buffers += self.expanded_bytes(max(needs.fetched.max(), self.kv_shard), problem.heads)
        calls = (host.FORWARD_CALL + host.BACKWARD_CALL) * 2
        copies = host.COPY * 8  # into three messages, out of two, and the results into their places
        return self.estimate(
            strategy="all_gather",
            a2a_size=1,
            phases=phases,
            work=(calls + host.COLLECTIVE * 3 + host.RETURNED_SUMS + copies) * groups,
            balance=self.balance(1, problem.heads),
            sent=groups * (2 * gathered + float(needs.fetched.mean()) * row_bytes),
            memory=self.totals() + buffers,
        )

    def _exchange(self, size: int, moved: float, messages: int) -> float:
        """The time of the all-to-alls that move these bytes in blocks of `size` ranks."""
        blocks = self.nodes.reshape(-1, size)
        inter_share = float((blocks != blocks[:, :1]).mean(axis=1).max())
        intra_share = 1 - 1 / size - inter_share
        return self.wire(moved * intra_share, moved * inter_share, messages)

    def _stage(self, size: int, direction: Direction, q: float, kv: float, ring: P2PCost) -> _StageCost:
        """`q` and `kv` are the bytes of the stage's queries, and of its keys and values."""
        if direction is FORWARD:
            inward, inward_messages, outward = q + kv, 2, q
        elif self.problem.keeps_exchanged:
            inward, inward_messages, outward = q, 1, q + kv
        else:  # it brings q, out and out's gradient, since only this rank's own rows were saved
            inward, inward_messages, outward = 3 * q + kv, 3, q + kv
        packing = PhaseTime.of(direction.name, self.machine.launch + self.copying(_COPIES * (inward + outward)), 0)
        return _StageCost(
            inward=self._exchange(size, inward, inward_messages),
            phases=[packing, *(phase for phase in ring.phases if phase.direction == direction.name)],
            outward=self._exchange(size, outward, _OUTWARD_MESSAGES),
            host_work=host.EXCHANGE_OF_HEADS * (inward_messages + _OUTWARD_MESSAGES),
        )

    def _exchanged_bytes(self, stage: Stage, size: int) -> float:
        """By the mean rank. Six tensors like `q` travel, and the keys and values three times, less the kept."""
        q_heads = sum(map(width, stage.q)) / size
        kv_heads = sum(map(width, stage.new_kv)) / size
        trips = 2 if self.problem.keeps_exchanged else 3
        return (
            (size - 1) * trips * (self.shard * q_heads * self.row_bytes + self.kv_shard * kv_heads * self.kv_row_bytes)
        )

    def least_a2a_seconds(self, size: int) -> float:
        """A bound that needs no schedule: attention, the exchange's copies, and its first and last transfers."""
        problem, stages = self.problem, self.problem.a2a_stages(self.machine, size)
        work = self.needs.work.reshape(-1, size).sum(axis=1).max() * cdiv(problem.heads, size)
        seconds = float(work) * self.pair_seconds * (FORWARD.work + BACKWARD.work)
        for direction in (FORWARD, BACKWARD):
            costs = [self._stage(size, direction, *self._stage_bytes(stage, size), NO_P2P) for stage in stages]
            seconds += costs[0].inward + sum(each.phases[0].seconds for each in costs) + costs[-1].outward
        return seconds

    def _stage_bytes(self, stage: Stage, size: int) -> tuple[float, float]:
        """Of its queries, and of its keys and values, on the rank with the most heads."""
        q = size * self.shard * max(map(width, stage.q)) * self.row_bytes / 2
        return q, size * self.kv_shard * max(map(width, stage.new_kv)) * self.kv_row_bytes

    def a2a(self, size: int) -> Estimate:
        """`a2a`, or `a2a+p2p` where `size` is less than all the ranks."""
        stages = self.problem.a2a_stages(self.machine, size)
        costs: dict[Direction, list[_StageCost]] = {FORWARD: [], BACKWARD: []}
        sent = buffers = 0.0
        host_work = HostWork()
        rings: dict[tuple[int, int], P2PCost] = {}
        for stage in stages:
            q_heads = max(map(width, stage.q))
            kv_heads = max(map(width, stage.new_kv))
            shape = q_heads, max(kv_heads, 1)
            ring = rings[shape] = rings.get(shape) or P2PModel(self, size, *shape).cost()
            q, kv = self._stage_bytes(stage, size)
            for direction, found in costs.items():
                found.append(self._stage(size, direction, q, kv, ring))
                host_work += found[-1].host_work
            host_work += ring.host_work
            sent += ring.sent + self._exchanged_bytes(stage, size)
            arrived = (3 * q + kv) * (1 + min(len(stages), 2))  # sorted, and as messages of two stages
            buffers = max(buffers, arrived + (q + kv) * self.accum_growth + ring.buffers)

        phases = []
        for direction, found in costs.items():
            phases += _pipelined(direction.name, found)
        return self.estimate(
            strategy="a2a" if size == self.ranks else "a2a+p2p",
            a2a_size=size,
            phases=phases,
            work=host_work,
            balance=self.balance(size, most_heads=cdiv(self.problem.heads, size)),
            sent=sent,
            memory=2 * self.q_bytes + self.kv_bytes + buffers,
        )


def _pipelined(direction: str, stages: list[_StageCost]) -> list[PhaseTime]:
    """The exchanges beside a stage share its links with the ring's transfers, and hold them up."""
    inward, outward = [stage.inward for stage in stages], [stage.outward for stage in stages]
    first, *beside, last = pipeline(direction, [0.0] * (len(stages) + 2), inward, outward)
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


@cached(CACHED_PLANS)
def _best_estimate(problem: Problem, machine: Machine, nodes: tuple[int, ...]) -> Estimate:
    model = _Model(problem, machine, nodes)
    candidates = [model.p2p(), model.all_gather()]
    # Dense options would have to follow their queries through an exchange of heads.
    for size in [] if problem.dense_options else reversed(_a2a_sizes(problem, len(nodes))):
        if model.least_a2a_seconds(size) <= _PRECISION * min(each.seconds for each in candidates):
            candidates.append(model.a2a(size))
    return best(candidates)


def choose(problem: Problem, machine: Machine, nodes: tuple[int, ...]) -> tuple[str, int]:
    chosen = _best_estimate(problem, machine, nodes)
    return chosen.strategy, chosen.a2a_size


def fastest(problem: Problem, machine: Machine, nodes: tuple[int, ...]) -> Estimate:
    """Of what `"auto"` runs."""
    sent = problem.with_keys_expanded() if prefers_keys(problem, machine, nodes) else problem
    return _best_estimate(sent, machine, nodes)


def prefers_keys(problem: Problem, machine: Machine, nodes: tuple[int, ...]) -> bool:
    """Whether it has a latent, and yet sending expanded keys is faster than expanding those of other ranks."""
    if problem.latent is None:
        return False
    with_latent, with_keys = (_best_estimate(each, machine, nodes) for each in (problem, problem.with_keys_expanded()))
    return best([with_latent, with_keys]) is not with_latent
