"""The interface of a strategy, the strategy of a single rank, and the form of rows on the wire."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from cpattn_kernels.kernel import Block, Grads, Kernel, Queries
from cpattn_kernels.merge import Running
from cpattn_kernels.rows import Rows


class Strategy(Protocol):
    """All tensors are this rank's rows, `[batch, rows, heads, dim]`."""

    def forward(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """`out` and `lse`."""

    def backward(self, kernel: Kernel, queries: Queries, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`dq`, `dk` and `dv`."""


@dataclass(frozen=True)
class Local:
    block: Block

    def forward(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        running = Running(q, v.shape[3])
        kernel.forward(q, k, v, self.block, running)
        return running.result()

    def backward(self, kernel: Kernel, queries: Queries, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grads = Grads.like(queries.q, k, v)
        kernel.backward(queries, k, v, self.block, grads)
        return grads.result()


def pack(rows: Rows, k: Tensor, v: Tensor) -> Tensor:
    """Rows of keys and values, or of their gradients, as one message `[rows, batch, heads, qk_dim + v_dim]`."""
    return torch.cat([rows.take(x).transpose(0, 1) for x in (k, v)], dim=3).contiguous()


def unpack(message: Tensor, qk_dim: int, rows: Rows | None = None) -> tuple[Tensor, Tensor]:
    both = message.transpose(0, 1) if rows is None else rows.take(message.transpose(0, 1))
    return both[..., :qk_dim], both[..., qk_dim:]


def foreign_gradients(
    kernel: Kernel, queries: Queries, keys: tuple[Tensor, Tensor], block: Block, grads: Grads, order: Rows
) -> Tensor:
    """Run backward on other ranks' keys, and pack their gradients in the kernel's dtype for the way back."""
    partial = Grads.like(queries.q, *keys)._replace(dq=grads.dq)
    kernel.backward(queries, *keys, block, partial)
    return pack(order, partial.dk.result(), partial.dv.result())


def add_returned(message: Tensor, rows: Rows, grads: Grads) -> None:
    if message.numel():
        dk, dv = unpack(message, grads.dk.shape[3])
        grads.dk.add(rows, dk)
        grads.dv.add(rows, dv)
