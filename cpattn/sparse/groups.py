"""The groups of a batch: so many tokens each, counted from their document's start. Padding is skipped.

documents   a a a a a . a a b b b b
groups of 3 0 0 0 1 1 . 1 2 3 3 3 4        2 and 4 are unfinished
"""

from __future__ import annotations

import numpy as np

from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import Ints, Ranges
from cpattn_kernels.runtime.caches import cached

from ..sequence import geometry, links
from ..sequence.mask import Mask


def bands_by_place(mask: Mask, length: int, batch: int) -> Bands:
    geometry.check_batch(mask, batch)
    return geometry.bands(mask, length, length).end_to_end(batch, length, length)


class Groups:
    """A key that no query sees is padding.

    Attributes:
        members: `[groups, size]`: the places of each group's tokens, and then -1.
        of_place: Each place's group, or -1.
        before: The number of tokens before each group in its document.
        finished: The groups that have all their tokens.
    """

    def __init__(self, mask: Mask, length: int, batch: int, size: int) -> None:
        geometry.refuse_tree(mask, "groups of tokens are counted", "pass the sequences as rows or packed documents")
        bands, found = bands_by_place(mask, length, batch), links.documents(mask, length)
        places = Ranges(bands.k0, bands.k1).positions()
        starts = found.fill(length, found.start, outside=0) + np.arange(batch)[:, None] * length
        is_new = np.diff(starts.ravel()[places], prepend=-1) != 0
        before = np.arange(len(places)) - np.flatnonzero(is_new)[is_new.cumsum() - 1]  # in its document
        begins = before % size == 0
        group = begins.cumsum() - 1
        self.members = np.full((int(begins.sum()), size), -1)
        self.members[group, before % size] = places
        self.of_place = np.full(batch * length, -1)
        self.of_place[places] = group
        self.before = before[begins]
        self.finished = np.flatnonzero(self.members[:, -1] >= 0)

    @property
    def last_places(self) -> Ints:
        """Of the finished groups. A pooled key lies there."""
        return self.members[self.finished, -1]


@cached(8)
def groups_of(mask: Mask, length: int, batch: int, size: int) -> Groups:
    return Groups(mask, length, batch, size)
