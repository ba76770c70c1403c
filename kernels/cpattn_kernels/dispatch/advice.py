"""What to tell a job that runs on a much slower kernel than it could: one warning, and the cure."""

from __future__ import annotations

import os
import warnings

from ..backends.package import FromPackage
from ..kernel import Request
from . import preference
from .preference import BACKENDS

_NOT_FUSED = ("unfused", "tiled")
_IN_THE_GPU_EXTRA = ("flash_attn_4", "cudnn_flex")
_WARNED: set[str] = set()  # the causes


def _package(name: str) -> FromPackage:
    backend = BACKENDS[name]
    assert isinstance(backend, FromPackage)
    return backend


def _missing_package(request: Request, switched_off: str) -> str | None:
    """Why a backend of the `gpu` extra cannot run, if the installation is all that it lacks."""
    for name in preference.native(request):
        if name not in _IN_THE_GPU_EXTRA or name in switched_off.split() or not preference.suits(name, request):
            continue
        package = _package(name)
        if request.features <= package.features and package.misfit(request) is None and (reason := package.missing()):
            return reason
    return None


def _how_to_install() -> str:
    requirements = " ".join(f"'{each.distribution}{each.versions}'" for each in map(_package, _IN_THE_GPU_EXTRA))
    return f'Run `pip install ".[gpu]"` in cpattn\'s clone, or `pip install --upgrade {requirements}`.'


def cure_for(name: str, reason: str) -> str:
    """For a backend that was named, and has refused a call for `reason`."""
    if name in _IN_THE_GPU_EXTRA and reason == _package(name).missing():
        return _how_to_install()
    return "Pass None to pick one that can."


def _warn_once(cause: str, message: str) -> None:
    if cause not in _WARNED:
        _WARNED.add(cause)
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def warn_if_slow(request: Request, chosen: str, switched_off: str, passed_over: list[str]) -> None:
    """`passed_over` says why each backend before the chosen one was. One rank speaks for its node."""
    if request.device.type != "cuda" or os.environ.get("LOCAL_RANK", "0") != "0":
        return
    if chosen in preference.native(request) and preference.suits(chosen, request):
        return
    if reason := _missing_package(request, switched_off):
        _warn_once(
            "the gpu extra",
            f"cpattn runs {request.work} attention on its {chosen} backend, which is not written for this GPU and "
            f"is much slower than one that is: {reason}. {_how_to_install()}",
        )
    elif chosen in _NOT_FUSED:
        _warn_once("no fused kernel", f"cpattn is using its slow {chosen} backend. " + "; ".join(passed_over))
