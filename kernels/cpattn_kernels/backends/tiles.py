"""Bands as rectangular tiles with a small dense mask, for the backends that work tile by tile."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..bands import Band, Bands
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
        hidden = like.new_full((q1 - q0, k1 - k0), -math.inf)
        if lo == k0 - q1 + 1:
            return hidden.triu_(hi - (k0 - q0) + 1)
        return torch.triu(hidden, hi - (k0 - q0) + 1).add_(hidden.tril_(lo - (k0 - q0) - 1))


def as_tiles(bands: Bands) -> list[Tile]:
    tiles = []
    for band in bands:
        batch = slice(band.b0, band.b1)
        tiles.append(Tile(Rows([band.q0], [band.q1], batch=batch), Rows([band.k0], [band.k1], batch=batch), band))
    return tiles
