"""Dealing packed documents to nodes, and each node's to its ranks, for equal work and little traffic.

A causal document is *folded*: its tokens are taken in pairs, from both ends inward. Every pair has the same work,
so the document is a uniform material, whose work per token is its *density*. And every rank that shares in it holds
some of its first keys, which all the others need, so no rank is a hot spot.

The documents are lined up by density. A bin, which is a node or a rank, takes some tokens from the heavy end and
the rest from the light end, until it has its share of both tokens and work:

    [a][bb][ccc][ddddd][eeeeeeeeeeeee]
    bin 0 -->                <-- bin 0

The lightest filler leaves room for the most heavy tokens, so a long document lies on few ranks. A document that
would fit into one bin is left for the next one, and a bin may miss its share of work a little to spare a cut.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cpattn_kernels.bands import FAR, Bands
from cpattn_kernels.indexing.ranges import Ints, cdiv, ints

_NODE_SLACK = 1.005  # a node may exceed the mean work by this factor
_RANK_SLACK = 1.01
_MOST_SKIPPED = 8  # documents that one bin may leave for the next


class _Piece(NamedTuple):
    """Some tokens of a document, in the order of its fold."""

    density: float
    document: int
    begin: int
    size: int


class _Mix(NamedTuple):
    heavy: int  # tokens from the heavy end
    work: float
    top: int  # the last piece that it reaches at that end


def are_plain(bands: Bands) -> bool:
    """Whether the mask is just documents, each causal or seen whole, and alike in all batch rows."""
    is_square = (bands.q0 == bands.k0) & (bands.q1 == bands.k1) & (bands.b1 == FAR) & (bands.lower_corner == 0)
    is_causal_or_whole = (bands.hi == 0) | (bands.upper_corner == 0)
    return bool((is_square & is_causal_or_whole).all() and (bands.q0[1:] >= bands.q1[:-1]).all())


def _mixes(line: list[_Piece], tokens: int, work: float) -> Iterator[_Mix]:
    """Ever heavier ways to take `tokens`, at each of which an end stops between two pieces, until one has `work`."""
    light, taken, load = -1, 0, 0.0
    while taken < tokens:
        light += 1
        from_light = min(line[light].size, tokens - taken)
        taken, load = taken + from_light, load + from_light * line[light].density
    top, heavy = len(line) - 1, 0
    left_in_top = line[top].size
    yield _Mix(0, load, top)
    while load < work and heavy < tokens:
        step = min(from_light, left_in_top)
        heavy, load = heavy + step, load + step * (line[top].density - line[light].density)
        yield _Mix(heavy, load, top)
        from_light, left_in_top = from_light - step, left_in_top - step
        if not from_light:
            light -= 1
            from_light = line[light].size
        if not left_in_top:
            top -= 1
            left_in_top = line[top].size


def _best_mix(line: list[_Piece], tokens: int, work: float, least: float, most: float) -> _Mix:
    *_, before, after = [None, *_mixes(line, tokens, work)]
    assert after is not None
    if before is None or after.work <= work:
        return after
    clean = [mix for mix in (before, after) if least <= mix.work <= most]
    if clean:
        return min(clean, key=lambda mix: abs(mix.work - work))
    gain = (after.work - before.work) / (after.heavy - before.heavy)
    step = round((work - before.work) / gain)
    return _Mix(before.heavy + step, before.work + step * gain, after.top)


def _take(line: list[_Piece], tokens: int, end: int) -> list[_Piece]:
    """Remove so many tokens from `line[end]` inward, where `end` is 0 or -1."""
    taken: list[_Piece] = []
    while tokens:
        piece = line[end if end else len(taken)]
        size = min(piece.size, tokens)
        taken.append(piece if size == piece.size else _Piece(piece.density, piece.document, piece.begin, size))
        tokens -= size
        if end and size == piece.size:
            line.pop()
        elif size < piece.size:
            line[end if end else len(taken) - 1] = piece._replace(begin=piece.begin + size, size=piece.size - size)
    if not end and taken:
        del line[: len(taken) - (taken[-1].size < piece.size)]
    return taken


def _work(pieces: list[_Piece]) -> float:
    return sum(piece.size * piece.density for piece in pieces)


def _most_work(line: list[_Piece], stop: int, tokens: int) -> float:
    """That so many tokens of `line[:stop]` can have."""
    work = 0.0
    for index in reversed(range(stop)):
        size = min(line[index].size, tokens)
        work, tokens = work + size * line[index].density, tokens - size
        if not tokens:
            return work
    return -math.inf


def _fill(line: list[_Piece], tokens: int, work: float, least: float, most: float) -> list[_Piece]:
    """Remove one bin's pieces from `line`."""
    taken: list[_Piece] = []
    skipped: list[_Piece] = []
    size, room = tokens, work
    while True:
        done = _work(taken)
        mix = _best_mix(line, tokens, work - done, least - done, most - done)
        cut, heavier = line[mix.top], line[mix.top + 1 :]
        whole = sum(piece.size for piece in heavier)
        would_fit = cut.begin == 0 and cut.size <= size and cut.size * cut.density <= room
        if not (would_fit and whole < mix.heavy < whole + cut.size and len(skipped) < _MOST_SKIPPED):
            break
        left = tokens - whole
        if _most_work(line, mix.top, left) < least - done - _work(heavier):
            break
        taken += _take(line, whole, -1)
        skipped.append(line.pop())
        tokens = left
    taken += _take(line, mix.heavy, -1) + _take(line, tokens - mix.heavy, 0)
    line += reversed(skipped)
    return taken


def _deal(pieces: list[_Piece], sizes: list[int], allowed_density: float) -> Iterator[list[_Piece]]:
    """Into bins of so many tokens each."""
    line, tokens_left, work_left = sorted(pieces), sum(sizes), _work(pieces)
    for tokens in sizes:
        if tokens in (0, tokens_left):
            taken = _take(line, tokens, -1)
        else:
            least = work_left - allowed_density * (tokens_left - tokens)
            share = work_left * tokens / tokens_left
            taken = _fill(line, tokens, share, min(least, share), max(allowed_density * tokens, share))
        tokens_left, work_left = tokens_left - tokens, work_left - _work(taken)
        yield taken


def pack(bands: Bands, counts: Ints, nodes: tuple[int, ...]) -> tuple[Ints, Ints]:
    """The lengths and owners of the runs of a layout in which rank `r` holds `counts[r]` tokens, on `nodes[r]`."""
    seq_len = int(counts.sum())
    bounds = np.unique(np.concatenate([[0, seq_len], bands.q0, bands.q1]))  # padding is a document without work
    lengths, place = np.diff(bounds), bounds.searchsorted(bands.q0)
    density, is_folded = np.zeros(len(lengths)), np.zeros(len(lengths), dtype=bool)
    density[place], is_folded[place] = bands.pairs() / lengths[place], bands.upper_corner > 0
    documents = [
        _Piece(each, number, 0, size)
        for number, (each, size) in enumerate(zip(density.tolist(), lengths.tolist(), strict=True))
    ]

    ranks_by_node: dict[int, list[int]] = {}
    for rank, node in enumerate(nodes):
        ranks_by_node.setdefault(node, []).append(rank)
    sizes = [counts[ranks].tolist() for ranks in ranks_by_node.values()]
    mean_density = _work(documents) / seq_len
    by_node = _deal(documents, list(map(sum, sizes)), mean_density * _NODE_SLACK)
    dealt = []
    for ranks, rank_sizes, pieces in zip(ranks_by_node.values(), sizes, by_node, strict=True):
        for rank, taken in zip(ranks, _deal(pieces, rank_sizes, mean_density * _RANK_SLACK), strict=True):
            dealt += [(rank, document, begin, begin + size) for _, document, begin, size in taken]

    # Unfold: the even places of the fold come from the front, and the odd ones from the back.
    owner, document, begin, end = ints(dealt).T
    front_begin, front_end = (np.where(is_folded[document], cdiv(x, 2), x) for x in (begin, end))
    starts = np.concatenate([bounds[document] + front_begin, bounds[document + 1] - (end - front_end)])
    run_lengths = np.concatenate([front_end - front_begin, (end - front_end) - (begin - front_begin)])
    order = starts.argsort()
    return run_lengths[order], np.tile(owner, 2)[order]
