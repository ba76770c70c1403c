"""Many thin bands in one call, under a boolean mask. A call for each would cost far more than their pairs.

The thin bands are cut along a grid. A cell becomes a patchwork where that is the cheaper. It gathers only the queries
and keys that its bands have, so it too never meets an empty row and never reads padding.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..bands import FAR, Band, Bands
from ..indexing.ranges import Ints, Ranges, cdiv, expand, runs, sum_by
from ..indexing.rows import Rows
from ..kernel import Block
from ..merge import accum_dtype
from ..runtime.uploads import upload
from .tiles import Tile, as_tiles, bounded

_CELL_QUERIES = 256
_CELL_KEYS = 1024
_THIN = 64  # pairs per query or per key, on average
_FEWEST_BANDS = 12  # of a patchwork
# What a call costs besides its pairs, counted in pairs.
_PER_CALL = 4096
_PER_ROW = 16


@dataclass(frozen=True, eq=False)
class Patchwork(Tile):
    """Its `band` is the rectangle around its bands."""

    bits: NDArray[np.uint8] | None  # which keys each query sees, eight to a byte; `None` for all

    @property
    def is_full(self) -> bool:
        return self.bits is None

    @property
    def is_causal(self) -> bool:
        return False

    def band_mask(self, q: Tensor, repeats: int = 1) -> Tensor:
        assert self.bits is not None
        is_visible = upload(np.unpackbits(self.bits, axis=1, count=self.keys.count).view(bool), q.device)
        zero = torch.zeros((), dtype=accum_dtype(q.dtype), device=q.device)
        return zero.where(is_visible.repeat_interleave(repeats, 0), -math.inf)


def _patchwork(bands: Bands, block: Block) -> Patchwork:
    """Of bands that hold for the same batch rows."""
    queries, keys = Ranges(bands.q0, bands.q1), Ranges(bands.k0, bands.k1)
    band, query = expand(bands.q0, bands.q1)
    row = queries.below(query)
    steps = np.zeros((len(queries), len(keys) + 1), dtype=np.int8)
    steps[row, keys.below(np.maximum(bands.k0[band], query + bands.lo[band]))] += 1
    steps[row, keys.below(np.minimum(bands.k1[band], query + bands.hi[band] + 1))] -= 1
    is_visible = steps.cumsum(axis=1, dtype=np.int8)[:, :-1] > 0

    b0, b1 = int(bands.b0[0]), int(bands.b1[0])
    batch = None if (b0, b1) == (0, FAR) else slice(b0, b1)
    around: Band = next(iter(Bands.of(queries.starts[0], queries.stops[-1], keys.starts[0], keys.stops[-1])))
    return Patchwork(
        Rows(queries.starts, queries.stops, batch=batch),
        Rows(keys.starts, keys.stops, batch=batch),
        around._replace(b0=b0, b1=b1),
        block.positions,
        None if is_visible.all() else np.packbits(is_visible, axis=1),
    )


def _cut_at(bands: Bands, height: int) -> tuple[Ints, Bands]:
    """At every multiple of `height` queries. Each piece comes with the number of its band."""
    band, cell = expand(bands.q0 // height, cdiv(bands.q1, height))
    return band, bands[band].clip(cell * height, (cell + 1) * height)


def _in_cells(bands: Bands) -> tuple[Ints, Bands, Ints, Ints]:
    """Each piece's band; the pieces, cell after cell; and each cell's first and last piece."""
    band, slabs = _cut_at(bands, _CELL_QUERIES)
    slab, transposed = _cut_at(slabs.transpose(), _CELL_KEYS)
    pieces = transposed.transpose()
    cells = np.stack([pieces.k0 // _CELL_KEYS, pieces.q0 // _CELL_QUERIES, pieces.b1, pieces.b0])
    order = np.lexsort(cells)
    first, last = runs(np.count_nonzero(np.diff(cells[:, order]), axis=0) == 0)
    return band[slab[order]], pieces[order], first, last


def _cost(queries: Ints, keys: Ints) -> Ints:
    return queries * keys + _PER_ROW * (queries + keys)


def _extent(starts: Ints, stops: Ints, first: Ints) -> Ints:
    """At most how many rows each cell's pieces have."""
    spread = np.maximum.reduceat(stops, first) - np.minimum.reduceat(starts, first)
    return np.minimum(spread, np.add.reduceat(stops - starts, first))


def split_off(block: Block) -> tuple[list[Tile], Bands]:
    """The block's patchworks, and what is left of its bands."""
    bands = block.bands
    is_thin = bands.pairs() <= _THIN * np.maximum(bands.q1 - bands.q0, bands.k1 - bands.k0)
    if is_thin.sum() < _FEWEST_BANDS:
        return [], bands
    thin = bands[is_thin]
    band, pieces, first, last = _in_cells(thin)
    counts = last + 1 - first
    calls = _PER_CALL // np.bincount(band)[band]  # a band's pieces share its one call
    apart = np.add.reduceat(_cost(pieces.q1 - pieces.q0, pieces.k1 - pieces.k0) + calls, first)
    together = _cost(_extent(pieces.q0, pieces.q1, first), _extent(pieces.k0, pieces.k1, first)) + _PER_CALL
    is_patchwork = (counts >= _FEWEST_BANDS) & (together < apart)

    cells = zip(first[is_patchwork].tolist(), last[is_patchwork].tolist(), strict=True)
    patchworks: list[Tile] = [_patchwork(pieces[begin : end + 1], block) for begin, end in cells]
    is_taken = is_patchwork.repeat(counts)
    is_whole = sum_by(band, is_taken.astype(np.int64), len(thin)) == 0
    return patchworks, Bands.join([bands[~is_thin], thin[is_whole], pieces[~is_taken & ~is_whole[band]]])


def grid_with_patchworks(block: Block, rows: int, keys: int) -> list[Tile]:
    """As `grid`, for a backend that takes any mask on a tile."""

    def cut() -> list[Tile]:
        patchworks, rest = split_off(block)
        return patchworks + as_tiles(bounded(rest, rows, keys), block)

    return block.derive((grid_with_patchworks, rows, keys), cut)
