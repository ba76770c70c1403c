"""Selections of rows in `[batch, rows, ...]` tensors, and plain PyTorch operations on them. None needs a sync."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .caches import Derives
from .ranges import Bools, Ints, expand, runs
from .uploads import upload

_FEW_RUNS = 4  # up to here, slices beat an index


class Rows(Derives):
    """Runs of rows along axis 1, in a given order. Runs may repeat rows.

    Args:
        batch: Narrows axis 0.
        packed: The runs count through all batch rows laid end to end, and the selection is `[1, rows, ...]`.
        backwards: Marks the runs that are read last row first.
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
        self._starts = starts
        self._stops = stops
        self._batch = batch
        self._packed = packed
        self._backwards = backwards if backwards is not None and backwards.any() else None

    @cached_property
    def count(self) -> int:
        """The length of the selection along axis 1."""
        return int(np.subtract(self._stops, self._starts).sum())

    @cached_property
    def _slices(self) -> list[slice] | None:
        """The selection as a few slices, if it is that simple."""
        if self._backwards is not None:
            return None
        if len(self._starts) == 0:
            return [slice(0, 0)]
        if len(self._starts) == 1:
            return [slice(int(self._starts[0]), int(self._stops[0]))]
        starts, stops = np.asarray(self._starts), np.asarray(self._stops)
        first, last = runs(starts[1:] == stops[:-1])
        if len(first) > _FEW_RUNS:
            return None
        return list(map(slice, starts[first].tolist(), stops[last].tolist()))

    def _numbers(self) -> Ints:
        starts, stops = np.asarray(self._starts, np.int64), np.asarray(self._stops, np.int64)
        run, numbers = expand(starts, stops)
        if self._backwards is None:
            return numbers
        mirrored = (starts + stops - 1)[run] - numbers
        return np.where(self._backwards[run], mirrored, numbers)

    def index(self, device: torch.device) -> Tensor:
        """The selected row numbers, uploaded once per device."""
        return self.derive(device, lambda: upload(self._numbers(), device))

    def _batch_rows(self, batch: int) -> range:
        return range(batch) if self._batch is None else range(batch)[self._batch]

    def flat_numbers(self, batch: int, rows: int) -> Ints:
        """For each row of the selection, batch row after batch row: `b * rows + r` of the row that it is."""
        if self._packed:
            return self._numbers()
        first_rows = np.array(self._batch_rows(batch), dtype=np.int64) * rows
        return (first_rows[:, None] + self._numbers()).ravel()

    def shape_in(self, x: Tensor) -> tuple[int, ...]:
        """The shape of `take(x)`."""
        batch = 1 if self._packed else len(self._batch_rows(x.shape[0]))
        return batch, self.count, *x.shape[2:]

    @cached_property
    def is_one_run(self) -> bool:
        return self._slices is not None and len(self._slices) == 1

    def is_view_of(self, x: Tensor) -> bool:
        """Whether `take(x)` shares the memory of `x`."""
        if not self.is_one_run:
            return False
        return not self._packed or x.shape[0] == 1 or x.stride(0) == x.shape[1] * x.stride(1)

    def covers(self, batch: int, rows: int) -> bool:
        """Whether this selects all of a `[batch, rows, ...]` tensor, in order."""
        if self._slices != [slice(0, batch * rows if self._packed else rows)]:
            return False
        return self._batch is None or len(self._batch_rows(batch)) == batch

    def _frame(self, x: Tensor) -> Tensor:
        """`x` with the axis 1 that the runs count along."""
        if self._packed and x.shape[0] != 1:
            return x.flatten(0, 1).unsqueeze(0)
        return x if self._batch is None else x[self._batch]

    def take(self, x: Tensor) -> Tensor:
        x = self._frame(x)
        slices = self._slices
        if slices is None:
            return x.index_select(1, self.index(x.device))
        if len(slices) > 1:
            return torch.cat([x[:, run] for run in slices], dim=1)
        return x if slices[0] == slice(0, x.shape[1]) else x[:, slices[0]]

    def take_into(self, x: Tensor, target: Tensor) -> None:
        """As `take`, into a tensor of that shape with any strides."""
        x = self._frame(x)
        if self._slices is not None:
            for run, piece in zip(self._slices, self._pieces(target), strict=True):
                piece.copy_(x[:, run])
        elif target.is_contiguous():
            torch.index_select(x, 1, self.index(x.device), out=target)
        else:
            target.copy_(x.index_select(1, self.index(x.device)))

    def _pieces(self, part: Tensor) -> Sequence[Tensor]:
        """A selection, cut into its few slices."""
        assert self._slices is not None
        if self.is_one_run:
            return [part]
        return part.split([run.stop - run.start for run in self._slices], dim=1)

    def put(self, x: Tensor, part: Tensor) -> None:
        """Undo `take` into a contiguous `x`. The rows must not repeat."""
        self._frame(x).index_copy_(1, self.index(x.device), part)

    def fill(self, x: Tensor, value: float) -> None:
        """Set the selected rows of a contiguous `x`."""
        if self.is_one_run:
            self.take(x).fill_(value)
        else:
            self._frame(x).index_fill_(1, self.index(x.device), value)

    def add(self, x: Tensor, part: Tensor) -> None:
        """Add `part` to the selected rows of a contiguous `x`."""
        x = self._frame(x)
        if self._slices is not None:
            for run, piece in zip(self._slices, self._pieces(part), strict=True):
                x[:, run].add_(piece)
        elif x.is_cuda:  # where `index_add_` would sum a repeated row in no fixed order
            x.transpose(0, 1).index_put_((self.index(x.device),), part.transpose(0, 1).to(x.dtype), accumulate=True)
        else:
            x.index_add_(1, self.index(x.device), part.to(x.dtype))
