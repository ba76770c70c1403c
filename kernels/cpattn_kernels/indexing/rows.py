"""Selections of rows in `[batch, rows, ...]` tensors, and plain PyTorch operations on them. None needs a sync."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..runtime.caches import Derives
from ..runtime.uploads import upload
from .ranges import Bools, Ints, distinct, expand, runs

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

    @classmethod
    def of_numbers(cls, numbers: Ints, *, packed: bool = False) -> Rows:
        if not len(numbers):
            return cls(numbers, numbers, packed=packed)
        first, last = runs(np.diff(numbers) == 1)
        return cls(numbers[first], numbers[last] + 1, packed=packed)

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

    def numbers(self) -> Ints:
        starts, stops = np.asarray(self._starts, np.int64), np.asarray(self._stops, np.int64)
        run, numbers = expand(starts, stops)
        if self._backwards is None:
            return numbers
        mirrored = (starts + stops - 1)[run] - numbers
        return np.where(self._backwards[run], mirrored, numbers)

    def index(self, device: torch.device) -> Tensor:
        """The selected row numbers, uploaded once per device."""
        return self.derive(device, lambda: upload(self.numbers(), device))

    def _batch_rows(self, batch: int) -> range:
        return range(batch) if self._batch is None else range(batch)[self._batch]

    def flat_numbers(self, batch: int, rows: int) -> Ints:
        """For each row of the selection, batch row after batch row: `b * rows + r` of the row that it is."""
        if self._packed:
            return self.numbers()
        first_rows = np.array(self._batch_rows(batch), dtype=np.int64) * rows
        return (first_rows[:, None] + self.numbers()).ravel()

    def through(self, places: Rows, batch: int) -> Rows:
        """The same selection after a permutation of the rows, which has put row `i` at the `i`th of `places`."""
        moved = places.flat_numbers(batch, places.count)[self.flat_numbers(batch, places.count)]
        return Rows.of_numbers(moved, packed=True)

    def shape_in(self, x: Tensor) -> tuple[int, int, int, int]:
        """The shape of `take(x)`."""
        batch, _, heads, dim = x.shape
        return 1 if self._packed else len(self._batch_rows(batch)), self.count, heads, dim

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
        if not self.is_one_run or self.count != (batch * rows if self._packed else rows):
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
        return x if self.count == x.shape[1] else x.narrow(1, slices[0].start, self.count)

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
        """Undo `take`. The rows must not repeat, and if they are packed, `x` must be contiguous."""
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


class EvenlySpaced(Rows):
    """Equally long runs in one batch row that do not overlap. The selection is a view `[runs, rows, ...]`."""

    def __init__(self, start: int, stop: int, spacing: int, runs: int, batch_row: int) -> None:
        shifts = np.arange(runs) * spacing
        super().__init__(start + shifts, stop + shifts, batch=slice(batch_row, batch_row + 1))
        self._span = batch_row, slice(start, stop + (runs - 1) * spacing)
        self._run_rows = stop - start
        self._spacing = spacing

    def is_view_of(self, x: Tensor) -> bool:
        return True

    def take(self, x: Tensor) -> Tensor:
        return x[self._span].unfold(0, self._run_rows, self._spacing).movedim(-1, 1)

    def add(self, x: Tensor, part: Tensor) -> None:
        self.take(x).add_(part)


@dataclass(frozen=True, eq=False)
class RowMap(Derives):
    """Some rows of one tensor, each paired with a row of another. Both sides have all batch rows."""

    source: Rows
    target: Rows

    @cached_property
    def distinct_targets(self) -> tuple[Rows, Rows]:
        """The target's rows without repeats, and each pair's place among those."""
        numbers = self.target.numbers()
        once = distinct(numbers)
        return Rows.of_numbers(once), Rows.of_numbers(once.searchsorted(numbers))
