# mypy: ignore-errors
"""The three kernels: forward, `dq`, and `dk` with `dv`.

Backward recomputes the scores once per kernel, so that every program sums into rows of its own. It is
deterministic, but for a bias's gradient. `lse`, its gradient and `delta` are
contiguous `[batch, rows, heads]`. `FRESH` says that a result holds nothing yet, and need not be read.
"""

import triton
import triton.language as tl

from . import blocks
from .blocks import FP8_TOP, HIDDEN, LN_2, LOG2_E

_LENGTHS = ["count", "q_rows", "k_rows"]


@triton.jit(do_not_specialize=_LENGTHS)
def forward(
    programs, entries, count, q_rows, k_rows, heads, settings, q, k, v, out, lse, max_logit,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr, STEP: tl.constexpr, FRESH: tl.constexpr,
):  # fmt: skip
    head, batch, top, first, last = blocks.program(programs, count)
    rows = top + tl.arange(0, HEIGHT)
    safe_rows = tl.minimum(rows, q_rows - 1)[:, None]
    tile_q = blocks.load(q, batch, head, top, q_rows, HEIGHT, DIM, WIDTH, True)
    unit_q, unit_k, unit_v, _unit_dout = blocks.units(settings)
    scale = settings[0] * unit_q * unit_k
    largest = tl.full([HEIGHT], HIDDEN, tl.float32)
    total = tl.zeros([HEIGHT], tl.float32)
    result = tl.zeros([HEIGHT, V_WIDTH], tl.float32)
    for index in range(first, last):
        band, core_start, core_stop = blocks.entry(entries, index)
        for EDGE in tl.static_range(2):
            for number in range(blocks.step_count(band, core_start, core_stop, STEP, EDGE)):
                start = blocks.step_start(number, band, core_start, core_stop, STEP, EDGE)
                keys = start + tl.arange(0, STEP)
                safe_keys = tl.minimum(keys, k_rows - 1)[None, :]
                tile_k = blocks.load(k, batch, head // GROUP, start, band[3], STEP, DIM, WIDTH, EDGE)
                tile_v = blocks.load(v, batch, head // GROUP, start, band[3], STEP, V_DIM, V_WIDTH, EDGE)
                scores, _ = blocks.scores(
                    blocks.dot(tile_q, tile_k.T, None), scale, settings, batch, head, safe_rows, safe_keys
                )
                if EDGE:
                    scores = tl.where(blocks.inside(band, rows, keys), scores, HIDDEN)
                raised = tl.maximum(largest, tl.max(scores, 1))
                weights = tl.exp2(scores - blocks.finite(raised)[:, None])
                fade = tl.exp2(largest - blocks.finite(raised))
                largest, total = raised, total * fade + tl.sum(weights, 1)
                if settings[6] is not None:
                    weights = tl.where(blocks.kept(settings, batch, head, safe_rows, safe_keys), weights, 0.0)
                if settings[7] is not None:
                    weights = (weights * FP8_TOP).to(tile_v.dtype)
                result = blocks.dot(weights, tile_v, result * fade[:, None])

    at, valid = (batch * q_rows + rows) * heads + head, rows < q_rows
    if max_logit is not None:
        tl.store(max_logit + at, largest * LN_2, valid)
    # What earlier rounds found joins as one more key, whose score is their lse and whose value their out.
    earlier = tl.load(lse + at, valid, HIDDEN) * LOG2_E
    joint = blocks.finite(tl.maximum(largest, earlier))
    ours, theirs = tl.exp2(largest - joint), tl.exp2(earlier - joint)
    total = total * ours + theirs
    inverse = 1 / tl.where(total > 0, total, 1.0)
    if settings[7] is not None:
        unit_v /= FP8_TOP
    result *= (ours * inverse * (unit_v * blocks.boost(settings)))[:, None]
    if not FRESH:
        result += blocks.load(out, batch, head, top, q_rows, HEIGHT, V_DIM, V_WIDTH, True) * (theirs * inverse)[:, None]
    blocks.store(out, result, batch, head, top, q_rows, HEIGHT, V_DIM, V_WIDTH)
    tl.store(lse + at, tl.where(total == 0, HIDDEN, (joint - tl.log2(inverse)) * LN_2), valid)


@triton.jit(do_not_specialize=_LENGTHS)
def backward_dq(
    programs, entries, count, q_rows, k_rows, heads, settings, q, k, v, dout, lse, delta, out, dlse, dq, dbias,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr, STEP: tl.constexpr, FRESH: tl.constexpr,
):  # fmt: skip
    """It also leaves `delta = dout . out - dlse` of its rows for `backward_dkv`."""
    head, batch, top, first, last = blocks.program(programs, count)
    rows = top + tl.arange(0, HEIGHT)
    safe_rows, at, valid = tl.minimum(rows, q_rows - 1)[:, None], (batch * q_rows + rows) * heads + head, rows < q_rows
    tile_q = blocks.load(q, batch, head, top, q_rows, HEIGHT, DIM, WIDTH, True)
    tile_dout = blocks.load(dout, batch, head, top, q_rows, HEIGHT, V_DIM, V_WIDTH, True)
    tile_out = blocks.load(out, batch, head, top, q_rows, HEIGHT, V_DIM, V_WIDTH, True)
    unit_q, unit_k, unit_v, unit_dout = blocks.units(settings)
    scale = settings[0] * unit_q * unit_k
    unit, unit_dweights = blocks.first_unit(HEIGHT, settings), unit_dout * unit_v * blocks.boost(settings)
    row_delta = tl.sum(tile_dout.to(tl.float32) * tile_out.to(tl.float32), 1) * unit_dout
    if dlse is not None:
        row_delta -= tl.load(dlse + at, valid, 0.0)
    tl.store(delta + at, row_delta, valid)
    row_lse = blocks.finite(tl.load(lse + at, valid, 0.0) * LOG2_E)
    result = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for index in range(first, last):
        band, core_start, core_stop = blocks.entry(entries, index)
        for EDGE in tl.static_range(2):
            for number in range(blocks.step_count(band, core_start, core_stop, STEP, EDGE)):
                start = blocks.step_start(number, band, core_start, core_stop, STEP, EDGE)
                keys = start + tl.arange(0, STEP)
                safe_keys = tl.minimum(keys, k_rows - 1)[None, :]
                tile_k = blocks.load(k, batch, head // GROUP, start, band[3], STEP, DIM, WIDTH, EDGE)
                tile_v = blocks.load(v, batch, head // GROUP, start, band[3], STEP, V_DIM, V_WIDTH, EDGE)
                scores, slope = blocks.scores(
                    blocks.dot(tile_q, tile_k.T, None), scale, settings, batch, head, safe_rows, safe_keys
                )
                dweights = blocks.dot(tile_dout, tile_v.T, None) * unit_dweights
                if settings[6] is not None:
                    dweights = tl.where(blocks.kept(settings, batch, head, safe_rows, safe_keys), dweights, 0.0)
                dscores = tl.exp2(scores - row_lse[:, None]) * (dweights - row_delta[:, None])
                if dbias is not None:
                    place = blocks.dense_addresses(dbias[0], dbias, settings[2], batch, head, safe_rows, safe_keys)
                    tl.atomic_add(place, dscores, blocks.inside(band, rows, keys), sem="relaxed")
                dscores *= slope
                if EDGE:
                    dscores = tl.where(blocks.inside(band, rows, keys), dscores, 0.0)  # padding may hold NaN
                result, unit = blocks.accumulate(dscores, tile_k, result, unit, tile_dout.dtype)
    result *= (unit * (settings[0] * unit_k))[:, None]
    blocks.add(dq, result, batch, head, top, q_rows, HEIGHT, DIM, WIDTH, FRESH)


@triton.jit(do_not_specialize=_LENGTHS)
def backward_dkv(
    programs, entries, count, q_rows, k_rows, heads, settings, q, k, v, dout, lse, delta, dk, dv,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr, STEP: tl.constexpr, FRESH: tl.constexpr,
):  # fmt: skip
    """A program owns keys and steps over queries, so its tiles are `[keys, queries]`."""
    kv_head, batch, top, first, last = blocks.program(programs, count)
    keys = top + tl.arange(0, HEIGHT)
    safe_keys = tl.minimum(keys, k_rows - 1)[:, None]
    tile_k = blocks.load(k, batch, kv_head, top, k_rows, HEIGHT, DIM, WIDTH, True)
    tile_v = blocks.load(v, batch, kv_head, top, k_rows, HEIGHT, V_DIM, V_WIDTH, True)
    result_k = tl.zeros([HEIGHT, WIDTH], tl.float32)
    result_v = tl.zeros([HEIGHT, V_WIDTH], tl.float32)
    unit_q, unit_k, unit_v, unit_dout = blocks.units(settings)
    scale = settings[0] * unit_q * unit_k
    unit_dweights = unit_dout * unit_v * blocks.boost(settings)
    unit_dk, unit_dv = blocks.first_unit(HEIGHT, settings), blocks.first_unit(HEIGHT, settings)
    for turn in range(first * GROUP, last * GROUP):
        band, core_start, core_stop = blocks.entry(entries, turn // GROUP)
        head = kv_head * GROUP + turn % GROUP
        for EDGE in tl.static_range(2):
            for number in range(blocks.step_count(band, core_start, core_stop, STEP, EDGE)):
                start = blocks.step_start(number, band, core_start, core_stop, STEP, EDGE)
                rows = start + tl.arange(0, STEP)
                safe_rows = tl.minimum(rows, band[3] - 1)
                at = (batch * q_rows + safe_rows) * heads + head
                tile_q = blocks.load(q, batch, head, start, band[3], STEP, DIM, WIDTH, EDGE)
                tile_dout = blocks.load(dout, batch, head, start, band[3], STEP, V_DIM, V_WIDTH, EDGE)
                products = blocks.dot(tile_k, tile_q.T, None)
                scores, slope = blocks.scores(products, scale, settings, batch, head, safe_rows[None, :], safe_keys)
                weights = tl.exp2(scores - blocks.finite(tl.load(lse + at) * LOG2_E)[None, :])
                if EDGE:
                    weights = tl.where(blocks.inside(band, keys, rows), weights, 0.0)
                dweights, applied = blocks.dot(tile_v, tile_dout.T, None) * unit_dweights, weights
                if settings[6] is not None:
                    kept = blocks.kept(settings, batch, head, safe_rows[None, :], safe_keys)
                    dweights, applied = tl.where(kept, dweights, 0.0), tl.where(kept, weights, 0.0)
                result_v, unit_dv = blocks.accumulate(applied, tile_dout, result_v, unit_dv, tile_q.dtype)
                dscores = weights * (dweights - tl.load(delta + at)[None, :]) * slope
                if EDGE:
                    dscores = tl.where(blocks.inside(band, keys, rows), dscores, 0.0)  # padding may hold NaN
                result_k, unit_dk = blocks.accumulate(dscores, tile_q, result_k, unit_dk, tile_dout.dtype)
    result_k *= (unit_dk * (settings[0] * unit_q))[:, None]
    result_v *= (unit_dv * (unit_dout * blocks.boost(settings)))[:, None]
    blocks.add(dk, result_k, batch, kv_head, top, k_rows, HEIGHT, DIM, WIDTH, FRESH)
    blocks.add(dv, result_v, batch, kv_head, top, k_rows, HEIGHT, V_DIM, V_WIDTH, FRESH)
