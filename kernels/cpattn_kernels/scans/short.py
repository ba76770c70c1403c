"""Many short documents. A state for each would outweigh their tokens, and as one chunk each they need none."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..indexing.ranges import Bools, Ints, distinct, expand
from ..runtime.uploads import upload
from .chunked import ChunkedScan
from .interface import Pieces, Selection, Tokens

_LONGEST = 128
_TOKENS_PER_STATE = 256  # fewer short documents than this allows are not worth their own launches
_FEWEST = 16


def worth_splitting_off(lengths: Ints, is_document: Bools) -> Bools:
    """Which pieces `ShortDocuments` should take."""
    is_short = is_document & (lengths <= _LONGEST)
    return is_short & (is_short.sum() >= max(_FEWEST, lengths.sum() // _TOKENS_PER_STATE))


class ShortDocuments:
    """Those whose lengths round up to the same power of two are scanned together.

    Attributes:
        others: The rest of the pieces.
    """

    def __init__(self, pieces: Pieces, is_short: Bools) -> None:
        sizes = np.where(is_short, 2 ** np.ceil(np.log2(pieces.lengths)), 0).astype(np.int64)
        self.others = Selection(pieces, np.flatnonzero(~is_short))
        self._by_size = {
            size: Selection(pieces, np.flatnonzero(sizes == size)) for size in distinct(sizes[is_short]).tolist()
        }
        order = sizes.argsort(kind="stable")
        rows = expand(pieces.starts[order], (pieces.starts + pieces.lengths)[order])[1]
        self._places = upload(rows.argsort(), pieces.device)

    def outputs(self, tokens: Tokens, of_others: Tensor) -> Tensor:
        """Of all the pieces."""
        parts = [
            ChunkedScan(selection.take(tokens), selection.pieces(), size).outputs_of_lone_chunks()
            for size, selection in self._by_size.items()
        ]
        return torch.cat([of_others, *parts]).index_select(0, self._places)
