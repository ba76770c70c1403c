"""The messages of one call of `p2p`, and their buffers. Keys and values are a message each."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from cpattn_kernels import row_ops
from cpattn_kernels.kernel import Grads, Kernel, Queries

from ..distributed.comm import Message
from ..planning.ring_plan import Hop, Outflow, Parcel, Phase, RingPlan
from . import wire
from .wire import KeyValue, RoundBuffers

Batch = tuple[list[Message], list[Message]]  # to send, and to receive


def _messages(pair: KeyValue, parcels: Iterable[Parcel], first_row: int = 0) -> list[Message]:
    """`pair` holds the rows from `first_row` on."""
    sides = wire.on_wire(pair.k), wire.on_wire(pair.v)
    return [
        Message(peer, side[rows.start - first_row : rows.stop - first_row])
        for peer, rows, _ in parcels
        for side in sides
    ]


def _shares_memory(x: Tensor, other: Tensor) -> bool:
    return x.untyped_storage() is other.untyped_storage()


def _outflows(hops: list[Hop]) -> list[tuple[Hop, Outflow]]:
    return [(hop, outflow) for hop in hops for outflow in hop.outflows]


class KeyFetches:
    def __init__(self, plan: RingPlan, own: KeyValue) -> None:
        self._plan = plan
        self._own = own
        dtype = own.k.dtype
        self._held = RoundBuffers(own, dtype, [each.rows for each in plan.rounds], plan.turns)
        self._sorted = RoundBuffers(own, dtype, [each.sort.count for each in plan.rounds], turns=1)
        packed_rows = (sum(outflow.packed.count for _, outflow in _outflows(each.fetches)) for each in plan.forward)
        self._packed = RoundBuffers(own, dtype, [max(packed_rows)], turns=1)
        self._own_on_wire: KeyValue | None = None

    def _sendable(self) -> KeyValue:
        """`plan.own_rows`, which are copied once if they lack the layout of the wire."""
        if self._own_on_wire is None:
            rows = self._plan.own_rows
            spare = RoundBuffers(self._own, self._own.k.dtype, [rows.stop - rows.start], turns=1)
            self._own_on_wire = wire.select(self._plan.own_selection, self._own, spare, 0, to_send=True)
        return self._own_on_wire

    def messages(self, phase: Phase) -> Batch:
        sends, packed_rows = [], 0
        for hop, outflow in _outflows(phase.fetches):
            source = self._held.take(hop.round) if outflow.is_relayed else self._own
            if outflow.packed.count:
                packed = self._packed.take(0).rows(packed_rows, packed_rows + outflow.packed.count)
                row_ops.take_into(outflow.packed, source, packed)
                packed_rows += outflow.packed.count
            for is_packed, parcels in outflow.parcels_by_buffer:
                if is_packed or outflow.is_relayed:
                    sends += _messages(packed if is_packed else source, parcels)
                else:
                    sends += _messages(self._sendable(), parcels, self._plan.own_rows.start)
        arriving = (hop for hop in phase.fetches if hop.arrivals)
        return sends, [each for hop in arriving for each in _messages(self._held.take(hop.round), hop.arrivals)]

    def keys(self, number: int) -> KeyValue:
        """Those that a round computes on, in ascending position."""
        return wire.select(self._plan.rounds[number].sort, self._held.take(number), self._sorted, number)


class GradientReturns:
    """A round's gradients have a buffer like that of its keys. A relay adds its peers' to its own there."""

    def __init__(self, plan: RingPlan, own: KeyValue, grads: Grads, dtype: torch.dtype) -> None:
        self._plan = plan
        self._grads = grads
        self._held = RoundBuffers(own, dtype, [each.rows for each in plan.rounds], plan.turns)
        self._sorted = RoundBuffers(own, dtype, [each.sort.count for each in plan.rounds], turns=1)
        # Where returned gradients wait for a fused sum, two phases share one pass over the totals.
        self._phases_per_sum = 2 if grads.dk.lets_parts_wait and plan.turns == 2 else 1
        returned_rows = [sum(outflow.rows.count for _, outflow in _outflows(each.returns)) for each in plan.backward]
        self._returned = RoundBuffers(own, dtype, [rows for rows in returned_rows if rows], self._phases_per_sum)
        self._returns_so_far = 0
        self._by_turn: dict[int, KeyValue] = {}  # in `_held`, or where a kernel has left them
        self._arriving: list[tuple[Hop, Outflow, KeyValue]] = []

    def compute(self, number: int, kernel: Kernel, queries: Queries, keys: KeyValue) -> None:
        """The gradients of a round's keys and values. It also adds to `dq`."""
        step = self._plan.rounds[number]
        needed = step.sort.count
        if step.remote.has_work:
            spare = self._held if step.sort.is_one_run else self._sorted
            computed = wire.foreign_gradients(
                kernel, queries, keys, step.remote, self._grads.dq, lambda: spare.take(number).rows(0, needed)
            )
            if step.sort.is_one_run and needed == step.rows and all(map(wire.can_travel, computed)):
                self._by_turn[number % self._plan.turns] = computed
                return
        held = self._by_turn[number % self._plan.turns] = self._held.take(number)
        if step.remote.has_work and not all(map(_shares_memory, computed, held)):
            row_ops.take_into(step.unsort, computed, held.rows(0, needed))
        if needed < step.rows:
            for passed_on in held.rows(needed, step.rows):
                passed_on.zero_()

    def _of_round(self, number: int) -> KeyValue:
        return self._by_turn[number % self._plan.turns]

    def messages(self, phase: Phase) -> Batch:
        leaving = (hop for hop in phase.returns if hop.arrivals)
        sends = [each for hop in leaving for each in _messages(self._of_round(hop.round), hop.arrivals)]
        outflows = _outflows(phase.returns)
        if not outflows:
            return sends, []
        if self._returns_so_far % self._phases_per_sum == 0:
            wire.flush_returned(self._grads)
        buffer = self._returned.take(self._returns_so_far)
        self._returns_so_far += 1
        receives, row = [], 0
        for hop, outflow in outflows:
            returned = buffer.rows(row, row + outflow.rows.count)
            receives += _messages(returned, outflow.returned_parcels)
            self._arriving.append((hop, outflow, returned))
            row += outflow.rows.count
        return sends, receives

    def add_arrived(self) -> None:
        for hop, outflow, returned in self._arriving:
            if outflow.is_relayed:
                for part, total in zip(returned, self._of_round(hop.round), strict=True):
                    row_ops.add_in_fp32(outflow.rows, part, total)
            else:
                wire.add_returned(returned, outflow.rows, self._grads)
        self._arriving = []
