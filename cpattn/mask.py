"""Masks: which keys each query sees, in global positions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from cpattn_kernels.bands import FAR, Bands
from cpattn_kernels.caches import cached
from cpattn_kernels.ranges import Ints, expand, ints, offsets

from . import checks, limits
from .encoding import Encoded, untraced

Integers = Sequence[int] | Tensor
Documents = Sequence[Sequence[int]] | Sequence[Sequence[Sequence[int]]] | Tensor
_FIELDS = (
    "causal", "window", "cu_seqlens", "cu_seqlens_kv", "bottom_right", "documents", "documents_kv", "prefix", "chunk",
    "bands",
)  # fmt: skip
STORED = (*_FIELDS, "per_row")  # the number of documents in each batch row, where rows differ


def _window(window: Any) -> tuple[int, int] | None:
    if window is None:
        return None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), such as (4096, 0), got {window!r}")
    left, right = (checks.integer("each side of window", side, least=-1) for side in window)
    return None if left == right == -1 else (min(left, FAR), min(right, FAR))


def _boundaries(name: str, value: Integers | None) -> Ints | None:
    if value is None:
        return None
    array = checks.integers(name, value)
    limits.check(name, len(array) - 1, "documents")
    if not len(array) or array[0] != 0:
        raise ValueError(f"{name} must start at 0, as in [0, 3, 8] for lengths 3 and 5; got {array[:4].tolist()}")
    if len(drops := (np.diff(array) < 0).nonzero()[0]):
        raise ValueError(
            f"{name} must not decrease, but {array[drops[0]]} is followed by {array[drops[0] + 1]}. "
            "Pass the running sum of the lengths."
        )
    return array


def _spans(name: str, value: Any) -> tuple[Ints | None, list[int] | None]:
    """The starts and stops end to end, and each row's number of documents if the rows are given apart."""
    if value is None:
        return None, None
    value = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
    try:
        per_row = any(not len(each) or np.ndim(each[0]) for each in value)
        rows = [
            checks.integers(name, row, 2) if len(row) else ints([]).reshape(0, 2)
            for row in (value if per_row else [value])
        ]
    except TypeError:
        rows = None
    if rows is None or any(row.shape[1] != 2 for row in rows):
        raise TypeError(f"{name} must be a list of integer (start, stop) pairs, or one such list per batch row")
    limits.check(name, sum(map(len, rows)), "documents")
    for row in rows:
        if (np.diff(row.ravel(), prepend=0) < 0).any():
            raise ValueError(
                f"{name} must be (start, stop) pairs that ascend from 0 without overlap; got {row[:8].tolist()}"
            )
    return np.concatenate(rows).ravel(), [len(row) for row in rows] if per_row else None


def _own_bands(value: Any) -> Ints | None:
    if value is None:
        return None
    value = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
    if not isinstance(value, Sequence) or any(np.shape(band) not in ((4,), (6,)) for band in value):
        raise TypeError("bands must be a list of (q_start, q_stop, k_start, k_stop), each with or without (lo, hi)")
    table = ints([checks.integers("bands", [*band, -FAR, FAR][:6]) for band in value]).reshape(-1, 6).clip(-FAR, FAR)
    if len(bad := table[(table[:, :4].min(axis=1) < 0) | (table[:, ::2] > table[:, 1::2]).any(axis=1)]):
        raise ValueError(f"each of bands needs 0 <= start <= stop and lo <= hi; got {bad[0].tolist()}")
    bands = Bands.of(*table.T)
    bands = bands[bands.q0.argsort()]
    first, second = expand(np.arange(1, len(bands) + 1), bands.q0.searchsorted(bands.q1))
    if twice := bands[first].intersect(bands[second]):
        raise ValueError(f"bands must not overlap, but two show query {twice.q0[0]} key {twice.k0[0]}; trim one")
    return table


def _document_count(boundaries: Ints | None, spans: Ints | None) -> int | None:
    return len(boundaries) - 1 if boundaries is not None else None if spans is None else len(spans) // 2


class Mask(Encoded):
    """Which keys each query sees, in positions of the whole sequence. All conditions hold together.

        causal       window=(1, 1)   causal,                causal,     causal,
                                     cu_seqlens=[0, 2, 4]   prefix=3    chunk=3
        # . . . .    # # . . .       # . . . .              # # # . .   # . . . .
        # # . . .    # # # . .       # # . . .              # # # . .   # # . . .
        # # # . .    . # # # .       . . # . .              # # # . .   # # # . .
        # # # # .    . . # # #       . . # # .              # # # # .   . . . # .
        # # # # #    . . . # #       . . . . .              # # # # #   . . . # #

    Positions outside every document are padding: they see nothing, and nothing sees them.

    Args:
        causal: A query sees no key after its diagonal.
        window: `(left, right)` keys on either side of the diagonal, inclusive. `-1` is unbounded.
        cu_seqlens: The boundaries of documents that lie back to back, the same for every batch row.
            Documents may be empty.
        cu_seqlens_kv: The boundaries of the keys, where they differ from those of the queries.
        bottom_right: The diagonal runs through the last query and key of each document, not the first.
        documents: In place of `cu_seqlens`, the `(start, stop)` of each document, with any gaps; or one such
            list per batch row. `[[(0, 5)], [(3, 8)]]` pads one row on the right and one on the left.
        documents_kv: The same for the keys, where they differ.
        prefix: With `causal`, so many leading keys of each document are visible to all its queries. One
            number, or one per document, row after row.
        chunk: Each document's keys are cut into chunks of this length. A query sees only its diagonal's chunk.
        bands: Show only these disjoint regions, each `(q_start, q_stop, k_start, k_stop)`, or that and
            `(lo, hi)` for the part of it where `lo <= key - query <= hi`.
    """

    @untraced
    def __init__(
        self,
        *,
        causal: bool = False,
        window: tuple[int, int] | None = None,
        cu_seqlens: Integers | None = None,
        cu_seqlens_kv: Integers | None = None,
        bottom_right: bool = False,
        documents: Documents | None = None,
        documents_kv: Documents | None = None,
        prefix: int | Integers | None = None,
        chunk: int | None = None,
        bands: Sequence[Sequence[int]] | Tensor | None = None,
    ) -> None:
        cu_q, cu_kv = _boundaries("cu_seqlens", cu_seqlens), _boundaries("cu_seqlens_kv", cu_seqlens_kv)
        (spans, per_row), (spans_kv, per_row_kv) = _spans("documents", documents), _spans("documents_kv", documents_kv)
        if (cu_q is not None and spans is not None) or (cu_kv is not None and spans_kv is not None):
            raise ValueError("cu_seqlens and documents say the same thing; pass one of them")
        count, count_kv = _document_count(cu_q, spans), _document_count(cu_kv, spans_kv)
        if count_kv is not None and (count_kv, per_row_kv) != (count, per_row):
            name = "cu_seqlens" if spans_kv is None else "documents"
            raise ValueError(f"{name}_kv needs {name} with the same number of documents in each row")
        causal, prefixes = checks.flag("causal", causal), None
        if prefix is not None:
            one = not isinstance(prefix, Sequence) and not getattr(prefix, "ndim", 0)
            prefixes = ints(checks.integer("prefix", prefix, least=0)) if one else checks.integers("prefix", prefix)
            if not causal:
                raise ValueError("prefix is an exception to causal=True; without that every key is visible already")
            if not one and (len(prefixes) != (1 if count is None else count) or (prefixes < 0).any()):
                raise ValueError(f"prefix must be one length, or one for each of the {count or 1} documents")
        flags = causal, checks.flag("bottom_right", bottom_right)
        chunk = None if chunk is None else min(checks.integer("chunk", chunk, least=1), FAR)
        self._store(
            [
                flags[0],
                _window(window),
                cu_q,
                cu_kv,
                flags[1],
                spans,
                spans_kv,
                prefixes,
                chunk,
                _own_bands(bands),
                per_row,
            ]
        )

    def _array(self, name: str) -> Any:
        return self._arrays[STORED.index(name)]

    def _tuple(self, name: str, width: int | None = None) -> Any:
        if (array := self._array(name)) is None:
            return None
        return tuple(array.tolist()) if width is None else tuple(map(tuple, array.reshape(-1, width).tolist()))

    def _documents(self, name: str) -> Any:
        spans, per_row = self._tuple(name, 2), self._array("per_row")
        return spans if spans is None or per_row is None else tuple(spans[a:b] for a, b in pairwise(offsets(per_row)))

    @property
    def causal(self) -> bool:
        return bool(self._array("causal")[0])

    @property
    def window(self) -> tuple[int, int] | None:
        return self._tuple("window")

    @property
    def cu_seqlens(self) -> tuple[int, ...] | None:
        return self._tuple("cu_seqlens")

    @property
    def cu_seqlens_kv(self) -> tuple[int, ...] | None:
        return self._tuple("cu_seqlens_kv")

    @property
    def bottom_right(self) -> bool:
        return bool(self._array("bottom_right")[0])

    @property
    def documents(self) -> tuple[Any, ...] | None:
        return self._documents("documents")

    @property
    def documents_kv(self) -> tuple[Any, ...] | None:
        return self._documents("documents_kv")

    @property
    def prefix(self) -> int | tuple[int, ...] | None:
        lengths = self._tuple("prefix")
        return lengths[0] if lengths is not None and len(lengths) == 1 else lengths

    @property
    def chunk(self) -> int | None:
        return (self._tuple("chunk") or (None,))[0]

    @property
    def bands(self) -> tuple[tuple[int, ...], ...] | None:
        return self._tuple("bands", 6)

    def __repr__(self) -> str:
        given = {name: value for name in _FIELDS if (value := getattr(self, name)) is not None and value is not False}
        return f"Mask({', '.join(f'{name}={value}' for name, value in given.items())})"


def with_documents(mask: Mask, queries: Ints, keys: Ints) -> Mask:
    """`mask`, which has no documents, with these spans: `[documents, 2]`, or `[batch, documents, 2]`."""
    return _with_documents(mask, queries.shape, queries.tobytes(), keys.tobytes())


@cached(32)
def _with_documents(mask: Mask, shape: tuple[int, ...], *sides: bytes) -> Mask:
    queries, keys = (np.frombuffer(side, dtype=np.int64).reshape(shape).tolist() for side in sides)
    spans = {"documents": queries, "documents_kv": None if keys == queries else keys}
    return Mask(**{name: getattr(mask, name) for name in _FIELDS} | spans)
