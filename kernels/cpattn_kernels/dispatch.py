"""Choosing a backend for a call."""

from __future__ import annotations

import warnings
from functools import lru_cache

import torch

from . import selfcheck
from .backends.cpu import Cpu
from .backends.cudnn import Cudnn
from .backends.flash_attn import FlashAttn2, FlashAttn3, FlashAttn4
from .backends.tiled import Tiled
from .backends.torch_flash import TorchFlash
from .backends.triton import Triton
from .backends.unfused import Unfused
from .kernel import Backend, Request

# In order of preference. Among GPU backends it follows their authors' published figures; none is measured here.
BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        FlashAttn3(),  # written for Hopper, and compiled ahead of time
        FlashAttn4(),  # written for Hopper and Blackwell; compiles each variant at first use
        Cudnn(),  # tuned for the same chips and needs nothing installed, but has only full and causal masks
        FlashAttn2(),  # the kernels of torch_flash, with more options
        TorchFlash(),  # written for Ampere; needs nothing installed
        Triton(),  # every option; after the vendors' kernels until it has been measured against them
        Cpu(),
        Unfused(),  # any head size and dtype, on tensor cores, but its scores pass through memory
        Tiled(),  # takes everything, in fp32 and many small launches
    )
}
_WARNED: set[torch.device] = set()


@lru_cache(maxsize=256)
def _failed_check(name: str, request: Request) -> str | None:
    failure = selfcheck.failure(BACKENDS[name], request)
    if failure is None:
        return None
    reason = f"it failed its check against the reference on {request.device}: {failure}"
    warnings.warn(f"cpattn dropped backend {name!r}: {reason}", RuntimeWarning, stacklevel=2)
    return reason


def refusal(name: str, request: Request, switched_off: str = "") -> str | None:
    """Why the named backend will not serve `request`, or `None` if it will."""
    backend = BACKENDS[name]
    if name in switched_off.split():
        return "an NVTE_*_ATTN variable switches it off"
    if reason := backend.refusal(request):
        return reason
    if lacking := request.features - backend.features:
        return f"it has no {', '.join(sorted(lacking))}"
    checked = request._replace(features=request.features & selfcheck.FEATURES)
    return _failed_check(name, checked) if backend.needs_check else None


@lru_cache(maxsize=256)
def choose(request: Request, forced: str | None = None, switched_off: str = "") -> Backend:
    """The first backend that can serve `request`."""
    if forced is not None:
        if forced not in BACKENDS:
            raise ValueError(f"backend={forced!r} is unknown; pass None or one of {', '.join(BACKENDS)}")
        if reason := refusal(forced, request):
            raise ValueError(f"backend={forced!r} cannot run this call: {reason}. Pass None to pick one that can.")
        return BACKENDS[forced]
    passed_over = []
    for name, backend in BACKENDS.items():
        interpreted = isinstance(backend, Triton) and request.device.type == "cpu"
        reason = "on the CPU it runs only when named" if interpreted else refusal(name, request, switched_off)
        if reason is not None:
            passed_over.append(f"{name}: {reason}")
            continue
        if isinstance(backend, Tiled | Unfused) and request.device.type != "cpu" and request.device not in _WARNED:
            _WARNED.add(request.device)
            message = f"cpattn is using its slow {name} backend on {request.device}. " + "; ".join(passed_over)
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return backend
    raise ValueError("no backend can run this call. " + "; ".join(passed_over))
