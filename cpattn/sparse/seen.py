"""The keys that a rank's queries see under a mask, and which of those each query does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.backends.intervals import endpoints_of
from cpattn_kernels.indexing.ranges import Ints, Ranges, expand
from cpattn_kernels.indexing.rows import Rows
from cpattn_kernels.runtime.caches import Derives, cached
from cpattn_kernels.runtime.uploads import upload

from ..planning.needs import Needs
from ..sequence.mask import Mask
from .fetch import Fetch, Site
from .groups import Groups, bands_by_place

_CACHED = 16  # a model has up to four for each batch
_MOST_PAIRS = {"cpu": 2**20, "cuda": 2**26}  # in one table of pairs or scores
_MOST_DENSE_QUERIES = {"cpu": 128, "cuda": 2048}  # more would each get the keys of too many others
_MOST_RUNS = 4  # of a chunk's keys. With more, it takes those between them too.


def most_pairs(device: torch.device) -> int:
    return _MOST_PAIRS.get(device.type, _MOST_PAIRS["cuda"])


def slices(queries: int, height: int) -> Iterator[slice]:
    height = max(height, 1)
    return (slice(start, min(start + height, queries)) for start in range(0, queries, height))


class DenseChunk(NamedTuple):
    """Some queries, and all keys that any of them sees."""

    queries: slice
    keys: Rows
    span: slice  # from the first key's row to the last's


class Intervals(Derives):
    """For each of this rank's queries, the runs of fetched rows that a mask shows it.

    Attributes:
        counts: The number of rows that each query sees.
    """

    def __init__(self, mask: Mask, site: Site, fetch: Fetch) -> None:
        bands, own = bands_by_place(mask, site.length, site.batch), site.own_places()
        band, query = expand(own.searchsorted(bands.q0), own.searchsorted(bands.q1))
        start = fetch.places.searchsorted(np.maximum(bands.k0[band], own[query] + bands.lo[band]))
        stop = fetch.places.searchsorted(np.minimum(bands.k1[band], own[query] + bands.hi[band] + 1))
        has_rows = start < stop
        table = endpoints_of(query[has_rows], start[has_rows], stop[has_rows], len(own))
        table = table if len(table) > 1 else table.repeat(3, axis=0)  # one empty run
        self._ends = np.ascontiguousarray(table[1:].T)  # `[queries, 2 * runs]`: start, stop, start, stop, ...
        self._device = site.place.device
        self.counts = (self._ends[:, 1::2] - self._ends[:, ::2]).sum(axis=1)

    @cached_property
    def most(self) -> int:
        return int(self.counts.max(initial=0))

    @cached_property
    def _on_device(self) -> Tensor:
        return upload(self._ends, self._device)

    def shows(self, queries: slice, rows: Tensor) -> Tensor:
        """Whether these queries see `rows`, which are int32 `[queries or 1, choices, columns]` and may be -1."""
        ends = self._on_device[queries]
        if ends.shape[1] == 2:
            return (rows >= ends[:, :1, None]) & (rows < ends[:, 1:, None])
        rows = rows.expand(len(ends), -1, -1).contiguous()
        passed = torch.searchsorted(ends, rows.flatten(1), right=True, out_int32=True)
        return (passed % 2 == 1).view(rows.shape)

    def listed(self, queries: slice) -> Tensor:
        """int32 `[queries, 1, self.most]`: all rows that each sees, and then -1."""
        ends = self._on_device[queries]
        lengths = ends[:, 1::2] - ends[:, ::2]
        so_far = lengths.cumsum(1, dtype=torch.int32)
        column = torch.arange(self.most, dtype=torch.int32, device=self._device).repeat(len(ends), 1)
        run = torch.searchsorted(so_far, column, right=True).clamp_max_(so_far.shape[1] - 1)
        rows = (ends[:, 1::2] - so_far).gather(1, run) + column
        return rows.where(column < so_far[:, -1:], -1)[:, None]

    def dense_chunks(self, cost: int) -> list[DenseChunk]:
        """Of the queries that see a key. A pair takes `cost` entries of a table."""
        return self.derive(cost, lambda: list(self._dense_chunks(most_pairs(self._device) // cost)))

    def _dense_chunks(self, most: int) -> Iterator[DenseChunk]:
        tallest = _MOST_DENSE_QUERIES.get(self._device.type, _MOST_DENSE_QUERIES["cuda"])
        for whole in slices(len(self.counts), tallest):
            for part in slices(whole.stop - whole.start, most // max(len(self._seen_by(whole)), 1)):
                queries = slice(whole.start + part.start, whole.start + part.stop)
                if len(keys := self._seen_by(queries)):
                    yield DenseChunk(queries, Rows(keys.starts, keys.stops), slice(keys.starts[0], keys.stops[-1]))

    def _seen_by(self, queries: slice) -> Ranges:
        ends = self._ends[queries].astype(np.int64)
        keys = Ranges(ends[:, ::2].ravel(), ends[:, 1::2].ravel())
        return keys if len(keys.starts) <= _MOST_RUNS else Ranges(keys.starts[:1], keys.stops[-1:])


class Seen(Derives):
    """With `pooled`, the keys are those of finished groups. A query sees one if it sees the group's last token."""

    def __init__(self, mask: Mask, site: Site, pooled: Groups | None) -> None:
        needs = Needs(bands_by_place(mask, site.length, site.batch), site.by_place, site.by_place)
        self.site = site
        self.pooled = pooled
        self.fetch = Fetch(site, needs.seen, None if pooled is None else pooled.last_places)
        self.intervals = Intervals(mask, site, self.fetch)

    def table(self, name: object, make: Callable[[], Ints]) -> Tensor:
        """An int32 table that is uploaded once. It has one more row, of -1, which an index of -1 reads."""

        def uploaded() -> Tensor:
            values = make()
            spare = np.full((1, *values.shape[1:]), -1)
            return upload(np.concatenate([values, spare]).astype(np.int32), self.site.place.device)

        return self.derive(name, uploaded)

    @property
    def own_places(self) -> Tensor:
        return self.table("own places", self.site.own_places)

    @property
    def key_places(self) -> Tensor:
        return self.table("key places", lambda: self.fetch.places)

    def group_of_place(self, groups: Groups) -> Tensor:
        return self.table(("group of place", groups), lambda: groups.of_place)

    def dense_pairs(self, chunk: DenseChunk, choices: int) -> Tensor:
        rows = chunk.keys.take(self.table("rows", lambda: np.arange(len(self.fetch.places)))[None])
        return self.intervals.shows(chunk.queries, rows[None]).expand(-1, choices, -1)


@cached(_CACHED)
def seen_under(mask: Mask, site: Site, pooled: Groups | None) -> Seen:
    return Seen(mask, site, pooled)
