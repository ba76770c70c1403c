"""Picking rows out of `[batch, rows, ...]` tensors and putting results back, without a device sync."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .ranges import Bools, Ints, expand, runs

_FEW_RUNS = 4  # up to here, slices beat an index


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy a host table to `device` without blocking the host."""
    with torch.inference_mode(False):  # the tensor is cached, and may later meet autograd
        table = torch.from_numpy(values)
        return (table.pin_memory() if device.type == "cuda" else table).to(device, non_blocking=True)


class Rows:
    """Runs of rows along axis 1, in a given order. Runs may repeat rows.

    `batch` narrows axis 0. With `packed`, the runs count through all batch rows laid end to end, and
    the selection is `[1, rows, ...]`. `backwards` marks runs that are read last row first.
    """

    def __init__(
        self,
        starts: Ints | Sequence[int],
        stops: Ints | Sequence[int],
        *,
        batch: slice | None = None,
        packed: bool = False,
        backwards: Bools | None = None,
    ) -> None:
        self._starts, self._stops, self._batch, self._packed = starts, stops, batch, packed
        self._backwards = backwards if backwards is not None and backwards.any() else None
        self._uploaded: dict[torch.device, Tensor] = {}

    @cached_property
    def _slices(self) -> list[slice] | None:
        """The selection as a few slices, if it is that simple."""
        if self._backwards is not None:
            return None
        if len(self._starts) <= 1:
            return [slice(int(self._starts[0]), int(self._stops[0])) if len(self._starts) else slice(0, 0)]
        starts, stops = np.asarray(self._starts), np.asarray(self._stops)
        first, last = runs(starts[1:] == stops[:-1])
        if len(first) > _FEW_RUNS:
            return None
        return list(map(slice, starts[first].tolist(), stops[last].tolist()))

    def index(self, device: torch.device) -> Tensor:
        """The selected row numbers, uploaded once per device."""
        if device not in self._uploaded:
            starts, stops = np.asarray(self._starts), np.asarray(self._stops)
            run, index = expand(starts, stops)
            if self._backwards is not None:
                index = np.where(self._backwards[run], (starts + stops - 1)[run] - index, index)
            self._uploaded[device] = upload(index, device)
        return self._uploaded[device]

    @property
    def is_view(self) -> bool:
        """Whether `take` of a contiguous tensor shares its memory."""
        return self._slices is not None and len(self._slices) == 1

    def covers(self, batch: int, rows: int) -> bool:
        """Whether this selects all of a `[batch, rows, ...]` tensor, in order."""
        whole = slice(0, batch * rows if self._packed else rows)
        return self._slices == [whole] and (self._batch is None or len(range(batch)[self._batch]) == batch)

    def _frame(self, x: Tensor) -> Tensor:
        if self._packed:
            return x.flatten(0, 1).unsqueeze(0)
        return x if self._batch is None else x[self._batch]

    def take(self, x: Tensor) -> Tensor:
        x = self._frame(x)
        if self._slices is None:
            return x.index_select(1, self.index(x.device))
        parts = [x[:, run] for run in self._slices]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def put(self, x: Tensor, part: Tensor) -> None:
        """Undo `take` into a contiguous `x`. The rows must not repeat."""
        self._frame(x).index_copy_(1, self.index(x.device), part)

    def add(self, x: Tensor, part: Tensor) -> None:
        """Add `part` to the selected rows of a contiguous `x`."""
        x = self._frame(x)
        if self._slices is None:
            x.index_add_(1, self.index(x.device), part.to(x.dtype))
            return
        pieces = [part] if self.is_view else part.split([run.stop - run.start for run in self._slices], dim=1)
        for run, piece in zip(self._slices, pieces, strict=True):
            x[:, run].add_(piece)
