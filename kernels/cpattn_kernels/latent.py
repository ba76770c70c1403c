"""Latent attention (https://arxiv.org/abs/2405.04434): keys and values are made from one narrow row for each token.

    row    [ latent | rotary key ]
    key    [ latent @ Wk[head] | rotary key ]
    value  [ latent @ Wv[head] ]

A row comes in two parts, cut anywhere, that take the places of `k` and `v`. So it travels as one key head does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from .accumulators import GradAccumulator, SoftmaxAccumulator
from .indexing.ranges import OrderedRanges, Ranges, cdiv, runs
from .indexing.rows import Rows
from .kernel import Backend, Block, Grads, Queries, Request
from .scores import Scores, UpProjection


def expand(k: Tensor, v: Tensor, up: UpProjection) -> tuple[Tensor, Tensor]:
    """Keys and values, from the two parts of the rows."""
    heads, width, rank = up.weight.shape
    latent, rotary = _latent_and_rotary(k, v, rank)
    projected = linear(latent[:, :, 0], up.weight.flatten(0, 1)).unflatten(2, (heads, width))
    plain, values = projected.split([width - up.v_dim, up.v_dim], dim=3)
    return torch.cat([plain, rotary.expand(-1, -1, heads, -1)], dim=3), values


def _latent_and_rotary(k: Tensor, v: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    if k.shape[3] == rank:
        return k, v
    rows = torch.cat([k, v], dim=3)
    return rows[..., :rank], rows[..., rank:]


def contract(k: Tensor, v: Tensor, dkeys: Tensor, dvalues: Tensor, up: UpProjection) -> tuple[Tensor, Tensor]:
    """The backward pass of `expand`: the gradients of `k` and `v`. It adds to that of the weight."""
    _, width, rank = up.weight.shape
    dplain, drotary = dkeys.tensor_split([width - up.v_dim], dim=3)
    dprojected = torch.cat([dplain, dvalues], dim=3).flatten(2)
    if up.grad is not None:
        # Padding may hold NaN, and has a gradient of zero. A NaN in any other row is in its gradient too.
        latent = _latent_and_rotary(k, v, rank)[0].nan_to_num(0, 0, 0)
        up.grad.add_((dprojected.flatten(0, 1).T @ latent.flatten(0, 2)).view_as(up.grad))
    dlatent, drotary = (dprojected @ up.weight.flatten(0, 1))[:, :, None], drotary.sum(2, keepdim=True)
    if k.shape[3] == rank:
        return dlatent, drotary
    drows = torch.cat([dlatent, drotary], dim=3)
    return drows[..., : k.shape[3]], drows[..., k.shape[3] :]


class Chunk(NamedTuple):
    """Keys that are expanded together."""

    rows: Rows  # of the buffer
    block: Block  # on just those


def chunks_of(block: Block, most_rows: int) -> list[Chunk]:
    """They cover the keys that some query sees, and no others."""
    return block.derive((Chunk, most_rows), lambda: _chunks(block, most_rows))


def _chunks(block: Block, most_rows: int) -> list[Chunk]:
    bands, rows = block.bands, np.arange(len(block.keys))
    if block.if_sorted is not None:
        bands, rows = block.if_sorted.bands, block.if_sorted.rows.numbers()
    seen = Ranges(bands.k0, bands.k1)
    if not len(seen):
        return []
    bands, rows = bands.shift(0, seen.below(bands.k0) - bands.k0), rows[seen.positions()]
    positions = block.keys.positions()[rows]
    size = cdiv(len(rows), cdiv(len(rows), most_rows))
    chunks = []
    for start in range(0, len(rows), size):
        held = positions[start : start + size]
        first, last = runs(np.diff(held) == 1)
        own_bands = bands.clip(k0=start, k1=start + size).shift(0, -start)
        own_block = Block(own_bands, block.queries, OrderedRanges(held[first], held[last] + 1))
        chunks.append(Chunk(Rows.of_numbers(rows[start : start + size]), own_block))
    return chunks


@dataclass(frozen=True)
class Expanding(Backend):
    """Another backend, for blocks whose keys are still latent. It expands at most `most_rows` of them at a time."""

    inner: Backend
    most_rows: int

    def refusal(self, request: Request) -> str | None:
        return self.inner.refusal(request)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores, into: SoftmaxAccumulator) -> None:
        assert scores.up is not None
        for rows, chunk in self._chunks(block, into):
            self.inner.forward(q, *expand(rows.take(k), rows.take(v), scores.up), chunk, scores, into)

    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Grads) -> None:
        assert scores.up is not None
        for rows, chunk in self._chunks(block, into.dq):
            parts = rows.take(k), rows.take(v)
            keys, values = expand(*parts, scores.up)
            grads = Grads.like(queries.q, keys, values, one_call=True)._replace(dq=into.dq)
            self.inner.backward(queries, keys, values, chunk, scores, grads)
            del keys, values
            dk, dv = contract(*parts, grads.dk.strided_result(), grads.dv.strided_result(), scores.up)
            into.dk.add(rows, dk)
            into.dv.add(rows, dv)

    def _chunks(self, block: Block, total: SoftmaxAccumulator | GradAccumulator) -> Sequence[Chunk]:
        chunks = chunks_of(block, self.most_rows)
        if len(chunks) > 1:
            total.expect_several_calls()
        return chunks
