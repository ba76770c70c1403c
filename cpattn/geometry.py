"""A mask laid over sequences of known length: its documents, diagonals and bands."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.bands import FAR, Bands
from cpattn_kernels.caches import cached
from cpattn_kernels.ranges import Ints, expand, ints, overlaps
from cpattn_kernels.uploads import upload

from . import limits
from .mask import Mask


class Documents(NamedTuple):
    start: Ints
    stop: Ints
    row: Ints  # each one's batch row; 0 where all rows are alike
    rows: int | None  # the batch size that the mask is for; None where all rows are alike

    def fill(self, length: int, values: Ints, outside: int) -> Ints:
        """`[rows or 1, length]`: at each position, its document's value."""
        table = np.full((self.rows or 1, length), outside, dtype=np.int64)
        which, position = expand(self.start, self.stop)
        table[self.row[which], position] = values[which]
        return table


def _described(mask: Mask, keys: bool) -> tuple[str, Ints, Ints] | None:
    for side in ("_kv", "") if keys else ("",):
        if (boundaries := mask._array(f"cu_seqlens{side}")) is not None:
            return f"cu_seqlens{side}", boundaries[:-1], boundaries[1:]
        if (spans := mask._array(f"documents{side}")) is not None:
            return f"documents{side}", spans[::2], spans[1::2]
    return None


def documents(mask: Mask, length: int, *, keys: bool = False) -> Documents:
    """The documents of the queries or of the keys. A mask without any is one document."""
    limits.check("the sequence's length", length, "tokens")
    name, start, stop = _described(mask, keys) or ("", ints(0), ints(length))
    if stop.max(initial=0) > length:
        raise ValueError(
            f"{name} ends at {stop.max()}, past the {length} {'keys' if keys else 'tokens'} of the sequence. "
            "Boundaries count through one whole batch row; local tensors need their sharding passed too."
        )
    if (per_row := mask._array("per_row")) is None:
        return Documents(start, stop, np.zeros_like(start), None)
    return Documents(start, stop, np.arange(len(per_row)).repeat(per_row), len(per_row))


def has_documents(mask: Mask) -> bool:
    return _described(mask, keys=False) is not None


def is_regular(mask: Mask) -> bool:
    """Whether it is full or causal, and nothing more."""
    return sum(array is not None for array in mask._arrays) == 2  # `causal` and `bottom_right`


def kind_of_work(mask: Mask) -> str:
    """Which of the kinds that `cpattn tune` times the mask is most like."""
    if is_regular(mask):
        return "dense"
    return "packed" if mask.window is None else "window"


def reach(mask: Mask) -> tuple[int, int]:
    """How far the window extends to the left and to the right, with `FAR` for no bound."""
    left, right = (FAR if side < 0 else side for side in mask.window or (-1, -1))
    return left, right


def check_batch(mask: Mask, batch: int) -> None:
    per_row = mask._array("per_row")
    if per_row is not None and len(per_row) != batch:
        raise ValueError(f"the mask's documents are for {len(per_row)} batch rows, but the batch has {batch}")


def likely_keys(mask: Mask, q_len: int) -> int:
    """The number of keys, as far as the mask tells before the keys are seen."""
    described = _described(mask, keys=True)
    length = int(described[2].max(initial=0)) if described and described[0].endswith("_kv") else q_len
    return max([length, *(band[3] for band in mask.bands or ())])


def _diagonals(mask: Mask, queries: Documents, keys: Documents) -> Ints:
    """Each document's `key - query` on its diagonal."""
    return keys.stop - queries.stop if mask.bottom_right else keys.start - queries.start


@cached(8)
def diagonal_keys(mask: Mask, q_len: int, kv_len: int, device: torch.device) -> Tensor | None:
    """The key on each query's diagonal, `[batch or 1, q_len]`, or `None` where that is the query's own position."""
    queries = documents(mask, q_len)
    diagonals = _diagonals(mask, queries, documents(mask, kv_len, keys=True))
    return upload(queries.fill(q_len, diagonals, 0) + np.arange(q_len), device) if diagonals.any() else None


@cached(32)
def bands(mask: Mask, q_len: int, kv_len: int) -> Bands:
    queries, keys = documents(mask, q_len), documents(mask, kv_len, keys=True)
    (q0, q1, row, rows), (k0, k1, _, _), diagonal = queries, keys, _diagonals(mask, queries, keys)
    prefix_stop = k0 + (0 if mask.prefix is None else mask._array("prefix").clip(max=FAR))
    if mask.chunk:
        which, chunk = expand(np.zeros_like(k0), -((k0 - k1) // mask.chunk))
        q0, q1, k0, k1, row, diagonal, prefix_stop = (x[which] for x in (q0, q1, k0, k1, row, diagonal, prefix_stop))
        k0 = k0 + chunk * mask.chunk
        q0, q1 = np.maximum(q0, k0 - diagonal), np.minimum(q1, k0 + mask.chunk - diagonal)
        k1 = np.minimum(k1, k0 + mask.chunk)
    left, right = reach(mask)
    batch = (0, FAR) if rows is None else (row, row + 1)
    lo, hi = diagonal - left, diagonal + right
    # Queries whose diagonal lies in the prefix see the prefix; the later ones are plainly causal.
    bend = np.maximum(q0, prefix_stop - diagonal)
    result = Bands.of(bend if mask.causal else q0, q1, k0, k1, lo, diagonal if mask.causal else hi, *batch)
    if mask.prefix is not None:
        result = Bands.join(
            [Bands.of(q0, np.minimum(q1, bend), k0, np.minimum(k1, prefix_stop), lo, hi, *batch), result]
        )
    return (
        result if mask._array("bands") is None else _within(result, mask._array("bands").reshape(-1, 6), q_len, kv_len)
    )


def _within(whole: Bands, table: Ints, q_len: int, kv_len: int) -> Bands:
    if len(table) and (table[:, 1].max() > q_len or table[:, 3].max() > kv_len):
        raise ValueError(f"bands reach past the {q_len} queries or the {kv_len} keys of the sequence")
    given, parts = Bands.of(*table.T), [whole[:0]]
    for row in np.unique(whole.b0):
        part = whole[whole.b0 == row]  # within a batch row, no two of these share a query
        part = part[part.q0.argsort()]
        first, second = overlaps(given.q0, given.q1, part.q0, part.q1)
        parts.append(given[first].intersect(part[second]))
    return Bands.join(parts)
