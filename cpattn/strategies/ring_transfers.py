"""The transfers of one call of `p2p`, and their buffers. `planning/p2p/transfers.py` says where each row lies."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from cpattn_kernels.indexing import row_ops
from cpattn_kernels.kernel import Grads, Kernel, Queries

from ..distributed.comm import Group, Message, Pending
from ..planning.p2p.rank_plan import P2PPlan, Phase, Round, most_by_turn
from ..planning.p2p.transfers import Transfer
from . import wire
from .wire import Buffer, Buffers, KeyValue


class Posting(NamedTuple):
    """A transfer with its buffers, ready to be posted."""

    transfer: Transfer
    sent: Buffer
    received: Buffer


def _messages(buffer: Buffer, runs: Iterable[tuple[int, slice]]) -> list[Message]:
    return [Message(peer, side[rows]) for peer, rows in runs for side in buffer.dense]


def _runs(counts: dict[int, int]) -> Iterable[tuple[int, slice]]:
    row = 0
    for peer, rows in counts.items():
        yield peer, slice(row, row + rows)
        row += rows


def post(group: Group, *postings: Posting | None) -> list[Pending[Any]]:
    """Start a phase's transfers. Those that are no collectives share one batch."""
    pending: list[Pending[Any]] = []
    sends: list[Message] = []
    receives: list[Message] = []
    for transfer, sent, received in filter(None, postings):
        if transfer.is_collective:
            pending.append(group.all_to_all(sent.dense[0], transfer.sent, transfer.received, into=received.dense[0]))
        else:
            sends += _messages(sent, transfer.own_runs.items() if transfer.own_runs else _runs(transfer.sent))
            receives += _messages(received, _runs(transfer.received))
    if sends or receives:
        pending.append(group.exchange(sends, receives))
    return pending


class KeyFetches:
    def __init__(self, plan: P2PPlan, own: KeyValue) -> None:
        self._own = own
        dtype, rows = own.k.dtype, plan.buffer_rows
        self._sent = Buffers(own, dtype, rows.sent_keys)
        self._received = Buffers(own, dtype, rows.received_keys)
        self._sorted = Buffers(own, dtype, rows.sorted_keys)
        self._plan = plan
        self._own_on_wire: Buffer | None = None
        self._arrived: dict[int, KeyValue] = {}  # by phase

    def _sendable(self) -> Buffer:
        """`plan.own_rows`, which are copied once if they lack the layout of the wire."""
        if self._own_on_wire is None:
            own, rows = self._own, self._plan.own_rows
            views = own.take(rows)
            if wire.can_travel(views.k) and wire.can_travel(views.v):
                self._own_on_wire = Buffer.of(views)
            else:
                self._own_on_wire = Buffers(own, own.k.dtype, [rows.count]).take(0, rows.count)
                row_ops.take_into(rows, own, self._own_on_wire.pair)
        return self._own_on_wire

    def posting(self, phase: Phase) -> Posting | None:
        fetch, number = phase.fetch, phase.number
        if not (fetch.is_collective or fetch.has_rows):
            return None
        if fetch.own_runs is not None:
            sent = self._sendable()
        else:
            sent = self._sent.take(number, fetch.sent_rows, fetch.is_together)
            if fetch.own is not None:
                row_ops.copy(fetch.own, self._own, sent.pair)
            if fetch.relayed is not None:
                row_ops.copy(fetch.relayed, self._arrived[number - 1], sent.pair)
        received = self._received.take(number, fetch.received_rows, fetch.is_together)
        self._arrived[number] = received.pair
        return Posting(fetch, sent, received)

    def keys(self, phase: Phase, round_: Round) -> KeyValue:
        """Those that the phase computes on, in the order of its block."""
        arrived = self._arrived[phase.number - 1]
        if round_.keys.is_one_run:
            return arrived.take(round_.keys)
        in_order = self._sorted.take(0, round_.keys.count).pair
        row_ops.take_into(round_.keys, arrived, in_order)
        return in_order


class GradientReturns:
    """A phase fills the buffer that the next one sends: with its round's gradients, and with a relay's sums."""

    def __init__(self, plan: P2PPlan, own: KeyValue, grads: Grads, dtype: torch.dtype) -> None:
        self._returns = plan.returns
        self._grads = grads
        rows = plan.buffer_rows
        self._sent = Buffers(own, dtype, rows.sent_gradients)
        self._unsorted = Buffers(own, dtype, rows.sorted_keys)
        # Where returned gradients wait for a fused sum, two phases share one pass over the totals.
        self._phases_per_sum = turns = 2 if grads.dk.lets_parts_wait else 1
        self._received = Buffers(own, dtype, most_by_turn(rows.received_gradients, turns))
        self._returns_so_far = 0
        self._to_send: dict[int, Buffer] = {}  # by phase

    def _outgoing(self, number: int) -> Buffer:
        if number not in self._to_send:
            transfer = self._returns[number]
            self._to_send[number] = self._sent.take(number, transfer.sent_rows, transfer.is_together)
        return self._to_send[number]

    def compute(self, phase: Phase, round_: Round, kernel: Kernel, queries: Queries, keys: KeyValue) -> None:
        """The gradients of a round's keys and values. It also adds to `dq`."""
        number, places = phase.number + 1, round_.gradients.target
        spares: list[KeyValue] = []

        def spare() -> KeyValue:
            if not spares and places.is_one_run:
                spares.append(self._outgoing(number).pair.take(places))
            elif not spares:
                spares.append(self._unsorted.take(0, places.count).pair)
            return spares[0]

        computed = wire.foreign_gradients(kernel, queries, keys, round_.remote, self._grads.dq, spare)
        if places.is_one_run:
            if spares and computed.k is spares[0].k and computed.v is spares[0].v:
                return
            transfer = self._returns[number]
            is_all_that_leaves = not transfer.is_together and places.count == transfer.sent_rows
            if is_all_that_leaves and all(map(wire.can_travel, computed)):
                self._to_send[number] = Buffer.of(computed)
                return
        row_ops.copy(round_.gradients, computed, self._outgoing(number).pair)

    def posting(self, phase: Phase) -> Posting | None:
        transfer = self._returns[phase.number]
        if not (transfer.is_collective or transfer.has_rows):
            return None
        if transfer.received and self._returns_so_far % self._phases_per_sum == 0:
            wire.flush_returned(self._grads)
        received = self._received.take(self._returns_so_far, transfer.received_rows, transfer.is_together)
        self._returns_so_far += bool(transfer.received)
        posting = Posting(transfer, self._outgoing(phase.number), received)
        del self._to_send[phase.number]  # it may be a kernel's result, whose memory is free once it has left
        return posting

    def add_arrived(self, phase: Phase, posting: Posting) -> None:
        transfer, returned = posting.transfer, posting.received.pair
        if transfer.own is not None:
            wire.add_returned(returned, transfer.own, self._grads)
        if transfer.relayed is not None:
            for x, target in zip(returned, self._outgoing(phase.number + 1).pair, strict=True):
                row_ops.write_sums(transfer.relayed, x, target)
