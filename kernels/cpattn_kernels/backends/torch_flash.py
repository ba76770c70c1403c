"""PyTorch's own flash operators: the CUDA backend that needs nothing more installed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..scores import Scores
from .flash import Flash, Saved
from .packing import Pack


def _segments(pack: Pack) -> tuple[Tensor, Tensor, int, int]:
    return pack.cu_seqlens_q, pack.cu_seqlens_k, pack.max_seqlen_q, pack.max_seqlen_k


def _options(pack: Pack, scores: Scores) -> dict[str, Any]:
    left, right = pack.window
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


class TorchFlash(Flash):
    name = "torch_flash"

    def missing(self) -> str | None:
        return None if torch.backends.cuda.is_flash_attention_available() else "this torch was built without it"

    def packed_forward(self, q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Sequence[Tensor]:
        return torch.ops.aten._flash_attention_forward.default(
            q, k, v, *_segments(pack), return_debug_mask=False, **_options(pack, scores)
        )

    def packed_backward(self, saved: Saved, pack: Pack, scores: Scores) -> Sequence[Tensor]:
        state = torch.empty(2, dtype=torch.uint64, device=saved.q.device)  # read only under dropout
        with _strictly_deterministic() if self.deterministic else nullcontext():
            return torch.ops.aten._flash_attention_backward.default(
                *saved.in_flash_order(), *_segments(pack), rng_state=state, unused=state[0], **_options(pack, scores)
            )
