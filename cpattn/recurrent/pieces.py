"""The pieces into which a layout cuts the documents, and what must travel between them.

A *piece* is a run of one document's tokens on one rank. The rows of a batch are taken end to end.

    documents   a a a a a a b b . .
    ranks       0 0 1 1 0 0 0 1 1 1
    pieces      [ ] [ ] [ ] [][]
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import Ints, expand, overlaps
from cpattn_kernels.runtime.caches import cached

from ..sequence import links
from ..sequence.layout import Layout, runs_of
from ..sequence.mask import Mask


class Messages(NamedTuple):
    """Each takes an item, which is a piece's summary or a token's row, from its holder to a rank that needs it."""

    item: Ints
    holder: Ints
    target: Ints


class Halo(NamedTuple):
    """The tokens just before each piece, in its document."""

    piece: Ints
    distance: Ints  # 1 for the token next to the piece
    messages: Messages  # an item is a row among its holder's real tokens


class DocumentSplit:
    """All ranks' pieces, in the order of the batch. Every attribute has an entry for each."""

    def __init__(self, mask: Mask, layout: Layout, batch: int) -> None:
        runs, found = runs_of(layout), links.documents(mask, layout.seq_len)
        is_kept = found.start < found.stop
        start, stop, row = found.start[is_kept], found.stop[is_kept], found.batch_row[is_kept]
        if found.batch_size is None:
            start, stop, row = np.tile(start, batch), np.tile(stop, batch), np.arange(batch).repeat(len(start))
        document, run = overlaps(start, stop, runs.starts, runs.stops)
        self.layout = layout
        self.owner = runs.owners[run]
        self.start = np.maximum(start[document], runs.starts[run])
        self.length = np.minimum(stop[document], runs.stops[run]) - self.start
        self.batch_row = row[document]
        self.offset = self.start - start[document]  # in its document
        self.first = document.searchsorted(document)  # its document's first piece
        self.is_last = document.searchsorted(document, "right") - 1 == np.arange(len(document))

    def rows_of(self, rank: int) -> Ints:
        """The rank's real tokens, among its `batch * local tokens` rows."""
        runs, own = runs_of(self.layout), self.owner == rank
        first = self.batch_row[own] * runs.counts[rank] + runs.row_of(self.start[own])
        return expand(first, first + self.length[own])[1]

    def owners_by_token(self) -> Ints:
        return self.owner.repeat(self.length)

    @cached_property
    def _latest(self) -> Ints:
        """Each rank's last piece of each document. It needs the summaries of all pieces before that."""
        key = self.first * self.layout.ranks + self.owner
        _, from_end = np.unique(key[::-1], return_index=True)
        return len(key) - 1 - from_end

    def summary_messages(self) -> Messages:
        """By document, then target, then piece."""
        wanting, piece = expand(self.first[self._latest], self._latest)
        return Messages(piece, self.owner[piece], self.owner[self._latest][wanting])

    def summary_bytes(self, summary: int, transition: int) -> int:
        """What all ranks send to others. A document's first piece needs no transition."""
        latest = self._latest
        first = self.first[latest]
        summaries = int((latest - first).sum()) - (len(self.owner) - len(latest))
        return summaries * (summary + transition) - int((self.owner[latest] != self.owner[first]).sum()) * transition

    def halo(self, reach: int) -> Halo:
        piece, distance = expand(np.ones_like(self.offset), np.minimum(self.offset, reach) + 1)
        # Counted over all real tokens of the batch, a document's pieces lie end to end.
        begins = self.length.cumsum() - self.length
        token = begins[piece] - distance
        source = begins.searchsorted(token, "right") - 1
        by_owner = self.owner.argsort(kind="stable")
        before = self.length[by_owner].cumsum() - self.length[by_owner]
        first_row = np.empty_like(begins)
        first_row[by_owner] = before - before[self.owner[by_owner].searchsorted(self.owner[by_owner])]
        row = first_row[source] + token - begins[source]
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
