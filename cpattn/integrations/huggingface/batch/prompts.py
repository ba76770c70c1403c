"""Finding the pieces of a batch that begin with the same prompt.

A piece's *prompt* is what comes before its first token that predicts a label. No one reads a prompt's results, so one
copy of it can serve all pieces that have it. Equal prompts are known by a digest, also between ranks.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from cpattn_kernels.indexing.ranges import Bools, Ints

from .pieces import Pieces
from .structure import Structure

_DIGEST_BYTES = 16
_LEAST_SHARE = 1 / 16  # of its piece. A shorter prompt is not worth an irregular mask.


class Prompts(NamedTuple):
    """All that the results of a batch's tokens depend on, apart from their columns."""

    per_token: Sequence[Tensor]  # integers, `[..., batch or 1, seq]`
    per_row: Sequence[bytes]  # such as the row's pictures
    follow_length: bool  # whether the batch's highest position counts too

    def marked(self, pieces: Pieces, structure: Structure, predicts: Bools) -> Pieces:
        batch, length = pieces.shape
        predicting = np.append(np.flatnonzero(predicts), predicts.size)
        ends = np.minimum(predicting[predicting.searchsorted(pieces.starts)], pieces.stops - 1)
        lengths = np.where(ends - pieces.starts >= _LEAST_SHARE * pieces.lengths, ends - pieces.starts, 0)
        tables = [structure.on_host.of(x) for x in self.per_token]
        tables = [np.broadcast_to(x, (*x.shape[:-2], batch, length)) for x in tables]
        highest = structure.highest_position if self.follow_length else None

        digests = np.zeros(len(lengths), dtype=f"S{_DIGEST_BYTES}")
        for piece in np.flatnonzero(lengths).tolist():
            row, first = divmod(int(pieces.starts[piece]), length)
            described = f"{first} {lengths[piece]} {highest}".encode() + self.per_row[row]
            digest = hashlib.blake2b(described, digest_size=_DIGEST_BYTES)
            for table in tables:  # with the token after the prompt, which may belong to its last image
                digest.update(table[..., row, first : first + lengths[piece] + 1].tobytes())
            digests[piece] = digest.digest()
        return pieces._replace(prompt_lengths=lengths, digests=digests)


def first_of_each(*keys: np.ndarray) -> Ints:
    """For each item, the first one that has the same keys."""
    numbers = np.stack([np.unique(key, return_inverse=True)[1] for key in keys], axis=1)
    _, first, kind = np.unique(numbers, axis=0, return_index=True, return_inverse=True)
    return first[kind.ravel()]


def leaders_of(prompt_lengths: Ints, *keys: np.ndarray) -> Ints:
    """For each piece, the first one with its prompt. `keys` are the digests, and whatever else must be alike."""
    own = np.arange(len(prompt_lengths))
    return np.where(prompt_lengths > 0, first_of_each(*keys), own) if prompt_lengths.any() else own
