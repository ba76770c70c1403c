"""Reading a batch's tensors on the host. Each read makes the host wait for the GPU, so a step has only one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor


class HostCopies:
    """The values of some tensors, as int64 arrays."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._copies: dict[int, tuple[Tensor, np.ndarray]] = {}  # by id, which is unique while the tensor is held
        distinct = {id(x): x for x in tensors}.values()
        for device in {x.device for x in distinct}:
            self._read([x for x in distinct if x.device == device])

    def _read(self, tensors: Sequence[Tensor]) -> None:
        joined = torch.cat([x.long().flatten() for x in tensors]).cpu()
        for x, values in zip(tensors, joined.split([x.numel() for x in tensors]), strict=True):
            self._copies[id(x)] = x, values.view(x.shape).numpy()

    def of(self, x: Tensor) -> np.ndarray:
        """One that was not given at the start costs a read of its own."""
        if id(x) not in self._copies:
            self._read([x])
        return self._copies[id(x)][1]
