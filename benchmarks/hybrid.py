"""Recurrent layers and a hybrid model at 16K tokens: all CPU ranks against one.

torchrun --nproc-per-node 2 benchmarks/hybrid.py
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

import cpattn
from cpattn.cli import launch
from cpattn.cli.workload import packed_boundaries
from small_models import Step, against_one_rank, build, parallel, training_step

TOKENS, HEADS, DIM = 16_384, 4, 64
MASKS = {
    "one document": cpattn.Mask(causal=True),
    "packed": cpattn.Mask(causal=True, cu_seqlens=packed_boundaries(TOKENS, 1024, 1.5, 3)),
}
QWEN = {
    "num_hidden_layers": 4,  # three recurrent layers, then one of attention
    "linear_num_key_heads": HEADS // 2,
    "linear_num_value_heads": HEADS,
    "linear_key_head_dim": DIM,
    "linear_value_head_dim": DIM,
}


def layer_step(kind: str, mask: cpattn.Mask, group: Any) -> Step:
    """The convolution and the scan, without the projections, which would only raise the share that splits evenly."""
    sharding = cpattn.ContextParallel(group).sharding(TOKENS, mask=mask)
    rows = len(sharding.positions)
    x, taps = torch.randn(1, rows, 3 * HEADS * DIM, requires_grad=True), torch.randn(3 * HEADS * DIM, 4) / 2
    gates = torch.randn(1, rows, HEADS, DIM, requires_grad=True)

    def scan(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if kind == "Mamba-2":
            return cpattn.mamba2_scan(v, softplus(gates[..., 0] - 4), -torch.ones(HEADS), k, q, sharding=sharding)
        g = -softplus((gates if kind == "delta rule, gate per channel" else gates[..., 0]) - 4)
        return cpattn.gated_delta_rule(q, k, v, g, gates[..., 1].sigmoid(), normalize_qk=True, sharding=sharding)

    def step() -> None:
        mixed = cpattn.causal_conv1d(x, taps, activation="silu", sharding=sharding)
        scan(*mixed.unflatten(2, (3, HEADS, DIM)).unbind(2)).sum().backward()
        x.grad = gates.grad = None

    return step


if __name__ == "__main__":
    with launch.joined("cpu"):
        for layer in ("delta rule", "delta rule, gate per channel", "Mamba-2"):
            for name, documents in MASKS.items():
                against_one_rank(f"{layer}, {name}", partial(layer_step, layer, documents))
        against_one_rank("Qwen3.5", lambda group: training_step(parallel(build("qwen3_5_text", **QWEN), group), TOKENS))
