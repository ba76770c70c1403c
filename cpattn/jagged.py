"""Jagged nested tensors as packed tokens and their documents, and back. Nothing is padded or copied."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cpattn_kernels.ranges import Ints, Ranges
from cpattn_kernels.uploads import upload

from . import geometry, host_copies
from .encoding import untraced
from .mask import Mask, with_documents


def is_jagged(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.jagged


class Ragged(NamedTuple):
    """Where the rows of a batch lie among its packed tokens."""

    spans: Ints  # `[batch, 2]`
    tokens: int  # holes included
    offsets: Tensor | None = None  # `None` for a dense batch
    lengths: Tensor | None = None  # only where there may be holes

    @untraced
    def wrap(self, values: Tensor, dim: int = 0) -> Tensor:
        """The batch whose packed tokens lie along `dim` of `values`. It shares the offsets, so sums work."""
        lengths = np.diff(self.spans)[:, 0].tolist() or [0]
        if self.offsets is None:
            return values.unflatten(dim, (len(self.spans), lengths[0])).movedim(dim, 0)
        return torch.nested.nested_tensor_from_jagged(
            values, self.offsets, self.lengths, dim + 1, min(lengths), max(lengths)
        )

    @untraced
    def without_holes(self, values: Tensor) -> Tensor:
        """`values` with zeros in the holes, which may hold anything."""
        if self.lengths is None:
            return values
        real = np.zeros(self.tokens, dtype=np.bool_)
        real[Ranges(*self.spans.T).positions()] = True
        return values.where(upload(real, values.device).view(-1, *[1] * (values.ndim - 1)), 0)


@untraced
def unwrap(name: str, x: Any, ndim: int | None = None) -> tuple[Tensor, Ragged]:
    """The packed tokens of a jagged or dense `[batch, seq, ...]`."""
    if not isinstance(x, Tensor) or (x.is_nested and not is_jagged(x)):
        raise TypeError(f"{name} must be a dense tensor, or a nested one made with layout=torch.jagged")
    if x.ndim != (ndim or x.ndim) or x.ndim < 2 or (is_jagged(x) and isinstance(x.shape[1], int)):
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it needs {ndim or 'its'} axes, batch and seq the first")
    if not is_jagged(x):
        starts = np.arange(len(x)) * x.shape[1]
        return x.flatten(0, 1), Ragged(np.stack([starts, starts + x.shape[1]], axis=1), len(x) * x.shape[1])
    nested: Any = x
    values, offsets, lengths = nested.values(), nested.offsets(), nested.lengths()
    bounds = host_copies.read(offsets).astype(np.int64)
    spans = np.stack([bounds[:-1], bounds[1:] if lengths is None else bounds[:-1] + host_copies.read(lengths)], axis=1)
    if (np.diff(spans.ravel(), prepend=0, append=len(values)) < 0).any():
        raise ValueError(f"the rows of {name} overlap or are out of order; pass {name}.contiguous()")
    return values, Ragged(spans, len(values), offsets, lengths)


def check_same(names: Sequence[str], first: Ragged, *others: Ragged) -> None:
    if any(first.tokens != other.tokens or not np.array_equal(first.spans, other.spans) for other in others):
        raise ValueError(f"{' and '.join(names)} must have the same offsets and lengths")


@untraced
def unwrap_all(named: dict[str, Any], ndim: int | None = None) -> tuple[list[Tensor], Ragged, Ragged]:
    """The tokens of each, then the rows of the first, the queries, and those of the rest, the keys and values."""
    tokens, rows = zip(*(unwrap(name, x, ndim) for name, x in named.items()), strict=True)
    names, queries, keys = list(named), rows[0], rows[-1]
    check_same(names[1:], keys, *rows[1:-1])
    if len(queries.spans) != len(keys.spans):
        raise ValueError(f"{names[0]} has batch size {len(queries.spans)} but {names[1]} has {len(keys.spans)}")
    return list(tokens), queries, keys


def over_rows(mask: Mask | None, queries: Ragged, keys: Ragged | None = None) -> Mask:
    """`mask` with each row as a document. If it has documents, they must be the rows."""
    if mask is None or not geometry.has_documents(mask):
        return with_documents(mask or Mask(), queries.spans, (keys or queries).spans)
    for rows, of_keys in ((queries, False), (keys, True)):
        given = rows and geometry.documents(mask, rows.tokens, keys=of_keys)
        if rows and given and (given.rows or not np.array_equal(np.stack(given[:2], axis=1), rows.spans)):
            raise ValueError("the mask's documents differ from the jagged tensors' rows; leave them out of the mask")
    return mask


class Shards:
    """The jagged batches that a sharding has cut, each known by its part's offsets for as long as those live."""

    def __init__(self, held: Ranges) -> None:
        self._held, self._known = held, WeakIdKeyDictionary()

    def part(self, whole: Ragged) -> Ragged:
        """This rank's tokens of each row. Tensors that share their offsets share their parts' too."""
        assert whole.offsets is not None
        spans, tokens = self._held.below(whole.spans), len(self._held)
        for offsets, (known, lengths) in self._known.items():
            if known.offsets is whole.offsets and known.lengths is whole.lengths:
                return Ragged(spans, tokens, offsets, lengths)
        device = whole.offsets.device
        offsets = upload(self._held.below(host_copies.read(whole.offsets).astype(np.int64)), device)
        lengths = None if whole.lengths is None else upload(spans[:, 1] - spans[:, 0], device)
        self._known[offsets] = whole, lengths
        return Ragged(spans, tokens, offsets, lengths)

    def whole(self, name: str, part: Ragged) -> Ragged:
        if part.offsets is None or part.offsets not in self._known:
            raise ValueError(f"{name} must be jagged, and have the offsets of a tensor that its sharding has cut")
        return self._known[part.offsets][0]
