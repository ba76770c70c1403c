"""Layouts: which rank holds each position of the sequence."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.caches import cached
from cpattn_kernels.ranges import Ints, Ranges, expand, offsets, runs

from . import checks, limits
from .balance import balance
from .encoding import Encoded
from .geometry import bands, documents, likely_keys
from .mask import Mask


def _token_counts(seq_len: int, ranks: int) -> Ints:
    seq_len, ranks = checks.integer("seq_len", seq_len, least=0), checks.integer("ranks", ranks, least=1)
    limits.check("seq_len", seq_len, "tokens")
    limits.check("the group", ranks, "ranks")
    return (seq_len + np.arange(ranks - 1, -1, -1)) // ranks


class Layout(Encoded):
    """The positions that each rank holds, in ascending order.

    Any length works, without padding: the first `seq_len % ranks` ranks hold one token more than the rest.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a Layout with Layout.contiguous, Layout.zigzag or Layout.balanced")

    @staticmethod
    def contiguous(seq_len: int, ranks: int) -> Layout:
        """One run of tokens per rank: `0 0 1 1 2 2`."""
        return of_runs(_token_counts(seq_len, ranks), np.arange(ranks), ranks)

    @staticmethod
    def zigzag(seq_len: int, ranks: int, mask: Mask | None = None) -> Layout:
        """Megatron's order, `0 1 2 2 1 0`, within each document of `mask`. It evens out causal work."""
        _token_counts(seq_len, ranks)
        if mask is not None:
            checks.instance("mask", mask, Mask)
        return _zigzag(int(seq_len), int(ranks), mask or Mask())

    @staticmethod
    def balanced(seq_len: int, ranks: int, mask: Mask) -> Layout:
        """Equal attention work per rank under `mask`, with each document on few ranks."""
        _token_counts(seq_len, ranks)
        checks.instance("mask", mask, Mask)
        return _balanced(int(seq_len), int(ranks), mask)

    @property
    def seq_len(self) -> int:
        return int(self._bounds[-1])

    @property
    def ranks(self) -> int:
        return int(self._array(0)[0])

    def positions(self, rank: int) -> Tensor:
        """The positions that `rank` holds, as an int64 tensor on the CPU."""
        if checks.integer("rank", rank, least=0) >= self.ranks:
            raise ValueError(f"rank must be below the layout's {self.ranks} ranks, got {rank}")
        return torch.from_numpy(self._ranges(rank).positions())

    def __repr__(self) -> str:
        return f"<Layout of {self.seq_len} tokens on {self.ranks} ranks, in {len(self._owners)} runs>"

    # The rest serves the planner. Run `i` is `_bounds[i]:_bounds[i + 1]`, and rank `_owners[i]` holds it.

    def _array(self, index: int) -> Any:
        return self._arrays[index]

    @property
    def _bounds(self) -> Ints:
        return self._array(1)

    @property
    def _owners(self) -> Ints:
        return self._array(2)

    @cached_property
    def _counts(self) -> Ints:
        return np.bincount(self._owners, np.diff(self._bounds), self.ranks).astype(np.int64)

    @cached_property
    def _first_rows(self) -> Ints:
        order = self._owners.argsort(kind="stable")
        rows = np.empty_like(order)
        rows[order] = offsets(np.diff(self._bounds)[order])[:-1]
        return rows - offsets(self._counts)[self._owners]

    def _owner_of(self, positions: Ints) -> Ints:
        return self._owners[self._bounds.searchsorted(positions, "right") - 1]

    def _rows(self, positions: Ints) -> Ints:
        """The row at which its owner holds each position."""
        run = self._bounds.searchsorted(positions, "right") - 1
        return self._first_rows[run] + positions - self._bounds[run]

    def _ranges(self, rank: int) -> Ranges:
        mine = self._owners == rank
        return Ranges(self._bounds[:-1][mine], self._bounds[1:][mine])


def of_runs(lengths: Ints, owners: Ints, ranks: int) -> Layout:
    lengths, owners = lengths[lengths > 0], owners[lengths > 0]
    bounds = offsets(lengths)
    if len(owners):
        first, _ = runs(owners[1:] == owners[:-1])
        bounds, owners = np.append(bounds[first], bounds[-1]), owners[first]
    layout = object.__new__(Layout)
    layout._store([ranks, bounds, owners])
    return layout


@cached(16)
def _zigzag(seq_len: int, ranks: int, mask: Mask) -> Layout:
    # A gap goes with the document before it, and what follows `cu_seqlens` is like one more document.
    starts, stops, _, rows = documents(mask, seq_len)
    cuts = [] if rows else [starts] if mask._array("cu_seqlens") is None else [stops]
    bounds = np.unique(np.concatenate([[0, seq_len], *cuts]))
    lengths = np.diff(bounds)
    # A document's spare tokens go to the ranks in turn, starting where the last one's stopped.
    document, turn = expand(np.zeros_like(lengths), np.minimum(lengths, ranks))
    rank = (bounds[document] + turn) % ranks
    tokens = (lengths[document] + ranks - 1 - turn) // ranks
    order = np.concatenate([document * 2 * ranks + rank, (document + 1) * 2 * ranks - 1 - rank]).argsort()
    return of_runs(np.concatenate([tokens - tokens // 2, tokens // 2])[order], np.tile(rank, 2)[order], ranks)


@cached(16)
def _balanced(seq_len: int, ranks: int, mask: Mask) -> Layout:
    return of_runs(*balance(bands(mask, seq_len, likely_keys(mask, seq_len)), _token_counts(seq_len, ranks)), ranks)


@cached(32)
def in_blocks(layout: Layout, size: int) -> Layout:
    """The layout of the blocks of `size` consecutive ranks."""
    return layout if size == 1 else of_runs(np.diff(layout._bounds), layout._owners // size, layout.ranks // size)


def by_name(name: str, seq_len: int, ranks: int, mask: Mask | None) -> Layout:
    if name == "auto":
        # Zigzag is even, and sends nothing needless, when every query sees all the keys before it.
        name = "balanced" if mask is not None and mask not in (Mask(), Mask(causal=True)) else "zigzag"
    if name == "contiguous":
        return Layout.contiguous(seq_len, ranks)
    if name == "zigzag":
        return Layout.zigzag(seq_len, ranks, mask)
    if name != "balanced":
        raise ValueError(f"layout must be a Layout or one of {', '.join(map(repr, NAMES))}, got {name!r}")
    if mask is None:
        raise ValueError("layout='balanced' evens out the work of a mask; pass mask= too")
    return Layout.balanced(seq_len, ranks, mask)


NAMES = ("auto", "contiguous", "zigzag", "balanced")
