"""Grouping bands into packed flash calls, whose number does not grow with the number of documents.

A packed call takes back-to-back segments and one window `(left, right)`, measured from each segment's
bottom right corner. Where one window describes every band, the block is a single call. Otherwise the
bands are cut into pieces of three kinds, one call for each:

    # # # . .     # # # . .     # # # # #     # # # # #
    # # # # .     . # # # .     # # # # #     . # # # #
    # # # # #     . . # # #     # # # # #     . . # # #
    causal        window        full          causal, with queries and keys read backwards

Segments cannot share keys, so bands that do each get a copy. A staircase of `n` steps would copy its keys
`n / 2` times. So the widest pieces get calls of their own, which read their keys in place, until the others
copy no more than twice the block's keys.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..bands import Bands
from ..indexing.ranges import Bools, Ints, Ranges, offsets, runs
from ..indexing.rows import Rows
from ..kernel import Block
from ..runtime.uploads import upload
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
_MOST_COPIES = 2  # of a block's keys


class Limits(NamedTuple):
    """What one call of an operator can take."""

    segments: int = 65_535  # CUDA's limit on the grid axis that counts them
    any_window: bool = True  # or else only full and causal segments


_USUAL_LIMITS = Limits()


@dataclass(frozen=True)
class Pack(Call):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    window: Window
    is_uniform: bool  # whether all segments have one height and one width, as the rows of a batch do

    @property
    def segments(self) -> int:
        return len(self.cu_seqlens_q) - 1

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


def _stack_rectangles(bands: Bands) -> Bands:
    """Join the rectangles that have the same keys and adjoining queries, as the branches of a tree do."""
    is_rectangle = bands.is_rectangle
    if is_rectangle.sum() < 2:
        return bands
    parts = bands[is_rectangle]
    parts = parts[np.lexsort((parts.q0, parts.k1, parts.k0))]
    same_keys = (parts.k0[1:] == parts.k0[:-1]) & (parts.k1[1:] == parts.k1[:-1])
    first, last = runs(same_keys & (parts.q0[1:] == parts.q1[:-1]))
    stacked = Bands.of(parts.q0[first], parts.q1[last], parts.k0[first], parts.k1[first])
    return Bands.join([bands[~is_rectangle], stacked])


def _distinct_keys(bands: Bands) -> int:
    return len(Ranges(bands.k0, bands.k1))


def are_plain_segments(bands: Bands) -> bool:
    """Whether no two of these bands, which lie end to end, share a query or a key."""
    if not len(bands):
        return True
    shares_queries = (bands.q1 - bands.q0).sum() > len(Ranges(bands.q0, bands.q1))
    shares_keys = (bands.k1 - bands.k0).sum() > _distinct_keys(bands)
    return not shares_queries and not shares_keys


def is_staircase(bands: Bands) -> bool:
    """Whether these bands, which lie end to end, share their keys so often that many would need a call each."""
    stacked = _stack_rectangles(bands)
    return bool((stacked.k1 - stacked.k0).sum() > _MOST_COPIES * _distinct_keys(stacked))


def _group(bands: Bands, any_window: bool) -> list[_Group]:
    window = _common_window(bands)
    if window in (FULL, CAUSAL) or (window is not None and any_window):
        assert window is not None
        return [_forwards(window, bands)]
    groups = []
    # Above the bend the upper edge is the bottom right diagonal; below it there is no upper edge.
    bend = np.where(bands.upper_corner > 0, bands.q0 + bands.upper_corner + 1, bands.q0)
    above, below = bands.clip(q1=bend), bands.clip(q0=bend)
    two_edged = above[above.lower_corner > 0]
    if len(two_edged):
        heaviest = two_edged.pairs().argmax()
        window = Window(left=int(two_edged.hi[heaviest] - two_edged.lo[heaviest]), right=0)
        fits = _fits(above, window) & any_window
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


def _pack(bands: Bands, queries: Rows, keys: Rows, window: Window, device: torch.device) -> Pack:
    heights, widths = bands.q1 - bands.q0, bands.k1 - bands.k0
    return Pack(
        queries=queries,
        keys=keys,
        cu_seqlens_q=upload(offsets(heights).astype(np.int32), device),
        cu_seqlens_k=upload(offsets(widths).astype(np.int32), device),
        # At 1, flash-attn 2 takes a decoding path that trades heads for queries. Any upper bound will do.
        max_seqlen_q=max(int(heights.max()), 2),
        max_seqlen_k=int(widths.max()),
        window=window,
        is_uniform=bool(heights.min() == heights.max() and widths.min() == widths.max()),
    )


def _shared_calls(group: _Group, most_segments: int, device: torch.device) -> Iterator[Pack]:
    for layer in _layers(group.bands):
        for start in range(0, len(layer), most_segments):
            part = layer[start : start + most_segments]
            bands, backwards = group.bands[part], group.backwards[part]
            queries = Rows(bands.q0, bands.q1, packed=True, backwards=backwards)
            keys = Rows(bands.k0, bands.k1, packed=True, backwards=backwards)
            yield _pack(bands, queries, keys, group.window, device)


def _own_call(piece: Bands, window: Window, block: Block, device: torch.device) -> Pack:
    """Its rows count within their batch row, so they are views whatever the strides of the batch."""
    row = int(piece.q0[0]) // len(block.queries) if len(block.queries) else 0
    piece = piece.shift(-row * len(block.queries), -row * len(block.keys))
    batch = slice(row, row + 1)
    return _pack(piece, Rows(piece.q0, piece.q1, batch=batch), Rows(piece.k0, piece.k1, batch=batch), window, device)


def _too_wide_to_copy(groups: list[_Group], most_keys: int, any_window: bool) -> list[Bools]:
    """For each group, the pieces that get calls of their own, so that the rest copy at most `most_keys`."""
    widths = np.concatenate([group.bands.k1 - group.bands.k0 for group in groups])
    # Read forwards, a lower edge is a window. Without windows such a piece must be copied.
    must_be_copied = np.concatenate([group.backwards for group in groups]) & (not any_window)
    order = np.lexsort((widths, ~must_be_copied))
    is_too_wide = np.empty(len(widths), dtype=bool)
    is_too_wide[order] = widths[order].cumsum() > most_keys
    return np.split(is_too_wide & ~must_be_copied, np.cumsum([len(group.bands) for group in groups[:-1]]))


def packs(block: Block, batch: int, device: torch.device, limits: Limits = _USUAL_LIMITS) -> list[Pack]:
    if block.if_sorted is not None:  # the gather of each call's keys then also sorts them
        bands, rows = block.if_sorted
        as_sorted = packs(Block(bands, block.queries, block.keys), batch, device, limits)
        if sum(pack.keys.count for pack in as_sorted) <= _MOST_COPIES * batch * len(block.keys):
            return [replace(pack, keys=pack.keys.through(rows, batch)) for pack in as_sorted]
    bands = _stack_rectangles(block.bands.end_to_end(batch, len(block.queries), len(block.keys)))
    groups = _group(bands, limits.any_window)
    most_keys = _MOST_COPIES * max(batch * len(block.keys), _distinct_keys(bands))
    result: list[Pack] = []
    for group, is_alone in zip(groups, _too_wide_to_copy(groups, most_keys, limits.any_window), strict=True):
        others = _Group(group.window, group.bands[~is_alone], group.backwards[~is_alone])
        result += _shared_calls(others, limits.segments, device)
        for number in np.flatnonzero(is_alone):
            piece = group.bands[number : number + 1]
            window = Window(left=int(_reach(piece)[0][0]), right=-1) if group.backwards[number] else group.window
            result.append(_own_call(piece, window, block, device))
    return result
