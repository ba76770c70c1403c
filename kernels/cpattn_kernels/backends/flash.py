"""What the packed flash operators of PyTorch and flash-attn have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernel import Block, Queries, Request
from ..scores import Scores
from .fused import Fused
from .packing import Pack, packs


def capability(device: torch.device) -> int | None:
    """The major compute capability of an NVIDIA GPU, or `None` for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return torch.cuda.get_device_capability(device)[0]


class Flash(Fused[Pack]):
    features = frozenset(["lse gradient"])
    needs_check = True
    alignment = 8
    capabilities = range(8, 100)

    @abstractmethod
    def missing(self) -> str | None:
        """Why the operator cannot be called in this installation, or `None`."""

    @abstractmethod
    def packed_forward(self, q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Sequence[Tensor]:
        """`out` and `lse` `[heads, tokens]` first, from inputs of `[tokens, heads, dim]`."""

    @abstractmethod
    def packed_backward(self, saved: Sequence[Tensor], pack: Pack, scores: Scores) -> Sequence[Tensor]:
        """`dq`, `dk` and `dv`, from `saved = (dout, q, k, v, out, lse)`."""

    def largest_head(self, major: int) -> int:
        return 256

    def refusal(self, request: Request) -> str | None:
        major = capability(request.device)
        if major is None:
            return "it needs tensors on an NVIDIA GPU"
        if major not in self.capabilities:
            return f"it does not run on compute capability {major}"
        if request.dtype not in (torch.float16, torch.bfloat16):
            return f"it needs bfloat16 or float16, not {request.dtype}"
        spare = "lse gradient" in request.features  # the gradient of lse takes a column of v
        if max(request.qk_dim, request.v_dim + spare) > self.largest_head(major):
            return f"it takes head sizes up to {self.largest_head(major)}" + ", less one for lse" * spare
        return self.missing()

    def calls(self, block: Block, q: Tensor, scores: Scores) -> Sequence[Pack]:
        return block.derive((Pack, len(q), q.device), lambda: packs(block, len(q), q.device))

    def call_forward(self, q: Tensor, k: Tensor, v: Tensor, call: Pack, scores: Scores) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self.packed_forward(q[0], k[0], v[0], call, scores)
        return out[None], lse.T[None, :, :, None]

    def call_backward(self, queries: Queries, k: Tensor, v: Tensor, call: Pack, scores: Scores) -> Sequence[Tensor]:
        q, out, lse, dout, _ = queries
        saved = dout[0], q[0], k[0], v[0], out[0], lse[0, :, :, 0].T.contiguous()
        return [grad[None] for grad in self.packed_backward(saved, call, scores)]
