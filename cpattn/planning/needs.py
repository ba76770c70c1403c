"""Which keys each rank's queries see, and how much work they bring. It follows from mask and layouts alone."""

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


class Spans(NamedTuple):
    """Runs of key positions, each of one rank."""

    rank: Ints
    start: Ints
    stop: Ints

    def select(self, which: Ints | Bools) -> Spans:
        return Spans._make(column[which] for column in self)


class Transfers(NamedTuple):
    """Runs of keys, each inside one run of the layout, that `receiver` needs from `owner`."""

    receiver: Ints
    owner: Ints
    start: Ints
    stop: Ints

    def select(self, which: Ints | Bools) -> Transfers:
        return Transfers._make(column[which] for column in self)

    @property
    def rows(self) -> Ints:
        return self.stop - self.start

    @property
    def wanted(self) -> Spans:
        return Spans(self.receiver, self.start, self.stop)


def overlap(wanted: Spans, held: Spans) -> tuple[Transfers, Ints]:
    """Where wanted runs meet held ones, which ascend; and the wanted run of each."""
    want, run = overlaps(wanted.start, wanted.stop, held.start, held.stop)
    start = np.maximum(wanted.start[want], held.start[run])
    stop = np.minimum(wanted.stop[want], held.stop[run])
    return Transfers(wanted.rank[want], held.rank[run], start, stop), want


def meet(wanted: Spans, held: Spans) -> Transfers:
    """Where ranks want what other ranks hold."""
    transfers, _ = overlap(wanted, held)
    return transfers.select(transfers.receiver != transfers.owner)


class Needs:
    def __init__(self, bands: Bands, layout: Layout, kv_layout: Layout) -> None:
        self.bands = bands
        self.layout = layout
        self.kv_layout = kv_layout
        self.ranks = layout.ranks
        self.keys = runs_of(kv_layout)
        self.held = Spans(self.keys.owners, self.keys.starts, self.keys.stops)
        # Each rank gets its own copy of the key axis, so that one array operation serves all ranks.
        self.stride = kv_layout.seq_len + 1

        queries = runs_of(layout)
        band, run = overlaps(bands.q0, bands.q1, queries.starts, queries.stops)
        rank = queries.owners[run]
        self._pieces = bands[band].clip(queries.starts[run], queries.stops[run]).shift(0, rank * self.stride)
        self.work = sum_by(rank, self._pieces.pairs(), self.ranks)  # visible pairs per rank
        self.seen = self.spans_of(Ranges(self._pieces.k0, self._pieces.k1))  # its own keys among them

    def on_own_axes(self, spans: Spans) -> tuple[Ints, Ints]:
        return spans.start + spans.rank * self.stride, spans.stop + spans.rank * self.stride

    def spans_of(self, on_own_axes: Ranges) -> Spans:
        rank, start = np.divmod(on_own_axes.starts, self.stride)
        return Spans(rank, start, start + on_own_axes.stops - on_own_axes.starts)

    def within_groups(self, wanted: Spans, group_of_rank: Ints) -> tuple[Transfers, Ints]:
        """As `overlap`, with only the keys that are held in the wanting rank's own group."""

        def on_group_axes(spans: Spans) -> Spans:
            shift = group_of_rank[spans.rank] * self.stride
            return Spans(spans.rank, spans.start + shift, spans.stop + shift)

        held = on_group_axes(self.held)
        found, want = overlap(on_group_axes(wanted), held.select(held.start.argsort()))
        shift = group_of_rank[found.receiver] * self.stride
        return found._replace(start=found.start - shift, stop=found.stop - shift), want

    @property
    def key_edges(self) -> Spans:
        """Between their starts and stops, a rank's work per key changes only along a diagonal."""
        if len(np.unique(self.bands.b0)) > 1:  # unlike batch rows have very many, and even each other out
            return self.seen
        rank, start = np.divmod(self._pieces.k0, self.stride)
        return Spans(rank, start, start + self._pieces.k1 - self._pieces.k0)

    def transfers_of(self, rank: int) -> tuple[Transfers, Transfers]:
        """What `rank` needs from others, and what they need from it."""
        incoming = meet(self.seen.select(self.seen.rank == rank), self.held)
        return incoming, meet(self.seen, self.held.select(self.held.rank == rank))

    @cached_property
    def _own(self) -> Transfers:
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
        """The number of foreign rows that each rank needs."""
        return sum_by(self.seen.rank, self.seen.stop - self.seen.start, self.ranks) - self._own_rows

    @cached_property
    def wanted_of(self) -> Ints:
        """The rows that others need of each rank, counted once for each that does."""

        def rows_from(edges: Ints) -> Ints:
            """For each bound of the layout, the sum of its distances from the edges below it."""
            edges = np.sort(edges)
            below = edges.searchsorted(self.keys.bounds)
            return below * self.keys.bounds - offsets(edges)[below]

        by_run = np.diff(rows_from(self.seen.start) - rows_from(self.seen.stop))
        return sum_by(self.held.rank, by_run, self.ranks) - self._own_rows

    def work_on(self, spans: Spans) -> Ints:
        """The visible pairs between each span's keys and its rank's queries. They ascend by rank and start."""
        starts, stops = self.on_own_axes(spans)
        pieces = self._pieces
        piece, span = overlaps(pieces.k0, pieces.k1, starts, stops)
        k0, k1 = starts[span], stops[span]
        # Most spans lie where all the queries of a piece see them, and need no clipping.
        pairs = (k1 - k0) * pieces.pairs_per_full_key()[piece]
        at_edge = (k0 < (pieces.k0 + pieces.lower_corner)[piece]) | (k1 > (pieces.k1 - pieces.upper_corner)[piece])
        pairs[at_edge] = pieces[piece[at_edge]].clip(k0=k0[at_edge], k1=k1[at_edge]).pairs()
        return sum_by(span, pairs, len(starts))

    @cached_property
    def runs_met(self) -> Ints:
        """How many runs of the layout each rank needs keys of."""
        met = self.keys.starts.searchsorted(self.seen.stop) - self.keys.stops.searchsorted(self.seen.start, "right")
        return sum_by(self.seen.rank, met, self.ranks)

    @property
    def is_finely_dealt(self) -> bool:
        """As by per-document zigzag. All pairs of ranks are then alike, and listing all transfers would be slow."""
        return self.runs_met.sum() > max(4 * self.ranks**2, 30_000) and len(self.keys.bounds) > 16 * self.ranks


@cached(16)
def needs_of(mask: Mask, layout: Layout, kv_layout: Layout) -> Needs:
    return Needs(bands(mask, layout.seq_len, kv_layout.seq_len), layout, kv_layout)
