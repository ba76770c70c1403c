"""Two-pass attention with a dense mask. It is the oracle, so it imports nothing from this project."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def dense_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """`out` `[batch, queries, heads, dim]` and `lse` `[batch, heads, queries]`, in the inputs' precision.

    `visible` broadcasts to `[batch, heads, queries, keys]`.
    """
    group = q.shape[2] // k.shape[2]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    visible = visible.expand(*q.shape[:3], k.shape[2])

    # Padding may hold NaN, which a weight of zero would not remove.
    sees, seen = visible.any(3, keepdim=True), visible.any(2).unsqueeze(3)
    q, k, v = q.where(sees, 0), k.where(seen, 0), v.where(seen, 0)

    scores = (q @ k.mT * scale).to(torch.promote_types(q.dtype, torch.float32))
    scores = scores.where(visible, -math.inf).where(sees, 0)
    out = (scores.softmax(3).to(v.dtype) @ v).where(sees, 0)
    lse = scores.logsumexp(3).where(sees.squeeze(3), -math.inf)
    return out.transpose(1, 2), lse
