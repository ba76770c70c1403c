"""The host's share of a call: on 8 tokens and 2 heads of 16, the kernels take next to no time."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from ...cache.params import InferenceParams
from ...functional import attention
from ...modules.te.dot_product import DotProductAttention
from ...sequence.mask import Mask
from .. import report, timing

_TOKENS, _HEADS, _DIM = 8, 2, 16
_CALLS = 100  # of one sample
_SAMPLES_PER_REPEAT = 10
_COLUMNS: report.Columns = {
    "name": ("", str),
    "seconds": ("microseconds", lambda seconds: f"{seconds * 1e6:.0f}"),
    "over_sdpa": ("over SDPA", "{:.2f}".format),
}


def _training_step(attend: Callable[..., torch.Tensor], like: torch.Tensor) -> Callable[[], object]:
    leaves = [torch.randn_like(like).requires_grad_() for _ in range(3)]
    return lambda: torch.autograd.grad(attend(*leaves), leaves, like)


class _Decoding:
    """A step is `pre_step` and one layer's attention, after a prompt of `_TOKENS`."""

    def __init__(self, prompt: torch.Tensor) -> None:
        self._prompt = prompt
        self._token = prompt[:, :1].clone()
        self._layer = DotProductAttention(_HEADS, _DIM, qkv_format="bshd")
        self._cache = InferenceParams(1, _TOKENS + _CALLS, _HEADS, _DIM, prompt.dtype)

    def restart(self) -> None:
        self._cache.reset()
        self._cache.pre_step({0: _TOKENS})
        self._layer(self._prompt, self._prompt, self._prompt, inference_params=self._cache)

    def step(self) -> object:
        self._cache.pre_step({0: 1})
        return self._layer(self._token, self._token, self._token, inference_params=self._cache)


def _seconds(step: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    began = time.perf_counter()
    for _ in range(_CALLS):
        step()
    return (time.perf_counter() - began) / _CALLS


def _rows(device: torch.device, repeats: int, backend: str | None) -> list[dict[str, Any]]:
    x = torch.randn(1, _TOKENS, _HEADS, _DIM, device=device, dtype=torch.bfloat16 if device.type == "cuda" else None)
    mask, decoding = Mask(causal=True), _Decoding(x)
    steps = {
        "SDPA, forward and backward": _training_step(
            lambda q, k, v: scaled_dot_product_attention(q, k, v, is_causal=True), x.transpose(1, 2)
        ),
        "cpattn, forward and backward": _training_step(lambda q, k, v: attention(q, k, v, mask, backend=backend), x),
        "cpattn, a decoding step": decoding.step,
    }
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + repeats * _SAMPLES_PER_REPEAT):  # the steps take turns, so that a drift falls on all alike
        decoding.restart()
        for name, step in steps.items():
            samples[name].append(_seconds(step, device))
    warm = {name: taken[1:] for name, taken in samples.items()}
    baseline = warm["SDPA, forward and backward"]
    return [
        {
            "name": name,
            "seconds": median(taken),
            "over_sdpa": timing.ratio(taken, baseline),
        }
        for name, taken in warm.items()
    ]


def run(args: argparse.Namespace) -> None:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("PyTorch sees no GPU here; pass --device cpu")
    torch.set_num_threads(args.threads)
    title = f"host time on {_TOKENS} tokens and {_HEADS} heads of {_DIM}, {args.device}"
    rows = _rows(torch.device(args.device), args.repeats, args.backend)
    if args.json != "-":
        print(f"{title}, torch {torch.__version__}\n{report.table(_COLUMNS, rows)}")
    report.write_json(args.json, {"torch": torch.__version__, "results": [{"workload": title, "rows": rows}]})
