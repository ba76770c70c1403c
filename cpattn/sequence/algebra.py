"""The union and the intersection of two tables of bands.

Both tables hold for every batch row, or both have a band for each batch row by itself.
"""

from __future__ import annotations

import numpy as np

from cpattn_kernels.bands import FAR, Bands
from cpattn_kernels.indexing.ranges import Ints, ints, runs

from ..utils import limits
from . import meeting


def for_each_row(bands: Bands, batch: int) -> Bands:
    """With a band for each batch row, in place of those that hold for all."""
    if (bands.b1 != FAR).all():
        return bands
    limits.check("the combined mask", len(bands) * batch, "bands")
    table = np.tile(bands.table, batch)
    row = np.arange(batch).repeat(len(bands))
    return Bands(np.concatenate([table[:6], [row, row + 1]]))


def _meeting(a: Bands, b: Bands) -> tuple[Ints, Ints]:
    """The numbers of the bands that meet. Each such pair cuts out a band of its own."""
    found, count = [(ints([]), ints([]))], 0
    for pair in meeting.pairs(a, b):
        found.append(pair)
        count = limits.check("the combined mask", count + len(pair[0]), "bands", or_more=True)
    first, second = (np.concatenate(column) for column in zip(*found, strict=True))
    return first, second


def _outside(bands: Bands, holes: Bands) -> Bands:
    """What is left of each band without its counterpart: up to six pieces.

    a a a a a a a      a, b   the queries before and after the hole
    c # # f f d d      c, d   the keys on either side of it
    c # # # f d d      e, f   the corners that its diagonals cut off
    c e # # # d d
    b b b b b b b
    """
    q0, q1 = np.maximum(bands.q0, holes.q0), np.minimum(bands.q1, holes.q1)
    k0, k1 = np.maximum(bands.k0, holes.k0), np.minimum(bands.k1, holes.k1)
    return Bands.join(
        [
            bands.clip(q1=q0),
            bands.clip(q0=q1),
            bands.clip(q0, q1, k1=k0),
            bands.clip(q0, q1, k0=k1),
            Bands.of(q0, q1, k0, k1, bands.lo, np.minimum(bands.hi, holes.lo - 1), bands.b0, bands.b1),
            Bands.of(q0, q1, k0, k1, np.maximum(bands.lo, holes.hi + 1), bands.hi, bands.b0, bands.b1),
        ]
    )


def _without(bands: Bands, holes: Bands) -> Bands:
    """Each pass takes the middle one of its holes out of each band, which leaves its pieces about half as many."""
    finished = [bands[:0]]
    while len(bands):
        band, hole = _meeting(bands, holes)
        finished.append(bands[np.bincount(band, minlength=len(bands)) == 0])
        if not len(band):
            break
        order = np.lexsort((holes.k0[hole], holes.q0[hole], band))
        first, last = runs(band[order][1:] == band[order][:-1])
        middle = order[(first + last) // 2]
        bands = _outside(bands[band[middle]], holes[hole[middle]])
    return Bands.join(finished)


def in_order(bands: Bands) -> Bands:
    return bands[np.lexsort((bands.k0, bands.q0, bands.b0))]


def intersection(a: Bands, b: Bands) -> Bands:
    first, second = _meeting(a, b)
    return in_order(a[first].intersect(b[second]))


def union(a: Bands, b: Bands) -> Bands:
    """One table stays whole, and the other adds what is new: whichever way gives fewer bands."""
    both_ways = Bands.join([a, _without(b, a)]), Bands.join([b, _without(a, b)])
    fewer = min(both_ways, key=len)
    limits.check("the combined mask", len(fewer), "bands")
    return in_order(fewer)
