# mypy: ignore-errors
"""The score options on one tile, from a `records.Options`. Scores are in base 2 throughout."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..scores import LEAST_BIAS as LEAST_BIAS_BY_DTYPE
from .blocks import HIDDEN, LOG2_E, reveal

LEAST_BIAS = tl.constexpr(LEAST_BIAS_BY_DTYPE[torch.float32])


class Pairs(NamedTuple):
    """The pairs of a tile. `queries` and `keys` are a column and a row, in either order, clamped to their buffers."""

    batch: tl.tensor
    head: tl.tensor
    queries: tl.tensor
    keys: tl.tensor


class Units(NamedTuple):
    """What a stored 1 stands for. Without FP8, that is 1."""

    q: tl.tensor
    k: tl.tensor
    v: tl.tensor
    dout: tl.tensor


@triton.jit
def units(options):
    stored = options.fp8_units
    if stored is None:
        result = Units(1.0, 1.0, 1.0, 1.0)
    else:
        result = Units(tl.load(stored), tl.load(stored + 1), tl.load(stored + 2), tl.load(stored + 3))
    return result


@triton.jit
def addresses(option, options, pairs):
    """Of the pairs in a `records.PerPair`."""
    rows = pairs.queries
    if option.row_of_query is not None:
        rows = tl.load(option.row_of_query + rows)
    offset = pairs.batch * reveal(option.batch_stride) + pairs.head * reveal(option.head_stride)
    offset += rows.to(tl.int64) * reveal(option.row_stride)
    return option.pointer + offset + tl.load(options.key_positions + pairs.keys) * reveal(option.key_stride)


@triton.jit
def _tanh(x):
    """Through an exponential that cannot overflow, and through its series where that would cancel."""
    fall = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315))))
    return tl.where(tl.abs(x) < 0.2, series, tl.where(x < 0, fall - 1, 1 - fall) / (1 + fall))


@triton.jit
def _alibi_penalty(options, pairs):
    alibi = options.alibi
    origin = tl.load(options.query_positions + pairs.queries)
    if alibi.diagonal is not None:
        origin = tl.load(alibi.diagonal + pairs.batch * reveal(alibi.diagonal_stride) + origin)
    distance = tl.abs(tl.load(options.key_positions + pairs.keys).to(tl.int32) - origin.to(tl.int32))
    slope = tl.load(alibi.slopes + pairs.batch * reveal(alibi.batch_stride) + pairs.head * reveal(alibi.head_stride))
    return distance.to(tl.float32) * (slope.to(tl.float32) * LOG2_E)


@triton.jit
def scores(products, scale, options, pairs):
    """The scores from `q . k`, and the derivative of the cap."""
    if options.softcap is None:
        values = products * (scale * LOG2_E)
        cap_slope = 1.0
    else:
        tanh = _tanh(products * (scale / options.softcap))
        values = tanh * (options.softcap * LOG2_E)
        cap_slope = 1 - tanh * tanh
    if options.alibi.slopes is not None:
        values -= _alibi_penalty(options, pairs)
    if options.bias.pointer is not None:
        bias = tl.load(addresses(options.bias, options, pairs)).to(tl.float32)
        values = tl.where(bias < LEAST_BIAS, HIDDEN, values + bias * LOG2_E)
    if options.visible.pointer is not None:
        values = tl.where(tl.load(addresses(options.visible, options, pairs)) != 0, values, HIDDEN)
    return values, cap_slope


@triton.jit
def _scramble(x):
    x *= 0x7FEB352D
    return (x ^ (x >> 15)) * 0x846CA68B


@triton.jit
def _absorb(state, index):
    x = state + index.to(tl.uint32)
    x = _scramble(x ^ (x >> 16))
    return x ^ (x >> 16)


@triton.jit
def kept(options, pairs):
    """Which weights survive dropout, by the hash of `cpattn_kernels.dropout`."""
    seed = tl.load(options.dropout.seed)
    state = _absorb(_absorb(tl.full([], 1, tl.uint32), seed), seed >> 32)
    of_head = _absorb(_absorb(state, pairs.batch), pairs.head + reveal(options.dropout.first_head))
    of_query = _absorb(of_head, tl.load(options.query_positions + pairs.queries))
    of_key = _absorb(state ^ 0xFFFFFFFF, tl.load(options.key_positions + pairs.keys))
    return _scramble(of_query ^ of_key).to(tl.int32, bitcast=True) >= options.dropout.threshold


@triton.jit
def boost(options):
    """The factor on the weights that survive dropout."""
    return 1.0 if options.dropout is None else options.dropout.boost
