"""Grouping bands into packed flash calls, whose number does not grow with the number of documents.

A packed call takes back-to-back segments and one window `(left, right)`, measured from each segment's
bottom right corner. Where one window describes every band, the block is a single call. Otherwise the
bands are cut into pieces of three kinds, one call for each:

    # # # . .     # # # . .     # # # # #     # # # # #
    # # # # .     . # # # .     # # # # #     . # # # #
    # # # # #     . . # # #     # # # # #     . . # # #
    causal        window        full          causal, with queries and keys read backwards
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..bands import Bands
from ..kernel import Block
from ..ranges import Bools, Ints, expand, offsets
from ..rows import Rows
from ..uploads import upload
from .fused import Call


class Window(NamedTuple):
    left: int  # -1 is unbounded
    right: int


class _Group(NamedTuple):
    """Bands that one window describes."""

    window: Window
    bands: Bands
    backwards: Bools  # which of them are read backwards


def _forwards(window: Window, bands: Bands) -> _Group:
    return _Group(window, bands, np.zeros(len(bands), dtype=bool))


FULL, CAUSAL = Window(-1, -1), Window(-1, 0)
_MOST_SEGMENTS = 65_535  # CUDA's limit on the grid axis that counts segments


@dataclass(frozen=True)
class Pack(Call):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    window: Window

    @property
    def causal(self) -> bool:
        return self.window == CAUSAL


def _reach(bands: Bands) -> tuple[Ints, Ints]:
    """How far each band reaches left and right of its bottom right diagonal."""
    diagonal = bands.k1 - bands.q1
    return diagonal - bands.lo, bands.hi - diagonal


def _edge_fits(reach: Ints, corner: Ints, size: int) -> Bools:
    """A window's edge must be the band's own, or else cut nothing off a band that has none."""
    cuts_nothing = (size < 0) | (size > reach)
    return (reach == size) | ((corner == 0) & cuts_nothing)


def _fits(bands: Bands, window: Window) -> Bools:
    left, right = _reach(bands)
    return _edge_fits(left, bands.lower_corner, window.left) & _edge_fits(right, bands.upper_corner, window.right)


def _common_window(bands: Bands) -> Window | None:
    left, right = _reach(bands)
    window = Window(
        left=int(left[bands.lower_corner > 0].max(initial=-1)),
        right=int(right[bands.upper_corner > 0].max(initial=-1)),
    )
    # flash-attn 2 takes the longest key segment as the bound of a right edge, and silently drops or
    # moves one that reaches further. None does unless a segment has more queries than that.
    is_safe = window == FULL or window.right == 0 or (bands.q1 - bands.q0).max() <= (bands.k1 - bands.k0).max()
    return window if is_safe and _fits(bands, window).all() else None


def _group(bands: Bands) -> list[_Group]:
    window = _common_window(bands)
    if window is not None:
        return [_forwards(window, bands)]
    groups = []
    # Above the bend the upper edge is the bottom right diagonal; below it there is no upper edge.
    bend = np.where(bands.upper_corner > 0, bands.q0 + bands.upper_corner + 1, bands.q0)
    above, below = bands.clip(q1=bend), bands.clip(q0=bend)
    two_edged = above[above.lower_corner > 0]
    if len(two_edged):
        heaviest = two_edged.pairs().argmax()
        window = Window(left=int(two_edged.hi[heaviest] - two_edged.lo[heaviest]), right=0)
        fits = _fits(above, window)
        groups.append(_forwards(window, above[fits]))
        # Gaps between the held keys narrow a window. Such strips are cut into pairs of triangles.
        causal = above[~fits & (above.lower_corner == 0)]
        strips = above[~fits & (above.lower_corner > 0)]
        strips = strips.split_queries(strips.hi - strips.lo + 1)
        middle = strips.q0 + strips.hi
        above = Bands.join([causal, strips.clip(k0=middle)])
        below = Bands.join([below, strips.clip(k1=middle)])
    # What has a lower edge alone is full above its bend, and causal when read backwards below it.
    bend = np.where(below.lower_corner > 0, below.q1 - below.lower_corner - 1, below.q1)
    causal = Bands.join([above, below.clip(q0=bend)])
    groups.append(_Group(CAUSAL, causal, backwards=np.arange(len(causal)) >= len(above)))
    groups.append(_forwards(FULL, below.clip(q1=bend)))
    return groups


def _layers(bands: Bands) -> list[Ints]:
    """The fewest sets of bands, each in query order, in which no query appears twice."""
    order = bands.q0.argsort(kind="stable")
    if (bands.q0[order[1:]] >= bands.q1[order[:-1]]).all():
        return [order]
    layers: list[list[int]] = []
    ends: list[tuple[int, int]] = []  # a heap of each layer's last `q1`, and its number
    for band, q0, q1 in zip(order.tolist(), bands.q0[order].tolist(), bands.q1[order].tolist(), strict=True):
        if ends and ends[0][0] <= q0:
            _, layer = heapq.heappop(ends)
        else:
            layer = len(layers)
            layers.append([])
        layers[layer].append(band)
        heapq.heappush(ends, (q1, layer))
    return [np.array(layer) for layer in layers]


def _pack(bands: Bands, backwards: Bools, window: Window, device: torch.device) -> Pack:
    heights, widths = bands.q1 - bands.q0, bands.k1 - bands.k0
    return Pack(
        queries=Rows(bands.q0, bands.q1, packed=True, backwards=backwards),
        keys=Rows(bands.k0, bands.k1, packed=True, backwards=backwards),
        cu_seqlens_q=upload(offsets(heights).astype(np.int32), device),
        cu_seqlens_k=upload(offsets(widths).astype(np.int32), device),
        # At 1, flash-attn 2 takes a decoding path that trades heads for queries. Any upper bound will do.
        max_seqlen_q=max(int(heights.max()), 2),
        max_seqlen_k=int(widths.max()),
        window=window,
    )


def packs(block: Block, batch: int, device: torch.device) -> list[Pack]:
    which, row = expand(block.bands.b0, np.minimum(block.bands.b1, batch))
    end_to_end = block.bands[which].shift(row * len(block.queries), row * len(block.keys))
    result = []
    for window, bands, backwards in _group(end_to_end):
        for layer in _layers(bands):
            for start in range(0, len(layer), _MOST_SEGMENTS):
                part = layer[start : start + _MOST_SEGMENTS]
                result.append(_pack(bands[part], backwards[part], window, device))
    return result
