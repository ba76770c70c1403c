"""Dividing attention heads among ranks and pipeline stages."""

from __future__ import annotations

from itertools import pairwise, zip_longest
from typing import NamedTuple

from cpattn_kernels.caches import cached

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
    parts = min(parts, stop - start)
    return list(pairwise(start + (stop - start) * part // parts for part in range(parts + 1))) if parts > 0 else []


def whole_groups(kv_start: int, kv_stop: int, group: int, parts: int) -> list[Heads]:
    """Some key heads with all `group` query heads of each, in at most `parts` parts."""
    return [Heads(slice(a * group, b * group), slice(a, b)) for a, b in _even(kv_start, kv_stop, parts)]


def _pieces(start: int, stop: int, group: int, wanted: int) -> list[Heads]:
    """Query heads `start:stop` in about `wanted` pieces; more where they begin or end inside a group."""

    def inside_group(a: int, b: int) -> list[Heads]:
        parts = max(wanted * (b - a) // (stop - start), 1)
        return [Heads(slice(x, y), slice(a // group, a // group + 1)) for x, y in _even(a, b, parts)]

    if start == stop:
        return []
    first, last = -(-start // group), stop // group  # the key heads whose whole groups are here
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
    per_rank = [
        _pieces(heads * rank // ranks, heads * (rank + 1) // ranks, heads // kv_heads, wanted) for rank in range(ranks)
    ]
    idle = [Heads(NONE, NONE)] * ranks
    table = [idle, *zip_longest(*per_rank, fillvalue=idle[0]), idle]

    def changed(stage: int, other: int) -> list[slice]:
        return [NONE if a.kv == b.kv else a.kv for a, b in zip(table[stage], table[other], strict=True)]

    return [
        Stage([piece.q for piece in table[stage]], changed(stage, stage - 1), changed(stage, stage + 1))
        for stage in range(1, len(table) - 1)
    ]
