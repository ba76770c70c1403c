# mypy: ignore-errors
"""Scale, mask and softmax, and its gradient, on contiguous `[batch, heads, queries, keys]`.

A program owns `BLOCK_M` rows. Rows that fit one `BLOCK_N` (`WHOLE`) are read once, and longer ones twice.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .blocks import HIDDEN, LN_2, LOG2_E, finite


class Place(NamedTuple):
    """One tile of a program's rows."""

    key: tl.tensor
    index: tl.tensor  # in the flat tensor
    exists: tl.tensor


class Source(NamedTuple):
    """What a program of `forward` reads its scores from."""

    x: tl.tensor
    scale: tl.tensor
    query: tl.tensor
    lo: tl.tensor  # a pair is shown where `lo <= key - query <= hi`
    hi: tl.tensor
    hidden: tl.tensor  # the start of each row's mask, or `None`
    key_stride: tl.tensor


@triton.jit
def _place(row, start, rows, keys, BLOCK_N: tl.constexpr):
    key = start + tl.arange(0, BLOCK_N)[None, :]
    return Place(key, row * keys + key, (row < rows) & (key < keys))


@triton.jit
def _load(x, place):
    return tl.load(x + place.index, place.exists, 0.0).to(tl.float32)


@triton.jit
def _store(x, place, values):
    tl.store(x + place.index, values.to(x.dtype.element_ty), place.exists)


@triton.jit
def _scores(source, place):
    """In base 2. Hidden scores are not read."""
    ahead = place.key - source.query
    shown = place.exists & (ahead >= source.lo) & (ahead <= source.hi)
    if source.hidden is not None:
        shown &= tl.load(source.hidden + place.key.to(tl.int64) * source.key_stride, shown, 1) == 0
    scores = tl.load(source.x + place.index, shown, 0.0).to(tl.float32) * (source.scale * LOG2_E)
    return tl.where(shown, scores, HIDDEN)


@triton.jit(do_not_specialize=["lo", "hi", "heads", "queries", "rows"])
def forward(
    x,
    weights,
    lse,
    hidden,
    batch_stride,
    head_stride,
    query_stride,
    key_stride,
    scale,
    lo,
    hi,
    heads,
    queries,
    rows,
    keys,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WHOLE: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    query, matrix = row % queries, row // queries
    if hidden is not None:
        hidden += matrix // heads * batch_stride + matrix % heads * head_stride + query * query_stride
    source = Source(x, scale, query, lo, hi, hidden, key_stride)
    if WHOLE:
        place = _place(row, 0, rows, keys, BLOCK_N)
        scores = _scores(source, place)
        row_max = tl.max(scores, 1, keep_dims=True)
        powers = tl.exp2(scores - finite(row_max))
        row_sum = tl.maximum(tl.sum(powers, 1, keep_dims=True), 1.0)  # less only in a hidden row
        _store(weights, place, powers * (1 / row_sum))
    else:
        row_max = tl.full([BLOCK_M, 1], HIDDEN, tl.float32)
        row_sum = tl.zeros([BLOCK_M, 1], tl.float32)
        for start in range(0, keys, BLOCK_N):
            scores = _scores(source, _place(row, start, rows, keys, BLOCK_N))
            new_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))
            row_sum *= tl.exp2(row_max - finite(new_max))
            row_sum += tl.sum(tl.exp2(scores - finite(new_max)), 1, keep_dims=True)
            row_max = new_max
        row_sum = tl.maximum(row_sum, 1.0)
        for start in range(0, keys, BLOCK_N):
            place = _place(row, start, rows, keys, BLOCK_N)
            _store(weights, place, tl.exp2(_scores(source, place) - finite(row_max)) * (1 / row_sum))
    tl.store(lse + row, (row_max + tl.log2(row_sum)) * LN_2, row < rows)


@triton.jit(do_not_specialize=["rows"])
def backward(
    weights, dweights, delta, dx, scale, rows, keys, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, WHOLE: tl.constexpr
):
    """`dx = weights * (dweights - delta) * scale`, where `delta` is by default each row's `weights . dweights`."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    row_delta = tl.zeros([BLOCK_M, 1], tl.float32)
    if delta is not None:
        row_delta = tl.load(delta + row, row < rows, 0.0)
    elif not WHOLE:
        for start in range(0, keys, BLOCK_N):
            place = _place(row, start, rows, keys, BLOCK_N)
            row_delta += tl.sum(_load(weights, place) * _load(dweights, place), 1, keep_dims=True)
    for start in range(0, keys, BLOCK_N):
        place = _place(row, start, rows, keys, BLOCK_N)
        y, dy = _load(weights, place), _load(dweights, place)
        if WHOLE and delta is None:
            row_delta = tl.sum(y * dy, 1, keep_dims=True)
        _store(dx, place, y * (dy - row_delta) * scale)
