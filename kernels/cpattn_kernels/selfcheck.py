"""A tiny trial of a backend against the reference, run before its first use on a device."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from .bands import Bands
from .kernel import Backend, Block, Grads, Queries, Request
from .merge import Running
from .ranges import Ranges, ints
from .reference import dense_attention
from .scores import Scores

# One band of each kind that the backends treat apart, as (q0, q1, k0, k1, lo, hi): causal with more
# keys than queries, causal with more queries than keys, a window, a lower edge, and a full rectangle.
_BANDS = (
    (0, 20, 0, 30, -99, 10),
    (20, 36, 30, 35, -99, 10),
    (36, 70, 20, 70, -9, 0),
    (70, 80, 50, 72, -20, 99),
    (80, 90, 5, 40, -99, 99),
)
_QUERIES, _KEYS = 92, 75


def _reference(inputs: list[Tensor], scores: Scores, dtype: torch.dtype) -> list[Tensor]:
    row, column = torch.arange(_QUERIES).unsqueeze(1), torch.arange(_KEYS)
    visible = torch.zeros(_QUERIES, _KEYS, dtype=torch.bool)
    for q0, q1, k0, k1, lo, hi in _BANDS:
        visible[q0:q1, k0:k1] = ((lo <= column - row) & (column - row <= hi))[q0:q1, k0:k1]
    q, k, v, dout = (x.to(dtype, copy=True).requires_grad_() for x in inputs)
    out, _, _ = dense_attention(q, k, v, visible, scores.scale, softcap=scores.softcap)
    return [x.detach().double() for x in (out, *torch.autograd.grad(out, (q, k, v), dout))]


def _run(backend: Backend, inputs: list[Tensor], scores: Scores) -> list[Tensor]:
    q, k, v, dout = inputs
    block = Block(Bands.of(*ints(_BANDS).T), Ranges.whole(_QUERIES), Ranges.whole(_KEYS))
    running, grads = Running(q, v.shape[3]), Grads.like(q, k, v)
    backend.forward(q, k, v, block, scores, running)
    out, lse = running.result()
    backend.backward(Queries(q, out, lse, dout, None), k, v, block, scores, grads)
    return [out, *grads.result()]


def failure(backend: Backend, request: Request) -> str | None:
    """How `backend` went wrong on this device, dtype and head size, or `None` if it did not."""
    generator = torch.Generator().manual_seed(0)
    qk, v = request.qk_dim, request.v_dim
    shapes = (2, _QUERIES, 4, qk), (2, _KEYS, 2, qk), (2, _KEYS, 2, v), (2, _QUERIES, 4, v)
    inputs = [torch.randn(shape, generator=generator, device="cpu").to(request.dtype) for shape in shapes]
    scores = Scores(qk**-0.5, softcap=2.0 if "softcap" in request.features else None)
    try:
        results = [x.cpu().double() for x in _run(backend, [x.to(request.device) for x in inputs], scores)]
    except torch.OutOfMemoryError:
        raise  # says nothing about the backend
    except Exception as error:
        return f"it raised {type(error).__name__}: {error}"
    # Autograd is switched off inside an operator, but only for the calling thread.
    with ThreadPoolExecutor(1) as thread:
        exact, plain = thread.map(partial(_reference, inputs, scores), (torch.float64, request.dtype))
    for name, got, want, rounded in zip(("out", "dq", "dk", "dv"), results, exact, plain, strict=True):
        # Wide enough that rounding never drops a sound backend; a wrong mask errs a hundredfold more.
        error_size, allowed = (got - want).norm(), 4 * (rounded - want).norm() + 1e-9
        if not error_size <= allowed:
            return f"its {name} is off by {error_size:.3g}, where rounding explains {allowed:.3g}"
    return None
