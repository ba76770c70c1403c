"""The stages of `a2a`, which is DeepSpeed Ulysses (https://arxiv.org/abs/2309.14509) for any number of heads.

Takes: the numbers of query heads, key heads and ranks, and how many stages are wanted.
Gives: for each stage, the heads that each rank works on.
"""

from __future__ import annotations

from itertools import pairwise, zip_longest
from typing import NamedTuple

from cpattn_kernels.indexing.ranges import cdiv
from cpattn_kernels.runtime.caches import cached

NONE = slice(0, 0)


class Heads(NamedTuple):
    """Query heads and their key heads. Each of those key heads serves equally many of them."""

    q: slice
    kv: slice


class Stage(NamedTuple):
    """One stage of `a2a`, with an entry for every rank."""

    q: list[slice]
    new_kv: list[slice]  # key heads that the previous stage did not have
    done_kv: list[slice]  # key heads that the next stage does not need


def width(heads: slice) -> int:
    return heads.stop - heads.start


def _even(start: int, stop: int, parts: int) -> list[tuple[int, int]]:
    """`start:stop` in at most so many parts, none of them empty."""
    parts = min(parts, stop - start)
    if parts <= 0:
        return []
    return list(pairwise(start + (stop - start) * part // parts for part in range(parts + 1)))


def whole_groups(kv_start: int, kv_stop: int, group: int, parts: int) -> list[Heads]:
    """Some key heads with all `group` query heads of each, in at most `parts` parts."""
    bounds = _even(kv_start, kv_stop, parts)
    return [Heads(q=slice(start * group, stop * group), kv=slice(start, stop)) for start, stop in bounds]


def _pieces(start: int, stop: int, group: int, wanted: int) -> list[Heads]:
    """Query heads `start:stop` in about `wanted` pieces; more where they begin or end inside a group."""

    def inside_group(begin: int, end: int) -> list[Heads]:
        parts = max(wanted * (end - begin) // (stop - start), 1)
        kv_head = slice(begin // group, begin // group + 1)
        return [Heads(q=slice(*bounds), kv=kv_head) for bounds in _even(begin, end, parts)]

    if start == stop:
        return []
    first, last = cdiv(start, group), stop // group  # the key heads whose whole groups are here
    if first > last:
        return inside_group(start, stop)
    if wanted > last - first:
        middle = [piece for kv in range(first, last) for piece in inside_group(kv * group, (kv + 1) * group)]
    else:
        middle = whole_groups(first, last, group, wanted)
    return inside_group(start, first * group) + middle + inside_group(last * group, stop)


@cached(64)
def stages(heads: int, kv_heads: int, ranks: int, wanted: int) -> list[Stage]:
    """Query heads go to the ranks as evenly as they can. A key head goes to every rank that needs it."""
    bounds = [heads * rank // ranks for rank in range(ranks + 1)]
    per_rank = [_pieces(start, stop, heads // kv_heads, wanted) for start, stop in pairwise(bounds)]
    idle = [Heads(NONE, NONE)] * ranks
    table = [idle, *zip_longest(*per_rank, fillvalue=idle[0]), idle]  # by stage, then rank

    def changed(stage: int, other: int) -> list[slice]:
        return [NONE if a.kv == b.kv else a.kv for a, b in zip(table[stage], table[other], strict=True)]

    return [
        Stage(
            q=[piece.q for piece in table[stage]], new_kv=changed(stage, stage - 1), done_kv=changed(stage, stage + 1)
        )
        for stage in range(1, len(table) - 1)
    ]
