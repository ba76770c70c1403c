"""Attention tile by tile in plain PyTorch: any device, dtype and option, in memory linear in the length."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import fp8
from ..accumulators import SoftmaxAccumulator
from ..kernel import FEATURES, Backend, Block, Grads, Queries, Request
from ..merge import accum_dtype
from ..scores import Scores
from .patchwork import grid_with_patchworks
from .tiles import Tile, by_head, fold, unfold


def _tiles(block: Block, device: torch.device) -> list[Tile]:
    # A CPU wants its scores in cache; a GPU wants few launches.
    rows, keys = (128, 512) if device.type == "cpu" else (1024, 1024)
    return grid_with_patchworks(block, rows, keys)


def _fold(x: Tensor, kv_heads: int) -> Tensor:
    return fold(x, kv_heads).to(accum_dtype(x.dtype))


def _operands(scores: Scores, **tensors: Tensor) -> list[Tensor]:
    """Under FP8 the products are of the same values as on FP8 hardware, but taken in fp32."""
    return [x if scores.fp8 is None else scores.fp8.rounded(name, x) for name, x in tensors.items()]


def _rounded(x: Tensor, scores: Scores, is_gradient: bool = False) -> Tensor:
    """Weights or their gradients, as they enter the next product."""
    if scores.fp8 is None:
        return x
    return fp8.round_rows(x, scores.fp8.grad_dtype if is_gradient else fp8.E4M3)


def _logits(q: Tensor, k: Tensor, heads: int, tile: Tile, scores: Scores) -> tuple[Tensor, Tensor | None]:
    """The folded scores from a scaled `q`, and the tanh that capped them."""
    logits, tanh = q @ k.mT, None
    if scores.softcap is not None:
        tanh = logits.div_(scores.softcap).tanh_()
        logits = tanh * scores.softcap
    if (additive := tile.additive(scores, q)) is not None:
        by_head(logits, heads).add_(additive)
    return logits, tanh


def _dropout(weights: Tensor, heads: int, tile: Tile, scores: Scores) -> Tensor:
    """The factor on each weight."""
    kept = tile.kept(scores, len(weights), heads).view(weights.shape)
    return kept.to(weights.dtype).div_(1 - scores.dropout_p)


def _finite(x: Tensor) -> Tensor:
    """A stand-in for `-inf`, so that a row that `visible` or the bias hides has weights of 0, not NaN."""
    return x.clamp_min(torch.finfo(x.dtype).min)


class Tiled(Backend):
    name = "tiled"
    features = FEATURES

    def refusal(self, request: Request) -> str | None:
        return None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores, into: SoftmaxAccumulator) -> None:
        heads, kv_heads = q.shape[2], k.shape[2]
        q, k, v = _operands(scores, q=q, k=k, v=v)
        for tile in _tiles(block, q.device):
            tile_k, tile_v = (_fold(tile.keys.take(x), kv_heads) for x in (k, v))
            logits, _ = _logits(_fold(tile.queries.take(q), kv_heads) * scores.scale, tile_k, heads, tile, scores)
            row_max = logits.amax(3, keepdim=True)
            if scores.max_logit is not None:
                scores.max_logit.clamp_min_(unfold(row_max, heads).amax((0, 1), keepdim=True))
            weights = logits.sub_(_finite(row_max)).exp_()
            row_sum = weights.sum(3, keepdim=True).clamp_min_(1)  # less only where the row is hidden
            if scores.dropout_p:
                weights.mul_(_dropout(weights, heads, tile, scores))
            out = _rounded(weights, scores) @ tile_v / row_sum
            into.merge(tile.queries, unfold(out, heads), unfold(row_max + row_sum.log(), heads))

    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Grads) -> None:
        heads, kv_heads = queries.q.shape[2], k.shape[2]
        q, k, v, dout = _operands(scores, q=queries.q, k=k, v=v, dout=queries.dout)
        queries = Queries(q, queries.out, queries.lse, dout, queries.dlse)
        for tile in _tiles(block, k.device):
            own = queries.map(tile.queries.take).map(lambda x: _fold(x, kv_heads))
            q, out, lse, dout, dlse = own.q, own.out, own.lse, own.dout, own.dlse
            tile_k, tile_v = (_fold(tile.keys.take(x), kv_heads) for x in (k, v))
            q = q * scores.scale
            logits, tanh = _logits(q, tile_k, heads, tile, scores)
            applied = weights = logits.sub_(_finite(lse)).exp_()
            dweights = dout @ tile_v.mT
            if scores.dropout_p:
                factor = _dropout(weights, heads, tile, scores)
                dweights.mul_(factor)
                applied = factor.mul_(weights)
            delta = (out * dout).sum(3, keepdim=True) - (0 if dlse is None else dlse)
            dlogits = dweights.sub_(delta).mul_(weights)
            if scores.bias is not None and scores.bias.grad is not None:
                tile.add_gradient(scores.bias, by_head(dlogits, heads))
            if tanh is not None:
                dlogits.addcmul_(dlogits, tanh.square_(), value=-1)
            into.dq.add(
                tile.queries, unfold(_rounded(dlogits, scores, is_gradient=True) @ tile_k * scores.scale, heads)
            )
            into.dk.add(tile.keys, unfold(_rounded(dlogits.mT, scores, is_gradient=True) @ q, kv_heads))
            into.dv.add(tile.keys, unfold(_rounded(applied.mT, scores) @ dout, kv_heads))
