"""One rank's messages, and where each row lies in the buffers that a phase sends and receives.

Takes: a `Schedule` and a rank.
Gives: for each phase a `Transfer` of keys and one of gradients; and for each round, where its keys have arrived.

A buffer holds one message for each peer, peer after peer, so that one `all_to_all_single` can move it. A relay
forwards rows to itself too. So all keys of a round arrive in one phase, and usually side by side:

    received in phase 4    | other nodes | the ranks of this node | other nodes |
                             round 5       round 4                  round 5

Gradients take the same ways back. Their buffers hold other hops together than those of the keys did.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import Bools, Ints, offsets, overlaps, runs, sum_by
from cpattn_kernels.indexing.rows import RowMap, Rows

from .schedule import FETCH, RETURN, Hops, Schedule

FEW_PEERS = 2  # up to here, keys and values travel apart: that takes twice the messages, but often no copy
ANY_PEERS = 2**31  # as the most peers of direct sends, it rules out collectives
_LOOKAHEAD_LIMIT = 4  # more than any hop has


@dataclass(frozen=True)
class Transfer:
    """The keys that one phase fetches, or the gradients that it returns.

    Attributes:
        is_together: Whether a row's key and value lie side by side, and not in two buffers.
        is_collective: Whether it is one `all_to_all_single`, and not a batch of sends.
        sent, received: The rows for each peer, in ascending order of the peers.
        own: From this rank's keys to the buffer that it sends. For gradients, from the received buffer to its own.
        relayed: From the buffer received in the phase before to the one that it sends. For gradients, from the
            received buffer to the one that the next phase sends.
        own_runs: Each peer's rows in `RankTransfers.own_rows`, if all that is sent can leave straight from there.
    """

    is_together: bool
    is_collective: bool
    sent: dict[int, int]
    received: dict[int, int]
    own: RowMap | None
    relayed: RowMap | None
    own_runs: dict[int, slice] | None = None

    @property
    def has_rows(self) -> bool:
        return bool(self.sent or self.received)

    @cached_property
    def sent_rows(self) -> int:
        return sum(self.sent.values())

    @cached_property
    def received_rows(self) -> int:
        return sum(self.received.values())


NO_TRANSFER = Transfer(is_together=False, is_collective=False, sent={}, received={}, own=None, relayed=None)


class ReceivedKeys(NamedTuple):
    """The runs of keys that a rank computes on, by round and then in the order in which they lie."""

    round: Ints
    start: Ints
    stop: Ints
    key_row: Ints  # in the buffer that the phase before the round receives
    gradient_row: Ints  # in the buffer that the phase after it sends


class _Placement(NamedTuple):
    """Where some runs lie in the buffers of all phases."""

    phase: Ints  # of each run, counted from the first phase
    first_row: Ints  # of each run
    counts: list[dict[int, int]]  # for each phase, the rows of each peer


class _Sources(NamedTuple):
    """The runs that a rank sends, in pieces that are whole where they come from."""

    run: Ints
    offset: Ints  # of the piece in its run
    rows: Ints
    origin: Ints  # the incoming run that has brought it, or -1 for this rank's own keys
    origin_offset: Ints  # in that run, or in its own keys


def _with_relay_to_itself(incoming: Hops, outgoing: Hops) -> tuple[Hops, Hops]:
    early = incoming.select(incoming.is_needed & (incoming.lookahead > 1))
    forwarded = early._replace(
        sender=early.receiver, lookahead=np.ones_like(early.lookahead), is_relayed=np.ones_like(early.is_relayed)
    )
    return Hops.join(incoming, forwarded), Hops.join(outgoing, forwarded)


class TransferMode(NamedTuple):
    """How keys or gradients travel in each phase of backward. It follows from the schedule, so all ranks agree."""

    peers: Ints  # about the most of any rank
    is_together: Bools
    is_collective: Bools

    @staticmethod
    def of(schedule: Schedule, direction: int, most_direct_peers: int) -> TransferMode:
        peers = schedule.peers_by_phase(direction)
        # Relayed rows are copied in any case, so there only the plain ring's single peer is worth sparing the copy.
        is_together = peers > (FEW_PEERS if schedule.max_lookahead == 1 else 1)
        return TransferMode(peers, is_together, is_together & (peers > most_direct_peers))


class RankTransfers:
    """Both ends of a message order its rows alike: by lookahead, and then by position."""

    def __init__(self, schedule: Schedule, rank: int, most_direct_peers: int) -> None:
        self._schedule = schedule
        self._most_direct_peers = most_direct_peers
        self._phases = schedule.startup + schedule.rounds + schedule.wind_down
        self._incoming, self._outgoing = _with_relay_to_itself(*schedule.hops_of(rank))
        self._sources = sources = self._find_sources()
        starts, rows = sources.origin_offset[sources.origin < 0], sources.rows[sources.origin < 0]
        self._first_own_row = int(starts.min()) if len(starts) else 0
        # The run of this rank's keys within which lies all that it sends of them.
        self.own_rows = Rows([self._first_own_row], [int((starts + rows).max(initial=0))])
        incoming, outgoing = self._incoming, self._outgoing
        self._incoming_at = {each: self._place(incoming, incoming.sender, each) for each in (FETCH, RETURN)}
        self._outgoing_at = {each: self._place(outgoing, outgoing.receiver, each) for each in (FETCH, RETURN)}

    def _place(self, hops: Hops, peer: Ints, direction: int) -> _Placement:
        """Compute the phase in which each hop travels, and its offset in that phase's buffer."""
        ranks = self._schedule.needs.ranks
        phase = self._schedule.startup + hops.round + direction * hops.lookahead
        order = np.lexsort((hops.start, hops.lookahead, peer, phase))
        buffer_starts = offsets(sum_by(phase, hops.rows, self._phases))
        first_row = offsets(hops.rows[order])[order.argsort()] - buffer_starts[phase]

        messages, message = np.unique(phase * ranks + peer, return_inverse=True)
        counts: list[dict[int, int]] = [{} for _ in range(self._phases)]
        for key, rows in zip(messages.tolist(), sum_by(message, hops.rows, len(messages)).tolist(), strict=True):
            counts[key // ranks][key % ranks] = rows
        return _Placement(phase, first_row, counts)

    def _find_sources(self) -> _Sources:
        """Find where each sent row comes from: this rank's own keys, or a message of the phase before."""
        incoming, outgoing, needs = self._incoming, self._outgoing, self._schedule.needs
        own = np.flatnonzero(~outgoing.is_relayed)
        own_rows = needs.keys.row_of(outgoing.start[own])
        of_own = _Sources(own, np.zeros_like(own), outgoing.rows[own], np.full_like(own, -1), own_rows)

        # A relayed row came with the next longer lookahead. Each round and lookahead gets its own copy of the key axis.
        relayed = np.flatnonzero(outgoing.is_relayed)
        sent = outgoing.select(relayed)
        incoming_start = (incoming.round * _LOOKAHEAD_LIMIT + incoming.lookahead) * needs.stride + incoming.start
        sent_start = (sent.round * _LOOKAHEAD_LIMIT + sent.lookahead + 1) * needs.stride + sent.start
        incoming_stop, sent_stop = incoming_start + incoming.rows, sent_start + sent.rows
        ascending = incoming_start.argsort()
        run, origin = overlaps(sent_start, sent_stop, incoming_start[ascending], incoming_stop[ascending])
        origin = ascending[origin]
        start = np.maximum(sent_start[run], incoming_start[origin])
        stop = np.minimum(sent_stop[run], incoming_stop[origin])
        of_relayed = _Sources(
            relayed[run], start - sent_start[run], stop - start, origin, start - incoming_start[origin]
        )
        return _Sources._make(np.concatenate(columns) for columns in zip(of_own, of_relayed, strict=True))

    def _pieces_by_phase(self, direction: int, is_relayed: bool) -> Iterator[tuple[Ints, Ints, Ints]]:
        """For each phase: where the sent pieces come from, where they lie in their message's buffer, and their rows."""
        pieces = _Sources._make(column[(self._sources.origin >= 0) == is_relayed] for column in self._sources)
        at_origin = pieces.origin_offset
        if is_relayed:
            at_origin = at_origin + self._incoming_at[direction].first_row[pieces.origin]
        buffers = self._outgoing_at[direction]
        phase, in_buffer = buffers.phase[pieces.run], buffers.first_row[pieces.run] + pieces.offset
        order = np.lexsort((in_buffer, phase))
        for first, last in pairwise(phase[order].searchsorted(np.arange(self._phases + 1)).tolist()):
            which = order[first:last]
            yield at_origin[which], in_buffer[which], pieces.rows[which]

    def by_phase(self, direction: int) -> list[Transfer]:
        """For `FETCH` or `RETURN`, in each phase of backward."""

        def row_map(at_origin: Ints, in_buffer: Ints, rows: Ints) -> RowMap | None:
            sides = Rows(at_origin, at_origin + rows), Rows(in_buffer, in_buffer + rows)
            return RowMap(*(sides if direction == FETCH else sides[::-1])) if len(rows) else None

        transfers, mode = [], TransferMode.of(self._schedule, direction, self._most_direct_peers)
        for together, collective, incoming, outgoing, own, relayed in zip(
            mode.is_together.tolist(),
            mode.is_collective.tolist(),
            self._incoming_at[direction].counts,
            self._outgoing_at[direction].counts,
            self._pieces_by_phase(direction, is_relayed=False),
            self._pieces_by_phase(direction, is_relayed=True),
            strict=True,
        ):
            own_map, relayed_map = row_map(*own), row_map(*relayed)
            if direction == RETURN:
                transfers.append(Transfer(together, collective, incoming, outgoing, own_map, relayed_map))
                continue
            needs_no_copy = not together and own_map is not None and relayed_map is None
            own_runs = _one_run_each(outgoing, own[0] - self._first_own_row, *own[1:]) if needs_no_copy else None
            transfers.append(Transfer(together, collective, outgoing, incoming, own_map, relayed_map, own_runs))
        return transfers

    def received_keys(self) -> ReceivedKeys:
        hops, key_row = self._incoming, self._incoming_at[FETCH].first_row
        order = np.lexsort((key_row, hops.round))
        order = order[hops.lookahead[order] == 1]
        columns = hops.round, hops.start, hops.stop, key_row, self._incoming_at[RETURN].first_row
        return ReceivedKeys._make(column[order] for column in columns)


def _one_run_each(counts: dict[int, int], own_row: Ints, in_buffer: Ints, rows: Ints) -> dict[int, slice] | None:
    """The slice of this rank's keys that each peer gets, unless some message has gaps."""
    message = offsets(np.array(list(counts.values()))).searchsorted(in_buffer, "right")
    first, last = runs((own_row[1:] == (own_row + rows)[:-1]) & (message[1:] == message[:-1]))
    if len(first) > len(counts):
        return None
    return dict(zip(counts, map(slice, own_row[first].tolist(), (own_row + rows)[last].tolist()), strict=True))
