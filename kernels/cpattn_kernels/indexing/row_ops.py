"""Copying, summing and merging rows of `[batch, rows, heads, dim]` tensors, each in one launch on a GPU."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..merge import accum_dtype, merge_
from ..runtime import fallback, launch, records
from ..runtime.caches import cached, lasting_tensors
from ..runtime.uploads import upload
from .ranges import Ints, cdiv, distinct, ints, next_power_of_2, offsets, runs
from .rows import RowMap, Rows

T = TypeVar("T")
MOST_PARTS = 4  # of one launch of `accumulate`
_TILE_ELEMENTS = 2048  # of one program


class Part(NamedTuple):
    """A partial result for some rows of a total."""

    rows: Rows
    values: Tensor
    lse: Tensor | None = None  # for a merge; without it the values are summed
    picked: Rows | None = None  # the rows of `values` that count, one for each of `rows`; by default all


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
    kernel = "its fused kernel that moves and sums rows, and uses PyTorch's"
    return fallback.reason_to_drop(kernel, device, lambda: _mismatch(device, dtype)) is None


def _mismatch(device: torch.device, dtype: torch.dtype) -> str | None:
    rows, repeating = Rows([6, 1], [9, 4]), Rows([2, 0], [5, 3])
    pairs = []
    for period in (13, 7):  # the second time, the launches are prepared
        x = torch.arange(2 * 9 * 2 * 16, device=device).remainder(period).view(2, 9, 2, 16).to(dtype)
        lse = x[..., :1].float()
        taken, taken_lse = x.new_empty(rows.shape_in(x)), lse.new_empty(rows.shape_in(lse))
        _copy(repeating, None, [x, lse], [taken, taken_lse])
        pairs += [(taken, repeating.take(x)), (taken_lse, repeating.take(lse))]
        if dtype.is_floating_point:
            summed, plain_sum = torch.empty_like(x), x.clone()
            accumulate([Part(rows, taken)], x, summed, None)
            rows.add(plain_sum, taken)
            merged, merged_lse = x.to(torch.float32, copy=True), lse.clone()
            accumulate([Part(rows, taken.flip(3), taken_lse + 1)], merged, merged, merged_lse)
            plain_out, plain_lse = rows.take(x).float(), rows.take(lse)
            merge_(plain_out, plain_lse, taken.flip(3), taken_lse + 1)
            pairs += [(summed, plain_sum), (rows.take(merged), plain_out), (rows.take(merged_lse), plain_lse)]
    agrees = all(torch.allclose(got.float(), want.float(), atol=1e-4) for got, want in pairs)
    return None if agrees else "its results differ from PyTorch's"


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
    _copy(rows, None, tensors, targets)
    return targets


def _empty_selection(rows: Rows, x: Tensor) -> Tensor:
    shape = _, count, heads, dim = rows.shape_in(x)
    if dim == 1:  # `lse`, which the vendors' kernels want with the rows innermost
        return torch.empty_strided(shape, (heads * count, 1, count, 1), dtype=x.dtype, device=x.device)
    return torch.empty(shape, dtype=x.dtype, device=x.device)


def take_into(rows: Rows, tensors: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """As `take`, into tensors with any strides."""
    if is_fused(tensors[0].device, tensors[0].dtype):
        _copy(rows, None, tensors, targets)
        return
    for x, target in zip(tensors, targets, strict=True):
        rows.take_into(x, target)


def copy(row_map: RowMap, tensors: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """Copy rows of each tensor into its target, whose other rows stay as they are. Only source rows may repeat."""
    first = tensors[0]
    if is_fused(first.device, first.dtype):
        _copy(row_map.source, row_map.target, tensors, targets)
        return
    for x, target in zip(tensors, targets, strict=True):
        if row_map.target.is_one_run:
            row_map.source.take_into(x, row_map.target.take(target))
        else:
            row_map.target.put(target, row_map.source.take(x))


def _flat_pairs(source: Rows, target: Rows | None, x: Tensor, into: Tensor) -> tuple[Ints, Ints]:
    sources = source.flat_numbers(*x.shape[:2])
    return sources, np.arange(len(sources)) if target is None else target.flat_numbers(*into.shape[:2])


def _copy_table(sources: Ints, destinations: Ints, device: torch.device) -> tuple[Tensor, int]:
    """The table that `triton/rows.py` explains, and the number of rows that it reads."""
    order = sources.argsort(kind="stable")
    sources = sources[order]
    first, _ = runs(sources[1:] == sources[:-1])
    begins = np.append(first, len(sources)) + 2 * (len(first) + 1)
    pairs = np.stack([np.append(sources[first], 0), begins], axis=1)
    return _table(np.concatenate([pairs.ravel(), destinations[order]]), device), len(first)


def _prepare_copy(
    source: Rows, target: Rows | None, tensors: Sequence[Tensor], targets: Sequence[Tensor]
) -> launch.Prepared:
    x, into = tensors[0], targets[0]
    table, rows_read = source.derive(
        (_copy_table, target, x.shape[:2], into.shape[:2], x.device),
        lambda: _copy_table(*_flat_pairs(source, target, x, into), x.device),
    )
    heads, dims = x.shape[2], tuple(each.shape[3] for each in tensors)
    programs, tile = _tiling(rows_read * heads, max(dims))
    return launch.Prepared(
        "triton.rows.copy",
        programs,
        x.device,
        table=table,
        tensor_strides=tuple(map(records.strides, tensors)),
        target_strides=tuple(map(records.strides, targets)),
        cells=rows_read * heads,
        heads=heads,
        rows=x.shape[1],
        target_rows=into.shape[1],
        DIMS=launch.constants(dims),
        **tile,
    )


def _copy(source: Rows, target: Rows | None, tensors: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """Without `target`, the rows fill the targets in order."""
    if not source.count or not targets[0].numel():
        return

    def traffic() -> int:
        sources = source.flat_numbers(*tensors[0].shape[:2])
        return (len(distinct(sources)) + len(sources)) * sum(x[0, 0].nbytes for x in targets)

    key = _copy, target, targets[0].device, launch.signatures([*tensors, *targets])
    prepared = source.derive(key, lambda: _prepare_copy(source, target, tensors, targets))
    prepared.start(traffic, tensors=tuple(tensors), targets=tuple(targets))


def write_sums(row_map: RowMap, x: Tensor, target: Tensor) -> None:
    """Set each target row to the sum of its source rows in `x`, rounded once. The other rows stay as they are."""
    if is_fused(target.device, target.dtype):
        accumulate([Part(row_map.target, x, picked=row_map.source)], None, target, None, only_touched=True)
        return
    written, places = row_map.distinct_targets
    sums = x.new_zeros(written.shape_in(x), dtype=accum_dtype(x.dtype))
    places.add(sums, row_map.source.take(x))
    written.put(target, sums.to(target.dtype))


def _inverse_table(part: Part, batch: int, length: int) -> np.ndarray:
    """For each row of the total, the rows of a part that go there. `triton/rows.py` explains the table."""
    destinations, part_rows = part.rows.flat_numbers(batch, length), part.values.shape[1]
    low, high = int(destinations.min()), int(destinations.max()) + 1
    first_source = offsets(np.bincount(destinations - low))
    sources = destinations.argsort(kind="stable")
    if part.picked is not None:
        sources = part.picked.flat_numbers(batch, part_rows)[sources]
    return np.concatenate([ints([low, high, part_rows]), first_source, sources])


def _table_of(part: Part, total: Tensor) -> Tensor:
    batch, length = total.shape[:2]
    return part.rows.derive(
        (_inverse_table, part.picked, part.values.shape[1], batch, length, total.device),
        lambda: _table(_inverse_table(part, batch, length), total.device),
    )


def _accumulate_traffic(parts: Sequence[Part], totals: Sequence[Tensor], is_merge: bool, only_touched: bool) -> int:
    batch, length, heads, dim = totals[0].shape
    destinations = np.concatenate([part.rows.flat_numbers(batch, length) for part in parts])
    visited = len(distinct(destinations)) if only_touched else batch * length

    def row_bytes(x: Tensor) -> int:
        return heads * (dim * x.element_size() + is_merge * torch.float32.itemsize)

    return visited * sum(map(row_bytes, totals)) + len(destinations) * row_bytes(parts[0].values)


def _prepare_accumulate(
    parts: Sequence[Part], earlier: Tensor | None, target: Tensor, only_touched: bool
) -> launch.Prepared:
    batch, length, heads, dim = target.shape
    narrow = parts[0].values.dtype

    def describe(x: Tensor | None) -> records.Total:
        # What differs from call to call is decided at run time, so that a new packing compiles nothing.
        if x is None:
            return records.Total(records.strides(target), is_narrow=False, is_fp32=False)
        return records.Total(records.strides(x), is_narrow=x.dtype == narrow, is_fp32=x.dtype != narrow)

    slots = _in_slots(parts)
    programs, tile = _tiling(batch * length * heads, dim)
    return launch.Prepared(
        "triton.rows.accumulate",
        programs,
        target.device,
        tables=tuple(_table_of(part, target) for part in slots),
        part_strides=tuple(records.strides(part.values) for part in slots),
        part_lse_strides=tuple(records.strides(part.lse) for part in slots if part.lse is not None) or None,
        part_count=len(parts),
        earlier=describe(earlier),
        target=describe(target),
        only_touched=only_touched,
        cells=batch * length * heads,
        heads=heads,
        rows=length,
        SLOTS=MOST_PARTS,
        DIM=dim,
        **tile,
    )


def _in_slots(parts: Sequence[T]) -> tuple[T, ...]:
    """The kernel always takes `MOST_PARTS`, and reads only so many as there are."""
    return (*parts, *[parts[0]] * (MOST_PARTS - len(parts)))


def _by_dtype(total: Tensor | None, narrow: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The kernel takes a total as two tensors, in the parts' dtype and in fp32. It reads at most one."""
    if total is not None and total.dtype == narrow:
        return total, _no_total(device, torch.float32)
    return _no_total(device, narrow), _no_total(device, torch.float32) if total is None else total


@cache
def _no_total(device: torch.device, dtype: torch.dtype) -> Tensor:
    with lasting_tensors():
        return torch.empty(1, dtype=dtype, device=device)


def accumulate(
    parts: Sequence[Part], earlier: Tensor | None, target: Tensor, lse: Tensor | None, only_touched: bool = False
) -> None:
    """Write to `target` the sum of `earlier` and the parts, or with `lse` their merge.

    `earlier` and `target` are in the parts' dtype or in fp32. If they are the same tensor, or with `only_touched`,
    only the rows that the parts touch are visited. `lse` is contiguous. It is that of `earlier`, and is updated
    in place.
    """
    only_touched = only_touched or earlier is target
    parts = [part for part in parts if part.rows.count and part.values.numel()]
    if not parts and only_touched:
        return
    if not parts:
        if earlier is None:
            target.zero_()
        else:
            target.copy_(earlier)
        if earlier is None and lse is not None:
            lse.fill_(-torch.inf)
        return
    values = [part.values for part in parts]
    part_lses = [part.lse for part in parts if part.lse is not None]
    totals = [target] if earlier is None else [target, earlier]
    lses = [] if lse is None else [*part_lses, lse]
    device, narrow = target.device, values[0].dtype
    # Strong references would tie the selections in cycles, and their tables would outlive the plan.
    selections = tuple([(weakref.ref(part.rows), part.picked) for part in parts])
    key = accumulate, selections, device, len(totals), only_touched, launch.signatures(values + totals + lses)
    prepared = parts[0].rows.derive(key, lambda: _prepare_accumulate(parts, earlier, target, only_touched))
    earlier_narrow, earlier_fp32 = _by_dtype(earlier, narrow, device)
    target_narrow, target_fp32 = _by_dtype(target, narrow, device)
    prepared.start(
        lambda: _accumulate_traffic(parts, totals, lse is not None, only_touched),
        parts=_in_slots(values),
        part_lses=_in_slots(part_lses) if part_lses else None,
        earlier_narrow=earlier_narrow,
        earlier_fp32=earlier_fp32,
        target_narrow=target_narrow,
        target_fp32=target_fp32,
        lse=lse,
    )
