"""Cutting a batch into pieces that attend only within themselves, so that they can lie end to end in one row.

    batch       a a a b b . .        row     a a a b b c c
                . . c c . . .

A piece is a document, with any padding around it whose results are needed.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import Bools, Ints, overlaps

from ....sequence import geometry
from ....sequence.mask import Mask
from .structure import Structure


def from_first_to_last(needed: Bools) -> Bools:
    """In each row. Windows count the tokens in between, so those stay too."""
    return (needed.cumsum(axis=1) > 0) & (needed[:, ::-1].cumsum(axis=1) > 0)[:, ::-1]


class Pieces(NamedTuple):
    """`starts` and `stops` count the batch's tokens row after row. `prompts.py` explains the last two fields."""

    shape: tuple[int, int]  # of the batch
    starts: Ints
    stops: Ints
    are_documents: bool  # whether none has padding
    prompt_lengths: Ints
    digests: np.ndarray

    @staticmethod
    def of(structure: Structure, kept: Bools, by_rows: bool = False) -> Pieces:
        """`kept` is one run of tokens in each row. With `by_rows`, that is a piece whatever its documents are."""
        is_first = kept & (kept.cumsum(axis=1) == 1)
        if not by_rows:
            is_first |= structure.starts & (structure.real.cumsum(axis=1) > 1)
        is_last = kept & ~np.pad((kept & ~is_first)[:, 1:], ((0, 0), (0, 1)))
        are_documents = not by_rows and not (kept & ~structure.real).any()
        batch, length = structure.shape
        starts, stops = np.flatnonzero(is_first), np.flatnonzero(is_last) + 1
        no_prompts = np.zeros_like(starts), np.zeros(len(starts), dtype="S1")
        return Pieces((batch, length), starts, stops, are_documents, *no_prompts)

    @property
    def lengths(self) -> Ints:
        return self.stops - self.starts

    def bands_of(self, mask: Mask) -> Bands:
        """What a mask of the batch shows within the pieces, counted as `starts` are."""
        batch, length = self.shape
        shown = geometry.bands(mask, length, length).end_to_end(batch, length, length)
        band, piece = overlaps(shown.q0, shown.q1, self.starts, self.stops)
        return shown[band].clip(self.starts[piece], self.stops[piece], self.starts[piece], self.stops[piece])
