"""`p2p`: compute on one round's keys while later rounds' are in flight.

    forward    compute   local     round 0   round 1   round 2
               fetch     round 0   round 1   round 2

    backward   compute   local/2   round 0   round 1   round 2   local/2
               fetch     round 0   round 1   round 2
               return                        round 0   round 1   round 2

Each column is a phase. With few peers, it posts one batch of sends and receives. With many, it posts one
`all_to_all_single` for the keys, and one for the gradients. Between nodes a row takes two hops, so its first comes
a phase earlier, beside the second hop of the round before. `planning/p2p/schedule.py` has the routes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from cpattn_kernels.accumulators import SoftmaxAccumulator
from cpattn_kernels.kernel import Block, Grads, HeadCounts, Kernel, Queries

from ..distributed.comm import Group, wait_all
from ..planning.p2p.rank_plan import P2PPlan, Phase
from .base import traced
from .ring_transfers import GradientReturns, KeyFetches, post
from .wire import KeyValue


def _name(phase: Phase) -> str:
    return "local" if phase.round is None else f"round{phase.round}"


def _is_one_call(phases: list[Phase], plan: P2PPlan) -> bool:
    """Whether this rank's totals come from one kernel call, and so can skip fp32."""
    return sum(phase.local.has_work for phase in phases) <= 1 and not any(each.remote.has_work for each in plan.rounds)


@dataclass(frozen=True)
class Ring:
    plan: P2PPlan
    group: Group
    # Ends another group's transfers. A plan with a head start hides them behind its first phase.
    after_first_phase: Callable[[], None] = lambda: None

    def blocks(self) -> list[Block]:
        plan = self.plan
        return [*(phase.local for phase in plan.forward + plan.backward), *(each.remote for each in plan.rounds)]

    def head_counts(self, whole: HeadCounts) -> frozenset[HeadCounts]:
        return frozenset([whole])

    def forward(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        plan = self.plan
        softmax = SoftmaxAccumulator(q, kernel.scores.out_dim(v), one_call=_is_one_call(plan.forward, plan))
        fetches = KeyFetches(plan, KeyValue(k, v))
        for phase in plan.forward:
            with traced(f"p2p.forward.{_name(phase)}"):
                transfers = post(self.group, fetches.posting(phase))
                kernel.forward(q, k, v, phase.local, softmax)
                if phase.round is not None:
                    round_ = plan.rounds[phase.round]
                    kernel.forward(q, *fetches.keys(phase, round_), round_.remote, softmax)
                wait_all(transfers)
            if phase is plan.forward[0]:
                self.after_first_phase()
        return softmax.result()

    def backward(self, kernel: Kernel, queries: Queries, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        plan = self.plan
        is_one_call = _is_one_call(plan.backward, plan) and not any(each.own for each in plan.returns)
        grads = Grads.like(queries.q, k, v, one_call=is_one_call)
        fetches = KeyFetches(plan, KeyValue(k, v))
        returns = GradientReturns(plan, KeyValue(k, v), grads, queries.q.dtype)
        for phase in plan.backward:
            with traced(f"p2p.backward.{_name(phase)}"):
                returning = returns.posting(phase)
                transfers = post(self.group, fetches.posting(phase), returning)
                kernel.backward(queries, k, v, phase.local, grads)
                if phase.round is not None:
                    round_ = plan.rounds[phase.round]
                    returns.compute(phase, round_, kernel, queries, fetches.keys(phase, round_))
                wait_all(transfers)
                if returning is not None:
                    returns.add_arrived(phase, returning)
            if phase is plan.backward[0]:
                self.after_first_phase()
        del fetches, returns, returning  # to make room for the results
        return grads.result()
