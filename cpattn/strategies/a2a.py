"""Exchange the sequence split for a head split, attend, and exchange back, a stage of heads at a time.

    to heads   stage 0   stage 1   stage 2
    compute              stage 0   stage 1   stage 2
    to rows                        stage 0   stage 1   stage 2

The inner strategy is `Local` for `a2a` and `Ring` for `a2a+p2p`. NCCL can deadlock when two process groups are
busy at once. So a ring on a group of its own begins with local work, and posts nothing until the exchanges are over.

DeepSpeed Ulysses (https://arxiv.org/abs/2309.14509) exchanges heads, and USP (https://arxiv.org/abs/2405.07719) puts
a ring inside that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from cpattn_kernels.kernel import Block, HeadCounts, Kernel, Queries
from cpattn_kernels.merge import accum_dtype
from cpattn_kernels.scores import Dense

from ..distributed.comm import Pending, wait_all
from ..planning.heads import Stage, width
from .base import Local, traced
from .head_exchange import HeadExchange
from .p2p import Ring


class _Arrived(NamedTuple):
    """One stage's tensors, with all rows of the group and this rank's heads."""

    query_side: list[Tensor]
    key_side: list[Tensor]  # empty unless some rank has new key heads
    options: list[Dense]


class _Incoming(NamedTuple):
    query_side: Pending[list[Tensor]]
    key_side: Pending[list[Tensor]]
    options: list[Pending[Dense]]

    def wait(self) -> _Arrived:
        return _Arrived(self.query_side.wait(), self.key_side.wait(), wait_all(self.options))


@dataclass
class Kept:
    """What forward has exchanged, so that backward need not."""

    with_results: bool  # sinks change `out` and `lse` after their exchange
    tensors: list[Tensor] = field(default_factory=list)  # stage after stage: `q`, perhaps the results, any new keys


def _has_new_keys(stage: Stage) -> bool:
    return any(map(width, stage.new_kv))


def _to_heads(exchange: HeadExchange, tensors: Sequence[Tensor], heads: list[slice]) -> Pending[list[Tensor]]:
    """In one message for each dtype. `lse` and its gradient always go apart, or they would misalign the others."""
    kinds = [(x.dtype, x.shape[3] == 1) for x in tensors]
    transfers = {
        kind: exchange.to_heads([x for x, its_kind in zip(tensors, kinds, strict=True) if its_kind == kind], heads)
        for kind in dict.fromkeys(kinds)
    }

    def in_order() -> list[Tensor]:
        arrived = {kind: iter(transfer.wait()) for kind, transfer in transfers.items()}
        return [next(arrived[kind]) for kind in kinds]

    return Pending(in_order)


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
    inner: Local | Ring
    has_two_groups: bool
    kept: Kept | None

    @property
    def _rank(self) -> int:
        return self.queries.group.rank

    def blocks(self) -> list[Block]:
        return self.inner.blocks()

    def head_counts(self, whole: HeadCounts) -> frozenset[HeadCounts]:
        counts, rank, kv_heads = set(), self._rank, 0
        for stage in self.stages:
            kv_heads = width(stage.new_kv[rank]) or kv_heads
            if heads := width(stage.q[rank]):
                counts.add(HeadCounts(heads, kv_heads))
        return frozenset(counts)

    def _pipeline(
        self,
        name: str,
        kernel: Kernel,
        query_side: Sequence[Tensor],
        key_side: Sequence[Tensor],
        run: Callable[[Stage, Local | Ring, Kernel, _Arrived], list[Pending[None]]],
    ) -> None:
        """Bring each stage's tensors and call `run`, which returns the transfers of its results."""
        options = kernel.scores.dense

        def fetch(stage: Stage) -> Pending[_Arrived]:
            incoming = _Incoming(
                query_side=_to_heads(self.queries, query_side, stage.q),
                key_side=_to_heads(self.keys, key_side if _has_new_keys(stage) else [], stage.new_kv),
                options=[self.queries.option_to_heads(option, stage.q) for option in options.values()],
            )
            return Pending(incoming.wait)

        arriving = [fetch(self.stages[0])]
        returning: list[Pending[None]] = []

        def end_exchanges() -> None:
            arriving[:] = [Pending.done(each.wait()) for each in arriving]
            wait_all(returning)
            returning.clear()

        inner = self.inner
        if self.has_two_groups and isinstance(inner, Ring):
            inner = replace(inner, after_first_phase=end_exchanges)
        for number, stage in enumerate(self.stages):
            with traced(f"a2a.{name}.round{number}"):
                arriving += map(fetch, self.stages[number + 1 : number + 2])
                arrived = arriving.pop(0).wait()
                part = kernel.for_heads(stage.q[self._rank], **dict(zip(options, arrived.options, strict=True)))
                results = run(stage, inner, part, arrived)
                for moved, at_home in zip(arrived.options, options.values(), strict=True):
                    results += self.queries.option_to_rows(moved, stage.q, at_home)
                wait_all(returning)
                returning[:] = results
        wait_all(returning)

    def forward(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out = q.new_empty(*q.shape[:3], kernel.scores.out_dim(v))
        lse = q.new_empty(*q.shape[:3], 1, dtype=accum_dtype(q.dtype))
        keys: list[Tensor] = []

        def run(stage: Stage, inner: Local | Ring, part: Kernel, arrived: _Arrived) -> list[Pending[None]]:
            if width(stage.new_kv[self._rank]):
                keys[:] = arrived.key_side
            if width(stage.q[self._rank]):
                part_out, part_lse = inner.forward(part, *arrived.query_side, *keys)
            else:
                part_out, part_lse = _without_heads(self.queries, out), _without_heads(self.queries, lse)
            if self.kept is not None:
                results = [part_out, part_lse] if self.kept.with_results else []
                self.kept.tensors += [*arrived.query_side, *results, *arrived.key_side]
            return [
                self.queries.to_rows([part_out], stage.q, [out], Tensor.copy_),
                self.queries.to_rows([part_lse], stage.q, [lse], Tensor.copy_),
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

        def grad_return(stage: Stage) -> Pending[None]:
            if width(stage.done_kv[self._rank]):
                totals = [_total(unsent_dk), _total(unsent_dv)]
                unsent_dk.clear()
                unsent_dv.clear()
            else:
                totals = [_without_heads(self.keys, x).to(dq.dtype) for x in (dk, dv)]
            return self.keys.to_rows(totals, stage.done_kv, [dk, dv], Tensor.add_ if is_summed else Tensor.copy_)

        keys: list[Tensor] = []
        kept = iter([] if self.kept is None else self.kept.tensors)
        kept_of_queries = 0 if self.kept is None else 3 if self.kept.with_results else 1

        def run(stage: Stage, inner: Local | Ring, part: Kernel, arrived: _Arrived) -> list[Pending[None]]:
            query_side = [*islice(kept, kept_of_queries), *arrived.query_side]
            key_side = [*islice(kept, 2 * _has_new_keys(stage)), *arrived.key_side]
            if width(stage.new_kv[self._rank]):
                keys[:] = key_side
            if width(stage.q[self._rank]):
                part_dq, part_dk, part_dv = inner.backward(part, Queries(*query_side), *keys)
                unsent_dk.append(part_dk)
                unsent_dv.append(part_dv)
            else:
                part_dq = _without_heads(self.queries, dq)
            transfers = [self.queries.to_rows([part_dq], stage.q, [dq], Tensor.copy_)]
            if any(map(width, stage.done_kv)):
                transfers.append(grad_return(stage))
            return transfers

        self._pipeline("backward", kernel, queries.tensors()[kept_of_queries:], [] if self.kept else [k, v], run)
        return dq, dk.to(dq.dtype), dv.to(dq.dtype)
