"""cpattn beside cuDNN and flash-attn 4, each through its own interface, and one replayed rank of 8 beside one device.

Forward and backward, causal, with 32/8 heads of 128 in bf16. All ratios come from one run, whose steps take turns.
"""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from statistics import median

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import cpattn
from cpattn import Mask
from cpattn.cli import launch, report, timing
from cpattn.cli.bench import replay
from cpattn.cli.steps import Step, differentiate, random_inputs
from cpattn.cli.workload import Workload, packed_boundaries
from cpattn.planning.needs import needs_of

RANKS = 8
REPLAYED = f"one rank of {RANKS}"
PEERS = ("cuDNN", "flash-attn 4")
COLUMNS: report.Columns = {
    "name": ("", str),
    "rate": ("TFLOP/s", "{:.3g}".format),
    "of_peer": ("of the faster peer", "{:.1%}".format),
    "of_one_device": ("of one device", "{:.1%}".format),
    "target": ("target", "{:.0%}".format),
}
TARGETS = {"default": 0.97, "hopper": 0.90}
RANK_TARGETS = {"causal": 0.92, "packed": 0.85}


def workloads(seq_len: int) -> Iterator[Workload]:
    masks = {
        "causal": Mask(causal=True),
        "packed": Mask(causal=True, cu_seqlens=packed_boundaries(seq_len, seq_len / 16, sigma=1.5, seed=3)),
        "window": Mask(causal=True, window=(seq_len // 8 - 1, 0)),
    }
    for name, mask in masks.items():
        yield Workload(name, mask, "auto", 1, seq_len, heads=32, kv_heads=8, dim=128, dtype=torch.bfloat16)


def cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def flash_attn_4(load: Workload, cu_seqlens: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    bounds = load.mask.cu_seqlens or (0, load.seq_len)
    longest = max(stop - start for start, stop in pairwise(bounds))
    result = importlib.import_module("flash_attn.cute").flash_attn_varlen_func(
        q.squeeze(0),
        k.squeeze(0),
        v.squeeze(0),
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        causal=True,
        window_size=load.mask.window or (None, None),
    )
    return result[0].unsqueeze(0)


def steps_that_run(load: Workload, busiest: int, device: torch.device, with_hopper: bool) -> dict[str, Step]:
    inputs = random_inputs(load, device, load.seq_len, load.heads, load.kv_heads)
    cu_seqlens = torch.tensor(load.mask.cu_seqlens or (0, load.seq_len), dtype=torch.int32, device=device)
    attends = {"default": partial(cpattn.attention, mask=load.mask)}
    if with_hopper:
        attends["hopper"] = partial(cpattn.attention, mask=load.mask, backend="hopper")
    if load.name == "causal":
        attends["cuDNN"] = partial(cudnn)
    attends["flash-attn 4"] = partial(flash_attn_4, load, cu_seqlens)
    steps: dict[str, Step] = {name: partial(differentiate, attend, *inputs) for name, attend in attends.items()}
    for name in PEERS:
        try:
            steps.get(name, list)()
        except (ImportError, RuntimeError) as error:
            print(f"{name} does not run here: {str(error).splitlines()[0]}")
            del steps[name]
    setting = {"a2a_size": 1, "ranks": RANKS, "rank": busiest}
    return steps | {REPLAYED: replay.step(load, strategy="p2p", device=device, backend=None, **setting)}


def compare(load: Workload, device: torch.device, repeats: int) -> str:
    layout = load.problem(RANKS, device.type).layout
    pairs = needs_of(load.mask, layout, layout).work
    probe = torch.empty(1, load.heads, load.dim, dtype=load.dtype, device=device)
    hopper_refusal = cpattn.explain_backends(probe, probe, probe, load.mask)["hopper"]
    if hopper_refusal is not None:
        print(f"hopper is left out: {hopper_refusal}")
    steps = steps_that_run(load, int(pairs.argmax()), device, with_hopper=hopper_refusal is None)
    times = timing.seconds(list(steps.values()), repeats, device)
    flop = load.flop(float(pairs.sum()))
    rates = {name: flop / median(taken) / 1e12 for name, taken in zip(steps, times, strict=True)}
    rates[REPLAYED] /= RANKS
    peer = max((rates[name] for name in PEERS if name in rates), default=None)
    rows = []
    for name, rate in rates.items():
        if name == REPLAYED:
            ratios = {"of_one_device": rate / rates["default"], "target": RANK_TARGETS.get(load.name)}
        else:
            ratios = {"of_peer": peer and rate / peer, "target": peer and TARGETS.get(name)}
        rows.append({"name": name, "rate": rate} | ratios)
    return f"{load}\n{report.table(COLUMNS, rows)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--seq-len", type=int, default=32_768)
    parser.add_argument("--repeats", type=int, default=11)
    args = parser.parse_args()
    with launch.joined(args.device) as device:
        for load in workloads(args.seq_len):
            print(compare(load, device, args.repeats), flush=True)


if __name__ == "__main__":
    main()
