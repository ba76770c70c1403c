"""Pieces end to end in one row, in which a shared prompt stands once.

    pieces      p p p a a   q q b   p p p c         row     p p p a a q q b c

The first piece with a prompt is its *leader*, and keeps it. In the others, the tokens see the leader's copy.
"""

from __future__ import annotations

import numpy as np

from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import Ints, expand, offsets

from ....sequence import geometry
from ....sequence.mask import Mask, Regions, of_regions
from .masks import Edges


def _of_documents(lengths: Ints, edges: Edges) -> Mask:
    return Mask(cu_seqlens=offsets(lengths).tolist(), causal=edges.causal, window=edges.window, chunk=edges.chunk)


class JoinedPieces:
    """`starts` ascend, and count the tokens of the batch, or of several batches one after the other.

    Attributes:
        leaders: For each piece, the index of its leader.
        shared: The length of each piece's prompt, or 0 if it is alone with it.
        skipped: Likewise, but 0 for a leader.
        bounds: Where the rest of each piece lies in the row.
        length: That of the row, which is filled up to `least_length`.
    """

    def __init__(self, starts: Ints, lengths: Ints, prompt_lengths: Ints, leaders: Ints, least_length: int = 0) -> None:
        self.starts, self.lengths, self.leaders = starts, lengths, leaders
        self.shared = np.where(np.bincount(leaders)[leaders] > 1, prompt_lengths, 0)
        self.skipped = np.where(leaders == np.arange(len(leaders)), 0, self.shared)
        self.bounds = offsets(lengths - self.skipped)
        self.length = max(int(self.bounds[-1]), least_length)

    def tokens(self) -> Ints:
        """Those of the batch that stand in the row."""
        return expand(self.starts + self.skipped, self.starts + self.lengths)[1]

    def places_of(self, tokens: Ints) -> Ints:
        """Where these tokens of the batch, or their copies, lie in the row; -1 for those of no piece."""
        piece = self.starts.searchsorted(tokens, "right") - 1
        within, skipped = tokens - self.starts[piece], self.skipped[piece]
        first = np.where(within < skipped, self.bounds[self.leaders[piece]], self.bounds[piece] - skipped)
        return np.where((piece >= 0) & (within < self.lengths[piece]), first + within, -1)

    def documents(self, edges: Edges) -> Mask:
        """The mask under which each piece is a document."""
        if not self.shared.any():
            return _of_documents(self.lengths, edges)
        if edges == Edges(causal=True):  # a segment for each prompt, and one for each rest
            lengths = np.stack([self.shared - self.skipped, self.lengths - self.shared], axis=1).ravel()
            parents = np.stack([np.full_like(self.leaders, -1), 2 * self.leaders], axis=1).ravel()
            return Mask.tree(lengths.tolist(), parents.tolist())
        apart = offsets(self.lengths)
        return self._mask(geometry.bands(_of_documents(self.lengths, edges), apart[-1], apart[-1]), apart[:-1])

    def mask_of(self, shown: Bands) -> Mask:
        """From bands within the pieces, counted as `starts` are."""
        return self._mask(shown, self.starts)

    def _mask(self, shown: Bands, starts: Ints) -> Mask:
        piece = starts.searchsorted(shown.q0, "right") - 1
        start, skipped = starts[piece], self.skipped[piece]
        prompt_end = start + self.shared[piece]
        if len(shown.clip(q1=prompt_end, k0=prompt_end + 1)):
            raise NotImplementedError(
                "a prompt sees its own completion, as within an image, so cpattn cannot share it between rows; "
                "end the prompt with text"
            )
        own, leaders = self.bounds[piece], self.bounds[self.leaders[piece]]
        by = own - skipped - start
        to_own = shown.shift(by, by).clip(q0=own, k0=own)
        to_leaders = shown.shift(by, leaders - start).clip(q0=own, k1=leaders + skipped)
        return of_regions(Regions(self.length, self.length, None, Bands.join([to_own, to_leaders])))
