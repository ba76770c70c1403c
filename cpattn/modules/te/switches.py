"""TransformerEngine's environment variables."""

from __future__ import annotations

import os
from typing import NamedTuple

_BACKENDS = {
    "NVTE_FLASH_ATTN": "flash_attn_3 flash_attn_4 flash_attn_2 torch_flash",
    "NVTE_FLASH_ATTN_V2": "flash_attn_2 torch_flash",  # PyTorch's flash operator is a build of version 2
    "NVTE_FLASH_ATTN_V3": "flash_attn_3",
    "NVTE_FLASH_ATTN_V4": "flash_attn_4",
    "NVTE_FUSED_ATTN": "hopper cudnn cudnn_flex triton cpu",
    "NVTE_UNFUSED_ATTN": "unfused tiled",
}


class Switches(NamedTuple):
    backends_off: str  # their names, each followed by a space
    deterministic: bool
    fp8_backward: bool


def _is_off(name: str) -> bool:
    return os.environ.get(name) == "0"


def read() -> Switches:
    """They are read at each call, since TransformerEngine's users change them between calls."""
    return Switches(
        backends_off="".join([f"{backends} " for name, backends in _BACKENDS.items() if _is_off(name)]),
        deterministic=_is_off("NVTE_ALLOW_NONDETERMINISTIC_ALGO"),
        fp8_backward=not _is_off("NVTE_FP8_DPA_BWD"),
    )
