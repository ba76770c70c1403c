"""The cost model of `p2p`.

Takes: `Prices`, and the `Load` of the schedule that the call would really follow.
Gives: a `P2PCost`: the time of each phase, the bytes that are sent and buffered, and the host's work.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import Ints

from ..hardware import host
from ..hardware.machine import HostWork
from ..hardware.topology import Nodes, numbered
from ..p2p.choice import schedule_of
from ..p2p.pacing import own_work_by_phase
from ..p2p.rank_plan import pace_of
from ..p2p.schedule import FETCH, INTER_NODE, INTRA_NODE, RECEIVED, RETURN, SENT, Load, Schedule, by_phase
from ..p2p.transfers import TransferMode
from .prices import BACKWARD, FORWARD, TILE, Direction, Prices
from .timeline import PhaseTime, by_rank


class P2PCost(NamedTuple):
    phases: list[PhaseTime]
    sent: float  # bytes, on the mean rank
    buffers: float  # bytes
    host_work: HostWork


NO_P2P = P2PCost([], 0, 0, HostWork())


class _Traffic(NamedTuple):
    """The keys, or the gradients, that each phase of backward moves."""

    rows: Ints  # `[phases, INTRA_NODE or INTER_NODE, SENT or RECEIVED, ranks]`
    relayed: Ints  # `[phases, ranks]`: the rows on a hop to a relay
    mode: TransferMode

    @staticmethod
    def of(schedule: Schedule, load: Load, direction: int, most_direct_peers: int) -> _Traffic:
        by_hop = np.moveaxis(load.rows, 3, 1)
        to_relays = by_hop[:, :, :, RECEIVED].sum(axis=2)
        to_relays[0] = 0
        rows, relayed = (by_phase(x, direction, schedule.startup, schedule.wind_down) for x in (by_hop, to_relays))
        mode = TransferMode.of(schedule, direction, most_direct_peers)
        return _Traffic(rows if direction == FETCH else rows[:, :, ::-1], relayed, mode)

    def posting(self) -> HostWork:
        peers, is_together, is_collective = self.mode
        direct = int((peers * np.where(is_together, 1, 2))[~is_collective].sum())
        return host.COPY * int(is_together.sum()) + host.COLLECTIVE * int(is_collective.sum()) + host.PEER * direct

    def phases_with_relays(self) -> int:
        return int(self.relayed.any(axis=1).sum())


class P2PModel:
    """`p2p` among blocks of `a2a_size` ranks, on so many heads. Arrays are `[phases, ranks]` or `[rounds, ranks]`."""

    def __init__(self, prices: Prices, a2a_size: int, q_heads: int, kv_heads: int) -> None:
        problem, machine, nodes = prices.problem, prices.machine, numbered(prices.nodes[::a2a_size].tolist())
        self._prices = prices
        self._ring = problem.ring(machine, nodes, a2a_size)
        self._schedule = schedule = schedule_of(self._ring)
        self._load = load = schedule.load(Nodes(nodes))
        most_direct_peers = problem.most_direct_peers(machine, tuple(prices.nodes.tolist()), a2a_size)
        self._keys = _Traffic.of(schedule, load, FETCH, most_direct_peers)
        self._gradients = _Traffic.of(schedule, load, RETURN, most_direct_peers)

        self._q_heads = q_heads
        self._row_bytes = prices.kv_row_bytes * kv_heads
        self._query_row_bytes = prices.row_bytes * q_heads / 2
        self._shard = prices.shard * a2a_size
        self._kv_shard = prices.kv_shard * a2a_size
        self._rounds = slice(schedule.startup, schedule.startup + schedule.rounds)
        self._needed_rows = load.rows[:2, :, RECEIVED].sum(axis=(0, 1))
        # Keys that few queries see touch few rows of the running result.
        self._touched_rows = np.minimum(2 * load.remote / np.maximum(self._needed_rows, 1), self._shard)

    def _wire(self, rows: Ints) -> np.ndarray:
        """From `_Traffic.rows`."""
        moved = rows.max(axis=2) * self._row_bytes
        return self._prices.wire(moved[:, INTRA_NODE], moved[:, INTER_NODE])

    def _transfers(self, direction: Direction) -> tuple[np.ndarray, np.ndarray]:
        """Their time, and whether a phase has a collective. Direct sends share a batch, and collectives take turns."""
        keys, gradients = self._keys, self._gradients
        if direction is FORWARD:
            phases = self._rounds.stop
            return self._wire(keys.rows)[:phases], keys.mode.is_collective[:phases, None]
        has_collective = (keys.mode.is_collective | gradients.mode.is_collective)[:, None]
        in_turn = self._wire(keys.rows) + self._wire(gradients.rows)
        return np.where(has_collective, in_turn, self._wire(keys.rows + gradients.rows)), has_collective

    def _packed_bytes(self) -> np.ndarray:
        """What is read, each row once, and written to fill the buffer that a phase sends."""
        keys = self._keys
        held_for_others = np.roll(keys.relayed, 1, axis=0)
        written = keys.rows[:, :, SENT].sum(axis=1) + held_for_others  # a relay passes rows to itself too
        is_copied = keys.mode.is_together[:, None] | (held_for_others > 0) | self._load.is_packed
        return (written + np.minimum(written, self._kv_shard + held_for_others)) * is_copied * self._row_bytes

    def _summed_bytes(self) -> np.ndarray:
        """What is read and written to sum the returned gradients, but for the last cast.

        Two phases share a pass over the totals in fp32, and the last such pass is the cast.
        """
        returned = self._gradients.rows[:, :, RECEIVED].sum(axis=1)
        relayed_sums = np.roll(self._gradients.relayed, -1, axis=0)
        so_far = (returned > 0).cumsum(axis=0)
        has_pass = (returned > 0) & (so_far % 2 == 0) & (so_far < so_far[-1])
        touched = np.minimum(returned + np.roll(returned, 1, axis=0), self._kv_shard)
        return (returned + 2 * relayed_sums + has_pass * touched * 2 * self._prices.accum_growth) * self._row_bytes

    def _copied_bytes(self, direction: Direction, calls: Ints) -> np.ndarray:
        """What else is read or written beside attention, given the kernel calls."""
        prices = self._prices
        copied = self._summed_bytes() if direction is BACKWARD else np.zeros(calls.shape)
        merged_rows = prices.query_passes[direction] * self._touched_rows
        copied[self._rounds] += merged_rows * self._query_row_bytes * prices.accum_growth
        if self._load.is_packed:  # sorting, and for the gradients undoing it
            copied[self._rounds] += 2 * direction.key_trips * self._needed_rows * self._row_bytes
        # With several calls, out or dk and dv are written in fp32 and then cast.
        total_bytes = self._shard * (self._row_bytes if direction is BACKWARD else self._query_row_bytes)
        copied[-1] += (calls.sum(axis=0) > 1) * total_bytes * 2 * prices.accum_growth
        return copied

    def _ragged_pairs(self) -> np.ndarray:
        """Keys from many peers lie as they have arrived, which gives their queries about one more ragged tile."""
        has_many_peers = self._keys.mode.is_together[self._rounds.start - 1 : self._rounds.stop - 1, None]
        return self._touched_rows * TILE / 2 * has_many_peers

    def _direction(self, direction: Direction) -> tuple[list[PhaseTime], HostWork]:
        prices, load, machine = self._prices, self._load, self._prices.machine
        pace = pace_of(self._schedule, self._ring.full_round, direction is BACKWARD, head_start=False)
        transfer, has_collective = self._transfers(direction)
        work = own_work_by_phase(load.own, load.remote, transfer > 0, pace).astype(float)
        calls = (work > 0).astype(np.int64)
        work[self._rounds] += load.remote + self._ragged_pairs()
        calls[self._rounds] += load.remote > 0
        copying = prices.copying(self._copied_bytes(direction, calls))
        host_work = direction.kernel_call * int(calls.sum(axis=0).max())
        host_work += self._keys.posting() + host.COPY * self._keys.phases_with_relays()

        calls[0] -= calls[0] > 0  # one device has that one too
        attention = work * (prices.pair_seconds * self._q_heads * direction.work)
        # One device would expand each latent once, as this rank does with its own.
        attention[self._rounds] += self._needed_rows * self._q_heads * prices.expanding(direction)
        packing = prices.copying(self._packed_bytes()[: len(work)])
        transfer = np.maximum(transfer, has_collective * machine.latency)  # every rank waits for a collective
        return by_rank(direction.name, packing, attention + calls * machine.launch + copying, transfer), host_work

    def _buffer_bytes(self) -> float:
        """In backward: two buffers of keys, two of their gradients, and those for what a rank sends and gets back."""
        is_packed = self._load.is_packed
        received, sent = (self._keys.rows[:, :, side].sum(axis=1).max(initial=0) for side in (RECEIVED, SENT))
        received_buffers = 2 * min(2, self._schedule.rounds) + 2 * is_packed
        sent_buffers = 1 + (self._keys.mode.is_together.any() or is_packed)
        expanded = self._prices.expanded_bytes(max(received, self._kv_shard), self._q_heads)
        return float((received * received_buffers + sent * sent_buffers) * self._row_bytes + expanded)

    def cost(self) -> P2PCost:
        (forward, forward_work), (backward, backward_work) = self._direction(FORWARD), self._direction(BACKWARD)
        gradients = self._gradients
        sums = int((gradients.mode.peers > 0).sum()) + gradients.phases_with_relays()
        return P2PCost(
            phases=forward + backward,
            sent=(FORWARD.key_trips + BACKWARD.key_trips) * self._load.mean_rows * self._row_bytes,
            buffers=self._buffer_bytes(),
            host_work=forward_work + backward_work + gradients.posting() + host.RETURNED_SUMS * sums,
        )
