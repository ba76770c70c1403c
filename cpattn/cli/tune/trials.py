"""What the tuner runs in its child process: checking one backend with some settings, and timing it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from statistics import median

import torch

from cpattn_kernels.dispatch import preference, selfcheck
from cpattn_kernels.kernel import Backend, Kernel, Queries, Request, Settings
from cpattn_kernels.scores import Scores

from ...planning.blocks import local_block
from ...sequence.mask import Mask
from ...strategies.base import Local
from ..workload import packed_boundaries, prompt_tree

_SECONDS_PER_SAMPLE = 0.03
_SAMPLES = 5
_LONG_SECONDS = 0.3  # a call that takes this long is timed once


class Wrong(Exception):
    pass


@dataclass(frozen=True)
class Size:
    seq_len: int
    heads: int
    kv_heads: int

    def mask(self, work: str) -> Mask:
        if work == "packed":
            return Mask(causal=True, cu_seqlens=packed_boundaries(self.seq_len, self.seq_len / 16, sigma=1.5, seed=3))
        if work == "irregular":
            return prompt_tree(self.seq_len)
        return Mask(causal=True, window=(self.seq_len // 8, 0) if work == "window" else None)

    def __str__(self) -> str:
        return f"{self.seq_len:,} tokens, {self.heads}/{self.kv_heads} heads"


def _backend(name: str, settings: Settings) -> Backend:
    return preference.BACKENDS[name].configured(settings)


@cache
def _check(request: Request) -> selfcheck.Check:
    return selfcheck.Check(request, selfcheck.THOROUGH)


def check(name: str, settings: Settings, request: Request) -> None:
    if failure := _check(request).failure(_backend(name, settings)):
        raise Wrong(failure)


def _seconds(step: Callable[[], object], repeats: int, device: torch.device) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        step()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - began) / repeats


def milliseconds(name: str, settings: Settings, request: Request, size: Size) -> float:
    """Of one call in the direction of `request`, on its kind of work."""
    shapes = (
        (size.heads, request.qk_dim),
        (size.kv_heads, request.qk_dim),
        (size.kv_heads, request.v_dim),
        (size.heads, request.v_dim),
    )
    q, k, v, dout = (torch.randn(1, size.seq_len, *each, dtype=request.dtype, device=request.device) for each in shapes)
    strategy = Local(local_block(size.mask(request.work), size.seq_len, size.seq_len))
    kernel = Kernel(_backend(name, settings).for_request(request), Scores(request.qk_dim**-0.5))
    out, lse = strategy.forward(kernel, q, k, v)

    def step() -> object:
        if request.direction == "forward":
            return strategy.forward(kernel, q, k, v)
        return strategy.backward(kernel, Queries(q, out, lse, dout), k, v)

    _seconds(step, 1, request.device)  # it compiles
    once = _seconds(step, 1, request.device)
    if once > _LONG_SECONDS:
        return once * 1e3
    repeats = max(int(_SECONDS_PER_SAMPLE / once), 1)
    return median(_seconds(step, repeats, request.device) for _ in range(_SAMPLES)) * 1e3
