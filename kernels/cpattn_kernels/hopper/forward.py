# mypy: ignore-errors
r"""Forward. A program owns 128 queries of one head, and two workers of four warps take 64 of them each.

    loader --q--> worker 0 --+
       |  \--q--> worker 1 --+--> merged into `out` and `lse`
       +--k ring, v ring--> both

A worker starts the scores of one step together with the values of the step before, and computes the
softmax while the second product runs. The workers take turns, so one's softmax also hides behind the
other's products:

    loader         k0   k1  v0       k2  v1                 k3  v2
    worker 0          S0  exp0   [S1 PV0]  exp1      [S2 PV1]  exp2
    worker 1             S0  exp0        [S1 PV0]  exp1      [S2 PV1]  exp2
    tensor cores      0  1        0  0    1  1        0  0    1  1

A block may take several programs. Its loader then fetches the next one's tiles during the merge.
"""

from typing import NamedTuple

from . import registers, rings
from .gluon import fence_async_shared, gl, jit, mbarrier, sync_warps, warpgroup_mma, warpgroup_mma_wait
from .registers import HIDDEN, LN_2, LOG2_E, ROWS
from .rings import Ring, Span
from .schedule import Schedule, count_waves, read_job, read_reach, read_walk, step_start


class Shared(NamedTuple):
    q: tuple  # a ring of one buffer for each worker
    k: Ring
    v: Ring
    turns: object  # a barrier for each worker, which the other one opens


class Results(NamedTuple):
    out: tuple
    lse: object  # contiguous, `[batch, q_rows, heads]`
    q_rows: object


class Softmax(NamedTuple):
    """`out = (weighted + weights @ v) / row_sum`, all relative to `row_max`."""

    row_max: object
    row_sum: object
    weighted: object
    weights: object  # of the last step. They stay in fp32, since 16-bit tiles are repacked around a loop.


class Counts(NamedTuple):
    steps: object  # the uses of the rings of keys and values
    turns: object


@jit
def _loader(schedule, shared, q, k, v, SIZES: gl.constexpr):
    done = 0
    for wave in range(count_waves(schedule)):
        job = read_job(schedule, wave)
        kv_head = job.head // SIZES.group
        for worker in gl.static_range(2):
            rings.fill(shared.q[worker], wave, q, Span(job.batch, job.head, job.start + worker * ROWS, job.stop))
        for entry in range(job.first_entry, job.end_entry):
            walk = read_walk(schedule, entry, SIZES.block_n)
            for step in range(walk.steps + 1):  # the keys run one step ahead of the values
                if step < walk.steps:
                    keys = Span(job.batch, kv_head, step_start(walk, step, SIZES.block_n), walk.stop)
                    rings.fill(shared.k, done + step, k, keys)
                if step > 0:
                    values = Span(job.batch, kv_head, step_start(walk, step - 1, SIZES.block_n), walk.stop)
                    rings.fill(shared.v, done + step - 1, v, values)
            done += walk.steps


@jit
def _finite(row_max):
    """A stand-in for the maximum of a row that sees nothing, so that its weights are 0 and not NaN."""
    return gl.where(row_max == HIDDEN, 0.0, row_max)


@jit
def _exponentiate(scores, state, scale):
    """The state with a step's weights, and the factor that brings `weighted` to the new maximum."""
    row_max = gl.maximum(state.row_max, gl.max(scores, 1))
    offset = _finite(row_max) * scale.outer
    weights = gl.exp2(scores * scale.outer - offset[:, None])
    rescale = gl.exp2(state.row_max * scale.outer - offset)
    return Softmax(row_max, state.row_sum * rescale + gl.sum(weights, 1), state.weighted, weights), rescale


@jit
def _first_step(state, q, shared, use, scale, reach, start, SIZES: gl.constexpr):
    dots = registers.start_dots(q, rings.take(shared.k, use), SIZES.qk_dim)
    dots = warpgroup_mma_wait(0, deps=[dots])
    rings.release(shared.k, use)
    scores = registers.masked(registers.capped(dots, scale, SIZES), reach, start)
    state, rescale = _exponentiate(scores, state, scale)
    return Softmax(state.row_max, state.row_sum, registers.scale_rows(state.weighted, rescale), state.weights)


@jit
def _step(
    state, q, shared, counts, scale, reach, start, SIZES: gl.constexpr, WORKER: gl.constexpr, IS_EDGE: gl.constexpr
):
    """The scores of one step, beside the values of the step before."""
    use = counts.steps
    earlier_weights = registers.as_operand(state.weights, q.dtype, SIZES.block_v)
    k = rings.take(shared.k, use)
    if SIZES.take_turns:
        mbarrier.wait(shared.turns.index(WORKER), (counts.turns & 1) ^ (1 - WORKER))  # worker 0 begins
    dots = registers.start_dots(q, k, SIZES.qk_dim)
    weighted = warpgroup_mma(earlier_weights, rings.take(shared.v, use - 1), state.weighted, is_async=True)
    if SIZES.take_turns:
        mbarrier.arrive(shared.turns.index(1 - WORKER))

    dots = warpgroup_mma_wait(1, deps=[dots])
    rings.release(shared.k, use)
    scores = registers.capped(dots, scale, SIZES)
    if IS_EDGE:
        scores = registers.masked(scores, reach, start)
    state, rescale = _exponentiate(scores, state, scale)

    # These two waits pass at once. Without them, ptxas moves the third above the softmax that should hide it.
    weights, row_sum = warpgroup_mma_wait(1, deps=[state.weights, state.row_sum])
    rings.take(shared.v, use - 1)
    weighted, earlier_weights = warpgroup_mma_wait(0, deps=[weighted, earlier_weights])
    rings.release(shared.v, use - 1)
    return Softmax(state.row_max, row_sum, registers.scale_rows(weighted, rescale), weights)


@jit
def _last_values(state, shared, use, SIZES: gl.constexpr):
    weights = registers.as_operand(state.weights, shared.v.buffers.dtype, SIZES.block_v)
    weighted = warpgroup_mma(weights, rings.take(shared.v, use), state.weighted, is_async=True)
    weighted, weights = warpgroup_mma_wait(0, deps=[weighted, weights])
    rings.release(shared.v, use)
    return Softmax(state.row_max, state.row_sum, weighted, registers.zeros(SIZES.block_n))


@jit
def _merge(state, results, span, heads, scale, SIZES: gl.constexpr):
    """What earlier rounds found joins as one more key, whose score is their `lse` and whose value their `out`."""
    rows = span.start + gl.arange(0, ROWS, registers.per_row(SIZES.block_n))
    lse = results.lse + (span.batch.to(gl.int64) * results.q_rows + rows) * heads + span.head
    own_max = state.row_max * scale.outer
    if SIZES.fresh:
        joint_max = _finite(own_max)
        row_sum = state.row_sum
        out = registers.scale_rows(state.weighted, 1 / gl.where(row_sum > 0, row_sum, 1.0))
    else:
        earlier_lse = gl.load(lse, rows < span.stop, HIDDEN) * LOG2_E
        joint_max = _finite(gl.maximum(own_max, earlier_lse))
        own_share = gl.exp2(own_max - joint_max)
        earlier_share = gl.exp2(earlier_lse - joint_max)
        row_sum = state.row_sum * own_share + earlier_share
        inverse = 1 / gl.where(row_sum > 0, row_sum, 1.0)
        earlier_out = registers.load(results.out, span, SIZES.block_v, SIZES.v_dim)
        out = registers.scale_rows(state.weighted, own_share * inverse)
        out += registers.scale_rows(earlier_out, earlier_share * inverse)
        sync_warps()  # several threads have read each `lse` that one of them now overwrites
    registers.store(results.out, span, 0, out, SIZES, SIZES.v_dim)
    gl.store(lse, gl.where(row_sum == 0, HIDDEN, (joint_max + gl.log2(row_sum)) * LN_2), rows < span.stop)


@jit
def _worker(schedule, shared, results, scale, SIZES: gl.constexpr, WORKER: gl.constexpr):
    PER_ROW: gl.constexpr = registers.per_row(SIZES.block_n)
    steps_done = 0
    turns_done = 0
    for wave in range(count_waves(schedule)):
        job = read_job(schedule, wave)
        span = Span(job.batch, job.head, job.start + WORKER * ROWS, job.stop)
        state = Softmax(
            gl.full([ROWS], HIDDEN, gl.float32, PER_ROW),
            gl.zeros([ROWS], gl.float32, PER_ROW),
            registers.zeros(SIZES.block_v),
            registers.zeros(SIZES.block_n),
        )
        q = rings.take(shared.q[WORKER], wave)
        for entry in range(job.first_entry, job.end_entry):
            walk = read_walk(schedule, entry, SIZES.block_n)
            reach = read_reach(schedule, entry, span.start + gl.arange(0, ROWS, PER_ROW))
            state = _first_step(state, q, shared, steps_done, scale, reach, step_start(walk, 0, SIZES.block_n), SIZES)
            for step in range(1, walk.edges):
                counts = Counts(steps_done + step, turns_done + step - 1)
                start = step_start(walk, step, SIZES.block_n)
                state = _step(state, q, shared, counts, scale, reach, start, SIZES, WORKER, True)
            for step in range(gl.maximum(walk.edges, 1), walk.steps):
                counts = Counts(steps_done + step, turns_done + step - 1)
                state = _step(state, q, shared, counts, scale, reach, 0, SIZES, WORKER, False)
            steps_done += walk.steps
            turns_done += walk.steps - 1
            if entry == job.end_entry - 1:
                rings.release(shared.q[WORKER], wave)
            state = _last_values(state, shared, steps_done - 1, SIZES)
        _merge(state, results, span, schedule.heads, scale, SIZES)


@jit(do_not_specialize=["program_count", "heads", "adjacent_heads", "q_rows"])
def forward(table, program_count, heads, adjacent_heads, q_rows, q, k, v, scale, out, lse, SIZES: gl.constexpr):
    schedule = Schedule(table, program_count, heads, adjacent_heads)
    shared = Shared(
        (rings.new_ring(q, 1, 1, 1), rings.new_ring(q, 1, 1, 1)),
        rings.new_ring(k, SIZES.stages, 1, 2),
        rings.new_ring(v, SIZES.stages, 1, 2),
        rings.barriers(2, 1),
    )
    fence_async_shared()
    results = Results(out, lse, q_rows)
    gl.warp_specialize(
        [
            (_worker, (schedule, shared, results, scale, SIZES, gl.constexpr(0))),
            (_worker, (schedule, shared, results, scale, SIZES, gl.constexpr(1))),
            (_loader, (schedule, shared, q, k, v, SIZES)),
        ],
        [4, 1],  # the warps of each partition but the first
        [240, 24],  # and their registers
    )
