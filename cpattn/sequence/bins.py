"""Putting a step's samples into bins. A bin is what one group of ranks runs in one pass.

There should be as few passes as the bins' capacity in tokens allows, and then the bins should have equal work.
Both are NP-hard. The samples are first dealt for equal work, which nearly always fits. Where it does not, a bounded
search looks for any packing.
"""

from __future__ import annotations

import numpy as np

from cpattn_kernels.indexing.ranges import Ints, cdiv

_SEARCH_STEPS = 5_000  # beyond one for each sample


def _for_equal_work(tokens: Ints, work: np.ndarray, bins: int, capacity: int) -> Ints | None:
    """The heaviest sample first, each into the bin with the least work that has room. `None` if none has."""
    room, load = np.full(bins, capacity), np.zeros(bins)
    chosen = np.empty_like(tokens)
    for sample in np.argsort(-work, kind="stable").tolist():
        best = np.where(room >= tokens[sample], load, np.inf).argmin()
        if room[best] < tokens[sample]:
            return None
        chosen[sample] = best
        room[best] -= tokens[sample]
        load[best] += work[sample]
    return chosen


def _searched(tokens: Ints, bins: int, capacity: int) -> Ints | None:
    """Best fit, the longest sample first, with backtracking. `None` if it finds nothing in its steps."""
    order = np.argsort(-tokens, kind="stable")
    sizes = tokens[order].tolist()
    room, spare = np.full(bins, capacity), bins * capacity - sum(sizes)
    placed: list[int] = []  # the bin of each sample so far
    tried = -1  # the next sample has been in bins with up to this much room
    for _ in range(len(sizes) + _SEARCH_STEPS):
        size = sizes[len(placed)]
        fitting = np.flatnonzero((room >= size) & (room > tried))
        wasted = room[room < sizes[-1]].sum()
        if len(fitting) and wasted <= spare:
            placed.append(int(fitting[room[fitting].argmin()]))
            room[placed[-1]] -= size
            tried = -1
        elif placed:
            last = placed.pop()
            room[last] += sizes[len(placed)]
            tried = room[last]
        else:
            return None
        if len(placed) == len(sizes):
            return np.array(placed)[order.argsort()]
    return None


def _packed(tokens: Ints, work: np.ndarray, bins: int, capacity: int) -> Ints | None:
    chosen = _for_equal_work(tokens, work, bins, capacity)
    return _searched(tokens, bins, capacity) if chosen is None else chosen


def deal(tokens: Ints, work: np.ndarray, groups: int, capacity: int | None) -> tuple[Ints, Ints]:
    """The pass and the group of each sample. No sample may have more `tokens` than a bin's `capacity`."""
    total = int(tokens.sum())
    capacity = max(total, 1) if capacity is None else capacity
    least_bins = max(cdiv(total, capacity), int((2 * tokens > capacity).sum()), 1)
    too_few = cdiv(least_bins, groups) - 1
    if too_few == 0 and groups == 1:
        return np.zeros_like(tokens), np.zeros_like(tokens)

    # Gallop up to a number of passes that is enough, and then bisect.
    more = 1
    while (chosen := _packed(tokens, work, (too_few + more) * groups, capacity)) is None:
        too_few, more = too_few + more, 2 * more
    enough = too_few + more
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if (found := _packed(tokens, work, middle * groups, capacity)) is None:
            too_few = middle
        else:
            enough, chosen = middle, found
    return chosen // groups, chosen % groups


def refuse_too_long(tokens: Ints, ranks: int, max_tokens_per_rank: int | None, what: str = "a sample") -> None:
    longest = int(tokens.max(initial=0))
    if max_tokens_per_rank is not None and longest > ranks * max_tokens_per_rank:
        raise ValueError(
            f"{what} has {longest} tokens, but with max_tokens_per_rank={max_tokens_per_rank} the {ranks} ranks hold "
            f"only {ranks * max_tokens_per_rank}; shorten it, use more ranks, or allow {cdiv(longest, ranks)} per rank"
        )
