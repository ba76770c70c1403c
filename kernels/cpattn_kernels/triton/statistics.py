# mypy: ignore-errors
"""The pass before the Hopper backward, once for all rounds of a call."""

import triton
import triton.language as tl

from . import blocks
from .blocks import LOG2_E, Span


@triton.jit(do_not_specialize=["rows", "heads"])
def prepare(
    out,
    dout,
    lse,
    dlse,
    lse_base_2,
    delta,
    dq,
    rows,
    heads,
    SIZES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """Write `lse` in base 2 and `delta = dout . out - dlse`, both `[batch, heads, rows]`, and zero `dq` if given.

    `lse` and `dlse` are contiguous `[batch, rows, heads]`.
    """
    number = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(rows, BLOCK_ROWS)
    start = (number // heads % tiles * BLOCK_ROWS).to(tl.int32)
    span = Span(number // heads // tiles, number % heads, start, rows)
    row = start + tl.arange(0, BLOCK_ROWS)
    source = (span.batch * rows + row) * heads + span.head
    target = (span.batch * heads + span.head) * rows + row

    own_out = blocks.load(out, span, BLOCK_ROWS, SIZES.v_dim, SIZES.block_v)
    own_dout = blocks.load(dout, span, BLOCK_ROWS, SIZES.v_dim, SIZES.block_v)
    own_delta = tl.sum(own_out.to(tl.float32) * own_dout.to(tl.float32), 1)
    if dlse is not None:
        own_delta -= tl.load(dlse + source, row < rows, 0.0)
    tl.store(delta + target, own_delta, row < rows)
    tl.store(lse_base_2 + target, blocks.finite(tl.load(lse + source, row < rows, 0.0) * LOG2_E), row < rows)
    if dq.pointer is not None:
        blocks.store(dq, span, tl.zeros([BLOCK_ROWS, SIZES.block_qk], tl.float32), SIZES.qk_dim)
