# mypy: ignore-errors
"""Device functions that the kernels share: walking the tile table, loads and stores, and the score options.

A strided tensor is the tuple `(pointer, batch stride, row stride, head stride)`. A tile's offset is 64-bit,
since a long fused QKV buffer has more than 2**31 elements; those within a tile are 32-bit, to spare registers.
Scores are in base 2 throughout.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
FP8_TOP = tl.constexpr(256.0)  # where the largest weight of a row is stored
HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def program(programs, count):
    """This program's head, batch row, first row and range of entries. Neighbours share a head's keys in cache."""
    record = programs + (tl.program_id(0) % count) * 4
    head = (tl.program_id(0) // count).to(tl.int64)
    return head, tl.load(record).to(tl.int64), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)


@triton.jit
def entry(entries, index):
    at = entries + index * 8
    band = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)
    return band, tl.load(at + 6), tl.load(at + 7)


@triton.jit
def step_count(band, core_start, core_stop, STEP: tl.constexpr, EDGE: tl.constexpr):
    count = core_stop - core_start
    if EDGE:
        count = tl.cdiv(band[3] - band[2], STEP) - count
    return count


@triton.jit
def step_start(number, band, core_start, core_stop, STEP: tl.constexpr, EDGE: tl.constexpr):
    """Where a step of the core begins, or a step of the two edges around it."""
    index = number + (tl.where(number >= core_start, core_stop - core_start, 0) if EDGE else core_start)
    return band[2] + index * STEP


@triton.jit
def inside(band, own, others):
    """`[own, others]`: which pairs the band shows."""
    ahead = others[None, :] - own[:, None]
    rectangle = ((own >= band[0]) & (own < band[1]))[:, None] & (others < band[3])[None, :]
    return rectangle & (ahead >= band[4]) & (ahead <= band[5])


@triton.jit
def addresses(x, batch, head, start, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    corner = x[0] + batch * x[1] + head * x[3] + start.to(tl.int64) * x[2]
    return corner + (tl.arange(0, ROWS)[:, None] * x[2] + tl.arange(0, WIDTH)[None, :])


@triton.jit
def within(start, stop, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    return (start + tl.arange(0, ROWS) < stop)[:, None] & (tl.arange(0, WIDTH) < DIM)[None, :]


@triton.jit
def load(x, batch, head, start, stop, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr):
    """`[ROWS, WIDTH]`, with zeros past `DIM` columns and, on an edge, past row `stop`."""
    where = addresses(x, batch, head, start, ROWS, WIDTH)
    if EDGE or DIM < WIDTH:
        valid = within(start, stop, ROWS, DIM, WIDTH)
        values = tl.load(where, valid, 0.0)
    else:
        values = tl.load(where)
    return values


@triton.jit
def store(x, values, batch, head, start, stop, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    valid = within(start, stop, ROWS, DIM, WIDTH)
    tl.store(addresses(x, batch, head, start, ROWS, WIDTH), values.to(x[0].dtype.element_ty), valid)


@triton.jit
def add(
    x, values, batch, head, start, stop, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, FRESH: tl.constexpr
):
    if FRESH:
        store(x, values, batch, head, start, stop, ROWS, DIM, WIDTH)
    else:
        # No other program writes these rows, so this is deterministic. It spares the registers of a load.
        valid = within(start, stop, ROWS, DIM, WIDTH)
        tl.atomic_add(addresses(x, batch, head, start, ROWS, WIDTH), values, valid, sem="relaxed")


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


@triton.jit
def accumulate(a, b, total, unit, FORMAT: tl.constexpr):
    """`total + a @ b`. Under FP8 each row of `a` and `total` counts in a `unit` that grows to fit `a`."""
    if b.dtype.is_fp8():
        raised = tl.maximum(unit, tl.max(tl.abs(a), 1) * (1 / FP8_TOP))
        total = dot((a * (1 / raised)[:, None]).to(FORMAT), b, total * (unit / raised)[:, None])
        unit = raised
    else:
        total = dot(a, b, total)
    return total, unit


@triton.jit
def first_unit(ROWS: tl.constexpr, settings):
    return tl.full([ROWS], 1.0 if settings[7] is None else 1e-30, tl.float32)


@triton.jit
def units(settings):
    """What a stored 1 stands for in q, k, v and dout."""
    if settings[7] is None:
        result = 1.0, 1.0, 1.0, 1.0
    else:
        result = tl.load(settings[7]), tl.load(settings[7] + 1), tl.load(settings[7] + 2), tl.load(settings[7] + 3)
    return result


@triton.jit
def finite(x):
    """A stand-in for the maximum of a row that sees nothing, so that its weights are 0 and not NaN."""
    return tl.where(x == HIDDEN, 0.0, x)


# The options take `rows` and `keys` as a column and a row, in either order, and so serve `dkv` too. Both
# are clamped to their buffers. `settings` is the tuple that `backends/triton.py` builds.


@triton.jit
def dense_addresses(base, option, positions, batch, head, rows, keys):
    # The strides come as `2 * stride + 3`, a form that Triton never compiles a special case for.
    if option[1] is not None:
        rows = tl.load(option[1] + rows)
    offset = batch * ((option[2] - 3) // 2) + rows.to(tl.int64) * ((option[3] - 3) // 2) + head * ((option[4] - 3) // 2)
    return base + offset + tl.load(positions[1] + keys) * ((option[5] - 3) // 2)


@triton.jit
def scores(products, scale, settings, batch, head, rows, keys):
    """The scores from `q . k`, and the derivative of the cap."""
    softcap, positions, alibi, bias, visible = settings[1], settings[2], settings[3], settings[4], settings[5]
    if softcap is None:
        values = products * (scale * LOG2_E)
        slope = 1.0
    else:
        # tanh through an exponential that cannot overflow, and through its series where that would cancel.
        x = products * (scale / softcap)
        fall = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
        series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315))))
        tanh = tl.where(tl.abs(x) < 0.2, series, tl.where(x < 0, fall - 1, 1 - fall) / (1 + fall))
        values = tanh * (softcap * LOG2_E)
        slope = 1 - tanh * tanh
    if alibi is not None:
        origin = tl.load(positions[0] + rows)
        if alibi[3] is not None:
            origin = tl.load(alibi[3] + batch * ((alibi[4] - 3) // 2) + origin)
        distance = tl.abs(tl.load(positions[1] + keys).to(tl.int32) - origin.to(tl.int32)).to(tl.float32)
        values -= distance * (tl.load(alibi[0] + batch * alibi[1] + head * alibi[2]).to(tl.float32) * LOG2_E)
    if bias is not None:
        values += tl.load(dense_addresses(bias[0], bias, positions, batch, head, rows, keys)).to(tl.float32) * LOG2_E
    if visible is not None:
        values = tl.where(
            tl.load(dense_addresses(visible[0], visible, positions, batch, head, rows, keys)) != 0, values, HIDDEN
        )
    return values, slope


@triton.jit
def scramble(x):
    x *= 0x7FEB352D
    return (x ^ (x >> 15)) * 0x846CA68B


@triton.jit
def absorb(state, index):
    x = state + index.to(tl.uint32)
    x = scramble(x ^ (x >> 16))
    return x ^ (x >> 16)


@triton.jit
def kept(settings, batch, head, rows, keys):
    """Which weights survive dropout, by the hash of `cpattn_kernels.dropout`."""
    positions, dropout = settings[2], settings[6]
    seed = tl.load(dropout[0])
    state = absorb(absorb(tl.full([], 1, tl.uint32), seed), seed >> 32)
    row = absorb(absorb(absorb(state, batch), head + (dropout[1] - 3) // 2), tl.load(positions[0] + rows))
    draw = scramble(row ^ absorb(state ^ 0xFFFFFFFF, tl.load(positions[1] + keys)))
    return draw.to(tl.int32, bitcast=True) >= dropout[2]


@triton.jit
def boost(settings):
    """The factor on the weights that survive dropout."""
    return 1.0 if settings[6] is None else settings[6][3]
