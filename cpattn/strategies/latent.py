"""The two ways to run a strategy on latent keys: expand them where they arrive, or before they leave."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from cpattn_kernels import latent
from cpattn_kernels.kernel import Block, HeadCounts, Kernel, Queries

from ..planning.problem import Problem
from .base import Strategy


@dataclass(frozen=True)
class SendsLatent:
    inner: Strategy
    most_rows: int  # that are expanded at a time

    @staticmethod
    def of(inner: Strategy, problem: Problem) -> SendsLatent:
        heads = max((each.heads for each in inner.head_counts(HeadCounts(problem.heads, 1))), default=1)
        return SendsLatent(inner, problem.most_expanded_rows(heads))

    def _expanding(self, kernel: Kernel) -> Kernel:
        return Kernel(latent.Expanding(kernel.backend, self.most_rows), kernel.scores)

    def forward(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.inner.forward(self._expanding(kernel), q, k, v)

    def backward(self, kernel: Kernel, queries: Queries, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        return self.inner.backward(self._expanding(kernel), queries, k, v)

    def blocks(self) -> list[Block]:
        return [chunk.block for block in self.inner.blocks() for chunk in latent.chunks_of(block, self.most_rows)]

    def head_counts(self, whole: HeadCounts) -> frozenset[HeadCounts]:
        calls = self.inner.head_counts(HeadCounts(whole.heads, 1))
        return frozenset(HeadCounts(heads, heads) for heads, _ in calls)


@dataclass(frozen=True)
class ExpandsFirst:
    """Each rank expands its own rows, in forward and again in backward."""

    inner: Strategy

    def forward(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        assert kernel.scores.up is not None
        return self.inner.forward(_plain(kernel), q, *latent.expand(k, v, kernel.scores.up))

    def backward(self, kernel: Kernel, queries: Queries, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        up = kernel.scores.up
        assert up is not None
        dq, dkeys, dvalues = self.inner.backward(_plain(kernel), queries, *latent.expand(k, v, up))
        return dq, *latent.contract(k, v, dkeys, dvalues, up)

    def blocks(self) -> list[Block]:
        return self.inner.blocks()

    def head_counts(self, whole: HeadCounts) -> frozenset[HeadCounts]:
        return self.inner.head_counts(whole)


def _plain(kernel: Kernel) -> Kernel:
    return Kernel(kernel.backend, replace(kernel.scores, up=None))
