"""The order in which a collective delivers rows, for `all_gather` and `a2a`.

Takes: runs of positions, and the rank that owns each.
Gives: an `Arrival`, whose selections sort the delivered rows by position, and undo that.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Ints, Ranges, offsets
from cpattn_kernels.indexing.rows import Rows
from cpattn_kernels.runtime.caches import Derives, cached
from cpattn_kernels.runtime.uploads import upload

from ..sequence.layout import Layout, runs_of
from .blocks import CACHED_PLANS


def rows_by_peer(peers: Ints, rows: Ints) -> dict[int, int]:
    counts: dict[int, int] = {}
    for peer, count in zip(peers.tolist(), rows.tolist(), strict=True):
        counts[peer] = counts.get(peer, 0) + count
    return counts


class Arrival(Derives):
    """Runs of positions that arrive owner by owner, and the way to and from ascending order."""

    def __init__(self, owners: Ints, starts: Ints, stops: Ints) -> None:
        order = np.lexsort((starts, owners))
        self._owners = owners[order]
        self._starts = starts[order]
        self._rows = (stops - starts)[order]
        self._ascending = self._starts.argsort()
        self.counts = rows_by_peer(self._owners, self._rows)
        self.positions = Ranges(starts, stops)

    def _picks(self, first_rows: Ints) -> Rows:
        return Rows(first_rows[self._ascending], (first_rows + self._rows)[self._ascending])

    @cached_property
    def sort(self) -> Rows:
        return self._picks(offsets(self._rows)[:-1])

    def sort_gathered(self, layout: Layout) -> Rows:
        """As `sort`, but out of every rank's whole shard, each padded to the longest."""
        runs = runs_of(layout)
        return self.derive(layout, lambda: self._picks(self._owners * runs.longest_shard + runs.row_of(self._starts)))

    def owner_of_each_row(self, device: torch.device) -> Tensor:
        ascending = self._ascending
        return self.derive(device, lambda: upload(self._owners[ascending].repeat(self._rows[ascending]), device))

    @cached_property
    def unsort(self) -> Rows:
        first_rows = self.positions.below(self._starts)
        return Rows(first_rows, first_rows + self._rows)


@cached(CACHED_PLANS)
def block_arrival(layout: Layout, first_rank: int, size: int) -> Arrival:
    """How the shards of `size` consecutive ranks come together. Owners count from `first_rank`."""
    runs = runs_of(layout)
    owners = runs.owners - first_rank
    inside = (owners >= 0) & (owners < size)
    return Arrival(owners[inside], runs.starts[inside], runs.stops[inside])


@cached(CACHED_PLANS)
def one_row_each(ranks: int) -> Arrival:
    owners = np.arange(ranks)
    return Arrival(owners, owners, owners + 1)
