# mypy: ignore-errors
"""Rings of buffers in shared memory, which one partition of warps fills and others read.

Both sides count their uses of a ring. Use `n` takes slot `n % stages`, in lap `n // stages`:

    writer    claim: wait for empty[slot]  ->  write  ->  arrive at full[slot]
    readers   take:  wait for full[slot]   ->  read   ->  release: arrive at empty[slot]

A barrier completes one phase per lap, and a wait names the parity of the phase that it waits for. On a
new barrier, a wait for parity 1 passes at once. That is how the writer gets through its first lap.
"""

from typing import NamedTuple

from .gluon import bits, constexpr_function, gl, jit, mbarrier, tma_load


class Ring(NamedTuple):
    buffers: object  # `[stages, rows, columns]`
    full: object
    empty: object


class Span(NamedTuple):
    """The rows `start:stop` of one head of one batch row. A tile holds the first of them."""

    batch: object
    head: object
    start: object
    stop: object


@constexpr_function
def tile_layout(columns, element_bits):
    """The layout that TMA and the tensor cores agree on."""
    swizzle = min(128, columns * element_bits // 8)
    return gl.NVMMASharedLayout(swizzle_byte_width=swizzle, element_bitwidth=element_bits, rank=2)


@jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(made.index(i), count=ARRIVALS)
    return made


@jit
def new_ring(tensor, STAGES: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr):
    """For the tiles of a TMA descriptor."""
    ROWS: gl.constexpr = tensor.block_type.shape[3]
    COLUMNS: gl.constexpr = tensor.block_type.shape[4]
    LAYOUT: gl.constexpr = tile_layout(COLUMNS, bits(tensor.dtype))
    buffers = gl.allocate_shared_memory(tensor.dtype, [STAGES, ROWS, COLUMNS], LAYOUT)
    return Ring(buffers, barriers(STAGES, WRITERS), barriers(STAGES, READERS))


@jit
def _unsigned(use):
    """Its remainders take fewer instructions."""
    return gl.to_tensor(use).to(gl.uint32)


@jit
def slot(ring, use):
    return (_unsigned(use) % ring.buffers.shape[0]).to(gl.int32)


@jit
def _lap_parity(ring, use):
    return (_unsigned(use) // ring.buffers.shape[0] & 1).to(gl.int32)


@jit
def claim(ring, use):
    """The buffer, once the readers of the lap before have released it."""
    mbarrier.wait(ring.empty.index(slot(ring, use)), _lap_parity(ring, use) ^ 1)
    return ring.buffers.index(slot(ring, use))


@jit
def publish(ring, use):
    mbarrier.arrive(ring.full.index(slot(ring, use)))


@jit
def take(ring, use):
    """The buffer, once it is full."""
    mbarrier.wait(ring.full.index(slot(ring, use)), _lap_parity(ring, use))
    return ring.buffers.index(slot(ring, use))


@jit
def release(ring, use):
    mbarrier.arrive(ring.empty.index(slot(ring, use)))


@jit
def coordinates(tensor, span, column):
    """Of a tile that ends with its span. `records.Tiles` explains the axes."""
    ROWS: gl.constexpr = tensor.block_type.shape[3]
    wanted = gl.minimum(gl.maximum(span.stop - span.start, 0), ROWS)
    return span.batch, span.head, span.start + wanted, ROWS - wanted, column


@jit
def fill(ring, use, tensor, span):
    """Start to load a tile. TMA publishes it when the last byte has landed."""
    buffer = claim(ring, use)
    full = ring.full.index(slot(ring, use))
    mbarrier.expect(full, tensor.block_type.nbytes)
    tma_load(tensor, coordinates(tensor, span, 0), full, buffer)
