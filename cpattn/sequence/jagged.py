"""Jagged nested tensors as packed tokens and their documents, and back. Nothing is padded or copied."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cpattn_kernels.indexing.ranges import Ints, Ranges
from cpattn_kernels.runtime.uploads import upload

from ..utils import host_copies
from ..utils.torch_state import untraced
from . import geometry
from .mask import Mask, is_derived, with_documents


def is_jagged(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.layout == torch.jagged


class Ragged(NamedTuple):
    """Where the sequences of a batch lie among its packed tokens."""

    spans: Ints  # `[batch, 2]`
    tokens: int  # holes included
    offsets: Tensor | None = None  # `None` for a dense batch
    lengths: Tensor | None = None  # only where there may be holes

    @property
    def sizes(self) -> Ints:
        return self.spans[:, 1] - self.spans[:, 0]

    def is_like(self, other: Ragged) -> bool:
        return self.tokens == other.tokens and np.array_equal(self.spans, other.spans)

    @untraced
    def wrap(self, values: Tensor, dim: int = 0) -> Tensor:
        """The batch whose packed tokens lie along `dim` of `values`. It shares the offsets, so sums work."""
        sizes = self.sizes.tolist() or [0]
        if self.offsets is None:
            return values.unflatten(dim, (len(self.spans), sizes[0])).movedim(dim, 0)
        return torch.nested.nested_tensor_from_jagged(
            values, self.offsets, self.lengths, jagged_dim=dim + 1, min_seqlen=min(sizes), max_seqlen=max(sizes)
        )

    @untraced
    def without_holes(self, values: Tensor) -> Tensor:
        """`values` with zeros in the holes, which may hold anything."""
        if self.lengths is None:
            return values
        is_real = np.zeros(self.tokens, dtype=np.bool_)
        is_real[Ranges(*self.spans.T).positions()] = True
        other_axes = [1] * (values.ndim - 1)
        return values.where(upload(is_real, values.device).view(-1, *other_axes), 0)


class Sides(NamedTuple):
    queries: Ragged
    keys: Ragged


def _unwrap_dense(x: Tensor) -> tuple[Tensor, Ragged]:
    batch, length = x.shape[:2]
    starts = np.arange(batch) * length
    return x.flatten(0, 1), Ragged(np.stack([starts, starts + length], axis=1), batch * length)


def _unwrap_jagged(name: str, x: Any) -> tuple[Tensor, Ragged]:
    values, offsets, lengths = x.values(), x.offsets(), x.lengths()
    bounds = host_copies.read(offsets).astype(np.int64)
    stops = bounds[1:] if lengths is None else bounds[:-1] + host_copies.read(lengths)
    spans = np.stack([bounds[:-1], stops], axis=1)
    if (np.diff(spans.ravel(), prepend=0, append=len(values)) < 0).any():
        raise ValueError(f"the rows of {name} overlap or are out of order; pass {name}.contiguous()")
    return values, Ragged(spans, len(values), offsets, lengths)


@untraced
def unwrap(name: str, x: Tensor, ndim: int | None = None) -> tuple[Tensor, Ragged]:
    """The packed tokens of a jagged or dense `[batch, seq, ...]`."""
    if not isinstance(x, Tensor) or (x.is_nested and not is_jagged(x)):
        raise TypeError(f"{name} must be a dense tensor, or a nested one made with layout=torch.jagged")
    has_its_axes = x.ndim >= 2 and ndim in (None, x.ndim)
    if not has_its_axes or (is_jagged(x) and isinstance(x.shape[1], int)):
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it needs {ndim or 'its'} axes, batch and seq the first")
    return _unwrap_jagged(name, x) if is_jagged(x) else _unwrap_dense(x)


def check_same(names: Sequence[str], first: Ragged, *others: Ragged) -> None:
    if not all(first.is_like(other) for other in others):
        raise ValueError(f"{' and '.join(names)} must have the same offsets and lengths")


@untraced
def unwrap_all(named: dict[str, Tensor], ndim: int | None = None) -> tuple[list[Tensor], Sides]:
    """The packed tokens of each. The first tensor holds the queries, and the others the keys and values."""
    names = list(named)
    tokens, ragged = zip(*(unwrap(name, x, ndim) for name, x in named.items()), strict=True)
    queries, keys = ragged[0], ragged[-1]
    check_same(names[1:], keys, *ragged[1:-1])
    if len(queries.spans) != len(keys.spans):
        raise ValueError(f"{names[0]} has batch size {len(queries.spans)} but {names[1]} has {len(keys.spans)}")
    return list(tokens), Sides(queries, keys)


def _check_documents(mask: Mask, ragged: Ragged, keys: bool) -> None:
    given = geometry.documents(mask, ragged.tokens, keys=keys)
    if given.batch_size or not np.array_equal(np.stack([given.start, given.stop], axis=1), ragged.spans):
        cure = "leave them out of the mask"
        if is_derived(mask):
            cure = "it counts through the packed tokens, so give it those rows with & Mask(cu_seqlens=offsets)"
        raise ValueError(f"the mask's documents differ from the jagged tensors' rows; {cure}")


def as_documents(mask: Mask | None, queries: Ragged, keys: Ragged | None = None) -> Mask:
    """`mask` with each sequence as a document. If it has documents, they must be the sequences."""
    if mask is None or not geometry.has_documents(mask):
        return with_documents(mask or Mask(), queries.spans, (keys or queries).spans)
    _check_documents(mask, queries, keys=False)
    if keys is not None:
        _check_documents(mask, keys, keys=True)
    return mask


class _Origin(NamedTuple):
    whole: Ragged
    part_lengths: Tensor | None


class Shards:
    """The jagged batches that a sharding has cut, each known by its part's offsets for as long as those live."""

    def __init__(self, held: Ranges) -> None:
        self._held = held
        self._origins = WeakIdKeyDictionary()

    def part(self, whole: Ragged) -> Ragged:
        """This rank's tokens of each sequence. Tensors that share their offsets share their parts' too."""
        assert whole.offsets is not None
        part = Ragged(self._held.below(whole.spans), len(self._held))
        for offsets, cut in self._origins.items():
            has_same_tensors = cut.whole.offsets is whole.offsets and cut.whole.lengths is whole.lengths
            if has_same_tensors and cut.whole.is_like(whole):  # they may have been written to since
                return part._replace(offsets=offsets, lengths=cut.part_lengths)
        device = whole.offsets.device
        offsets = upload(self._held.below(host_copies.read(whole.offsets).astype(np.int64)), device)
        lengths = None if whole.lengths is None else upload(part.sizes, device)
        self._origins[offsets] = _Origin(whole, lengths)
        return part._replace(offsets=offsets, lengths=lengths)

    def whole(self, name: str, part: Ragged) -> Ragged:
        if part.offsets is None or part.offsets not in self._origins:
            raise ValueError(f"{name} must be jagged, and have the offsets of a tensor that its sharding has cut")
        return self._origins[part.offsets].whole
