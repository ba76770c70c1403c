"""Layouts: which rank holds each position of the sequence."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Ints, Ranges, cdiv, expand, ints, offsets, runs
from cpattn_kernels.runtime.caches import cached

from ..utils import checks, encoding, limits
from ..utils.encoding import Encoded
from . import packing
from .balance import balance
from .geometry import bands, documents, likely_keys
from .mask import Mask, arrays_of

NAMES = ("auto", "contiguous", "zigzag", "balanced")


class Runs:
    """A layout as the planner reads it. Rank `owners[i]` holds the positions `starts[i]:stops[i]`."""

    def __init__(self, ranks: int, bounds: Ints, owners: Ints) -> None:
        self.ranks = ranks
        self.bounds = bounds
        self.starts = bounds[:-1]
        self.stops = bounds[1:]
        self.owners = owners

    @cached_property
    def lengths(self) -> Ints:
        return self.stops - self.starts

    @cached_property
    def counts(self) -> Ints:
        """The tokens of each rank."""
        return np.bincount(self.owners, self.lengths, self.ranks).astype(np.int64)

    @cached_property
    def longest_shard(self) -> int:
        return int(self.counts.max())

    @cached_property
    def first_rows(self) -> Ints:
        """The row at which its owner holds the start of each run."""
        by_owner = self.owners.argsort(kind="stable")
        among_all = np.empty_like(by_owner)
        among_all[by_owner] = offsets(self.lengths[by_owner])[:-1]
        return among_all - offsets(self.counts)[self.owners]

    def _run_of(self, positions: Ints) -> Ints:
        return self.bounds.searchsorted(positions, "right") - 1

    def owner_of(self, positions: Ints) -> Ints:
        return self.owners[self._run_of(positions)]

    def row_of(self, positions: Ints) -> Ints:
        """The row at which its owner holds each position."""
        run = self._run_of(positions)
        return self.first_rows[run] + positions - self.starts[run]

    def held_by(self, rank: int) -> Ranges:
        is_own = self.owners == rank
        return Ranges(self.starts[is_own], self.stops[is_own])


def _token_counts(seq_len: int, ranks: int, multiple_of: int = 1) -> Ints:
    seq_len = checks.integer("seq_len", seq_len, least=0)
    ranks = checks.integer("ranks", ranks, least=1)
    limits.check("seq_len", seq_len, "tokens")
    limits.check("the group", ranks, "ranks")
    if seq_len % multiple_of:
        least, even = (cdiv(seq_len, unit) * unit for unit in (multiple_of, multiple_of * ranks))
        raise ValueError(
            f"multiple_of={multiple_of} does not divide the sequence's {seq_len} tokens; pad it to {least}"
            + ("" if even == least else f", or to {even} for equally many on each rank")
        )
    return (seq_len // multiple_of + np.arange(ranks - 1, -1, -1)) // ranks * multiple_of


def _checked_ranges(rank: int, given: Any) -> Ints:
    """`[runs, 2]`, without the empty ones."""
    is_empty = isinstance(given, Sequence) and not len(given)
    pairs = ints([]).reshape(0, 2) if is_empty else checks.integers("each rank's ranges", given, ndim=2)
    if pairs.shape[1] != 2 or (np.diff(pairs.ravel(), prepend=0) < 0).any():
        raise ValueError(
            f"the ranges of rank {rank} must be (start, stop) pairs that ascend without overlap, since a rank holds "
            f"its tokens in the sequence's order; got {pairs[:8].tolist()}"
        )
    return pairs[pairs[:, 0] < pairs[:, 1]]


class Layout(Encoded):
    """The positions that each rank holds, in ascending order.

    Any length works, without padding. In the built-in layouts, the first `seq_len % ranks` ranks hold one token more
    than the rest.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a Layout with Layout.contiguous, Layout.zigzag, Layout.balanced or Layout.from_ranges")

    @staticmethod
    def contiguous(seq_len: int, ranks: int) -> Layout:
        """One run of tokens per rank: `0 0 1 1 2 2`.

        Args:
            seq_len: The length of the whole sequence.
            ranks: How many ranks share it.
        """
        return of_runs(_token_counts(seq_len, ranks), np.arange(ranks), ranks)

    @staticmethod
    def zigzag(seq_len: int, ranks: int, mask: Mask | None = None) -> Layout:
        """Megatron's order, `0 1 2 2 1 0`, within each document of `mask`. It evens out causal work.

        Args:
            seq_len: The length of the whole sequence.
            ranks: How many ranks share it.
            mask: It gives the documents. By default the sequence is one.

        Raises:
            ValueError: If the mask does not fit the length.
        """
        _token_counts(seq_len, ranks)
        if mask is not None:
            checks.instance("mask", mask, Mask)
        return _zigzag(int(seq_len), int(ranks), mask or Mask(), 1)

    @staticmethod
    def balanced(seq_len: int, ranks: int, mask: Mask, *, nodes: Sequence[int] | None = None) -> Layout:
        """Equal attention work per rank. A document lies on one rank if it can, and else on one node.

        Args:
            seq_len: The length of the whole sequence.
            ranks: How many ranks share it.
            mask: The mask whose work is dealt.
            nodes: Each rank's node number. By default all are on one.

        Raises:
            ValueError: If the mask does not fit the length.
        """
        _token_counts(seq_len, ranks)
        checks.instance("mask", mask, Mask)
        numbers = (0,) * ranks if nodes is None else tuple(checks.integers("nodes", nodes).tolist())
        if len(numbers) != ranks:
            raise ValueError(f"nodes must have a node number for each of the {ranks} ranks, got {len(numbers)}")
        return _balanced(int(seq_len), int(ranks), mask, numbers, 1)

    @staticmethod
    def from_ranges(ranges: Sequence[Sequence[Sequence[int]]]) -> Layout:
        """A layout of your own. Ranks may hold any number of tokens, or none.

        Args:
            ranges: For each rank, the `(start, stop)` of the runs that it holds, in ascending order.

        Raises:
            ValueError: Unless every position from 0 to the last is held exactly once.
        """
        if not isinstance(ranges, Sequence) or not len(ranges):
            raise TypeError("ranges must have a list of (start, stop) pairs for each rank")
        limits.check("ranges", len(ranges), "ranks")
        held = [_checked_ranges(rank, own) for rank, own in enumerate(ranges)]
        owners = np.arange(len(held)).repeat([len(own) for own in held])
        starts, stops = np.concatenate(held).T
        order = starts.argsort()
        starts, stops, owners = starts[order], stops[order], owners[order]
        expected = np.append(0, stops)[:-1]
        if len(wrong := np.flatnonzero(starts != expected)):
            start, stop = starts[wrong[0]], expected[wrong[0]]
            fault = f"no rank holds position {stop}" if start > stop else f"two ranks hold position {start}"
            raise ValueError(f"ranges must hold every position once, but {fault}")
        limits.check("ranges", int(stops.max(initial=0)), "tokens")
        return of_runs(stops - starts, owners, len(held))

    @property
    def seq_len(self) -> int:
        """The length of the whole sequence."""
        return int(self._runs.bounds[-1])

    @property
    def ranks(self) -> int:
        """How many ranks share it."""
        return self._runs.ranks

    def positions(self, rank: int) -> Tensor:
        """The positions that `rank` holds, as an int64 tensor on the CPU.

        Args:
            rank: Its index in the group.
        """
        if checks.integer("rank", rank, least=0) >= self.ranks:
            raise ValueError(f"rank must be below the layout's {self.ranks} ranks, got {rank}")
        return torch.from_numpy(self._runs.held_by(rank).positions())

    def __repr__(self) -> str:
        return f"<Layout of {self.seq_len} tokens on {self.ranks} ranks, in {len(self._runs.owners)} runs>"

    @cached_property
    def _runs(self) -> Runs:
        ranks, bounds, owners = encoding.arrays_of(self)
        return Runs(int(ranks[0]), bounds, owners)


def runs_of(layout: Layout) -> Runs:
    return layout._runs


def of_runs(lengths: Ints, owners: Ints, ranks: int) -> Layout:
    """Empty runs are dropped, and neighbours with one owner joined."""
    owners = owners[lengths > 0]
    bounds = offsets(lengths[lengths > 0])
    if len(owners):
        first, _ = runs(owners[1:] == owners[:-1])
        bounds = np.append(bounds[first], bounds[-1])
        owners = owners[first]
    layout = object.__new__(Layout)
    encoding.store(layout, [ranks, bounds, owners])
    return layout


def _zigzag_bounds(seq_len: int, mask: Mask) -> Ints:
    """Of the pieces that get a zigzag each."""
    found = documents(mask, seq_len)
    if found.batch_size is not None:
        cuts = ints([])  # the batch rows' documents differ
    elif arrays_of(mask).cu_seqlens is None:
        cuts = found.start  # a gap goes with the document before it
    else:
        cuts = found.stop  # what follows the last document is like one more
    return np.unique(np.concatenate([[0, seq_len], cuts]))


@cached(16)
def _zigzag(seq_len: int, ranks: int, mask: Mask, multiple_of: int) -> Layout:
    # With `multiple_of`, what some ranks hold more than the others lies at the end, outside the zigzags.
    counts = _token_counts(seq_len, ranks, multiple_of)
    extra = counts - counts.min() if multiple_of > 1 else np.zeros_like(counts)
    bounds = _zigzag_bounds(seq_len, mask).clip(max=seq_len - extra.sum())
    lengths = np.diff(bounds)
    # A document's spare tokens go to the ranks in turn, starting where the last one's stopped.
    document, turn = expand(np.zeros_like(lengths), np.minimum(lengths, ranks))
    rank = (bounds[document] + turn) % ranks
    tokens = cdiv(lengths[document] - turn, ranks)
    # A document has `2 * ranks` chunks. Each rank gets one on the way out, and its mirror on the way back.
    outward_place = document * 2 * ranks + rank
    return_place = (document + 1) * 2 * ranks - 1 - rank
    order = np.concatenate([outward_place, return_place]).argsort()
    chunks = np.concatenate([cdiv(tokens, 2), tokens // 2])
    return of_runs(np.append(chunks[order], extra), np.append(np.tile(rank, 2)[order], np.arange(ranks)), ranks)


@cached(16)
def _balanced(seq_len: int, ranks: int, mask: Mask, nodes: tuple[int, ...], multiple_of: int) -> Layout:
    counts = _token_counts(seq_len, ranks, multiple_of)
    work = bands(mask, seq_len, likely_keys(mask, seq_len))
    if seq_len and packing.are_plain(work):
        # A large node is dealt in eights too, which keeps the ranks that share a document together.
        groups = nodes if len(set(nodes)) > 1 else tuple(rank // 8 for rank in range(ranks))
        return of_runs(*packing.pack(work, counts, groups), ranks)
    lengths, owners = balance(work, counts)
    return of_runs(lengths, owners, ranks)


@cached(32)
def in_blocks(layout: Layout, size: int) -> Layout:
    """The layout of the blocks of `size` consecutive ranks."""
    if size == 1:
        return layout
    return of_runs(runs_of(layout).lengths, runs_of(layout).owners // size, layout.ranks // size)


def by_name(
    name: str, seq_len: int, ranks: int, mask: Mask | None, nodes: Sequence[int] | None = None, multiple_of: int = 1
) -> Layout:
    counts = _token_counts(seq_len, ranks, multiple_of)
    if name == "auto":
        # Zigzag is even, and sends nothing needless, when every query sees all the keys before it.
        name = "zigzag" if mask in (None, Mask(), Mask(causal=True)) else "balanced"
    if name == "contiguous":
        return of_runs(counts, np.arange(ranks), ranks)
    if name == "zigzag":
        return _zigzag(seq_len, ranks, mask or Mask(), multiple_of)
    if name != "balanced":
        raise ValueError(f"layout must be a Layout or one of {', '.join(map(repr, NAMES))}, got {name!r}")
    if mask is None:
        raise ValueError("layout='balanced' evens out the work of a mask; pass mask= too")
    return _balanced(seq_len, ranks, mask, (0,) * ranks if nodes is None else tuple(nodes), multiple_of)


def end_to_end(layout: Layout, times: int) -> Layout:
    """Of so many batch rows, laid end to end."""
    runs = runs_of(layout)
    return of_runs(np.tile(runs.lengths, times), np.tile(runs.owners, times), runs.ranks)
