# mypy: ignore-errors
"""A worker's tiles in registers: their layout, products, masks and the way out to global memory."""

from . import records
from .gluon import constexpr_function, gl, jit, tanh, warpgroup_mma

ROWS = gl.constexpr(records.WORKER_ROWS)
HIDDEN = gl.constexpr(float("-inf"))
LOG2_E = gl.constexpr(1.4426950408889634)
LN_2 = gl.constexpr(0.6931471805599453)


@constexpr_function
def layout(columns):
    """Of the result of a product."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@constexpr_function
def per_row(columns):
    return gl.SliceLayout(1, layout(columns))


@constexpr_function
def per_column(columns):
    return gl.SliceLayout(0, layout(columns))


@jit
def zeros(COLUMNS: gl.constexpr):
    return gl.zeros([ROWS, COLUMNS], gl.float32, layout(COLUMNS))


@jit
def scale_rows(tile, factors):
    return tile * gl.convert_layout(factors, per_row(tile.shape[1]))[:, None]


@jit
def as_operand(tile, DTYPE: gl.constexpr, RESULT_COLUMNS: gl.constexpr):
    """The left factor of a product. It stays in the same threads."""
    return gl.convert_layout(tile.to(DTYPE), gl.DotOperandLayout(0, layout(RESULT_COLUMNS), 2))


@jit
def start_product(a, b):
    """`a @ b`, to be awaited."""
    return warpgroup_mma(a, b, zeros(b.shape[1]), use_acc=False, is_async=True)


@jit
def start_dots(a, b, DIM: gl.constexpr):
    """`a @ b.T` for tiles in shared memory that hold zeros past `DIM` columns, to be awaited."""
    if DIM > 128 and DIM <= 192:
        first = start_product(a.slice(0, 128, 1), b.slice(0, 128, 1).permute((1, 0)))
        dots = warpgroup_mma(a.slice(128, 64, 1), b.slice(128, 64, 1).permute((1, 0)), first, is_async=True)
    else:
        dots = start_product(a, b.permute((1, 0)))
    return dots


@jit
def capped(dots, scale, SIZES: gl.constexpr):
    """Scores, short of the factor `scale.outer`."""
    if SIZES.softcap:
        dots = tanh(dots * scale.inner)
    return dots


@jit
def masked(scores, reach, start):
    """`scores` of the others from `start` on, with the pairs out of reach hidden.

    A thread holds the columns `8 * i + j + offset`, where `j` is 0 or 1 and only `offset` (0, 2, 4 or 6)
    depends on the thread. So it makes one word of bits per row and 32 columns, and tests constant bits.
    Comparing column numbers instead would keep a register for each.
    """
    COLUMNS: gl.constexpr = scores.shape[1]
    column = gl.arange(0, COLUMNS, per_column(COLUMNS))[None, :]
    word_start = start + (column & (~31 | 6))
    bit = column & (31 & ~6)
    low = gl.minimum(gl.maximum(reach.first[:, None] - word_start, 0), 32)
    high = gl.minimum(gl.maximum(reach.last[:, None] + 1 - word_start, low), 32)
    one = gl.full([ROWS, COLUMNS], 1, gl.int64, layout(COLUMNS))
    word = ((one << high) - (one << low)).to(gl.int32)
    return gl.where(word & (1 << bit) != 0, scores, HIDDEN)


@jit
def addresses(x, span, first_column, COLUMNS: gl.constexpr, DIM: gl.constexpr, LAYOUT: gl.constexpr):
    """Of a tile in a `Strided` tensor with dense columns, and which of them exist."""
    rows = span.start + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = first_column + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    corner = x.pointer + span.batch.to(gl.int64) * x.batch_stride + span.head.to(gl.int64) * x.head_stride
    return corner + rows.to(gl.int64) * x.row_stride + columns, (rows < span.stop) & (columns < DIM)


@jit
def load(x, span, COLUMNS: gl.constexpr, DIM: gl.constexpr):
    places, exists = addresses(x, span, 0, COLUMNS, DIM, layout(COLUMNS))
    return gl.load(places, exists, 0.0)


@jit
def store(x, span, first_column, tile, SIZES: gl.constexpr, DIM: gl.constexpr):
    tile = tile.to(x.pointer.dtype.element_ty)
    if tile.dtype != gl.float32 and SIZES.block_qk * SIZES.stages <= 256:
        # Through shared memory, where there is room, so that a thread writes 16 bytes at a time and not 4.
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
        tile = gl.convert_layout(tile, LAYOUT)
    else:
        LAYOUT: gl.constexpr = layout(tile.shape[1])
    places, exists = addresses(x, span, first_column, tile.shape[1], DIM, LAYOUT)
    gl.store(places, tile, exists)


@jit
def add(x, span, first_column, tile, DIM: gl.constexpr):
    """To an fp32 tensor. An atomic addition does not wait for a load."""
    places, exists = addresses(x, span, first_column, tile.shape[1], DIM, layout(tile.shape[1]))
    gl.atomic_add(places, tile, exists, sem="relaxed")
