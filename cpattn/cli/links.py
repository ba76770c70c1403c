"""Measuring the links between the ranks of a job, inside its nodes and between them."""

from __future__ import annotations

from collections.abc import Callable
from statistics import median

import numpy as np
import torch

from cpattn_kernels.ranges import Ints

from ..distributed.comm import Group, Message
from ..planning.rates import Rates
from ..planning.schedule import Nodes
from . import timing

_BYTES = {"cpu": 2**22, "cuda": 2**27}  # of one message
_REPEATS = 7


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


def measure(world: Group, device: torch.device) -> Rates:
    """All ranks must call it, and get the same result."""
    nodes, rates = Nodes(world.meet(device).nodes), Rates()
    if nodes.sizes.max() > 1:
        bandwidth, latency = _bandwidth_and_latency(world, nodes.rank_at(nodes.of_rank, nodes.lane + 1), device)
        rates = rates._replace(node_bandwidth=bandwidth, node_latency=latency)
    if nodes.count > 1:
        next_node, ranks = (nodes.of_rank + 1) % nodes.count, int(nodes.sizes.max())
        bandwidth, latency = _bandwidth_and_latency(world, nodes.rank_at(next_node, nodes.lane), device)
        rates = rates._replace(network_bandwidth=bandwidth * ranks, network_latency=latency, ranks_per_node=ranks)
    return rates
