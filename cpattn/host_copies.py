"""Reading a batch's description off the device once, however many layers are handed it."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_COPIES = WeakIdKeyDictionary()


def _costs_a_sync(x: Tensor) -> bool:
    return not x.is_cpu


def _copy(x: Tensor) -> np.ndarray:
    return x.to("cpu", copy=True).numpy()


def read(x: Any) -> np.ndarray:
    """The values of a tensor or list. A tensor on a device is read again only after a write to it."""
    if not isinstance(x, Tensor):
        return np.asarray(x)
    # Tensors made in inference mode do not count their writes, so no copy of one can be trusted.
    if not _costs_a_sync(x) or x.is_inference():
        return _copy(x)
    if x not in _COPIES or _COPIES[x][0] != x._version:
        _COPIES[x] = x._version, _copy(x)
    return _COPIES[x][1]
