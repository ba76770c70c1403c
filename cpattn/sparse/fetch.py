"""Bringing the rows that a rank wants from the ranks that hold them, and returning their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Ints, Ranges, expand
from cpattn_kernels.indexing.rows import Rows
from cpattn_kernels.merge import accum_dtype
from cpattn_kernels.runtime.caches import cached

from ..distributed.comm import Group
from ..distributed.routing import Place, Routes
from ..planning.needs import KeyRanges, intersect
from ..sequence.layout import Layout, end_to_end, runs_of


class Site(NamedTuple):
    """Where a call's tokens lie."""

    layout: Layout
    batch: int
    place: Place

    @property
    def length(self) -> int:
        return self.layout.seq_len

    @property
    def by_place(self) -> Layout:
        return _by_place(self.layout, self.batch)

    def own_places(self) -> Ints:
        return runs_of(self.by_place).held_by(self.place.rank).positions()


_by_place = cached(8)(end_to_end)


class Fetch:
    """One all-to-all. The rows arrive in ascending order, a rank's own among them.

    Args:
        wanted: The places that each rank wants, by rank and then place.
        only: Ascending places. If given, the rows at all others are left out.

    Attributes:
        places: Those of the rows that arrive here.
    """

    def __init__(self, site: Site, wanted: KeyRanges, only: Ints | None = None) -> None:
        runs, rank = runs_of(site.by_place), site.place.rank
        requests, _ = intersect(wanted, KeyRanges(runs.owners, runs.starts, runs.stops))
        start, stop = requests.start, requests.stop
        if only is not None:
            start, stop = only.searchsorted(start), only.searchsorted(stop)

        def places(which: np.ndarray) -> Ints:
            numbers = expand(start[which], stop[which])[1]
            return numbers if only is None else only[numbers]

        has_rows = start < stop
        holder, target = requests.owner[has_rows], requests.receiver[has_rows]
        self._routes = Routes.of(site.place, holder, target, (stop - start)[has_rows])
        self._sent = Rows.of_numbers(runs.row_of(places(requests.owner == rank)))
        self.places = places(requests.receiver == rank)

    def rows_of(self, places: Ints) -> Ints:
        """Among those that arrive, or -1."""
        rows = self.places.searchsorted(places)
        return np.where(np.append(self.places, -2)[rows] == places, rows, -1)

    def bring(self, groups: Sequence[Group], x: Tensor) -> Tensor:
        """From this rank's `[batch, tokens, ...]` to the `[rows, ...]` that it wants."""
        return self._routes.there.move(groups, self._sent.take(x.flatten(0, 1)[None])[0])

    def give_back(self, groups: Sequence[Group], grad: Tensor, like: Tensor) -> Tensor:
        """The gradient of the `x` of `bring`, which has the batch, the tokens and the dtype of `like`."""
        returned = self._routes.back.move(groups, grad.to(like.dtype))
        total = like.new_zeros(1, like.shape[0] * like.shape[1], *grad.shape[1:], dtype=accum_dtype(like.dtype))
        self._sent.add(total, returned[None])
        return total.view(*like.shape[:2], *grad.shape[1:]).to(like.dtype)


def joined(site: Site, rank: Ints, start: Ints, stop: Ints) -> KeyRanges:
    """For `Fetch`, from ranges of places in any order, which may overlap."""
    stride = site.batch * site.length + 1
    union = Ranges(start + rank * stride, stop + rank * stride)
    rank, start = np.divmod(union.starts, stride)
    return KeyRanges(rank, start, start + union.stops - union.starts)


def with_spare_row(*parts: Tensor) -> Tensor:
    """The rows of all parts, and a last one of zeros. A row number of -1 then reads that."""
    return torch.cat([*parts, parts[0].new_zeros(1, *parts[0].shape[1:])])
