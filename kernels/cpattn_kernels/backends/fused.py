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

from ..kernel import Backend, Block, Grads, Queries
from ..merge import Running
from ..rows import Rows
from ..scores import Scores


@dataclass(frozen=True)
class Call:
    queries: Rows  # never repeats a row
    keys: Rows


C = TypeVar("C", bound=Call)


def _trim(x: Tensor, width: int) -> Tensor:
    return x if x.shape[3] == width else x[..., :width]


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
        """`dq`, `dk` and `dv` of one call. `queries.dlse` is `None`."""

    def widths(self, qk_dim: int, v_dim: int) -> tuple[int, int]:
        """The head sizes at which the operator runs. Padding with zeros is exact."""
        width = -(-max(qk_dim, v_dim) // self.alignment) * self.alignment
        return width, width

    def _fit(self, x: Tensor, width: int) -> Tensor:
        if x.shape[3] != width:
            x = pad(x, (0, width - x.shape[3]))
        # The operators do not all check this: the CPU's silently misreads other strides.
        *steps, last = x.stride()
        if last == 1 and all(steps) and math.gcd(x.storage_offset(), *steps) % self.alignment == 0:
            return x
        return x.clone(memory_format=torch.contiguous_format)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Running) -> None:
        qk_width, v_width = self.widths(q.shape[3], v.shape[3])
        for call in self.calls(block, q, scores):
            keys = self._fit(call.keys.take(k), qk_width), self._fit(call.keys.take(v), v_width)
            out, lse = self.call_forward(self._fit(call.queries.take(q), qk_width), *keys, call, scores)
            into.merge(call.queries, _trim(out, v.shape[3]), lse)

    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Grads) -> None:
        qk_dim, v_dim = k.shape[3], v.shape[3]
        if queries.dlse is not None:
            # No operator takes the gradient of lse. It enters each score's gradient as `dout . v` does,
            # so it rides in one more column, where v is 1 and out is 0.
            dout = torch.cat([queries.dout, queries.dlse.to(v.dtype)], dim=3)
            queries, v = queries._replace(dout=dout, dlse=None), pad(v, (0, 1), value=1.0)
        qk_width, v_width = self.widths(qk_dim, v.shape[3])
        for call in self.calls(block, queries.q, scores):
            q, out, lse, dout, _ = queries.map(call.queries.take)
            fitted = Queries(self._fit(q, qk_width), self._fit(out, v_width), lse, self._fit(dout, v_width), None)
            keys = self._fit(call.keys.take(k), qk_width), self._fit(call.keys.take(v), v_width)
            dq, dk, dv = self.call_backward(fitted, *keys, call, scores)
            into.dq.add(call.queries, _trim(dq, qk_dim))
            into.dk.add(call.keys, _trim(dk, qk_dim))
            into.dv.add(call.keys, _trim(dv, v_dim))
