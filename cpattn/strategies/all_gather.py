"""Gather keys and values a group of heads at a time; the next group's are in flight meanwhile.

Backward gathers again. Its reduce-scatter is an all-to-all and a local sum: a real one would add bf16
gradients in bf16, and would carry the rows that a rank never looked at.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cpattn_kernels.accumulators import GradAccumulator, SoftmaxAccumulator
from cpattn_kernels.indexing import row_ops
from cpattn_kernels.indexing.rows import Rows
from cpattn_kernels.kernel import Block, Grads, HeadCounts, Kernel, Queries

from ..distributed.comm import Group, Pending
from ..planning.gather import GatherPlan
from ..planning.heads import Heads, whole_groups, width
from ..sequence.layout import Layout, runs_of
from . import wire
from .base import traced
from .wire import KeyValue


def _message(rows: Rows, pair: KeyValue, length: int) -> Tensor:
    """Some rows of `pair`, padded with zeros to `length` rows."""
    batch, _, heads, qk_dim = pair.k.shape
    message = pair.k.new_empty(length, batch, heads, qk_dim + pair.v.shape[3])
    row_ops.take_into(rows, pair, wire.sides(message[: rows.count], qk_dim))
    if rows.count < length:
        message[rows.count :].zero_()
    return message


@dataclass(frozen=True)
class AllGather:
    plan: GatherPlan
    kv_layout: Layout
    group: Group

    def blocks(self) -> list[Block]:
        return [self.plan.local, self.plan.remote, *self.plan.local_halves]

    def head_counts(self, whole: HeadCounts) -> frozenset[HeadCounts]:
        return frozenset(HeadCounts(width(heads.q), width(heads.kv)) for heads in self._head_groups(*whole))

    def _head_groups(self, heads: int, kv_heads: int) -> list[Heads]:
        # As many groups as ranks keeps a gathered buffer at the size of one shard.
        return whole_groups(0, kv_heads, heads // kv_heads, self.group.size)

    def _gather(self, k: Tensor, v: Tensor, heads: slice) -> Pending[KeyValue]:
        own = KeyValue(k[:, :, heads], v[:, :, heads])
        shard = _message(self.plan.own_keys, own, runs_of(self.kv_layout).longest_shard)
        needed = self.plan.arrival.sort_gathered(self.kv_layout)

        def pick_needed(gathered: Tensor) -> KeyValue:
            return KeyValue(*row_ops.take(needed, wire.sides(gathered, k.shape[3])))

        return self.group.all_gather(shard).then(pick_needed)

    def _stages(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[Heads, Pending[KeyValue]]]:
        groups = self._head_groups(q.shape[2], k.shape[2])
        incoming = [self._gather(k, v, groups[0].kv)]
        for number, heads in enumerate(groups):
            if number + 1 < len(groups):
                incoming.append(self._gather(k, v, groups[number + 1].kv))
            yield heads, incoming.pop(0)

    def forward(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lses = q.new_empty(*q.shape[:3], kernel.scores.out_dim(v)), []
        for number, (heads, incoming) in enumerate(self._stages(q, k, v)):
            with traced(f"all_gather.forward.round{number}"):
                part, part_q = kernel.for_heads(heads.q), q[:, :, heads.q]
                softmax = SoftmaxAccumulator(part_q, out.shape[3])
                part.forward(part_q, k[:, :, heads.kv], v[:, :, heads.kv], self.plan.local, softmax)
                part.forward(part_q, *incoming.wait(), self.plan.remote, softmax)
                lses.append(softmax.result(into=out[:, :, heads.q])[1])
        return out, torch.cat(lses, dim=2)

    def _foreign_gradients(self, kernel: Kernel, queries: Queries, keys: KeyValue, dq: GradAccumulator) -> Tensor:
        """The message that takes the gradients of other ranks' keys back."""
        grads = Grads.like(queries.q, *keys, one_call=True)._replace(dq=dq)
        kernel.backward(queries, *keys, self.plan.remote, grads)
        foreign = KeyValue(grads.dk.strided_result(), grads.dv.strided_result())
        return _message(self.plan.arrival.unsort, foreign, self.plan.arrival.unsort.count)

    def _give_back(self, message: Tensor, grads: Grads, dk: Tensor, dv: Tensor) -> Pending[None]:
        """Waiting completes the sums of a group of key heads, in `dk` and `dv`."""

        def finish(returned: Tensor) -> None:
            wire.add_returned(wire.sides(returned, dk.shape[3]), self.plan.returned, grads)
            grads.dk.strided_result(into=dk)
            grads.dv.strided_result(into=dv)

        return self.group.all_to_all(message, self.plan.arrival.counts, self.plan.send_counts).then(finish)

    def backward(self, kernel: Kernel, queries: Queries, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = (queries.q.new_empty(x.shape) for x in (queries.q, k, v))
        returning = Pending(lambda: None)
        for number, (heads, incoming) in enumerate(self._stages(queries.q, k, v)):
            with traced(f"all_gather.backward.round{number}"):
                part, part_queries = kernel.for_heads(heads.q), queries.for_heads(heads.q)
                own = KeyValue(k[:, :, heads.kv], v[:, :, heads.kv])
                grads = Grads.like(part_queries.q, *own)
                # Local work hides the first gather and the last return.
                is_last = heads.kv.stop == k.shape[2]
                opening, *closing = self.plan.local_halves if is_last else [self.plan.local]
                part.backward(part_queries, *own, opening, grads)
                message = self._foreign_gradients(part, part_queries, incoming.wait(), grads.dq)
                returning.wait()
                returning = self._give_back(message, grads, dk[:, :, heads.kv], dv[:, :, heads.kv])
                del message  # or it would outlive its transfer
                for block in closing:
                    part.backward(part_queries, *own, block, grads)
                grads.dq.strided_result(into=dq[:, :, heads.q])
        returning.wait()
        return dq, dk, dv
