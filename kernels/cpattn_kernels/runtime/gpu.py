"""What kind of GPU a tensor is on, and what its stream is doing."""

from __future__ import annotations

from functools import cache

import torch

HOPPER, BLACKWELL = 9, 10
_H100_MULTIPROCESSORS = 132


@cache
def capability(device: torch.device) -> int | None:
    """The major compute capability of an NVIDIA GPU, or `None` for any other device.

    The meta device counts as an H100: `cpattn bench --overhead` counts that chip's launches on it.
    """
    if device.type == "meta":
        return HOPPER
    if device.type != "cuda" or torch.version.hip:
        return None
    return torch.cuda.get_device_capability(device)[0]


def is_amd(device: torch.device) -> bool:
    """ROCm's builds of PyTorch call their devices `cuda` too."""
    return device.type == "cuda" and bool(torch.version.hip)


@cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _H100_MULTIPROCESSORS if device.type == "meta" else 1
    return torch.cuda.get_device_properties(device).multi_processor_count


def is_capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded in a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refusal(device: torch.device, dtype: torch.dtype, capabilities: range) -> str | None:
    """Why a half-precision kernel for these capabilities cannot run here."""
    major = capability(device)
    if major is None:
        return "it needs tensors on an NVIDIA GPU"
    if major not in capabilities:
        return f"it does not run on compute capability {major}"
    if dtype not in (torch.float16, torch.bfloat16):
        return f"it needs bfloat16 or float16, not {dtype}"
    return None
