"""Keys and values, or their gradients, in the form in which they travel.

On the wire a tensor is `[rows, batch, heads, dim]` and contiguous, so that each peer's rows are one piece of memory.
Where rows are copied anyway, a row's key and value lie side by side, and `dim` is the sum of their head sizes.
Between few peers they travel apart. With one batch row, a contiguous input is then sent without a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from cpattn_kernels.accumulators import GradAccumulator
from cpattn_kernels.indexing.ranges import cdiv
from cpattn_kernels.indexing.rows import RowMap, Rows
from cpattn_kernels.kernel import Block, Grads, Kernel, Queries

_ALIGNMENT = 128  # elements, for values that follow their keys in one allocation


class KeyValue(NamedTuple):
    """Each is `[batch, rows, heads, dim]`."""

    k: Tensor
    v: Tensor

    def take(self, rows: Rows) -> KeyValue:
        return KeyValue(rows.take(self.k), rows.take(self.v))


def on_wire(x: Tensor) -> Tensor:
    return x.transpose(0, 1)


def can_travel(x: Tensor) -> bool:
    """Whether `x` already has the layout of the wire."""
    return on_wire(x).is_contiguous()


def side_by_side(message: Tensor, dims: Sequence[int]) -> list[Tensor]:
    """Views `[batch, rows, heads, dim]` of the tensors whose head sizes add up to that of the contiguous `message`."""
    rows, batch, heads, width = message.shape
    strides = heads * width, batch * heads * width, width, 1
    starts = accumulate(dims, initial=message.storage_offset())
    return [message.as_strided((batch, rows, heads, dim), strides, at) for dim, at in zip(dims, starts, strict=False)]


def sides(message: Tensor, qk_dim: int) -> KeyValue:
    """The keys and the values that lie side by side in `message`."""
    return KeyValue(*side_by_side(message, (qk_dim, message.shape[3] - qk_dim)))


class Buffer(NamedTuple):
    pair: KeyValue
    dense: tuple[Tensor, ...]  # the same memory in the layout of the wire: one tensor, or keys and values apart

    @staticmethod
    def of(pair: KeyValue) -> Buffer:
        """For tensors that can travel."""
        return Buffer(pair, (on_wire(pair.k), on_wire(pair.v)))


class Buffers:
    """Memory in the layout of the wire, which the phases of one call take in turn.

    A tensor that NCCL has used goes back to PyTorch's allocator only when the GPU is done with it, and the
    host runs many phases ahead. New tensors for each phase would therefore pile up.

    Args:
        like: Gives the shapes, but for the rows.
        most_rows: For each turn, the most that it needs.
    """

    def __init__(self, like: KeyValue, dtype: torch.dtype, most_rows: Sequence[int]) -> None:
        self._like = like
        self._dtype = dtype
        self._most_rows = most_rows
        self._memory: dict[int, Tensor] = {}

    def take(self, number: int, rows: int, together: bool = False) -> Buffer:
        """The buffer whose turn it is at this number. `together` lays keys and values side by side."""
        batch, _, heads, qk_dim = self._like.k.shape
        v_dim, turn = self._like.v.shape[3], number % len(self._most_rows)
        memory = self._memory.get(turn)
        if memory is None:
            size = self._most_rows[turn] * batch * heads * (qk_dim + v_dim) + _ALIGNMENT
            memory = self._memory[turn] = torch.empty(size, dtype=self._dtype, device=self._like.k.device)

        def dense(dim: int, offset: int) -> Tensor:
            return memory.as_strided((rows, batch, heads, dim), (batch * heads * dim, heads * dim, dim, 1), offset)

        if together:
            both = dense(qk_dim + v_dim, 0)
            return Buffer(sides(both, qk_dim), (both,))
        k, v = dense(qk_dim, 0), dense(v_dim, cdiv(rows * batch * heads * qk_dim, _ALIGNMENT) * _ALIGNMENT)
        return Buffer(KeyValue(on_wire(k), on_wire(v)), (k, v))


def foreign_gradients(
    kernel: Kernel,
    queries: Queries,
    keys: KeyValue,
    block: Block,
    dq: GradAccumulator,
    spare: Callable[[], KeyValue],
) -> KeyValue:
    """Run backward on other ranks' keys. Their gradients have the inputs' dtype, and may lie in `spare`."""
    dtype, device = queries.q.dtype, queries.q.device
    dk = GradAccumulator(keys.k.shape, dtype, device, one_call=True, allocate=lambda: spare().k)
    dv = GradAccumulator(keys.v.shape, dtype, device, one_call=True, allocate=lambda: spare().v)
    kernel.backward(queries, keys.k, keys.v, block, Grads(dq, dk, dv))
    return KeyValue(dk.strided_result(), dv.strided_result())


def add_returned(returned: KeyValue, row_map: RowMap, grads: Grads) -> None:
    """Add the gradients that other ranks have sent back. Their memory is in use until `flush_returned`."""
    if returned.k.numel():
        grads.dk.add_from(row_map, returned.k)
        grads.dv.add_from(row_map, returned.v)


def flush_returned(grads: Grads) -> None:
    grads.dk.flush()
    grads.dv.flush()
