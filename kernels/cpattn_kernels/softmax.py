"""Scale, mask and softmax over the last axis of `[batch, heads, queries, keys]`: in Triton, or else in PyTorch."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .bands import FAR
from .merge import wide
from .triton import launch

_PER_PROGRAM = 4096  # scores that a program holds at once


def is_fused(device: torch.device, dtype: torch.dtype) -> bool:
    return launch.refusal(device, dtype) is None


def rows_per_program(keys: int) -> int:
    return max(_PER_PROGRAM >> max(keys - 1, 15).bit_length(), 1)


def _start(name: str, x: Tensor, *arguments: object) -> None:
    rows, height = x.shape[:3].numel(), rows_per_program(x.shape[3])
    step = _PER_PROGRAM // height
    sizes = {"HEIGHT": height, "STEP": step, "WHOLE": x.shape[3] <= step, "num_warps": 8}
    launch.start("softmax", name, -(-rows // height), x, *arguments, rows, x.shape[3], **sizes)


def outside(queries: int, keys: int, lo: int, hi: int, device: torch.device) -> Tensor:
    """`[queries, keys]`: True unless `lo <= key - query <= hi`."""
    ahead = torch.arange(keys, device=device) - torch.arange(queries, device=device).unsqueeze(1)
    return (ahead < lo) | (ahead > hi)


def forward(
    x: Tensor, scale: float, hidden: Tensor | None = None, lo: int = -FAR, hi: int = FAR
) -> tuple[Tensor, Tensor]:
    """The weights and their `lse` `[..., 1]`, over the pairs with `lo <= key - query <= hi` that are not `hidden`.

    A row without such a pair gives zeros and `-inf`.
    """
    _, heads, queries, keys = x.shape
    lo, hi = (min(max(edge, -queries), keys) for edge in (lo, hi))
    if x.numel() and is_fused(x.device, x.dtype):
        weights, lse = x.new_empty(x.shape), x.new_empty(*x.shape[:3], 1, dtype=torch.float32)
        mask = None if hidden is None else hidden.expand(x.shape).view(torch.uint8)
        strides = (0, 0, 0, 0) if mask is None else mask.stride()
        _start("forward", x.contiguous(), weights, lse, mask, *strides, scale, lo, hi, heads, queries)
        return weights, lse
    scores = x.to(wide(x.dtype)) * scale
    if hidden is not None:
        scores.masked_fill_(hidden, -math.inf)
    if lo > 1 - queries or hi < keys - 1:
        scores.masked_fill_(outside(queries, keys, lo, hi, x.device), -math.inf)
    lse = scores.logsumexp(3, keepdim=True)
    return scores.softmax(3).masked_fill_(lse == -math.inf, 0).to(x.dtype), lse


def backward(weights: Tensor, dweights: Tensor, scale: float, delta: Tensor | None = None) -> Tensor:
    """The gradient of `x`. `delta` `[..., 1]` replaces each row's `weights . dweights`, where a row has more keys."""
    if weights.numel() and is_fused(weights.device, weights.dtype):
        dx, delta = weights.new_empty(weights.shape), None if delta is None else delta.contiguous()
        _start("backward", weights.contiguous(), dweights.contiguous(), delta, dx, scale)
        return dx
    product = weights.to(wide(weights.dtype)) * dweights
    delta = product.sum(3, keepdim=True) if delta is None else delta
    return (product.sub_(weights * delta) * scale).to(weights.dtype)
