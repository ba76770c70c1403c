"""Which keys each rank's queries see, and how much work they bring.

Takes: a mask, and the layouts of the queries and the keys.
Gives: `Needs`, on which all schedules and the cost model build. Work is counted in visible pairs of query and key.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import Bools, Ints, Ranges, offsets, overlaps, sum_by
from cpattn_kernels.runtime.caches import cached

from ..sequence.geometry import bands
from ..sequence.layout import Layout, runs_of
from ..sequence.mask import Mask

# Past all three of these, a layout is fine-grained.
_MANY_REQUESTS = 30_000
_MANY_REQUESTS_PER_PAIR = 4  # of ranks
_MANY_RUNS_PER_RANK = 16


class KeyRanges(NamedTuple):
    """Ranges of key positions, each with a rank that holds it or needs it."""

    rank: Ints
    start: Ints
    stop: Ints

    def select(self, which: Ints | Bools) -> KeyRanges:
        return KeyRanges._make(column[which] for column in self)


class KeyRequests(NamedTuple):
    """Ranges of keys, each inside one run of the layout, that `receiver` needs from `owner`."""

    receiver: Ints
    owner: Ints
    start: Ints
    stop: Ints

    def select(self, which: Ints | Bools) -> KeyRequests:
        return KeyRequests._make(column[which] for column in self)

    @property
    def rows(self) -> Ints:
        return self.stop - self.start

    @property
    def wanted(self) -> KeyRanges:
        return KeyRanges(self.receiver, self.start, self.stop)


def intersect(wanted: KeyRanges, held: KeyRanges) -> tuple[KeyRequests, Ints]:
    """The parts of `wanted` that lie in `held`, which ascends; and for each part, its index in `wanted`."""
    want, run = overlaps(wanted.start, wanted.stop, held.start, held.stop)
    start = np.maximum(wanted.start[want], held.start[run])
    stop = np.minimum(wanted.stop[want], held.stop[run])
    return KeyRequests(wanted.rank[want], held.rank[run], start, stop), want


def remote_requests(wanted: KeyRanges, held: KeyRanges) -> KeyRequests:
    """The parts of `wanted` that another rank holds."""
    requests, _ = intersect(wanted, held)
    return requests.select(requests.receiver != requests.owner)


class Needs:
    """What the queries of all ranks need.

    Attributes:
        held: The keys that each rank holds, by position.
        seen: The keys that each rank's queries see, its own among them, by rank and position.
        work: The visible pairs of each rank.
        stride: More than any key position. `position + rank * stride` gives each rank its own copy of the key axis,
            so that one array operation serves all ranks.
    """

    def __init__(self, bands: Bands, layout: Layout, kv_layout: Layout) -> None:
        self.bands = bands
        self.layout = layout
        self.kv_layout = kv_layout
        self.ranks = layout.ranks
        self.keys = runs_of(kv_layout)
        self.held = KeyRanges(self.keys.owners, self.keys.starts, self.keys.stops)
        self.stride = kv_layout.seq_len + 1

        queries = runs_of(layout)
        band, run = overlaps(bands.q0, bands.q1, queries.starts, queries.stops)
        rank = queries.owners[run]
        self._pieces = bands[band].clip(queries.starts[run], queries.stops[run]).shift(0, rank * self.stride)
        self.work = sum_by(rank, self._pieces.pairs(), self.ranks)
        self.seen = self.from_rank_axes(Ranges(self._pieces.k0, self._pieces.k1))

    def to_rank_axes(self, ranges: KeyRanges) -> tuple[Ints, Ints]:
        return ranges.start + ranges.rank * self.stride, ranges.stop + ranges.rank * self.stride

    def from_rank_axes(self, shifted: Ranges) -> KeyRanges:
        rank, start = np.divmod(shifted.starts, self.stride)
        return KeyRanges(rank, start, start + shifted.stops - shifted.starts)

    def within_groups(self, wanted: KeyRanges, group_of_rank: Ints) -> tuple[KeyRequests, Ints]:
        """As `intersect`, with only the keys that are held in the wanting rank's own group."""

        def on_group_axes(ranges: KeyRanges) -> KeyRanges:
            shift = group_of_rank[ranges.rank] * self.stride
            return KeyRanges(ranges.rank, ranges.start + shift, ranges.stop + shift)

        held = on_group_axes(self.held)
        found, want = intersect(on_group_axes(wanted), held.select(held.start.argsort()))
        shift = group_of_rank[found.receiver] * self.stride
        return found._replace(start=found.start - shift, stop=found.stop - shift), want

    @property
    def key_edges(self) -> KeyRanges:
        """Ranges within which a rank's work per key is constant, but for the slope of a diagonal."""
        if len(np.unique(self.bands.b0)) > 1:  # unlike batch rows have very many, and even each other out
            return self.seen
        rank, start = np.divmod(self._pieces.k0, self.stride)
        return KeyRanges(rank, start, start + self._pieces.k1 - self._pieces.k0)

    def requests_of(self, rank: int) -> tuple[KeyRequests, KeyRequests]:
        """What `rank` needs from others, and what they need from it."""
        incoming = remote_requests(self.seen.select(self.seen.rank == rank), self.held)
        return incoming, remote_requests(self.seen, self.held.select(self.held.rank == rank))

    @cached_property
    def _own(self) -> KeyRequests:
        return self.within_groups(self.seen, np.arange(self.ranks))[0]

    @cached_property
    def own_work(self) -> Ints:
        """Of each rank, on its own keys."""
        return sum_by(self._own.receiver, self.work_on(self._own.wanted), self.ranks)

    @cached_property
    def _own_rows(self) -> Ints:
        return sum_by(self._own.receiver, self._own.rows, self.ranks)

    @cached_property
    def fetched(self) -> Ints:
        """The number of remote keys that each rank needs."""
        return sum_by(self.seen.rank, self.seen.stop - self.seen.start, self.ranks) - self._own_rows

    @cached_property
    def requested(self) -> Ints:
        """The rows that others need of each rank, counted once for each that does."""

        def rows_from(edges: Ints) -> Ints:
            """For each bound of the layout, the sum of its distances from the edges below it."""
            edges = np.sort(edges)
            below = edges.searchsorted(self.keys.bounds)
            return below * self.keys.bounds - offsets(edges)[below]

        by_run = np.diff(rows_from(self.seen.start) - rows_from(self.seen.stop))
        return sum_by(self.held.rank, by_run, self.ranks) - self._own_rows

    def work_on(self, ranges: KeyRanges) -> Ints:
        """The visible pairs between each range's keys and its rank's queries. They ascend by rank and start."""
        starts, stops = self.to_rank_axes(ranges)
        pieces = self._pieces
        piece, span = overlaps(pieces.k0, pieces.k1, starts, stops)
        k0, k1 = starts[span], stops[span]
        # Most ranges lie where all the queries of a piece see them, and need no clipping.
        pairs = (k1 - k0) * pieces.pairs_per_full_key()[piece]
        at_edge = (k0 < (pieces.k0 + pieces.lower_corner)[piece]) | (k1 > (pieces.k1 - pieces.upper_corner)[piece])
        pairs[at_edge] = pieces[piece[at_edge]].clip(k0=k0[at_edge], k1=k1[at_edge]).pairs()
        return sum_by(span, pairs, len(starts))

    @cached_property
    def runs_needed(self) -> Ints:
        """How many runs of the layout each rank needs keys of."""
        met = self.keys.starts.searchsorted(self.seen.stop) - self.keys.stops.searchsorted(self.seen.start, "right")
        return sum_by(self.seen.rank, met, self.ranks)

    @property
    def is_fine_grained(self) -> bool:
        """As under zigzag for each document. All pairs of ranks are then alike, and listing all requests is slow."""
        has_many_requests = self.runs_needed.sum() > max(_MANY_REQUESTS_PER_PAIR * self.ranks**2, _MANY_REQUESTS)
        return has_many_requests and len(self.keys.bounds) > _MANY_RUNS_PER_RANK * self.ranks


@cached(16)
def needs_of(mask: Mask, layout: Layout, kv_layout: Layout) -> Needs:
    return Needs(bands(mask, layout.seq_len, kv_layout.seq_len), layout, kv_layout)
