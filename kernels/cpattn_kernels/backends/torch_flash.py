"""PyTorch's own flash operators: the backend for NVIDIA's and AMD's GPUs that needs nothing more installed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ..kernel import Request
from ..runtime import gpu
from ..runtime.caches import lasting_tensors
from ..scores import Scores
from .flash import Flash, Saved
from .packing import FULL, Limits, Pack


def _segments(pack: Pack) -> tuple[Tensor, Tensor, int, int]:
    return pack.cu_seqlens_q, pack.cu_seqlens_k, pack.max_seqlen_q, pack.max_seqlen_k


def _options(pack: Pack, scores: Scores) -> dict[str, Any]:
    left, right = FULL if pack.causal else pack.window  # ROCm would measure a stated edge from the top left corner
    return {
        "dropout_p": 0.0,
        "is_causal": pack.causal,
        "scale": scores.scale,
        "window_size_left": left,
        "window_size_right": right,
    }


@contextmanager
def _strictly_deterministic() -> Iterator[None]:
    """The operator has no argument for determinism. It reads PyTorch's global switch, and only with `warn_only` off."""
    was_on = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    # The public function would also import Inductor and change its settings.
    torch._C._set_deterministic_algorithms(True, warn_only=False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=was_warn_only)


def _refusal_on_amd(request: Request) -> str | None:
    """There the operator runs AOTriton's kernels."""
    if request.dtype not in (torch.float16, torch.bfloat16):
        return f"it needs bfloat16 or float16, not {request.dtype}"
    if Version(torch.__version__).release < (2, 13):
        return "on ROCm it needs torch 2.13, before which its lse has another shape"
    if "deterministic backward" in request.features:
        return "on ROCm its backward is not known to be deterministic"
    return None


@cache
def _no_random_state(device: torch.device, is_amd: bool) -> tuple[Tensor, Tensor]:
    """Backward reads these only under dropout."""
    with lasting_tensors():
        if is_amd:
            seed = torch.empty((), dtype=torch.int64, device=device)
            return seed, seed
        state = torch.empty(2, dtype=torch.uint64, device=device)
        return state, state[0]


class TorchFlash(Flash):
    name = "torch_flash"

    def refusal(self, request: Request) -> str | None:
        if gpu.is_amd(request.device):
            reason = _refusal_on_amd(request)
        else:
            reason = gpu.refusal(request.device, request.dtype, self.capabilities)
        if reason is None and not torch.backends.cuda.is_flash_attention_available():
            reason = "this torch was built without it"
        return reason or self.head_size_refusal(request)

    def limits(self, device: torch.device) -> Limits:
        # ROCm measures a window from each segment's top left corner, and only causality from the bottom right one.
        return Limits(any_window=not gpu.is_amd(device))

    def packed_forward(self, q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Sequence[Tensor]:
        return torch.ops.aten._flash_attention_forward.default(
            q, k, v, *_segments(pack), return_debug_mask=False, **_options(pack, scores)
        )

    def packed_backward(self, saved: Saved, pack: Pack, scores: Scores) -> Sequence[Tensor]:
        device = saved.q.device
        state, unused = _no_random_state(device, gpu.is_amd(device))
        with _strictly_deterministic() if self.deterministic else nullcontext():
            return torch.ops.aten._flash_attention_backward.default(
                *saved.in_flash_order(), *_segments(pack), rng_state=state, unused=unused, **_options(pack, scores)
            )
