"""Gather keys and values a group of heads at a time; the next group's are in flight meanwhile.

Backward gathers again. Its reduce-scatter is an all-to-all and a local sum: a real one would add bf16
gradients in bf16, and would carry the rows that a rank never looked at.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.profiler import record_function

from cpattn_kernels.kernel import Grads, Kernel, Queries
from cpattn_kernels.merge import Running

from ..comm import Group, Pending
from ..layout import Layout
from ..plan import Plan
from .base import add_returned, foreign_gradients, unpack
from .heads import Heads, whole_groups


@dataclass(frozen=True)
class AllGather:
    plan: Plan  # of exactly one round
    kv_layout: Layout
    group: Group

    def _gather(self, k: Tensor, v: Tensor, heads: slice) -> Pending[tuple[Tensor, Tensor]]:
        batch, rows, _, qk_dim = k.shape
        shard = k.new_empty(int(self.kv_layout._counts.max()), batch, heads.stop - heads.start, qk_dim + v.shape[3])
        for target, source in zip(unpack(shard[:rows], qk_dim), (k, v), strict=True):
            target.copy_(source[:, :, heads])
        shard[rows:].zero_()
        needed = self.plan.rounds[0].arrival.sort_gathered(self.kv_layout)
        return self.group.all_gather(shard).then(lambda gathered: unpack(gathered, qk_dim, needed))

    def _stages(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[Heads, Pending[tuple[Tensor, Tensor]]]]:
        # As many groups as ranks keeps a gathered buffer at the size of one shard.
        groups = whole_groups(0, k.shape[2], q.shape[2] // k.shape[2], self.group.size)
        incoming = [self._gather(k, v, groups[0].kv)]
        for number, heads in enumerate(groups):
            incoming += [self._gather(k, v, following.kv) for following in groups[number + 1 : number + 2]]
            yield heads, incoming.pop(0)

    def forward(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        results = []
        for number, (heads, incoming) in enumerate(self._stages(q, k, v)):
            with record_function(f"cpattn.all_gather.forward.round{number}"):
                part, part_q = kernel.for_heads(heads.q), q[:, :, heads.q]
                running = Running(part_q, v.shape[3])
                part.forward(part_q, k[:, :, heads.kv], v[:, :, heads.kv], self.plan.local, running)
                part.forward(part_q, *incoming.wait(), self.plan.rounds[0].remote, running)
                results.append(running.result())
        out, lse = (_join(parts) for parts in zip(*results, strict=True))
        return out, lse

    def _give_back(self, partial: Tensor, grads: Grads) -> Pending[None]:
        step = self.plan.rounds[0]
        message = self.group.all_to_all(partial, step.arrival.counts, step.send_counts)
        return message.then(lambda rows: add_returned(rows, step.send, grads))

    def backward(self, kernel: Kernel, queries: Queries, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        step, totals = self.plan.rounds[0], []
        returning: Pending[None] = Pending(lambda: None)
        for number, (heads, incoming) in enumerate(self._stages(queries.q, k, v)):
            with record_function(f"cpattn.all_gather.backward.round{number}"):
                part, part_queries = kernel.for_heads(heads.q), queries.for_heads(heads.q)
                own = k[:, :, heads.kv], v[:, :, heads.kv]
                totals.append(grads := Grads.like(part_queries.q, *own))
                # Local work hides the first gather and the last return.
                local = self.plan.local_halves if heads.kv.stop == k.shape[2] else [self.plan.local]
                part.backward(part_queries, *own, local[0], grads)
                partial = foreign_gradients(
                    part, part_queries, incoming.wait(), step.remote, grads, step.arrival.unsort
                )
                returning.wait()
                returning = self._give_back(partial, grads)
                for closing in local[1:]:
                    part.backward(part_queries, *own, closing, grads)
        returning.wait()
        dq, dk, dv = (_join(parts) for parts in zip(*(grads.result() for grads in totals), strict=True))
        return dq, dk, dv


def _join(parts: tuple[Tensor, ...]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)
