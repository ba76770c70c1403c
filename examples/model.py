"""A Llama-style decoder, whose layers have attention or Gated DeltaNet.

It is handed the functions that mix tokens, and knows nothing of how the sequence is split.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # on q, k and v, each `[batch, tokens, heads, dim]`


class Recurrences(NamedTuple):
    """What a recurrent layer gets in place of attention."""

    convolve: Callable[..., Tensor]  # as `cpattn.causal_conv1d`
    delta_rule: Callable[..., Tensor]  # as `cpattn.gated_delta_rule`


@dataclass(frozen=True)
class Shape:
    layers: int
    dim: int
    heads: int
    kv_heads: int
    ffn_dim: int
    vocab: int
    attention_every: int = 1  # the other layers are recurrent

    def has_attention(self, layer: int) -> bool:
        return (layer + 1) % self.attention_every == 0

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads


SHAPES = {
    "tiny": Shape(layers=2, dim=128, heads=4, kv_heads=2, ffn_dim=384, vocab=257),
    "hybrid": Shape(layers=4, dim=128, heads=4, kv_heads=2, ffn_dim=384, vocab=257, attention_every=4),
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


class RecurrentLayer(nn.Module):
    """Gated DeltaNet, as in Qwen3.5. Its queries and keys have `kv_heads` heads."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        key_dim = shape.kv_heads * shape.head_dim
        self.widths = [key_dim, key_dim, shape.dim]
        self.mixer_norm, self.ffn_norm = nn.RMSNorm(shape.dim, 1e-5), nn.RMSNorm(shape.dim, 1e-5)
        self.qkv = nn.Linear(shape.dim, sum(self.widths), bias=False)
        self.taps = nn.Parameter(torch.randn(sum(self.widths), 4) / 2)
        self.decay, self.strength = (nn.Linear(shape.dim, shape.heads, bias=False) for _ in range(2))
        self.head_norm = nn.RMSNorm(shape.head_dim, 1e-5)
        self.out_gate, self.out = (nn.Linear(shape.dim, shape.dim, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(shape.dim, shape.ffn_dim, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.ffn_dim, shape.dim, bias=False)

    def forward(self, x: Tensor, turns: Tensor, mix: Recurrences) -> Tensor:
        normed = self.mixer_norm(x)
        convolved = mix.convolve(self.qkv(normed), self.taps, activation="silu")
        q, k, v = (part.unflatten(2, (-1, self.head_dim)) for part in convolved.split(self.widths, 2))
        g = -softplus(self.decay(normed).float() - 4)  # untrained, a state fades over about 50 tokens
        mixed = mix.delta_rule(q, k, v, g, self.strength(normed).sigmoid(), normalize_qk=True)
        x = x + self.out(self.head_norm(mixed.float()).flatten(2) * silu(self.out_gate(normed)))
        normed = self.ffn_norm(x)
        return x + self.down(silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.embedding = nn.Embedding(shape.vocab, shape.dim)
        kinds = [Layer if shape.has_attention(number) else RecurrentLayer for number in range(shape.layers)]
        self.layers = nn.ModuleList(kind(shape) for kind in kinds)
        self.norm = nn.RMSNorm(shape.dim, 1e-5)
        self.head = nn.Linear(shape.dim, shape.vocab, bias=False)

    def forward(self, tokens: Tensor, positions: Tensor, attends: Sequence[Any]) -> Tensor:
        """Logits `[batch, local tokens, vocab]`. `attends` has each layer's `Attend` or `Recurrences`."""
        frequencies = 500_000 ** -(torch.arange(0, self.head_dim, 2, device=tokens.device) / self.head_dim)
        angles = positions[:, None, None] * frequencies
        turns = torch.polar(torch.ones_like(angles), angles)
        x = self.embedding(tokens)
        for layer, attend in zip(self.layers, attends, strict=True):
            x = layer(x, turns, attend)
        return self.head(self.norm(x))
