"""A few queries per sequence against keys that lie in the pages of a pool.

Decoding is bound by reading the keys. So the query heads of a key head become rows that read it once, and
on a GPU each sequence's keys are dealt to several copies of its queries, to fill the device.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from ..accumulators import SoftmaxAccumulator
from ..backends.triton import Triton
from ..bands import Bands
from ..indexing.ranges import Ints, Ranges, cdiv, offsets, runs
from ..indexing.rows import Rows
from ..kernel import Backend, Block, Kernel, Positions
from ..merge import merge_all
from ..scores import Scores
from ..triton.tiling import SHORT

_PROGRAMS = 512  # enough for any GPU
_FEWEST_KEYS = 256  # of a program


class Pages(NamedTuple):
    """Runs of consecutive keys, sequence after sequence."""

    sequence: Ints
    start: Ints  # positions in the sequence
    stop: Ints
    row: Ints  # of `start`, in the pool


@dataclass(frozen=True, eq=False)
class _Block(Block):
    """A block whose buffers do not ascend."""

    given: Positions

    @cached_property
    def positions(self) -> Positions:
        return self.given


def _joined(bands: Bands) -> Bands:
    """Neighbouring rectangles as one."""
    if not len(bands):
        return bands
    is_full = bands.is_rectangle
    same_queries = (bands.q0[1:] == bands.q0[:-1]) & (bands.q1[1:] == bands.q1[:-1])
    keys_adjoin = bands.k0[1:] == bands.k1[:-1]
    first, last = runs(is_full[1:] & is_full[:-1] & same_queries & keys_adjoin)
    head, tail = bands[first], bands[last]
    return Bands.of(head.q0, head.q1, head.k0, tail.k1, head.lo, tail.hi)


class Decoder:
    """The work of one step, which layers of one shape share.

    Args:
        past, new: Each sequence's queries are at positions `past` to `past + new`.
        lo, hi: A query sees the keys where `lo <= key - query <= hi`.
        by_position: Whether scores depend on the head or the positions, as under ALiBi.
    """

    def __init__(
        self,
        backend: Backend,
        pages: Pages,
        *,
        past: Ints,
        new: Ints,
        lo: int,
        hi: int,
        heads: int,
        kv_heads: int,
        by_position: bool,
    ) -> None:
        reads_in_place = isinstance(backend, Triton)
        self._fold = heads // kv_heads if new.max() == 1 and not by_position else 1  # query heads that become rows
        self._rows = int(new.max()) * self._fold  # of one sequence's queries
        self._copies = 1
        self._backend = backend
        if reads_in_place:
            self._rows = cdiv(self._rows, SHORT) * SHORT  # so that no tile has two sequences
            self._backend = Triton(short=self._rows <= 4 * SHORT)

        # What is seen of each page, in positions. The batch range carries the page through the tightening.
        page = np.arange(len(pages.row))
        first_query = past[pages.sequence]
        seen = Bands.of(first_query, first_query + new[pages.sequence], pages.start, pages.stop, lo, hi, page, page + 1)
        page = seen.b0
        sequence, sizes = pages.sequence[page], seen.k1 - seen.k0
        first_rows = pages.row[page] + seen.k0 - pages.start[page]

        # Other backends would need a call per page, so they get the keys gathered, unless each sequence's adjoin.
        adjoins = (first_rows[1:] == (first_rows + sizes)[:-1]) | (sequence[1:] != sequence[:-1])
        self._gather = None
        if by_position or not (reads_in_place or adjoins.all()):
            self._gather = Rows(first_rows, first_rows + sizes)
            first_rows = offsets(sizes)[:-1]

        # The same in the rows of the buffers.
        moved = seen.shift(sequence * self._rows - past[sequence], first_rows - seen.k0)
        if self._fold == 1:
            bands = _joined(Bands.of(moved.q0, moved.q1, moved.k0, moved.k1, moved.lo, moved.hi))
        else:
            bands = _joined(Bands.of(moved.q0, moved.q0 + self._fold, moved.k0, moved.k1))
        if reads_in_place and len(bands):
            longest = int(np.bincount(sequence, sizes).max())
            bands = self._deal_to_copies(bands, len(new) * self._rows, heads, longest)

        query_positions = Rows(np.tile(past, self._copies), np.tile(past + self._rows, self._copies))
        self._block = _Block(
            bands, Ranges.whole(0), Ranges.whole(0), Positions(query_positions, Rows(seen.k0, seen.k1))
        )

    def _deal_to_copies(self, bands: Bands, query_rows: int, heads: int, longest: int) -> Bands:
        """Cut the keys into shares, and give consecutive shares to different copies of the queries."""
        programs = query_rows // SHORT * heads // self._fold
        self._copies = max(min(_PROGRAMS // programs, longest // _FEWEST_KEYS), 1)
        share = cdiv(longest, self._copies)
        bands = bands.transpose().split_queries(share).transpose()
        copy = offsets(bands.k1 - bands.k0)[:-1] // share % self._copies
        return bands.shift(copy * query_rows, 0)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> tuple[Tensor, Tensor]:
        """`out` and `lse`, unrounded, of `q` `[sequences, most new, heads, dim]` over pools `[1, rows, ...]`."""
        count, length, heads, _ = q.shape
        folded = q.unflatten(2, (-1, self._fold)).transpose(2, 3).flatten(1, 2)
        padded = pad(folded, (0, 0, 0, 0, 0, self._rows - folded.shape[1]))
        copies = padded.repeat(self._copies, 1, 1, 1).flatten(0, 1)[None]
        if self._gather is not None:
            k, v = self._gather.take(k), self._gather.take(v)
        softmax = SoftmaxAccumulator(copies, v.shape[3])
        out = softmax.buffer()
        Kernel(self._backend, scores).forward(copies, k, v, self._block, softmax)

        def unfolded(x: Tensor) -> Tensor:
            x = x.view(self._copies, count, self._rows, *x.shape[2:])[:, :, : length * self._fold]
            return x.unflatten(2, (length, -1)).transpose(3, 4).reshape(self._copies, count, length, heads, -1)

        return merge_all(unfolded(out), unfolded(softmax.lse))
