"""Timing steps that all ranks take together."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import torch.distributed as dist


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
