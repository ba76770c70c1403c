"""Bands as rectangular tiles, and the score options on one tile, for the backends that work tile by tile."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .. import dropout
from ..bands import FAR, Band, Bands
from ..indexing.ranges import cdiv, runs
from ..indexing.rows import EvenlySpaced, Rows
from ..kernel import Block, Positions
from ..merge import accum_dtype
from ..runtime.caches import cached
from ..scores import LEAST_BIAS, Dense, Scores
from .fused import Call

_MOST_REPEATS = 8  # of a tile in one call, whose results then stay in the cache


def _additive_mask(
    rows: int, keys: int, first: int, last: int, repeats: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    # Every row is a piece of one strip of diagonals, counted from the bottom left corner.
    strip = torch.full((rows + keys - 1,), -math.inf, dtype=dtype, device=device)
    strip[first : last + 1] = 0
    return strip.unfold(0, keys, 1).index_select(0, torch.arange(rows * repeats - 1, -1, -1, device=device) // repeats)


# The tiles along a window are all alike. A GPU does without the cache, which a CUDA graph could outlive.
cached_additive_mask = cached(1)(_additive_mask)


@dataclass(frozen=True)
class Tile(Call):
    """Tensors of a tile broadcast to `[batch, heads, queries, keys]`."""

    band: Band
    positions: Positions  # of the whole block

    @cached_property
    def is_full(self) -> bool:
        q0, q1, k0, k1, lo, hi, _, _ = self.band
        return lo == k0 - q1 + 1 and hi == k1 - 1 - q0

    @cached_property
    def is_causal(self) -> bool:
        """Whether the only edge is the diagonal from the top left corner."""
        q0, q1, k0, _, lo, hi, _, _ = self.band
        return lo == k0 - q1 + 1 and hi == k0 - q0

    @cached_property
    def has_two_edges(self) -> bool:
        q0, q1, k0, k1, lo, hi, _, _ = self.band
        return lo > k0 - q1 + 1 and hi < k1 - 1 - q0

    def _query_rows(self, device: torch.device) -> slice | Tensor:
        return slice(self.band.q0, self.band.q1) if self.queries.is_one_run else self.queries.index(device)

    def _query_positions(self, device: torch.device) -> Tensor:
        return self.positions.queries.index(device)[self._query_rows(device)]

    def _key_positions(self, device: torch.device) -> Tensor:
        rows = slice(self.band.k0, self.band.k1) if self.keys.is_one_run else self.keys.index(device)
        return self.positions.keys.index(device)[rows]

    def _batch_rows(self, x: Tensor) -> Tensor:
        return x if len(x) == 1 else x[self.band.b0 : self.band.b1]

    def _take(self, option: Dense) -> Tensor:
        x = self._batch_rows(option.values)
        queries = self._query_rows(x.device)
        if option.rows is None and x.shape[1] > 1:
            x = x[:, queries]
        if x.shape[3] > 1:
            x = x.index_select(3, self._key_positions(x.device))
        return (x if option.rows is None else x.index_select(1, option.rows[queries])).transpose(1, 2)

    def add_gradient(self, option: Dense, dscores: Tensor) -> None:
        """Undo `_take` into `option.grad`, summing where the option broadcasts."""
        assert option.grad is not None
        grad = self._batch_rows(option.grad)
        part = dscores.transpose(1, 2)
        rows = self._query_rows(grad.device)
        rows = rows if option.rows is None else option.rows[rows]
        broadcast_axes = [axis for axis in range(4) if grad.shape[axis] == 1]
        if broadcast_axes:
            part = part.sum(broadcast_axes, keepdim=True)
        if grad.shape[1] > 1 and isinstance(rows, slice):
            grad = grad[:, rows]
        elif grad.shape[1] > 1 and isinstance(rows, Tensor):
            part = part.new_zeros(*grad.shape[:3], part.shape[3]).index_add_(1, rows, part)
        if grad.shape[3] > 1:
            grad.index_add_(3, self._key_positions(grad.device), part.to(grad.dtype))
        else:
            grad.add_(part)

    def band_mask(self, q: Tensor, repeats: int = 1) -> Tensor:
        """`[queries * repeats, keys]`: 0 inside the band and `-inf` outside."""
        q0, q1, k0, k1, lo, hi, _, _ = self.band
        corner = k0 - q1 + 1
        make = cached_additive_mask if q.is_cpu else _additive_mask
        return make(q1 - q0, k1 - k0, lo - corner, hi - corner, repeats, accum_dtype(q.dtype), q.device)

    def additive(self, scores: Scores, q: Tensor) -> Tensor | None:
        """What is added to the capped scores: ALiBi, the bias, and `-inf` where a pair is hidden."""
        dtype = accum_dtype(q.dtype)
        terms = [] if self.is_full else [self.band_mask(q)]
        if scores.slopes is not None:
            origin = self._query_positions(q.device)
            if scores.diagonal is not None:
                origin = self._batch_rows(scores.diagonal)[:, None, origin]
            distance = (self._key_positions(q.device) - origin[..., None]).abs_().to(dtype)
            terms.append(distance * -self._batch_rows(scores.slopes).transpose(1, 2).to(dtype))
        if scores.bias is not None:
            bias = self._take(scores.bias).to(dtype)
            terms.append(bias.masked_fill(bias < LEAST_BIAS[dtype], -math.inf))
        if scores.visible is not None:
            visible = self._take(scores.visible)
            terms.append(torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf))
        return sum(terms[1:], terms[0]) if terms else None

    def kept(self, scores: Scores, batch: int, heads: int) -> Tensor:
        """Which pairs survive dropout."""
        assert scores.seed is not None
        device = scores.seed.device
        row = torch.arange(self.band.b0, self.band.b0 + batch, device=device).view(-1, 1, 1, 1)
        head = torch.arange(scores.first_head, scores.first_head + heads, device=device).view(-1, 1, 1)
        query, key = self._query_positions(device)[:, None], self._key_positions(device)
        return dropout.kept(scores.seed, scores.dropout_p, row, head, query, key)


def as_tiles(bands: Bands, block: Block) -> list[Tile]:
    tiles = []
    for band in bands:
        batch = None if (band.b0, band.b1) == (0, FAR) else slice(band.b0, band.b1)
        rows = Rows([band.q0], [band.q1], batch=batch), Rows([band.k0], [band.k1], batch=batch)
        tiles.append(Tile(*rows, band, block.positions))
    return tiles


def as_repeating_tiles(bands: Bands, block: Block, batch: int, period: int) -> list[Tile]:
    """Tiles of one shape that follow each other along a diagonal, some multiple of `period` apart, share one call.

    They lie along its batch axis. Such a tile stands for them all, so it can have no options that depend on position.
    """
    if not len(bands):
        return []
    which, batch_row = bands.by_batch_row(batch)
    bands = bands[which]
    width, shift = bands.k1 - bands.k0, bands.k0 - bands.q0
    spacing = cdiv(np.maximum(width, bands.q1 - bands.q0), period) * period  # so that no two share a row
    stretch = bands.q0 // (_MOST_REPEATS * spacing)
    kinds = np.stack([batch_row, bands.q1 - bands.q0, width, shift, bands.lo, bands.hi, bands.q0 % spacing, stretch])
    order = np.lexsort((bands.q0, *kinds))
    bands, batch_row, spacing = bands[order], batch_row[order], spacing[order]
    first, last = runs(~np.diff(kinds[:, order]).any(axis=0) & (np.diff(bands.q0) == spacing[1:]))
    tiles = []
    for band, row, step, count in zip(
        bands[first], batch_row[first].tolist(), spacing[first].tolist(), (last + 1 - first).tolist(), strict=True
    ):
        queries, keys = (EvenlySpaced(*run, step, count, row) for run in ((band.q0, band.q1), (band.k0, band.k1)))
        tiles.append(Tile(queries, keys, band, block.positions))
    return tiles


def bounded(bands: Bands, rows: int, keys: int) -> Bands:
    """Pieces of at most this size, for work that builds a tensor of scores."""
    return bands.split_queries(rows).transpose().split_queries(keys).transpose()


def grid(block: Block, rows: int, keys: int) -> list[Tile]:
    return block.derive((grid, rows, keys), lambda: as_tiles(bounded(block.bands, rows, keys), block))


def fold(x: Tensor, kv_heads: int) -> Tensor:
    """`[batch, rows, heads, dim]` to `[batch, kv_heads, group * rows, dim]`: GQA as one product."""
    return x.transpose(1, 2).reshape(len(x), kv_heads, -1, x.shape[3])


def by_head(x: Tensor, heads: int) -> Tensor:
    """A folded tensor as `[batch, heads, rows, dim]`."""
    return x.view(len(x), heads, -1, x.shape[3])


def unfold(x: Tensor, heads: int) -> Tensor:
    return by_head(x, heads).transpose(1, 2)
