"""Checks of plain arguments, with errors that name the argument."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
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


def alike_floats(given: Mapping[str, Any], required: int) -> dict[str, torch.Tensor]:
    """Dense tensors of one device and dtype, as autocast casts them. After the `required` ones, `None` is left out."""
    tensors = {name: x for number, (name, x) in enumerate(given.items()) if x is not None or number < required}
    first = next(iter(given))
    for name, x in tensors.items():
        local_tensor(name, x)
        if x.is_nested or x.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor; pass a jagged one's values(), and a Mask with documents")
        if x.dtype not in DTYPES:
            raise TypeError(f"{name} has dtype {x.dtype}; use float64, float32, bfloat16 or float16")
        if x.device != tensors[first].device:
            raise ValueError(f"{name} is on {x.device} but {first} is on {tensors[first].device}; move one of them")
    device = tensors[first].device
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        low = torch.get_autocast_dtype(device.type)
        tensors = {name: x if x.dtype == torch.float64 else x.to(low) for name, x in tensors.items()}
    for name, x in tensors.items():
        if x.dtype != tensors[first].dtype:
            raise TypeError(f"{first} and {name} must have one dtype, got {tensors[first].dtype} and {x.dtype}")
    return tensors


def axes(named: Mapping[str, tuple[Any, str]]) -> dict[str, int]:
    """The size of each axis. Each tensor comes with the names of its axes, as in `"batch, tokens"`."""
    sizes: dict[str, int] = {}
    for name, (x, listed) in named.items():
        names = listed.split(", ")
        found = list(zip(names, x.shape, strict=False))
        if x.ndim != len(names) or any(sizes.get(axis, size) != size for axis, size in found):
            known = ", ".join([f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in names])
            raise ValueError(f"{name} must be [{known}], got {tuple(x.shape)}")
        sizes.update(found)
    return sizes


def keywords(function: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise TypeError(f"{function} has no keyword {name!r}; it takes {', '.join(known)}")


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
