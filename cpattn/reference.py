"""The oracle: plain two-pass attention. It shares no code with the bands or the planner."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from cpattn_kernels.reference import dense_attention

from .mask import Mask

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def dense_mask(mask: Mask, q_len: int, kv_len: int) -> Tensor:
    """`mask` as a boolean `[batch or 1, 1, q_len, kv_len]`, True where visible."""
    cu_q = mask.cu_seqlens or (0, q_len)
    cu_kv = mask.cu_seqlens_kv or mask.cu_seqlens or (0, kv_len)
    if cu_q[-1] > q_len or cu_kv[-1] > kv_len:
        raise ValueError(f"cu_seqlens reach past the {q_len} queries or the {kv_len} keys")
    left, right = mask.window or (-1, -1)
    visible = torch.zeros(1, 1, q_len, kv_len, dtype=torch.bool)
    for (q0, q1), (k0, k1) in zip(pairwise(cu_q), pairwise(cu_kv), strict=True):
        diagonal = torch.arange(q1 - q0).unsqueeze(1) + ((k1 - k0) - (q1 - q0) if mask.bottom_right else 0)
        ahead = torch.arange(k1 - k0) - diagonal
        sees = torch.ones_like(ahead, dtype=torch.bool)
        if mask.causal:
            sees &= ahead <= 0
        if left >= 0:
            sees &= ahead >= -left
        if right >= 0:
            sees &= ahead <= right
        visible[:, :, q0:q1, k0:k1] = sees
    return visible


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | Tensor | MaskFunction | None = None,
    *,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention as textbooks write it, on whole sequences, in quadratic memory and the inputs' precision.

    The arguments are those of `attention`. `mask` may also be a boolean tensor that broadcasts to
    `[batch, heads, queries, keys]`, or a function of such broadcast indices `(batch, head, query, key)`;
    True is visible. Ragged lengths are a `Mask` with `cu_seqlens`.
    """
    if q.ndim not in (3, 4) or not q.ndim == k.ndim == v.ndim or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            "q, k and v must be [batch, seq, heads, dim] or [tokens, heads, dim], with the heads of k dividing "
            f"those of q; got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    packed = q.ndim == 3
    if packed:
        q, k, v = q[None], k[None], v[None]
    shape = len(q), q.shape[2], q.shape[1], k.shape[1]
    if mask is None or isinstance(mask, Mask):
        mask = dense_mask(mask or Mask(), *shape[2:])
    elif callable(mask):
        mask = mask(*(torch.arange(n, device=q.device).view(-1, *[1] * (3 - i)) for i, n in enumerate(shape)))
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError("mask must be a Mask, a boolean tensor, or a function that returns one")
    out, lse = dense_attention(q, k, v, mask.to(q.device), q.shape[3] ** -0.5 if scale is None else scale)
    out, lse = (out[0], lse[0]) if packed else (out, lse)
    return (out, lse) if return_lse else out
