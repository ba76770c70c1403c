"""`p2p`: compute on one round's keys while later rounds' are in flight.

    forward    compute   local     round 0   round 1   round 2
               fetch     round 0   round 1   round 2

    backward   compute   local/2   round 0   round 1   round 2   local/2
               fetch     round 0   round 1   round 2
               return                        round 0   round 1   round 2

Each column is a phase, with one batch of transfers. Between nodes a row takes two hops, so its first comes a phase
earlier, beside the second hop of the round before. `planning/schedule.py` has the routes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from cpattn_kernels.accumulators import SoftmaxAccumulator
from cpattn_kernels.kernel import Block, Grads, HeadCounts, Kernel, Queries

from ..distributed.comm import Group
from ..planning.ring_plan import Phase, RingPlan
from .base import traced
from .ring_transfers import GradientReturns, KeyFetches
from .wire import KeyValue


def _name(phase: Phase) -> str:
    return "local" if phase.round is None else f"round{phase.round}"


def _is_one_call(phases: list[Phase], plan: RingPlan) -> bool:
    """Whether this rank's totals come from one kernel call, and so can skip fp32."""
    return sum(phase.local.has_work for phase in phases) <= 1 and not any(each.remote.has_work for each in plan.rounds)


@dataclass(frozen=True)
class Ring:
    plan: RingPlan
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
        softmax = SoftmaxAccumulator(q, v.shape[3], one_call=_is_one_call(plan.forward, plan))
        fetches = KeyFetches(plan, KeyValue(k, v))
        for phase in plan.forward:
            with traced(f"p2p.forward.{_name(phase)}"):
                transfers = self.group.exchange(*fetches.messages(phase))
                kernel.forward(q, k, v, phase.local, softmax)
                if phase.round is not None and plan.rounds[phase.round].remote.has_work:
                    kernel.forward(q, *fetches.keys(phase.round), plan.rounds[phase.round].remote, softmax)
                transfers.wait()
            if phase is plan.forward[0]:
                self.after_first_phase()
        return softmax.result()

    def backward(self, kernel: Kernel, queries: Queries, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        plan = self.plan
        is_one_call = _is_one_call(plan.backward, plan) and not any(phase.returns for phase in plan.backward)
        grads = Grads.like(queries.q, k, v, one_call=is_one_call)
        fetches = KeyFetches(plan, KeyValue(k, v))
        returns = GradientReturns(plan, KeyValue(k, v), grads, queries.q.dtype)
        for phase in plan.backward:
            with traced(f"p2p.backward.{_name(phase)}"):
                sends, receives = fetches.messages(phase)
                returned_sends, returned_receives = returns.messages(phase)
                transfers = self.group.exchange(sends + returned_sends, receives + returned_receives)
                kernel.backward(queries, k, v, phase.local, grads)
                if phase.round is not None and plan.rounds[phase.round].rows:
                    returns.compute(phase.round, kernel, queries, fetches.keys(phase.round))
                transfers.wait()
                returns.add_arrived()
            if phase is plan.backward[0]:
                self.after_first_phase()
        del fetches, returns, sends, receives, returned_sends, returned_receives  # to make room for the results
        return grads.result()
