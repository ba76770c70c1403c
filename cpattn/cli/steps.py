"""One forward and backward step, as the commands run it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .workload import Workload

Step = Callable[[], object]


def random_inputs(load: Workload, device: torch.device, rows: int, heads: int, kv_heads: int) -> list[Tensor]:
    """`q`, `k`, `v` and the gradient of `out`, each `[batch, rows, heads, dim]`."""
    shapes = [(load.batch, rows, count, load.dim) for count in (heads, kv_heads, kv_heads, heads)]
    return [torch.randn(shape, dtype=load.dtype, device=device) for shape in shapes]


def differentiate(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
    """`out`, `dq`, `dk` and `dv`."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, dout)
