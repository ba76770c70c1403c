"""`attention`: the checks and the shapes around the operator."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from cpattn_kernels import dispatch
from cpattn_kernels.kernel import Request

from . import checks, operators
from .mask import Mask
from .sharding import Sharding

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    sharding: Sharding | None = None,
    *,
    kv_sharding: Sharding | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention of this rank's queries over the keys of all ranks.

    Args:
        q: `[batch, seq, heads, dim]` or `[tokens, heads, dim]`, with any strides.
        k: Like `q`, with `kv_heads` heads. `kv_heads` divides `heads`.
        v: Like `k`. Its `dim` may differ.
        mask: In positions of the whole sequence. `None` shows every key.
        sharding: The split of the sequence. Without it the call is local and communicates nothing.
        kv_sharding: The split of the keys, for cross attention.
        scale: The factor on `q . k`; by default `dim ** -0.5`.
        return_lse: Also return the natural logarithm of the softmax's denominator,
            `[batch, heads, seq]` or `[heads, tokens]`. It is differentiable.
        backend: A name from `explain_backends`, to force that backend.

    Returns:
        `out`, in the form of `q`, or `(out, lse)`. A query that sees no key gives 0 and `-inf`.
    """
    q, k, v = _check_tensors(q, k, v)
    if mask is not None:
        checks.instance("mask", mask, Mask, "Describe it with cpattn.Mask.")
    if scale is not None and (not isinstance(scale, Real) or not -math.inf < scale < math.inf):
        raise ValueError(f"scale must be a finite number, got {scale!r}")
    packed = q.ndim == 3
    if packed:
        q, k, v = q[None], k[None], v[None]
    out, lse = operators.forward(
        q,
        k,
        v,
        None if mask is None else mask._tensor,
        *_encode_shardings(sharding, kv_sharding),
        q.shape[3] ** -0.5 if scale is None else float(scale),
        checks.flag("return_lse", return_lse),
        backend,
    )
    if not return_lse:
        return out.squeeze(0) if packed else out
    lse = lse.squeeze(3).transpose(1, 2).contiguous()
    return (out.squeeze(0), lse.squeeze(0)) if packed else (out, lse)


def explain_backends(q: Tensor, k: Tensor, v: Tensor) -> dict[str, str | None]:
    """For each backend, in order of preference, why it would be passed over, or `None` if it can run."""
    q, k, v = _check_tensors(q, k, v)
    request = Request(q.device, q.dtype, q.shape[-1], v.shape[-1])
    return {name: dispatch.refusal(name, request) for name in dispatch.BACKENDS}


def _encode_shardings(sharding: Sharding | None, kv_sharding: Sharding | None) -> tuple[Any, Any, Any]:
    if sharding is None:
        if kv_sharding is not None:
            raise ValueError("kv_sharding needs sharding too, for the queries")
        return None, None, None
    kv_sharding = sharding if kv_sharding is None else kv_sharding
    checks.instance("sharding", sharding, Sharding, "Make one with cp.sharding(seq_len).")
    checks.instance("kv_sharding", kv_sharding, Sharding, "Make one with cp.sharding(kv_len).")
    if kv_sharding._encoded_team != sharding._encoded_team:
        raise ValueError("sharding and kv_sharding must come from the same ContextParallel")
    return sharding.layout._tensor, kv_sharding.layout._tensor, sharding._encoded_team


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Refuse tensors that do not fit together. Under autocast, cast them as PyTorch's attention does."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        checks.instance(name, x, Tensor)
        if x.is_nested or x.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor; pack ragged rows and pass Mask(cu_seqlens=...)")
        if x.ndim not in (3, 4) or x.ndim != q.ndim:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; q, k and v must all be [batch, seq, heads, dim] "
                "or all be [tokens, heads, dim]"
            )
        if x.dtype not in _DTYPES:
            raise TypeError(f"{name} has dtype {x.dtype}; use float64, float32, bfloat16 or float16")
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device} but q is on {q.device}; move them to one device")
        if 0 in (x.shape[-2], x.shape[-1]):
            raise ValueError(f"{name} has shape {tuple(x.shape)}; heads and dim must be at least 1")
    if q.device.type != "meta" and torch.is_autocast_enabled(q.device.type):
        low = torch.get_autocast_dtype(q.device.type)
        q, k, v = (x if x.dtype == torch.float64 else x.to(low) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k and v may differ only in their last dim, got {tuple(k.shape)} and {tuple(v.shape)}")
    if q.shape[:-3] != k.shape[:-3]:
        raise ValueError(f"q has batch size {q.shape[0]} but k has {k.shape[0]}; the order is [batch, seq, heads, dim]")
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q and k must have one head dim, got {q.shape[-1]} and {k.shape[-1]}")
    if q.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"q has {q.shape[-2]} heads, which is no multiple of the {k.shape[-2]} heads of k and v. "
            "Heads are the second to last axis."
        )
    return q, k, v
