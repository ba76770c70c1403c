"""The union and the intersection of two tables of bands.

Both tables hold for every batch row, or both have a band for each batch row by itself.
"""

from __future__ import annotations

import numpy as np

from cpattn_kernels.bands import FAR, Bands
from cpattn_kernels.ranges import Ints, expand, runs


def for_each_row(bands: Bands, batch: int) -> Bands:
    """With a band for each batch row, in place of those that hold for all."""
    if (bands.b1 != FAR).all():
        return bands
    table = np.tile(bands.table, batch)
    row = np.arange(batch).repeat(len(bands))
    return Bands(np.concatenate([table[:6], [row, row + 1]]))


def _starting_inside(outer: Bands, inner: Bands, side: str) -> tuple[Ints, Ints]:
    """The pairs of one batch row in which `inner` has its first query among those of `outer`."""
    stride = max(outer.q1.max(initial=0), inner.q1.max(initial=0)) + 1
    starts = inner.b0 * stride + inner.q0
    order = starts.argsort(kind="stable")
    first = starts[order].searchsorted(outer.b0 * stride + outer.q0, side)
    which, place = expand(first, starts[order].searchsorted(outer.b0 * stride + outer.q1))
    return which, order[place]


def _sharing_queries(a: Bands, b: Bands) -> tuple[Ints, Ints]:
    a_earlier, b_later = _starting_inside(a, b, "left")
    b_earlier, a_later = _starting_inside(b, a, "right")
    return np.concatenate([a_earlier, a_later]), np.concatenate([b_later, b_earlier])


def _meet(a: Bands, b: Bands) -> np.ndarray:
    """Whether each band shows a pair that its counterpart shows too."""
    q0, k0, lo = np.maximum(a.q0, b.q0), np.maximum(a.k0, b.k0), np.maximum(a.lo, b.lo)
    q1, k1, hi = np.minimum(a.q1, b.q1), np.minimum(a.k1, b.k1), np.minimum(a.hi, b.hi)
    return (q0 < q1) & (k0 < k1) & (np.maximum(lo, k0 - q1 + 1) <= np.minimum(hi, k1 - 1 - q0))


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
        band, hole = _sharing_queries(bands, holes)
        meets = _meet(bands[band], holes[hole])
        band, hole = band[meets], hole[meets]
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
    first, second = _sharing_queries(a, b)
    return in_order(a[first].intersect(b[second]))


def union(a: Bands, b: Bands) -> Bands:
    """One table stays whole, and the other adds what is new: whichever way gives fewer bands."""
    both_ways = Bands.join([a, _without(b, a)]), Bands.join([b, _without(a, b)])
    return in_order(min(both_ways, key=len))
