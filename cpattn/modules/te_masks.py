"""TransformerEngine's ways to describe a mask, as a `Mask`."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import numpy as np

from cpattn_kernels.caches import cached
from cpattn_kernels.ranges import Ints

from .. import checks, host_copies
from ..mask import Mask, with_documents

MASK_TYPES = (
    "no_mask", "padding", "causal", "padding_causal", "causal_bottom_right", "padding_causal_bottom_right", "arbitrary",
)  # fmt: skip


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
        return _edges(False, window, True if bottom_right is None else bottom_right)
    mask = _edges(True, window, "bottom_right" in kind)
    if mask.window and mask.window[1] > 0:
        warnings.warn(f"attn_mask_type={kind!r} cuts window_size={window} to 0 on the right", stacklevel=2)
    if bottom_right not in (None, mask.bottom_right):
        warnings.warn(f"attn_mask_type={kind!r} overrides bottom_right_diagonal={bottom_right}", stacklevel=2)
    return mask


@cached(32)
def _edges(causal: bool, window: Any, bottom_right: bool) -> Mask:
    return Mask(causal=causal, window=window, bottom_right=bottom_right)


class Side(NamedTuple):
    """The real tokens of the queries or of the keys."""

    spans: Ints  # `[documents, 2]` of one packed row, or `[batch, 1, 2]`
    slots: Ints | None = None  # for a packed row, the boundaries of the documents with their padding
    has_holes: bool = False  # whether padding also lies inside the spans


def _offsets(name: str, value: Any) -> Ints:
    offsets = checks.integers(name, host_copies.read(value))
    if not len(offsets) or offsets[0] != 0 or (np.diff(offsets) < 0).any():
        raise ValueError(f"{name} must start at 0 and never decrease; got {offsets[:8].tolist()}")
    return offsets


def packed(name: str, cu_seqlens: Any, padded: Any, length: int) -> Side:
    if cu_seqlens is None:
        raise ValueError(f"qkv_format='thd' needs {name}, the running sum of the sequences' lengths")
    real = _offsets(name, cu_seqlens)
    slots = real if padded is None else _offsets(f"{name}_padded", padded)
    if len(slots) != len(real) or (np.diff(slots) < np.diff(real)).any():
        raise ValueError(f"{name}_padded must give each sequence of {name} at least its length")
    if slots[-1] > length:
        raise ValueError(
            f"{name}{'_padded' * (padded is not None)} ends at {slots[-1]}, but the ranks hold {length} tokens in all. "
            "If they hold different numbers, pass sharding=."
        )
    return Side(np.stack([slots[:-1], slots[:-1] + np.diff(real)], axis=1), slots)


def by_lengths(name: str, cu_seqlens: Any, batch: int, length: int) -> Side:
    """Rows padded on the right."""
    lengths = np.diff(_offsets(name, cu_seqlens))
    if len(lengths) != batch or lengths.max(initial=0) > length:
        raise ValueError(
            f"{name} must sum {batch} lengths of at most {length}, one per batch row; got {lengths.tolist()}"
        )
    return Side(np.stack([np.zeros_like(lengths), lengths], axis=1)[:, None])


def by_padding(hidden: np.ndarray) -> Side:
    """`hidden` is `[batch, length]`, True at padding."""
    real = hidden.shape[1] - hidden.sum(axis=1)
    start, stop = hidden.argmin(axis=1), hidden.shape[1] - hidden[:, ::-1].argmin(axis=1)
    stop = np.where(real > 0, stop, start)
    return Side(np.stack([start, stop], axis=1)[:, None], has_holes=bool((stop - start != real).any()))


def over(edges: Mask, queries: Side, keys: Side) -> Mask:
    if queries.spans.shape != keys.spans.shape:
        raise ValueError("cu_seqlens_q and cu_seqlens_kv must describe the same number of sequences")
    return with_documents(edges, queries.spans, keys.spans)
