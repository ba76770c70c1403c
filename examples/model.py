"""A Llama-style decoder. Only the call to `cpattn.attention` knows that the sequence is sharded."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

import cpattn


@dataclass(frozen=True)
class Shape:
    layers: int
    dim: int
    heads: int
    kv_heads: int
    ffn_dim: int
    vocab: int


SHAPES = {
    "tiny": Shape(layers=2, dim=128, heads=4, kv_heads=2, ffn_dim=384, vocab=257),
    "small": Shape(layers=12, dim=768, heads=12, kv_heads=4, ffn_dim=2048, vocab=257),
    "1b": Shape(layers=16, dim=2048, heads=32, kv_heads=8, ffn_dim=8192, vocab=128_256),
    "8b": Shape(layers=32, dim=4096, heads=32, kv_heads=8, ffn_dim=14_336, vocab=128_256),
}


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """RoPE on `x` `[batch, seq, heads, dim]`, by unit complex numbers `[seq, 1, dim / 2]`."""
    pairs = torch.view_as_complex(x.float().unflatten(3, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(3).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads, self.head_dim = [shape.heads, shape.kv_heads, shape.kv_heads], shape.dim // shape.heads
        self.attention_norm, self.ffn_norm = nn.RMSNorm(shape.dim, 1e-5), nn.RMSNorm(shape.dim, 1e-5)
        self.qkv = nn.Linear(shape.dim, sum(self.heads) * self.head_dim, bias=False)
        self.out = nn.Linear(shape.dim, shape.dim, bias=False)
        self.gate_up = nn.Linear(shape.dim, 2 * shape.ffn_dim, bias=False)
        self.down = nn.Linear(shape.ffn_dim, shape.dim, bias=False)

    def forward(self, x: Tensor, turns: Tensor, mask: cpattn.Mask, sharding: cpattn.Sharding) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (-1, self.head_dim)).split(self.heads, dim=2)
        x = x + self.out(cpattn.attention(rotate(q, turns), rotate(k, turns), v, mask, sharding).flatten(2))
        gate, up = self.gate_up(self.ffn_norm(x)).chunk(2, dim=2)
        return x + self.down(silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.dim // shape.heads
        self.embedding = nn.Embedding(shape.vocab, shape.dim)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.dim, 1e-5)
        self.head = nn.Linear(shape.dim, shape.vocab, bias=False)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: Tensor, positions: Tensor, mask: cpattn.Mask, sharding: cpattn.Sharding) -> Tensor:
        """Logits `[batch, local tokens, vocab]`."""
        frequencies = 500_000 ** -(torch.arange(0, self.head_dim, 2, device=tokens.device) / self.head_dim)
        angles = positions[:, None, None] * frequencies
        turns = torch.polar(torch.ones_like(angles), angles)
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, turns, mask, sharding)
        return self.head(self.norm(x))
