"""Between ranks that each have data of their own: sharing a description, and then moving rows by it."""

from __future__ import annotations

import pickle
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Ints
from cpattn_kernels.runtime.uploads import upload

from ..planning.hardware.machine import Cluster
from ..utils.torch_state import untraced
from . import agreement, comm
from .context import ContextParallel, group_spec_of
from .routing import Route

T = TypeVar("T")
_FIRST_BYTES = 1024  # a longer value takes a second message
_SIZE_BYTES = 8


def _gathered(groups: list[comm.Group], content: bytes, size: int, device: torch.device) -> np.ndarray:
    own = np.frombuffer(content[:size].ljust(size), dtype=np.uint8).copy()
    return comm.gather(groups, upload(own[None], device), is_poll=True).cpu().numpy()


def share(cp: ContextParallel, what: str, value: T, device: torch.device) -> list[T]:
    """Each rank's small value. The host waits for it. Ranks that share something else than `what` get an error."""
    if cp.size == 1:
        return [value]
    pickled = pickle.dumps((what, value))
    content = len(pickled).to_bytes(_SIZE_BYTES, "little") + pickled
    with group_spec_of(cp).calling(device, f"sharing {what}", dict) as groups:
        rows = _gathered(groups, content, _FIRST_BYTES, device)
        longest = _SIZE_BYTES + int(rows[:, :_SIZE_BYTES].copy().view("<i8").max())
        if longest > _FIRST_BYTES:
            rows = _gathered(groups, content, longest, device)
    topics, values = zip(*(pickle.loads(row[_SIZE_BYTES:].tobytes()) for row in rows), strict=True)
    if len(set(topics)) > 1:
        raise agreement.DisagreementError(
            f"some ranks share {' and others '.join(sorted(set(topics)))}; all must make the same calls of the model"
        )
    return list(values)


def of_first_rank(cp: ContextParallel, what: str, value: T, device: torch.device) -> T:
    """As `share`, but only rank 0's value counts."""
    shared: list[Any] = share(cp, what, value if cp.rank == 0 else None, device)
    return value if cp.rank == 0 else shared[0]


def cluster_of(cp: ContextParallel, device: torch.device) -> Cluster | None:
    """Where the ranks of one process group run, once they have shared something. `None` for a lone rank."""
    return None if cp.size == 1 else group_spec_of(cp).groups()[-1].known_cluster(device.type)


class Exchange:
    """Run `i` of `lengths[i]` rows goes from rank `holder[i]` to rank `target[i]`, or back. Both are differentiable.

    Each rank has its runs in that order. All ranks must make the same moves, and their backward passes too.
    """

    def __init__(self, cp: ContextParallel, holder: Ints, target: Ints, lengths: Ints, device: torch.device) -> None:
        self._cp = cp
        self._holder, self._target, self._lengths = holder, target, lengths
        self._device = device

    def _route(self, holder: Ints, target: Ints) -> Route:
        sizes = [group.size for group in group_spec_of(self._cp).groups()]
        return Route(sizes, self._cp.rank, holder, target, self._device, self._lengths)

    @cached_property
    def _there(self) -> Route:
        return self._route(self._holder, self._target)

    @cached_property
    def _back(self) -> Route:
        return self._route(self._target, self._holder)

    def moved(self, rows: Tensor, is_back: bool, has_gradient: bool) -> Tensor:
        """Outside of autograd."""

        def fields() -> agreement.Fields:
            return {"dtype": str(rows.dtype), "the other axes": rows.shape[1:], "requires_grad": has_gradient}

        operation = f"moving rows {'back to' if is_back else 'away from'} their batch"
        with group_spec_of(self._cp).calling(rows.device, operation, fields) as groups:
            moved = (self._back if is_back else self._there).move(groups, rows)
        return rows.clone() if moved is rows else moved

    @untraced
    def move(self, rows: Tensor, *, back: bool = False) -> Tensor:
        if self._cp.size == 1:
            return rows
        return _Move.apply(rows, self, back, rows.requires_grad and torch.is_grad_enabled())


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: Exchange, is_back: bool, has_gradient: bool) -> Tensor:
        ctx.exchange, ctx.is_back = exchange, is_back
        return exchange.moved(rows, is_back, has_gradient)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.exchange.moved(grad, not ctx.is_back, has_gradient=False), None, None, None
