"""One rank's view of a schedule: per round, the messages to send and receive and the bands to compute.

A round has one buffer of foreign rows. Those that the rank computes on come first, then those that it only passes
on. A message is one run of positions wherever the runs are few. It then leaves straight from its place, and arrives
where the buffer's ascending order has it, so nothing is copied.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from cpattn_kernels.bands import Bands
from cpattn_kernels.kernel import Block
from cpattn_kernels.ranges import Bools, Ints, Ranges, ints, offsets, overlaps, runs, sum_by
from cpattn_kernels.rows import Rows

from ..sequence.layout import runs_of
from .pacing import Pace, own_work_by_phase
from .schedule import Moves, Schedule

_MOST_MESSAGES = 4  # to one peer on one hop; more runs than that are packed into one
_LEADS = 4  # more than any hop has


class Parcel(NamedTuple):
    """A message: some rows of a buffer."""

    peer: int
    rows: slice
    is_packed: bool = False  # whether that buffer is `Outflow.packed`, and not the source itself


@dataclass(frozen=True)
class Outflow:
    """What one hop sends from one source: this rank's own keys, or the round's buffer."""

    is_relayed: bool
    parcels: list[Parcel]
    rows: Rows  # of the source, parcel after parcel; their gradients return in this order
    packed: Rows  # of the source, for the parcels that are not one run in it

    @cached_property
    def parcels_by_buffer(self) -> list[tuple[bool, list[Parcel]]]:
        """In their order, with neighbours together that are all packed, or all not."""
        return [(is_packed, list(parcels)) for is_packed, parcels in groupby(self.parcels, lambda each: each.is_packed)]

    @cached_property
    def returned_parcels(self) -> list[Parcel]:
        bounds = accumulate((each.rows.stop - each.rows.start for each in self.parcels), initial=0)
        return [Parcel(each.peer, slice(*rows)) for each, rows in zip(self.parcels, pairwise(bounds), strict=True)]


@dataclass(frozen=True)
class Hop:
    round: int
    lead: int
    outflows: list[Outflow] = field(default_factory=list)
    arrivals: list[Parcel] = field(default_factory=list)


@dataclass(frozen=True)
class Round:
    rows: int  # of its buffer
    remote: Block  # the work on the first of them
    sort: Rows  # those in ascending position
    unsort: Rows


class Phase(NamedTuple):
    """One batch of transfers, and the work that runs beside it."""

    fetches: list[Hop]
    returns: list[Hop]  # the hops whose gradients travel back
    local: Block
    round: int | None


@dataclass(frozen=True)
class RingPlan:
    rounds: list[Round]
    forward: list[Phase]
    backward: list[Phase]
    turns: int  # how many rounds have a buffer at the same time
    own_rows: slice  # all that this rank sends of its own keys lies within them

    @cached_property
    def own_selection(self) -> Rows:
        return Rows([self.own_rows.start], [self.own_rows.stop])


def _in_messages(moves: Moves, peer: Ints, lone_rounds: int) -> tuple[Moves, Ints]:
    """The runs in the order in which they travel, and the message of each. Both ends find the same."""
    keys = np.stack([moves.is_needed, peer, moves.is_relayed, moves.lead, moves.round])
    order = np.lexsort((moves.start, *keys))
    moves = moves.select(order)
    if not len(order):
        return moves, order
    group = np.diff(keys[:, order], prepend=-1).any(axis=0).cumsum() - 1
    first, last = runs((np.diff(group) == 0) & (moves.start[1:] == moves.stop[:-1]))
    moves, group = moves.select(first)._replace(stop=moves.stop[last]), group[first]
    goes_alone = (np.bincount(group)[group] <= _MOST_MESSAGES) & (moves.round >= lone_rounds)
    is_new = (np.diff(group, prepend=-1) > 0) | goes_alone
    return moves, is_new.cumsum() - 1


def _firsts(ascending: Ints) -> Ints:
    return np.flatnonzero(np.diff(ascending, prepend=-1))


class _Planner:
    def __init__(self, schedule: Schedule, rank: int) -> None:
        needs = schedule.needs
        self._schedule, self._stride, self._keys = schedule, needs.stride, needs.keys
        self._queries = runs_of(needs.layout).held_by(rank)
        self._bands = needs.bands[self._queries.below(needs.bands.q1) > self._queries.below(needs.bands.q0)]
        self.local = Block.between(self._bands, self._queries, self._keys.held_by(rank))
        self.hops: dict[tuple[int, int], Hop] = {}
        incoming, outgoing = schedule.moves_of(rank)
        self._receive(*_in_messages(incoming, incoming.sender, schedule.lone_rounds))
        self._send(*_in_messages(outgoing, outgoing.receiver, schedule.lone_rounds))

    def _hop(self, round_: int, lead: int) -> Hop:
        return self.hops.setdefault((round_, lead), Hop(round_, lead))

    def _receive(self, moves: Moves, message: Ints) -> None:
        """Give each run its place in its round's buffer."""
        first = _firsts(message)
        order = np.lexsort((moves.start[first][message], ~moves.is_needed, moves.round))
        self._round_rows = sum_by(moves.round, moves.rows, self._schedule.rounds)
        self._places = offsets(moves.rows[order])[order.argsort()] - offsets(self._round_rows)[moves.round]
        self._incoming = moves
        columns = moves.round, moves.lead, moves.sender, self._places
        sizes = sum_by(message, moves.rows, len(first)).tolist()
        for round_, lead, peer, place, size in zip(*(x[first].tolist() for x in columns), sizes, strict=True):
            self._hop(round_, lead).arrivals.append(Parcel(peer, slice(place, place + size)))

    def _sources(self, moves: Moves) -> tuple[Ints, Ints, Ints]:
        """The runs in pieces that are whole in their source: each piece's run, and its rows there."""
        own, relayed = np.flatnonzero(~moves.is_relayed), np.flatnonzero(moves.is_relayed)
        own_start = self._keys.row_of(moves.start[own])
        # A relayed row came with the next longer lead. Each round and lead gets its own copy of the key axis.
        came, sent = self._incoming, moves.select(relayed)
        came_start = (came.round * _LEADS + came.lead) * self._stride + came.start
        order = came_start.argsort()
        came_start, came_stop = came_start[order], (came_start + came.rows)[order]
        sent_start = (sent.round * _LEADS + sent.lead + 1) * self._stride + sent.start
        run, arrival = overlaps(sent_start, sent_start + sent.rows, came_start, came_stop)
        shift = self._places[order][arrival] - came_start[arrival]
        start = np.maximum(sent_start[run], came_start[arrival]) + shift
        stop = np.minimum((sent_start + sent.rows)[run], came_stop[arrival]) + shift

        run = np.concatenate([own, relayed[run]])
        order = run.argsort(kind="stable")
        own_stop = own_start + moves.rows[own]
        self.own_rows = slice(int(own_start.min()), int(own_stop.max())) if len(own) else slice(0, 0)
        return run[order], np.concatenate([own_start, start])[order], np.concatenate([own_stop, stop])[order]

    def _send(self, moves: Moves, message: Ints) -> None:
        run, start, stop = self._sources(moves)
        moves, message = moves.select(run), message[run]
        first = _firsts(message)
        is_gap = (start != np.roll(stop, 1)) & (np.diff(message, prepend=-1) == 0)
        is_packed: Bools = sum_by(message, is_gap.astype(np.int64), len(first)) > 0
        sizes = sum_by(message, stop - start, len(first))
        bounds = np.append(first, len(run))

        by_outflow = defaultdict(list)
        keys = zip(*(x[first].tolist() for x in (moves.round, moves.lead, moves.is_relayed)), strict=True)
        for number, key in enumerate(keys):
            by_outflow[key].append(number)
        for (round_, lead, is_relayed), numbers in by_outflow.items():
            pieces = slice(bounds[numbers[0]], bounds[numbers[-1] + 1])
            packs, size = is_packed[numbers], sizes[numbers]
            places = np.where(packs, offsets(size * packs)[:-1], start[first[numbers]])
            rows = map(slice, places.tolist(), (places + size).tolist())
            parcels = list(map(Parcel, moves.receiver[first[numbers]].tolist(), rows, packs.tolist()))
            in_pack = is_packed[message[pieces]]
            packed = Rows(start[pieces][in_pack], stop[pieces][in_pack])
            outflow = Outflow(is_relayed, parcels, Rows(start[pieces], stop[pieces]), packed)
            self._hop(round_, lead).outflows.append(outflow)

    def _remote_bands(self, needed: Moves) -> list[Bands]:
        """The bands of all rounds at once: each round gets its own copy of the key axis."""
        stride, numbers = self._stride, np.arange(self._schedule.rounds + 1)
        keys = Ranges(needed.start + needed.round * stride, needed.stop + needed.round * stride)
        copy, band = np.divmod(np.arange(self._schedule.rounds * len(self._bands)), max(len(self._bands), 1))
        has_keys = keys.below(self._bands.k1[band] + copy * stride) > keys.below(self._bands.k0[band] + copy * stride)
        together = self._bands[band[has_keys]].shift(0, copy[has_keys] * stride).localize(self._queries, keys)

        # Each round's keys get a buffer of their own, so its bands move back to row 0.
        first_rows = keys.below(numbers * stride)
        copy = first_rows.searchsorted(together.k0, "right") - 1
        together = together.shift(0, -first_rows[copy])
        return [together[start:stop] for start, stop in pairwise(copy.searchsorted(numbers).tolist())]

    def rounds(self) -> list[Round]:
        moves = self._incoming
        order = np.lexsort((moves.start, moves.round))
        order = order[moves.is_needed[order]]
        needed, places = moves.select(order), self._places[order]
        bounds = pairwise(needed.round.searchsorted(np.arange(self._schedule.rounds + 1)).tolist())
        rounds = []
        for rows, bands, (first, last) in zip(
            self._round_rows.tolist(), self._remote_bands(needed), bounds, strict=True
        ):
            start, stop, place = needed.start[first:last], needed.stop[first:last], places[first:last]
            by_place, ascending = place.argsort(), offsets(stop - start)
            sort, unsort = Rows(place, place + stop - start), Rows(ascending[by_place], ascending[by_place + 1])
            rounds.append(Round(rows, Block(bands, self._queries, Ranges(start, stop)), sort, unsort))
        return rounds


def pairs_of(block: Block) -> int:
    return int(block.bands.pairs().sum())


def split_by_work(block: Block, work: Ints, by_keys: bool = False) -> list[Block]:
    """Cut `block` between queries or between keys, into pieces with about so much work each."""
    nothing = block.rows(0, 0)
    if np.count_nonzero(work) <= 1:
        return [block if each else nothing for each in work.tolist()]
    bands, rows = (block.bands.transpose(), block.keys) if by_keys else (block.bands, block.queries)
    cuts = pairwise(offsets(bands.pairs_per_query(len(rows))).searchsorted(offsets(work)).tolist())

    def piece(start: int, stop: int) -> Block:
        return replace(block, bands=block.bands.clip(k0=start, k1=stop)) if by_keys else block.rows(start, stop)

    return [piece(start, stop) if start < stop else nothing for start, stop in cuts]


def pace_of(schedule: Schedule, full_round: int, is_backward: bool, head_start: bool) -> Pace:
    """With a `head_start`, a first phase without transfers hides those of another process group."""
    busiest, wind_down = int(schedule.needs.work.max()), schedule.wind_down if is_backward else 0
    return Pace(busiest, schedule.least_own_work, full_round, schedule.startup + head_start, wind_down)


def _phases(planner: _Planner, rounds: list[Round], pace: Pace, head_start: bool, by_keys: bool) -> list[Phase]:
    def hops(number: int, direction: int) -> list[Hop]:
        keys = ((number + direction * lead, lead) for lead in range(1, _LEADS))
        return [planner.hops[key] for key in keys if key in planner.hops]

    numbers = range(-pace.startup, len(rounds) + pace.wind_down)
    fetches = [hops(number, 1) for number in numbers]
    returns = [hops(number, -1) if pace.wind_down else [] for number in numbers]
    is_hiding = np.array([[bool(fetched or returned)] for fetched, returned in zip(fetches, returns, strict=True)])
    is_hiding[0] |= head_start
    remote = ints([pairs_of(each.remote) for each in rounds]).reshape(-1, 1)
    own_work = own_work_by_phase(ints(pairs_of(planner.local)), remote, is_hiding, pace)[:, 0]
    computed = [number if 0 <= number < len(rounds) else None for number in numbers]
    return list(map(Phase, fetches, returns, split_by_work(planner.local, own_work, by_keys), computed))


def make(schedule: Schedule, rank: int, full_round: int, head_start: bool, is_for_cpu: bool) -> RingPlan:
    """Backward's pieces of local work are cut between keys for a CPU, whose kernel is slow on few queries."""
    planner = _Planner(schedule, rank)
    rounds = planner.rounds()
    forward_pace, backward_pace = (pace_of(schedule, full_round, each, head_start) for each in (False, True))
    forward = _phases(planner, rounds, forward_pace, head_start, by_keys=False)
    backward = _phases(planner, rounds, backward_pace, head_start, by_keys=is_for_cpu)
    return RingPlan(rounds, forward, backward, schedule.longest_lead + 1, planner.own_rows)
