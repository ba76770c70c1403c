"""What the adapters of other people's fused operators share.

Such an operator takes a few shapes of mask and one head size. An adapter cuts a block into calls of
those shapes; this class gathers each call's rows, fits their width, and accumulates the results.
"""

from __future__ import annotations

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


class Fused(Backend, Generic[C]):
    alignment = 1  # the operator needs head sizes, strides and offsets that are multiples of this

    @abstractmethod
    def calls(self, block: Block, batch: int, device: torch.device) -> Sequence[C]:
        """Cut `block` into calls of the operator."""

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
        steps = (x.storage_offset(), *x.stride()[:3])
        if x.stride(3) == 1 and all(x.stride()) and not any(step % self.alignment for step in steps):
            return x
        return x.clone(memory_format=torch.contiguous_format)

    def _calls(self, block: Block, q: Tensor) -> Sequence[C]:
        return block.derive((self.name, len(q), q.device), lambda: self.calls(block, len(q), q.device))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Running) -> None:
        qk_width, v_width = self.widths(q.shape[3], v.shape[3])
        for call in self._calls(block, q):
            keys = self._fit(call.keys.take(k), qk_width), self._fit(call.keys.take(v), v_width)
            out, lse = self.call_forward(self._fit(call.queries.take(q), qk_width), *keys, call, scores)
            into.merge(call.queries, out[..., : v.shape[3]], lse)

    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Grads) -> None:
        qk_dim, v_dim = k.shape[3], v.shape[3]
        if queries.dlse is not None:
            # No operator takes the gradient of lse. It enters each score's gradient as `dout . v` does,
            # so it rides in one more column, where v is 1 and out is 0.
            dout = torch.cat([queries.dout, queries.dlse.to(v.dtype)], dim=3)
            queries, v = queries._replace(dout=dout, dlse=None), pad(v, (0, 1), value=1.0)
        qk_width, v_width = self.widths(qk_dim, v.shape[3])
        for call in self._calls(block, queries.q):
            q, out, lse, dout, _ = queries.map(call.queries.take)
            fitted = Queries(self._fit(q, qk_width), self._fit(out, v_width), lse, self._fit(dout, v_width), None)
            keys = self._fit(call.keys.take(k), qk_width), self._fit(call.keys.take(v), v_width)
            dq, dk, dv = self.call_backward(fitted, *keys, call, scores)
            into.dq.add(call.queries, dq[..., :qk_dim])
            into.dk.add(call.keys, dk[..., :qk_dim])
            into.dv.add(call.keys, dv[..., :v_dim])
