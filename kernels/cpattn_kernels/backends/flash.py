"""What the packed flash operators of PyTorch and flash-attn have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from torch import Tensor

from .. import gpu
from ..kernel import Block, Queries, Request
from ..scores import Scores
from .fused import Fused
from .packing import Pack, packs


class Flash(Fused[Pack]):
    features = frozenset(["irregular mask", "determinism", "lse gradient"])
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
        if reason := gpu.refusal(request.device, request.dtype, self.capabilities):
            return reason
        largest = self.largest_head(gpu.capability(request.device) or 0)
        spare = "lse gradient" in request.features  # the gradient of lse takes a column of v
        if max(request.qk_dim, request.v_dim + spare) > largest:
            return f"it takes head sizes up to {largest}" + ", less one for lse" * spare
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
