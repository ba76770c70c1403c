"""A mask laid over sequences of known length: its documents, diagonals and bands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.bands import FAR, Bands
from cpattn_kernels.indexing.ranges import Ints, cdiv, expand, ints, overlaps, runs
from cpattn_kernels.runtime.caches import cached
from cpattn_kernels.runtime.uploads import upload

from ..utils import limits
from . import algebra
from .mask import (
    Combination,
    Mask,
    arrays_of,
    batch_of,
    combination_of,
    has_tree,
    is_derived,
    leaves,
    regions_of,
    tree_of,
)


class Documents(NamedTuple):
    start: Ints
    stop: Ints
    batch_row: Ints  # 0 where all batch rows are alike
    batch_size: int | None  # `None` where all batch rows are alike

    def fill(self, length: int, values: Ints, outside: int) -> Ints:
        """`[batch_size or 1, length]`: at each position, its document's value."""
        table = np.full((self.batch_size or 1, length), outside, dtype=np.int64)
        document, position = expand(self.start, self.stop)
        table[self.batch_row[document], position] = values[document]
        return table


class _Given(NamedTuple):
    """Documents as one argument of `Mask` gives them."""

    argument: str
    start: Ints
    stop: Ints


def _given(mask: Mask, keys: bool) -> _Given | None:
    """The keys have the queries' documents unless they have their own."""
    arrays = arrays_of(mask)
    if (tree := tree_of(mask)) is not None:
        return _Given("the tree", ints(0), ints(tree.lengths.sum()))
    if keys and arrays.cu_seqlens_kv is not None:
        return _Given("cu_seqlens_kv", arrays.cu_seqlens_kv[:-1], arrays.cu_seqlens_kv[1:])
    if keys and arrays.documents_kv is not None:
        return _Given("documents_kv", arrays.documents_kv[::2], arrays.documents_kv[1::2])
    if arrays.cu_seqlens is not None:
        return _Given("cu_seqlens", arrays.cu_seqlens[:-1], arrays.cu_seqlens[1:])
    if arrays.documents is not None:
        return _Given("documents", arrays.documents[::2], arrays.documents[1::2])
    return None


def documents(mask: Mask, length: int, *, keys: bool = False) -> Documents:
    """The documents of the queries or of the keys. A mask without any is one document."""
    limits.check("the sequence's length", length, "tokens")
    if (combination := combination_of(mask)) is not None:
        return _combined_documents(combination, batch_of(mask), length, keys)
    argument, start, stop = _given(mask, keys) or _Given("", ints(0), ints(length))
    if stop.max(initial=0) > length:
        raise ValueError(
            f"{argument} ends at {stop.max()}, past the {length} {'keys' if keys else 'tokens'} of the sequence. "
            "Boundaries count through one whole batch row; local tensors need their sharding passed too."
        )
    per_row = arrays_of(mask).per_row
    if per_row is None:
        return Documents(start, stop, batch_row=np.zeros_like(start), batch_size=None)
    return Documents(start, stop, batch_row=np.arange(len(per_row)).repeat(per_row), batch_size=len(per_row))


def _linked(mask: Mask, length: int, keys: bool) -> Documents:
    """Its documents; or, for a mask that only lists regions, the stretch of tokens that each region links."""
    regions, table = regions_of(mask), arrays_of(mask).bands
    if regions is not None:
        shown, batch = regions.bands, regions.batch
    elif table is not None and _given(mask, keys) is None:
        shown, batch = Bands.of(*table.reshape(-1, 6).T), None
    else:
        return documents(mask, length, keys=keys)
    start, stop = np.minimum(shown.q0, shown.k0), np.maximum(shown.q1, shown.k1)
    return Documents(start, stop.clip(max=length), shown.b0, batch)


def _end_to_end(found: Documents, batch: int | None, length: int) -> tuple[Ints, Ints]:
    """Those that are not empty, with the batch rows laid one after the other."""
    is_kept = found.start < found.stop
    rows = found.batch_row[is_kept] if found.batch_size else np.arange(batch or 1)[:, None]
    origins = rows * (length + 1)
    return (origins + found.start[is_kept]).ravel(), (origins + found.stop[is_kept]).ravel()


def in_common(parts: Sequence[Documents], batch: int | None, length: int) -> Documents:
    """What lies in one document of each part."""
    (start, stop), *others = (_end_to_end(each, batch, length) for each in parts)
    for other_start, other_stop in others:
        own, other = overlaps(start, stop, other_start, other_stop)
        start, stop = np.maximum(start[own], other_start[other]), np.minimum(stop[own], other_stop[other])
    return _by_row(start, stop, batch, length)


def joined(parts: Sequence[Documents], batch: int | None, length: int) -> Documents:
    """Documents that overlap become one."""
    spans = [_end_to_end(each, batch, length) for each in parts]
    start, stop = (np.concatenate(column) for column in zip(*spans, strict=True))
    if len(start):
        order = start.argsort()
        start, stop = start[order], np.maximum.accumulate(stop[order])
        first, last = runs(start[1:] < stop[:-1])
        start, stop = start[first], stop[last]
    return _by_row(start, stop, batch, length)


def _by_row(start: Ints, stop: Ints, batch: int | None, length: int) -> Documents:
    row, start = np.divmod(start, length + 1)
    return Documents(start, stop % (length + 1), row, batch)


def _combined_documents(combination: Combination, batch: int | None, length: int, keys: bool) -> Documents:
    if combination.operator == "&":
        return in_common([documents(each, length, keys=keys) for each in combination.operands], batch, length)
    return joined([_linked(each, length, keys) for each in combination.operands], batch, length)


def has_documents(mask: Mask) -> bool:
    return is_derived(mask) or _given(mask, keys=False) is not None


def refuse_tree(mask: Mask, what: str, cure: str) -> None:
    if has_tree(mask):
        raise ValueError(f"{what} along the sequence, not along a tree's paths; {cure}")


def is_regular(mask: Mask) -> bool:
    """Whether it is full or causal, and nothing more."""
    arrays = arrays_of(mask)._asdict()
    return all(array is None for name, array in arrays.items() if name not in ("causal", "bottom_right"))


def is_plain(mask: Mask) -> bool:
    """Whether its arguments alone show that it has one band for each document or chunk."""
    arrays = arrays_of(mask)
    return not is_derived(mask) and arrays.prefix is None and arrays.bands is None


def reach(mask: Mask) -> tuple[int, int]:
    """How far the window extends to the left and to the right, with `FAR` for no bound."""
    left, right = (FAR if side < 0 else side for side in mask.window or (-1, -1))
    return left, right


def check_batch(mask: Mask, batch: int) -> None:
    if batch_of(mask) not in (None, batch):
        what = "mask is" if is_derived(mask) else "mask's documents are"
        raise ValueError(f"the {what} for {batch_of(mask)} batch rows, but the batch has {batch}")


def likely_keys(mask: Mask, q_len: int) -> int:
    """The number of keys, as far as the mask tells before the keys are seen."""
    if (combination := combination_of(mask)) is not None:
        stated = [regions.kv_len for regions in map(regions_of, leaves(mask)) if regions is not None]
        return stated[0] if stated else max(likely_keys(each, q_len) for each in combination.operands)
    if (regions := regions_of(mask)) is not None:
        return regions.kv_len
    given = _given(mask, keys=True)
    length = q_len
    if given is not None and given.argument.endswith("_kv"):
        length = int(given.stop.max(initial=0))
    return max([length, *(k_stop for _, _, _, k_stop, _, _ in mask.bands or ())])


def _diagonals(mask: Mask, queries: Documents, keys: Documents) -> Ints:
    """Each document's `key - query` on its diagonal."""
    return keys.stop - queries.stop if mask.bottom_right else keys.start - queries.start


@cached(8)
def diagonal_keys(mask: Mask, q_len: int, kv_len: int, device: torch.device) -> Tensor | None:
    """The key on each query's diagonal, `[batch or 1, q_len]`, or `None` where that is the query's own position."""
    refuse_tree(mask, "ALiBi measures distances", "pass them as bias=, computed from the mask's positions")
    if is_derived(mask):
        if any(diagonal_keys(leaf, q_len, kv_len, device) is not None for leaf in leaves(mask) if not is_derived(leaf)):
            raise ValueError(
                "with ALiBi, combined masks must have each query's diagonal at its own position; use bias="
            )
        return None
    queries = documents(mask, q_len)
    diagonals = _diagonals(mask, queries, documents(mask, kv_len, keys=True))
    if not diagonals.any():
        return None
    return upload(queries.fill(q_len, diagonals, outside=0) + np.arange(q_len), device)


class _Boxes(NamedTuple):
    """Rectangles of queries and keys that see only each other: documents, or their chunks."""

    q0: Ints
    q1: Ints
    k0: Ints
    k1: Ints
    batch_row: Ints
    diagonal: Ints  # `key - query` on it
    prefix_stop: Ints  # the key at which the document's prefix ends


def _in_chunks(documents: _Boxes, size: int) -> _Boxes:
    """Cut the keys into chunks, each with the queries whose diagonal lies in it."""
    origin = documents.k0 - documents.diagonal  # the query whose diagonal is the first key
    first = np.maximum(documents.q0 - origin, 0) // size
    stop = cdiv(np.minimum(documents.q1 - origin, documents.k1 - documents.k0), size)
    limits.check(f"chunk={size}", int(np.maximum(stop - first, 0).sum()), "bands")
    document, chunk = expand(first, stop)
    boxes = _Boxes._make(column[document] for column in documents)
    k0 = boxes.k0 + chunk * size
    return boxes._replace(
        q0=np.maximum(boxes.q0, k0 - boxes.diagonal),
        q1=np.minimum(boxes.q1, k0 + size - boxes.diagonal),
        k0=k0,
        k1=np.minimum(boxes.k1, k0 + size),
    )


@cached(32)
def bands(mask: Mask, q_len: int, kv_len: int) -> Bands:
    if (combination := combination_of(mask)) is not None:
        return _combined_bands(combination, batch_of(mask), q_len, kv_len)
    if (tree := tree_of(mask)) is not None:
        documents(mask, min(q_len, kv_len))  # for its checks
        return algebra.in_order(tree.bands(reach(mask)[0]))
    if (regions := regions_of(mask)) is None:
        return _plain_bands(mask, q_len, kv_len)
    if (regions.q_len, regions.kv_len) != (q_len, kv_len):
        raise ValueError(
            f"the mask was made for {regions.q_len} queries and {regions.kv_len} keys, but there are {q_len} and "
            f"{kv_len}. Make it for the whole sequence; local tensors need their sharding passed too."
        )
    return regions.bands


def _combined_bands(combination: Combination, batch: int | None, q_len: int, kv_len: int) -> Bands:
    combine = algebra.intersection if combination.operator == "&" else algebra.union
    tables = [bands(each, q_len, kv_len) for each in combination.operands]
    if batch is not None:
        tables = [algebra.for_each_row(table, batch) for table in tables]
    while len(tables) > 1:
        tables = [*tables[2:], combine(*tables[:2])]
    return tables[0]


def visible_rows(mask: Mask, queries: Tensor, q_len: int, kv_len: int) -> Tensor:
    """What these queries see, as a boolean `[batch or 1, 1, queries, kv_len]`. `queries` ascend, on the CPU."""
    table, held = bands(mask, q_len, kv_len), queries.numpy()
    band, row = expand(held.searchsorted(table.q0), held.searchsorted(table.q1))
    first = np.maximum(table.k0[band], held[row] + table.lo[band])
    stop = np.minimum(table.k1[band], held[row] + table.hi[band] + 1)
    steps = np.zeros((batch_of(mask) or 1, len(held), kv_len + 1), dtype=np.int8)
    steps[table.b0[band], row, first] += 1
    steps[table.b0[band], row, stop] -= 1
    return torch.from_numpy(steps.cumsum(axis=2, dtype=np.int8)[:, None, :, :kv_len] > 0)


def _plain_bands(mask: Mask, q_len: int, kv_len: int) -> Bands:
    """A band for each box, and with a prefix a second one:

    # # # . .     Queries whose diagonal lies in the prefix see the prefix.
    # # # . .
    # # # . .
    # # # # .     From this bend on, they are plainly causal.
    # # # # #
    """
    arrays = arrays_of(mask)
    queries, keys = documents(mask, q_len), documents(mask, kv_len, keys=True)
    prefix = 0 if arrays.prefix is None else arrays.prefix.clip(max=FAR)
    diagonal = _diagonals(mask, queries, keys)
    boxes = _Boxes(queries.start, queries.stop, keys.start, keys.stop, queries.batch_row, diagonal, keys.start + prefix)
    if mask.chunk:
        boxes = _in_chunks(boxes, mask.chunk)

    left, right = reach(mask)
    lo, hi = boxes.diagonal - left, boxes.diagonal + right
    batch_rows = (0, FAR) if queries.batch_size is None else (boxes.batch_row, boxes.batch_row + 1)
    bend = np.maximum(boxes.q0, boxes.prefix_stop - boxes.diagonal)
    if mask.causal:
        result = Bands.of(bend, boxes.q1, boxes.k0, boxes.k1, lo, boxes.diagonal, *batch_rows)
    else:
        result = Bands.of(boxes.q0, boxes.q1, boxes.k0, boxes.k1, lo, hi, *batch_rows)
    if arrays.prefix is not None:
        q1, k1 = np.minimum(boxes.q1, bend), np.minimum(boxes.k1, boxes.prefix_stop)
        result = Bands.join([Bands.of(boxes.q0, q1, boxes.k0, k1, lo, hi, *batch_rows), result])
    if arrays.bands is not None:
        result = _within(result, arrays.bands.reshape(-1, 6), q_len, kv_len)
    return result


def _within(whole: Bands, table: Ints, q_len: int, kv_len: int) -> Bands:
    """The part of `whole` that the mask's own `bands` show."""
    _, q_stop, _, k_stop, _, _ = table.T
    if q_stop.max(initial=0) > q_len or k_stop.max(initial=0) > kv_len:
        raise ValueError(f"bands reach past the {q_len} queries or the {kv_len} keys of the sequence")
    return algebra.intersection(Bands.of(*table.T), whole)
