"""Attention sinks: a score per head that joins every denominator and has no value."""

from __future__ import annotations

import torch
from torch import Tensor

from .kernel import Queries
from .merge import merge_


def add_(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    """Merge `sinks` `[heads]` into the final result. The kernels' backward then needs no more of them."""
    merge_(out, lse, None, sinks.to(lse.dtype).view(-1, 1))


def gradient(queries: Queries, sinks: Tensor) -> Tensor:
    """The share of these queries."""
    out, lse, dout, dlse = queries.out, queries.lse, queries.dout, queries.dlse
    sink = sinks.to(lse.dtype).view(-1, 1)
    # Rows without keys are left out, since padding's `dout` may hold anything.
    pull = -(dout.to(lse.dtype) * out).sum(3, keepdim=True).where(lse > sink, 0)
    weight = (sink - lse.clamp_min(torch.finfo(lse.dtype).min)).exp()
    return (weight * (pull if dlse is None else pull + dlse)).sum((0, 1, 3)).to(sinks.dtype)
