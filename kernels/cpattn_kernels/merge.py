"""Running totals of partial results, kept in fp32 (fp64 for fp64 input).

A total that one part covers entirely adopts that part as it is, so attention that takes one kernel
call pays for no buffer, no sum and no cast. Callers hand over parts that nothing else uses.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .rows import Rows


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are accumulated."""
    return torch.promote_types(dtype, torch.float32)


def merge_(out: Tensor, lse: Tensor, part_out: Tensor | None, part_lse: Tensor) -> None:
    """Fold attention over more keys into `out` `[..., dim]` and `lse` `[..., 1]`. `None` stands for zeros."""
    # Weights from the difference sum to 1 even where a large lse is coarsely rounded.
    gap = (part_lse - lse).nan_to_num_(0.0)  # NaN where neither side has a key, and both are zero
    if part_out is not None and part_out.dtype == out.dtype:
        out.lerp_(part_out, gap.sigmoid())
    else:
        out.mul_(gap.neg().sigmoid_())
        if part_out is not None:
            out.addcmul_(part_out, gap.sigmoid())
    torch.logaddexp(lse, part_lse, out=lse)


def merge_all(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """The merge of partial results that are stacked along the first axis."""
    if len(outs) == 1:
        return outs[0], lses[0]
    return (outs * lses.softmax(0).nan_to_num_(0.0)).sum(0), lses.logsumexp(0)  # NaN where no part has a key


class Sum:
    """The sum of partial gradients of `like`, `[batch, rows, heads, dim]`."""

    def __init__(self, like: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> None:
        self.shape = (*like.shape[:3], like.shape[3] if dim is None else dim)
        self._dtype, self._device = dtype or like.dtype, like.device
        self._total: Tensor | None = None

    def adopt(self, rows: Rows, part: Tensor) -> bool:
        """Take `part` as the total if it is the first part and covers every row."""
        if self._total is not None or not rows.covers(*self.shape[:2]):
            return False
        self._total = part.reshape(self.shape)
        return True

    @property
    def is_empty(self) -> bool:
        return self._total is None

    def destination(self) -> Tensor:
        """Contiguous memory for a kernel that adds by itself: the total, or at first zeros in the narrow dtype."""
        if self._total is not None:
            return self.buffer()
        self._total = torch.zeros(self.shape, dtype=self._dtype, device=self._device)
        return self._total

    def buffer(self) -> Tensor:
        """The total so far, wide and contiguous, for updating in place."""
        if self._total is None:
            self._total = torch.zeros(self.shape, dtype=wide(self._dtype), device=self._device)
        self._total = self._total.to(wide(self._dtype)).contiguous()
        return self._total

    def add(self, rows: Rows, part: Tensor) -> None:
        if not self.adopt(rows, part):
            rows.add(self.buffer(), part)

    def result(self) -> Tensor:
        """The total in the dtype of `like`, contiguous, and sharing its memory with nothing."""
        total = (self.buffer() if self._total is None else self._total).to(self._dtype).contiguous()
        if total.untyped_storage().nbytes() != total.nbytes:
            return total.clone()
        return torch.ops.aten._unsafe_view.default(total, self.shape)  # autograd must not take it for a view


class Running:
    """The attention of `q` over the keys seen so far: `out`, and `lse` `[batch, rows, heads, 1]`."""

    def __init__(self, q: Tensor, v_dim: int) -> None:
        self.out = Sum(q, v_dim)
        self.lse = q.new_full((*q.shape[:3], 1), -math.inf, dtype=wide(q.dtype))

    def merge(self, rows: Rows, out: Tensor, lse: Tensor) -> None:
        if self.out.adopt(rows, out):
            self.lse.copy_(lse.reshape(self.lse.shape))
            return
        buffer = self.out.buffer()
        old_out, old_lse = rows.take(buffer), rows.take(self.lse)
        merge_(old_out, old_lse, out, lse)
        if not rows.is_view:
            rows.put(buffer, old_out)
            rows.put(self.lse, old_lse)

    def result(self) -> tuple[Tensor, Tensor]:
        return self.out.result(), self.lse
