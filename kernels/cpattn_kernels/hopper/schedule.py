# mypy: ignore-errors
"""Which programs a block takes, and in which order their steps come. `triton/tables.py` explains the table.

Every partition of a block reads the table for itself, so all go through the same steps in the same order.
"""

from typing import NamedTuple

from ..triton import tables
from .gluon import gl, jit

_PROGRAM_FIELDS = gl.constexpr(len(tables.Program._fields))
_ENTRY_FIELDS = gl.constexpr(len(tables.Entry._fields))


class Schedule(NamedTuple):
    """A job is one program for one head. Jobs are numbered through `adjacent_heads` heads, then the programs."""

    table: tuple
    program_count: object
    heads: object
    adjacent_heads: object


class Job(NamedTuple):
    head: object
    batch: object
    start: object  # its rows
    stop: object
    first_entry: object
    end_entry: object


class Walk(NamedTuple):
    """The steps along one entry. The edges come first, so that the core gets a loop with no mask in it."""

    start: object  # the rows of the other axis
    stop: object
    core_start: object
    edges: object
    steps: object


class Reach(NamedTuple):
    """For each own row, the first and the last of the others that it sees."""

    first: object
    last: object


@jit
def _place_in_wave(wave):
    """Odd waves run backwards. The heaviest jobs come first, so this evens out the blocks."""
    return gl.where(wave % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))


@jit
def count_waves(schedule):
    """How many jobs this block takes."""
    jobs = schedule.program_count * schedule.heads
    whole_waves = jobs // gl.num_programs(0)
    return whole_waves + (_place_in_wave(whole_waves) < jobs % gl.num_programs(0)).to(gl.int32)


@jit
def read_job(schedule, wave):
    return job_at(schedule, wave * gl.num_programs(0) + _place_in_wave(wave))


@jit
def job_at(schedule, number):
    sweep = number // schedule.adjacent_heads
    head = sweep // schedule.program_count * schedule.adjacent_heads + number % schedule.adjacent_heads
    line = schedule.table.programs + sweep % schedule.program_count * _PROGRAM_FIELDS
    return Job(head, gl.load(line), gl.load(line + 1), gl.load(line + 2), gl.load(line + 3), gl.load(line + 4))


@jit
def read_walk(schedule, entry, BLOCK_N: gl.constexpr):
    line = schedule.table.entries + entry * _ENTRY_FIELDS
    start, stop = gl.load(line + 2), gl.load(line + 3)
    core_start, core_stop = gl.load(line + 6), gl.load(line + 7)
    steps = gl.cdiv(stop - start, BLOCK_N)
    return Walk(start, stop, core_start, steps - (core_stop - core_start), steps)


@jit
def step_start(walk, step, BLOCK_N: gl.constexpr):
    """The first of the others in a step."""
    core_steps = walk.steps - walk.edges
    edge_place = gl.where(step < walk.core_start, step, step + core_steps)
    core_place = walk.core_start + (step - walk.edges)
    return walk.start + BLOCK_N * gl.where(step < walk.edges, edge_place, core_place)


@jit
def read_reach(schedule, entry, own):
    line = schedule.table.entries + entry * _ENTRY_FIELDS
    own_start, own_stop, other_stop = gl.load(line), gl.load(line + 1), gl.load(line + 3)
    lo, hi = gl.load(line + 4), gl.load(line + 5)
    is_inside = (own >= own_start) & (own < own_stop)
    return Reach(own + lo, gl.where(is_inside, gl.minimum(own + hi, other_stop - 1), -1))
