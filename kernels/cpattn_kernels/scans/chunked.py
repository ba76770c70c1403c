"""The scans as matrix products over chunks of tokens, in plain PyTorch.

Within a chunk, with `G` the running sum of `g`, and `decay[i, j] = exp(G[i] - G[j])` for `j <= i`:

    written = u - w @ S                                  what each token adds to the state, along its key
    out     = (q * exp(G)) @ S + (q @ k^T * decay) @ written
    S_next  = exp(G[-1]) * S + (k * exp(G[-1] - G))^T @ written

Mamba-2 has `u = v` and no `w`. The delta rule solves `(I + beta * k @ k^T * decay) [u, w] = beta [v, k * exp(G)]`,
below the diagonal. Only `written` and `S_next` go from chunk to chunk. The rest runs on all chunks at once.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..indexing.ranges import cdiv, expand, offsets
from ..merge import accum_dtype
from ..runtime.uploads import upload
from .interface import Pieces, Selection, Tokens, Walk

_CHUNK_SIZES = (64, 32, 16, 8)
_MOST_PADDED = 1.5  # short pieces get smaller chunks, so that padding them makes at most this many times the tokens
_LOWEST_GATE = -80.0  # `exp` of it is as good as zero, and running sums of it keep their precision


class _Table:
    """Each piece is padded to whole chunks. The chunks are stored in the order of the walk over all pieces."""

    def __init__(self, pieces: Pieces, size: int | None) -> None:
        lengths, tokens = pieces.lengths, int(pieces.lengths.sum())
        fitting = (size for size in _CHUNK_SIZES if cdiv(lengths, size).sum() * size <= _MOST_PADDED * tokens)
        self.size = size or next(fitting, _CHUNK_SIZES[-1])
        self.counts = cdiv(lengths, self.size)
        self.firsts = offsets(self.counts)[:-1]
        self.walk = Walk(self.firsts, self.counts)
        self.stored_at = self.walk.items.argsort()
        piece, within = expand(np.zeros_like(lengths), lengths)
        slots = self.stored_at[self.firsts[piece] + within // self.size] * self.size + within % self.size
        self.slots = upload(slots, pieces.device)
        self.order = upload(self.walk.runs, pieces.device)


class _Part:
    """The walk over some of the pieces."""

    def __init__(self, table: _Table, selection: Selection) -> None:
        walk = Walk(table.firsts[selection.which], table.counts[selection.which])
        self.widths = walk.widths
        self.chunks = upload(table.stored_at[walk.items], selection.among.device)
        self.finished = upload(walk.finished, selection.among.device)


class _Steps(NamedTuple):
    """What goes from chunk to chunk: `[chunks, key heads, heads per key head, ...]`."""

    u: Tensor | None
    w: Tensor | None
    keys: Tensor  # decayed to the chunk's end, and transposed
    decay: Tensor  # over the whole chunk

    def select(self, chunks: Tensor) -> _Steps:
        return _Steps._make(None if x is None else x.index_select(0, chunks) for x in self)


class _Carried(NamedTuple):
    starts: list[Tensor]  # the states at the start of each step
    written: list[Tensor]
    ends: list[Tensor]  # of the pieces, from the longest


def _carry(steps: _Steps, widths: list[int], state: Tensor) -> _Carried:
    carried = _Carried([], [], [])
    parts = [[None] * len(widths) if x is None else x.split(widths) for x in steps]
    for u, w, keys, decay in zip(*parts, strict=True):
        if len(keys) < len(state):
            state, ended = state.split([len(keys), len(state) - len(keys)])
            carried.ends.insert(0, ended)
        written = u if w is None else -(w @ state) if u is None else u - w @ state
        carried.starts.append(state)
        carried.written.append(written)
        state = torch.addcmul(keys @ written, decay, state)
    carried.ends.insert(0, state)
    return carried


def _scores_by_head(rows: Tensor, k: Tensor, sums: Tensor) -> Tensor:
    """`rows @ k^T * decay`, for one gate per head."""
    exponents = (sums - sums.mT).clamp(max=0)  # above the diagonal they would overflow
    return (rows @ k.mT) * exponents.exp().tril()


def _scores_by_channel(rows: Tensor, k: Tensor, sums: Tensor) -> Tensor:
    """The same for a gate per channel, where the decay must go into the factors of the product.

    Split at a token between `j` and `i`, neither factor can overflow. So blocks are joined in pairs:

        earlier  0          across = (later rows * exp(G - G[middle])) @ (earlier k * exp(G[middle] - G))^T
        across   later
    """
    diagonal = (rows * k).sum(-1)
    blocks = diagonal.expand(torch.broadcast_shapes(diagonal.shape, sums.shape[:-1]))[..., None, None]
    size = 1
    while size < k.shape[-2]:
        (_, later_rows), (earlier_k, _), (earlier_sums, later_sums) = (
            x.unflatten(-2, (-1, 2, size)).unbind(-3) for x in (rows, k, sums)
        )
        middle = earlier_sums[..., -1:, :]
        across = (later_rows * (later_sums - middle).exp()) @ (earlier_k * (middle - earlier_sums).exp()).mT
        earlier, later = blocks.unflatten(-3, (-1, 2)).unbind(-3)
        blocks = torch.cat([pad(earlier, (0, size)), torch.cat([across, later], -1)], -2)
        size *= 2
    return blocks.squeeze(-3)


class ChunkedScan:
    def __init__(self, tokens: Tokens, pieces: Pieces, chunk_size: int | None = None) -> None:
        self._table = table = pieces.derive(("chunks", chunk_size), lambda: _Table(pieces, chunk_size))
        self._dtype = tokens.v.dtype
        self._key_heads = tokens.k.shape[1]
        q, k, v = (self._in_chunks(x) for x in tokens[:3])
        has_channel_gates = tokens.g.ndim == 3
        sums = self._in_chunks(tokens.g if has_channel_gates else tokens.g[..., None]).clamp(min=_LOWEST_GATE).cumsum(3)
        scores_of = _scores_by_channel if has_channel_gates else _scores_by_head

        self._inverse = None
        if tokens.beta is None:
            self._scores = scores_of(q, k, sums)
        else:
            beta = self._in_chunks(tokens.beta[..., None])
            self._scores, overlaps = scores_of(torch.stack([q, k]), k, sums).unbind()
            identity = torch.eye(table.size, dtype=v.dtype, device=v.device)
            inverse = torch.linalg.solve_triangular(overlaps * beta, identity, upper=False, unitriangular=True)
            self._inverse = inverse * beta.mT
        self._q, self._k, self._sums = q, k, sums
        self._u = v if self._inverse is None else self._inverse @ v
        self._state_shape = (*v.shape[1:3], k.shape[4], v.shape[4])

    @cached_property
    def _growth(self) -> Tensor:
        return self._sums.exp()

    @cached_property
    def _steps(self) -> _Steps:
        total = self._sums[..., -1:, :]
        w = None if self._inverse is None else self._inverse @ (self._k * self._growth)
        return _Steps(self._u, w, keys=(self._k * (total - self._sums).exp()).mT, decay=total.exp().mT)

    def _in_chunks(self, x: Tensor) -> Tensor:
        """From `[tokens, heads, dim]` to `[chunks, key heads, heads per key head, chunk size, dim]`."""
        chunks, size = len(self._table.stored_at), self._table.size
        padded = x.new_zeros(chunks * size, *x.shape[1:]).index_copy_(0, self._table.slots, x)
        padded = padded.view(chunks, size, self._key_heads, x.shape[1] // self._key_heads, x.shape[2])
        return padded.permute(0, 2, 3, 1, 4).contiguous().to(accum_dtype(self._dtype))

    def _part(self, selection: Selection) -> _Part:
        return selection.derive("chunks", lambda: _Part(self._table, selection))

    def _ends(self, steps: _Steps, part: _Part, initial: Tensor) -> Tensor:
        initial = initial.expand(len(part.finished), *self._state_shape[:3], -1)
        ends = _carry(steps.select(part.chunks), part.widths, initial).ends
        return torch.cat(ends).index_select(0, part.finished).flatten(1, 2)

    def summaries(self, selection: Selection) -> Tensor:
        return self._ends(self._steps, self._part(selection), self._q.new_zeros(self._state_shape))

    def transitions(self, selection: Selection) -> Tensor:
        part, decay = self._part(selection), self._steps.decay
        if self._steps.w is not None:
            identity = torch.eye(self._state_shape[2], dtype=decay.dtype, device=decay.device)
            return self._ends(self._steps._replace(u=None), part, identity)
        products = decay.new_ones(len(part.finished), *decay.shape[1:])
        for step in decay.index_select(0, part.chunks).split(part.widths):
            products = torch.cat([products[: len(step)] * step, products[len(step) :]])
        return products.index_select(0, part.finished).flatten(1, 2)

    def outputs(self, initial: Tensor) -> Tensor:
        table = self._table
        initial = initial.index_select(0, table.order).unflatten(1, self._state_shape[:2])
        carried = _carry(self._steps, table.walk.widths, initial)
        from_states = (self._q * self._growth) @ torch.cat(carried.starts)
        return self._by_token(from_states + self._scores @ torch.cat(carried.written))

    def outputs_of_lone_chunks(self) -> Tensor:
        """For pieces of one chunk that start from zero. They need no state."""
        return self._by_token(self._scores @ self._u)

    def _by_token(self, out: Tensor) -> Tensor:
        out = out.to(self._dtype).permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1)
        return out.index_select(0, self._table.slots)
