"""The transfers of one call of `p2p`, and their buffers. A peer's keys and values are a message each."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from cpattn_kernels.kernel import Grads, Kernel, Queries

from ..distributed.comm import Group, Message, Pending
from ..planning.plan import Round
from . import wire
from .wire import KeyValue, RoundBuffers


def _messages(pair: KeyValue, rows_by_peer: Mapping[int, slice]) -> list[Message]:
    sides = wire.on_wire(pair.k), wire.on_wire(pair.v)
    return [Message(peer, side[rows]) for peer, rows in rows_by_peer.items() for side in sides]


class KeyFetches:
    """Two rounds can be posted at a time."""

    def __init__(self, rounds: list[Round], group: Group, own: KeyValue) -> None:
        self._rounds = rounds
        self._group = group
        self._own = own
        self._own_can_travel = wire.can_travel(own.k) and wire.can_travel(own.v)
        arriving_rows = [len(step.arrival.positions) for step in rounds]
        self._packed = RoundBuffers(own, own.k.dtype, [step.send.count for step in rounds], turns=2)
        self._arriving = RoundBuffers(own, own.k.dtype, arriving_rows, turns=2)
        self._sorted = RoundBuffers(own, own.k.dtype, arriving_rows, turns=1)
        self._in_flight: dict[int, Pending[None]] = {}

    def post(self, number: int) -> None:
        """Start the transfers of a round, if there is such a round."""
        if number >= len(self._rounds):
            return
        step = self._rounds[number]
        if self._own_can_travel and step.send_runs is not None:
            sends = _messages(self._own, step.send_runs)
        else:
            packed = wire.select(step.send, self._own, self._packed, number, to_send=True)
            sends = _messages(packed, step.packed_sends)
        receives = _messages(self._arriving.take(number), step.arrival.by_owner)
        self._in_flight[number] = self._group.exchange(sends, receives)

    def wait(self, number: int) -> KeyValue:
        """The keys and values of a round, in ascending position."""
        self._in_flight.pop(number).wait()
        return wire.select(self._rounds[number].arrival.sort, self._arriving.take(number), self._sorted, number)


class GradientReturns:
    """One round can be in flight, while the next one's gradients are computed."""

    def __init__(self, rounds: list[Round], group: Group, own: KeyValue, grads: Grads, dtype: torch.dtype) -> None:
        self._rounds = rounds
        self._group = group
        self._grads = grads
        foreign_rows = [len(step.arrival.positions) for step in rounds]
        self._computed = RoundBuffers(own, dtype, foreign_rows, turns=2)
        self._by_owner = RoundBuffers(own, dtype, foreign_rows, turns=1)
        # Where returned gradients wait for a fused sum, two rounds share one pass over the totals.
        self._rounds_per_sum = 2 if grads.dk.lets_parts_wait else 1
        self._returned = RoundBuffers(own, dtype, [step.send.count for step in rounds], self._rounds_per_sum)

    def compute(self, number: int, kernel: Kernel, queries: Queries, keys: KeyValue) -> KeyValue:
        """The gradients of a round's keys and values. It also adds to `dq`."""
        block = self._rounds[number].remote
        return wire.foreign_gradients(kernel, queries, keys, block, self._grads.dq, self._computed, number)

    def post(self, number: int, foreign: KeyValue) -> Pending[None]:
        """Send what `compute` gave. Waiting adds what the other ranks have computed for this rank's keys."""
        step = self._rounds[number]
        if number > 0 and number % self._rounds_per_sum == 0:
            wire.flush_returned(self._grads)
        outgoing = wire.select(step.arrival.unsort, foreign, self._by_owner, number, to_send=True)
        returned, grads = self._returned.take(number), self._grads
        transfer = self._group.exchange(
            _messages(outgoing, step.arrival.by_owner), _messages(returned, step.packed_sends)
        )
        return transfer.then(lambda _: wire.add_returned(returned, step.send, grads))
