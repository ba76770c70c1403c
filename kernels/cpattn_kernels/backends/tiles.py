"""Bands as rectangular tiles with a small dense mask, for the backends that work tile by tile."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from ..bands import FAR, Band, Bands
from ..rows import Rows
from .fused import Call


@dataclass(frozen=True)
class Tile(Call):
    band: Band

    @property
    def is_full(self) -> bool:
        q0, q1, k0, k1, lo, hi, _, _ = self.band
        return lo == k0 - q1 + 1 and hi == k1 - 1 - q0

    @property
    def is_causal(self) -> bool:
        """Whether the only edge is the diagonal from the top left corner."""
        q0, q1, k0, _, lo, hi, _, _ = self.band
        return lo == k0 - q1 + 1 and hi == k0 - q0

    def additive_mask(self, like: Tensor) -> Tensor:
        """`[queries, keys]`: 0 where visible, `-inf` elsewhere."""
        q0, q1, k0, k1, lo, hi, _, _ = self.band
        corner = k0 - q1 + 1
        return _additive_mask(q1 - q0, k1 - k0, lo - corner, hi - corner, like.dtype, like.device)


@lru_cache(maxsize=8)  # the tiles along a window are all alike
def _additive_mask(rows: int, keys: int, first: int, last: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    # Every row is a piece of one strip of diagonals, counted from the bottom left corner.
    strip = torch.full((rows + keys - 1,), -math.inf, dtype=dtype, device=device)
    strip[first : last + 1] = 0
    return strip.unfold(0, keys, 1).index_select(0, torch.arange(rows - 1, -1, -1, device=device))


def as_tiles(bands: Bands) -> list[Tile]:
    tiles = []
    for band in bands:
        batch = None if (band.b0, band.b1) == (0, FAR) else slice(band.b0, band.b1)
        tiles.append(Tile(Rows([band.q0], [band.q1], batch=batch), Rows([band.k0], [band.k1], batch=batch), band))
    return tiles
