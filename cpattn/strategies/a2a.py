"""Exchange the sequence split for a head split, attend, and exchange back, a stage of heads at a time.

    to heads   stage 0   stage 1   stage 2
    compute              stage 0   stage 1   stage 2
    to rows                        stage 0   stage 1   stage 2

The inner strategy is `Local` for `a2a` and `Ring` for `a2a+p2p`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from cpattn_kernels.kernel import Kernel, Queries
from cpattn_kernels.merge import accum_dtype
from cpattn_kernels.scores import Dense

from ..distributed.comm import Pending
from ..planning.heads import Stage, width
from .base import Strategy, traced
from .head_exchange import HeadExchange

T = TypeVar("T")


class _Arrived(NamedTuple):
    """One stage's tensors, with all rows of the group and this rank's heads."""

    query_side: list[Tensor]
    key_side: list[Tensor]  # empty unless some rank has new key heads
    options: list[Dense]


class _Incoming(NamedTuple):
    query_side: list[Pending[Tensor]]
    key_side: list[Pending[Tensor]]
    options: list[Pending[Dense]]

    def wait(self) -> _Arrived:
        return _Arrived(_wait(self.query_side), _wait(self.key_side), _wait(self.options))


def _wait(transfers: Sequence[Pending[T]]) -> list[T]:
    return [transfer.wait() for transfer in transfers]


def _without_heads(exchange: HeadExchange, like: Tensor) -> Tensor:
    """A result of a rank that has no head in a stage."""
    return like.new_empty(len(like), len(exchange.arrival.positions), 0, like.shape[3])


def _total(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.stack(parts).sum(0)  # `sum` accumulates in fp32


@dataclass(frozen=True)
class AllToAll:
    stages: list[Stage]
    queries: HeadExchange
    keys: HeadExchange
    inner: Strategy
    # NCCL can deadlock when two groups are busy at once, so an inner strategy that communicates runs
    # with nothing of ours in flight.
    pipelined: bool

    @property
    def _rank(self) -> int:
        return self.queries.group.rank

    def _pipeline(
        self,
        name: str,
        kernel: Kernel,
        query_side: Sequence[Tensor],
        key_side: Sequence[Tensor],
        run: Callable[[Stage, Kernel, list[Tensor], list[Tensor]], list[Pending[None]]],
    ) -> None:
        """Bring each stage's tensors and call `run`, which returns the transfers of its results."""
        options = kernel.scores.dense

        def fetch(stage: Stage) -> _Incoming:
            has_new_keys = any(map(width, stage.new_kv))
            return _Incoming(
                query_side=[self.queries.to_heads(x, stage.q) for x in query_side],
                key_side=[self.keys.to_heads(x, stage.new_kv) for x in key_side if has_new_keys],
                options=[self.queries.option_to_heads(option, stage.q) for option in options.values()],
            )

        ahead = 1 if self.pipelined else 0  # the stages whose transfers are in flight beside the compute
        incoming = [fetch(stage) for stage in self.stages[:ahead]]
        returning: list[list[Pending[None]]] = []
        keys: list[Tensor] = []
        for number, stage in enumerate(self.stages):
            with traced(f"a2a.{name}.round{number}"):
                if number + ahead < len(self.stages):
                    incoming.append(fetch(self.stages[number + ahead]))
                arrived = incoming.pop(0).wait()
                if width(stage.new_kv[self._rank]):
                    keys = arrived.key_side

                part = kernel.for_heads(stage.q[self._rank], **dict(zip(options, arrived.options, strict=True)))
                returning.append(run(stage, part, arrived.query_side, keys))
                for moved, at_home in zip(arrived.options, options.values(), strict=True):
                    returning[-1] += self.queries.option_to_rows(moved, stage.q, at_home)

                is_last = number + 1 == len(self.stages)
                while len(returning) > (0 if is_last else ahead):
                    _wait(returning.pop(0))

    def forward(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out = q.new_empty(*q.shape[:3], v.shape[3])
        lse = q.new_empty(*q.shape[:3], 1, dtype=accum_dtype(q.dtype))

        def run(stage: Stage, part: Kernel, query_side: list[Tensor], keys: list[Tensor]) -> list[Pending[None]]:
            if width(stage.q[self._rank]):
                part_out, part_lse = self.inner.forward(part, *query_side, *keys)
            else:
                part_out, part_lse = _without_heads(self.queries, out), _without_heads(self.queries, lse)
            return [
                self.queries.to_rows(part_out, stage.q, out, Tensor.copy_),
                self.queries.to_rows(part_lse, stage.q, lse, Tensor.copy_),
            ]

        self._pipeline("forward", kernel, [q], [k, v], run)
        return out, lse

    def backward(self, kernel: Kernel, queries: Queries, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dq = queries.q.new_empty(queries.q.shape)
        # A key head that goes to several ranks gets a sum of gradients.
        is_summed = sum(width(part) for stage in self.stages for part in stage.done_kv) > k.shape[2]
        if is_summed:
            dk, dv = (dq.new_zeros(x.shape, dtype=accum_dtype(dq.dtype)) for x in (k, v))
        else:
            dk, dv = dq.new_empty(k.shape), dq.new_empty(v.shape)
        # The gradients of key heads that later stages add to.
        unsent_dk: list[Tensor] = []
        unsent_dv: list[Tensor] = []

        def give_back(stage: Stage, unsent: list[Tensor], into: Tensor) -> Pending[None]:
            if width(stage.done_kv[self._rank]):
                total = _total(unsent)
                unsent.clear()
            else:
                total = _without_heads(self.keys, into).to(dq.dtype)
            return self.keys.to_rows(total, stage.done_kv, into, Tensor.add_ if is_summed else Tensor.copy_)

        def run(stage: Stage, part: Kernel, query_side: list[Tensor], keys: list[Tensor]) -> list[Pending[None]]:
            if width(stage.q[self._rank]):
                part_dq, part_dk, part_dv = self.inner.backward(part, Queries(*query_side), *keys)
                unsent_dk.append(part_dk)
                unsent_dv.append(part_dv)
            else:
                part_dq = _without_heads(self.queries, dq)
            transfers = [self.queries.to_rows(part_dq, stage.q, dq, Tensor.copy_)]
            if any(map(width, stage.done_kv)):
                transfers += [give_back(stage, unsent_dk, dk), give_back(stage, unsent_dv, dv)]
            return transfers

        self._pipeline("backward", kernel, queries.tensors(), [k, v], run)
        return dq, dk.to(dq.dtype), dv.to(dq.dtype)
