"""cpattn beside cuDNN, flash-attn 4 and FlexAttention, and one replayed rank of 8 beside one device.

Forward and backward, with 32/8 heads of 128 in bf16. Each peer runs through its own interface. All ratios come from
one run, whose steps take turns.
"""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import cpattn
from cpattn import Mask
from cpattn.cli import launch, replay, report, timing
from cpattn.cli.bench import baselines
from cpattn.cli.steps import Step, differentiate, random_inputs
from cpattn.cli.workload import Workload, packed_boundaries, prompt_tree, staircase
from cpattn.planning.needs import needs_of
from cpattn.sequence.mask import tree_of
from cpattn_kernels.dispatch import dispatcher, preference, tuning

Attend = Callable[..., Tensor]
RANKS = 8
REPLAYED = f"one rank of {RANKS}"
MASKS = ("causal", "packed", "window", "tree", "staircase")
PEERS = ("cuDNN", "flash-attn 4", "FlexAttention")
FRAMES = 128  # of the staircase
COLUMNS: report.Columns = {
    "name": ("", str),
    "rate": ("TFLOP/s", "{:.3g}".format),
    "of_peer": ("of the faster peer", "{:.1%}".format),
    "of_one_device": ("of one device", "{:.1%}".format),
    "target": ("target", "{:.0%}".format),
}
TARGETS = {"default": 0.97, "untuned": 0.97, "hopper": 0.90}
IRREGULAR_TARGETS = {"default": 1.0, "untuned": 1.0}
RANK_TARGETS = {"causal": 0.92, "packed": 0.85}


def workload(name: str, seq_len: int) -> Workload:
    masks = {
        "causal": Mask(causal=True),
        "packed": Mask(causal=True, cu_seqlens=packed_boundaries(seq_len, seq_len / 16, sigma=1.5, seed=3)),
        "window": Mask(causal=True, window=(seq_len // 8 - 1, 0)),
        "tree": prompt_tree(seq_len),
        "staircase": staircase(seq_len, seq_len // FRAMES),
    }
    return Workload(name, masks[name], "auto", 1, seq_len, heads=32, kv_heads=8, dim=128, dtype=torch.bfloat16)


def mask_function(load: Workload, device: torch.device) -> Callable[..., Tensor]:
    """Of a tree or a staircase, for FlexAttention."""
    tree, frame = tree_of(load.mask), load.seq_len // FRAMES
    if tree is None:
        return lambda batch, head, query, key: key // frame <= query // frame
    on_path = torch.eye(len(tree.parents), dtype=torch.bool)
    for child, parent in enumerate(tree.parents.tolist()):
        if parent >= 0:
            on_path[child] |= on_path[parent]
    on_path, segment = on_path.to(device), torch.repeat_interleave(torch.tensor(tree.lengths)).to(device)
    return lambda batch, head, query, key: on_path[segment[query], segment[key]] & (key <= query)


def cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def flash_attn_4(load: Workload, device: torch.device) -> Attend:
    """Its entry without `cu_seqlens` is the faster."""
    package = importlib.import_module("flash_attn.cute")
    options: dict[str, Any] = {"causal": True, "window_size": load.mask.window or (None, None)}
    if load.mask.cu_seqlens is None:
        return lambda q, k, v: package.flash_attn_func(q, k, v, **options)[0]
    bounds = torch.tensor(load.mask.cu_seqlens, dtype=torch.int32, device=device)
    longest = max(stop - start for start, stop in pairwise(load.mask.cu_seqlens))
    options |= {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": longest, "max_seqlen_k": longest}
    return lambda *qkv: package.flash_attn_varlen_func(*(x.squeeze(0) for x in qkv), **options)[0].unsqueeze(0)


def flex_attention(load: Workload, device: torch.device) -> Attend:
    attend = baselines.flex_attention_for(mask_function(load, device), load.seq_len, device)
    return lambda *qkv: attend(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


def is_irregular(load: Workload) -> bool:
    return load.name in ("tree", "staircase")


def peers_that_run(load: Workload, inputs: Sequence[Tensor], device: torch.device) -> dict[str, Step]:
    makers = {"FlexAttention": flex_attention} if is_irregular(load) else {"flash-attn 4": flash_attn_4}
    if load.name == "causal":
        makers["cuDNN"] = lambda load, device: cudnn
    steps: dict[str, Step] = {}
    for name, make in makers.items():
        if device.type != "cuda":
            print(f"{name} does not run here: it needs a GPU")
            continue
        try:
            step = partial(differentiate, make(load, device), *inputs)
            step()
            steps[name] = step
        except (ImportError, RuntimeError, AssertionError) as error:
            print(f"{name} does not run here: {error!r:.150}")
    return steps


def own_backends(load: Workload, device: torch.device) -> dict[str, str | None]:
    """By row. Once `cpattn tune` has run, the built-in order gets a row of its own."""
    request = replay.request_for(load, device, "forward")
    backends: dict[str, str | None] = {"default": None}
    if tuning.results_for(request) is not None:
        able = (name for name in preference.order(request, timed=[]) if dispatcher.refusal(name, request) is None)
        backends["untuned"] = next(name for name in able if name != "hopper")
    if reason := dispatcher.refusal("hopper", request):
        print(f"hopper is left out: {reason}")
    else:
        backends["hopper"] = "hopper"
    print(f"The default is {dispatcher.choose(request).name}.")
    return backends


def steps_that_run(load: Workload, busiest: int, device: torch.device) -> dict[str, Step]:
    inputs = random_inputs(load, device, load.seq_len, load.heads, load.kv_heads)
    steps: dict[str, Step] = {
        row: partial(differentiate, partial(cpattn.attention, mask=load.mask, backend=backend), *inputs)
        for row, backend in own_backends(load, device).items()
    }
    steps |= peers_that_run(load, inputs, device)
    replayed = replay.step(load, strategy="p2p", a2a_size=1, ranks=RANKS, rank=busiest, device=device, backend=None)
    return steps | {REPLAYED: replayed}


def compare(load: Workload, device: torch.device, repeats: int) -> str:
    layout = load.problem(RANKS, device.type).layout
    pairs = needs_of(load.mask, layout, layout).work
    steps = steps_that_run(load, int(pairs.argmax()), device)
    times = timing.seconds(list(steps.values()), repeats, device)
    flop = load.flop(float(pairs.sum()))
    rates = {name: flop / median(taken) / 1e12 for name, taken in zip(steps, times, strict=True)}
    rates[REPLAYED] /= RANKS
    peer = max((rates[name] for name in PEERS if name in rates), default=None)
    targets, rows = IRREGULAR_TARGETS if is_irregular(load) else TARGETS, []
    for name, rate in rates.items():
        if name == REPLAYED:
            ratios = {"of_one_device": rate / rates["default"], "target": RANK_TARGETS.get(load.name)}
        else:
            ratios = {"of_peer": peer and rate / peer, "target": peer and targets.get(name)}
        rows.append({"name": name, "rate": rate} | ratios)
    return f"{load}\n{report.table(COLUMNS, rows)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--mask", nargs="+", choices=MASKS, default=MASKS)
    parser.add_argument("--seq-len", type=int, default=32_768)
    parser.add_argument("--repeats", type=int, default=11)
    args = parser.parse_args()
    with launch.joined(args.device) as device:
        for name in args.mask:
            print(compare(workload(name, args.seq_len), device, args.repeats), flush=True)


if __name__ == "__main__":
    main()
