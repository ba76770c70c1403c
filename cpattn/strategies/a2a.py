"""Trade the sequence split for a head split, attend, and trade back, a stage of heads at a time.

The inner strategy is `Local` for `a2a` and `Ring` for `a2a+p2p`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cpattn_kernels.kernel import Kernel, Queries
from cpattn_kernels.merge import accum_dtype

from ..comm import Pending
from .base import Strategy, traced
from .heads import Stage, width
from .trade import Trade


@dataclass(frozen=True)
class AllToAll:
    stages: list[Stage]
    queries: Trade
    keys: Trade
    inner: Strategy
    # NCCL can deadlock when two groups are busy at once, so an inner strategy that communicates runs
    # with nothing of ours in flight.
    pipelined: bool

    def _pipeline(
        self,
        name: str,
        kernel: Kernel,
        query_side: Sequence[Tensor],
        key_side: Sequence[Tensor],
        run: Callable[[Stage, Kernel, list[Tensor], list[Tensor]], list[Pending[None]]],
    ) -> None:
        """Bring each stage's tensors and call `run`, which returns the transfers of its results."""
        rank, options = self.queries.group.rank, kernel.scores.dense

        def fetch(stage: Stage) -> list[list[Pending[Any]]]:
            return [
                [self.queries.to_heads(x, stage.q) for x in query_side],
                [self.keys.to_heads(x, stage.new_kv) for x in key_side if any(map(width, stage.new_kv))],
                [self.queries.option_to_heads(option, stage.q) for option in options.values()],
            ]

        ahead = int(self.pipelined)
        incoming = [fetch(stage) for stage in self.stages[:ahead]]
        returning: list[list[Pending[None]]] = []
        keys: list[Tensor] = []
        for number, stage in enumerate(self.stages):
            with traced(f"a2a.{name}.round{number}"):
                incoming += [fetch(later) for later in self.stages[number + ahead : number + ahead + 1]]
                queries, new_keys, moved = ([each.wait() for each in side] for side in incoming.pop(0))
                keys = new_keys if width(stage.new_kv[rank]) else keys
                part = kernel.for_heads(stage.q[rank], **dict(zip(options, moved, strict=True)))
                returning.append(run(stage, part, queries, keys))
                for here, home in zip(moved, options.values(), strict=True):
                    returning[-1] += self.queries.option_to_rows(here, stage.q, home)
                while len(returning) > (ahead if number + 1 < len(self.stages) else 0):
                    for each in returning.pop(0):
                        each.wait()

    def forward(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(*q.shape[:3], 1, dtype=accum_dtype(q.dtype))

        def run(stage: Stage, part: Kernel, queries: list[Tensor], keys: list[Tensor]) -> list[Pending[None]]:
            results = self._nothing(self.queries, out, lse)
            if width(stage.q[self.queries.group.rank]):
                results = self.inner.forward(part, queries[0], *keys)
            return [
                self.queries.to_rows(x, stage.q, into, Tensor.copy_)
                for x, into in zip(results, (out, lse), strict=True)
            ]

        self._pipeline("forward", kernel, [q], [k, v], run)
        return out, lse

    def backward(self, kernel: Kernel, queries: Queries, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rank = self.queries.group.rank
        repeated = sum(width(part) for stage in self.stages for part in stage.done_kv) > k.shape[2]
        dq = queries.q.new_empty(queries.q.shape)
        dk, dv = (
            dq.new_zeros(x.shape, dtype=accum_dtype(dq.dtype)) if repeated else dq.new_empty(x.shape) for x in (k, v)
        )
        unsent: list[list[Tensor]] = []  # the gradients of key heads that later stages add to

        def run(stage: Stage, part: Kernel, arrived: list[Tensor], keys: list[Tensor]) -> list[Pending[None]]:
            (part_dq,) = self._nothing(self.queries, dq)
            key_grads = tuple(x.to(dq.dtype) for x in self._nothing(self.keys, k, v))
            if width(stage.q[rank]):
                part_dq, *partial = self.inner.backward(part, Queries(*arrived), *keys)
                unsent.append(partial)
            if width(stage.done_kv[rank]):
                key_grads = tuple(_total(parts) for parts in zip(*unsent, strict=True))
                unsent.clear()
            transfers = [self.queries.to_rows(part_dq, stage.q, dq, Tensor.copy_)]
            if any(map(width, stage.done_kv)):
                put = Tensor.add_ if repeated else Tensor.copy_
                transfers += [
                    self.keys.to_rows(x, stage.done_kv, into, put) for x, into in zip(key_grads, (dk, dv), strict=True)
                ]
            return transfers

        self._pipeline("backward", kernel, queries.tensors(), [k, v], run)
        return dq, dk.to(dq.dtype), dv.to(dq.dtype)

    @staticmethod
    def _nothing(trade: Trade, *likes: Tensor) -> tuple[Tensor, ...]:
        """The results of a rank that has no head in a stage."""
        return tuple(x.new_empty(len(x), len(trade.arrival.positions), 0, x.shape[3]) for x in likes)


def _total(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.stack(list(parts)).sum(0)  # `sum` accumulates in fp32
