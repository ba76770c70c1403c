"""Two-pass attention with a dense mask. It is the oracle, so it imports nothing from this project."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    scale: float,
    *,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`out` `[batch, queries, heads, dim]`, `lse` `[batch, heads, queries]` and each head's largest score.

    It computes in the inputs' precision. `visible`, `bias` and `dropout`, the factor on each weight,
    broadcast to `[batch, heads, queries, keys]`.
    """
    group = q.shape[2] // k.shape[2]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    visible = visible.expand(*q.shape[:3], k.shape[2])
    if bias is not None:
        visible = visible & (bias != -math.inf)

    # Padding may hold NaN, which a weight of zero would not remove.
    sees, seen = visible.any(3, keepdim=True), visible.any(2).unsqueeze(3)
    q, k, v = q.where(sees, 0), k.where(seen, 0), v.where(seen, 0)

    scores = (q @ k.mT * scale).to(torch.promote_types(q.dtype, torch.float32))
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.to(scores.dtype)
    scores = scores.where(visible, -math.inf)
    floor = scores.new_full((q.shape[1], 1), -math.inf)
    largest = torch.cat([scores.detach().transpose(0, 1).flatten(1), floor], dim=1).amax(1)

    # The sink is one more column. A row with neither sink nor key gets a harmless stand-in.
    sink = (floor if sinks is None else sinks.to(scores.dtype).view(-1, 1)).expand(q.shape[:3]).unsqueeze(3)
    alive = sees | (sink != -math.inf)
    scores = torch.cat([scores, sink], dim=3).where(alive, 0)
    weights = scores.softmax(3)[..., :-1]
    if dropout is not None:
        weights = weights * dropout
    out = (weights.to(v.dtype) @ v).where(sees, 0)
    return out.transpose(1, 2), scores.logsumexp(3).where(alive.squeeze(3), -math.inf), largest
