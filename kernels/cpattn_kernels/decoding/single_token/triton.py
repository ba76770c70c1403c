"""Decoding in two Triton launches, whose sizes depend only on the shapes of the tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from ...backends.triton import readable, tile_columns
from ...indexing.ranges import cdiv, next_power_of_2
from ...runtime import launch
from .interface import TokenDecoder, Work

_PROGRAMS = 512  # enough for any GPU
_MOST_SPLITS = 64
_FEWEST_KEYS = 256  # of a program
_TILE_BYTES = 16_384  # of one step's keys


def _attend_in_splits(work: Work) -> Tensor:
    """`[splits, rows, heads, v_dim + 1]`: each sequence's keys are dealt to several programs, to fill the device."""
    q, tables, scores = work.q, work.tables.on_device(), work.scores
    _, rows, heads, qk_dim = q.shape
    _, pool_rows, kv_heads, v_dim = work.v_pool.shape
    most_keys = min(tables.pages.shape[1] * tables.page_size, pool_rows, work.window + 1)
    splits = min(cdiv(_PROGRAMS, rows * kv_heads), cdiv(most_keys, _FEWEST_KEYS), _MOST_SPLITS)
    parts = q.new_empty(splits, rows, heads, v_dim + 1, dtype=torch.float32)
    row_maxima = None if scores.max_logit is None else parts.new_empty(splits, rows, heads)
    block_qk, block_v = tile_columns(qk_dim, q.element_size()), tile_columns(v_dim, q.element_size())
    launch.start(
        "decoding.single_token.kernels.attend",
        splits * rows * kv_heads,
        q.device,
        step=tables.packed_step if work.is_packed else tables.padded_step,
        pages=tables.pages,
        q=readable(q),
        new_k=readable(work.new_k),
        new_v=readable(work.new_v),
        k_pool=work.k_pool,
        v_pool=work.v_pool,
        parts=parts,
        max_logit=row_maxima,
        slopes=None if scores.slopes is None else scores.slopes.contiguous(),
        window=work.window if work.window < tables.pages.shape[1] * tables.page_size else None,
        scale=scores.scale,
        rows=rows,
        splits=splits,
        most_pages=tables.pages.shape[1],
        fewest_keys=_FEWEST_KEYS,
        PAGE_SIZE=tables.page_size,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        QK_DIM=qk_dim,
        V_DIM=v_dim,
        BLOCK_G=max(next_power_of_2(heads // kv_heads), 16),
        BLOCK_QK=block_qk,
        BLOCK_V=block_v,
        BLOCK_N=min(max(_TILE_BYTES // (max(block_qk, block_v) * q.element_size()), 16), 64),
        num_stages=2,
    )
    if row_maxima is not None and scores.max_logit is not None:
        scores.max_logit.clamp_min_(row_maxima.amax((0, 1)).view(1, 1, heads, 1))
    return parts


def _merge(parts: Tensor, sinks: Tensor | None, dtype: torch.dtype, keep_lse: bool) -> Tensor:
    count, rows, heads, columns = parts.shape
    out = parts.new_empty(1, rows, heads, columns if keep_lse else columns - 1, dtype=dtype)
    launch.start(
        "decoding.single_token.kernels.merge",
        rows * heads,
        parts.device,
        traffic=lambda: parts.nbytes + out.nbytes,
        parts=parts,
        sinks=None if sinks is None else sinks.contiguous(),
        out=out,
        count=count,
        cells=rows * heads,
        heads=heads,
        V_DIM=columns - 1,
        BLOCK_V=next_power_of_2(columns - 1),
        BLOCK_PARTS=16,
        KEEP_LSE=keep_lse,
    )
    return out


class TritonDecoder(TokenDecoder):
    def partial(self, work: Work) -> Tensor:
        parts = _attend_in_splits(work)
        return parts if len(parts) == 1 else _merge(parts, None, torch.float32, keep_lse=True)

    def finish(self, parts: Tensor, sinks: Tensor | None, dtype: torch.dtype) -> Tensor:
        return _merge(parts, sinks, dtype, keep_lse=False)

    def whole(self, work: Work, sinks: Tensor | None) -> Tensor:
        return self.finish(_attend_in_splits(work), sinks, work.q.dtype)
