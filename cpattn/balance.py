"""Dealing tokens to ranks so that each gets equal attention work and few foreign keys.

The documents are lined up from the lightest per token to the heaviest, each with its own light tokens
first. A rank takes some tokens from the heavy end and the rest from the light end:

    [a][bb][ccc][ddddd][eeeeeeeeeeeee]
    rank 0 -->                 <-- rank 0

Because the light end adds so little work, a rank takes as much of the heaviest document as balance
allows, and short documents go whole. What remains is lined up anew for the next rank.
"""

from __future__ import annotations

import numpy as np

from cpattn_kernels.bands import Bands
from cpattn_kernels.ranges import Ints, offsets, runs

_SLACK = 1.005  # a rank may exceed the mean work by this factor to avoid cutting a document


def _document_bounds(bands: Bands, seq_len: int) -> Ints:
    """Cuts between queries that no band crosses."""
    order = bands.q0.argsort(kind="stable")
    starts, stops = bands.q0[order], np.maximum.accumulate(bands.q1[order])
    if len(starts):
        # Neighbours that share keys, such as a prefix and its continuation, belong together.
        shared = bands.k0[order][1:] < np.maximum.accumulate(bands.k1[order])[:-1]
        first, last = runs((starts[1:] < stops[:-1]) | shared)
        starts, stops = starts[first], stops[last]
    return np.unique(np.concatenate([[0, seq_len], starts, stops]))


def _leading(sizes: Ints, count: int) -> Ints:
    """Where each of the first documents of a line begins among its first `count` tokens, and then `count`."""
    begins = offsets(sizes)
    return np.minimum(begins[: begins.searchsorted(count) + 1], count)


def _shares(begins: Ints, count: int) -> Ints:
    """How many of the first `count` tokens lie in each of those documents."""
    begins = np.minimum(begins, count)
    return begins[1:] - begins[:-1]


def balance(bands: Bands, counts: Ints) -> tuple[Ints, Ints]:
    """The lengths and owners of the runs of a layout in which rank `r` holds `counts[r]` tokens."""
    seq_len, ranks = int(counts.sum()), len(counts)
    if ranks == 1 or not seq_len:
        return counts, np.arange(ranks)
    work = bands.pairs_per_query(seq_len)
    bounds = _document_bounds(bands, seq_len)
    token = np.arange(seq_len)  # the position at each place of the line
    if not np.isin((work[1:] < work[:-1]).nonzero()[0] + 1, bounds).all():
        token = np.lexsort((work, np.arange(len(bounds) - 1).repeat(np.diff(bounds))))
        work = work[token]
    before = offsets(work)

    start, stop = bounds[:-1].copy(), bounds[1:].copy()  # what remains of each document
    remaining, allowed = int(before[-1]), before[-1] / ranks * _SLACK
    owner, anchor = np.empty(seq_len, dtype=np.int64), np.zeros(ranks, dtype=np.int64)
    for rank, count in enumerate(counts[counts > 0].tolist()):
        start, stop = start[start < stop], stop[start < stop]
        order = ((before[stop] - before[start]) / (stop - start)).argsort(kind="stable")
        start, stop = start[order], stop[order]
        light, heavy = _leading(stop - start, count), _leading((stop - start)[::-1], count)
        light_starts, heavy_stops, steps = start[: len(light) - 1], stop[::-1][: len(heavy) - 1], np.arange(count)
        light_places = (light_starts - light[:-1]).repeat(_shares(light, count)) + steps
        heavy_places = (heavy_stops - 1 + heavy[:-1]).repeat(_shares(heavy, count)) - steps

        # The rank's work for each number of heavy tokens, and what that leaves for each later rank.
        load = offsets(work[heavy_places]) + offsets(work[light_places])[::-1]
        later = ranks - 1 - rank
        miss = np.abs(load - remaining / (later + 1))
        clean = np.concatenate([heavy, count - light])  # these spare a cut
        clean = clean[(load[clean] <= allowed) & (remaining - load[clean] <= allowed * later)]
        taken = int(clean[miss[clean].argmin()] if len(clean) else count - miss[::-1].argmin())

        places = np.concatenate([heavy_places[:taken], light_places[: count - taken]])
        owner[token[places]], anchor[rank] = rank, token[places[0]]
        remaining -= int(load[taken])
        light_starts += _shares(light, count - taken)
        heavy_stops -= _shares(heavy, taken)

    # Ranks that share a document become neighbours, and so tend to share a node.
    renamed = np.lexsort((anchor, -counts)).argsort()
    first, last = runs(owner[1:] == owner[:-1])
    return last + 1 - first, renamed[owner[first]]
