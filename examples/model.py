"""A Llama-style decoder. It is handed its attention, and knows nothing of how the sequence is split."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # on q, k and v, each `[batch, tokens, heads, dim]`


@dataclass(frozen=True)
class Shape:
    layers: int
    dim: int
    heads: int
    kv_heads: int
    ffn_dim: int
    vocab: int

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads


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
        self.head_dim = shape.head_dim
        self.attention_norm, self.ffn_norm = nn.RMSNorm(shape.dim, 1e-5), nn.RMSNorm(shape.dim, 1e-5)
        self.q, self.out = (nn.Linear(shape.dim, shape.dim, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(shape.dim, shape.kv_heads * shape.head_dim, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(shape.dim, shape.ffn_dim, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.ffn_dim, shape.dim, bias=False)

    def forward(self, x: Tensor, turns: Tensor, attend: Attend) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (linear(normed).unflatten(2, (-1, self.head_dim)) for linear in (self.q, self.k, self.v))
        x = x + self.out(attend(rotate(q, turns), rotate(k, turns), v).flatten(2))
        normed = self.ffn_norm(x)
        return x + self.down(silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.embedding = nn.Embedding(shape.vocab, shape.dim)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.dim, 1e-5)
        self.head = nn.Linear(shape.dim, shape.vocab, bias=False)

    def forward(self, tokens: Tensor, positions: Tensor, attends: Sequence[Attend]) -> Tensor:
        """Logits `[batch, local tokens, vocab]`. `attends` has each layer's attention."""
        frequencies = 500_000 ** -(torch.arange(0, self.head_dim, 2, device=tokens.device) / self.head_dim)
        angles = positions[:, None, None] * frequencies
        turns = torch.polar(torch.ones_like(angles), angles)
        x = self.embedding(tokens)
        for layer, attend in zip(self.layers, attends, strict=True):
            x = layer(x, turns, attend)
        return self.head(self.norm(x))
