# mypy: ignore-errors
"""The kernels of sparse attention. `sparse/interface.py` explains their tensors.

Each query has its own keys. So a program takes one query, with the heads that share those keys as the rows of its
tile. Only `dense_sums` takes a tile of queries. Queries and results are contiguous.

A head size such as 576 is no power of two, so a head is held in two parts: a `MAIN` one, and the `REST`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .blocks import HIDDEN, LN_2, LOG2_E, finite


class Program(NamedTuple):
    cell: tl.tensor  # for each row of the tile: `query * HEADS + head`
    exists: tl.tensor
    kv_head: tl.tensor
    pairs_row: tl.tensor  # `query * CHOICES + choice`


@triton.jit
def _program(query, unit, part, S: tl.constexpr):
    """A *unit* is the `GROUP` heads that have both their key head and their pairs in common."""
    within = part * S.BLOCK_H + tl.arange(0, S.BLOCK_H)
    cell = query * S.HEADS + unit * S.GROUP + within
    pairs_row = query * S.CHOICES + unit * S.CHOICES // S.UNITS
    return Program(cell, within < S.GROUP, unit * S.KV_HEADS // S.UNITS, pairs_row)


@triton.jit
def _own_program(S: tl.constexpr):
    number = tl.program_id(0).to(tl.int64)
    return _program(number // (S.PARTS * S.UNITS), number // S.PARTS % S.UNITS, number % S.PARTS, S)


@triton.jit
def _key_rows(pairs, column, width):
    """-1 where there is no pair."""
    if pairs.dtype.element_ty == tl.uint8:
        rows = tl.where(tl.load(pairs + column, column < width, 0) != 0, column, -1)
    else:
        rows = tl.load(pairs + column, column < width, -1)
    return rows.to(tl.int64)


@triton.jit
def _load(rows, exists, FIRST: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr):
    """Some columns of the rows at these addresses, with zeros for what does not exist."""
    column = FIRST + tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + column, exists[:, None] & (column < DIM), 0.0)


@triton.jit
def _store(rows, exists, values, FIRST: tl.constexpr, DIM: tl.constexpr):
    column = FIRST + tl.arange(0, values.shape[1])[None, :]
    tl.store(rows[:, None] + column, values.to(rows.dtype.element_ty), exists[:, None] & (column < DIM))


@triton.jit
def _add(rows, exists, values, FIRST: tl.constexpr, DIM: tl.constexpr):
    column = FIRST + tl.arange(0, values.shape[1])[None, :]
    tl.atomic_add(rows[:, None] + column, values, exists[:, None] & (column < DIM), sem="relaxed")


@triton.jit
def _load_heads(rows, exists, S: tl.constexpr):
    main = _load(rows, exists, 0, S.MAIN, S.DIM)
    if S.REST:
        return main, _load(rows, exists, S.MAIN, S.REST, S.DIM)
    else:
        return main, main


@triton.jit
def _dot(a, b):
    return tl.dot(a.to(b.dtype), b)


@triton.jit
def _products(q, k, S: tl.constexpr):
    products = _dot(q[0], tl.trans(k[0]))
    if S.REST:
        products += _dot(q[1], tl.trans(k[1]))
    return products


@triton.jit
def _factors(kept, program, column, width, kept_scale):
    """Of dropout."""
    inside = program.exists[:, None] & (column < width)[None, :]
    return tl.where(tl.load(kept + program.cell[:, None] * width + column[None, :], inside, 0) != 0, kept_scale, 0.0)


@triton.jit(do_not_specialize=["width"])
def forward(q, k, v, pairs, kept, out, lse, k_strides, v_strides, width, scale, kept_scale, S: tl.constexpr):
    program = _own_program(S)
    own_q = _load_heads(q + program.cell * S.DIM, program.exists, S)
    top = tl.full([S.BLOCK_H], HIDDEN, tl.float32)
    total = tl.zeros([S.BLOCK_H], tl.float32)
    mixed = tl.zeros([S.BLOCK_H, S.BLOCK_V], tl.float32)
    for start in range(0, width, S.BLOCK_N):
        column = start + tl.arange(0, S.BLOCK_N)
        row = _key_rows(pairs + program.pairs_row * width, column, width)
        keys = _load_heads(k + row * k_strides[0] + program.kv_head * k_strides[1], row >= 0, S)
        scores = tl.where((row >= 0)[None, :], _products(own_q, keys, S) * (scale * LOG2_E), HIDDEN)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - finite(new_top)[:, None])
        decay = tl.exp2(top - finite(new_top))
        top, total = new_top, total * decay + tl.sum(weights, 1)
        if kept is not None:
            weights *= _factors(kept, program, column, width, kept_scale)
        if S.MAIN_IS_VALUE:
            values = keys[0]
        else:
            values = _load(v + row * v_strides[0] + program.kv_head * v_strides[1], row >= 0, 0, S.BLOCK_V, S.V_DIM)
        mixed = mixed * decay[:, None] + _dot(weights, values)
    total = tl.maximum(total, 1.0)  # it is less only without a key
    _store(out + program.cell * S.V_DIM, program.exists, mixed / total[:, None], 0, S.V_DIM)
    tl.store(lse + program.cell, (top + tl.log2(total)) * LN_2, program.exists)


@triton.jit(do_not_specialize=["width"])
def backward(
    q, k, v, pairs, kept, out, lse, dout, dq, dk, dv, k_strides, v_strides, width, scale, kept_scale, S: tl.constexpr
):
    """`dk` and `dv` have the strides of `k` and `v`."""
    program = _own_program(S)
    own_q = _load_heads(q + program.cell * S.DIM, program.exists, S)
    own_dout = _load(dout + program.cell * S.V_DIM, program.exists, 0, S.BLOCK_V, S.V_DIM)
    own_out = _load(out + program.cell * S.V_DIM, program.exists, 0, S.BLOCK_V, S.V_DIM)
    delta = tl.sum(own_dout.to(tl.float32) * own_out.to(tl.float32), 1)
    own_lse = finite(tl.load(lse + program.cell, program.exists, 0.0)) * LOG2_E
    dq_main = tl.zeros(own_q[0].shape, tl.float32)
    dq_rest = tl.zeros(own_q[1].shape, tl.float32)
    for start in range(0, width, S.BLOCK_N):
        column = start + tl.arange(0, S.BLOCK_N)
        row = _key_rows(pairs + program.pairs_row * width, column, width)
        k_offset = row * k_strides[0] + program.kv_head * k_strides[1]
        v_offset = row * v_strides[0] + program.kv_head * v_strides[1]
        keys = _load_heads(k + k_offset, row >= 0, S)
        values = keys[0] if S.MAIN_IS_VALUE else _load(v + v_offset, row >= 0, 0, S.BLOCK_V, S.V_DIM)
        is_pair = program.exists[:, None] & (row >= 0)[None, :]
        weights = tl.exp2(tl.where(is_pair, _products(own_q, keys, S) * (scale * LOG2_E) - own_lse[:, None], HIDDEN))
        dweights, applied = _dot(own_dout, tl.trans(values)), weights
        if kept is not None:
            factors = _factors(kept, program, column, width, kept_scale)
            dweights, applied = dweights * factors, weights * factors
        dscores = tl.where(is_pair, weights * (dweights - delta[:, None]) * scale, 0.0)

        dq_main += _dot(dscores, keys[0])
        dk_main, dvalues = _dot(tl.trans(dscores), own_q[0]), _dot(tl.trans(applied), own_dout)
        if S.MAIN_IS_VALUE:
            dk_main += dvalues
        else:
            _add(dv + v_offset, row >= 0, dvalues, 0, S.V_DIM)
        _add(dk + k_offset, row >= 0, dk_main, 0, S.DIM)
        if S.REST:
            dq_rest += _dot(dscores, keys[1])
            _add(dk + k_offset, row >= 0, _dot(tl.trans(dscores), own_q[1]), S.MAIN, S.DIM)
    _store(dq + program.cell * S.DIM, program.exists, dq_main, 0, S.DIM)
    if S.REST:
        _store(dq + program.cell * S.DIM, program.exists, dq_rest, S.MAIN, S.DIM)


@triton.jit
def _terms(products, numbers, scale, TERM: tl.constexpr):
    if TERM == "softmax":
        terms = tl.exp2((products * scale - numbers) * LOG2_E)
    elif TERM == "relu":
        terms = tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL) * numbers
    else:
        terms = products * numbers
    return terms


@triton.jit(do_not_specialize=["width"])
def listed_sums(q, k, pairs, numbers, sums, k_strides, width, scale, TERM: tl.constexpr, S: tl.constexpr):
    """A program takes a tile of one query's columns, and all heads of its choice."""
    number, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(width, S.BLOCK_N)
    pairs_row, column = number // tiles, number % tiles * S.BLOCK_N + tl.arange(0, S.BLOCK_N)
    row = _key_rows(pairs + pairs_row * width, column, width)
    total = tl.zeros([S.BLOCK_N], tl.float32)
    for step in range(S.UNITS // S.CHOICES):
        unit = pairs_row % S.CHOICES * (S.UNITS // S.CHOICES) + step
        keys = _load_heads(k + row * k_strides[0] + unit * S.KV_HEADS // S.UNITS * k_strides[1], row >= 0, S)
        for part in range(S.PARTS):
            program = _program(pairs_row // S.CHOICES, unit, part, S)
            products = _products(_load_heads(q + program.cell * S.DIM, program.exists, S), keys, S)
            terms = _terms(products, tl.load(numbers + program.cell, program.exists, 0.0)[:, None], scale, TERM)
            total += tl.sum(tl.where(program.exists[:, None], terms, 0.0), 0)
    tl.store(sums + pairs_row * width + column, tl.where(row >= 0, total, 0.0), column < width)


@triton.jit(do_not_specialize=["queries", "width"])
def dense_sums(q, k, pairs, numbers, sums, k_strides, queries, width, scale, TERM: tl.constexpr, S: tl.constexpr):
    """A program takes a tile of queries and keys, and all heads of its choice. It skips a tile without pairs."""
    number, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(width, S.BLOCK_N)
    column, choice = number % tiles * S.BLOCK_N + tl.arange(0, S.BLOCK_N), number // tiles % S.CHOICES
    query = number // (tiles * S.CHOICES) * S.BLOCK_H + tl.arange(0, S.BLOCK_H)
    place = (query[:, None] * S.CHOICES + choice) * width + column[None, :]
    inside = (query < queries)[:, None] & (column < width)[None, :]
    is_pair = tl.load(pairs + place, inside, 0) != 0
    total = tl.zeros([S.BLOCK_H, S.BLOCK_N], tl.float32)
    if tl.max(is_pair.to(tl.int32)) > 0:
        for step in range(S.UNITS // S.CHOICES):
            unit = choice * (S.UNITS // S.CHOICES) + step
            kv_head = unit * S.KV_HEADS // S.UNITS
            keys = _load_heads(k + column * k_strides[0] + kv_head * k_strides[1], column < width, S)
            for within in range(S.GROUP):
                cell = query * S.HEADS + unit * S.GROUP + within
                products = _products(_load_heads(q + cell * S.DIM, query < queries, S), keys, S)
                total += _terms(products, tl.load(numbers + cell, query < queries, 0.0)[:, None], scale, TERM)
    tl.store(sums + place, tl.where(is_pair, total, 0.0), inside)


@triton.jit(do_not_specialize=["width"])
def sums_backward(q, k, pairs, numbers, dsums, dq, dnumbers, dk, k_strides, width, TERM: tl.constexpr, S: tl.constexpr):
    """`dk` is contiguous."""
    program = _own_program(S)
    own_q = _load_heads(q + program.cell * S.DIM, program.exists, S)
    own_numbers = tl.load(numbers + program.cell, program.exists, 0.0)
    own_dnumbers = tl.zeros([S.BLOCK_H], tl.float32)
    dq_main = tl.zeros(own_q[0].shape, tl.float32)
    dq_rest = tl.zeros(own_q[1].shape, tl.float32)
    for start in range(0, width, S.BLOCK_N):
        column = start + tl.arange(0, S.BLOCK_N)
        row = _key_rows(pairs + program.pairs_row * width, column, width)
        keys = _load_heads(k + row * k_strides[0], row >= 0, S)
        products = _products(own_q, keys, S)
        counts = (row >= 0)[None, :]
        if TERM == "relu":
            counts &= products > 0
        own_dsums = tl.load(dsums + program.pairs_row * width + column, row >= 0, 0.0)[None, :]
        own_dnumbers += tl.sum(tl.where(counts, own_dsums * products, 0.0), 1)
        dproducts = tl.where(counts, own_dsums * own_numbers[:, None], 0.0)
        dq_main += _dot(dproducts, keys[0])
        _add(dk + row * S.DIM, row >= 0, _dot(tl.trans(dproducts), own_q[0]), 0, S.DIM)
        if S.REST:
            dq_rest += _dot(dproducts, keys[1])
            _add(dk + row * S.DIM, row >= 0, _dot(tl.trans(dproducts), own_q[1]), S.MAIN, S.DIM)
    tl.store(dnumbers + program.cell, own_dnumbers, program.exists)
    _store(dq + program.cell * S.DIM, program.exists, dq_main, 0, S.DIM)
    if S.REST:
        _store(dq + program.cell * S.DIM, program.exists, dq_rest, S.MAIN, S.DIM)
