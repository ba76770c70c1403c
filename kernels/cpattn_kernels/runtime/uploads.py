"""Copying host tables to a device, in a way that is safe with CUDA graphs.

A graph records addresses. So a table must exist before the capture, and must outlive every replay,
even after its plan has left the caches.
"""

from __future__ import annotations

import weakref

import numpy as np
import torch
from torch import Tensor

from . import gpu
from .caches import lasting_tensors

_LIVE: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()  # by id
_KEPT_FOR_GRAPHS: dict[int, object] = {}


def refuse_if_capturing(device: torch.device) -> None:
    """Call this before work that a graph cannot record."""
    if gpu.is_capturing(device):
        raise RuntimeError(
            "this call needs new tables from the host, which a CUDA graph cannot record. Run the step once with "
            "the same mask and shapes before capturing it, and call InferenceParams.pre_step outside the graph. "
            "Over a cache, only steps of one new token per sequence can be captured."
        )


def _staged(values: np.ndarray, device: torch.device) -> Tensor:
    """`values` as a host tensor that can be copied to `device` without blocking the host."""
    refuse_if_capturing(device)
    table = torch.from_numpy(values)
    return table.pin_memory() if device.type == "cuda" else table


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """A new tensor on `device` with these values."""
    with lasting_tensors():
        table = _staged(values, device).to(device, non_blocking=True)
    track(table)
    return table


def track(owner: object) -> None:
    """Have `keep_if_capturing` keep this table, or this object that holds tables of another package."""
    _LIVE[id(owner)] = owner


def overwrite(table: Tensor, values: np.ndarray) -> None:
    """Put new values at the address that `table` has, where a captured graph will find them."""
    table.copy_(_staged(values, table.device), non_blocking=True)


def keep_if_capturing(device: torch.device) -> None:
    """Call this before using cached tables. During a capture, it keeps all that exist until the process ends."""
    if gpu.is_capturing(device):
        _KEPT_FOR_GRAPHS.update(_LIVE)
