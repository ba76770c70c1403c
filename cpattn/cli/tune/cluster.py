"""Under torchrun: measuring the rates by which `auto` chooses a strategy."""

from __future__ import annotations

import os
from functools import partial
from statistics import median

import torch

from ...distributed.comm import Group
from ...functional import attention
from ...planning import rates
from ...planning.rates import Rates
from ...sequence.mask import Mask
from .. import launch, links, timing
from ..steps import differentiate, random_inputs
from ..workload import Workload
from .trials import Size


def _flops(size: Size, dtype: torch.dtype, dim: int, device: torch.device) -> int:
    """With all ranks at work, as they are in a job."""
    load = Workload("causal", Mask(causal=True), "auto", 1, size.seq_len, size.heads, size.kv_heads, dim, dtype)
    inputs = random_inputs(load, device, size.seq_len, size.heads, size.kv_heads)
    (times,) = timing.seconds([partial(differentiate, partial(attention, mask=load.mask), *inputs)], 3, device)
    return int(load.flop(size.seq_len * (size.seq_len + 1) / 2) / median(times))


def _summary(found: Rates) -> str:
    lines = [f"Attention: {found.flops / 1e12:.3g} TFLOP/s per rank"]
    for where, bandwidth, latency in (
        ("Inside a node, per rank", found.node_bandwidth, found.node_latency),
        ("Between nodes, per node", found.network_bandwidth, found.network_latency),
    ):
        figures = f"{bandwidth / 1e9:.3g} GB/s, {latency / 1e3:.0f} microseconds"
        lines.append(f"{where}: {figures if bandwidth else 'not measured, for lack of such ranks'}")
    return "\n".join(lines)


def tune(device_type: str, size: Size, dtype: torch.dtype, dim: int) -> None:
    """All ranks call it. Each node stores the result, and keeps any older rate that this job cannot measure."""
    with launch.joined(device_type) as device:
        found = links.measure(Group.world(), device)._replace(flops=_flops(size, dtype, dim, device))
    if os.environ.get("LOCAL_RANK", "0") == "0":
        found = Rates._make(new or old for new, old in zip(found, rates.load(device_type), strict=True))
        rates.save(device_type, found)
        print(f"{_summary(found)}\nstrategy='auto' now follows {rates.path(device_type)}\n", flush=True)
