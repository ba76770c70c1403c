"""The dropout pattern: a hash of the seed and the global batch, head, query and key index.

Each query and each key is hashed once; a pair then costs two multiplications. docs/design.md states
the function, which every backend must reproduce.
"""

from __future__ import annotations

import torch
from torch import Tensor

# Odd multipliers that mix well (those of the public-domain hash "lowbias32"), as signed 32-bit integers.
_FIRST, _SECOND = 0x7FEB352D, 0x846CA68B - 2**32


def _fold(x: Tensor, bits: int) -> Tensor:
    """`x ^ (x >> bits)` for unsigned `x`."""
    return (x >> bits).bitwise_and_(2 ** (32 - bits) - 1).bitwise_xor_(x)


def _scramble(x: Tensor) -> Tensor:
    return _fold(x * _FIRST, 15).mul_(_SECOND)


def _absorb(state: Tensor, index: Tensor) -> Tensor:
    return _fold(_scramble(_fold(state + index.int(), 16)), 16)


def kept(seed: Tensor, p: float, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Whether each pair survives. The indices broadcast to `[batch, heads, queries, keys]`."""
    low, high = seed.int(), (seed >> 32).int()
    state = _absorb(_absorb(torch.ones_like(low), low), high)
    row = _absorb(_absorb(_absorb(state, batch), head), query)
    return _scramble(row ^ _absorb(~state, key)) >= int(p * 2**32) - 2**31
