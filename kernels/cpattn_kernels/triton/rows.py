# mypy: ignore-errors
"""The kernels that move rows: `copy`, and `accumulate` for sums, merges and casts.

A cell is one head of one row. A program takes `BLOCK_CELLS` consecutive cells.
A flat row number is `batch * rows + row`. Tensors come apart from their strides, which a prepared launch keeps.

`copy` goes by the rows that it reads, so that a row with several destinations is read once. Its table has:

    a pair for each such row    its flat number, and where in the table its destinations begin
    one more pair               for the end of the last row's
    destinations                flat rows of the target

`accumulate` goes by the rows of the total, so that it needs no atomics and is deterministic. Each part
has a table that says which of its rows go to each row of the total:

    low, high       the flat rows of the total that the part lies within
    part_rows       the size of the part's tensor along axis 1
    first_source    `high - low + 1` offsets into `sources`, one for each row of the total and one for the end
    sources         flat rows of the part
"""

import triton
import triton.language as tl

from .blocks import HIDDEN, finite, reveal

_HEADER = tl.constexpr(3)


@triton.jit
def _cells(cells, heads, BLOCK_CELLS: tl.constexpr):
    """This program's cells, their flat rows and heads, and which of them exist."""
    first = tl.program_id(0).to(tl.int64) * BLOCK_CELLS
    cell = first + tl.arange(0, BLOCK_CELLS)
    in_row = (first % heads).to(tl.int32) + tl.arange(0, BLOCK_CELLS)  # 64-bit division is slow
    return cell, (first // heads).to(tl.int32) + in_row // heads, in_row % heads, cell < cells


@triton.jit
def _scalar_addresses(pointer, x, flat_row, rows, head):
    """Of cells in a tensor with the strides `x`, whose last axis has size 1."""
    row_offset = _offset(flat_row // rows, reveal(x.batch_stride)) + _offset(flat_row % rows, reveal(x.row_stride))
    return pointer + row_offset + _offset(head, reveal(x.head_stride))


@triton.jit
def _offset(index, stride):
    return index.to(tl.int64) if stride is None else index.to(tl.int64) * stride


@triton.jit
def _addresses(pointer, x, flat_row, rows, head, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """`[cells, BLOCK_D]`."""
    if DIM == 1:
        first = _scalar_addresses(pointer, x, flat_row, rows, head)
    else:
        row_offset = _offset(flat_row // rows, x.batch_stride) + _offset(flat_row % rows, x.row_stride)
        first = pointer + row_offset + _offset(head, x.head_stride)
    return first[:, None] + _offset(tl.arange(0, BLOCK_D), x.column_stride)[None, :]


@triton.jit
def _with_columns(wanted, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    return wanted[:, None] & (tl.arange(0, BLOCK_D) < DIM)[None, :]


@triton.jit(do_not_specialize=["cells", "heads", "rows", "target_rows"])
def copy(
    table,
    tensors,
    tensor_strides,
    targets,
    target_strides,
    cells,
    heads,
    rows,
    target_rows,
    DIMS: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """See `row_ops.copy`."""
    _, entry, head, exists = _cells(cells, heads, BLOCK_CELLS)
    pair = table + 2 * entry.to(tl.int64)
    source_row = tl.load(pair, exists, 0)
    begin = tl.load(pair + 1, exists, 0)
    end = tl.load(pair + 3, exists, 0)
    repeats = tl.max(end - begin).to(tl.int32)
    for i in tl.static_range(len(DIMS)):
        if DIMS[i] == 1:
            scalars = tl.load(_scalar_addresses(tensors[i], tensor_strides[i], source_row, rows, head), exists)
            for repeat in range(repeats):
                present = begin + repeat < end
                target_row = tl.load(table + begin + repeat, present, 0)
                place = _scalar_addresses(targets[i], target_strides[i], target_row, target_rows, head)
                tl.store(place, scalars, present)
        else:
            source = _addresses(tensors[i], tensor_strides[i], source_row, rows, head, DIMS[i], BLOCK_D)
            values = tl.load(source, _with_columns(exists, DIMS[i], BLOCK_D))
            for repeat in range(repeats):
                present = begin + repeat < end
                target_row = tl.load(table + begin + repeat, present, 0)
                target = _addresses(targets[i], target_strides[i], target_row, target_rows, head, DIMS[i], BLOCK_D)
                tl.store(target, values, _with_columns(present, DIMS[i], BLOCK_D))


@triton.jit
def _merge(total, row_max, row_sum, values, lse):
    """One more term of `sum(values * exp(lse))`, kept relative to the largest `lse` so far."""
    new_max = tl.maximum(row_max, lse)
    rescale = tl.exp(row_max - finite(new_max))
    weight = tl.exp(lse - finite(new_max))
    return total * rescale[:, None] + values * weight[:, None], new_max, row_sum * rescale + weight


@triton.jit(do_not_specialize=["part_count", "cells", "heads", "rows"])
def accumulate(
    tables,
    parts,
    part_strides,
    part_lses,
    part_lse_strides,
    part_count,
    earlier_narrow,
    earlier_fp32,
    earlier,
    target_narrow,
    target_fp32,
    target,
    lse,
    only_touched,
    cells,
    heads,
    rows,
    SLOTS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """See `row_ops.accumulate`."""
    cell, row, head, exists = _cells(cells, heads, BLOCK_CELLS)
    total = tl.zeros([BLOCK_CELLS, BLOCK_D], tl.float32)
    row_max = tl.full([BLOCK_CELLS], HIDDEN, tl.float32)
    row_sum = tl.zeros([BLOCK_CELLS], tl.float32)
    touched = tl.zeros([BLOCK_CELLS], tl.int1)

    for slot in tl.static_range(SLOTS):
        if slot < part_count:
            table = tables[slot]
            low, high, part_rows = tl.load(table), tl.load(table + 1), tl.load(table + 2)
            first_source = table + _HEADER
            sources = first_source + (high - low + 1)
            inside = exists & (low <= row) & (row < high)
            begin = tl.load(first_source + (row - low), inside, 0)
            end = tl.load(first_source + (row - low) + 1, inside, 0)
            touched |= begin < end
            for repeat in range(tl.max(end - begin).to(tl.int32)):
                present = begin + repeat < end
                source = tl.load(sources + begin + repeat, present, 0)
                place = _addresses(parts[slot], part_strides[slot], source, part_rows, head, DIM, BLOCK_D)
                values = tl.load(place, _with_columns(present, DIM, BLOCK_D), 0.0).to(tl.float32)
                if lse is None:
                    total += values
                else:
                    lse_place = _scalar_addresses(part_lses[slot], part_lse_strides[slot], source, part_rows, head)
                    part_lse = tl.load(lse_place, present, HIDDEN)
                    total, row_max, row_sum = _merge(total, row_max, row_sum, values, part_lse)

    visited = touched if only_touched else exists
    wanted = _with_columns(visited, DIM, BLOCK_D)
    if earlier.is_narrow | earlier.is_fp32:
        if earlier.is_narrow:
            narrow = _addresses(earlier_narrow, earlier.strides, row, rows, head, DIM, BLOCK_D)
            before = tl.load(narrow, wanted, 0.0).to(tl.float32)
        else:
            before = tl.load(_addresses(earlier_fp32, earlier.strides, row, rows, head, DIM, BLOCK_D), wanted, 0.0)
        if lse is None:
            total += before
        else:
            total, row_max, row_sum = _merge(total, row_max, row_sum, before, tl.load(lse + cell, visited, HIDDEN))

    if lse is not None:
        divisor = tl.where(row_sum == 0, 1.0, row_sum)
        total *= (1 / divisor)[:, None]
        tl.debug_barrier()  # several threads have read each `lse` that one of them now overwrites
        tl.store(lse + cell, row_max + tl.log(divisor), visited)
    if target.is_narrow:
        place = _addresses(target_narrow, target.strides, row, rows, head, DIM, BLOCK_D)
        tl.store(place, total.to(target_narrow.dtype.element_ty), wanted)
    else:
        tl.store(_addresses(target_fp32, target.strides, row, rows, head, DIM, BLOCK_D), total, wanted)
