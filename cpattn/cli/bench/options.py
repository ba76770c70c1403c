"""The options of `attention` that the benchmark times, each on the same visible pairs as plain attention."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from ...sequence.mask import Mask
from ..workload import Workload

NAMES = ("sinks", "padding", "widths", "dropout", "softcap", "fp8", "triton")


def variant(name: str, load: Workload, device: torch.device) -> tuple[Workload, int, dict[str, Any]]:
    """The workload, the width of its values, and the keywords for `attention`."""
    if name == "padding":
        # A quarter more slots: on the left of even batch rows, and on the right of odd ones.
        extra, spans = load.seq_len // 4, list(pairwise(load.mask.cu_seqlens or (0, load.seq_len)))
        rows = [[(a + extra, b + extra) for a, b in spans] if row % 2 == 0 else spans for row in range(load.batch)]
        mask = Mask(causal=load.mask.causal, window=load.mask.window, documents=rows)
        return replace(load, seq_len=load.seq_len + extra, mask=mask), load.dim, {}
    keywords: dict[str, dict[str, Any]] = {
        "sinks": {"sinks": torch.zeros(load.heads, device=device, requires_grad=True)},
        "dropout": {"dropout_p": 0.1},
        "softcap": {"softcap": 50.0},
        "triton": {"backend": "triton"},
    }
    return load, max(load.dim * 2 // 3, 1) if name == "widths" else load.dim, keywords.get(name, {})
