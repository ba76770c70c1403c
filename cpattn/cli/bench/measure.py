"""Measuring the time, memory and traffic of a step."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from cpattn_kernels.runtime import caches

from ..timing import over_ranks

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
