# mypy: ignore-errors
"""Backward. A program owns the keys of one tile and one key head, and walks over the queries that see them.

With `P` the weights and `delta = dout . out - dlse`, a step makes five products. Its tiles are `[keys, queries]`:

    P  = exp(k @ q.T - lse)                dv += P @ dout
    dS = P * (v @ dout.T - delta)          dk += dS @ q * scale
                                           dq += dS.T @ k * scale

`dk` and `dv` stay in registers. Many programs add to each row of `dq`, so it is not deterministic.

    loader --k, v, then a ring of q, dout, lse, delta--> worker 0 --left half of dq---> sender --> dq
                                                            ^ dS
                                                            v
                                                  ------> worker 1 --right half of dq--> sender --> dq

Up to a head size of 128, a tile has 128 keys and each worker owns 64 of them. The workers exchange `dS`,
and each computes half the columns of `dq`.

Wider heads leave registers for half as much. A tile then has 64 keys, and each worker takes 32 of a step's
queries. They exchange `P` and `dS`, and each computes half the columns of all three gradients. Shared
memory is full by then, so they add `dq` straight from their registers.
"""

from typing import NamedTuple

from . import registers, rings
from .gluon import (
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    sync_warps,
    tma_add,
    tma_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from .registers import HIDDEN, ROWS
from .rings import Ring, Span
from .schedule import Schedule, job_at, read_reach, read_walk, step_start


class Statistics(NamedTuple):
    """`lse` in base 2 and `delta`: `[batch, heads, q_rows]` in global memory, or one step's in shared memory."""

    lse: object
    delta: object


class Shared(NamedTuple):
    k: Ring
    v: Ring
    q: Ring  # the statistics travel with it
    dout: Ring
    statistics: Statistics
    # The exchange has two slots and no `empty` barrier. A worker that finds one step's slot full knows that
    # the other worker has finished with the step before.
    dscores: object
    weights: object  # for wide heads
    exchanged: object
    dq: tuple  # a ring of one buffer for each worker; for narrow heads


class Sums(NamedTuple):
    dk: object
    dv: object


class Results(NamedTuple):
    dq: tuple  # for wide heads
    dk: tuple
    dv: tuple


class Step(NamedTuple):
    use: object  # of the rings of queries
    queries: Span
    reach: tuple


class Turns(NamedTuple):
    """A program walks each entry once for each query head. These are the walks that one block makes."""

    first: object
    end: object
    stride: object


@jit
def _own_job(schedule, SIZES: gl.constexpr):
    """And this block's turns. Where the grid has several blocks for each job, they share its query heads."""
    splits = gl.num_programs(0) // (schedule.program_count * schedule.heads)
    job = job_at(schedule, gl.program_id(0) // splits)
    return job, Turns(job.first_entry * SIZES.group + gl.program_id(0) % splits, job.end_entry * SIZES.group, splits)


@jit
def _query_span(job, turn, walk, step, SIZES: gl.constexpr):
    head = job.head * SIZES.group + turn % SIZES.group
    return Span(job.batch, head, step_start(walk, step, SIZES.block_n), walk.stop)


@jit
def _loader(schedule, shared, q, k, v, dout, statistics, q_rows, SIZES: gl.constexpr):
    job, turns = _own_job(schedule, SIZES)
    keys = Span(job.batch, job.head, job.start, job.stop)
    rings.fill(shared.k, 0, k, keys)
    rings.fill(shared.v, 0, v, keys)
    use = 0
    for turn in range(turns.first, turns.end, turns.stride):
        walk = read_walk(schedule, turn // SIZES.group, SIZES.block_n)
        for step in range(walk.steps):
            span = _query_span(job, turn, walk, step, SIZES)
            rows = span.start + gl.arange(0, SIZES.block_n, gl.BlockedLayout([1], [32], [1], [0]))
            index = (span.batch * schedule.heads * SIZES.group + span.head).to(gl.int64) * q_rows + rows
            lse = gl.load(statistics.lse + index, rows < span.stop, -HIDDEN)
            delta = gl.load(statistics.delta + index, rows < span.stop, 0.0)
            rings.fill(shared.q, use, q, span)
            shared.statistics.lse.index(rings.slot(shared.q, use)).store(lse)
            shared.statistics.delta.index(rings.slot(shared.q, use)).store(delta)
            sync_warps()
            rings.publish(shared.q, use)
            rings.fill(shared.dout, use, dout, span)
            use += 1


@jit
def _sender(schedule, shared, dq, SIZES: gl.constexpr):
    job, turns = _own_job(schedule, SIZES)
    use = 0
    for turn in range(turns.first, turns.end, turns.stride):
        walk = read_walk(schedule, turn // SIZES.group, SIZES.block_n)
        for step in range(walk.steps):
            span = _query_span(job, turn, walk, step, SIZES)
            for worker in gl.static_range(2):
                part = rings.take(shared.dq[worker], use)
                tma_add(dq, rings.coordinates(dq, span, worker * SIZES.block_qk // 2), part)
            for worker in gl.static_range(2):
                tma_wait(1 - worker)  # all but that many additions have read their buffer
                rings.release(shared.dq[worker], use)
            use += 1


@jit
def _score_gradients(k, v, shared, step, scale, FIRST_QUERY: gl.constexpr, QUERIES: gl.constexpr, SIZES: gl.constexpr):
    """`P` and `dS` for 64 keys and some of a step's queries."""
    PER_COLUMN: gl.constexpr = registers.per_column(QUERIES)
    slot = rings.slot(shared.q, step.use)
    q = rings.take(shared.q, step.use).slice(FIRST_QUERY, QUERIES)
    dots = registers.start_dots(k, q, SIZES.qk_dim)
    dout = rings.take(shared.dout, step.use).slice(FIRST_QUERY, QUERIES)
    dweights = registers.start_product(v, dout.permute((1, 0)))
    lse = shared.statistics.lse.index(slot).slice(FIRST_QUERY, QUERIES).load(PER_COLUMN)

    capped = registers.capped(warpgroup_mma_wait(1, deps=[dots]), scale, SIZES)
    scores = capped
    if step.reach is not None:
        scores = registers.masked(scores, step.reach, step.queries.start + FIRST_QUERY)
    weights = gl.exp2(scores * scale.outer - lse[None, :])
    delta = shared.statistics.delta.index(slot).slice(FIRST_QUERY, QUERIES).load(PER_COLUMN)

    dscores = weights * (warpgroup_mma_wait(0, deps=[dweights]) - delta[None, :])
    if SIZES.softcap:
        dscores *= 1 - capped * capped
    return weights.to(k.dtype), dscores.to(k.dtype)


@jit
def _exchange(shared, use):
    """Wait until both workers have stored their halves."""
    fence_async_shared()
    sync_warps()
    mbarrier.arrive(shared.exchanged.index(use & 1))
    mbarrier.wait(shared.exchanged.index(use & 1), use >> 1 & 1)


@jit
def _resident(ring, step):
    """The tile of keys or values. Its index is 0, but seems to change with the step.

    Otherwise the compiler works out the addresses of all its parts before the loop, and spills them.
    """
    return ring.buffers.index(step.use >> 31)


@jit
def _columns(tile, WORKER: gl.constexpr):
    """A worker's half of them."""
    return tile.slice(WORKER * tile.shape[1] // 2, tile.shape[1] // 2, 1)


@jit
def _narrow_step(sums, shared, step, scale, results, SIZES: gl.constexpr, WORKER: gl.constexpr):
    k = _resident(shared.k, step)
    own_k = k.slice(WORKER * ROWS, ROWS)
    own_v = _resident(shared.v, step).slice(WORKER * ROWS, ROWS)
    weights, dscores = _score_gradients(own_k, own_v, shared, step, scale, 0, SIZES.block_n, SIZES)
    all_dscores = shared.dscores.index(step.use & 1)
    all_dscores.slice(WORKER * ROWS, ROWS).store(dscores)
    weights = registers.as_operand(weights, k.dtype, SIZES.block_v)
    dscores = registers.as_operand(dscores, k.dtype, SIZES.block_qk)

    slot = rings.slot(shared.q, step.use)
    dv = warpgroup_mma(weights, shared.dout.buffers.index(slot), sums.dv, is_async=True)
    _exchange(shared, step.use)
    dq = registers.start_product(all_dscores.permute((1, 0)), _columns(k, WORKER))
    dk = warpgroup_mma(dscores, shared.q.buffers.index(slot), sums.dk, is_async=True)

    dq, dv, weights = warpgroup_mma_wait(1, deps=[dq, dv, weights])
    rings.release(shared.dout, step.use)
    rings.claim(shared.dq[WORKER], step.use).store(dq * scale.plain)
    fence_async_shared()
    sync_warps()
    rings.publish(shared.dq[WORKER], step.use)

    dk, dscores = warpgroup_mma_wait(0, deps=[dk, dscores])
    rings.release(shared.q, step.use)
    return Sums(dk, dv)


@jit
def _wide_step(sums, shared, step, scale, results, SIZES: gl.constexpr, WORKER: gl.constexpr):
    QUERIES: gl.constexpr = SIZES.block_n // 2
    k = _resident(shared.k, step)
    v = _resident(shared.v, step)
    own_weights, own_dscores = _score_gradients(k, v, shared, step, scale, WORKER * QUERIES, QUERIES, SIZES)
    weights = shared.weights.index(step.use & 1)
    dscores = shared.dscores.index(step.use & 1)
    _columns(weights, WORKER).store(own_weights)
    _columns(dscores, WORKER).store(own_dscores)
    _exchange(shared, step.use)

    slot = rings.slot(shared.q, step.use)
    dq = registers.start_product(dscores.permute((1, 0)), _columns(k, WORKER))
    dv = warpgroup_mma(weights, _columns(shared.dout.buffers.index(slot), WORKER), sums.dv, is_async=True)
    dk = warpgroup_mma(dscores, _columns(shared.q.buffers.index(slot), WORKER), sums.dk, is_async=True)

    dq = warpgroup_mma_wait(2, deps=[dq])
    registers.add(results.dq, step.queries, WORKER * SIZES.block_qk // 2, dq * scale.plain, SIZES.qk_dim)
    dk, dv = warpgroup_mma_wait(0, deps=[dk, dv])
    rings.release(shared.dout, step.use)
    rings.release(shared.q, step.use)
    return Sums(dk, dv)


@jit
def _write(x, span, first_column, tile, SIZES: gl.constexpr, DIM: gl.constexpr):
    if SIZES.fresh:
        registers.store(x, span, first_column, tile, SIZES, DIM)
    else:
        registers.add(x, span, first_column, tile, DIM)


@jit
def _worker(schedule, shared, results, scale, SIZES: gl.constexpr, WORKER: gl.constexpr):
    # The workers split either the keys or the columns.
    IS_WIDE: gl.constexpr = SIZES.block_m == ROWS
    PARTS: gl.constexpr = 2 if IS_WIDE else 1
    PART: gl.constexpr = WORKER if IS_WIDE else 0
    take_step: gl.constexpr = _wide_step if IS_WIDE else _narrow_step
    job, turns = _own_job(schedule, SIZES)
    span = Span(job.batch, job.head, job.start + (WORKER - PART) * ROWS, job.stop)
    keys = span.start + gl.arange(0, ROWS, registers.per_row(SIZES.block_n // PARTS))
    sums = Sums(registers.zeros(SIZES.block_qk // PARTS), registers.zeros(SIZES.block_v // PARTS))
    rings.take(shared.k, 0)
    rings.take(shared.v, 0)
    use = 0
    for turn in range(turns.first, turns.end, turns.stride):
        walk = read_walk(schedule, turn // SIZES.group, SIZES.block_n)
        reach = read_reach(schedule, turn // SIZES.group, keys)
        for number in range(walk.edges):
            edge = Step(use, _query_span(job, turn, walk, number, SIZES), reach)
            sums = take_step(sums, shared, edge, scale, results, SIZES, WORKER)
            use += 1
        for number in range(walk.edges, walk.steps):
            core = Step(use, _query_span(job, turn, walk, number, SIZES), None)
            sums = take_step(sums, shared, core, scale, results, SIZES, WORKER)
            use += 1
    _write(results.dk, span, PART * SIZES.block_qk // 2, sums.dk * scale.plain, SIZES, SIZES.qk_dim)
    _write(results.dv, span, PART * SIZES.block_v // 2, sums.dv, SIZES, SIZES.v_dim)


@jit
def _allocate(q, k, v, dout, dq, SIZES: gl.constexpr):
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    EXCHANGE: gl.constexpr = [2, SIZES.block_m, SIZES.block_n]
    if SIZES.block_m == ROWS:
        HALVES: gl.constexpr = rings.tile_layout(SIZES.block_n // 2, 16)
        dscores = gl.allocate_shared_memory(q.dtype, EXCHANGE, HALVES)
        weights = gl.allocate_shared_memory(q.dtype, EXCHANGE, HALVES)
        dq_rings = ()
    else:
        dscores = gl.allocate_shared_memory(q.dtype, EXCHANGE, rings.tile_layout(SIZES.block_n, 16))
        weights = ()
        dq_rings = (rings.new_ring(dq, 1, 1, 1), rings.new_ring(dq, 1, 1, 1))
    shared = Shared(
        rings.new_ring(k, 1, 1, 1),
        rings.new_ring(v, 1, 1, 1),
        rings.new_ring(q, SIZES.stages, 2, 2),  # its writers are TMA and the loader itself
        rings.new_ring(dout, SIZES.stages, 1, 2),
        Statistics(
            gl.allocate_shared_memory(gl.float32, [SIZES.stages, SIZES.block_n], FLAT),
            gl.allocate_shared_memory(gl.float32, [SIZES.stages, SIZES.block_n], FLAT),
        ),
        dscores,
        weights,
        rings.barriers(2, 2),
        dq_rings,
    )
    fence_async_shared()
    return shared


@jit(do_not_specialize=["program_count", "kv_heads", "adjacent_heads", "q_rows"])
def backward(
    table,
    program_count,
    kv_heads,
    adjacent_heads,
    q_rows,
    q,
    k,
    v,
    dout,
    lse,
    delta,
    scale,
    dq,
    dk,
    dv,
    SIZES: gl.constexpr,
):
    """`dq` is fp32: a TMA descriptor for narrow heads, and else a `Strided` tensor."""
    schedule = Schedule(table, program_count, kv_heads, adjacent_heads)
    shared = _allocate(q, k, v, dout, dq, SIZES)
    statistics = Statistics(lse, delta)
    if SIZES.block_m == ROWS:
        results = Results(dq, dk, dv)
        gl.warp_specialize(
            [
                (_worker, (schedule, shared, results, scale, SIZES, gl.constexpr(0))),
                (_worker, (schedule, shared, results, scale, SIZES, gl.constexpr(1))),
                (_loader, (schedule, shared, q, k, v, dout, statistics, q_rows, SIZES)),
            ],
            [4, 1],  # the warps of each partition but the first
            [240, 24],  # and their registers
        )
    else:
        results = Results((), dk, dv)
        gl.warp_specialize(
            [
                (_worker, (schedule, shared, results, scale, SIZES, gl.constexpr(0))),
                (_worker, (schedule, shared, results, scale, SIZES, gl.constexpr(1))),
                (_loader, (schedule, shared, q, k, v, dout, statistics, q_rows, SIZES)),
                (_sender, (schedule, shared, dq, SIZES)),
            ],
            [4, 1, 1],
            [240, 24, 24],
        )
