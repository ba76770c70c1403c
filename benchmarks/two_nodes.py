"""`p2p` on two nodes of four CPU ranks, with relays and without, beside the cost model.

NPROC_PER_NODE=4 scripts/two-nodes launch/multinode.sh benchmarks/two_nodes.py

Without relays each rank counts as a node of its own, so every row goes straight to each rank that needs it. For the
times, the link is slowed until that takes twice as long as the compute.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import torch
import torch.distributed as dist

import cpattn
from cpattn.cli import launch, links, timing
from cpattn.cli.steps import differentiate, random_inputs
from cpattn.cli.workload import Workload, packed_boundaries
from cpattn.distributed.comm import Group
from cpattn.planning import cost
from cpattn.planning.hardware import machine
from cpattn.planning.needs import needs_of
from cpattn.sequence.layout import in_blocks

CPU = torch.device("cpu")
TOKENS, REPEATS = 8192, 5
CAUSAL = Workload("causal", cpattn.Mask(causal=True), "auto", 1, TOKENS, 4, 4, 64, torch.float32)
PACKED_MASK = cpattn.Mask(causal=True, cu_seqlens=packed_boundaries(TOKENS, 1024, 1.5, 3))
LINK = f"node{os.environ.get('GROUP_RANK')}"


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def step_of(load: Workload, relays: bool) -> Callable[[], tuple[torch.Tensor, ...]]:
    sharding = cpattn.ContextParallel(None, "p2p").sharding(load.seq_len, mask=load.mask)
    torch.manual_seed(0)
    whole = random_inputs(replace(load, dtype=torch.bfloat16), CPU, load.seq_len, load.heads, load.kv_heads)
    inputs = [sharding.shard(x, 1).to(load.dtype) for x in whole]
    cluster = Group.world().meet(CPU)
    if not relays:
        cluster = cluster._replace(nodes=tuple(range(dist.get_world_size())))

    def step() -> tuple[torch.Tensor, ...]:
        with mock.patch.object(Group, "meet", lambda *_: cluster):
            return differentiate(partial(cpattn.attention, mask=load.mask, sharding=sharding), *inputs)

    return step


def crossed_bytes(step: Callable[[], object]) -> list[float]:
    """What each node sends over the link, headers and all."""

    def count() -> int:
        dist.barrier()
        line = next(each for each in Path("/proc/net/dev").read_text().splitlines() if f"{LINK}:" in each)
        dist.barrier()
        return int(line.partition(":")[2].split()[8])

    step()
    before = count()
    step()
    sent = count() - before
    return timing.over_ranks([sent * (f"node{node}" == LINK) for node in (0, 1)], CPU)


def report_bytes(load: Workload) -> None:
    layout = cpattn.ContextParallel().sharding(load.seq_len, mask=load.mask).layout
    by_node = in_blocks(layout, dist.get_world_size() // 2)
    row_bytes = 2 * load.kv_heads * load.dim * load.dtype.itemsize
    least = 3 * needs_of(load.mask, by_node, by_node).fetched.sum() * row_bytes
    direct, relayed = (sum(crossed_bytes(step_of(load, relays))) / least for relays in (False, True))
    say(f"{load.name}: bytes over once per node {relayed:.3f}, and without relays {direct:.3f}")


def report_rounding(load: Workload) -> None:
    exact = step_of(load, relays=False)()
    errors = []
    for relays in (False, True):
        results = step_of(replace(load, dtype=torch.bfloat16), relays)()
        squares = [float((got - want).square().sum()) for got, want in zip(results, exact, strict=True)]
        errors.append(torch.tensor(timing.over_ranks(squares, CPU, dist.ReduceOp.SUM)).sqrt())
    ratios = dict(zip(("out", "dq", "dk", "dv"), (errors[1] / errors[0]).tolist(), strict=True))
    say(f"{load.name}: bf16 error over that without relays " + ", ".join(f"{k} {x:.3f}" for k, x in ratios.items()))


def report_times(load: Workload) -> None:
    direct, relayed = step_of(load, relays=False), step_of(load, relays=True)
    compute = median(timing.seconds([direct], REPEATS, CPU)[0])
    bits_per_second = 8 * max(crossed_bytes(direct)) / (2 * compute)
    if os.environ["LOCAL_RANK"] == "0":
        rate = f"tc qdisc add dev {LINK} root tbf rate {bits_per_second:.0f}bit burst 64kb latency 5s"
        subprocess.run(rate.split(), check=True)
    without, with_relays = timing.seconds([direct, relayed], REPEATS, CPU)
    say(f"{load}, {bits_per_second / 1e6:.0f} Mbit/s: {compute:.2f} s on the full link")
    say(f"without relays {median(without):.2f} s ({min(without):.2f} to {max(without):.2f})")
    say(f"with relays {median(with_relays):.2f} s ({min(with_relays):.2f} to {max(with_relays):.2f})")
    say(f"speed-up {timing.ratio(without, with_relays):.2f}")

    nodes, assumed = Group.world().meet(CPU)
    problem = load.problem(len(nodes), "cpu", nodes)
    flops = load.flop(float(needs_of(load.mask, problem.layout, problem.layout).work.mean())) / compute
    measured = machine.measured(assumed, links.measure(Group.world(), CPU)._replace(flops=int(flops)))
    say(f"modelled, with relays {cost.estimate(problem, measured, nodes, 'p2p', 1).seconds:.2f} s")


def main() -> None:
    torch.set_num_threads(1)
    with launch.joined("cpu"):
        for load in (CAUSAL, replace(CAUSAL, name="packed", mask=PACKED_MASK)):
            report_bytes(load)
            report_rounding(load)
        report_times(CAUSAL)


if __name__ == "__main__":
    main()
