# mypy: ignore-errors
"""Device functions that the kernels share: tiles of strided tensors, and their products.

A tile's offset is 64-bit, since a long fused QKV buffer has more than 2**31 elements. Those within a tile
are 32-bit, to spare registers.
"""

from functools import lru_cache
from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
FP8_TOP = tl.constexpr(256.0)  # where the largest weight of a row is stored
HIDDEN = tl.constexpr(float("-inf"))


class Span(NamedTuple):
    """The rows `start:stop` of one head of one batch row."""

    batch: tl.tensor
    head: tl.tensor
    start: tl.tensor
    stop: tl.tensor


@lru_cache(maxsize=None, typed=True)
def constants(record):
    """On the host. Triton 3.6 passes a record on to other functions only if each field is marked as constant."""
    if triton.knobs.runtime.interpret:  # which cannot compute with those marks
        return record
    fields = [tl.constexpr(field) for field in record]
    return record._make(fields) if hasattr(record, "_make") else tuple(fields)


@triton.jit
def reveal(number):
    """Undo `records.disguise`."""
    return (number - 3) // 2


@triton.jit
def finite(x):
    """A stand-in for the maximum of a row that sees nothing, so that its weights are 0 and not NaN."""
    return tl.where(x == HIDDEN, 0.0, x)


@triton.jit
def _addresses(x, span, ROWS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    if DIM == 1:
        batch_stride, row_stride, head_stride = reveal(x.batch_stride), reveal(x.row_stride), reveal(x.head_stride)
    else:
        batch_stride, row_stride, head_stride = x.batch_stride, x.row_stride, x.head_stride
    corner = x.pointer + span.batch * batch_stride + span.head * head_stride + span.start.to(tl.int64) * row_stride
    return corner + (tl.arange(0, ROWS)[:, None] * row_stride + tl.arange(0, BLOCK_D)[None, :])


@triton.jit
def _within(span, ROWS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    return (span.start + tl.arange(0, ROWS) < span.stop)[:, None] & (tl.arange(0, BLOCK_D) < DIM)[None, :]


@triton.jit
def load(x, span, ROWS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, CLIPPED: tl.constexpr = True):
    """`[ROWS, BLOCK_D]`, with zeros past `DIM` columns and past the span. Unless `CLIPPED`, the span is full."""
    addresses = _addresses(x, span, ROWS, DIM, BLOCK_D)
    if CLIPPED or DIM < BLOCK_D:
        values = tl.load(addresses, _within(span, ROWS, DIM, BLOCK_D), 0.0)
    else:
        values = tl.load(addresses)
    return values


@triton.jit
def store(x, span, values, DIM: tl.constexpr):
    ROWS: tl.constexpr = values.shape[0]
    BLOCK_D: tl.constexpr = values.shape[1]
    addresses = _addresses(x, span, ROWS, DIM, BLOCK_D)
    tl.store(addresses, values.to(x.pointer.dtype.element_ty), _within(span, ROWS, DIM, BLOCK_D))


@triton.jit
def add(x, span, values, DIM: tl.constexpr, FRESH: tl.constexpr):
    ROWS: tl.constexpr = values.shape[0]
    BLOCK_D: tl.constexpr = values.shape[1]
    if FRESH:
        store(x, span, values, DIM)
    else:
        # It spares the registers of a load, and is deterministic where no other block writes these rows.
        addresses = _addresses(x, span, ROWS, DIM, BLOCK_D)
        tl.atomic_add(addresses, values, _within(span, ROWS, DIM, BLOCK_D), sem="relaxed")


@triton.jit
def dot(a, b, total):
    if not b.dtype.is_fp8():
        total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
    elif total is None:
        total = tl.dot(a, b)
    else:
        # Hopper sums FP8 products with few bits, so each product joins the total in fp32.
        total = tl.dot(a, b, total, max_num_imprecise_acc=a.shape[1])
    return total


class ScaledSum(NamedTuple):
    """A sum of products. Under FP8, each row counts in a unit that grows to fit what is added."""

    total: tl.tensor
    unit: tl.tensor


@triton.jit
def empty_sum(ROWS: tl.constexpr, COLUMNS: tl.constexpr, FP8: tl.constexpr):
    return ScaledSum(tl.zeros([ROWS, COLUMNS], tl.float32), tl.full([ROWS], 1e-30 if FP8 else 1.0, tl.float32))


@triton.jit
def add_product(partial, a, b, FORMAT: tl.constexpr):
    """`partial + a @ b`. Under FP8, `a` is rounded to `FORMAT`."""
    if b.dtype.is_fp8():
        unit = tl.maximum(partial.unit, tl.max(tl.abs(a), 1) * (1 / FP8_TOP))
        rounded = (a * (1 / unit)[:, None]).to(FORMAT)
        result = ScaledSum(dot(rounded, b, partial.total * (partial.unit / unit)[:, None]), unit)
    else:
        result = ScaledSum(dot(a, b, partial.total), partial.unit)
    return result
