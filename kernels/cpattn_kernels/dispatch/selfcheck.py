"""A small trial of a backend against the reference, run before its first use on a device.

Kernels are compiled for the number of query heads per key head, so a trial has the job's. A persistent kernel's
block takes several jobs, and a fault may show only in its second. So the device gets enough copies of the batch to
have more jobs than multiprocessors, and every copy is compared.
"""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import dropout, fp8
from ..accumulators import SoftmaxAccumulator
from ..bands import Bands
from ..indexing.ranges import Ranges, ints
from ..kernel import DETERMINISM, Backend, Block, Grads, Queries, Request
from ..merge import accum_dtype
from ..reference import dense_attention
from ..runtime import fallback, gpu
from ..runtime.uploads import refuse_if_capturing
from ..scores import Dense, Scores

# The features that a trial exercises. A backend is tried once for each set of them.
FEATURES = frozenset(
    [
        "softcap",
        "alibi",
        "bias",
        "bias gradient",
        "lse gradient",
        "visible",
        "dropout",
        "max logit",
        "fp8",
        *DETERMINISM,
    ]
)
_KV_HEADS, _BATCH = 2, 2
_PER_BATCH_ROW = ("q", "k", "v", "dout", "dlse")
_GROUP_PER_TILE = 4  # where a kernel puts a group's heads into one tile, about so many fill it in a trial
_SOFTCAP, _DROPOUT = 2.0, 0.25


@dataclass(frozen=True)
class Trial:
    """Disjoint bands, as `(q0, q1, k0, k1, lo, hi)`, in one or more rounds."""

    queries: int
    keys: int
    rounds: tuple[tuple[tuple[int, ...], ...], ...]
    nan_in_padding: bool = False

    def visible(self) -> Tensor:
        ahead = torch.arange(self.keys, device="cpu") - torch.arange(self.queries, device="cpu").unsqueeze(1)
        visible = torch.zeros_like(ahead, dtype=torch.bool)
        for bands in self.rounds:
            for q0, q1, k0, k1, lo, hi in bands:
                visible[q0:q1, k0:k1] |= ((lo <= ahead) & (ahead <= hi))[q0:q1, k0:k1]
        return visible

    def blocks(self) -> list[Block]:
        queries, keys = Ranges.whole(self.queries), Ranges.whole(self.keys)
        return [Block(Bands.of(*ints(bands).T), queries, keys) for bands in self.rounds]


# One band of each kind that the backends treat apart, queries that see nothing, and then a lone segment.
QUICK = Trial(
    queries=92,
    keys=90,
    rounds=(
        (
            (0, 20, 0, 30, -99, 10),  # causal, with more keys than queries
            (20, 34, 30, 35, -99, 10),  # causal, with more queries than keys
            (36, 70, 20, 70, -9, 0),  # a window
            (70, 80, 50, 72, -20, 99),  # a lower edge
            (80, 90, 5, 40, -99, 99),  # a full rectangle
        ),
        ((28, 40, 75, 90, 47, 50),),
    ),
)
# For a job whose mask is full or causal. Its calls have one segment for each batch row, which may take other kernels.
DENSE = Trial(queries=72, keys=100, rounds=(((0, 70, 0, 75, -99, 5),), ((3, 72, 75, 100, -99, 99),)))
# For `cpattn tune`: many tiles and steps, a second round that merges, and padding.
THOROUGH = Trial(
    queries=1100,
    keys=1200,
    rounds=(
        ((0, 600, 0, 600, -9999, 0), (610, 613, 610, 613, -9999, 0), (620, 1090, 620, 1090, -290, 0)),
        ((100, 500, 700, 1190, -9999, 9999), (620, 1090, 3, 300, -900, 9999)),
    ),
    nan_in_padding=True,
)


def requests_for(request: Request) -> list[Request]:
    """What to check before a backend serves `request`. Requests that run the same kernels give the same."""
    plain = Request(request.device, request.dtype, request.qk_dim, request.v_dim, request.features & FEATURES)
    work = "dense" if request.work == "dense" else "packed"
    return [plain._replace(work=work, groups=(group,), has_documents=request.has_documents) for group in request.groups]


def _heads(request: Request) -> int:
    (group,) = request.groups
    return _KV_HEADS * group


def _copies(request: Request) -> int:
    """How often the device gets the batch."""
    if request.features & {"dropout", "bias gradient"}:  # they depend on the whole batch; no persistent kernel has them
        return 1
    jobs = _BATCH * max(_KV_HEADS, _heads(request) // _GROUP_PER_TILE)  # at least, in each call
    return gpu.multiprocessors(request.device) // jobs + 1


def _inputs(request: Request, trial: Trial) -> dict[str, Tensor]:
    generator, heads = torch.Generator().manual_seed(0), _heads(request)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(request.dtype)

    inputs = {
        "q": normal(_BATCH, trial.queries, heads, request.qk_dim),
        "k": normal(_BATCH, trial.keys, _KV_HEADS, request.qk_dim),
        "v": normal(_BATCH, trial.keys, _KV_HEADS, request.v_dim),
        "dout": normal(_BATCH, trial.queries, heads, request.v_dim),
    }
    if "bias" in request.features:
        inputs["bias"] = normal(1, trial.queries, heads, trial.keys)
    if "visible" in request.features:
        inputs["visible"] = normal(1, trial.queries, heads, trial.keys) > -1
    if "alibi" in request.features:
        inputs["slopes"] = torch.linspace(0.01, 0.1, heads, device="cpu").view(1, 1, -1, 1)
    if "dropout" in request.features:
        inputs["seed"] = torch.tensor(5 << 40, device="cpu")
    if "lse gradient" in request.features:
        inputs["dlse"] = normal(_BATCH, trial.queries, heads, 1).to(accum_dtype(request.dtype))
    return inputs


def _reference(request: Request, trial: Trial, inputs: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    query, key = torch.arange(trial.queries).unsqueeze(1), torch.arange(trial.keys)
    leaves = {
        name: inputs[name].to(dtype, copy=True).requires_grad_() for name in ("q", "k", "v", "bias") if name in inputs
    }
    visible = trial.visible()
    if "visible" in inputs:
        visible = visible & inputs["visible"].transpose(1, 2)
    bias = leaves.get("bias", torch.zeros(1, 1, 1, 1)).transpose(1, 2)
    if "slopes" in inputs:
        bias = bias - inputs["slopes"].transpose(1, 2).to(accum_dtype(dtype)) * (key - query).abs()
    dropout_factor = None
    if "seed" in inputs:
        batch, head = torch.arange(_BATCH).view(-1, 1, 1, 1), torch.arange(_heads(request)).view(-1, 1, 1)
        kept = dropout.kept(inputs["seed"], _DROPOUT, batch, head, query, key)
        dropout_factor = kept.to(accum_dtype(dtype)) / (1 - _DROPOUT)
    out, lse, max_logit = dense_attention(
        leaves["q"],
        leaves["k"],
        leaves["v"],
        visible,
        request.qk_dim**-0.5,
        softcap=_SOFTCAP if "softcap" in request.features else None,
        bias=bias,
        dropout=dropout_factor,
    )
    outputs, seeds = [out], [inputs["dout"].to(dtype)]
    if "dlse" in inputs:
        outputs.append(lse)
        seeds.append(inputs["dlse"].squeeze(3).transpose(1, 2).to(lse.dtype))
    grads = torch.autograd.grad(outputs, list(leaves.values()), seeds)
    results = {"out": out, "max logit": max_logit} | {f"d{name}": x for name, x in zip(leaves, grads, strict=True)}
    return {name: x.detach().double().squeeze() for name, x in results.items()}


def _scores(request: Request, inputs: dict[str, Tensor]) -> Scores:
    features, device, dtype = request.features, request.device, accum_dtype(request.dtype)
    bias = max_logit = None
    if "bias" in inputs:
        grad = torch.zeros_like(inputs["bias"], dtype=dtype) if "bias gradient" in features else None
        bias = Dense(inputs["bias"], grad)
    if "max logit" in features:
        max_logit = torch.full((1, 1, _heads(request), 1), -math.inf, dtype=dtype, device=device)
    return Scores(
        scale=request.qk_dim**-0.5,
        softcap=_SOFTCAP if "softcap" in features else None,
        slopes=inputs.get("slopes"),
        bias=bias,
        visible=Dense(inputs["visible"]) if "visible" in inputs else None,
        dropout_p=_DROPOUT if "seed" in inputs else 0.0,
        seed=inputs.get("seed"),
        max_logit=max_logit,
        fp8=fp8.Fp8(torch.full([4], 2.0**-5, device=device), fp8.E5M2) if "fp8" in features else None,
    )


def _run(backend: Backend, request: Request, trial: Trial, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each result has a first axis of two: its least and its greatest value over the copies of the batch."""
    copies = _copies(request)
    if trial.nan_in_padding:
        idle_queries, idle_keys = (~trial.visible().any(axis).view(-1, 1, 1) for axis in (1, 0))
        idle = {"q": idle_queries, "dout": idle_queries, "k": idle_keys, "v": idle_keys}
        inputs = inputs | {name: inputs[name].masked_fill(rows, math.nan) for name, rows in idle.items()}
    inputs = {name: x.to(request.device) for name, x in inputs.items()}
    inputs |= {name: inputs[name].repeat(copies, 1, 1, 1) for name in _PER_BATCH_ROW if name in inputs}
    q, k, v, scores = inputs["q"], inputs["k"], inputs["v"], _scores(request, inputs)
    if scores.fp8:
        k, v = scores.fp8.encode("k", k).view(torch.uint8), scores.fp8.encode("v", v).view(torch.uint8)

    blocks = trial.blocks()
    softmax = SoftmaxAccumulator(q, v.shape[3], one_call=len(blocks) == 1)
    for block in blocks:
        backend.forward(q, k, v, block, scores, softmax)
    out, lse = softmax.result()
    queries = Queries(q, out, lse, inputs["dout"], inputs.get("dlse"))
    grads = Grads.like(q, k, v, one_call=len(blocks) == 1)
    for block in blocks:
        backend.backward(queries, k, v, block, scores, grads)

    dq, dk, dv = grads.result()
    dbias = None if scores.bias is None else scores.bias.grad
    by_copy = {name: x.unflatten(0, (copies, -1)) for name, x in {"out": out, "dq": dq, "dk": dk, "dv": dv}.items()}
    by_copy |= {name: x[None] for name, x in {"dbias": dbias, "max logit": scores.max_logit}.items() if x is not None}
    return {name: torch.stack([x.amin(0), x.amax(0)]).cpu().double() for name, x in by_copy.items()}


class Check:
    """A trial with this device, dtype, head size and options. Many backends can share its reference."""

    def __init__(self, request: Request, trial: Trial | None = None) -> None:
        """`request` has one group size."""
        refuse_if_capturing(request.device)
        trial = trial or (DENSE if request.work == "dense" else QUICK)
        self._request = request._replace(has_padding=trial.nan_in_padding)
        self._trial = trial
        self._inputs = _inputs(request, trial)
        # Autograd is switched off inside an operator, but only for the calling thread.
        with ThreadPoolExecutor(1) as thread:
            self._exact = thread.submit(_reference, request, trial, self._inputs, torch.float64).result()
            self._rounded = thread.submit(_reference, request, trial, self._inputs, request.dtype).result()

    def failure(self, backend: Backend) -> str | None:
        """How `backend` went wrong, by an error or by its results; or `None` if it did not."""
        return fallback.failure_of(lambda: self.mismatch(backend))

    def mismatch(self, backend: Backend) -> str | None:
        """How the results of `backend` differ from the reference."""
        results = _run(backend.for_request(self._request), self._request, self._trial, self._inputs)
        # FP8 keeps two or three bits, which leaves errors of about a tenth.
        slack = 0.2 if "fp8" in self._request.features else 1e-5
        for name, extremes in results.items():
            for got in extremes:
                if found := compare(name, got.squeeze(), self._exact[name], self._rounded[name], slack):
                    return found
        return None


def compare(name: str, got: Tensor, want: Tensor, rounded: Tensor, slack: float = 1e-5) -> str | None:
    """How `got` is further from `want` than `rounded`, the reference in its dtype, can explain."""
    # Wide enough that rounding never drops a sound backend; a wrong mask errs a hundredfold more.
    error = (got - want).norm()
    allowed = 4 * (rounded - want).norm() + slack * want.norm()
    return None if error <= allowed else f"its {name} is off by {error:.3g}, where rounding explains {allowed:.3g}"
