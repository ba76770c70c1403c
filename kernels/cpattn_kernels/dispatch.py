"""Choosing a backend for a call."""

from __future__ import annotations

import warnings
from functools import lru_cache

from . import selfcheck
from .backends.cpu import Cpu
from .backends.flash_attn import FlashAttn2, FlashAttn3, FlashAttn4
from .backends.tiled import Tiled
from .backends.torch_flash import TorchFlash
from .kernel import Backend, Request

# In order of preference. The order of the GPU backends follows their authors' published figures.
BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        FlashAttn3(),  # written for Hopper, and compiled ahead of time
        FlashAttn4(),  # written for Hopper and Blackwell; compiles each variant at first use
        FlashAttn2(),  # the kernels of torch_flash, with more options
        TorchFlash(),  # needs nothing installed
        Cpu(),
        Tiled(),  # takes everything, unfused
    )
}


@lru_cache(maxsize=256)
def _failed_check(name: str, request: Request) -> str | None:
    failure = selfcheck.failure(BACKENDS[name], request)
    if failure is None:
        return None
    reason = f"it failed its check against the reference on {request.device}: {failure}"
    warnings.warn(f"cpattn dropped backend {name!r}: {reason}", RuntimeWarning, stacklevel=2)
    return reason


def refusal(name: str, request: Request) -> str | None:
    """Why the named backend will not serve `request`, or `None` if it will."""
    backend = BACKENDS[name]
    reason = backend.refusal(request)
    if reason is None and backend.needs_check:
        return _failed_check(name, request._replace(features=frozenset()))
    return reason


@lru_cache(maxsize=256)
def choose(request: Request, forced: str | None = None) -> Backend:
    if forced is not None:
        if forced not in BACKENDS:
            raise ValueError(f"backend={forced!r} is unknown; pass None or one of {', '.join(BACKENDS)}")
        if reason := refusal(forced, request):
            raise ValueError(f"backend={forced!r} cannot run this call: {reason}. Pass None to pick one that can.")
        return BACKENDS[forced]
    passed_over = []
    for name, backend in BACKENDS.items():
        reason = refusal(name, request)
        if reason is not None:
            passed_over.append(f"{name}: {reason}")
            continue
        if isinstance(backend, Tiled) and request.device.type != "cpu":
            warnings.warn(
                f"cpattn is using its slow tiled backend on {request.device}. " + "; ".join(passed_over),
                RuntimeWarning,
                stacklevel=2,
            )
        return backend
    raise ValueError("no backend can run this call. " + "; ".join(passed_over))
