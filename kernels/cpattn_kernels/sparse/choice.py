"""Which implementation runs. A kernel must first match the one in PyTorch on a small input, gradients included."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime import fallback
from ..runtime.caches import cached
from .chunked import Chunked
from .cudnn import CudnnSparse
from .interface import Dropout, Forward, Kernels, Keys, Request
from .triton import Triton

_PLAIN = Chunked()
_PREFERRED = {each.name: each for each in (CudnnSparse(), Triton(), _PLAIN)}
NAMES = tuple(_PREFERRED)
_QUERIES, _KEYS = 5, 150  # of the trial
_TOLERANCE = 0.03  # of the error's norm over the result's, in half precision


def _trial(kernels: Kernels, request: Request) -> list[Tensor]:
    generator, device = torch.Generator().manual_seed(0), request.device

    def drawn(*shape: int, dtype: torch.dtype = request.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(device, dtype)

    def as_keys(rows: Tensor) -> Keys:
        if request.is_shared:
            return Keys.shared(rows, request.v_dim)
        return Keys(rows[..., : request.qk_dim], rows[..., request.qk_dim :], is_shared=False)

    q, scale = drawn(_QUERIES, request.heads, request.qk_dim), request.qk_dim**-0.5
    rows = drawn(_KEYS + 1, request.kv_heads, request.qk_dim + request.v_dim * (not request.is_shared))
    rows[-1] = 0
    keys, grads = as_keys(rows), torch.zeros_like(rows, dtype=torch.float32)
    dense = drawn(_QUERIES, request.choices, _KEYS) > 0
    dense[1] = False
    listed = torch.arange(_KEYS, dtype=torch.int32, device=device).where(dense, -1).flip(2)

    if request.term is None:
        dropout = Dropout(drawn(*q.shape[:2], _KEYS) > 0, 0.5) if request.has_dropout else None
        out, lse = kernels.forward(q, keys, listed, scale, dropout)
        dq = kernels.backward(q, keys, listed, scale, dropout, Forward(out, lse, drawn(*out.shape)), as_keys(grads))
        return [out, lse.exp(), dq, grads[:-1]]
    results = []
    for pairs, used in ((listed, slice(None)), (dense, slice(-1))):
        k, numbers = keys.k[used], drawn(*q.shape[:2], dtype=torch.float32)
        results.append(kernels.head_sums(q, k, pairs, request.term, numbers, scale))
        if request.term == "softmax":
            results.append(kernels.forward(q, Keys.shared(k, 1), pairs, scale, None)[1].exp())
        else:
            dsums = drawn(*pairs.shape, dtype=torch.float32)
            results += kernels.head_sums_backward(q, k, pairs, request.term, numbers, dsums, grads[used])
            results.append(grads[:-1].clone())
    return results


def _mismatch(kernels: Kernels, request: Request) -> str | None:
    pairs = zip(_trial(kernels, request), _trial(_PLAIN, request), strict=True)
    error = torch.stack([(x.float() - y.float()).norm() / y.float().norm() for x, y in pairs]).max().item()
    return None if error <= _TOLERANCE else f"it is off by {error:.2g}"


@cached(256)
def _refusal(name: str, request: Request) -> str | None:
    kernels = _PREFERRED[name]
    if (reason := kernels.refusal(request)) is not None or kernels is _PLAIN:
        return reason
    return fallback.reason_to_drop(f"backend {name!r}", request.device, lambda: _mismatch(kernels, request))


def choose(request: Request, named: str | None) -> Kernels:
    if named is None:
        names = NAMES if request.device.type == "cuda" else [_PLAIN.name]
        return next(_PREFERRED[name] for name in names if _refusal(name, request) is None)
    if (reason := _refusal(named, request)) is not None:
        raise ValueError(f"backend {named!r} cannot run this call: {reason}")
    return _PREFERRED[named]
