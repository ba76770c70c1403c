"""Two batched products around the fused softmax, in the inputs' dtype and at any head size.

Up to 512 keys are one such step. More keys take several, which are merged.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import softmax
from ..kernel import ANY_MASK, DETERMINISM, Block, Queries, Request
from ..merge import accum_dtype
from ..scores import Scores
from .fused import Fused
from .tiles import Tile, by_head, fold, grid, unfold


def _weights(q: Tensor, k: Tensor, heads: int, tile: Tile, scale: float) -> tuple[Tensor, Tensor]:
    """From folded `q` and `k`: the softmax over this tile's keys alone, by head, and its `lse`."""
    corner = tile.band.k0 - tile.band.q0
    return softmax.forward(by_head(q @ k.mT, heads), scale, lo=tile.band.lo - corner, hi=tile.band.hi - corner)


def _unrounded_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` without rounding it to half precision, which the subtraction of `delta` would magnify."""
    if a.is_cuda and a.element_size() == 2:
        return torch.bmm(a.flatten(0, 1), b.flatten(0, 1), out_dtype=torch.float32).unflatten(0, a.shape[:2])
    return a.to(accum_dtype(a.dtype)) @ b.to(accum_dtype(b.dtype))


class Unfused(Fused[Tile]):
    name = "unfused"
    features = frozenset([ANY_MASK, "scale <= 0", *DETERMINISM, "lse gradient"])

    def refusal(self, request: Request) -> str | None:
        return None

    def widths(self, qk_dim: int, v_dim: int, device: torch.device) -> tuple[int, int]:
        return qk_dim, v_dim

    def calls(self, block: Block, q: Tensor, scores: Scores) -> Sequence[Tile]:
        return grid(block, 512 if q.is_cpu else 4096, 512)

    def call_forward(self, q: Tensor, k: Tensor, v: Tensor, call: Tile, scores: Scores) -> tuple[Tensor, Tensor]:
        heads = q.shape[2]
        q, k, v = (fold(x, k.shape[2]) for x in (q, k, v))
        weights, lse = _weights(q, k, heads, call, scores.scale)
        return unfold(weights.view(*q.shape[:3], -1) @ v, heads), lse.transpose(1, 2)

    def call_backward(self, queries: Queries, k: Tensor, v: Tensor, call: Tile, scores: Scores) -> Sequence[Tensor]:
        heads, kv_heads = queries.q.shape[2], k.shape[2]
        q, out, lse, dout = [fold(x, kv_heads) for x in queries.tensors()]
        k, v = fold(k, kv_heads), fold(v, kv_heads)
        weights, own_lse = _weights(q, k, heads, call, scores.scale)
        # The true weights are these times the tile's share of the row, which goes into `dout`.
        dout = (dout * (own_lse.view(lse.shape) - lse).exp()).to(q.dtype)
        delta = (dout.to(accum_dtype(q.dtype)) * out).sum(3, keepdim=True)
        weights = weights.view(*q.shape[:3], -1)
        dscores = softmax.backward(weights, _unrounded_product(dout, v.mT), scores.scale, delta)
        return unfold(dscores @ k, heads), unfold(dscores.mT @ q, kv_heads), unfold(weights.mT @ dout, kv_heads)
