"""Scale, mask and softmax over the last axis of `[batch, heads, queries, keys]`: in Triton, or else in PyTorch."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .bands import FAR
from .indexing.ranges import cdiv
from .merge import accum_dtype
from .runtime import gpu, launch

_PER_PROGRAM = 4096  # scores that a program holds at once


def is_fused(device: torch.device, dtype: torch.dtype) -> bool:
    """On AMD's GPUs only kernels with a self-check run, and these have none."""
    return launch.refusal(device, dtype) is None and not gpu.is_amd(device)


def rows_per_program(keys: int) -> int:
    return max(_PER_PROGRAM >> max(keys - 1, 15).bit_length(), 1)


def _start(name: str, like: Tensor, **arguments: Any) -> None:
    rows, keys = like.shape[:3].numel(), like.shape[3]
    block_m = rows_per_program(keys)
    block_n = _PER_PROGRAM // block_m
    sizes: dict[str, Any] = {"BLOCK_M": block_m, "BLOCK_N": block_n, "WHOLE": keys <= block_n, "num_warps": 8}
    launch.start(f"triton.softmax.{name}", cdiv(rows, block_m), like.device, rows=rows, keys=keys, **sizes | arguments)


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
        batch_stride, head_stride, query_stride, key_stride = (0, 0, 0, 0) if mask is None else mask.stride()
        _start(
            "forward",
            like=x,
            x=x.contiguous(),
            weights=weights,
            lse=lse,
            hidden=mask,
            batch_stride=batch_stride,
            head_stride=head_stride,
            query_stride=query_stride,
            key_stride=key_stride,
            scale=scale,
            lo=lo,
            hi=hi,
            heads=heads,
            queries=queries,
        )
        return weights, lse
    scores = x.to(accum_dtype(x.dtype)) * scale
    if hidden is not None:
        scores.masked_fill_(hidden, -math.inf)
    if lo > 1 - queries or hi < keys - 1:
        scores.masked_fill_(outside(queries, keys, lo, hi, x.device), -math.inf)
    lse = scores.logsumexp(3, keepdim=True)
    return scores.softmax(3).masked_fill_(lse == -math.inf, 0).to(x.dtype), lse


def backward(weights: Tensor, dweights: Tensor, scale: float, delta: Tensor | None = None) -> Tensor:
    """The gradient of `x`. `delta` `[..., 1]` replaces each row's `weights . dweights`, where a row has more keys."""
    if weights.numel() and is_fused(weights.device, weights.dtype):
        dx = weights.new_empty(weights.shape)
        _start(
            "backward",
            like=weights,
            weights=weights.contiguous(),
            dweights=dweights.contiguous(),
            delta=None if delta is None else delta.contiguous(),
            dx=dx,
            scale=scale,
        )
        return dx
    product = weights.to(accum_dtype(weights.dtype)) * dweights
    delta = product.sum(3, keepdim=True) if delta is None else delta
    return (product.sub_(weights * delta) * scale).to(weights.dtype)
