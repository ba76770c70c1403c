"""One rank's plan for `p2p`, which `strategies/p2p.py` executes.

Takes: a `P2PProblem` and a rank.
Gives: a `P2PPlan`: for each phase of forward and backward, the transfers to post and the blocks to compute.

A round computes on its keys where they have arrived, peer after peer, and writes their gradients straight into the
buffer that takes them back. Only keys whose order would cut the bands into slivers are sorted first.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import OrderedRanges, Ranges, ints, offsets, runs
from cpattn_kernels.indexing.rows import RowMap, Rows
from cpattn_kernels.kernel import Block, SortedKeys
from cpattn_kernels.runtime.caches import cached

from ...sequence.layout import runs_of
from ..blocks import CACHED_PLANS, pairs_of, split_by_work
from .choice import P2PProblem, schedule_of
from .pacing import Pace, own_work_by_phase
from .schedule import FETCH, RETURN, Schedule
from .transfers import FEW_PEERS, NO_TRANSFER, RankTransfers, ReceivedKeys, Transfer

# One more band wastes half a tile of keys for each of its queries. On an H100, sorting a row costs as much as this.
_QUERIES_WORTH_A_SORTED_ROW = 1
_MOST_SHARING = 2  # of keys between bands. With more, a flash operator reads each band's keys in place.


@dataclass(frozen=True)
class Round:
    remote: Block
    keys: Rows  # of the buffer that the phase before has received, in the block's order
    gradients: RowMap  # from the block's rows to the buffer that the phase after sends


class Phase(NamedTuple):
    """Transfers, and the work that runs beside them."""

    number: int  # its index in forward and in backward
    fetch: Transfer
    grad_return: Transfer | None  # only backward has this
    local: Block
    round: int | None


class BufferRows(NamedTuple):
    """The most rows of each buffer, for each of the turns in which it is used at the same time."""

    sent_keys: list[int]
    received_keys: list[int]  # a round computes on one while the next arrives
    sorted_keys: list[int]  # and their gradients, before those go to their places
    sent_gradients: list[int]  # a round fills one while the last leaves
    received_gradients: list[int]  # for each phase that has some


def most_by_turn(rows: list[int], turns: int) -> list[int]:
    return [max(rows[turn::turns], default=0) for turn in range(turns)]


@dataclass(frozen=True)
class P2PPlan:
    rounds: list[Round]
    forward: list[Phase]
    backward: list[Phase]
    own_rows: Rows  # the run of this rank's keys that the fetches' `own_runs` count in

    @cached_property
    def returns(self) -> list[Transfer]:
        return [phase.grad_return for phase in self.backward if phase.grad_return is not None]

    @cached_property
    def buffer_rows(self) -> BufferRows:
        fetches = [phase.fetch for phase in self.forward]
        moved = [each for each in self.rounds if not (each.keys.is_one_run and each.gradients.target.is_one_run)]
        return BufferRows(
            sent_keys=most_by_turn([each.sent_rows for each in fetches if each.own_runs is None], 1),
            received_keys=most_by_turn([each.received_rows for each in fetches], 2),
            sorted_keys=most_by_turn([each.keys.count for each in moved], 1),
            sent_gradients=most_by_turn([each.sent_rows for each in self.returns], 2),
            received_gradients=[each.received_rows for each in self.returns if each.received],
        )


def _sorted_bands(bands: Bands, queries: Ranges, received: ReceivedKeys, rounds: int, stride: int) -> list[Bands]:
    """For each round, the bands on its keys in ascending position. Each round gets its own copy of the key axis."""
    numbers = np.arange(rounds + 1)
    keys = Ranges(received.start + received.round * stride, received.stop + received.round * stride)
    copy, band = np.divmod(np.arange(rounds * len(bands)), max(len(bands), 1))
    has_keys = keys.below(bands.k1[band] + copy * stride) > keys.below(bands.k0[band] + copy * stride)
    together = bands[band[has_keys]].shift(0, copy[has_keys] * stride).localize(queries, keys)

    # Each round's keys get a buffer of their own, so its bands move back to row 0.
    first_rows = keys.below(numbers * stride)
    copy = first_rows.searchsorted(together.k0, "right") - 1
    together = together.shift(0, -first_rows[copy])
    return [together[start:stop] for start, stop in pairwise(copy.searchsorted(numbers).tolist())]


def _in_arrival_order(block: Block, received: ReceivedKeys) -> Block | None:
    """`block` on its keys as they lie in their buffer, if that costs less than sorting them."""
    bands, rows = block.bands, received.stop - received.start
    if (np.diff(received.key_row) != rows[:-1]).any():  # the rows of another hop lie between them
        return None
    ascending = received.start.argsort()
    bounds, places = offsets(rows[ascending]), offsets(rows)[ascending]
    first, last = runs(np.diff(places) == rows[ascending][:-1])
    starts, stops, places = bounds[first], bounds[last + 1], places[first]
    moved = bands.with_keys_moved(starts, stops, places)
    keys = OrderedRanges(received.start, received.stop)
    if np.count_nonzero(~moved.is_rectangle) > np.count_nonzero(~bands.is_rectangle):
        return None
    if len(moved) <= len(bands):
        return Block(moved, block.queries, keys)
    more_queries = (moved.q1 - moved.q0).sum() - (bands.q1 - bands.q0).sum()
    if more_queries > _QUERIES_WORTH_A_SORTED_ROW * len(keys):
        return None
    if (bands.k1 - bands.k0).sum() > _MOST_SHARING * len(keys):
        return None
    return Block(moved, block.queries, keys, if_sorted=SortedKeys(bands, Rows(places, places + stops - starts)))


def _round(bands: Bands, queries: Ranges, received: ReceivedKeys) -> Round:
    block = Block(bands, queries, Ranges(received.start, received.stop))
    if (np.diff(received.start) < 0).any():
        in_place = _in_arrival_order(block, received)
        if in_place is None:
            ascending = received.start.argsort()
            received = ReceivedKeys._make(column[ascending] for column in received)
        block = in_place or block
    rows = received.stop - received.start
    keys, gradients = (Rows(first, first + rows) for first in (received.key_row, received.gradient_row))
    return Round(block, keys, RowMap(Rows([0], [keys.count]), gradients))


def _rounds(schedule: Schedule, bands: Bands, queries: Ranges, received: ReceivedKeys) -> list[Round]:
    bounds = pairwise(received.round.searchsorted(np.arange(schedule.rounds + 1)).tolist())
    by_round = (ReceivedKeys._make(column[first:last] for column in received) for first, last in bounds)
    sorted_bands = _sorted_bands(bands, queries, received, schedule.rounds, schedule.needs.stride)
    return [_round(its_bands, queries, each) for its_bands, each in zip(sorted_bands, by_round, strict=True)]


def pace_of(schedule: Schedule, full_round: int, is_backward: bool, head_start: bool) -> Pace:
    """With a `head_start`, a first phase without transfers hides those of another process group."""
    busiest, wind_down = int(schedule.needs.work.max()), schedule.wind_down if is_backward else 0
    return Pace(busiest, schedule.least_own_work, full_round, schedule.startup + head_start, wind_down)


def _phases(
    local: Block,
    rounds: list[Round],
    fetches: list[Transfer],
    returns: list[Transfer] | None,
    pace: Pace,
    head_start: bool,
    by_keys: bool,
) -> list[Phase]:
    numbers = range(pace.startup + len(rounds) + pace.wind_down)
    is_hiding = np.array([[fetches[i].has_rows or (returns is not None and returns[i].has_rows)] for i in numbers])
    is_hiding[0] |= head_start
    remote = ints([pairs_of(each.remote) for each in rounds]).reshape(-1, 1)
    own_work = own_work_by_phase(ints(pairs_of(local)), remote, is_hiding, pace)[:, 0]
    phases = []
    for number, piece in zip(numbers, split_by_work(local, own_work, by_keys), strict=True):
        round_ = number - pace.startup
        has_work = 0 <= round_ < len(rounds) and rounds[round_].remote.has_work
        grad_return = None if returns is None else returns[number]
        phases.append(Phase(number, fetches[number], grad_return, piece, round_ if has_work else None))
    return phases


class PlanOptions(NamedTuple):
    head_start: bool = False  # see `pace_of`
    is_for_cpu: bool = False  # whose kernel is slow on few queries, so that backward cuts local work between keys
    most_direct_peers: int = FEW_PEERS  # a phase with more is a collective


_DEFAULT_OPTIONS = PlanOptions()


@cached(CACHED_PLANS)
def p2p_plan(problem: P2PProblem, rank: int, options: PlanOptions = _DEFAULT_OPTIONS) -> P2PPlan:
    schedule, full_round = schedule_of(problem), problem.full_round
    needs = schedule.needs
    queries = runs_of(needs.layout).held_by(rank)
    bands = needs.bands[queries.below(needs.bands.q1) > queries.below(needs.bands.q0)]
    local = Block.between(bands, queries, needs.keys.held_by(rank))
    transfers = RankTransfers(schedule, rank, options.most_direct_peers)
    rounds = _rounds(schedule, bands, queries, transfers.received_keys())
    fetches, returns = ([NO_TRANSFER] * options.head_start + transfers.by_phase(each) for each in (FETCH, RETURN))

    def phases(is_backward: bool) -> list[Phase]:
        pace = pace_of(schedule, full_round, is_backward, options.head_start)
        by_keys = is_backward and options.is_for_cpu
        return _phases(local, rounds, fetches, returns if is_backward else None, pace, options.head_start, by_keys)

    return P2PPlan(rounds, phases(is_backward=False), phases(is_backward=True), transfers.own_rows)
