"""The ring: compute on one round's keys while the next round's are in flight.

    forward    compute   local     round 0   round 1   round 2
               fetch     round 0   round 1   round 2

    backward   compute   local/2   round 0   round 1   round 2   local/2
               fetch     round 0   round 1   round 2
               return                        round 0   round 1   round 2

Owners send just the needed rows, straight to the rank that needs them; gradients go straight back.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from cpattn_kernels.accumulators import SoftmaxAccumulator
from cpattn_kernels.kernel import Grads, Kernel, Queries

from ..distributed.comm import Group, Pending
from ..planning.plan import Plan
from .base import traced
from .ring_transfers import GradientReturns, KeyFetches
from .wire import KeyValue


@dataclass(frozen=True)
class Ring:
    plan: Plan
    group: Group

    def forward(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        softmax = SoftmaxAccumulator(q, v.shape[3], one_call=not self.plan.rounds)
        fetches = KeyFetches(self.plan.rounds, self.group, KeyValue(k, v))
        fetches.post(0)
        with traced("p2p.forward.local"):
            kernel.forward(q, k, v, self.plan.local, softmax)
        for number, step in enumerate(self.plan.rounds):
            with traced(f"p2p.forward.round{number}"):
                fetches.post(number + 1)
                kernel.forward(q, k, v, step.local, softmax)
                kernel.forward(q, *fetches.wait(number), step.remote, softmax)
        return softmax.result()

    def backward(self, kernel: Kernel, queries: Queries, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grads = Grads.like(queries.q, k, v, one_call=not self.plan.rounds)
        fetches = KeyFetches(self.plan.rounds, self.group, KeyValue(k, v))
        returns = GradientReturns(self.plan.rounds, self.group, KeyValue(k, v), grads, queries.q.dtype)
        opening, closing = self.plan.local_halves
        returning = Pending(lambda: None)
        fetches.post(0)
        with traced("p2p.backward.local"):
            kernel.backward(queries, k, v, opening, grads)
        for number, step in enumerate(self.plan.rounds):
            with traced(f"p2p.backward.round{number}"):
                fetches.post(number + 1)
                kernel.backward(queries, k, v, step.local, grads)
                foreign = returns.compute(number, kernel, queries, fetches.wait(number))
                returning.wait()
                returning = returns.post(number, foreign)
        with traced("p2p.backward.local"):
            kernel.backward(queries, k, v, closing, grads)
            returning.wait()
        del fetches, returns  # their buffers make room for the results
        return grads.result()
