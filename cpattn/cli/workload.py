"""The flags that describe an attention problem, shared by the commands."""

from __future__ import annotations

import argparse
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from ..planning.problem import Problem
from ..sequence import layout
from ..sequence.mask import Mask

MASKS = ("causal", "full", "window", "packed")
DTYPES = {
    **dict.fromkeys(("fp64", "float64"), torch.float64),
    **dict.fromkeys(("fp32", "float32"), torch.float32),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "cpu": {"seq_len": 4096, "heads": 8, "kv_heads": 2, "dim": 64, "dtype": "fp32"},
    "cuda": {"seq_len": 32_768, "heads": 32, "kv_heads": 8, "dim": 128, "dtype": "bf16"},
}


def above(bound: float, kind: type = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not bound < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above {bound}, got {text}")
        return kind(text)

    return number


def head_sizes(text: str) -> tuple[int, int]:
    sizes = text.split("/")
    if len(sizes) > 2 or not all(size.isdecimal() and 0 < int(size) <= 1024 for size in sizes):
        raise argparse.ArgumentTypeError(f"must be a head size up to 1024, such as 128 or 192/128; got {text}")
    return int(sizes[0]), int(sizes[-1])


def add_arguments(parser: argparse.ArgumentParser, several_masks: bool) -> None:
    group = parser.add_argument_group("workload", "Where two defaults are given, they are for CPUs and for GPUs.")
    add = group.add_argument
    for name, default in _DEFAULTS["cpu"].items():
        flag, help_ = f"--{name.replace('_', '-')}", f"default: {default} or {_DEFAULTS['cuda'][name]}"
        if name == "dtype":
            add(flag, choices=DTYPES, help=help_)
        else:
            add(flag, type=above(0), help=help_)
    add("--batch", type=above(0), default=1)
    add(
        "--mask",
        choices=MASKS,
        nargs="+" if several_masks else 1,
        help="default: causal, or what the next flags imply",
    )
    add("--window", type=above(-1), help="earlier tokens seen under the window mask (default: 1024)")
    add("--median", type=above(0), help="the median length of the packed, log-normal documents (default: 700)")
    add("--sigma", type=above(0, float), help="the deviation of the logarithm of their lengths (default: 1)")
    add("--seed", type=int, help="default: 0")
    add("--layout", choices=layout.NAMES, default="auto")


def packed_boundaries(seq_len: int, median: float, sigma: float, seed: int) -> list[int]:
    rng, boundaries = random.Random(seed), [0]
    while boundaries[-1] < seq_len:
        boundaries.append(min(boundaries[-1] + math.ceil(rng.lognormvariate(math.log(median), sigma)), seq_len))
    return boundaries


def prompt_tree(seq_len: int) -> Mask:
    """A prompt of half the tokens, with four continuations that each fork in two."""
    parents = [-1, 0, 0, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    branch = seq_len // 2 // (len(parents) - 1)
    branches = [branch] * (len(parents) - 1)
    return Mask.tree([seq_len - sum(branches), *branches], parents)


def staircase(seq_len: int, frame: int) -> Mask:
    """Frames of so many tokens, which each see themselves and all earlier ones."""
    bounds = [*range(0, seq_len, frame), seq_len]
    return Mask(bands=[(start, stop, 0, stop) for start, stop in pairwise(bounds)])


@dataclass(frozen=True)
class Workload:
    name: str
    mask: Mask
    layout: str
    batch: int
    seq_len: int
    heads: int
    kv_heads: int
    dim: int
    dtype: torch.dtype

    def problem(self, ranks: int, device_type: str, nodes: Sequence[int] | None = None) -> Problem:
        split = layout.by_name(self.layout, self.seq_len, ranks, self.mask, nodes)
        return Problem(
            mask=self.mask,
            layout=split,
            kv_layout=split,
            batch=self.batch,
            heads=self.heads,
            kv_heads=self.kv_heads,
            qk_dim=self.dim,
            v_dim=self.dim,
            element_size=self.dtype.itemsize,
            device_type=device_type,
        )

    def flop(self, pairs: float) -> float:
        """Of so many visible pairs per batch row and head: two products forward, and five backward."""
        return pairs * self.batch * self.heads * self.dim * 2 * (2 + 5)

    def __str__(self) -> str:
        mask = self.name
        if self.mask.window:
            mask += f" of {self.mask.window[0]:,}"
        if self.mask.cu_seqlens:
            mask += f", {len(self.mask.cu_seqlens) - 1:,} documents"
        return (
            f"{mask}, {self.batch} x {self.seq_len:,} tokens, {self.heads}/{self.kv_heads} heads of {self.dim}, "
            f"{str(self.dtype).removeprefix('torch.')}, {self.layout} layout"
        )


def implied_masks(args: argparse.Namespace) -> list[str]:
    is_implied = {"window": args.window is not None, "packed": bool(args.median or args.sigma)}
    return [name for name in is_implied if is_implied[name]]


def _mask(name: str, seq_len: int, args: argparse.Namespace) -> Mask:
    if name == "window":
        return Mask(causal=True, window=(1024 if args.window is None else args.window, 0))
    if name == "packed":
        boundaries = packed_boundaries(seq_len, args.median or 700, args.sigma or 1, args.seed or 0)
        return Mask(causal=True, cu_seqlens=boundaries)
    return Mask(causal=name == "causal")


def from_arguments(args: argparse.Namespace, device_type: str) -> list[Workload]:
    shape = {name: getattr(args, name) or default for name, default in _DEFAULTS[device_type].items()}
    if shape["heads"] % shape["kv_heads"]:
        raise ValueError(f"--heads {shape['heads']} must be a multiple of --kv-heads {shape['kv_heads']}")
    shape["dtype"] = DTYPES[shape["dtype"]]
    names = args.mask or implied_masks(args) or ["causal"]
    for name in implied_masks(args):
        if name not in names:
            flags = "--window" if name == "window" else "--median and --sigma"
            raise ValueError(f"{flags} would have no effect without --mask {name}")
    return [Workload(name, _mask(name, shape["seq_len"], args), args.layout, args.batch, **shape) for name in names]
