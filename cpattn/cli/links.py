"""Measuring the links between the ranks of a job, inside its nodes and between them, and posting on them."""

from __future__ import annotations

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch

from cpattn_kernels.indexing.ranges import Ints

from ..distributed.comm import Group, Message, Pending
from ..planning.hardware.machine import collective_growth
from ..planning.hardware.rates import Rates
from ..planning.hardware.topology import Nodes
from . import timing

_BYTES = {"cpu": 2**22, "cuda": 2**27}  # of one message
_REPEATS = 7
_POSTS = 25


def _shift(world: Group, target: Ints, size: int, device: torch.device) -> Callable[[], None]:
    """Every rank `r` sends to `target[r]`, unless that is itself."""
    is_sending = target != np.arange(world.size)

    def messages(peers: Ints) -> list[Message]:
        return [Message(peer, torch.zeros(size, dtype=torch.uint8, device=device)) for peer in peers.tolist()]

    sends = messages(target[[world.rank]][is_sending[[world.rank]]])
    receives = messages(np.flatnonzero(is_sending & (target == world.rank)))
    return lambda: world.exchange(sends, receives).wait()


def _bandwidth_and_latency(world: Group, target: Ints, device: torch.device) -> tuple[int, int]:
    """A rank's bytes per second, and nanoseconds."""
    size = _BYTES[device.type]
    steps = [_shift(world, target, each, device) for each in (8, size)]
    small, large = map(median, timing.seconds(list(steps), _REPEATS, device))
    return int(size / max(large - small, large / 2)), int(small * 1e9)


def _host_nanoseconds(post: Callable[[], Pending[Any]], device: torch.device) -> float:
    """Of posting, without the wait, on the slowest rank."""
    times = []
    for _ in range(_POSTS):
        timing.over_ranks([0], device)
        began = time.perf_counter_ns()
        pending = post()
        times.append(time.perf_counter_ns() - began)
        pending.wait()
    (slowest,) = timing.over_ranks([median(times)], device)
    return slowest


def _posting(world: Group, device: torch.device) -> tuple[int, int]:
    """The host's nanoseconds for a send or a receive in the plain ring's batch, and for a collective."""
    sent, received = torch.zeros(2, world.size, 8, device=device)
    ahead, behind = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    one_each = dict.fromkeys(range(world.size), 1)

    def batch() -> Pending[None]:
        return world.exchange([Message(ahead, x) for x in sent[:2]], [Message(behind, x) for x in received[:2]])

    message = _host_nanoseconds(batch, device) / 4
    collective = _host_nanoseconds(lambda: world.all_to_all(sent, one_each, one_each, into=received), device)
    return int(message), int(collective / collective_growth(world.size))


def measure(world: Group, device: torch.device) -> Rates:
    """All ranks must call it, and get the same result."""
    nodes, rates = Nodes(world.meet(device).nodes), Rates()
    if world.size > 1:
        message, collective = _posting(world, device)
        rates = rates._replace(host_message=message, host_collective=collective)
    if nodes.sizes.max() > 1:
        bandwidth, latency = _bandwidth_and_latency(world, nodes.rank_at(nodes.of_rank, nodes.local_rank + 1), device)
        rates = rates._replace(node_bandwidth=bandwidth, node_latency=latency)
    if nodes.count > 1:
        next_node, ranks = (nodes.of_rank + 1) % nodes.count, int(nodes.sizes.max())
        bandwidth, latency = _bandwidth_and_latency(world, nodes.rank_at(next_node, nodes.local_rank), device)
        rates = rates._replace(network_bandwidth=bandwidth * ranks, network_latency=latency, ranks_per_node=ranks)
    return rates
