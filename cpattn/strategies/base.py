"""The interface of a strategy, and the strategy of a single rank."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from cpattn_kernels.kernel import Block, HeadCounts, Kernel, Queries

from ..utils.torch_state import is_profiling


class Strategy(Protocol):
    """All tensors are this rank's rows, `[batch, rows, heads, dim]`."""

    def forward(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """`out` and `lse`."""

    def backward(self, kernel: Kernel, queries: Queries, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        """`dq`, `dk` and `dv`, with any strides."""

    def blocks(self) -> list[Block]:
        """All that it hands the kernel, in forward and in backward."""

    def head_counts(self, whole: HeadCounts) -> frozenset[HeadCounts]:
        """Those of its kernel calls, for inputs with `whole`."""


@dataclass(frozen=True)
class Local:
    block: Block

    def forward(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return kernel.backend.whole_forward(q, k, v, self.block, kernel.scores)

    def backward(self, kernel: Kernel, queries: Queries, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        return kernel.backend.whole_backward(queries, k, v, self.block, kernel.scores)

    def blocks(self) -> list[Block]:
        return [self.block]

    def head_counts(self, whole: HeadCounts) -> frozenset[HeadCounts]:
        return frozenset([whole])


def traced(name: str) -> AbstractContextManager[Any]:
    """A range in the profiler's trace. Without a profiler it costs no host time."""
    return torch.profiler.record_function(f"cpattn.{name}") if is_profiling() else nullcontext()
