"""What kind of GPU a tensor is on."""

from __future__ import annotations

import torch


def capability(device: torch.device) -> int | None:
    """The major compute capability of an NVIDIA GPU, or `None` for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return torch.cuda.get_device_capability(device)[0]


def refusal(device: torch.device, dtype: torch.dtype, capabilities: range) -> str | None:
    """Why a vendor's half-precision kernel for these capabilities cannot run here."""
    major = capability(device)
    if major is None:
        return "it needs tensors on an NVIDIA GPU"
    if major not in capabilities:
        return f"it does not run on compute capability {major}"
    return None if dtype in (torch.float16, torch.bfloat16) else f"it needs bfloat16 or float16, not {dtype}"
