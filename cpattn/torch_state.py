"""Questions to PyTorch that only its private interfaces answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the wrapper that serves `torch.func`, for where `observes_operators` is false."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def observes_operators(tensors: Iterable[Tensor | None]) -> bool:
    """Whether a compiler, a tracer, a dispatch mode or a tensor subclass would see an operator on these tensors."""
    if torch.compiler.is_compiling():
        return True
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return True
    if torch._C._get_tracing_state() is not None:
        return True
    for x in tensors:  # noqa: SIM110 (a generator would cost more than the test)
        if x is not None and (type(x) not in _PLAIN_TENSORS or x.is_meta):
            return True
    return False
