"""One rank's view of a schedule: per round, the rows to send and receive and the bands to compute."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.bands import Bands
from cpattn_kernels.caches import Derives, cached
from cpattn_kernels.kernel import Block
from cpattn_kernels.ranges import Ints, Ranges, ints, offsets, runs
from cpattn_kernels.rows import Rows
from cpattn_kernels.uploads import upload

from ..sequence.geometry import bands
from ..sequence.layout import Layout, runs_of
from ..sequence.mask import Mask
from .schedule import Schedule, Transfers, top_up

# A model has a few masks per batch, and a pipeline stage a few batches in flight.
CACHED_PLANS = 32


def _counts(peers: Ints, rows: Ints) -> dict[int, int]:
    counts: dict[int, int] = {}
    for peer, count in zip(peers.tolist(), rows.tolist(), strict=True):
        counts[peer] = counts.get(peer, 0) + count
    return counts


def _back_to_back(counts: dict[int, int]) -> dict[int, slice]:
    """Each peer's rows in a buffer that holds them peer after peer."""
    bounds = pairwise(accumulate(counts.values(), initial=0))
    return {peer: slice(start, stop) for peer, (start, stop) in zip(counts, bounds, strict=True)}


def _one_run_each(peers: Ints, starts: Ints, stops: Ints) -> dict[int, slice] | None:
    """Each peer's rows, if they are one run for every peer. The runs come peer after peer."""
    if not len(peers):
        return {}
    first, last = runs((peers[1:] == peers[:-1]) & (starts[1:] == stops[:-1]))
    slices = map(slice, starts[first].tolist(), stops[last].tolist())
    by_peer = dict(zip(peers[first].tolist(), slices, strict=True))
    return by_peer if len(by_peer) == len(first) else None


class Arrival(Derives):
    """Runs of positions that arrive owner by owner, and the way to and from ascending order."""

    def __init__(self, owners: Ints, starts: Ints, stops: Ints) -> None:
        order = np.lexsort((starts, owners))
        self._owners = owners[order]
        self._starts = starts[order]
        self._rows = (stops - starts)[order]
        self._ascending = self._starts.argsort()
        self.counts = _counts(self._owners, self._rows)
        self.positions = Ranges(starts, stops)
        self.by_owner = _back_to_back(self.counts)

    def _picks(self, first_rows: Ints) -> Rows:
        return Rows(first_rows[self._ascending], (first_rows + self._rows)[self._ascending])

    @cached_property
    def sort(self) -> Rows:
        return self._picks(offsets(self._rows)[:-1])

    def sort_gathered(self, layout: Layout) -> Rows:
        """As `sort`, but out of every rank's whole shard, each padded to the longest."""
        runs = runs_of(layout)
        return self.derive(layout, lambda: self._picks(self._owners * runs.longest_shard + runs.row_of(self._starts)))

    def owner_of_each_row(self, device: torch.device) -> Tensor:
        ascending = self._ascending
        return self.derive(device, lambda: upload(self._owners[ascending].repeat(self._rows[ascending]), device))

    @cached_property
    def unsort(self) -> Rows:
        first_rows = self.positions.below(self._starts)
        return Rows(first_rows, first_rows + self._rows)


@dataclass(frozen=True)
class Round:
    send: Rows  # rows of this rank's keys, peer after peer; their gradients return in the same order
    send_counts: dict[int, int]
    send_runs: dict[int, slice] | None  # the same rows by peer, where each peer needs one run of them
    arrival: Arrival
    remote: Block  # the work on the keys that arrive
    local: Block  # work on this rank's own keys that makes the round as long as on the other ranks

    @cached_property
    def packed_sends(self) -> dict[int, slice]:
        """Each peer's rows within `send`."""
        return _back_to_back(self.send_counts)


@dataclass(frozen=True)
class Plan:
    local: Block  # the work on this rank's own keys that is in no round; it hides the first fetch
    rounds: list[Round]

    @cached_property
    def own_keys(self) -> Rows:
        """All of this rank's key rows."""
        return Rows([0], [len(self.local.keys)])

    @cached_property
    def local_halves(self) -> list[Block]:
        """For backward, where local work must also hide the last return of gradients."""
        if not self.rounds:
            return [self.local, self.local.rows(0, 0)]
        return _split(self.local, ints(_pairs(self.local) // 2))


def _pairs(block: Block) -> int:
    return int(block.bands.pairs().sum())


def _split(block: Block, work: Ints) -> list[Block]:
    """Cut `block` between query rows, where the work so far reaches each of `work`."""
    done = offsets(block.bands.pairs_per_query(len(block.queries)))
    cuts = [0, *done.searchsorted(work).tolist(), len(block.queries)]
    return [block.rows(start, stop) for start, stop in pairwise(cuts)]


class _Planner:
    def __init__(self, schedule: Schedule, rank: int) -> None:
        self.kv_layout = schedule.kv_layout
        self.queries = runs_of(schedule.layout).held_by(rank)
        has_own_queries = self.queries.below(schedule.bands.q1) > self.queries.below(schedule.bands.q0)
        self.bands = schedule.bands[has_own_queries]
        self.local = Block.between(self.bands, self.queries, runs_of(self.kv_layout).held_by(rank))

    def _remote_bands(self, incoming: Transfers, numbers: Ints) -> list[Bands]:
        """The bands of all rounds at once: each round gets its own copy of the key axis."""
        stride = self.kv_layout.seq_len + 1
        keys = Ranges(incoming.start + incoming.round * stride, incoming.stop + incoming.round * stride)
        copy, band = np.divmod(np.arange(len(numbers) * len(self.bands)), max(len(self.bands), 1))
        together = self.bands[band].shift(0, numbers[copy] * stride).localize(self.queries, keys)

        # Each round's keys get a buffer of their own, so its bands move back to row 0.
        first_rows = keys.below(numbers * stride)
        copy = first_rows.searchsorted(together.k0, "right") - 1
        together = together.shift(0, -first_rows[copy])
        bounds = copy.searchsorted(np.arange(len(numbers) + 1)).tolist()
        return [together[start:stop] for start, stop in pairwise(bounds)]

    def rounds(self, incoming: Transfers, outgoing: Transfers, numbers: Ints) -> list[Round]:
        outgoing = outgoing.select(np.lexsort((outgoing.start, outgoing.receiver)))
        first_rows = runs_of(self.kv_layout).row_of(outgoing.start)
        end_rows = first_rows + outgoing.rows
        nothing = self.local.rows(0, 0)
        rounds = []
        for number, remote in zip(numbers, self._remote_bands(incoming, numbers), strict=True):
            arriving = incoming.select(incoming.round == number)
            arrival = Arrival(arriving.owner, arriving.start, arriving.stop)
            is_sent = outgoing.round == number
            peers, starts, stops = outgoing.receiver[is_sent], first_rows[is_sent], end_rows[is_sent]
            step = Round(
                send=Rows(starts, stops),
                send_counts=_counts(peers, stops - starts),
                send_runs=_one_run_each(peers, starts, stops),
                arrival=arrival,
                remote=Block(remote, self.queries, arrival.positions),
                local=nothing,
            )
            rounds.append(step)
        return rounds


@cached(16)
def schedule(mask: Mask, layout: Layout, kv_layout: Layout) -> Schedule:
    return Schedule(bands(mask, layout.seq_len, kv_layout.seq_len), layout, kv_layout)


@cached(CACHED_PLANS)
def ring_plan(mask: Mask, layout: Layout, kv_layout: Layout, rank: int) -> Plan:
    """The plan of `p2p`: rounds that every rank takes equally long over, with bounded buffers."""
    whole = schedule(mask, layout, kv_layout)
    planner = _Planner(whole, rank)
    if whole.equal_rounds is None:
        incoming, outgoing = whole.ring_transfers(rank)
        return Plan(planner.local, planner.rounds(incoming, outgoing, np.union1d(incoming.round, outgoing.round)))
    transfers, count, opening_work = whole.equal_rounds
    incoming = transfers.select(transfers.receiver == rank)
    outgoing = transfers.select(transfers.owner == rank)
    rounds = planner.rounds(incoming, outgoing, np.arange(count))

    remote_work = ints([_pairs(each.remote) for each in rounds])
    spare_work = _pairs(planner.local) - opening_work
    fill_work = top_up(remote_work[:, None], ints(spare_work))[:, 0]
    opening, *fills = _split(planner.local, opening_work + offsets(fill_work)[:-1])
    return Plan(opening, [replace(each, local=fill) for each, fill in zip(rounds, fills, strict=True)])


@cached(CACHED_PLANS)
def gather_plan(mask: Mask, layout: Layout, kv_layout: Layout, rank: int) -> Plan:
    """The plan of `all_gather`: one round that every rank takes part in, or none if no rank needs it."""
    whole = schedule(mask, layout, kv_layout)
    planner = _Planner(whole, rank)
    incoming, outgoing = (side._replace(round=np.zeros_like(side.round)) for side in whole.ring_transfers(rank))
    numbers = ints([0] if whole.fetched.any() else [])
    return Plan(planner.local, planner.rounds(incoming, outgoing, numbers))


@cached(CACHED_PLANS)
def local_block(mask: Mask, q_len: int, kv_len: int) -> Block:
    return Block(bands(mask, q_len, kv_len), Ranges.whole(q_len), Ranges.whole(kv_len))


@cached(CACHED_PLANS)
def block_arrival(layout: Layout, first_rank: int, size: int) -> Arrival:
    """How the shards of `size` consecutive ranks come together. Owners count from `first_rank`."""
    runs = runs_of(layout)
    owners = runs.owners - first_rank
    inside = (owners >= 0) & (owners < size)
    return Arrival(owners[inside], runs.starts[inside], runs.stops[inside])


@cached(CACHED_PLANS)
def one_row_each(ranks: int) -> Arrival:
    owners = np.arange(ranks)
    return Arrival(owners, owners, owners + 1)
