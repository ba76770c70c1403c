"""Masks: which keys each query sees, in global positions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.bands import FAR, Bands
from cpattn_kernels.indexing.ranges import Ints, ints, offsets
from cpattn_kernels.runtime.caches import cached

from ..utils import checks, encoding, limits
from ..utils.encoding import Encoded
from ..utils.torch_state import untraced
from . import block_masks, meeting, scan
from .algebra import in_order
from .tree import Tree

Integers = Sequence[int] | Tensor
Documents = Sequence[Sequence[int]] | Sequence[Sequence[Sequence[int]]] | Tensor


class MaskArrays(NamedTuple):
    """A mask's state: its arguments as flat arrays, or `None` where not given. Pickles rely on this order."""

    causal: Ints
    window: Ints | None
    cu_seqlens: Ints | None
    cu_seqlens_kv: Ints | None
    bottom_right: Ints
    documents: Ints | None  # start, stop, start, stop, ..., batch row after batch row
    documents_kv: Ints | None
    prefix: Ints | None
    chunk: Ints | None
    bands: Ints | None  # six numbers for each
    per_row: Ints | None  # the number of documents in each batch row, where rows differ
    # A *derived* mask has one of these. A plain one leaves them out of its content, as format 1 does.
    tree: Ints | None = None  # the lengths, and then the parents
    regions: Ints | None = None  # `q_len`, `kv_len`, the batch size or 0, and then the table of a `Bands`
    operands: Ints | None = None  # the operator's place in `_OPERATORS`, their number, their sizes, their contents


_PLAIN_FIELDS = MaskArrays._fields.index("tree")
_ARGUMENTS = MaskArrays._fields[: _PLAIN_FIELDS - 1]
_OPERATORS = "&|"


class Regions(NamedTuple):
    """What a mask function showed."""

    q_len: int
    kv_len: int
    batch: int | None
    bands: Bands


class Combination(NamedTuple):
    operator: str
    operands: list[Mask]


class _Spans(NamedTuple):
    flat: Ints | None
    per_row: list[int] | None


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
    drops = np.flatnonzero(np.diff(array) < 0)
    if len(drops):
        raise ValueError(
            f"{name} must not decrease, but {array[drops[0]]} is followed by {array[drops[0] + 1]}. "
            "Pass the running sum of the lengths."
        )
    return array


def _as_lists(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray) else value


def _spans(name: str, value: Documents | None) -> _Spans:
    if value is None:
        return _Spans(None, None)
    given = _as_lists(value)
    wrong_form = TypeError(f"{name} must be a list of integer (start, stop) pairs, or one such list per batch row")
    try:
        is_per_row = any(len(each) == 0 or np.ndim(each[0]) > 0 for each in given)
        lists = given if is_per_row else [given]
        rows = [checks.integers(name, row, ndim=2) if len(row) else ints([]).reshape(0, 2) for row in lists]
    except TypeError:
        raise wrong_form from None
    if any(row.shape[1] != 2 for row in rows):
        raise wrong_form
    limits.check(name, sum(map(len, rows)), "documents")
    for row in rows:
        if (np.diff(row.ravel(), prepend=0) < 0).any():
            raise ValueError(
                f"{name} must be (start, stop) pairs that ascend from 0 without overlap; got {row[:8].tolist()}"
            )
    return _Spans(np.concatenate(rows).ravel(), [len(row) for row in rows] if is_per_row else None)


def _band_table(value: Sequence[Sequence[int]] | Tensor | None) -> Ints | None:
    if value is None:
        return None
    given = _as_lists(value)
    if not isinstance(given, Sequence) or any(np.shape(band) not in ((4,), (6,)) for band in given):
        raise TypeError("bands must be a list of (q_start, q_stop, k_start, k_stop), each with or without (lo, hi)")
    with_diagonals = [band if len(band) == 6 else [*band, -FAR, FAR] for band in given]
    table = ints([checks.integers("bands", list(band)) for band in with_diagonals]).reshape(-1, 6).clip(-FAR, FAR)
    is_negative = table[:, :4].min(axis=1) < 0
    is_reversed = (table[:, ::2] > table[:, 1::2]).any(axis=1)
    bad = table[is_negative | is_reversed]
    if len(bad):
        raise ValueError(f"each of bands needs 0 <= start <= stop and lo <= hi; got {bad[0].tolist()}")
    _refuse_overlap(Bands.of(*table.T))
    return table


def _refuse_overlap(bands: Bands) -> None:
    for first, second in meeting.pairs(bands, bands):
        twice = bands[first[first != second]].intersect(bands[second[first != second]])
        if len(twice):
            raise ValueError(f"bands must not overlap, but two show query {twice.q0[0]} key {twice.k0[0]}; trim one")


def _document_count(boundaries: Ints | None, spans: _Spans) -> int | None:
    if boundaries is not None and spans.flat is not None:
        raise ValueError("cu_seqlens and documents say the same thing; pass one of them")
    if boundaries is not None:
        return len(boundaries) - 1
    return None if spans.flat is None else len(spans.flat) // 2


def _prefixes(prefix: int | Integers | None, causal: bool, documents: int | None) -> Ints | None:
    if prefix is None:
        return None
    is_one_number = not isinstance(prefix, Sequence) and getattr(prefix, "ndim", 0) == 0
    lengths = ints(checks.integer("prefix", prefix, least=0)) if is_one_number else checks.integers("prefix", prefix)
    if not causal:
        raise ValueError("prefix is an exception to causal=True; without that every key is visible already")
    expected = 1 if documents is None else documents
    if not is_one_number and (len(lengths) != expected or (lengths < 0).any()):
        raise ValueError(f"prefix must be one length, or one for each of the {documents or 1} documents")
    return lengths


def _as_tuple(array: Ints | None) -> Any:
    return None if array is None else tuple(array.tolist())


def _as_tuples(array: Ints | None, width: int) -> Any:
    return None if array is None else tuple(map(tuple, array.reshape(-1, width).tolist()))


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

    `a & b` shows the pairs that both masks show, and `a | b` those that either shows. `Mask.tree`,
    `Mask.from_function` and `Mask.from_block_mask` make other kinds of mask, and `draw_mask` draws any.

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

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the arguments contradict each other, boundaries do not rise, or a limit is exceeded.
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
        boundaries = _boundaries("cu_seqlens", cu_seqlens)
        kv_boundaries = _boundaries("cu_seqlens_kv", cu_seqlens_kv)
        spans = _spans("documents", documents)
        kv_spans = _spans("documents_kv", documents_kv)
        count = _document_count(boundaries, spans)
        kv_count = _document_count(kv_boundaries, kv_spans)
        if kv_count is not None and (kv_count != count or kv_spans.per_row != spans.per_row):
            name = "cu_seqlens" if kv_spans.flat is None else "documents"
            raise ValueError(f"{name}_kv needs {name} with the same number of documents in each row")
        causal = checks.flag("causal", causal)
        window = _window(window)
        arrays = MaskArrays(
            causal=ints(causal),
            window=None if window is None else ints(window),
            cu_seqlens=boundaries,
            cu_seqlens_kv=kv_boundaries,
            bottom_right=ints(checks.flag("bottom_right", bottom_right)),
            documents=spans.flat,
            documents_kv=kv_spans.flat,
            prefix=_prefixes(prefix, causal, count),
            chunk=None if chunk is None else ints(min(checks.integer("chunk", chunk, least=1), FAR)),
            bands=_band_table(bands),
            per_row=None if spans.per_row is None else ints(spans.per_row),
        )
        encoding.store(self, arrays[:_PLAIN_FIELDS])

    @staticmethod
    @untraced
    def tree(lengths: Integers, parents: Integers, *, window: int | None = None) -> Mask:
        """Segments that share prefixes. A token sees its segment up to itself, and all its segment's ancestors.

            lengths=[2, 2, 1]      # . . . .
            parents=[-1, 0, 0]     # # . . .
                                   # # # . .
                                   # # # # .
                                   # # . . #

        Args:
            lengths: The number of tokens in each segment, in the order of the sequence. What follows is padding.
            parents: For each segment, the index of an earlier one, or -1 for a root.
            window: A token sees only so many tokens before it, counted along its path from the root.

        Returns:
            The mask. Its `positions` continue from each segment's parent.

        Raises:
            ValueError: If a length is negative, or a parent is not an earlier segment.
        """
        edges = None if window is None else (checks.integer("window", window, least=0), 0)
        return _derived(Mask(causal=True, window=edges), tree=np.concatenate(Tree.checked(lengths, parents)))

    @staticmethod
    @untraced
    def from_function(
        fn: scan.MaskFunction, q_len: int, kv_len: int, *, batch: int | None = None, device: torch.device | str = "cpu"
    ) -> Mask:
        """The mask that a FlexAttention `mask_mod` describes.

        It evaluates every pair, a few queries at a time. The time grows with `q_len * kv_len`, the memory does not.

        Args:
            fn: `fn(b, h, q, kv)` takes four scalar tensors, and returns whether that pair is visible.
            q_len: The number of queries in the whole sequence.
            kv_len: The number of keys.
            batch: The number of batch rows, if `fn` depends on `b`.
            device: Where to evaluate `fn`: the device of the tensors that it reads.

        Returns:
            A mask for exactly these lengths. It has no documents; add them with `&`.

        Raises:
            ValueError: If `fn` depends on the head, or on the row without `batch`; or if a query sees more than 256
                separate runs of keys.
        """
        if not callable(fn):
            raise TypeError(f"fn must be a function of (b, h, q, kv), got {type(fn).__name__}")
        q_len = limits.check("q_len", checks.integer("q_len", q_len, least=0), "tokens")
        kv_len = limits.check("kv_len", checks.integer("kv_len", kv_len, least=0), "tokens")
        batch = None if batch is None else checks.integer("batch", batch, least=1)
        return of_regions(Regions(q_len, kv_len, batch, scan.bands_of(fn, q_len, kv_len, batch, device)))

    @staticmethod
    @untraced
    def from_block_mask(block_mask: Any) -> Mask:
        """The mask that a FlexAttention `BlockMask` describes.

        It reads the lists of blocks, and evaluates `mask_mod` in the partial blocks only.

        Args:
            block_mask: The `BlockMask` of the whole sequence.

        Returns:
            A mask for its lengths, and for its batch size if it depends on the batch row.

        Raises:
            ValueError: As `from_function` does.
        """
        from torch.nn.attention.flex_attention import BlockMask  # importing it takes a second

        checks.instance("block_mask", block_mask, BlockMask)
        q_len, kv_len = (limits.check("block_mask", length, "tokens") for length in block_mask.seq_lengths)
        return of_regions(Regions(q_len, kv_len, *block_masks.read(block_mask)))

    @untraced
    def __and__(self, other: Mask) -> Mask:
        return _combine("&", self, other) if isinstance(other, Mask) else NotImplemented

    @untraced
    def __or__(self, other: Mask) -> Mask:
        return _combine("|", self, other) if isinstance(other, Mask) else NotImplemented

    @property
    def positions(self) -> Tensor | None:
        """For a tree, each token's place on its path from the root, as int64 `[tokens]`. Otherwise `None`."""
        tree = tree_of(self)
        return None if tree is None else torch.from_numpy(tree.positions())

    def _as_documents(self, flat: Ints | None) -> Any:
        spans, per_row = _as_tuples(flat, 2), arrays_of(self).per_row
        if spans is None or per_row is None:
            return spans
        return tuple(spans[start:stop] for start, stop in pairwise(offsets(per_row)))

    @property
    def causal(self) -> bool:
        return bool(arrays_of(self).causal[0])

    @property
    def window(self) -> tuple[int, int] | None:
        return _as_tuple(arrays_of(self).window)

    @property
    def cu_seqlens(self) -> tuple[int, ...] | None:
        return _as_tuple(arrays_of(self).cu_seqlens)

    @property
    def cu_seqlens_kv(self) -> tuple[int, ...] | None:
        return _as_tuple(arrays_of(self).cu_seqlens_kv)

    @property
    def bottom_right(self) -> bool:
        return bool(arrays_of(self).bottom_right[0])

    @property
    def documents(self) -> tuple[Any, ...] | None:
        return self._as_documents(arrays_of(self).documents)

    @property
    def documents_kv(self) -> tuple[Any, ...] | None:
        return self._as_documents(arrays_of(self).documents_kv)

    @property
    def prefix(self) -> int | tuple[int, ...] | None:
        lengths = _as_tuple(arrays_of(self).prefix)
        return lengths[0] if lengths is not None and len(lengths) == 1 else lengths

    @property
    def chunk(self) -> int | None:
        chunk = arrays_of(self).chunk
        return None if chunk is None else int(chunk[0])

    @property
    def bands(self) -> tuple[tuple[int, ...], ...] | None:
        return _as_tuples(arrays_of(self).bands, 6)

    def __repr__(self) -> str:
        if (combination := combination_of(self)) is not None:
            return "(" + f" {combination.operator} ".join(map(repr, combination.operands)) + ")"
        if (tree := tree_of(self)) is not None:
            window = "" if self.window is None else f", window={self.window[0]}"
            return f"Mask.tree(lengths={tree.lengths.tolist()}, parents={tree.parents.tolist()}{window})"
        if (regions := regions_of(self)) is not None:
            batch = "" if regions.batch is None else f", batch={regions.batch}"
            shown = f"<{regions.bands.pairs().sum():,} pairs in {len(regions.bands):,} bands>"
            return f"Mask.from_function({shown}, q_len={regions.q_len}, kv_len={regions.kv_len}{batch})"
        arguments = _arguments(self).items()
        given = [f"{name}={value}" for name, value in arguments if value is not None and value is not False]
        return f"Mask({', '.join(given)})"


def arrays_of(mask: Mask) -> MaskArrays:
    return MaskArrays(*encoding.arrays_of(mask))


def _derived(plain: Mask, **field: Ints) -> Mask:
    mask = object.__new__(Mask)
    encoding.store(mask, arrays_of(plain)._replace(**field))
    return mask


def is_derived(mask: Mask) -> bool:
    return len(encoding.arrays_of(mask)) > _PLAIN_FIELDS


def tree_of(mask: Mask) -> Tree | None:
    numbers = arrays_of(mask).tree
    return None if numbers is None else Tree(*np.split(numbers, 2))


def of_regions(regions: Regions) -> Mask:
    sizes = [regions.q_len, regions.kv_len, regions.batch or 0]
    return _derived(Mask(), regions=np.concatenate([sizes, in_order(regions.bands).table.ravel()]))


def regions_of(mask: Mask) -> Regions | None:
    numbers = arrays_of(mask).regions
    if numbers is None:
        return None
    q_len, kv_len, batch = numbers[:3].tolist()
    return Regions(q_len, kv_len, batch or None, Bands(numbers[3:].reshape(8, -1)))


def combination_of(mask: Mask) -> Combination | None:
    numbers = arrays_of(mask).operands
    if numbers is None:
        return None
    operator, count = numbers[:2]
    sizes, contents = numbers[2 : 2 + count], numbers[2 + count :]
    operands = [encoding.from_numbers(Mask, content) for content in np.split(contents, sizes.cumsum()[:-1])]
    return Combination(_OPERATORS[operator], operands)


def _combine(operator: str, first: Mask, second: Mask) -> Mask:
    if len({batch_of(first), batch_of(second)} - {None}) > 1:
        raise ValueError(f"one mask is for {batch_of(first)} batch rows, and the other for {batch_of(second)}")
    operands = []
    for mask in (first, second):
        inner = combination_of(mask)
        operands += inner.operands if inner is not None and inner.operator == operator else [mask]
    contents = [encoding.numbers_of(mask) for mask in operands]
    header = [_OPERATORS.index(operator), len(contents), *map(len, contents)]
    return _derived(Mask(), operands=np.concatenate([header, *contents]))


def leaves(mask: Mask) -> list[Mask]:
    """The masks that it combines, at any depth; or itself."""
    combination = combination_of(mask)
    return [mask] if combination is None else [leaf for each in combination.operands for leaf in leaves(each)]


def has_tree(mask: Mask) -> bool:
    return any(arrays_of(leaf).tree is not None for leaf in leaves(mask))


@cached(32)
def batch_of(mask: Mask) -> int | None:
    """The number of batch rows that it is for, or `None` if it holds for any."""
    for leaf in leaves(mask):
        per_row, regions = arrays_of(leaf).per_row, regions_of(leaf)
        if per_row is not None:
            return len(per_row)
        if regions is not None and regions.batch is not None:
            return regions.batch
    return None


def _arguments(mask: Mask) -> dict[str, Any]:
    return {name: getattr(mask, name) for name in _ARGUMENTS}


def with_documents(mask: Mask, queries: Ints, keys: Ints) -> Mask:
    """`mask`, which has no documents, with these spans: `[documents, 2]`, or `[batch, documents, 2]`."""
    return _with_documents(mask, queries.shape, queries.tobytes(), keys.tobytes())


@cached(32)
def _with_documents(mask: Mask, shape: tuple[int, ...], query_bytes: bytes, key_bytes: bytes) -> Mask:
    queries = np.frombuffer(query_bytes, dtype=np.int64).reshape(shape).tolist()
    keys = np.frombuffer(key_bytes, dtype=np.int64).reshape(shape).tolist()
    spans = {"documents": queries, "documents_kv": None if keys == queries else keys}
    return Mask(**_arguments(mask) | spans)
