"""Whether Triton can run, and starting a kernel."""

from __future__ import annotations

import importlib
import os
from contextlib import nullcontext
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from .. import gpu


@cache
def _installed() -> bool:
    return find_spec("triton") is not None


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    major = gpu.capability(device)
    if major is None and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return "it needs tensors on an NVIDIA GPU, or on the CPU with TRITON_INTERPRET=1"
    if major is not None and major < 8:
        return f"it does not run on compute capability {major}"
    if dtype == torch.float64:
        return "it has no float64"
    if major is None and dtype == torch.bfloat16 and not interpreter_is_mended:
        return "Triton's interpreter computes wrongly in bfloat16"
    return None if _installed() else "triton is not installed"


interpreter_is_mended = False  # the tests correct its bf16 and FP8 arithmetic, and then set this


def has_fp8(device: torch.device) -> bool:
    major = gpu.capability(device)
    return interpreter_is_mended if major is None else major >= 9


def kernel(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def start(module: str, name: str, programs: int, first: Tensor, *arguments: Any, **keywords: Any) -> None:
    with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
        kernel(module, name)[(programs,)](first, *arguments, **keywords)
