"""What the packed flash operators of PyTorch and flash-attn have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernel import ANY_MASK, DETERMINISM, Backend, Block, Queries, Request
from ..scores import Scores
from .fused import Fused
from .packing import Limits, Pack, packs


class Saved(NamedTuple):
    """The inputs of backward, `[tokens, heads, dim]`. `lse` and its gradient are `[heads, tokens]`."""

    dout: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor
    dlse: Tensor | None

    def in_flash_order(self) -> tuple[Tensor, ...]:
        """As most of the operators take them."""
        return self.dout, self.q, self.k, self.v, self.out, self.lse


def _heads_first(x: Tensor) -> Tensor:
    """From `[1, tokens, heads, 1]`."""
    _, tokens, heads, _ = x.shape
    return x.as_strided((heads, tokens), (x.stride(2), x.stride(1))).contiguous()


@dataclass(frozen=True)
class Flash(Fused[Pack]):
    deterministic: bool = False

    features = frozenset([ANY_MASK, *DETERMINISM, "lse gradient"])
    needs_check = True
    gathers_keys = True
    alignment = 8
    capabilities = range(8, 100)

    @abstractmethod
    def packed_forward(self, q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Sequence[Tensor]:
        """`out` and `lse` `[heads, tokens]` first, from inputs of `[tokens, heads, dim]`."""

    @abstractmethod
    def packed_backward(self, saved: Saved, pack: Pack, scores: Scores) -> Sequence[Tensor]:
        """`dq`, `dk` and `dv`."""

    def largest_head(self, request: Request) -> int:
        return 256

    def limits(self, device: torch.device) -> Limits:
        return Limits()

    def head_size_refusal(self, request: Request) -> str | None:
        largest = self.largest_head(request)
        if max(request.qk_dim, request.v_dim) > largest:
            return f"it takes head sizes up to {largest}"
        if "lse gradient" in request.features and request.v_dim == largest and not self.takes_dlse():
            return f"it takes head sizes up to {largest}, less one for lse"  # whose gradient takes a column of v
        return None

    def for_request(self, request: Request) -> Backend:
        return replace(self, deterministic=request.is_deterministic)

    def calls(self, block: Block, q: Tensor, scores: Scores) -> Sequence[Pack]:
        sizes = q.shape[0], q.device, self.limits(q.device)
        return block.derive((Pack, *sizes), lambda: packs(block, *sizes))

    def call_forward(self, q: Tensor, k: Tensor, v: Tensor, call: Pack, scores: Scores) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self.packed_forward(q[0], k[0], v[0], call, scores)
        heads, tokens = lse.shape
        return out.unsqueeze(0), lse.as_strided(
            (1, tokens, heads, 1), (heads * tokens, lse.stride(1), lse.stride(0), 1)
        )

    def call_backward(self, queries: Queries, k: Tensor, v: Tensor, call: Pack, scores: Scores) -> Sequence[Tensor]:
        saved = Saved(
            dout=queries.dout[0],
            q=queries.q[0],
            k=k[0],
            v=v[0],
            out=queries.out[0],
            lse=_heads_first(queries.lse),
            dlse=None if queries.dlse is None else _heads_first(queries.dlse),
        )
        return [grad[None] for grad in self.packed_backward(saved, call, scores)]
