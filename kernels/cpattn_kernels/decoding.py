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

from .accumulators import SoftmaxAccumulator
from .backends.triton import Triton
from .bands import Bands
from .kernel import Backend, Block, Kernel
from .merge import merge_all
from .ranges import Ints, Ranges, offsets, runs
from .rows import Rows
from .scores import Scores
from .triton.tiling import SHORT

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

    given: tuple[Rows, Rows]

    @cached_property
    def positions(self) -> tuple[Rows, Rows]:
        return self.given


def _joined(bands: Bands) -> Bands:
    """Neighbouring rectangles as one."""
    if not len(bands):
        return bands
    full, (q0, q1, k0, k1, lo, hi, _, _) = (bands.lower_corner == 0) & (bands.upper_corner == 0), bands.table
    first, last = runs(full[1:] & full[:-1] & (q0[1:] == q0[:-1]) & (q1[1:] == q1[:-1]) & (k0[1:] == k1[:-1]))
    return Bands.of(q0[first], q1[first], k0[first], k1[last], lo[first], hi[last])


class Decoder:
    """The work of one step, which layers of one shape share.

    Args:
        past, new: Each sequence's queries are at positions `past` to `past + new`.
        diagonals: A query sees the keys where `lo <= key - query <= hi`.
        by_position: Whether scores depend on the head or the positions, as under ALiBi.
    """

    def __init__(
        self,
        backend: Backend,
        pages: Pages,
        past: Ints,
        new: Ints,
        diagonals: tuple[int, int],
        heads: tuple[int, int],
        by_position: bool,
    ) -> None:
        self._fold = heads[0] // heads[1] if new.max() == 1 and not by_position else 1
        rows, self._copies, self._backend = int(new.max()) * self._fold, 1, backend
        if in_place := isinstance(backend, Triton):
            rows = -(-rows // SHORT) * SHORT  # so that no tile has two sequences
            self._backend = Triton(short=rows <= 4 * SHORT)
        self._rows = rows

        # The batch range carries each band's page through the tightening.
        number, top = np.arange(len(pages.row)), past[pages.sequence]
        seen = Bands.of(top, top + new[pages.sequence], pages.start, pages.stop, *diagonals, number, number + 1)
        page, size = seen.b0, seen.k1 - seen.k0
        sequence, first_rows = pages.sequence[page], seen.k0 + (pages.row - pages.start)[page]
        # Other backends would need a call per page, so they get the keys gathered, unless each sequence's adjoin.
        adjoin = ((first_rows[1:] == (first_rows + size)[:-1]) | (sequence[1:] != sequence[:-1])).all()
        self._gather = None if (in_place or adjoin) and not by_position else Rows(first_rows, first_rows + size)
        first_rows = first_rows if self._gather is None else offsets(size)[:-1]
        moved = seen.shift(sequence * rows - past[sequence], first_rows - seen.k0)
        bands = Bands.of(*moved.table[:6])
        bands = _joined(bands if self._fold == 1 else Bands.of(bands.q0, bands.q0 + self._fold, bands.k0, bands.k1))

        if in_place and len(bands):
            longest = int(np.bincount(sequence, size).max())
            programs = len(new) * rows // SHORT * heads[0] // self._fold
            self._copies = max(min(_PROGRAMS // programs, longest // _FEWEST_KEYS), 1)
            share = -(-longest // self._copies)
            bands = bands.transpose().split_queries(share).transpose()
            bands = bands.shift(offsets(bands.k1 - bands.k0)[:-1] // share % self._copies * len(new) * rows, 0)
        queries = Rows(np.tile(past, self._copies), np.tile(past + rows, self._copies))
        self._block = _Block(bands, Ranges.whole(0), Ranges.whole(0), (queries, Rows(seen.k0, seen.k1)))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> tuple[Tensor, Tensor]:
        """`out` and `lse`, both wide, of `q` `[sequences, most new, heads, dim]` over pools `[1, rows, ...]`."""
        count, length, heads, _ = q.shape
        folded = q.unflatten(2, (-1, self._fold)).transpose(2, 3).flatten(1, 2)
        folded = pad(folded, (0, 0, 0, 0, 0, self._rows - folded.shape[1])).repeat(self._copies, 1, 1, 1)
        folded = folded.flatten(0, 1)[None]
        if self._gather is not None:
            k, v = self._gather.take(k), self._gather.take(v)
        running = SoftmaxAccumulator(folded, v.shape[3])
        out = running.buffer()
        Kernel(self._backend, scores).forward(folded, k, v, self._block, running)

        def unfolded(x: Tensor) -> Tensor:
            x = x.view(self._copies, count, self._rows, *x.shape[2:])[:, :, : length * self._fold]
            return x.unflatten(2, (length, -1)).transpose(3, 4).reshape(self._copies, count, length, heads, -1)

        return merge_all(unfolded(out), unfolded(running.lse))
