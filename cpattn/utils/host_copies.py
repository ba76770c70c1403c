"""Reading a batch's description off the device once, however many layers are handed it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cpattn_kernels.runtime import gpu
from cpattn_kernels.runtime.caches import on_clear

from .torch_state import count_writes

_COPIES = WeakIdKeyDictionary()
on_clear(_COPIES.clear)


class _Copy(NamedTuple):
    writes: int  # how many the tensor had seen when it was read
    array: np.ndarray


def _costs_a_sync(x: Tensor) -> bool:
    return not x.is_cpu


def _copy(x: Tensor) -> np.ndarray:
    return x.to("cpu", copy=True).numpy()


def read(x: Tensor | ArrayLike) -> np.ndarray:
    """The values of a tensor or list, for work that depends on them."""
    if isinstance(x, Tensor) and gpu.is_capturing(x.device):
        raise RuntimeError(
            "a CUDA graph cannot be captured with cu_seqlens, a padding mask or jagged offsets on the GPU: cpattn "
            "plans from their values on the host, so a replay would keep today's documents whatever they then hold. "
            "Leave attention out of the graph, or, if the documents never change, pass them on the CPU."
        )
    return read_to_check(x)


def read_to_check(x: Tensor | ArrayLike) -> np.ndarray:
    """As `read`, where no result depends on the values. A tensor on a device is read again only after a write."""
    if not isinstance(x, Tensor):
        return np.asarray(x)
    # Tensors made in inference mode do not count their writes, so no copy of one can be trusted.
    if not _costs_a_sync(x) or x.is_inference():
        return _copy(x)
    known = _COPIES.get(x)
    if known is None or known.writes != count_writes(x):
        known = _COPIES[x] = _Copy(count_writes(x), _copy(x))
    return known.array
