"""Measuring the time, memory and traffic of a step."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from cpattn_kernels import caches

_SENT_BYTES_COLUMN = 8  # of /proc/net/dev


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory that `step` holds at once, beyond what was held before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    caches.clear()  # the profiler cannot account for blocks that predate it
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), default=0)


def saved_bytes(step: Callable[[], object]) -> int:
    """The memory behind the tensors that `step` saves for backward."""
    sizes = {}

    def note(x: Tensor) -> Tensor:
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        step()
    return sum(sizes.values())


def over_ranks(values: list[float], device: torch.device, op: Any = dist.ReduceOp.MAX) -> list[float]:
    result = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(result, op)
    return result.tolist()  # which also makes this a barrier


def seconds(steps: list[Callable[[], object]], repeats: int, device: torch.device) -> list[list[float]]:
    """The slowest rank's time for each step in each repeat.

    The steps take turns, in changing order, so that a drift in the machine's speed falls on all alike.
    """
    times = [[0.0] * (repeats + 1) for _ in steps]
    order = random.Random(0)
    for repeat in range(repeats + 1):
        for index in order.sample(range(len(steps)), len(steps)):
            over_ranks([0], device)
            began = time.perf_counter()
            steps[index]()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            times[index][repeat] = time.perf_counter() - began
    return [over_ranks(each[1:], device) for each in times]  # the first repeat is a warm-up


def ratio(times: list[float], others: list[float]) -> float:
    """The median of the ratios within each repeat."""
    return median(one / other for one, other in zip(times, others, strict=True))


def summary(name: str, times: list[float]) -> dict[str, Any]:
    return {"name": name, "seconds": median(times), "spread": (max(times) - min(times)) / median(times)}


def loopback_bytes(step: Callable[[], object], device: torch.device) -> int:
    """What crosses the loopback interface while all ranks run `step`, headers and all."""

    def count() -> int:
        over_ranks([0], device)
        lines = Path("/proc/net/dev").read_text().splitlines()
        counters = next(line for line in lines if line.strip().startswith("lo:")).partition(":")[2].split()
        sent = int(counters[_SENT_BYTES_COLUMN])
        over_ranks([0], device)
        return sent

    before = count()
    step()
    return count() - before
