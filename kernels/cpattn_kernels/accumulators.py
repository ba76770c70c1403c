"""Totals of partial results, summed in fp32 (fp64 for fp64 input) and returned in the inputs' dtype.

Three things keep the passes over memory few:

- A first part that covers every row becomes the total as it is. So attention that takes one kernel call
  needs no buffer, no sum and no cast.
- Our own kernels write into the total themselves. See `target`.
- On a GPU, other parts wait until there are a few. One fused kernel then adds them all, and the last such
  launch also casts.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .indexing import row_ops
from .indexing.row_ops import Part
from .indexing.rows import RowMap, Rows
from .merge import accum_dtype, merge_

_WAITING_TOTALS = 2  # parts wait until their own memory has this many times the total's rows, as an fp32 total


def as_own_tensor(x: Tensor) -> Tensor:
    """`x`, contiguous and in memory that holds nothing else."""
    if not x.is_contiguous() or x.untyped_storage().nbytes() != x.nbytes:
        return x.clone(memory_format=torch.contiguous_format)
    # Autograd forbids changing a result in place if it takes that for a view.
    return x.detach() if x._is_view() else x


class Target(NamedTuple):
    """Where a kernel that accumulates by itself writes."""

    values: Tensor
    is_fresh: bool  # whether it holds nothing yet, so that the kernel stores without reading


class _Accumulator:
    """A total of shape `[batch, rows, heads, dim]`.

    Args:
        one_call: Whether a single kernel call gives the whole total, which can then skip fp32.
        allocate: Gives the memory for a total in `dtype`, with any strides, if new memory is needed.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        one_call: bool = False,
        allocate: Callable[[], Tensor] | None = None,
    ) -> None:
        self.shape = shape
        self._dtype = dtype
        self._device = device
        self._one_call = one_call
        self._allocate = allocate
        self._total: Tensor | None = None
        self._waiting: list[Part] = []
        self._waiting_rows = 0

    @property
    def is_empty(self) -> bool:
        """Whether the total has no memory yet. Parts may be waiting all the same."""
        return self._total is None

    def expect_several_calls(self) -> None:
        self._one_call = False

    def _new(self, dtype: torch.dtype) -> Tensor:
        if self._allocate is not None and dtype == self._dtype:
            return self._allocate()
        return torch.empty(self.shape, dtype=dtype, device=self._device)

    def _adopt(self, rows: Rows, part: Tensor) -> bool:
        """Take `part` as the total if there is none yet and it covers every row."""
        if self._total is not None or not rows.covers(self.shape[0], self.shape[1]):
            return False
        self._total = part if part.shape == self.shape else part.reshape(self.shape)
        return True

    @property
    def lets_parts_wait(self) -> bool:
        return row_ops.is_fused(self._device, self._dtype)

    def _can_wait(self, part: Tensor) -> bool:
        return part.dtype == self._dtype and self.lets_parts_wait

    def _wait(self, part: Part) -> None:
        self._waiting.append(part)
        if part.picked is None:  # else it lies in a buffer that is there anyway
            self._waiting_rows += part.values.shape[0] * part.values.shape[1]
        if (
            len(self._waiting) == row_ops.MOST_PARTS
            or self._waiting_rows > _WAITING_TOTALS * self.shape[0] * self.shape[1]
        ):
            self.flush()

    def _lse_for_fused_kernel(self) -> Tensor | None:
        return None

    def _add_waiting(self, target: Tensor) -> None:
        lse = self._lse_for_fused_kernel()
        row_ops.accumulate(self._waiting, self._total, target, lse)
        self._total = target
        self._waiting = []
        self._waiting_rows = 0

    def _is_accumulating(self) -> bool:
        """Whether the total is contiguous and in the accumulation dtype."""
        total = self._total
        return total is not None and total.dtype == accum_dtype(self._dtype) and total.is_contiguous()

    def flush(self) -> None:
        """Add the waiting parts now. After this, their memory may be reused."""
        if not self._waiting:
            return
        if self._total is not None and self._is_accumulating():
            self._add_waiting(self._total)
        else:
            self._add_waiting(torch.empty(self.shape, dtype=accum_dtype(self._dtype), device=self._device))

    def buffer(self) -> Tensor:
        """The total without the waiting parts, contiguous and in the accumulation dtype, to update in place."""
        if self._total is None:
            self._total = torch.zeros(self.shape, dtype=accum_dtype(self._dtype), device=self._device)
        elif not self._is_accumulating():
            self._total = self._total.to(accum_dtype(self._dtype), memory_format=torch.contiguous_format, copy=True)
        return self._total

    def target(self, gaps: Rows | None) -> Target:
        """The total, for a kernel that writes every row but the `gaps`."""
        if self._total is not None:
            return Target(self.buffer(), is_fresh=False)
        total = self._total = self._new(self._dtype if self._one_call else accum_dtype(self._dtype))
        if gaps is not None and total.is_contiguous():
            gaps.fill(total, 0.0)
        elif gaps is not None:
            total.zero_()
        return Target(total, is_fresh=True)

    def _finish(self, into: Tensor | None = None) -> Tensor:
        """The total in the inputs' dtype: in `into`, or else with whatever strides spare a copy."""
        total = self._total
        if into is None:
            into = total if total is not None and total.dtype == self._dtype else self._new(self._dtype)
        if self._waiting:
            self._add_waiting(into)
        elif total is None:
            into.zero_()
        elif into is not total:
            into.copy_(total)
        self._total = into  # which frees the total in fp32
        return into


class GradAccumulator(_Accumulator):
    """The sum of partial gradients."""

    def add(self, rows: Rows, part: Tensor) -> None:
        """Add `part` to some rows. It may be kept and changed."""
        if self._adopt(rows, part):
            return
        if self._can_wait(part):
            self._wait(Part(rows, part))
        else:
            rows.add(self.buffer(), part)

    def add_from(self, row_map: RowMap, buffer: Tensor) -> None:
        """Add some rows of `buffer`, which must stay as it is until the next `flush`."""
        if self._can_wait(buffer):
            self._wait(Part(row_map.target, buffer, picked=row_map.source))
        else:
            row_map.target.add(self.buffer(), row_map.source.take(buffer))

    def shared_target(self, gaps: Rows | None, writers: int) -> Target:
        """As `target`, for a kernel in which so many blocks add to each row."""
        return self.target(gaps) if writers == 1 else Target(self.buffer(), is_fresh=False)

    def start_from(self, zeros: Tensor) -> None:
        """Begin with a contiguous fp32 tensor that some kernel has zeroed."""
        assert self._total is None
        self._total = zeros

    def result(self) -> Tensor:
        return as_own_tensor(self._finish())

    def strided_result(self, into: Tensor | None = None) -> Tensor:
        """The sum in `into`, or else with any strides and perhaps in memory from `allocate`."""
        return self._finish(into)


class SoftmaxAccumulator(_Accumulator):
    """The attention of `q` over the keys seen so far: `out`, and `lse` `[batch, rows, heads, 1]`."""

    def __init__(self, q: Tensor, v_dim: int, one_call: bool = False) -> None:
        batch, rows, heads, _ = q.shape
        super().__init__((batch, rows, heads, v_dim), q.dtype, q.device, one_call)
        self._lse: Tensor | None = None

    def _new_lse(self) -> Tensor:
        return torch.empty((*self.shape[:3], 1), dtype=accum_dtype(self._dtype), device=self._device)

    @property
    def lse(self) -> Tensor:
        """That of the total without the waiting parts. It is contiguous."""
        if self._lse is None:
            self._lse = self._new_lse().fill_(-math.inf)
        return self._lse

    def _lse_for_fused_kernel(self) -> Tensor:
        if self._lse is None:
            self._lse = self._new_lse()  # without a total, the kernel reads none of it and writes all
        return self._lse

    def target(self, gaps: Rows | None) -> Target:
        """The kernel also writes `lse`, in the same rows."""
        if self._lse is None and gaps is None:
            self._lse = self._new_lse()
        return super().target(gaps)

    def merge(self, rows: Rows, out: Tensor, lse: Tensor) -> None:
        """Merge in the attention of some rows, none of them twice. `out` and `lse` may be kept and changed."""
        if self._adopt(rows, out):
            lse = lse if lse.shape[0] == self.shape[0] else lse.reshape(*self.shape[:3], 1)
            self._lse = lse.contiguous()
            return
        if self._can_wait(out):
            self._wait(Part(rows, out, lse))
            return
        total = self.buffer()
        old_out, old_lse = rows.take(total), rows.take(self.lse)
        merge_(old_out, old_lse, out, lse)
        if not rows.is_view_of(total):
            rows.put(total, old_out)
            rows.put(self.lse, old_lse)

    def result(self, into: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`out`, in `into` if that is given, and `lse`."""
        out = as_own_tensor(self._finish()) if into is None else self._finish(into)
        return out, self.lse
