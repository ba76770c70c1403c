"""Under torchrun: measuring the rates by which `auto` chooses a strategy."""

from __future__ import annotations

import os
from functools import partial
from statistics import median

import torch

from ...distributed.comm import Group
from ...functional import attention
from ...planning import cost
from ...planning.hardware import rates
from ...planning.hardware.rates import Rates
from ...planning.needs import needs_of
from ...sequence.mask import Mask
from .. import launch, links, replay, timing
from ..steps import differentiate, random_inputs
from ..workload import Workload, packed_boundaries
from .trials import Size

_TINY_RANKS, _TINY_SHARD = 8, 16


def _flops(size: Size, dtype: torch.dtype, dim: int, device: torch.device) -> int:
    """With all ranks at work, as they are in a job."""
    load = Workload("causal", Mask(causal=True), "auto", 1, size.seq_len, size.heads, size.kv_heads, dim, dtype)
    inputs = random_inputs(load, device, size.seq_len, size.heads, size.kv_heads)
    (times,) = timing.seconds([partial(differentiate, partial(attention, mask=load.mask), *inputs)], 3, device)
    return int(load.flop(size.seq_len * (size.seq_len + 1) / 2) / median(times))


def _host_launch(dtype: torch.dtype, dim: int, device: torch.device) -> int:
    """In nanoseconds: a layer so small that only the host counts, over its launches in the cost model."""
    mask = Mask(causal=True, cu_seqlens=packed_boundaries(_TINY_RANKS * _TINY_SHARD, _TINY_SHARD, 1, seed=0))
    load = Workload("packed", mask, "auto", 1, _TINY_RANKS * _TINY_SHARD, 2, 1, dim, dtype)
    nodes, machine = replay.cluster_of(_TINY_RANKS, device.type)
    problem = load.problem(_TINY_RANKS, device.type, nodes)
    rank = int(needs_of(mask, problem.layout, problem.layout).fetched.argmax())
    step = replay.step(load, strategy="p2p", a2a_size=1, ranks=_TINY_RANKS, rank=rank, device=device, backend=None)
    (times,) = timing.seconds([step], 15, device)
    return int(median(times) * 1e9 / cost.estimate(problem, machine, nodes, "p2p", 1).host_work.launches)


def _summary(found: Rates) -> str:
    lines = [f"Attention: {found.flops / 1e12:.3g} TFLOP/s per rank"]
    for where, bandwidth, latency in (
        ("Inside a node, per rank", found.node_bandwidth, found.node_latency),
        ("Between nodes, per node", found.network_bandwidth, found.network_latency),
    ):
        figures = f"{bandwidth / 1e9:.3g} GB/s, {latency / 1e3:.0f} microseconds"
        lines.append(f"{where}: {figures if bandwidth else 'not measured, for lack of such ranks'}")
    on_host = {"launch": found.host_launch, "send or receive": found.host_message, "collective": found.host_collective}
    each = ", ".join(f"{taken / 1e3:.0f} for a {what}" for what, taken in on_host.items() if taken)
    return "\n".join([*lines, f"The host's microseconds: {each}"])


def tune(device_type: str, size: Size, dtype: torch.dtype, dim: int) -> None:
    """All ranks call it. Each node stores the result, and keeps any older rate that this job cannot measure."""
    with launch.joined(device_type) as device:
        found = links.measure(Group.world(), device)
        found = found._replace(flops=_flops(size, dtype, dim, device), host_launch=_host_launch(dtype, dim, device))
    if os.environ.get("LOCAL_RANK", "0") == "0":
        found = Rates._make(new or old for new, old in zip(found, rates.load(device_type), strict=True))
        rates.save(device_type, found)
        print(f"{_summary(found)}\nstrategy='auto' now follows {rates.path(device_type)}\n", flush=True)
