# mypy: ignore-errors
"""Scale, mask and softmax, and its gradient, on contiguous `[batch, heads, queries, keys]`.

A program owns `BLOCK_M` rows. Rows that fit one `BLOCK_N` (`WHOLE`) are read once, and longer ones twice.
"""

import triton
import triton.language as tl

from .blocks import HIDDEN, LN_2, LOG2_E, finite


@triton.jit
def _place(row, start, rows, keys, BLOCK_N: tl.constexpr):
    key = start + tl.arange(0, BLOCK_N)[None, :]
    return key, row * keys + key, (row < rows) & (key < keys)


@triton.jit
def _scores(x, hidden, key_stride, scale, lo, hi, query, key, at, valid):
    """In base 2. Hidden scores are not read."""
    shown = valid & (key - query >= lo) & (key - query <= hi)
    if hidden is not None:
        shown &= tl.load(hidden + key.to(tl.int64) * key_stride, shown, 1) == 0
    return tl.where(shown, tl.load(x + at, shown, 0.0).to(tl.float32) * (scale * LOG2_E), HIDDEN)


@triton.jit(do_not_specialize=["lo", "hi", "heads", "queries", "rows"])
def forward(
    x, weights, lse, hidden, batch_stride, head_stride, query_stride, key_stride, scale, lo, hi, heads, queries,
    rows, keys, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    query, matrix = row % queries, row // queries
    if hidden is not None:
        hidden += matrix // heads * batch_stride + matrix % heads * head_stride + query * query_stride
    if WHOLE:
        key, at, valid = _place(row, 0, rows, keys, BLOCK_N)
        scores = _scores(x, hidden, key_stride, scale, lo, hi, query, key, at, valid)
        row_max = tl.max(scores, 1, keep_dims=True)
        powers = tl.exp2(scores - finite(row_max))
        total = tl.maximum(tl.sum(powers, 1, keep_dims=True), 1.0)  # less only in a hidden row
        tl.store(weights + at, (powers * (1 / total)).to(weights.dtype.element_ty), valid)
    else:
        row_max, total = tl.full([BLOCK_M, 1], HIDDEN, tl.float32), tl.zeros([BLOCK_M, 1], tl.float32)
        for start in range(0, keys, BLOCK_N):
            key, at, valid = _place(row, start, rows, keys, BLOCK_N)
            scores = _scores(x, hidden, key_stride, scale, lo, hi, query, key, at, valid)
            new_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))
            total = total * tl.exp2(row_max - finite(new_max))
            total += tl.sum(tl.exp2(scores - finite(new_max)), 1, keep_dims=True)
            row_max = new_max
        total = tl.maximum(total, 1.0)
        for start in range(0, keys, BLOCK_N):
            key, at, valid = _place(row, start, rows, keys, BLOCK_N)
            powers = tl.exp2(_scores(x, hidden, key_stride, scale, lo, hi, query, key, at, valid) - finite(row_max))
            tl.store(weights + at, (powers * (1 / total)).to(weights.dtype.element_ty), valid)
    tl.store(lse + row, (row_max + tl.log2(total)) * LN_2, row < rows)


@triton.jit
def _pair(weights, dweights, at, valid):
    return tl.load(weights + at, valid, 0.0).to(tl.float32), tl.load(dweights + at, valid, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def backward(
    weights, dweights, delta, dx, scale, rows, keys, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, WHOLE: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    total = tl.zeros([BLOCK_M, 1], tl.float32)
    if delta is not None:
        total = tl.load(delta + row, row < rows, 0.0)
    elif not WHOLE:
        for start in range(0, keys, BLOCK_N):
            _, at, valid = _place(row, start, rows, keys, BLOCK_N)
            y, dy = _pair(weights, dweights, at, valid)
            total += tl.sum(y * dy, 1, keep_dims=True)
    for start in range(0, keys, BLOCK_N):
        _, at, valid = _place(row, start, rows, keys, BLOCK_N)
        y, dy = _pair(weights, dweights, at, valid)
        if WHOLE and delta is None:
            total = tl.sum(y * dy, 1, keep_dims=True)
        tl.store(dx + at, (y * (dy - total) * scale).to(dx.dtype.element_ty), valid)
