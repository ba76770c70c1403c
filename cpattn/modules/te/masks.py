"""TransformerEngine's ways to describe a mask, as a `Mask`."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from cpattn_kernels.indexing.ranges import Bools, Ints
from cpattn_kernels.runtime.caches import cached

from ...sequence.mask import Mask, with_documents
from ...utils import checks, host_copies

MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)


def mask_type(name: str) -> str:
    known = {"padding,causal": "padding_causal", "causal,padding": "padding_causal"}.get(name, name)
    if known not in MASK_TYPES:
        raise ValueError(f"attn_mask_type must be one of {', '.join(MASK_TYPES)}; got {name!r}")
    return known


def edges(kind: str, window: Any, bottom_right: bool | None) -> Mask:
    """The mask without its documents."""
    window = tuple(window) if isinstance(window, list) else window
    if "causal" not in kind:
        if window == (-1, 0):
            warnings.warn(f"window_size=(-1, 0) means no window under attn_mask_type={kind!r}", stacklevel=2)
            window = None
        return _edges(causal=False, window=window, bottom_right=True if bottom_right is None else bottom_right)
    mask = _edges(causal=True, window=window, bottom_right="bottom_right" in kind)
    if mask.window and mask.window[1] > 0:
        warnings.warn(f"attn_mask_type={kind!r} cuts window_size={window} to 0 on the right", stacklevel=2)
    if bottom_right not in (None, mask.bottom_right):
        warnings.warn(f"attn_mask_type={kind!r} overrides bottom_right_diagonal={bottom_right}", stacklevel=2)
    return mask


@cached(32)
def _edges(causal: bool, window: tuple[int, int] | None, bottom_right: bool) -> Mask:
    return Mask(causal=causal, window=window, bottom_right=bottom_right)


class Packed(NamedTuple):
    """The queries or the keys of one packed row."""

    spans: Ints  # `[documents, 2]`: their real tokens
    slots: Ints  # the boundaries of the documents with their padding


class Padded(NamedTuple):
    """The queries or the keys of a padded batch."""

    spans: Ints  # `[batch, 1, 2]`: from the first real token to the last
    has_holes: bool  # whether padding also lies inside the spans


def _offsets(name: str, value: Tensor | Ints) -> Ints:
    offsets = checks.integers(name, host_copies.read(value))
    if not len(offsets) or offsets[0] != 0 or (np.diff(offsets) < 0).any():
        raise ValueError(f"{name} must start at 0 and never decrease; got {offsets[:8].tolist()}")
    return offsets


def packed(name: str, cu_seqlens: Tensor | Ints | None, padded: Tensor | None, length: int) -> Packed:
    if cu_seqlens is None:
        raise ValueError(f"qkv_format='thd' needs {name}, the running sum of the sequences' lengths")
    real = _offsets(name, cu_seqlens)
    slots = real if padded is None else _offsets(f"{name}_padded", padded)
    if len(slots) != len(real) or (np.diff(slots) < np.diff(real)).any():
        raise ValueError(f"{name}_padded must give each sequence of {name} at least its length")
    if slots[-1] > length:
        culprit = name if padded is None else f"{name}_padded"
        raise ValueError(
            f"{culprit} ends at {slots[-1]}, but the ranks hold {length} tokens in all. "
            "If they hold different numbers, pass sharding=."
        )
    return Packed(np.stack([slots[:-1], slots[:-1] + np.diff(real)], axis=1), slots)


def by_lengths(name: str, cu_seqlens: Tensor, batch: int, length: int) -> Ints:
    """The spans of batch rows that are padded on the right, `[batch, 1, 2]`."""
    lengths = np.diff(_offsets(name, cu_seqlens))
    if len(lengths) != batch or lengths.max(initial=0) > length:
        raise ValueError(
            f"{name} must sum {batch} lengths of at most {length}, one per batch row; got {lengths.tolist()}"
        )
    return np.stack([np.zeros_like(lengths), lengths], axis=1)[:, None]


def by_padding(is_padding: Bools) -> Padded:
    """`is_padding` is `[batch, length]`."""
    length = is_padding.shape[1]
    real_tokens = length - is_padding.sum(axis=1)
    start = is_padding.argmin(axis=1)
    stop = np.where(real_tokens > 0, length - is_padding[:, ::-1].argmin(axis=1), start)
    return Padded(np.stack([start, stop], axis=1)[:, None], has_holes=bool((stop - start != real_tokens).any()))


def over(edges: Mask, query_spans: Ints, key_spans: Ints) -> Mask:
    if query_spans.shape != key_spans.shape:
        raise ValueError("cu_seqlens_q and cu_seqlens_kv must describe the same number of sequences")
    return with_documents(edges, query_spans, key_spans)
