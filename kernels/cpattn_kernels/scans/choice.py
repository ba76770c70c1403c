"""Which scan runs. Another package's must first match ours on a small input, gradients included."""

from __future__ import annotations

from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..indexing.ranges import ints
from ..runtime import fallback
from ..runtime.caches import cached
from .chunked import ChunkedScan
from .fla import FlaScan
from .interface import Pieces, Scan, Selection, Tokens

NAMES = ("torch", "fla")
_LENGTHS = (70, 1, 37)
_TOLERANCE = 0.04  # of the error's norm over the result's, in half precision


class _Request(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    key_dim: int
    value_dim: int
    group: int  # heads per key head
    has_beta: bool
    has_channel_gates: bool


def _trial(scan_class: type[Scan], request: _Request) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    rows, heads = sum(_LENGTHS), 2 * request.group

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(request.device)

    q, k = (normalize(drawn(rows, 2, request.key_dim), dim=2).to(request.dtype) for _ in "qk")
    g = -drawn(rows, heads, *[request.key_dim] * request.has_channel_gates).abs() / 64
    beta = drawn(rows, heads).sigmoid().to(request.dtype) if request.has_beta else None
    tokens = Tokens(q, k, drawn(rows, heads, request.value_dim).to(request.dtype), g, beta)
    initial = drawn(len(_LENGTHS), heads, request.key_dim, request.value_dim)
    leaves = [x.requires_grad_() for x in (*tokens, initial) if x is not None]
    pieces = Pieces(ints(_LENGTHS), request.device)
    scan, some = scan_class(tokens, pieces), Selection(pieces, ints([0, 2]))
    results = [scan.outputs(initial), scan.summaries(some), scan.transitions(some)]
    return [*results, *torch.autograd.grad(results, leaves, [drawn(*x.shape).to(x.dtype) for x in results])]


def _mismatch(request: _Request) -> str | None:
    with torch.inference_mode(False), torch.enable_grad():
        pairs = zip(_trial(FlaScan, request), _trial(ChunkedScan, request), strict=True)
        error = torch.stack([(x.float() - y.float()).norm() / y.float().norm() for x, y in pairs]).max().item()
    return None if error <= _TOLERANCE else f"it is off by {error:.2g}"


@cached(64)
def _failed_check(request: _Request) -> str | None:
    return fallback.reason_to_drop("backend 'fla'", request.device, lambda: _mismatch(request))


@cached(8)
def _absence(device_type: str) -> str | None:
    if device_type != "cuda":
        return "it needs CUDA tensors"
    return None if find_spec("fla") else "it is not installed; pip install flash-linear-attention"


def choose(tokens: Tokens, named: str | None) -> type[Scan]:
    if named == "torch":
        return ChunkedScan
    k, v = tokens.k, tokens.v
    reason = _absence(v.device.type)
    if reason is None and v.dtype not in (torch.bfloat16, torch.float16):
        reason = "it takes only bfloat16 and float16"
    if reason is None:
        sizes = k.shape[2], v.shape[2], v.shape[1] // k.shape[1]
        reason = _failed_check(_Request(v.device, v.dtype, *sizes, tokens.beta is not None, tokens.g.ndim == 3))
    if reason is not None and named is not None:
        raise ValueError(f"backend 'fla' cannot run this call: {reason}")
    return FlaScan if reason is None else ChunkedScan
