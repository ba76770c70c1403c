# mypy: ignore-errors
"""Reading the tile table on the device, and the walk over a program's steps. `tables.py` explains the table."""

from typing import NamedTuple

import triton
import triton.language as tl

from .tables import Entry, Program

_PROGRAM_FIELDS = tl.constexpr(len(Program._fields))
_ENTRY_FIELDS = tl.constexpr(len(Entry._fields))


class Step(NamedTuple):
    entry: Entry
    start: tl.tensor  # its first row of the other axis
    repeat: tl.tensor  # which pass over the entry this is


@triton.jit
def read_program(table, number):
    line = table.programs + number * _PROGRAM_FIELDS
    return Program(tl.load(line), tl.load(line + 1), tl.load(line + 2), tl.load(line + 3), tl.load(line + 4))


@triton.jit
def read_entry(table, number):
    line = table.entries + number * _ENTRY_FIELDS
    return Entry(
        tl.load(line),
        tl.load(line + 1),
        tl.load(line + 2),
        tl.load(line + 3),
        tl.load(line + 4),
        tl.load(line + 5),
        tl.load(line + 6),
        tl.load(line + 7),
    )


@triton.jit
def own_program(table, program_count, splits=1):
    """This block's line of the table, and its head. Neighbours share a head's keys in cache."""
    job = tl.program_id(0) // splits
    return read_program(table, job % program_count), (job // program_count).to(tl.int64)


@triton.jit
def shown(entry, own, others):
    """`[own, others]`: which pairs the entry shows."""
    ahead = others[None, :] - own[:, None]
    own_inside = (own >= entry.own_start) & (own < entry.own_stop)
    rectangle = own_inside[:, None] & (others < entry.other_stop)[None, :]
    return rectangle & (ahead >= entry.lo) & (ahead <= entry.hi)


@triton.jit
def walk(
    take_step: tl.constexpr,
    state,
    context,
    table,
    program,
    SIZES: tl.constexpr,
    REPEATS: tl.constexpr,
    splits=1,
):
    """Call `state = take_step(state, context, step, SIZES, IS_EDGE)` on each step, `REPEATS` times per entry.

    `splits` neighbouring blocks share those repeats.
    """
    for turn in range(program.first_entry * REPEATS + tl.program_id(0) % splits, program.end_entry * REPEATS, splits):
        entry = read_entry(table, turn // REPEATS)
        core_steps = entry.core_stop - entry.core_start
        for number in range(core_steps):
            start = entry.other_start + (entry.core_start + number) * SIZES.block_n
            state = take_step(state, context, Step(entry, start, turn % REPEATS), SIZES, False)
        for number in range(tl.cdiv(entry.other_stop - entry.other_start, SIZES.block_n) - core_steps):
            skipped = tl.where(number >= entry.core_start, core_steps, 0)
            start = entry.other_start + (number + skipped) * SIZES.block_n
            state = take_step(state, context, Step(entry, start, turn % REPEATS), SIZES, True)
    return state
