"""The pieces into which a layout cuts the documents, and what must travel between them.

A *piece* is a run of one document's tokens on one rank. The rows of a batch are taken end to end.

    documents   a a a a a a b b . .
    ranks       0 0 1 1 0 0 0 1 1 1
    pieces      [ ] [ ] [ ] [][]

A tree's segments are cut in the same way. The first piece of a segment continues the last piece of its parent.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import Ints, distinct, expand, offsets, overlaps
from cpattn_kernels.runtime.caches import cached

from ..sequence import links
from ..sequence.layout import Layout, runs_of
from ..sequence.mask import Mask, tree_of


class Messages(NamedTuple):
    """Each takes an item, which is a piece's summary or a token's row, from its holder to a rank that needs it."""

    item: Ints
    holder: Ints
    target: Ints


class Halo(NamedTuple):
    """The tokens just before each piece, in its document or on its path."""

    piece: Ints
    distance: Ints  # 1 for the token next to the piece
    messages: Messages  # an item is a row among its holder's real tokens


class _Segments(NamedTuple):
    """Documents, or the segments of a tree. None is empty."""

    start: Ints
    stop: Ints
    batch_row: Ints
    parent: Ints  # or -1
    depth: Ints  # the number of tokens on the path before it


def _segments_of(mask: Mask, length: int, batch: int) -> _Segments:
    found, tree = links.documents(mask, length), tree_of(mask)
    start, stop, row = found.start, found.stop, found.batch_row
    parent, depth = np.full(len(start), -1), np.zeros_like(start)
    if tree is not None:
        bounds = offsets(tree.lengths)
        start, stop, row = bounds[:-1], bounds[1:], np.zeros_like(tree.lengths)
        parent, depth = tree.nearest_with_tokens(), tree.depths()
    is_kept = start < stop
    parent = np.where(parent < 0, -1, (is_kept.cumsum() - 1)[parent])
    segments = _Segments(*(column[is_kept] for column in (start, stop, row, parent, depth)))
    if found.batch_size is not None:
        return segments
    start, stop, _, parent, depth = (np.tile(column, batch) for column in segments)
    row = np.arange(batch).repeat(len(segments.start))
    return _Segments(start, stop, row, np.where(parent < 0, -1, parent + row * len(segments.start)), depth)


class _Needs(NamedTuple):
    """Each rank needs the summaries of a segment's pieces from `first` up to `stop`. By segment, and then rank."""

    rank: Ints
    first: Ints
    stop: Ints


class DocumentSplit:
    """All ranks' pieces, in the order of the batch. Every attribute has an entry for each.

    Attributes:
        offset: The number of tokens before it in its document, or on its path.
        previous: The piece that it continues, or -1.
        level: The number of pieces before it in its document, or on its path.
        is_last: Whether no piece continues it.
    """

    def __init__(self, mask: Mask, layout: Layout, batch: int) -> None:
        runs, segments = runs_of(layout), _segments_of(mask, layout.seq_len, batch)
        segment, run = overlaps(segments.start, segments.stop, runs.starts, runs.stops)
        self.layout = layout
        self.owner = runs.owners[run]
        self.start = np.maximum(segments.start[segment], runs.starts[run])
        self.length = np.minimum(segments.stop[segment], runs.stops[run]) - self.start
        self.batch_row = segments.batch_row[segment]
        self.offset = self.start - segments.start[segment] + segments.depth[segment]
        self._segment, self._parent = segment, segments.parent
        self._bounds = bounds = segment.searchsorted(np.arange(len(segments.start) + 1))  # of each segment's pieces

        piece = np.arange(len(segment))
        self.previous = piece - 1
        self.previous[bounds[:-1]] = bounds[segments.parent + 1] - 1
        self.is_last = ~np.isin(piece, self.previous)
        levels = np.zeros(len(segments.start), dtype=np.int64)
        for child in np.flatnonzero(segments.parent >= 0).tolist():
            parent = segments.parent[child]
            levels[child] = levels[parent] + bounds[parent + 1] - bounds[parent]
        self.level = piece - bounds[segment] + levels[segment]

    def rows_of(self, rank: int) -> Ints:
        """The rank's real tokens, among its `batch * local tokens` rows."""
        runs, own = runs_of(self.layout), self.owner == rank
        first = self.batch_row[own] * runs.counts[rank] + runs.row_of(self.start[own])
        return expand(first, first + self.length[own])[1]

    def owners_by_token(self) -> Ints:
        return self.owner.repeat(self.length)

    @cached_property
    def _needs(self) -> _Needs:
        """A rank needs all that comes before its own pieces: in their segment, and in the segments on its path."""
        ranks = self.layout.ranks
        keys, stops = [self._segment * ranks + self.owner], [np.arange(len(self.owner))]
        segment, rank = np.divmod(keys[0], ranks)
        while (has_parent := self._parent[segment] >= 0).any():
            keys.append(distinct(self._parent[segment[has_parent]] * ranks + rank[has_parent]))
            segment, rank = np.divmod(keys[-1], ranks)
            stops.append(self._bounds[segment + 1])
        key, which = np.unique(np.concatenate(keys), return_inverse=True)
        stop = np.zeros_like(key)
        np.maximum.at(stop, which, np.concatenate(stops))
        return _Needs(key % ranks, self._bounds[key // ranks], stop)

    def summary_messages(self) -> Messages:
        """By segment, then target, then piece."""
        need, piece = expand(self._needs.first, self._needs.stop)
        return Messages(piece, self.owner[piece], self._needs.rank[need])

    def summary_bytes(self, summary: int, transition: int) -> int:
        """What all ranks send to others. A document's first piece needs no transition."""
        rank, first, stop = self._needs
        count = len(self.owner)
        by_owner = np.sort(self.owner * count + np.arange(count))
        own = by_owner.searchsorted(rank * count + stop) - by_owner.searchsorted(rank * count + first)
        beginnings = (stop > first) & (self.offset[first] == 0) & (self.owner[first] != rank)
        return int((stop - first - own).sum()) * (summary + transition) - int(beginnings.sum()) * transition

    def halo(self, reach: int) -> Halo:
        piece, distance = expand(np.ones_like(self.offset), np.minimum(self.offset, reach) + 1)
        source, from_end = self.previous[piece], distance
        while (is_earlier := from_end > self.length[source]).any():
            from_end = np.where(is_earlier, from_end - self.length[source], from_end)
            source = np.where(is_earlier, self.previous[source], source)
        by_owner = self.owner.argsort(kind="stable")
        before = self.length[by_owner].cumsum() - self.length[by_owner]
        first_row = np.empty_like(before)
        first_row[by_owner] = before - before[self.owner[by_owner].searchsorted(self.owner[by_owner])]
        row = first_row[source] + self.length[source] - from_end
        return Halo(piece, distance, Messages(row, self.owner[source], self.owner[piece]))


class Sizes(NamedTuple):
    """In bytes."""

    token: int  # its inputs and its result
    summary: int
    transition: int


@cached(16)
def split_of(mask: Mask, layout: Layout, batch: int) -> DocumentSplit:
    return DocumentSplit(mask, layout, batch)


@cached(16)
def cheapest_split(mask: Mask, layout: Layout, batch: int, sizes: Sizes) -> DocumentSplit:
    """That of `layout`, or of the contiguous layout if moving the tokens there and back sends less."""
    given = split_of(mask, layout, batch)
    in_place = given.summary_bytes(sizes.summary, sizes.transition)
    if not in_place:
        return given
    contiguous = split_of(mask, Layout.contiguous(layout.seq_len, layout.ranks), batch)
    # Both splits have the same real tokens in the same order, so they are compared run by run.
    ends, other_ends = given.length.cumsum(), contiguous.length.cumsum()
    own, other = overlaps(ends - given.length, ends, other_ends - contiguous.length, other_ends)
    starts = np.maximum((ends - given.length)[own], (other_ends - contiguous.length)[other])
    shared = np.minimum(ends[own], other_ends[other]) - starts
    moved = int(shared[given.owner[own] != contiguous.owner[other]].sum())
    resharded = moved * sizes.token + contiguous.summary_bytes(sizes.summary, sizes.transition)
    return contiguous if resharded < in_place else given
