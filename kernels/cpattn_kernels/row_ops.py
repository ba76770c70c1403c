"""Gathering, summing and merging rows of `[batch, rows, heads, dim]` tensors, each in one launch on a GPU."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .caches import cached, lasting_tensors
from .merge import accum_dtype, merge_
from .ranges import cdiv, ints, next_power_of_2, offsets
from .rows import Rows
from .triton import launch, records
from .uploads import refuse_if_capturing, upload

MOST_PARTS = 4  # of one launch of `accumulate`
_TILE_ELEMENTS = 2048  # of one program


class Part(NamedTuple):
    """A partial result for some rows of a total."""

    rows: Rows
    values: Tensor
    lse: Tensor | None = None  # for a merge; without it the values are summed


def is_fused(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the Triton kernels serve these tensors."""
    return dtype != torch.float64 and _works(device, dtype)


@cached(64)
def _works(device: torch.device, dtype: torch.dtype) -> bool:
    """Every GPU backend relies on these kernels, so they are tried against PyTorch first."""
    if launch.refusal(device, dtype) is not None:
        return False
    if device.type == "meta":
        return True
    refuse_if_capturing(device)
    try:
        failure = None if _agrees_with_pytorch(device, dtype) else "they differ from PyTorch's results"
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels
    except Exception as error:  # Triton's launcher needs a C compiler, for example
        failure = f"they raised {type(error).__name__}: {error}"
    if failure is not None:
        message = f"cpattn moves and sums rows on {device} in PyTorch, and not with its fused kernels: {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return failure is None


def _agrees_with_pytorch(device: torch.device, dtype: torch.dtype) -> bool:
    x = torch.arange(2 * 9 * 2 * 16, device=device).remainder(13).view(2, 9, 2, 16).to(dtype)
    lse = x[..., :1].float()
    rows = Rows([6, 1], [9, 4])
    taken, taken_lse = x.new_empty(rows.shape_in(x)), lse.new_empty(rows.shape_in(lse))
    _gather(rows, [x, lse], [taken, taken_lse])
    pairs = [(taken, rows.take(x)), (taken_lse, rows.take(lse))]
    if dtype.is_floating_point:
        summed, plain_sum = torch.empty_like(x), x.clone()
        accumulate([Part(rows, taken)], x, summed, None)
        rows.add(plain_sum, taken)
        merged, merged_lse = x.to(torch.float32, copy=True), lse.clone()
        accumulate([Part(rows, taken.flip(3), taken_lse + 1)], merged, merged, merged_lse)
        plain_out, plain_lse = rows.take(x).float(), rows.take(lse)
        merge_(plain_out, plain_lse, taken.flip(3), taken_lse + 1)
        pairs += [(summed, plain_sum), (rows.take(merged), plain_out), (rows.take(merged_lse), plain_lse)]
    return all(torch.allclose(got.float(), want.float(), atol=1e-4) for got, want in pairs)


def _table(numbers: np.ndarray, device: torch.device) -> Tensor:
    if numbers.max() >= 2**31:
        raise ValueError("one rank's batch has 2**31 tokens or more; split it over more ranks or calls")
    return upload(numbers.astype(np.int32), device)


def _tiling(cells: int, dim: int) -> tuple[int, dict[str, int]]:
    """The number of programs, and their tile sizes. A cell is one head of one row."""
    block_d = next_power_of_2(dim)
    block_cells = min(max(_TILE_ELEMENTS // block_d, 1), 256)
    return cdiv(cells, block_cells), {"BLOCK_CELLS": block_cells, "BLOCK_D": block_d}


def take(rows: Rows, tensors: Sequence[Tensor]) -> list[Tensor]:
    """`rows.take` of tensors that differ only in their last axis: views where that can be, and else one launch."""
    first = tensors[0]
    if all(map(rows.is_view_of, tensors)) or not is_fused(first.device, first.dtype):
        return [rows.take(x) for x in tensors]
    targets = [_empty_selection(rows, x) for x in tensors]
    _gather(rows, tensors, targets)
    return targets


def _empty_selection(rows: Rows, x: Tensor) -> Tensor:
    batch, count, heads, dim = rows.shape_in(x)
    if dim == 1:  # `lse`, which the vendors' kernels want with the rows innermost
        return x.new_empty(batch, heads, count, 1).transpose(1, 2)
    return x.new_empty(batch, count, heads, dim)


def take_into(rows: Rows, tensors: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """As `take`, into tensors with any strides."""
    if is_fused(tensors[0].device, tensors[0].dtype):
        _gather(rows, tensors, targets)
        return
    for x, target in zip(tensors, targets, strict=True):
        rows.take_into(x, target)


def _gather(rows: Rows, tensors: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    batch, length, heads, _ = tensors[0].shape
    device = tensors[0].device
    cells = targets[0].shape[0] * targets[0].shape[1] * heads
    if cells == 0:
        return
    sources = rows.derive(("sources", batch, length, device), lambda: _table(rows.flat_numbers(batch, length), device))
    dims = tuple(x.shape[3] for x in tensors)
    programs, tile = _tiling(cells, max(dims))
    launch.start(
        "triton.rows.gather",
        programs,
        device,
        traffic=lambda: 2 * sum(x.nbytes for x in targets),
        sources=sources,
        tensors=tuple(map(records.strided, tensors)),
        targets=tuple(map(records.strided, targets)),
        cells=cells,
        heads=heads,
        rows=length,
        target_rows=targets[0].shape[1],
        DIMS=launch.constants(dims),
        **tile,
    )


def add_in_fp32(rows: Rows, part: Tensor, total: Tensor) -> None:
    """Add `part` to some rows of `total`, which has its dtype. A row that comes several times is rounded once."""
    if is_fused(total.device, total.dtype):
        accumulate([Part(rows, part)], total, total, None)
    elif total.dtype == accum_dtype(total.dtype):
        rows.add(total, part)
    else:
        wide = total.to(accum_dtype(total.dtype))
        rows.add(wide, part)
        total.copy_(wide)


def _inverse_table(rows: Rows, batch: int, length: int) -> np.ndarray:
    """For each row of the total, the rows of a part that go there. `triton/rows.py` explains the table."""
    destinations = rows.flat_numbers(batch, length)
    low, high = int(destinations.min()), int(destinations.max()) + 1
    first_source = offsets(np.bincount(destinations - low))
    header = ints([low, high, rows.count])
    return np.concatenate([header, first_source, destinations.argsort(kind="stable")])


def _part_record(part: Part, total: Tensor) -> records.Part:
    batch, length = total.shape[:2]
    table = part.rows.derive(
        ("inverse", batch, length, total.device),
        lambda: _table(_inverse_table(part.rows, batch, length), total.device),
    )
    lse = None if part.lse is None else records.strided(part.lse)
    return records.Part(table, records.strided(part.values), lse)


def _accumulate_traffic(parts: Sequence[Part], earlier: Tensor | None, target: Tensor, lse: Tensor | None) -> int:
    batch, length, heads, dim = target.shape
    rows = batch * length
    if earlier is target:
        rows = len(np.unique(np.concatenate([part.rows.flat_numbers(batch, length) for part in parts])))
    totals = [target] if earlier is None else [earlier, target]
    cell_bytes = sum(dim * x.element_size() + (0 if lse is None else lse.element_size()) for x in totals)
    part_bytes = sum(part.values.nbytes + (0 if part.lse is None else part.lse.nbytes) for part in parts)
    return rows * heads * cell_bytes + part_bytes


@cache
def _no_total(device: torch.device, dtype: torch.dtype) -> Tensor:
    with lasting_tensors():
        return torch.empty(1, dtype=dtype, device=device)


def accumulate(parts: Sequence[Part], earlier: Tensor | None, target: Tensor, lse: Tensor | None) -> None:
    """Write to `target` the sum of `earlier` and the parts, or with `lse` their merge.

    `earlier` and `target` are in the parts' dtype or in fp32, and may be the same tensor. Only the rows
    that the parts touch are then visited. `lse` is contiguous. It is that of `earlier`, and is updated in place.
    """
    parts = [part for part in parts if part.values.numel()]
    if not parts:
        if earlier is None:
            target.zero_()
        elif earlier is not target:
            target.copy_(earlier)
        if earlier is None and lse is not None:
            lse.fill_(-torch.inf)
        return
    batch, length, heads, dim = target.shape
    narrow = parts[0].values.dtype

    def either_dtype(x: Tensor | None) -> records.Total:
        # What differs from call to call is decided at run time, so that a new packing compiles nothing.
        strides = records.strided(target if x is None else x)
        is_narrow = x is not None and x.dtype == narrow
        is_fp32 = x is not None and not is_narrow
        return records.Total(
            narrow=strides if is_narrow else strides._replace(pointer=_no_total(target.device, narrow)),
            fp32=strides if is_fp32 else strides._replace(pointer=_no_total(target.device, torch.float32)),
            is_narrow=is_narrow,
            is_fp32=is_fp32,
        )

    slots = [_part_record(part, target) for part in parts]
    slots += slots[:1] * (MOST_PARTS - len(slots))
    programs, tile = _tiling(batch * length * heads, dim)
    launch.start(
        "triton.rows.accumulate",
        programs,
        target.device,
        traffic=lambda: _accumulate_traffic(parts, earlier, target, lse),
        parts=tuple(slots),
        part_count=len(parts),
        earlier=either_dtype(earlier),
        target=either_dtype(target),
        lse=lse,
        in_place=earlier is target,
        cells=batch * length * heads,
        heads=heads,
        rows=length,
        SLOTS=MOST_PARTS,
        DIM=dim,
        **tile,
    )
