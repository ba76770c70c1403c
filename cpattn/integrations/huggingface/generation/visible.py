"""Which keys a new token sees, and which of them this rank holds. Layers with the same window share these tables.

A prompt's keys stay on the ranks that computed them. Under a window only the last ones are of use, so those are dealt
anew. The keys of new tokens go to the ranks in turn.
"""

from __future__ import annotations

import numpy as np
from torch import Tensor

from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import Ints, distinct, expand, runs
from cpattn_kernels.runtime.uploads import upload

from ....distributed.exchange import Exchange
from ....sequence.layout import runs_of
from ....sequence.mask import Mask, Regions, of_regions
from ..batch.masks import Edges
from ..batch.placement import InOneRow


class VisibleKeys:
    """`first_real` is the column of each row's first real token.

    Attributes:
        by_rank: A sharding with one entry for each rank.
        column: That of the running token.
        prompt_mask: From the batch's rows, as queries, to this rank's keys of the prompts; `None` if it has none.
        stores_token: Whether this rank keeps the running token's keys.
        new_count: How many keys of new tokens it then has in each row.
        new_visible: `[batch, 1, 1, new_count]`, or `None` if all are.
    """

    def __init__(self, placement: InOneRow, first_real: Ints, edges: Edges) -> None:
        self._placement, self._first_real, self._edges = placement, first_real, edges
        self._slides = edges.window is not None or edges.chunk is not None
        self._places = placement.sharding.positions.numpy()  # of this rank's keys, in the row of all prompts
        self._new_columns = np.zeros(0, dtype=np.int64)
        self._kept: Tensor | None = None  # of the keys that this rank had before the running token
        self._dealing: Exchange | None = None
        self.rank, self.by_rank = placement.cp.rank, placement.cp.sharding(placement.cp.size)
        self.column = placement.shape[1] - 1
        self.prompt_mask: Mask | None = None
        self.stores_token = False
        self.new_count = 0
        self.new_visible: Tensor | None = None

    def _lowest_columns(self) -> Ints:
        lowest, (_, window, chunk, _) = self._first_real, self._edges
        if chunk is not None:
            lowest = lowest + (self.column - lowest) // chunk * chunk
        return lowest if window is None else np.maximum(lowest, self.column - window[0])

    def _in_prompts(self, lowest: Ints) -> Bands:
        """A row sees its shared prompt, and then its own rest. Neighbours with the same prompt read it together."""
        row, (batch, length) = self._placement.row, self._placement.shape
        hidden = lowest - row.starts % length  # so many of each piece's first tokens
        prompt = row.bounds[row.leaders]
        first, last = runs((prompt[1:] == prompt[:-1]) & (hidden[1:] == hidden[:-1]))
        shared = Bands.of(first, last + 1, (prompt + hidden)[first], (prompt + row.shared)[first])
        own_start = row.bounds[:-1] - row.skipped + np.maximum(hidden, row.shared)
        return Bands.join([shared, Bands.of(np.arange(batch), np.arange(batch) + 1, own_start, row.bounds[1:])])

    def _drop_hidden(self, shown: Bands, is_first: bool) -> None:
        placement, cp = self._placement, self._placement.cp
        seen = distinct(expand(shown.k0, shown.k1)[1])
        is_kept = np.isin(self._places, seen)
        self._kept = None if is_kept.all() else upload(np.flatnonzero(is_kept), placement.device)
        self._places, self._dealing = self._places[is_kept], None
        if is_first and len(seen) < placement.row.length:
            holders, targets = runs_of(placement.sharding.layout).owner_of(seen), np.arange(len(seen)) % cp.size
            self._dealing = Exchange(cp, holders, targets, np.ones_like(seen), placement.device)
            self._places = seen[targets == cp.rank]

    def advance(self, column: int) -> None:
        """To the next token."""
        (batch, length), cp = self._placement.shape, self._placement.cp
        self.column, is_first = column, column == length
        lowest = self._lowest_columns()
        if is_first or self._slides:
            shown = self._in_prompts(lowest)
            if self._slides:
                self._drop_hidden(shown, is_first)
            own = Bands.of(shown.q0, shown.q1, self._places.searchsorted(shown.k0), self._places.searchsorted(shown.k1))
            self.prompt_mask = of_regions(Regions(batch, len(self._places), None, own)) if len(own) else None

        self.stores_token = column % cp.size == cp.rank
        columns = np.append(self._new_columns, column) if self.stores_token else self._new_columns
        self._new_columns = columns[columns >= lowest.min()]
        self.new_count = len(self._new_columns)
        is_visible = self._new_columns >= lowest[:, None]
        self.new_visible = None if is_visible.all() else upload(is_visible[:, None, None], self._placement.device)

    def kept_of_prompts(self, x: Tensor) -> Tensor:
        """From a layer's `[keys, ...]` before the running token to those that `prompt_mask` counts."""
        x = x if self._kept is None else x.index_select(0, self._kept)
        return x if self._dealing is None else self._dealing.move(x)
