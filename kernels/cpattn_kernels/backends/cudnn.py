"""PyTorch's cuDNN operator, on plain full and square causal tiles.

It has given NaN gradients under explicit masks, refuses a single key, and builds a graph for every new
shape. So it serves only full and causal masks, and `dispatch` keeps it from lengths that keep changing.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .. import gpu
from ..accumulators import SoftmaxAccumulator
from ..bands import Bands
from ..kernel import Block, Grads, Queries, Request
from ..ranges import cdiv
from ..scores import Scores
from .fused import Fused
from .tiled import Tiled
from .tiles import Tile, as_tiles


def _cut(block: Block) -> tuple[list[Tile], Block]:
    """The tiles that cuDNN takes, and the rest: under its masks, only a single row or key here and there.

    f f c . .      full, causal, and full again
    f f c c .
    f f c c c
    f f f f f
    """
    bands = block.bands
    plain, others = bands[bands.lower_corner == 0], bands[bands.lower_corner > 0]
    bend = plain.q0 + plain.upper_corner + (plain.upper_corner > 0)
    above = plain.clip(q1=bend)
    corner = above.q0 + above.hi
    pieces = Bands.join([above.clip(k0=corner), above.clip(k1=corner), plain.clip(q0=bend)])
    thin = np.minimum(pieces.q1 - pieces.q0, pieces.k1 - pieces.k0) == 1
    return as_tiles(pieces[~thin], block), Block(Bands.join([pieces[thin], others]), block.queries, block.keys)


def _laid_out_like(q: Tensor, x: Tensor) -> Tensor:
    """The operator caches its graphs by the strides of q, k and v, and takes those of `out` to follow q's."""
    order = sorted(range(4), key=lambda axis: -q.stride()[axis])
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


class Cudnn(Fused[Tile]):
    name = "cudnn"
    features = frozenset(["lse gradient"])
    needs_check = True
    plans_each_shape = True
    alignment = 8

    def version(self) -> str:
        return f"cuDNN {torch.backends.cudnn.version()}"

    def refusal(self, request: Request) -> str | None:
        if reason := gpu.refusal(request.device, request.dtype, range(9, 11)):
            return reason
        if max(request.qk_dim, request.v_dim + ("lse gradient" in request.features)) > 128:
            return "it takes head sizes up to 128, less one for lse"
        usable = torch.backends.cudnn.is_available() and torch.backends.cuda.cudnn_sdp_enabled()
        return None if usable else "this torch has no cuDNN attention, or it is switched off"

    def widths(self, qk_dim: int, v_dim: int, device: torch.device) -> tuple[int, int]:
        return cdiv(qk_dim, 8) * 8, cdiv(v_dim, 8) * 8

    def _parts(self, block: Block) -> tuple[list[Tile], Block]:
        return block.derive(self.name, lambda: _cut(block))

    def calls(self, block: Block, q: Tensor, scores: Scores) -> Sequence[Tile]:
        return self._parts(block)[0]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores, into: SoftmaxAccumulator) -> None:
        super().forward(q, k, v, block, scores, into)
        if len((rest := self._parts(block)[1]).bands):
            Tiled().forward(q, k, v, rest, scores, into)

    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Grads) -> None:
        super().backward(queries, k, v, block, scores, into)
        if len((rest := self._parts(block)[1]).bands):
            Tiled().backward(queries, k, v, rest, scores, into)

    def call_forward(self, q: Tensor, k: Tensor, v: Tensor, call: Tile, scores: Scores) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
            *(x.transpose(1, 2) for x in (q, k, v)), None, True, 0.0, not call.is_full, scale=scores.scale
        )
        return out.transpose(1, 2), lse.reshape(*out.shape[:3], 1).transpose(1, 2)

    def call_backward(self, queries: Queries, k: Tensor, v: Tensor, call: Tile, scores: Scores) -> Sequence[Tensor]:
        q, out, lse, dout = [x.transpose(1, 2) for x in queries.tensors()]
        unused = q.new_empty((), dtype=torch.int64)  # dropout's seed and offset
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
            _laid_out_like(q, dout), q, k.transpose(1, 2), v.transpose(1, 2), _laid_out_like(q, out), lse.contiguous(),
            unused, unused, None, None, None, q.shape[2], k.shape[1], 0.0, not call.is_full, scale=scores.scale,
        )  # fmt: skip
        return [grad.transpose(1, 2) for grad in grads]
