"""Keys and values, or their gradients, in the form in which they travel.

On the wire a tensor is `[rows, batch, heads, dim]` and contiguous, so that each peer's rows are one piece of
memory. With one batch row that is the layout of a contiguous input, which is then sent without a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cpattn_kernels import row_ops
from cpattn_kernels.accumulators import GradAccumulator
from cpattn_kernels.kernel import Block, Grads, Kernel, Queries
from cpattn_kernels.rows import Rows


class KeyValue(NamedTuple):
    """Each is `[batch, rows, heads, dim]`."""

    k: Tensor
    v: Tensor

    def rows(self, start: int, stop: int) -> KeyValue:
        return KeyValue(self.k[:, start:stop], self.v[:, start:stop])


def on_wire(x: Tensor) -> Tensor:
    return x.transpose(0, 1)


def can_travel(x: Tensor) -> bool:
    """Whether `x` already has the layout of the wire."""
    return on_wire(x).is_contiguous()


class RoundBuffers:
    """Memory in the layout of the wire, which the rounds of one call take in turn.

    A tensor that NCCL has used goes back to PyTorch's allocator only when the GPU is done with it, and the
    host runs many rounds ahead. New tensors for each round would therefore pile up.

    Args:
        like: Gives the shapes, but for the rows.
        rows: How many each round needs.
        turns: How many rounds use their buffers at the same time.
    """

    def __init__(self, like: KeyValue, dtype: torch.dtype, rows: Sequence[int], turns: int) -> None:
        self._like = like
        self._dtype = dtype
        self._rows = rows
        self._turns = turns
        self._memory: dict[tuple[int, int], Tensor] = {}

    def _take_one(self, number: int, field: int) -> Tensor:
        """The buffer of round `number` for one field of `KeyValue`."""
        turn = number % self._turns
        if (turn, field) not in self._memory:
            like = self._like[field]
            shape = max(self._rows[turn :: self._turns]), like.shape[0], *like.shape[2:]
            self._memory[turn, field] = like.new_empty(shape, dtype=self._dtype)
        return on_wire(self._memory[turn, field][: self._rows[number]])

    def take(self, number: int) -> KeyValue:
        return KeyValue(self._take_one(number, 0), self._take_one(number, 1))


def select(rows: Rows, pair: KeyValue, spare: RoundBuffers, number: int, to_send: bool = False) -> KeyValue:
    """Some rows of `pair`: views where those will do, and else a copy in the spare buffers of round `number`."""
    if rows.is_one_run:
        views = KeyValue(rows.take(pair.k), rows.take(pair.v))
        if not to_send or (can_travel(views.k) and can_travel(views.v)):
            return views
    copies = spare.take(number)
    row_ops.take_into(rows, pair, copies)
    return copies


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


def add_returned(returned: KeyValue, rows: Rows, grads: Grads) -> None:
    """Add the gradients that other ranks have sent back. Their memory is in use until `flush_returned`."""
    if returned.k.numel():
        grads.dk.add(rows, returned.k, borrowed=True)
        grads.dv.add(rows, returned.v, borrowed=True)


def flush_returned(grads: Grads) -> None:
    grads.dk.flush()
    grads.dv.flush()
