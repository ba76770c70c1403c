"""What the examples share: a flag's range, and joining the ranks that torchrun started."""

from __future__ import annotations

import argparse
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return integer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="default: cuda if every rank of the node has a GPU")
    add("--timeout", type=at_least(1), default=600, help="seconds to wait for another rank (default: 600)")


def _device(wanted: str | None) -> torch.device:
    local_ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if gpus < local_ranks and wanted == "cuda":
        sys.exit(f"--device cuda needs a GPU per rank, but there are {gpus} for {local_ranks} ranks")
    if 0 < gpus < local_ranks and wanted is None:
        print(f"{gpus} GPUs are too few for {local_ranks} ranks, so this runs on the CPU", file=sys.stderr)
    if gpus < local_ranks or wanted == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    return device


def _attempt(store: dist.Store, rank: int, size: int, timeout: int) -> str:
    """A name that the ranks of this start agree on, and that no earlier start had.

    torchrun keeps its store across restarts, so a quick rank would read the addresses of dead ones. Nodes
    count restarts differently, so each rank leaves a fresh name, at which rank 0 answers with its own.
    """
    name, deadline = uuid.uuid4().hex, time.monotonic() + timeout
    if rank:
        store.set(f"hello/{rank}", name)
        name = store.get(f"answer/{name}").decode()
        store.set(f"{name}/heard/{rank}", "")
        return name
    missing = list(range(1, size))
    while missing := [peer for peer in missing if not store.check([f"{name}/heard/{peer}"])]:
        if time.monotonic() > deadline:
            sys.exit(f"ranks {missing} did not start within {timeout} seconds; look at their logs, or raise --timeout")
        for peer in missing:
            if store.check([f"hello/{peer}"]):
                store.set(f"answer/{store.get(f'hello/{peer}').decode()}", name)
        time.sleep(0.02)
    return name


@contextmanager
def joined(args: argparse.Namespace) -> Iterator[torch.device]:
    """This rank's device, with the default process group open. Without torchrun there is one rank."""
    device, timeout = _device(args.device), timedelta(seconds=args.timeout)
    store: dist.Store = dist.HashStore()
    rank, size = 0, 1
    if "RANK" in os.environ:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(_attempt(store, rank, size, args.timeout), store)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", None, timeout, size, rank, store)
    yield device
    dist.destroy_process_group()  # not after an error, when it could wait for a dead rank
    # A mesh keeps gloo's threads alive. If one frees its last tensor while Python shuts down, the process aborts.
    time.sleep(0.1)
