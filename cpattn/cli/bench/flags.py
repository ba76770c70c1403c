"""The flags of `cpattn bench`, and refusing those that the chosen benchmark would not use."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence

import torch

from cpattn_kernels.dispatch import preference

from ...planning.problem import STRATEGIES
from .. import report, workload
from ..workload import above
from . import options

_SHAPE = ("seq_len", "heads", "kv_heads", "dim", "dtype", "batch", "mask", "window", "median", "sigma", "seed")
_RUN = ("device", "threads", "repeats")
_USED = {
    "overhead": (*_SHAPE, "layout", "replay", "strategy", "a2a_size", "backend"),
    "host_time": (*_RUN, "backend"),
    "jagged": (*_RUN, "ranks", "heads", "dim", "dtype", "mask", "median", "sigma", "seed"),
    "decode": (
        *_RUN,
        "ranks",
        "seq_len",
        "heads",
        "kv_heads",
        "dim",
        "dtype",
        "batch",
        "mask",
        "window",
        "seed",
        "page_size",
    ),
}
_MASKS = {"jagged": (["causal"], ["full"]), "decode": (["causal"], ["window"])}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=above(0), help="ranks to start when not under torchrun (default: 2, or one per GPU)")
    add(
        "--replay",
        type=above(1),
        metavar="RANKS",
        help="run the busiest rank of so many on one device, without transfers; --overhead counts each of them",
    )
    add("--strategy", choices=STRATEGIES, nargs="+", help="default: all that differ at this number of ranks")
    add("--a2a-size", type=above(0), help="for a2a+p2p (default: the smallest factor of the ranks)")
    add("--option", choices=options.NAMES, nargs="+", default=[], help="also time each strategy with these")
    add("--peers", action="store_true", help="also time PyTorch's cuDNN, flash and FlexAttention on a rank's heads")
    add("--backend", choices=preference.BACKENDS)
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--threads", type=above(0), default=1, help="CPU threads per rank (default: 1)")
    add("--repeats", type=above(0), default=5, help="default: 5")
    add("--wire", action="store_true", help="count the bytes on loopback; use a private network namespace")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--jagged", action="store_true", help="time MultiheadAttention on 32 log-normal lengths, beside torch's")
    instead("--decode", type=above(0), nargs="*", metavar="CONTEXT", help="time decoding after so many tokens")
    instead(
        "--overhead",
        action="store_true",
        help="count copies, launches and transfers, and time the host, without a GPU. It takes bf16 or fp16 and heads "
        "up to 128, and has its own defaults: --replay 8, 8192 tokens per rank, --strategy p2p, "
        "--mask causal packed window, --window 4095, --median 2048, --sigma 1.5 and --seed 3",
    )
    instead("--host-time", action="store_true", help="time a tiny call and a decoding step, beside SDPA")
    add("--page-size", type=above(0), help="for --decode: use a paged cache")
    report.add_argument(parser)
    workload.add_arguments(parser, several_masks=True)


def mode_of(args: argparse.Namespace) -> str | None:
    """The flag that chooses another benchmark than that of the strategies."""
    return next((mode for mode in _USED if getattr(args, mode) not in (None, False)), None)


def _unused(args: argparse.Namespace, mode: str) -> list[str]:
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    defaults = vars(parser.parse_args([]))
    given = [name for name, default in defaults.items() if getattr(args, name) != default]
    unused = [name for name in given if name not in (mode, "json", *_USED[mode])]
    if mode in _MASKS and args.mask not in (None, *_MASKS[mode]):
        unused.append("mask")
    if mode == "jagged" and args.ranks not in (None, 1):
        unused.append("ranks")
    if mode == "decode" and args.decode and args.seq_len is not None:  # the contexts say the same
        unused.append("seq_len")
    return unused


def check_mode(args: argparse.Namespace) -> None:
    mode = mode_of(args)
    if mode is None and args.page_size:
        raise ValueError("--page-size needs --decode")
    unused = [] if mode is None else _unused(args, mode)
    if unused:
        cure = "pass --replay for the number of ranks" if (mode, unused[0]) == ("overhead", "ranks") else "drop it"
        raise ValueError(f"--{unused[0]} does not go with --{mode}; {cure}".replace("_", "-"))


def check_a2a_size(args: argparse.Namespace, ranks: int, strategies: Sequence[str]) -> None:
    if args.a2a_size and (ranks % args.a2a_size or "a2a+p2p" not in strategies):
        raise ValueError("--a2a-size must divide the number of ranks, and needs a2a+p2p among the strategies")


def _default_processes(args: argparse.Namespace) -> int:
    if args.replay or args.jagged:
        return 1
    return torch.cuda.device_count() if args.device == "cuda" else 2


def count_processes(args: argparse.Namespace, launched: int | None) -> int:
    """`launched` is the number that torchrun has started."""
    gpus = torch.cuda.device_count()
    processes = launched or args.ranks or _default_processes(args)
    if args.ranks not in (None, processes):
        raise ValueError(f"--ranks {args.ranks} differs from the {processes} ranks that torchrun started; drop it")
    if args.replay and (processes > 1 or args.wire or args.option):
        raise ValueError("--replay runs in one process and sends nothing; drop --ranks, --wire, --option and torchrun")
    if args.device == "cuda" and not 0 < int(os.environ.get("LOCAL_WORLD_SIZE", processes)) <= gpus:
        raise ValueError(f"each rank needs a GPU, and this node has {gpus}; pass --device cpu or --replay")
    if args.peers and args.device != "cuda":
        raise ValueError("--peers are GPU kernels; on a CPU the limit is PyTorch's only fused one")
    check_a2a_size(args, args.replay or processes, args.strategy or STRATEGIES)
    return processes
