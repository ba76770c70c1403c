"""In which phases a rank works on its own keys.

Takes: each rank's work on its own keys, its remote work in each round, and the phases in which it has a transfer.
Gives: its work on its own keys in each phase.

That work waits for nobody, so it hides the transfers before the first round, and in backward those after the last.
A rank with little remote work would also run through its rounds early and then wait, so the rest goes where the
rank is furthest ahead of the busiest one. Each piece costs a kernel call, so small ones are not made.

    phase     start-up   rounds                    wind-down
    busiest   ..         ######  ######  ######    ..           # remote keys
    another   ..         ##      ##......##        ......       . its own
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import Bools, Ints

_PIECES_PER_FULL_ROUND = 16  # a smaller piece of work takes less time than a call costs


class Pace(NamedTuple):
    """What all ranks go by. Work is in visible pairs."""

    busiest: int  # a rank's whole work
    least_own: int
    full_round: int
    startup: int  # phases
    wind_down: int  # phases; none in forward


def _spread(work: Ints, is_hiding: Bools, least: int) -> Ints:
    """`[phases, ranks]`: equal pieces in the phases that have a transfer to hide, as many as are worth a call."""
    pieces = np.clip(work // least, 1, np.maximum(is_hiding.sum(axis=0), 1))
    done = np.minimum(is_hiding.cumsum(axis=0), pieces) * work // pieces
    return np.diff(done, axis=0, prepend=0)


def own_work_by_phase(own: Ints, remote: Ints, is_hiding: Bools, pace: Pace) -> Ints:
    """`[phases, ranks]`, from `[ranks]`, `[rounds, ranks]`, and whether a rank has a transfer in each phase."""
    rounds, ends = len(remote), 2 if pace.wind_down else 1
    least = max(pace.full_round // _PIECES_PER_FULL_ROUND, 1)
    at_ends = max(pace.busiest // (rounds + 1), pace.least_own)
    round_work = (pace.busiest - at_ends) // max(rounds, 1)
    sliver = max(least, round_work // 4)
    at_each_end = np.where(own < at_ends + sliver, own, at_ends) // ends

    table = np.zeros(is_hiding.shape, dtype=np.int64)
    table[: pace.startup] = _spread(at_each_end, is_hiding[: pace.startup], least)
    done = table.sum(axis=0)
    spare = own - done - at_each_end * (ends - 1)
    for number in range(rounds):
        phase = pace.startup + number
        done = done + remote[number]
        lag = np.minimum(at_ends // ends + (number + 1) * round_work - done, spare)
        lag = np.where(spare - lag < sliver, spare, lag)
        # Beside remote work, a piece is one call more.
        is_worth_it = lag >= np.where(remote[number] > 0, 2 * sliver, least)
        table[phase] = lag * (is_hiding[phase] & is_worth_it)
        done, spare = done + table[phase], spare - table[phase]

    if pace.wind_down:
        table[-pace.wind_down :] = _spread(own - table.sum(axis=0), is_hiding[-pace.wind_down :], least)
    # What is left joins the last piece, or for a rank that has none, the last phase with a transfer.
    last = len(table) - 1 - np.where(table.any(axis=0), table > 0, is_hiding)[::-1].argmax(axis=0)
    table[last, np.arange(len(own))] += own - table.sum(axis=0)
    return table
