"""A tiny trial of a backend against the reference, run before its first use on a device."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from . import dropout, fp8
from .bands import Bands
from .kernel import Backend, Block, Grads, Queries, Request
from .merge import Running, wide
from .ranges import Ranges, ints
from .reference import dense_attention
from .scores import Dense, Scores

# One band of each kind that the backends treat apart, as (q0, q1, k0, k1, lo, hi): causal with more
# keys than queries, causal with more queries than keys, a window, a lower edge, and a full rectangle.
_BANDS = (
    (0, 20, 0, 30, -99, 10),
    (20, 36, 30, 35, -99, 10),
    (36, 70, 20, 70, -9, 0),
    (70, 80, 50, 72, -20, 99),
    (80, 90, 5, 40, -99, 99),
)
_QUERIES, _KEYS, _HEADS = 92, 75, 4
FEATURES = frozenset(["softcap", "alibi", "bias", "bias gradient", "visible", "dropout", "max logit", "fp8"])
_SOFTCAP, _DROPOUT = 2.0, 0.25


def _inputs(request: Request) -> dict[str, Tensor]:
    generator, features = torch.Generator().manual_seed(0), request.features
    shapes = {
        "q": (2, _QUERIES, _HEADS, request.qk_dim),
        "k": (2, _KEYS, 2, request.qk_dim),
        "v": (2, _KEYS, 2, request.v_dim),
        "dout": (2, _QUERIES, _HEADS, request.v_dim),
    } | dict.fromkeys(sorted(features & {"bias", "visible"}), (1, _QUERIES, _HEADS, _KEYS))
    inputs = {name: torch.randn(shape, generator=generator, device="cpu") for name, shape in shapes.items()}
    inputs = {name: x > -1 if name == "visible" else x.to(request.dtype) for name, x in inputs.items()}
    inputs |= (
        {"slopes": torch.linspace(0.01, 0.1, _HEADS, device="cpu").view(1, 1, -1, 1)} if "alibi" in features else {}
    )
    return inputs | ({"seed": torch.tensor(5 << 40, device="cpu")} if "dropout" in features else {})


def _reference(inputs: dict[str, Tensor], features: frozenset[str], dtype: torch.dtype) -> dict[str, Tensor]:
    row, column = torch.arange(_QUERIES).unsqueeze(1), torch.arange(_KEYS)
    visible = torch.zeros(_QUERIES, _KEYS, dtype=torch.bool)
    for q0, q1, k0, k1, lo, hi in _BANDS:
        visible[q0:q1, k0:k1] = ((lo <= column - row) & (column - row <= hi))[q0:q1, k0:k1]
    leaves = {
        name: inputs[name].to(dtype, copy=True).requires_grad_() for name in ("q", "k", "v", "bias") if name in inputs
    }
    bias, factor = leaves.get("bias", torch.zeros(1, 1, 1, 1)).transpose(1, 2), None
    if "visible" in inputs:
        visible = visible & inputs["visible"].transpose(1, 2)
    if "slopes" in inputs:
        bias = bias - inputs["slopes"].transpose(1, 2).to(wide(dtype)) * (column - row).abs()
    if "seed" in inputs:
        batch, head = torch.arange(2).view(-1, 1, 1, 1), torch.arange(_HEADS).view(-1, 1, 1)
        factor = dropout.kept(inputs["seed"], _DROPOUT, batch, head, row, column).to(wide(dtype)) / (1 - _DROPOUT)
    q, k, v, softcap = leaves["q"], leaves["k"], leaves["v"], _SOFTCAP if "softcap" in features else None
    out, _, largest = dense_attention(q, k, v, visible, q.shape[3] ** -0.5, softcap=softcap, bias=bias, dropout=factor)
    grads = torch.autograd.grad(out, list(leaves.values()), inputs["dout"].to(dtype))
    results = {"out": out, "max logit": largest} | {f"d{name}": x for name, x in zip(leaves, grads, strict=True)}
    return {name: x.detach().double() for name, x in results.items()}


def _run(backend: Backend, inputs: dict[str, Tensor], features: frozenset[str]) -> dict[str, Tensor]:
    q, k, v, dout = (inputs[name] for name in ("q", "k", "v", "dout"))
    dbias = torch.zeros_like(inputs["bias"], dtype=wide(q.dtype)) if "bias gradient" in features else None
    largest = q.new_full((1, 1, _HEADS, 1), -math.inf, dtype=wide(q.dtype)) if "max logit" in features else None
    scores = Scores(
        scale=q.shape[3] ** -0.5,
        softcap=_SOFTCAP if "softcap" in features else None,
        slopes=inputs.get("slopes"),
        bias=Dense(inputs["bias"], dbias) if "bias" in inputs else None,
        visible=Dense(inputs["visible"]) if "visible" in inputs else None,
        dropout_p=_DROPOUT * ("seed" in inputs),
        seed=inputs.get("seed"),
        max_logit=largest,
        fp8=fp8.Fp8(torch.full([4], 2.0**-5, device=q.device), fp8.E5M2) if "fp8" in features else None,
    )
    if scores.fp8:
        k, v = scores.fp8.encode("k", k).view(torch.uint8), scores.fp8.encode("v", v).view(torch.uint8)
    block = Block(Bands.of(*ints(_BANDS).T), Ranges.whole(_QUERIES), Ranges.whole(_KEYS))
    running, grads = Running(q, v.shape[3]), Grads.like(q, k, v)
    backend.forward(q, k, v, block, scores, running)
    out, lse = running.result()
    backend.backward(Queries(q, out, lse, dout), k, v, block, scores, grads)
    results = dict(
        zip(("out", "dq", "dk", "dv", "dbias", "max logit"), (out, *grads.result(), dbias, largest), strict=True)
    )
    return {name: x.cpu().double().squeeze() for name, x in results.items() if x is not None}


def failure(backend: Backend, request: Request) -> str | None:
    """How `backend` went wrong with this device, dtype, head size and options, or `None` if it did not."""
    inputs = _inputs(request)
    try:
        results = _run(backend, {name: x.to(request.device) for name, x in inputs.items()}, request.features)
    except torch.OutOfMemoryError:
        raise  # says nothing about the backend
    except Exception as error:
        return f"it raised {type(error).__name__}: {error}"
    # Autograd is switched off inside an operator, but only for the calling thread.
    with ThreadPoolExecutor(1) as thread:
        exact, plain = thread.map(partial(_reference, inputs, request.features), (torch.float64, request.dtype))
    # FP8 keeps two or three bits, which leaves errors of about a tenth.
    slack = 0.2 if "fp8" in request.features else 1e-5
    failures = (
        compare(name, got, exact[name].squeeze(), plain[name].squeeze(), slack) for name, got in results.items()
    )
    return next(filter(None, failures), None)


def compare(name: str, got: Tensor, want: Tensor, rounded: Tensor, slack: float = 1e-5) -> str | None:
    """How `got` is further from `want` than `rounded`, the reference in its dtype, can explain."""
    # Wide enough that rounding never drops a sound backend; a wrong mask errs a hundredfold more.
    error, allowed = (got - want).norm(), 4 * (rounded - want).norm() + slack * want.norm()
    return None if error <= allowed else f"its {name} is off by {error:.3g}, where rounding explains {allowed:.3g}"
