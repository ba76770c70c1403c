# mypy: ignore-errors
"""The kernels that decode one token per sequence. `tables.py` explains their tables.

Decoding is bound by reading the keys. So a program takes all the query heads of one key head as the rows
of its tile, and one split of the sequence's keys. `merge` then joins the splits, and the ranks' results.
"""

import triton
import triton.language as tl

from ...triton.blocks import HIDDEN, LN_2, LOG2_E, dot, finite, reveal
from .tables import TOKEN_FIELDS

_TOKEN_FIELDS = tl.constexpr(TOKEN_FIELDS)


@triton.jit
def _keys_before(own_pages, held_keys, position, PAGE_SIZE: tl.constexpr):
    """`HeldPages.keys_before`, by bisection."""
    number = position // PAGE_SIZE
    page_count = tl.cdiv(held_keys, PAGE_SIZE)
    low, high = page_count * 0, page_count
    while low < high:
        middle = (low + high) // 2
        is_before = tl.load(own_pages + 2 * middle) < number
        low = tl.where(is_before, middle + 1, low)
        high = tl.where(is_before, high, middle)
    holds_that_page = tl.load(own_pages + 2 * low, low < page_count, -1) == number
    return tl.minimum(low * PAGE_SIZE + tl.where(holds_that_page, position % PAGE_SIZE, 0), held_keys)


@triton.jit
def _head_of_row(x, row, head, DIM: tl.constexpr):
    """The address of its first column, in a `records.Strided` with one batch row."""
    if DIM == 1:
        address = x.pointer + row * reveal(x.row_stride) + head * reveal(x.head_stride)
    else:
        address = x.pointer + row * x.row_stride + head * x.head_stride
    return address


@triton.jit(do_not_specialize=["window", "rows", "splits", "most_pages", "fewest_keys"])
def attend(
    step,
    pages,
    q,
    new_k,
    new_v,
    k_pool,
    v_pool,
    parts,
    max_logit,
    slopes,
    window,
    scale,
    rows,
    splits,
    most_pages,
    fewest_keys,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    QK_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_QK: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    number = tl.program_id(0).to(tl.int64)
    kv_head, row, split = number % KV_HEADS, number // KV_HEADS % rows, number // KV_HEADS // rows
    rows_needed = tl.load(step)
    step_fits = rows_needed <= rows  # a graph may be replayed for a step of another shape
    line = step + (1 + row) * _TOKEN_FIELDS
    listed = step_fits & (row < rows_needed)
    slot = tl.load(line, listed, 0)
    position = tl.load(line + 1, listed, 0)
    held_keys = tl.load(line + 2, listed, 0).to(tl.int32)
    pool_row = tl.load(line + 3, listed, -1)
    own_pages = pages + slot * most_pages * 2

    in_group, qk_column, v_column = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_QK), tl.arange(0, BLOCK_V)
    heads, is_head = kv_head * GROUP + in_group, in_group < GROUP
    is_qk_column, is_v_column = qk_column < QK_DIM, v_column < V_DIM
    q_addresses = _head_of_row(q, row, heads, QK_DIM)[:, None] + qk_column[None, :]
    queries = tl.load(q_addresses, is_head[:, None] & is_qk_column[None, :], 0.0)

    # The first split stores the new token, and starts its softmax from it. No program reads it from the pool.
    stores = (split == 0) & (pool_row >= 0)
    stores_k = qk_column < tl.where(stores, QK_DIM, 0)
    stores_v = v_column < tl.where(stores, V_DIM, 0)
    own_k = tl.load(_head_of_row(new_k, row, kv_head, QK_DIM) + qk_column, stores_k, 0.0)
    own_v = tl.load(_head_of_row(new_v, row, kv_head, V_DIM) + v_column, stores_v, 0.0)
    tl.store(k_pool + (pool_row * KV_HEADS + kv_head) * QK_DIM + qk_column, own_k, stores_k)
    tl.store(v_pool + (pool_row * KV_HEADS + kv_head) * V_DIM + v_column, own_v, stores_v)
    own_score = tl.sum(queries.to(tl.float32) * own_k.to(tl.float32)[None, :], 1) * (scale * LOG2_E)
    row_max = tl.where(stores, own_score, HIDDEN)
    row_sum = tl.where(stores, tl.exp2(own_score - own_score), 0.0)  # 1, unless the score is NaN
    weighted = row_sum[:, None] * own_v.to(tl.float32)[None, :]

    first = held_keys * 0
    if window is not None:
        first = _keys_before(own_pages, held_keys, tl.maximum(position - window, 0).to(tl.int32), PAGE_SIZE)
    share = tl.maximum(tl.cdiv(held_keys - first, splits), fewest_keys)
    begin = first + split.to(tl.int32) * share
    end = tl.minimum(begin + share, held_keys)
    for start in range(begin, end, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        is_key = key < end
        page_line = own_pages + 2 * (key // PAGE_SIZE)
        key_rows = tl.load(page_line + 1, is_key, 0).to(tl.int64) * PAGE_SIZE + key % PAGE_SIZE
        cells = (key_rows * KV_HEADS + kv_head)[:, None]
        k = tl.load(k_pool + cells * QK_DIM + qk_column[None, :], is_key[:, None] & is_qk_column[None, :], 0.0)
        v = tl.load(v_pool + cells * V_DIM + v_column[None, :], is_key[:, None] & is_v_column[None, :], 0.0)
        scores = dot(queries, k.T, None) * (scale * LOG2_E)
        if slopes is not None:
            distance = position.to(tl.int32) - (tl.load(page_line, is_key, 0) * PAGE_SIZE + key % PAGE_SIZE)
            slope = tl.load(slopes + heads, is_head, 0.0).to(tl.float32) * LOG2_E
            scores -= slope[:, None] * distance.to(tl.float32)[None, :]
        scores = tl.where(is_key[None, :], scores, HIDDEN)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - finite(new_max)[:, None])
        rescale = tl.exp2(row_max - finite(new_max))
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        weighted = dot(weights, v, weighted * rescale[:, None])
        row_max = new_max

    # A step that does not fit stores nothing, and gives NaN.
    divisor = tl.where(step_fits, tl.where(row_sum == 0, 1.0, row_sum), float("nan"))
    cell = (split * rows + row) * (KV_HEADS * GROUP) + heads
    part = parts + cell * (V_DIM + 1)
    tl.store(part[:, None] + v_column[None, :], weighted / divisor[:, None], is_head[:, None] & is_v_column[None, :])
    tl.store(part + V_DIM, (row_max + tl.log2(divisor)) * LN_2, is_head)
    if max_logit is not None:
        tl.store(max_logit + cell, row_max * LN_2, is_head)


@triton.jit(do_not_specialize=["count", "cells", "heads"])
def merge(
    parts,
    sinks,
    out,
    count,
    cells,
    heads,
    V_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    KEEP_LSE: tl.constexpr,
):
    """Merge `[count, cells, V_DIM + 1]` along its first axis. A program takes one cell: one head of one row."""
    cell, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_V)
    row_max, row_sum = tl.full([], HIDDEN, tl.float32), tl.full([], 0.0, tl.float32)
    if sinks is not None:
        row_max = tl.load(sinks + cell % heads).to(tl.float32)
        row_sum = tl.exp(row_max - finite(row_max))
    weighted = tl.zeros([BLOCK_V], tl.float32)
    for first in range(0, count, BLOCK_PARTS):
        number = first + tl.arange(0, BLOCK_PARTS)
        part = parts + (number.to(tl.int64) * cells + cell) * (V_DIM + 1)
        lse = tl.load(part + V_DIM, number < count, HIDDEN)
        values = tl.load(part[:, None] + column[None, :], (number < count)[:, None] & (column < V_DIM)[None, :], 0.0)
        new_max = tl.maximum(row_max, tl.max(lse, 0))
        weights, rescale = tl.exp(lse - finite(new_max)), tl.exp(row_max - finite(new_max))
        weighted = weighted * rescale + tl.sum(values * weights[:, None], 0)
        row_sum = row_sum * rescale + tl.sum(weights, 0)
        row_max = new_max
    divisor = tl.where(row_sum == 0, 1.0, row_sum)
    result = out + cell * (V_DIM + 1 if KEEP_LSE else V_DIM)
    tl.store(result + column, (weighted / divisor).to(out.dtype.element_ty), column < V_DIM)
    if KEEP_LSE:
        tl.store(result + V_DIM, row_max + tl.log(divisor))
