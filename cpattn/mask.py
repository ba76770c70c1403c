"""Masks: which keys each query sees, in global positions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from cpattn_kernels.bands import FAR, Bands
from cpattn_kernels.ranges import Ints, ints

from . import checks
from .encoding import Encoded

Integers = Sequence[int] | Tensor


def _window(window: Any) -> tuple[int, int]:
    if window is None:
        return -1, -1
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), such as (4096, 0), got {window!r}")
    left, right = (checks.integer("each side of window", side, least=-1) for side in window)
    return min(left, FAR), min(right, FAR)


def _boundaries(name: str, value: Integers | None) -> Ints | None:
    if value is None:
        return None
    array = checks.integers(name, value)
    if not len(array) or array[0] != 0:
        raise ValueError(f"{name} must start at 0, as in [0, 3, 8] for lengths 3 and 5; got {array[:4].tolist()}")
    if len(drops := (np.diff(array) < 0).nonzero()[0]):
        raise ValueError(
            f"{name} must not decrease, but {array[drops[0]]} is followed by {array[drops[0] + 1]}. "
            "Pass the running sum of the lengths."
        )
    return array


def _as_tuple(array: Ints | None) -> tuple[int, ...] | None:
    return None if array is None else tuple(array.tolist())


class Mask(Encoded):
    """Which keys each query sees, in positions of the whole sequence. All conditions hold together.

        causal       window=(1, 1)   causal, cu_seqlens=[0, 2, 4]
        # . . . .    # # . . .       # . . . .
        # # . . .    # # # . .       # # . . .
        # # # . .    . # # # .       . . # . .
        # # # # .    . . # # #       . . # # .
        # # # # #    . . . # #       . . . . .   padding

    Args:
        causal: A query sees no key after its diagonal.
        window: `(left, right)` keys on either side of the diagonal, inclusive. `-1` is unbounded.
        cu_seqlens: Document boundaries, the same for every batch row. Documents may be empty. Positions
            past the last boundary are padding: they see nothing, and nothing sees them.
        cu_seqlens_kv: The boundaries of the keys, where they differ from those of the queries.
        bottom_right: The diagonal runs through the last query and key of each document, not the first.
    """

    def __init__(
        self,
        *,
        causal: bool = False,
        window: tuple[int, int] | None = None,
        cu_seqlens: Integers | None = None,
        cu_seqlens_kv: Integers | None = None,
        bottom_right: bool = False,
    ) -> None:
        cu_q, cu_kv = _boundaries("cu_seqlens", cu_seqlens), _boundaries("cu_seqlens_kv", cu_seqlens_kv)
        if cu_kv is not None and (cu_q is None or len(cu_q) != len(cu_kv)):
            raise ValueError("cu_seqlens_kv needs cu_seqlens with the same number of documents")
        flags = checks.flag("causal", causal), checks.flag("bottom_right", bottom_right)
        self._store([flags, _window(window), cu_q, cu_kv])

    def _field(self, index: int) -> Any:
        return _as_tuple(self._arrays[index])

    @property
    def causal(self) -> bool:
        return bool(self._field(0)[0])

    @property
    def bottom_right(self) -> bool:
        return bool(self._field(0)[1])

    @property
    def window(self) -> tuple[int, int] | None:
        return None if self._field(1) == (-1, -1) else self._field(1)

    @property
    def cu_seqlens(self) -> tuple[int, ...] | None:
        return self._field(2)

    @property
    def cu_seqlens_kv(self) -> tuple[int, ...] | None:
        return self._field(3)

    def __repr__(self) -> str:
        fields = ("causal", "window", "cu_seqlens", "cu_seqlens_kv", "bottom_right")
        return f"Mask({', '.join(f'{name}={value}' for name in fields if (value := getattr(self, name)))})"


def documents(mask: Mask, length: int, *, keys: bool = False) -> Ints:
    """The document boundaries of the queries or the keys; a mask without any is one document."""
    name, boundaries = "cu_seqlens", mask._arrays[2]
    if keys and mask._arrays[3] is not None:
        name, boundaries = "cu_seqlens_kv", mask._arrays[3]
    if boundaries is None:
        return ints([0, length])
    if boundaries[-1] > length:
        raise ValueError(
            f"{name} ends at {boundaries[-1]}, past the {length} {'keys' if keys else 'tokens'} of the sequence. "
            "Boundaries count through one whole batch row; local tensors need their sharding passed too."
        )
    return boundaries


@lru_cache(maxsize=32)
def bands(mask: Mask, q_len: int, kv_len: int) -> Bands:
    cu_q, cu_kv = documents(mask, q_len), documents(mask, kv_len, keys=True)
    diagonal = cu_kv[1:] - cu_q[1:] if mask.bottom_right else cu_kv[:-1] - cu_q[:-1]
    left, right = (FAR if side < 0 else side for side in mask.window or (-1, -1))
    return Bands.of(
        cu_q[:-1], cu_q[1:], cu_kv[:-1], cu_kv[1:], diagonal - left, diagonal + (0 if mask.causal else right)
    )
