"""Trade the sequence split for a head split, attend, and trade back, a stage of heads at a time.

The inner strategy is `Local` for `a2a` and `Ring` for `a2a+p2p`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from cpattn_kernels.kernel import Kernel, Queries
from cpattn_kernels.merge import wide
from cpattn_kernels.rows import upload
from cpattn_kernels.scores import Dense

from ..comm import Group, Pending
from ..plan import Arrival
from .base import Strategy
from .heads import Stage, width


@dataclass(frozen=True)
class Trade:
    """Moves tensors between "my rows, all heads" and "all rows of the group, my heads"."""

    group: Group
    arrival: Arrival

    def _sizes(self, x: Tensor, heads: list[slice]) -> tuple[dict[int, int], dict[int, int]]:
        """Elements per peer on the side split by rows, and on the side split by heads."""
        cell, rank = len(x) * x.shape[3], self.group.rank
        by_rows = {peer: self.arrival.counts.get(rank, 0) * width(part) * cell for peer, part in enumerate(heads)}
        return by_rows, {peer: rows * width(heads[rank]) * cell for peer, rows in self.arrival.counts.items()}

    @staticmethod
    def _parts(flat: Tensor, x: Tensor, heads: list[slice]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each peer's heads of `x`, and their place in the message `flat`."""
        parts = [x[:, :, part].transpose(0, 1) for part in heads]
        for part, place in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
            yield part, place.view(part.shape)

    def to_heads(self, x: Tensor, heads: list[slice]) -> Pending[Tensor]:
        send, receive = self._sizes(x, heads)
        flat = x.new_empty(sum(send.values()))
        for part, place in self._parts(flat, x, heads):
            place.copy_(part)
        shape = len(self.arrival.positions), len(x), width(heads[self.group.rank]), x.shape[3]
        message = self.group.all_to_all(flat, send, receive)
        return message.then(lambda rows: self.arrival.sort.take(rows.view(shape).transpose(0, 1)))

    def to_rows(
        self, x: Tensor, heads: list[slice], into: Tensor, put: Callable[[Tensor, Tensor], Tensor]
    ) -> Pending[None]:
        def finish(flat: Tensor) -> None:
            for part, place in self._parts(flat, into, heads):
                put(part, place)

        receive, send = self._sizes(into, heads)
        flat = self.arrival.unsort.take(x).transpose(0, 1).contiguous().view(-1)
        return self.group.all_to_all(flat, send, receive).then(finish)

    def _route(self, option: Dense, heads: list[slice]) -> tuple[Trade, list[slice]]:
        """How an option travels: with one row per rank, or one head for all, where it broadcasts."""
        if option.values.shape[2] == 1:
            heads = [slice(0, min(width(part), 1)) for part in heads]
        if option.values.shape[1] != 1 or 1 in self.arrival.counts.values():
            return self, heads
        ranks = np.arange(self.group.size)
        return Trade(self.group, Arrival(ranks, ranks, ranks + 1)), heads

    def option_to_heads(self, option: Dense, heads: list[slice]) -> Pending[Dense]:
        trade, heads = self._route(option, heads)
        rows = None if trade is self else upload(self.arrival.owner_of_each_row(), option.values.device)

        def arrived(values: Tensor) -> Dense:
            return Dense(values, None if option.grad is None else option.grad.new_zeros(values.shape), rows)

        return trade.to_heads(option.values, heads).then(arrived)

    def option_to_rows(self, moved: Dense, heads: list[slice], option: Dense) -> list[Pending[None]]:
        if moved.grad is None or option.grad is None:
            return []
        trade, heads = self._route(option, heads)
        return [trade.to_rows(moved.grad.to(option.values.dtype), heads, option.grad, Tensor.add_)]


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
            with record_function(f"cpattn.a2a.{name}.round{number}"):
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
        out, lse = q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(*q.shape[:3], 1, dtype=wide(q.dtype))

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
        dk, dv = (x.new_zeros(x.shape, dtype=wide(x.dtype)) if repeated else x.new_empty(x.shape) for x in (k, v))
        unsent: list[list[Tensor]] = []  # the gradients of key heads that later stages add to

        def run(stage: Stage, part: Kernel, arrived: list[Tensor], keys: list[Tensor]) -> list[Pending[None]]:
            (part_dq,), key_grads = self._nothing(self.queries, dq), self._nothing(self.keys, k, v)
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

        self._pipeline("backward", kernel, [x for x in queries if x is not None], [k, v], run)
        return dq, dk.to(k.dtype), dv.to(v.dtype)

    @staticmethod
    def _nothing(trade: Trade, *likes: Tensor) -> tuple[Tensor, ...]:
        """The results of a rank that has no head in a stage."""
        return tuple(x.new_empty(len(x), len(trade.arrival.positions), 0, x.shape[3]) for x in likes)


def _total(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.stack(list(parts)).sum(0)  # `sum` accumulates in fp32
