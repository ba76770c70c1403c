"""Trees of segments, in which a token sees the path from its root."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import Ints, expand, offsets

from ..utils import checks, limits


class Tree(NamedTuple):
    lengths: Ints
    parents: Ints

    @staticmethod
    def checked(lengths: Any, parents: Any) -> Tree:
        tree = Tree(checks.integers("lengths", lengths), checks.integers("parents", parents))
        if len(tree.lengths) != len(tree.parents):
            raise ValueError(f"lengths has {len(tree.lengths)} segments, but parents has {len(tree.parents)}")
        limits.check("lengths", len(tree.lengths), "documents")
        if (tree.lengths < 0).any():
            raise ValueError(f"lengths must not be negative, got {tree.lengths.min()}")
        limits.check("lengths", sum(tree.lengths.tolist()), "tokens")
        wrong = np.flatnonzero((tree.parents < -1) | (tree.parents >= np.arange(len(tree.parents))))
        if len(wrong):
            raise ValueError(
                f"segment {wrong[0]} has the parent {tree.parents[wrong[0]]}; "
                "a parent must be an earlier segment, or -1 for a root"
            )
        return tree

    def depths(self) -> Ints:
        """The number of tokens on the path before each segment."""
        lengths, depths = self.lengths.tolist(), [0] * len(self.lengths)
        for segment, parent in enumerate(self.parents.tolist()):
            if parent >= 0:
                depths[segment] = depths[parent] + lengths[parent]
        return np.array(depths, dtype=np.int64)

    def nearest_with_tokens(self) -> Ints:
        """Of each segment's ancestors, or -1."""
        nearest = self.parents.tolist()
        for segment, parent in enumerate(nearest):
            if parent >= 0 and not self.lengths[parent]:
                nearest[segment] = nearest[parent]
        return np.array(nearest, dtype=np.int64)

    def positions(self) -> Ints:
        depths = self.depths()
        return expand(depths, depths + self.lengths)[1]

    def _joined(self) -> tuple[Ints, Ints]:
        """A segment that directly follows its parent continues the parent's *stretch*.

        Returns each segment's stretch, and each stretch's first segment.
        """
        begins = self.parents != np.arange(len(self.parents)) - 1
        begins[:1] = True
        return begins.cumsum() - 1, np.flatnonzero(begins)

    def bands(self, reach: int) -> Bands:
        """A band for each stretch and each stretch on its path. A query sees `reach` keys before it on that path."""
        bounds = offsets(self.lengths)
        stretch_of, first = self._joined()
        q0, q1 = bounds[first], bounds[np.append(first, len(self.lengths))[1:]]
        shift = q0 - self.depths()[first]  # a token's place in the sequence, less that on its path
        parts = [Bands.of(q0, q1, q0, q1, -reach, 0)]
        stretch, ancestor = np.arange(len(first)), self.parents[first]
        count = len(first)
        while (ancestor >= 0).any():
            stretch, ancestor = stretch[ancestor >= 0], ancestor[ancestor >= 0]
            count = limits.check("the tree", count + len(stretch), "bands")
            seen = stretch_of[ancestor]
            lo = shift[seen] - shift[stretch] - reach
            parts.append(Bands.of(q0[stretch], q1[stretch], q0[seen], bounds[ancestor + 1], lo))
            ancestor = self.parents[first[seen]]
        return Bands.join(parts)
