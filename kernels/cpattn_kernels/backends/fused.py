"""What the adapters of other people's operators share.

Such an operator takes a few shapes of mask and one head size. An adapter cuts a block into calls of
those shapes; this class gathers each call's rows, fits their width, and accumulates the results.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..accumulators import SoftmaxAccumulator, as_own_tensor
from ..indexing import row_ops
from ..indexing.ranges import cdiv
from ..indexing.rows import Rows
from ..kernel import Backend, Block, Grads, Queries
from ..scores import Scores


@dataclass(frozen=True)
class Call:
    queries: Rows  # never repeats a row
    keys: Rows


C = TypeVar("C", bound=Call)


def common_widths(qk_dim: int, v_dim: int) -> tuple[int, int]:
    """The smallest of the shapes that NVIDIA's kernels are built for: any up to 128, 192/128, and 256."""
    if max(qk_dim, v_dim) <= 128:
        return cdiv(qk_dim, 8) * 8, cdiv(v_dim, 8) * 8
    return (192, 128) if qk_dim <= 192 and v_dim <= 128 else (256, 256)


def _trim(x: Tensor, width: int) -> Tensor:
    return x if x.shape[3] == width else x[..., :width]


def _with_dlse_in_a_column(queries: Queries) -> Queries:
    """`dlse` enters each score's gradient as `dout . v` does. So it can ride where `v` is 1 and `out` is 0."""
    assert queries.dlse is not None
    dout = torch.cat([queries.dout, queries.dlse.to(queries.dout.dtype)], dim=3)
    return Queries(queries.q, queries.out, queries.lse, dout)


class Fused(Backend, Generic[C]):
    alignment = 1  # the operator needs head sizes, strides and offsets that are multiples of this

    @abstractmethod
    def calls(self, block: Block, q: Tensor, scores: Scores) -> Sequence[C]:
        """`block` as calls of the operator, kept with `Block.derive`."""

    @abstractmethod
    def call_forward(self, q: Tensor, k: Tensor, v: Tensor, call: C, scores: Scores) -> tuple[Tensor, Tensor]:
        """`out` and `lse` of one call."""

    @abstractmethod
    def call_backward(self, queries: Queries, k: Tensor, v: Tensor, call: C, scores: Scores) -> Sequence[Tensor]:
        """`dq`, `dk` and `dv` of one call. `queries.dlse` is `None` unless `takes_dlse()`."""

    def takes_dlse(self) -> bool:
        """Whether the operator has an argument for the gradient of `lse`."""
        return False

    def widths(self, qk_dim: int, v_dim: int, device: torch.device) -> tuple[int, int]:
        """The head sizes at which the operator runs. Padding with zeros is exact."""
        width = cdiv(max(qk_dim, v_dim), self.alignment) * self.alignment
        return width, width

    def backward_widths(self, qk_dim: int, v_dim: int, device: torch.device, group: int) -> tuple[int, int]:
        """`group` is the number of query heads per key head."""
        return self.widths(qk_dim, v_dim, device)

    def alignment_at(self, width: int) -> int:
        """That of the strides and offsets of a tensor with this head size."""
        return self.alignment

    def _fit(self, x: Tensor, width: int) -> Tensor:
        return self._aligned(x if x.shape[3] == width else pad(x, (0, width - x.shape[3])))

    def _aligned(self, x: Tensor) -> Tensor:
        # The operators do not all check this: the CPU's silently misreads other strides.
        strides, alignment = x.stride(), self.alignment_at(x.shape[3])
        is_aligned = alignment == 1 or math.gcd(x.storage_offset(), *strides[:3]) % alignment == 0
        if strides[3] == 1 and 0 not in strides and is_aligned:
            return x
        return x.clone(memory_format=torch.contiguous_format)

    def _lone_call(self, block: Block, q: Tensor, v: Tensor, scores: Scores, is_backward: bool) -> C | None:
        """The call that does all of `block` on the tensors as they are, if there is one."""
        key = self, q.shape, v.shape, q.device, scores.has_terms, is_backward
        return block.derive(key, lambda: self._find_lone_call(block, q, v, scores, is_backward))

    def _find_lone_call(self, block: Block, q: Tensor, v: Tensor, scores: Scores, is_backward: bool) -> C | None:
        calls = self.calls(block, q, scores) if block.has_work and q.numel() else ()
        dims = q.shape[3], v.shape[3]
        group = q.shape[2] // v.shape[2]
        widths = self.backward_widths(*dims, q.device, group) if is_backward else self.widths(*dims, q.device)
        if len(calls) != 1 or widths != dims:
            return None
        sides = (calls[0].queries, q), (calls[0].keys, v)
        fits = all(rows.covers(*x.shape[:2]) and rows.shape_in(x) == x.shape for rows, x in sides)
        return calls[0] if fits else None

    def whole_forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores) -> tuple[Tensor, Tensor]:
        call = self._lone_call(block, q, v, scores, is_backward=False)
        if call is None:
            return super().whole_forward(q, k, v, block, scores)
        out, lse = self.call_forward(self._aligned(q), self._aligned(k), self._aligned(v), call, scores)
        return as_own_tensor(out), lse.contiguous()

    def whole_backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores) -> Sequence[Tensor]:
        call = self._lone_call(block, queries.q, v, scores, is_backward=True)
        if call is None or (queries.dlse is not None and not self.takes_dlse()):
            return super().whole_backward(queries, k, v, block, scores)
        aligned = self._aligned
        own = Queries(aligned(queries.q), aligned(queries.out), queries.lse, aligned(queries.dout), queries.dlse)
        return self.call_backward(own, aligned(k), aligned(v), call, scores)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores, into: SoftmaxAccumulator) -> None:
        v_dim = v.shape[3]
        qk_width, v_width = self.widths(q.shape[3], v_dim, q.device)
        for call in self.calls(block, q, scores):
            (call_q,) = row_ops.take(call.queries, (q,))
            call_k, call_v = row_ops.take(call.keys, (k, v))
            out, lse = self.call_forward(
                self._fit(call_q, qk_width), self._fit(call_k, qk_width), self._fit(call_v, v_width), call, scores
            )
            into.merge(call.queries, _trim(out, v_dim), lse)

    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Grads) -> None:
        qk_dim, v_dim = k.shape[3], v.shape[3]
        if queries.dlse is not None and not self.takes_dlse():
            given = queries
            queries = given.derive(_with_dlse_in_a_column, lambda: _with_dlse_in_a_column(given))
            v = pad(v, (0, 1), value=1.0)
        qk_width, v_width = self.backward_widths(qk_dim, v.shape[3], k.device, queries.q.shape[2] // k.shape[2])
        for call in self.calls(block, queries.q, scores):
            own = Queries(*row_ops.take(call.queries, queries.tensors()))
            own.q = self._fit(own.q, qk_width)
            own.out = self._fit(own.out, v_width)
            own.dout = self._fit(own.dout, v_width)
            call_k, call_v = row_ops.take(call.keys, (k, v))
            dq, dk, dv = self.call_backward(own, self._fit(call_k, qk_width), self._fit(call_v, v_width), call, scores)
            into.dq.add(call.queries, _trim(dq, qk_dim))
            into.dk.add(call.keys, _trim(dk, qk_dim))
            into.dv.add(call.keys, _trim(dv, v_dim))
