"""Attention tile by tile in plain PyTorch: any device and dtype, in memory linear in the length."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernel import Backend, Block, Grads, Queries, Request
from ..merge import Running, wide
from ..scores import Scores
from .tiles import Tile, as_tiles


def _tiles(block: Block, device: torch.device) -> list[Tile]:
    # A CPU wants its scores in cache; a GPU wants few launches.
    rows, keys = (128, 512) if device.type == "cpu" else (1024, 1024)
    return block.derive(
        ("tiled", rows),
        lambda: as_tiles(block.bands.split_queries(rows).transpose().split_queries(keys).transpose()),
    )


def _fold(x: Tensor, kv_heads: int) -> Tensor:
    """`[batch, rows, heads, dim]` to a wide `[batch, kv_heads, group * rows, dim]`: GQA as one product."""
    return x.transpose(1, 2).reshape(len(x), kv_heads, -1, x.shape[3]).to(wide(x.dtype))


def _unfold(x: Tensor, heads: int) -> Tensor:
    return x.view(len(x), heads, -1, x.shape[3]).transpose(1, 2)


def _logits(q: Tensor, k: Tensor, heads: int, tile: Tile) -> Tensor:
    logits = q @ k.mT
    if not tile.is_full:
        logits.view(len(q), heads, -1, k.shape[2]).add_(tile.additive_mask(logits))
    return logits


class Tiled(Backend):
    name = "tiled"

    def refusal(self, request: Request) -> str | None:
        return None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Running) -> None:
        heads, kv_heads = q.shape[2], k.shape[2]
        for tile in _tiles(block, q.device):
            tile_k, tile_v = (_fold(tile.keys.take(x), kv_heads) for x in (k, v))
            logits = _logits(_fold(tile.queries.take(q), kv_heads) * scores.scale, tile_k, heads, tile)
            top = logits.amax(3, keepdim=True)
            weights = logits.sub_(top).exp_()
            total = weights.sum(3, keepdim=True)
            into.merge(tile.queries, _unfold(weights @ tile_v / total, heads), _unfold(top + total.log(), heads))

    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Grads) -> None:
        heads, kv_heads = queries.q.shape[2], k.shape[2]
        for tile in _tiles(block, k.device):
            q, out, lse, dout, dlse = queries.map(tile.queries.take).map(lambda x: _fold(x, kv_heads))
            tile_k, tile_v = (_fold(tile.keys.take(x), kv_heads) for x in (k, v))
            q = q * scores.scale
            delta = (out * dout).sum(3, keepdim=True) - (0 if dlse is None else dlse)
            weights = _logits(q, tile_k, heads, tile).sub_(lse).exp_()
            dlogits = (dout @ tile_v.mT).sub_(delta).mul_(weights)
            into.dq.add(tile.queries, _unfold(dlogits @ tile_k * scores.scale, heads))
            into.dk.add(tile.keys, _unfold(dlogits.mT @ q, kv_heads))
            into.dv.add(tile.keys, _unfold(weights.mT @ dout, kv_heads))
