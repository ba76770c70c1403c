"""Reading a FlexAttention `BlockMask` as its kernel does: full blocks show all, and partial ones what `mask_mod` shows.

The queries are cut into *strips*, each within one row of blocks. A *tile* is a strip's part of a partial block, and
only tiles are evaluated. Their runs of keys are joined with those of the full blocks, and `scan.py` finds the bands.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import Bools, Ints, cdiv, expand, ints, offsets, runs
from cpattn_kernels.runtime.caches import lasting_tensors, on_clear

from ..utils.torch_state import count_writes, leaves_of
from . import scan
from .scan import Runs, Slab

_ANSWERS = WeakIdKeyDictionary()  # by the list of blocks, since FSDP and checkpointing rebuild a `BlockMask` around it
on_clear(_ANSWERS.clear)


class _Strips(NamedTuple):
    start: Ints
    stop: Ints
    partial: Bools  # `[strips, columns of blocks]`
    full: Bools


def _listed(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Bools:
    """From the lists of key blocks to `[batch, query blocks, key blocks]`."""
    counts, indices = counts[:, :, :rows], indices[:, :, :rows, : int(counts.max())].long()
    is_listed = torch.arange(indices.shape[3], device=indices.device) < counts[..., None]
    table = torch.zeros(*indices.shape[:2], rows, columns + 1, dtype=torch.bool, device=indices.device)
    table = table.scatter_(3, indices.where(is_listed, columns).clamp(max=columns), True)[..., :columns]
    if not torch.equal(table, table[:, :1].expand_as(table)):
        raise ValueError(f"the BlockMask differs by head, but a Mask holds for all heads; {scan.DENSE_CURE}")
    return table[:, 0].cpu().numpy()


def _joined(pieces: Runs, kv_len: int) -> Runs:
    """In order, and without the cuts between blocks."""
    if not len(pieces.query):
        return pieces
    pieces = pieces.select((pieces.query * kv_len + pieces.start).argsort(kind="stable"))
    first, last = runs((pieces.query[1:] == pieces.query[:-1]) & (pieces.start[1:] == pieces.stop[:-1]))
    return Runs(pieces.query[first], pieces.start[first], pieces.stop[last])


class _Reader:
    def __init__(self, block_mask: Any) -> None:
        self.function, self.device = block_mask.mask_mod, block_mask.kv_indices.device
        self.q_len, self.kv_len = block_mask.seq_lengths
        self.height, self.width = map(min, block_mask.BLOCK_SIZE, block_mask.seq_lengths)
        shape = cdiv(self.q_len, self.height), cdiv(self.kv_len, self.width)
        self.partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, *shape)
        self.full = np.zeros_like(self.partial)
        if block_mask.full_kv_indices is not None:
            self.full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, *shape)

    def slabs(self, batch_row: int) -> Iterator[Slab]:
        full = self.full[batch_row]
        partial = self.partial[batch_row] & ~full
        pairs_per_query = (partial.sum(axis=1) + 1) * self.width
        height = int(np.clip(scan.PAIRS_AT_ONCE // pairs_per_query.max(), 1, self.height))

        start = (np.arange(0, self.q_len, self.height)[:, None] + np.arange(0, self.height, height)).ravel()
        start = start[start < self.q_len]
        stop, block_row = np.append(start[1:], self.q_len), start // self.height
        slab_of_strip = offsets(pairs_per_query[block_row] * height)[:-1] // scan.PAIRS_AT_ONCE
        firsts, _ = runs(slab_of_strip[1:] == slab_of_strip[:-1])
        for first, end in pairwise([*firsts, len(start)]):
            rows = block_row[first:end]
            yield self._slab(_Strips(start[first:end], stop[first:end], partial[rows], full[rows]), batch_row)

    def _tiles(self, strips: _Strips, strip: Ints, column: Ints, batch_row: int) -> Bools:
        """`[tiles, queries, keys]`. A tile that is cut short repeats its last query or key."""
        shape = len(strip), 1, int((strips.stop - strips.start).max()), self.width
        if not len(strip):
            return np.zeros(shape, dtype=bool)[:, 0]
        corners = ints([strips.start[strip], strips.stop[strip] - 1, column * self.width])
        first_query, last_query, first_key = torch.from_numpy(corners).to(self.device)

        def in_tile(tile: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            query = torch.minimum(first_query[tile] + query, last_query[tile])
            key = (first_key[tile] + key).clamp(max=self.kv_len - 1)
            return self.function(torch.full_like(head, batch_row), head, query, key)

        return scan.evaluate(in_tile, shape, self.device)[:, 0].cpu().numpy()

    def _slab(self, strips: _Strips, batch_row: int) -> Slab:
        strip_of_tile, column = strips.partial.nonzero()
        tiles = self._tiles(strips, strip_of_tile, column, batch_row)

        repeats = np.ones((len(strips.start), tiles.shape[1]), dtype=bool)
        repeats[:, 0] = False  # the strip before has other blocks
        tile, line = (tiles[:, 1:] != tiles[:, :-1]).any(axis=2).nonzero()
        repeats[strip_of_tile[tile], line + 1] = False
        strip, query = expand(strips.start, strips.stop)
        queries = query[scan.telling_rows(repeats[strip, query - strips.start[strip]][1:])]
        first_row, stop_row = queries.searchsorted(strips.start), queries.searchsorted(strips.stop)

        tile, row = expand(first_row[strip_of_tile], stop_row[strip_of_tile])
        found = scan.runs_in(tiles[tile, queries[row] - strips.start[strip_of_tile[tile]]])
        first_key = column[tile[found.query]] * self.width
        in_partial = Runs(row[found.query], first_key + found.start, first_key + found.stop)

        stretches = scan.runs_in(strips.full)
        stretch, row = expand(first_row[stretches.query], stop_row[stretches.query])
        in_full = Runs(row, stretches.start[stretch] * self.width, stretches.stop[stretch] * self.width)

        whole = _joined(Runs.join(in_partial, in_full), self.kv_len + self.width)
        return Slab(queries, whole._replace(stop=whole.stop.clip(max=self.kv_len)))


def _state_of(x: Tensor, by_content: bool = False) -> Hashable:
    """It changes when the tensor does. A write through `data` or by a collective shows only in the content."""
    if by_content or x.is_inference():  # those do not count their writes at all
        return None, x.shape, x.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return count_writes(x), x.data_ptr(), WeakIdRef(x)


class _Recorder(TorchFunctionMode):
    """Notes each operation with its numbers and tensors. Under `vmap` a function cannot branch on an index."""

    def __init__(self) -> None:
        self.notes: list[Any] = []
        self._made: list[Any] = []

    def _note(self, value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return value.tobytes() if isinstance(value, np.ndarray) else repr(value)
        place = next((place for place, made in enumerate(self._made) if made is value), None)
        return _state_of(value, by_content=value.is_cpu) if place is None else place

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        with lasting_tensors():  # outside `vmap`
            self.notes.append([function, *map(self._note, leaves_of((arguments, keywords)))])
        result = function(*arguments, **(keywords or {}))
        self._made += leaves_of(result)
        return result

    def run(self, function: scan.MaskFunction, *indices: Tensor) -> Tensor:
        self._made += indices
        with self:
            return function(*indices)


def _fingerprint(block_mask: Any) -> list[Any]:
    """All that decides its pairs. `mask_mod` may read tensors and numbers that change while the blocks stay."""
    recorder = _Recorder()
    scan.evaluate(
        lambda b, h, q, kv: recorder.run(block_mask.mask_mod, b, h, q, kv), (1, 1, 1, 1), block_mask.kv_indices.device
    )
    lists = block_mask.kv_num_blocks, block_mask.kv_indices, block_mask.full_kv_num_blocks, block_mask.full_kv_indices
    return [
        block_mask.seq_lengths,
        block_mask.BLOCK_SIZE,
        *(x if x is None else _state_of(x) for x in lists),
        *recorder.notes,
    ]


def read(block_mask: Any) -> tuple[int | None, Bands]:
    """Its batch size, or `None` if it holds for any, and its bands. Every layer may ask, so the answer is kept."""
    q_len, kv_len = block_mask.seq_lengths
    if not q_len or not kv_len:
        return None, Bands(ints([]).reshape(8, 0))
    fingerprint = _fingerprint(block_mask)
    known_fingerprint, answer = _ANSWERS.get(block_mask.kv_indices, (None, None))
    if fingerprint != known_fingerprint:
        reader = _Reader(block_mask)
        rows = len(reader.partial)
        batch = rows if scan.reads_batch_row(reader.function, reader.device) or rows > 1 else None
        answer = batch, scan.fused(reader.slabs, q_len, kv_len, batch)
        _ANSWERS[block_mask.kv_indices] = fingerprint, answer
    return answer
