"""Whether Triton can run, and starting a kernel. This module does not import Triton until a kernel starts."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import gpu

_OPTIONS = {"enable_fp_fusion": True}  # from Triton 3.10 on, multiply and add are fused only on request
_ALIGNMENT = 64  # bytes; Triton asks for 16


class Launch(NamedTuple):
    kernel: str  # its path in `cpattn_kernels`
    programs: int
    arguments: dict[str, Any]
    traffic: Callable[[], int] | None  # the bytes that it reads and writes; `None` for attention itself
    prepared: Prepared | None = None


class Deferred(NamedTuple):
    """An argument that only Triton can make. It is made when the kernel starts."""

    maker: str  # the path of a function in `cpattn_kernels`
    source: Any


_RECORDED: ContextVar[list[Launch] | None] = ContextVar("recorded launches", default=None)


@cache
def is_installed() -> bool:
    return find_spec("triton") is not None


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    major = gpu.capability(device)
    is_on_gpu = major is not None or gpu.is_amd(device)
    if not is_on_gpu and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return "it needs tensors on an NVIDIA or AMD GPU, or on the CPU with TRITON_INTERPRET=1"
    if major is not None and major < 8:
        return f"it does not run on compute capability {major}"
    if dtype == torch.float64:
        return "it has no float64"
    if not is_on_gpu and dtype == torch.bfloat16:
        return "Triton's interpreter computes wrongly in bfloat16"
    if device.type != "meta" and not is_installed():
        return "triton is not installed"
    return None


def has_fp8(device: torch.device) -> bool:
    """Triton's interpreter has FP8 types too, but computes wrongly in them. An MI300's have other formats."""
    return (gpu.capability(device) or 0) >= gpu.HOPPER


@cache
def find(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"cpattn_kernels.{module}"), name)


def constants(record: tuple[Any, ...]) -> Deferred:
    """A record of values that a kernel is compiled for."""
    return Deferred("triton.blocks.constants", record)


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collect the launches in a list instead of starting them, to count or to compile them."""
    launches: list[Launch] = []
    token = _RECORDED.set(launches)
    try:
        yield launches
    finally:
        _RECORDED.reset(token)


def _submit(launch: Launch, device: torch.device) -> None:
    if (recorded := _RECORDED.get()) is not None:
        recorded.append(launch)
    elif device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            run(launch)
    else:
        run(launch)


def start(
    kernel: str, programs: int, device: torch.device, /, traffic: Callable[[], int] | None = None, **arguments: Any
) -> None:
    _submit(Launch(kernel, programs, arguments | _OPTIONS, traffic), device)


def signatures(tensors: Iterable[Tensor]) -> tuple[Any, ...]:
    """All that a `Prepared` launch may depend on. Triton compiles for a tensor's dtype and its address's alignment."""
    return tuple([(x.shape, x.stride(), x.dtype, x.data_ptr() % _ALIGNMENT) for x in tensors])


class Prepared:
    """A launch with all its arguments but the tensors that change, which must keep their `signatures`.

    Triton takes longer to find a launch's compiled kernel than a small kernel takes to run. Here it looks once.
    """

    def __init__(self, kernel: str, programs: int, device: torch.device, /, **arguments: Any) -> None:
        self._kernel = kernel
        self._programs = programs
        self._device = device
        self._arguments = arguments | _OPTIONS
        self.compiled: Callable[..., None] | None = None

    def start(self, traffic: Callable[[], int], **tensors: Any) -> None:
        _submit(Launch(self._kernel, self._programs, self._arguments | tensors, traffic, self), self._device)


def arguments_of(launch: Launch) -> dict[str, Any]:
    return {name: find(x.maker)(x.source) if type(x) is Deferred else x for name, x in launch.arguments.items()}


def run(launch: Launch) -> None:
    kernel, arguments, prepared = find(launch.kernel), arguments_of(launch), launch.prepared
    if prepared is not None and prepared.compiled is not None:
        prepared.compiled(*[arguments[name] for name in kernel.arg_names])
        return
    compiled = kernel[(launch.programs,)](**arguments)
    # The interpreter compiles nothing. For AMD's GPUs, Triton also compiles for the size of a tensor's storage.
    if prepared is not None and compiled is not None and torch.version.hip is None:
        prepared.compiled = compiled[(launch.programs, 1, 1)]
