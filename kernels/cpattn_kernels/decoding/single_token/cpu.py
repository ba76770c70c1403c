"""Decoding on PyTorch's fused CPU kernel, with a call for each sequence."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ... import sinks as sink_terms
from ...backends.cpu import mask_that_keeps_nan
from ...indexing.ranges import cdiv
from ...merge import accum_dtype, merge_all
from .interface import TokenDecoder, Work
from .tables import Token


def _heads_first(pool: Tensor, first_row: int, count: int) -> Tensor:
    """`pool[:, first_row : first_row + count].transpose(1, 2)` of a contiguous pool, in one step."""
    _, _, heads, dim = pool.shape
    return pool.as_strided((1, heads, count, dim), (heads * dim, dim, heads * dim, 1), first_row * heads * dim)


def _visible_keys(work: Work, token: Token) -> tuple[Tensor, Tensor] | None:
    """The keys and values that the token sees on this rank, its own included, as `[1, heads, keys, dim]`."""
    size, pages = work.tables.page_size, token.pages
    start = pages.keys_before(token.position - work.window, size) if work.window < token.position else 0
    count = token.held_keys + (token.pool_row >= 0) - start
    if count == 0:
        return None
    k, v = work.k_pool, work.v_pool
    if pages.adjoin:
        first_row = pages.pool_pages[0] * size + start
    else:
        needed = torch.tensor(pages.pool_pages[start // size : cdiv(start + count, size)], device="cpu")
        k, v = (x.view(-1, size, *x.shape[2:]).index_select(0, needed) for x in (k, v))
        first_row = start % size
    return _heads_first(k, first_row, count), _heads_first(v, first_row, count)


def _attend(work: Work, row: int, token: Token | None) -> tuple[Tensor, Tensor] | None:
    """`out` `[1, kv_heads, group, dim]` and `lse` of one row, or `None` if it sees no key here."""
    if token is None:
        return None
    q, new_k, new_v = work.q, work.new_k, work.new_v
    if q.shape[1] > 1:
        q, new_k, new_v = q.narrow(1, row, 1), new_k.narrow(1, row, 1), new_v.narrow(1, row, 1)
    if token.pool_row >= 0:
        work.k_pool.select(1, token.pool_row).copy_(new_k.select(1, 0))
        work.v_pool.select(1, token.pool_row).copy_(new_v.select(1, 0))
    keys = _visible_keys(work, token)
    if keys is None:
        return None
    # The query heads of a key head become rows, which read its keys once.
    folded = q.contiguous().view(1, new_k.shape[2], -1, q.shape[3])
    k, v = keys
    mask = mask_that_keeps_nan(k.shape[2], q.dtype)
    return torch._scaled_dot_product_flash_attention_for_cpu(folded, k, v, attn_mask=mask, scale=work.scores.scale)


def _tokens(work: Work) -> list[Token | None]:
    """Of the first rows of `q`."""
    rows = work.tables.rows
    assert rows is not None
    return [token for token in rows if token is not None] if work.is_packed else rows


class CpuDecoder(TokenDecoder):
    """It has no ALiBi and no largest logit, and needs keys and values of one size."""

    def partial(self, work: Work) -> Tensor:
        _, rows, heads, dim = work.q.shape
        parts = work.q.new_zeros(1, rows, heads, dim + 1, dtype=accum_dtype(work.q.dtype))
        parts[..., dim] = -math.inf
        for row, token in enumerate(_tokens(work)):
            if (found := _attend(work, row, token)) is not None:
                out, lse = found
                parts[0, row, :, :dim] = out.reshape(heads, dim)
                parts[0, row, :, dim] = lse.reshape(heads)
        return parts

    def finish(self, parts: Tensor, sinks: Tensor | None, dtype: torch.dtype) -> Tensor:
        out, lse = merge_all(parts[..., :-1], parts[..., -1:])
        if sinks is not None:
            sink_terms.add_(out, lse, sinks)
        return out[None].to(dtype, memory_format=torch.contiguous_format, copy=True)

    def whole(self, work: Work, sinks: Tensor | None) -> Tensor:
        if sinks is not None:
            return self.finish(self.partial(work), sinks, work.q.dtype)
        _, rows, heads, dim = work.q.shape
        outs = []
        for row, token in enumerate(_tokens(work)):
            found = _attend(work, row, token)
            outs.append(work.q.new_zeros(1, 1, heads, dim) if found is None else found[0].reshape(1, 1, heads, dim))
        if len(outs) < rows:
            outs.append(work.q.new_zeros(1, rows - len(outs), heads, dim))
        return outs[0] if len(outs) == 1 else torch.cat(outs, dim=1)
