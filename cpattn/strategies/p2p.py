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
from torch.profiler import record_function

from cpattn_kernels.kernel import Grads, Kernel, Queries
from cpattn_kernels.merge import Running

from ..comm import Group, Pending
from ..plan import Plan, Round
from .base import add_returned, foreign_gradients, pack, unpack


@dataclass(frozen=True)
class Ring:
    plan: Plan
    group: Group

    def _fetch(self, number: int, k: Tensor, v: Tensor) -> list[Pending[tuple[Tensor, Tensor]]]:
        """Post the transfers of a round, if there is such a round."""
        if number >= len(self.plan.rounds):
            return []
        step = self.plan.rounds[number]
        message = self.group.exchange(pack(step.send, k, v), step.send_counts, step.arrival.counts)
        return [message.then(lambda rows: unpack(rows, k.shape[3], step.arrival.sort))]

    def _give_back(self, step: Round, partial: Tensor, grads: Grads) -> Pending[None]:
        message = self.group.exchange(partial, step.arrival.counts, step.send_counts)
        return message.then(lambda rows: add_returned(rows, step.send, grads))

    def forward(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        running = Running(q, v.shape[3])
        incoming = self._fetch(0, k, v)
        with record_function("cpattn.p2p.forward.local"):
            kernel.forward(q, k, v, self.plan.local, running)
        for number, step in enumerate(self.plan.rounds):
            with record_function(f"cpattn.p2p.forward.round{number}"):
                incoming += self._fetch(number + 1, k, v)
                kernel.forward(q, k, v, step.local, running)
                kernel.forward(q, *incoming.pop(0).wait(), step.remote, running)
        return running.result()

    def backward(self, kernel: Kernel, queries: Queries, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grads = Grads.like(queries.q, k, v)
        opening, closing = self.plan.local_halves
        incoming = self._fetch(0, k, v)
        returning: Pending[None] = Pending(lambda: None)
        with record_function("cpattn.p2p.backward.local"):
            kernel.backward(queries, k, v, opening, grads)
        for number, step in enumerate(self.plan.rounds):
            with record_function(f"cpattn.p2p.backward.round{number}"):
                incoming += self._fetch(number + 1, k, v)
                kernel.backward(queries, k, v, step.local, grads)
                partial = foreign_gradients(
                    kernel, queries, incoming.pop(0).wait(), step.remote, grads, step.arrival.unsort
                )
                returning.wait()
                returning = self._give_back(step, partial, grads)
        with record_function("cpattn.p2p.backward.local"):
            kernel.backward(queries, k, v, closing, grads)
            returning.wait()
        return grads.result()
