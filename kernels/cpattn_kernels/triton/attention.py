# mypy: ignore-errors
"""The three kernels: forward, `dq`, and `dk` with `dv`.

Backward recomputes the scores once per kernel, so that every program sums into rows of its own. It is
deterministic, but for a bias's gradient and for `tables.splits`. With `P` the weights and `delta = dout . out - dlse`:

    dS = P * (dout @ v.T - delta)        dq = dS @ k * scale
    dv = P.T @ dout                      dk = dS.T @ q * scale

`lse`, its gradient and `delta` are contiguous `[batch, rows, heads]`. `FRESH` says that a result holds
nothing yet, and need not be read. `scoring` is a `records.Options`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import blocks, options
from .blocks import FP8_TOP, HIDDEN, LN_2, LOG2_E, Span
from .options import Pairs
from .walk import own_program, shown, walk

_LENGTHS = ["program_count", "q_rows", "k_rows"]


class QueryTile(NamedTuple):
    """What a program that owns queries needs in each step."""

    inputs: tuple
    scoring: tuple
    span: Span
    q: tl.tensor
    scale: tl.tensor
    k_rows: tl.tensor


class KeyStep(NamedTuple):
    k: tl.tensor
    v: tl.tensor
    pairs: Pairs
    scores: tl.tensor
    cap_slope: tl.tensor
    shown: tl.tensor


@triton.jit
def _own_queries(inputs, program, head, SIZES: tl.constexpr):
    span = Span(program.batch.to(tl.int64), head, program.start, program.stop)
    return span, blocks.load(inputs.q, span, SIZES.block_m, SIZES.qk_dim, SIZES.block_qk)


@triton.jit
def _key_step(tile, step, SIZES: tl.constexpr, IS_EDGE: tl.constexpr):
    """Load a step's keys and values, and compute their scores."""
    own = tile.span
    span = Span(own.batch, own.head // SIZES.group, step.start, step.entry.other_stop)
    k = blocks.load(tile.inputs.k, span, SIZES.block_n, SIZES.qk_dim, SIZES.block_qk, IS_EDGE)
    v = blocks.load(tile.inputs.v, span, SIZES.block_n, SIZES.v_dim, SIZES.block_v, IS_EDGE)
    rows = own.start + tl.arange(0, SIZES.block_m)
    keys = step.start + tl.arange(0, SIZES.block_n)
    safe_rows, safe_keys = tl.minimum(rows, own.stop - 1), tl.minimum(keys, tile.k_rows - 1)
    pairs = Pairs(own.batch, own.head, safe_rows[:, None], safe_keys[None, :])
    scores, cap_slope = options.scores(blocks.dot(tile.q, k.T, None), tile.scale, tile.scoring, pairs)
    return KeyStep(k, v, pairs, scores, cap_slope, shown(step.entry, rows, keys))


@triton.jit
def _statistics_index(span, q_rows, heads, ROWS: tl.constexpr):
    """Where a span's rows are in `lse`, and which of them exist."""
    rows = span.start + tl.arange(0, ROWS)
    return (span.batch * q_rows + rows) * heads + span.head, rows < span.stop


class Softmax(NamedTuple):
    """`out = weighted / row_sum`, with both relative to `row_max`."""

    row_max: tl.tensor
    row_sum: tl.tensor
    weighted: tl.tensor


@triton.jit
def _forward_step(state, tile, step, SIZES: tl.constexpr, IS_EDGE: tl.constexpr):
    keys = _key_step(tile, step, SIZES, IS_EDGE)
    scores = keys.scores
    if IS_EDGE:
        scores = tl.where(keys.shown, scores, HIDDEN)
    row_max = tl.maximum(state.row_max, tl.max(scores, 1))
    weights = tl.exp2(scores - blocks.finite(row_max)[:, None])
    rescale = tl.exp2(state.row_max - blocks.finite(row_max))
    row_sum = state.row_sum * rescale + tl.sum(weights, 1)
    if tile.scoring.dropout is not None:
        weights = tl.where(options.kept(tile.scoring, keys.pairs), weights, 0.0)
    if tile.scoring.fp8_units is not None:
        weights = (weights * FP8_TOP).to(keys.v.dtype)
    return Softmax(row_max, row_sum, blocks.dot(weights, keys.v, state.weighted * rescale[:, None]))


@triton.jit(do_not_specialize=_LENGTHS)
def forward(
    table,
    program_count,
    q_rows,
    k_rows,
    heads,
    inputs,
    scoring,
    out,
    lse,
    max_logit,
    SIZES: tl.constexpr,
    FRESH: tl.constexpr,
):
    program, head = own_program(table, program_count)
    span, q = _own_queries(inputs, program, head, SIZES)
    units = options.units(scoring)
    tile = QueryTile(inputs, scoring, span, q, scoring.scale * units.q * units.k, k_rows)
    state = Softmax(
        tl.full([SIZES.block_m], HIDDEN, tl.float32),
        tl.full([SIZES.block_m], 0.0, tl.float32),
        tl.full([SIZES.block_m, SIZES.block_v], 0.0, tl.float32),
    )
    state = walk(_forward_step, state, tile, table, program, SIZES, 1)

    index, exists = _statistics_index(span, q_rows, heads, SIZES.block_m)
    if max_logit is not None:
        tl.store(max_logit + index, state.row_max * LN_2, exists)
    # What earlier rounds found joins as one more key, whose score is their lse and whose value their out.
    if FRESH:
        earlier_lse = tl.full([SIZES.block_m], HIDDEN, tl.float32)
    else:
        earlier_lse = tl.load(lse + index, exists, HIDDEN) * LOG2_E
    joint_max = blocks.finite(tl.maximum(state.row_max, earlier_lse))
    own_share, earlier_share = tl.exp2(state.row_max - joint_max), tl.exp2(earlier_lse - joint_max)
    row_sum = state.row_sum * own_share + earlier_share
    inverse = 1 / tl.where(row_sum > 0, row_sum, 1.0)
    factor = units.v * options.boost(scoring)
    if scoring.fp8_units is not None:
        factor /= FP8_TOP
    result = state.weighted * (own_share * inverse * factor)[:, None]
    if not FRESH:
        earlier_out = blocks.load(out, span, SIZES.block_m, SIZES.v_dim, SIZES.block_v)
        result += earlier_out * (earlier_share * inverse)[:, None]
        tl.debug_barrier()  # several threads have read each `lse` that one of them now overwrites
    blocks.store(out, span, result, SIZES.v_dim)
    tl.store(lse + index, tl.where(row_sum == 0, HIDDEN, (joint_max - tl.log2(inverse)) * LN_2), exists)


class GradTile(NamedTuple):
    """What a program of `backward_dq` needs in each step."""

    queries: QueryTile
    dout: tl.tensor
    lse: tl.tensor
    delta: tl.tensor
    dweights_unit: tl.tensor
    dbias: tuple


@triton.jit
def _dq_step(dq, tile, step, SIZES: tl.constexpr, IS_EDGE: tl.constexpr):
    scoring = tile.queries.scoring
    keys = _key_step(tile.queries, step, SIZES, IS_EDGE)
    dweights = blocks.dot(tile.dout, keys.v.T, None) * tile.dweights_unit
    if scoring.dropout is not None:
        dweights = tl.where(options.kept(scoring, keys.pairs), dweights, 0.0)
    dscores = tl.exp2(keys.scores - tile.lse[:, None]) * (dweights - tile.delta[:, None])
    if tile.dbias.pointer is not None:
        tl.atomic_add(options.addresses(tile.dbias, scoring, keys.pairs), dscores, keys.shown, sem="relaxed")
    dscores *= keys.cap_slope
    if IS_EDGE:
        dscores = tl.where(keys.shown, dscores, 0.0)
    return blocks.add_product(dq, dscores, keys.k, tile.dout.dtype)


@triton.jit(do_not_specialize=_LENGTHS)
def backward_dq(
    table,
    program_count,
    q_rows,
    k_rows,
    heads,
    inputs,
    scoring,
    dout,
    lse,
    delta,
    out,
    dlse,
    dq,
    dbias,
    SIZES: tl.constexpr,
    FRESH: tl.constexpr,
):
    """It also leaves `delta` of its rows for `backward_dkv`."""
    program, head = own_program(table, program_count)
    span, q = _own_queries(inputs, program, head, SIZES)
    units = options.units(scoring)
    queries = QueryTile(inputs, scoring, span, q, scoring.scale * units.q * units.k, k_rows)
    index, exists = _statistics_index(span, q_rows, heads, SIZES.block_m)
    own_dout = blocks.load(dout, span, SIZES.block_m, SIZES.v_dim, SIZES.block_v)
    own_out = blocks.load(out, span, SIZES.block_m, SIZES.v_dim, SIZES.block_v)
    own_delta = tl.sum(own_dout.to(tl.float32) * own_out.to(tl.float32), 1) * units.dout
    if dlse is not None:
        own_delta -= tl.load(dlse + index, exists, 0.0)
    tl.store(delta + index, own_delta, exists)
    own_lse = blocks.finite(tl.load(lse + index, exists, 0.0) * LOG2_E)

    tile = GradTile(queries, own_dout, own_lse, own_delta, units.dout * units.v * options.boost(scoring), dbias)
    summed = blocks.empty_sum(SIZES.block_m, SIZES.block_qk, scoring.fp8_units is not None)
    summed = walk(_dq_step, summed, tile, table, program, SIZES, 1)
    result = summed.total * (summed.unit * (scoring.scale * units.k))[:, None]
    blocks.add(dq, span, result, SIZES.qk_dim, FRESH)


class KeyTile(NamedTuple):
    """What a program that owns keys needs in each step."""

    inputs: tuple
    scoring: tuple
    span: Span
    k: tl.tensor
    v: tl.tensor
    scale: tl.tensor
    dweights_unit: tl.tensor
    dout: tuple
    lse: tl.tensor
    delta: tl.tensor
    q_rows: tl.tensor
    heads: tl.tensor


class KeyGrads(NamedTuple):
    dk: blocks.ScaledSum
    dv: blocks.ScaledSum


@triton.jit
def _dkv_step(grads, tile, step, SIZES: tl.constexpr, IS_EDGE: tl.constexpr):
    """One step of one query head. Its tiles are `[keys, queries]`."""
    own, scoring = tile.span, tile.scoring
    span = Span(own.batch, own.head * SIZES.group + step.repeat, step.start, step.entry.other_stop)
    keys = own.start + tl.arange(0, SIZES.block_m)
    rows = step.start + tl.arange(0, SIZES.block_n)
    safe_rows = tl.minimum(rows, span.stop - 1)
    index = (span.batch * tile.q_rows + safe_rows) * tile.heads + span.head
    pairs = Pairs(span.batch, span.head, safe_rows[None, :], tl.minimum(keys, own.stop - 1)[:, None])
    q = blocks.load(tile.inputs.q, span, SIZES.block_n, SIZES.qk_dim, SIZES.block_qk, IS_EDGE)
    dout = blocks.load(tile.dout, span, SIZES.block_n, SIZES.v_dim, SIZES.block_v, IS_EDGE)

    scores, cap_slope = options.scores(blocks.dot(tile.k, q.T, None), tile.scale, scoring, pairs)
    weights = tl.exp2(scores - blocks.finite(tl.load(tile.lse + index) * LOG2_E)[None, :])
    if IS_EDGE:
        weights = tl.where(shown(step.entry, keys, rows), weights, 0.0)
    dweights = blocks.dot(tile.v, dout.T, None) * tile.dweights_unit
    applied = weights
    if scoring.dropout is not None:
        kept = options.kept(scoring, pairs)
        dweights = tl.where(kept, dweights, 0.0)
        applied = tl.where(kept, weights, 0.0)
    dv = blocks.add_product(grads.dv, applied, dout, q.dtype)
    dscores = weights * (dweights - tl.load(tile.delta + index)[None, :]) * cap_slope
    if IS_EDGE:
        dscores = tl.where(shown(step.entry, keys, rows), dscores, 0.0)
    return KeyGrads(blocks.add_product(grads.dk, dscores, q, dout.dtype), dv)


@triton.jit(do_not_specialize=_LENGTHS)
def backward_dkv(
    table,
    program_count,
    q_rows,
    k_rows,
    heads,
    inputs,
    scoring,
    dout,
    lse,
    delta,
    dk,
    dv,
    SIZES: tl.constexpr,
    FRESH: tl.constexpr,
):
    """Where the grid has several blocks for each program and key head, they share its query heads."""
    splits = tl.num_programs(0) // (program_count * (heads // SIZES.group))
    program, kv_head = own_program(table, program_count, splits)
    span = Span(program.batch.to(tl.int64), kv_head, program.start, program.stop)
    k = blocks.load(inputs.k, span, SIZES.block_m, SIZES.qk_dim, SIZES.block_qk)
    v = blocks.load(inputs.v, span, SIZES.block_m, SIZES.v_dim, SIZES.block_v)
    units = options.units(scoring)
    scale = scoring.scale * units.q * units.k
    dout_unit = units.dout * options.boost(scoring)
    tile = KeyTile(inputs, scoring, span, k, v, scale, dout_unit * units.v, dout, lse, delta, q_rows, heads)

    FP8: tl.constexpr = scoring.fp8_units is not None
    grads = KeyGrads(
        blocks.empty_sum(SIZES.block_m, SIZES.block_qk, FP8), blocks.empty_sum(SIZES.block_m, SIZES.block_v, FP8)
    )
    grads = walk(_dkv_step, grads, tile, table, program, SIZES, SIZES.group, splits)
    blocks.add(dk, span, grads.dk.total * (grads.dk.unit * (scoring.scale * units.q))[:, None], SIZES.qk_dim, FRESH)
    blocks.add(dv, span, grads.dv.total * (grads.dv.unit * dout_unit)[:, None], SIZES.v_dim, FRESH)
