"""PyTorch's cuDNN operator, on plain full and square causal tiles.

It has given NaN gradients under explicit masks, refuses a single key, and builds a graph for every new
shape. So it serves only full and causal masks, and `dispatch` keeps it from lengths that keep changing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..accumulators import SoftmaxAccumulator
from ..bands import Bands
from ..kernel import Block, Grads, Kernel, Queries, Request
from ..runtime import gpu
from ..scores import Scores
from .fused import Fused, common_widths
from .tiled import Tiled
from .tiles import Tile, as_tiles

# Earlier versions have faults at lengths that are no multiple of 128, and PyTorch does not prefer them either.
_LEAST_VERSION = 91501


class _Parts(NamedTuple):
    tiles: list[Tile]  # for cuDNN
    rest: Block  # under its masks, only a single row or key here and there


def _parts(block: Block) -> _Parts:
    return block.derive(_Parts, lambda: _cut(block))


def _cut(block: Block) -> _Parts:
    """A causal band becomes three tiles:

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
    rest = Block(Bands.join([pieces[thin], others]), block.queries, block.keys)
    return _Parts(as_tiles(pieces[~thin], block), rest)


def _laid_out_like(q: Tensor, x: Tensor) -> Tensor:
    """The operator caches its graphs by the strides of q, k and v, and takes those of `out` to follow q's."""
    order = sorted(range(4), key=lambda axis: -q.stride()[axis])
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


def _aligned_lse(lse: Tensor) -> Tensor:
    """Some rows of a single head are contiguous as they are, but need not start on a 16-byte boundary."""
    lse = lse.contiguous()
    return lse.clone() if lse.storage_offset() % 4 else lse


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
        qk_dim, v_dim = request.qk_dim, request.v_dim + ("lse gradient" in request.features)
        if gpu.capability(request.device) == gpu.HOPPER:
            if max(qk_dim, v_dim) > 256:
                return "it takes head sizes up to 256, less one for lse"
        elif qk_dim > 192 or v_dim > 128:
            return "on Blackwell it takes head sizes up to 192/128, less one for lse"
        if not (torch.backends.cudnn.is_available() and torch.backends.cuda.cudnn_sdp_enabled()):
            return "this torch has no cuDNN attention, or it is switched off"
        version = torch.backends.cudnn.version() or 0
        if version < _LEAST_VERSION:
            return f"it needs cuDNN 9.15.1, and this torch has {version}; install a build for CUDA 12.8 or later"
        return None

    def widths(self, qk_dim: int, v_dim: int, device: torch.device) -> tuple[int, int]:
        return common_widths(qk_dim, v_dim)

    def calls(self, block: Block, q: Tensor, scores: Scores) -> Sequence[Tile]:
        return _parts(block).tiles

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores, into: SoftmaxAccumulator) -> None:
        super().forward(q, k, v, block, scores, into)
        Kernel(Tiled(), scores).forward(q, k, v, _parts(block).rest, into)

    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Grads) -> None:
        super().backward(queries, k, v, block, scores, into)
        Kernel(Tiled(), scores).backward(queries, k, v, _parts(block).rest, into)

    def call_forward(self, q: Tensor, k: Tensor, v: Tensor, call: Tile, scores: Scores) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
            query=q.transpose(1, 2),
            key=k.transpose(1, 2),
            value=v.transpose(1, 2),
            attn_bias=None,
            compute_log_sumexp=True,
            is_causal=not call.is_full,
            scale=scores.scale,
        )
        return out.transpose(1, 2), lse.reshape(*out.shape[:3], 1).transpose(1, 2)

    def call_backward(self, queries: Queries, k: Tensor, v: Tensor, call: Tile, scores: Scores) -> Sequence[Tensor]:
        q, out, lse, dout = [x.transpose(1, 2) for x in queries.tensors()]
        unused = q.new_empty((), dtype=torch.int64)  # without dropout
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
            grad_out=_laid_out_like(q, dout),
            query=q,
            key=k.transpose(1, 2),
            value=v.transpose(1, 2),
            out=_laid_out_like(q, out),
            logsumexp=_aligned_lse(lse),
            philox_seed=unused,
            philox_offset=unused,
            attn_bias=None,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=q.shape[2],
            max_k=k.shape[1],
            dropout_p=0.0,
            is_causal=not call.is_full,
            scale=scores.scale,
        )
        return [grad.transpose(1, 2) for grad in grads]
