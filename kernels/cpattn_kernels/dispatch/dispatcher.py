"""Choosing a backend for a call: the fastest that `cpattn tune` has measured, or else by a built-in order."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from functools import partial

import torch

from ..kernel import Backend, HeadCounts, Request
from ..runtime import fallback, gpu
from ..runtime.caches import cached
from . import advice, preference, selfcheck, tuning
from .preference import BACKENDS
from .shape_history import ShapeHistory

_SHAPES = ShapeHistory()
_PACKED_JOBS: set[Hashable] = set()  # the calls for which this process has compiled kernels with documents


@cached(256)
def _failed_check(name: str, request: Request) -> str | None:
    check = partial(selfcheck.Check(request).mismatch, BACKENDS[name])
    return fallback.reason_to_drop(f"backend {name!r}", request.device, check)


def inability(name: str, request: Request) -> str | None:
    """Why the named backend cannot serve `request`, as far as is known without running it."""
    backend = BACKENDS[name]
    if reason := backend.refusal(request):
        return reason
    if lacking := request.features - backend.features:
        implied = {"deterministic backward"} if "determinism" in lacking else set()
        return f"it has no {', '.join(sorted(lacking - implied))}"
    return None


def _is_interpreted(name: str, request: Request) -> bool:
    return name == "triton" and request.device.type == "cpu"


def is_candidate(name: str, request: Request) -> bool:
    """Whether the tuner should try the named backend."""
    return inability(name, request) is None and not _is_interpreted(name, request)


def _refusal_when_named(name: str, request: Request) -> str | None:
    if reason := inability(name, request):
        return reason
    if not BACKENDS[name].needs_check or request.device.type == "meta":
        return None
    failures = (_failed_check(name, checked) for checked in selfcheck.requests_for(request))
    return next(filter(None, failures), None)


def tune_command(request: Request) -> str:
    dtype = str(request.dtype).removeprefix("torch.")
    dim = request.qk_dim if request.qk_dim == request.v_dim else f"{request.qk_dim}/{request.v_dim}"
    return f"cpattn tune --dtype {dtype} --dim {dim} --group {' '.join(map(str, request.groups))}"


def distrust(name: str, request: Request) -> str | None:
    """Why the tuner's results, or the lack of them, let a backend run only when it is named."""
    results = tuning.results_for(request)
    if results is not None and name in results.failures:
        return f"it failed in `cpattn tune`: {results.failures[name]} (`{tune_command(request)} --force` tries again)"
    if BACKENDS[name].may_hang and (results is None or not results.has_passed(name, request.groups)):
        return f"it runs only when named, until `{tune_command(request)}` has passed it on this device"
    return None


def refusal(name: str, request: Request, switched_off: str = "") -> str | None:
    """Why the named backend will not be chosen for `request`, or `None` if it can be."""
    if name in switched_off.split():
        return "an NVTE_*_ATTN variable switches it off"
    return inability(name, request) or distrust(name, request) or _refusal_when_named(name, request)


def _ranking(request: Request) -> list[tuning.Timing]:
    results = tuning.results_for(request)
    return [] if results is None else [timing for timing in results.ranking(request) if timing.backend in BACKENDS]


def order(request: Request) -> list[str]:
    """The names of all backends, in order of preference: first those that were timed on this kind of work."""
    return preference.order(request, timed=[timing.backend for timing in _ranking(request)])


def _configured(name: str, request: Request) -> Backend:
    settings = next((timing.settings for timing in _ranking(request) if timing.backend == name), None)
    tuned = BACKENDS[name].configured(settings) if settings else BACKENDS[name]
    return tuned.for_request(request)


@cached(256)
def choose(request: Request, forced: str | None = None, switched_off: str = "", shape_recurs: bool = True) -> Backend:
    """The preferred backend that can serve `request`, with its tuned settings."""
    if forced is not None:
        if forced not in BACKENDS:
            raise ValueError(f"backend={forced!r} is unknown; pass None or one of {', '.join(BACKENDS)}")
        if reason := _refusal_when_named(forced, request):
            raise ValueError(f"backend={forced!r} cannot run this call: {reason}. {advice.cure_for(forced, reason)}")
        return _configured(forced, request)
    passed_over: list[str] = []
    for name in order(request):
        if _is_interpreted(name, request):
            reason = "on the CPU it runs only when named"
        elif BACKENDS[name].plans_each_shape and not shape_recurs:
            reason = "it prepares every new shape, and the lengths keep changing"
        else:
            reason = refusal(name, request, switched_off)
        if reason is None:
            advice.warn_if_slow(request, name, switched_off, passed_over)
            return _configured(name, request)
        passed_over.append(f"{name}: {reason}")
    raise ValueError("no backend can run this call. " + "; ".join(passed_over))


@cached(256)
def _warm_up(backend: Backend, request: Request, counts: HeadCounts) -> None:
    if request.device.type == "cuda":
        with suppress(torch.OutOfMemoryError):  # it will then compile each kernel when that is needed
            backend.warm_up(request, counts)


def for_calls(
    request: Request, calls: frozenset[HeadCounts], forced: str | None = None, switched_off: str = ""
) -> Backend:
    """As `choose`, for kernel calls with these numbers of heads, and ready for the job's later batches.

    Now and then a packed job has a batch that is one document, and whose mask has none. That keeps the job's kernels.
    """
    with_documents = request.with_documents(), calls, forced, switched_off
    if with_documents in _PACKED_JOBS:
        request = request.with_documents()
    backend = choose(request, forced, switched_off)
    if backend.compiles_for_documents and request.has_documents:
        _PACKED_JOBS.add(with_documents)
    for counts in calls:
        _warm_up(backend, request, counts)
    return backend


def explain(request: Request) -> tuple[str, str]:
    """The name of the backend that `request` gets, and why."""
    name = choose(request).name
    timings = {timing.backend: timing for timing in _ranking(request)}
    if name in timings:
        settings = tuning.describe(timings[name].settings)
        why = f"the fastest of {len(timings)} that `cpattn tune` timed" + (f", with {settings}" if settings else "")
    else:
        why = "the first in the built-in order that can run it"
    if BACKENDS[name].plans_each_shape:
        why += f"; {choose(request, shape_recurs=False).name} while the lengths keep changing"
    return name, why


def choose_for_shape(request: Request, shape: Hashable, forced: str | None = None, switched_off: str = "") -> Backend:
    """As `choose`, for one call. `shape` stands for all the sizes of its tensors."""
    backend = choose(request, forced, switched_off)
    if not backend.plans_each_shape or forced is not None:
        return backend
    if _SHAPES.is_worth_preparing(shape, may_change=not gpu.is_capturing(request.device)):
        return backend
    try:
        return choose(request, None, switched_off, shape_recurs=False)
    except ValueError:  # the switches leave no other
        return backend
