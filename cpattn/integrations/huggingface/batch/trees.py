"""A model numbers a tree's tokens, and finds its images, as if they were one sequence. This puts that right."""

from __future__ import annotations

import numpy as np

from cpattn_kernels.indexing.ranges import Ints, offsets

from ....sequence.mask import Mask, tree_of
from ....sequence.tree import Tree

_CURE = "pass those sequences as separate rows"


def _plain_tree(mask: Mask, what: str, cure: str) -> Tree:
    tree = tree_of(mask)
    if tree is None:
        raise ValueError(f"{what} follow the paths of a plain Mask.tree, but not of a combined mask; {cure}")
    return tree


def along_paths(mask: Mask, positions: Ints) -> Ints:
    """From positions that run through the whole tree, `[..., tokens]`, to those of each path as its own sequence.

    An image takes up fewer positions than it has tokens. So a segment counts as far as the model has counted.
    """
    tree = _plain_tree(mask, "the model's own positions", "pass the tree's positions as position_ids")
    bounds = offsets(tree.lengths).clip(max=positions.shape[-1] - 1)
    first = positions[..., bounds[:-1]]
    if positions.ndim == 3 and (first[-3:] != first[-1]).any():
        raise ValueError(f"the tree forks inside an image; {_CURE}")
    counted = positions[..., bounds[1:]] - first
    begins = np.repeat(positions[..., :1], len(tree.parents), axis=-1)
    for segment, parent in enumerate(tree.parents.tolist()):
        if parent >= 0:
            begins[..., segment] = begins[..., parent] + counted[..., parent]
    shifts = np.repeat(begins - first, tree.lengths, axis=-1)
    padding = [(0, 0)] * (positions.ndim - 1) + [(0, positions.shape[-1] - shifts.shape[-1])]
    return positions + np.pad(shifts, padding)


def check_blocks(mask: Mask, blocks: Ints) -> None:
    """`blocks` is `[batch, tokens]`. Tokens with the same number from 0 up see each other."""
    tree = _plain_tree(mask, "the model's images", _CURE)
    segment = np.repeat(np.arange(len(tree.lengths)), tree.lengths)
    for row in blocks[:, : len(segment)]:
        pairs = np.unique(np.stack([row, segment])[:, row >= 0], axis=1)
        if len(np.unique(pairs[0])) < pairs.shape[1]:
            raise ValueError(f"the tree forks inside an image or a prefix, whose tokens all see each other; {_CURE}")
