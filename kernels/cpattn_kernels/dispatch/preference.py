"""The backends, and the order in which they are preferred where `cpattn tune` has measured nothing.

The order follows published speeds, which docs/backends.md lists. Our own kernels have none, so `triton` comes after
every vendor's kernel that suits the work, and `hopper` counts only once the tuner has passed and ranked it.
"""

from __future__ import annotations

from ..backends.cpu import Cpu
from ..backends.cudnn import Cudnn
from ..backends.cudnn_flex import CudnnFlex
from ..backends.flash_attn import FlashAttn2, FlashAttn3
from ..backends.flash_attn_4 import FlashAttn4
from ..backends.hopper import Hopper
from ..backends.tiled import Tiled
from ..backends.torch_flash import TorchFlash
from ..backends.triton import Triton
from ..backends.unfused import Unfused
from ..kernel import Backend, Request
from ..runtime import gpu

BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        FlashAttn3(),  # written for Hopper, and compiled ahead of time
        FlashAttn4(),  # written for Hopper and Blackwell; compiles each variant at first use
        Hopper(),  # ours
        Cudnn(),  # tuned for the same chips and needs nothing installed, but has only full and causal masks
        CudnnFlex(),  # likewise tuned, and takes any mask; each new mask costs a host sync
        FlashAttn2(),  # the kernels of torch_flash, with more options
        TorchFlash(),  # written for Ampere; needs nothing installed
        Triton(),  # ours, with every option
        Cpu(),
        Unfused(),  # any head size and dtype, on tensor cores, but its scores pass through memory
        Tiled(),  # takes everything, in fp32 and many small launches
    )
}

# Those that are written for an architecture: first for plain segments, and then for irregular masks.
_NATIVE = {
    gpu.HOPPER: (
        ("flash_attn_3", "flash_attn_4", "hopper", "cudnn", "cudnn_flex"),
        ("cudnn_flex", "hopper", "flash_attn_3", "flash_attn_4"),
    ),
    gpu.BLACKWELL: (
        ("flash_attn_4", "cudnn", "cudnn_flex"),
        ("cudnn_flex", "flash_attn_4"),
    ),
}


def native(request: Request) -> tuple[str, ...]:
    """The backends that are written for the device, the fastest at this kind of work first."""
    for_segments, for_irregular_masks = _NATIVE.get(gpu.capability(request.device) or 0, ((), ()))
    return for_irregular_masks if request.work == "irregular" else for_segments


def suits(name: str, request: Request) -> bool:
    """On a staircase, a flash operator needs a call for nearly every step."""
    return not (request.is_staircase and BACKENDS[name].gathers_keys)


def order(request: Request, timed: list[str]) -> list[str]:
    """The names of all backends. Those that were `timed` on this kind of work come first, in that order."""
    names = list(dict.fromkeys([*timed, *native(request), *BACKENDS]))
    unsuited = [name for name in names if not suits(name, request)]
    names = [name for name in names if name not in unsuited]
    place = names.index("triton") + 1
    return [*names[:place], *unsuited, *names[place:]]
