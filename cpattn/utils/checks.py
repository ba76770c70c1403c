"""Checks of plain arguments, with errors that name the argument."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from cpattn_kernels.indexing.ranges import Ints

from . import torch_state

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def integer(name: str, value: Any, least: int) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def integers(name: str, value: Any, ndim: int = 1) -> Ints:
    """A list or tensor of integers as an array. A tensor on a GPU is read once, here."""
    try:
        array = np.asarray(value.tolist() if isinstance(value, torch.Tensor) else value)
    except ValueError:
        raise ValueError(f"{name} must have rows of equal length") from None
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {array.dtype} values")
    if array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} dimension{'s' * (ndim > 1)}, got shape {array.shape}")
    return array.astype(np.int64)


def instance(name: str, value: Any, kind: type, hint: str = "") -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}. {hint}".strip())


def local_tensor(name: str, x: Any) -> None:
    if type(x) is torch.Tensor:
        return
    instance(name, x, torch.Tensor)
    if hasattr(x, "device_mesh"):  # importing DTensor would take a second
        raise TypeError(f"{name} is a DTensor, but cpattn works on this rank's own tensors; pass {name}.to_local()")


def plain_autograd(operation: str, tensors: Iterable[torch.Tensor | None]) -> None:
    """Refuse the ways of differentiating that do not go through an ordinary backward pass."""
    if not torch_state.may_be_transformed():
        return
    given = [x for x in tensors if x is not None]
    if any(map(torch_state.may_have_tangent, given)):
        raise NotImplementedError(
            f"{operation} has no forward-mode derivative, which torch.func.jvp, jacfwd and forward_ad need. "
            "Use backward() or torch.autograd.grad; cpattn.reference_attention has every derivative, unsharded."
        )
    if any(map(torch_state.is_tracked_by_functorch, given)):
        raise NotImplementedError(
            f"{operation} cannot be differentiated by torch.func.grad, vjp or jacrev. "
            "Use backward() or torch.autograd.grad."
        )


def one_of(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    return value
