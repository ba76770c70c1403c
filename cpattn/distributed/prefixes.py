"""`PrefixTree`: sequences packed so that each common prefix is computed once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Ints, ints

from ..sequence.mask import Mask
from ..utils import checks
from .sharding import Sharding, loss_factor


class TreeBatch(NamedTuple):
    """This rank's part of a `PrefixTree`. A token at a fork has a label for each child, so labels list their rows."""

    tokens: Tensor  # `[1, local tokens]`
    positions: Tensor  # `[1, local tokens]`, along the path from the root
    rows: Tensor  # `[labels]`: which local token predicts each label
    labels: Tensor  # `[labels]`
    weights: Tensor  # `[labels]`, in float64


def _common_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _pack(sequences: list[Ints]) -> tuple[Ints, list[Ints]]:
    """The packed tokens, and each sequence's places among them.

    In sorted order, a sequence shares its longest prefix with the one before it, and adds only the rest.
    """
    pieces, paths = [ints([])], [ints([])] * len(sequences)
    total, before, path = 0, ints([]), ints([])
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
        shared = _common_length(before, sequences[index])
        before = sequences[index]
        pieces.append(before[shared:])
        path = paths[index] = np.concatenate([path[:shared], total + np.arange(len(before) - shared)])
        total += len(before) - shared
    return np.concatenate(pieces), paths


def _mask_of(paths: list[Ints], total: int) -> Mask:
    """A segment ends wherever a path jumps."""
    before = np.full(total, -1)
    for path in paths:
        before[path[1:]] = path[:-1]
    jumps = np.flatnonzero(before != np.arange(total) - 1)
    bounds = np.unique(np.concatenate([[0, total], jumps, before[jumps] + 1]))
    parents = bounds.searchsorted(before[bounds[:-1]], "right") - 1
    return Mask.tree(np.diff(bounds).tolist(), parents.tolist())


class PrefixTree:
    """Sequences with common prefixes, packed into one row in which each prefix stands once.

    Args:
        sequences: The token ids of each sequence, as lists or 1-D tensors, without padding.

    Attributes:
        tokens: The packed row, int64 `[1, tokens]`, on the device of the first sequence.
        positions: Each token's position in its sequences, `[1, tokens]`.
        mask: The `Mask.tree` under which each token sees what it would see in its sequences.
    """

    def __init__(self, sequences: Sequence[Sequence[int] | Tensor] | Tensor) -> None:
        if not len(sequences):
            raise ValueError("sequences is empty; pass at least one list of token ids")
        self._sequences = [checks.integers("each sequence", each) for each in sequences]
        tokens, self._paths = _pack(self._sequences)
        device = getattr(sequences[0], "device", "cpu")
        self.mask = _mask_of(self._paths, len(tokens))
        self.tokens = torch.from_numpy(tokens)[None].to(device)
        positions: Any = self.mask.positions
        self.positions: Tensor = positions[None].to(device)

    def __repr__(self) -> str:
        total = sum(map(len, self._paths))
        return f"<PrefixTree of {len(self._paths)} sequences: {self.tokens.shape[1]} tokens in place of {total}>"

    def unpack(self, x: Tensor) -> list[Tensor]:
        """Map a result back to the sequences. It is differentiable.

        Args:
            x: `[1, tokens, ...]`, for the whole tree.

        Returns:
            For each sequence, `[its length, ...]`.
        """
        checks.local_tensor("x", x)
        if x.shape[:2] != self.tokens.shape:
            raise ValueError(
                f"x must start with the shape {tuple(self.tokens.shape)}, got {tuple(x.shape)}; unshard it"
            )
        places = torch.from_numpy(np.concatenate(self._paths)).to(x.device)
        return list(x[0].index_select(0, places).split([len(path) for path in self._paths]))

    def shard(
        self,
        sharding: Sharding,
        labels: Sequence[Sequence[int] | Tensor] | None = None,
        *,
        ignore_index: int = -100,
        gradients: str = "mean",
    ) -> TreeBatch:
        """This rank's tokens and next-token labels. It communicates nothing.

        Averaged over the ranks, this loss and its gradients are those of the mean loss over the separate sequences:

            (cross_entropy(logits[0, batch.rows], batch.labels, reduction="none") * batch.weights).sum()

        Args:
            sharding: One for `tokens.shape[1]` tokens, best made with `mask`.
            labels: For each sequence, unshifted, with `ignore_index` at tokens that are not to be predicted.
                The default is the sequences.
            ignore_index: The label that counts for nothing.
            gradients: `"sum"` if your trainer sums them over the ranks, and does not average them.

        Returns:
            A named tuple of `tokens` and `positions`, `[1, local tokens]`, and `rows`, `labels` and `weights`,
            each `[local labels]`.
        """
        checks.instance("sharding", sharding, Sharding)
        tokens, positions = sharding.shard(self.tokens, 1), sharding.shard(self.positions, 1)
        predicting, predicted, _ = next_labels_of(self, labels)
        is_counted = predicted != ignore_index
        held = sharding.positions.numpy()
        is_own = is_counted & np.isin(predicting, held)
        pairs, counts = np.unique(np.stack([predicting[is_own], predicted[is_own]]), axis=1, return_counts=True)
        weights = counts * loss_factor(sharding, gradients) / max(is_counted.sum(), 1)
        columns = held.searchsorted(pairs[0]), pairs[1], weights
        return TreeBatch(tokens, positions, *(torch.from_numpy(x.copy()).to(tokens.device) for x in columns))


def next_labels_of(tree: PrefixTree, labels: Sequence[Sequence[int] | Tensor] | None) -> tuple[Ints, Ints, list[int]]:
    """For each label of each sequence but its first: the place of the token that predicts it, and the label.

    The third result is the number of those labels in each sequence.
    """
    given = tree._sequences if labels is None else [checks.integers("each of labels", each) for each in labels]
    if list(map(len, given)) != list(map(len, tree._sequences)):
        raise ValueError("labels must have one entry for each token of each sequence, not yet shifted")
    predicting = [path[:-1] for path in tree._paths]
    return np.concatenate(predicting), np.concatenate([each[1:] for each in given]), list(map(len, predicting))
