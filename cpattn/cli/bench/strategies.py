"""The main benchmark: each strategy's time, traffic, memory and error on one workload."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...distributed import comm
from ...distributed.comm import Group
from ...distributed.context import ContextParallel, group_spec_of
from ...distributed.sharding import Sharding
from ...fp8 import fp8_autocast
from ...functional import attention
from ...planning import cost
from ...planning.hardware import machine
from ...planning.needs import needs_of
from ...planning.problem import STRATEGIES
from ...reference import reference_attention
from ...sequence.mask import Mask
from .. import launch, links, replay, timing
from ..steps import Step, differentiate, random_inputs
from ..workload import Workload
from . import baselines, measure, options

_ERROR_TOKENS = 512  # the reference takes quadratic memory
Row = dict[str, Any]


class Comparison:
    def __init__(self, args: argparse.Namespace, load: Workload, device: torch.device) -> None:
        self.args = args
        self.load = load
        self.device = device
        self.ranks = args.replay or dist.get_world_size()
        self.world = Group.world()
        self.nodes, self.machine = (
            replay.cluster_of(self.ranks, device.type) if args.replay else self.world.meet(device)
        )
        layout_nodes = self.nodes if args.replay else comm.likely_nodes(self.world.process_group)
        self.problem = load.problem(self.ranks, device.type, layout_nodes)
        self.needs = needs_of(load.mask, self.problem.layout, self.problem.layout)
        self.a2a_size = args.a2a_size or launch.smallest_factor(self.ranks)

    def strategies(self) -> list[str]:
        if self.args.strategy:
            return self.args.strategy
        grids = ["a2a+p2p"] if self.a2a_size > 1 else []
        return ["p2p", "all_gather", "a2a", *grids, "auto"]

    def resolve(self, strategy: str) -> tuple[str, int]:
        """The strategy that runs, and its `a2a_size`."""
        if strategy == "auto":
            return cost.choose(self.problem, self.machine, self.nodes) if self.ranks > 1 else ("p2p", 1)
        return strategy, {"a2a": self.ranks, "a2a+p2p": self.a2a_size}.get(strategy, 1)

    def attend(self, strategy: str, load: Workload) -> tuple[Callable[..., Tensor], Sharding]:
        cp = ContextParallel(None, strategy, a2a_size=self.a2a_size if strategy == "a2a+p2p" else None)
        if cp.size > 1:  # on a GPU each of a job's first calls waits for all ranks, which its later calls do not
            comm.end_checked_calls(group_spec_of(cp).groups())
        sharding = cp.sharding(load.seq_len, layout=load.layout, mask=load.mask)
        return partial(attention, mask=load.mask, sharding=sharding, backend=self.args.backend), sharding

    def step(self, strategy: str) -> Step:
        load = self.load
        if self.args.replay:
            strategy, a2a_size = self.resolve(strategy)
            return replay.step(
                load,
                strategy=strategy,
                a2a_size=a2a_size,
                ranks=self.ranks,
                rank=int(self.needs.work.argmax()),
                device=self.device,
                backend=self.args.backend,
            )
        attend, sharding = self.attend(strategy, load)
        inputs = random_inputs(load, self.device, len(sharding.positions), load.heads, load.kv_heads)
        return partial(differentiate, attend, *inputs)

    def option_step(self, strategy: str, option: str) -> Step:
        load, v_dim, keywords = options.variant(option, self.load, self.device)
        attend, sharding = self.attend(strategy, load)
        q, k, v, dout = random_inputs(load, self.device, len(sharding.positions), load.heads, load.kv_heads)
        attend = fp8_autocast(option == "fp8")(partial(attend, **keywords))
        return partial(differentiate, attend, q, k, v[..., :v_dim].clone(), dout[..., :v_dim].clone())

    def error_ratio(self, strategy: str) -> float:
        """The largest ratio, over `out` and the gradients, of the error on all ranks to that on one."""
        length, mask = min(self.load.seq_len, _ERROR_TOKENS), self.load.mask
        cu_seqlens = None if mask.cu_seqlens is None else [min(each, length) for each in mask.cu_seqlens]
        short_mask = Mask(causal=mask.causal, window=mask.window, cu_seqlens=cu_seqlens)
        load = replace(self.load, seq_len=length, mask=short_mask)
        torch.manual_seed(self.args.seed or 0)
        whole = random_inputs(load, self.device, length, load.heads, load.kv_heads)
        attend, sharding = self.attend(strategy, load)

        parts = differentiate(attend, *(sharding.shard(x, 1) for x in whole))
        together = [sharding.unshard(x, 1) for x in parts]
        alone = differentiate(partial(attend, sharding=None), *whole)
        exact = differentiate(partial(reference_attention, mask=load.mask), *(x.double() for x in whole))
        return max(
            float((on_all - want).norm() / (on_one - want).norm().clamp_min(1e-30))
            for on_all, on_one, want in zip(together, alone, exact, strict=True)
        )

    def _needed_bytes(self) -> int:
        """The rows that queries on other ranks see go out twice, and their gradients come back once."""
        load = self.load
        row_bytes = load.batch * load.kv_heads * 2 * load.dim * load.dtype.itemsize
        return 3 * int(self.needs.fetched.sum()) * row_bytes

    def _share_bytes(self) -> float:
        """Of the mean rank's `q`, `k`, `v`, `out` and `lse`."""
        load = self.load
        tensor_bytes = 2 * (load.heads + load.kv_heads) * load.dim * load.dtype.itemsize
        lse_bytes = load.heads * max(load.dtype.itemsize, 4)
        return (tensor_bytes + lse_bytes) * load.batch * load.seq_len / self.ranks

    def footprint(self, strategy: str, step: Step) -> Row:
        device = self.device
        (peak,) = timing.over_ranks([measure.peak_bytes(step, device)], device)
        if self.args.replay:
            return {"peak_bytes": peak}
        sent_before = self.world.bytes_sent
        (saved,) = timing.over_ranks([measure.saved_bytes(step)], device)
        (sent,) = timing.over_ranks([self.world.bytes_sent - sent_before], device, dist.ReduceOp.SUM)
        needed = self._needed_bytes()
        row = {
            "peak_bytes": peak,
            "sent_bytes": sent / self.ranks,
            "sent_over_needed": sent / needed if needed else None,
        }
        if self.args.wire and needed:
            row["wire_over_needed"] = measure.loopback_bytes(step, device) / needed
        row["saved_over_share"] = saved / self._share_bytes()
        row["error_over_one_rank"] = self.error_ratio(strategy)
        return row

    def calibrated(self, limit_seconds: float) -> machine.Machine:
        """The machine with this run's speed of the kernel and of the links."""
        flops = self.load.flop(float(self.needs.work.mean())) / limit_seconds
        return machine.measured(self.machine, links.measure(self.world, self.device)._replace(flops=int(flops)))

    def _steps(self) -> dict[str, Step]:
        steps = {} if self.args.replay else baselines.pytorch_rings(self.load, self.device)
        if self.args.peers:
            steps |= baselines.peers(self.load, self.ranks, self.device)
        for strategy in self.strategies():
            steps[strategy] = self.step(strategy)
            for option in self.args.option:
                steps[f"{strategy} with {option}"] = self.option_step(strategy, option)
        return steps

    def rows(self) -> list[Row]:
        limit_step, limit_factor = baselines.limit(self.load, int(self.needs.work.sum()), self.ranks, self.device)
        steps = {"limit": limit_step} | self._steps()
        times = dict(zip(steps, timing.seconds(list(steps.values()), self.args.repeats, self.device), strict=True))
        times["limit"] = [each * limit_factor for each in times["limit"]]
        modelled = self.calibrated(median(times["limit"])) if dist.get_world_size() > 1 else None
        rows = []
        for name, taken in times.items():
            row = measure.summary(name, taken)
            row["of_limit"] = timing.ratio(times["limit"], taken)
            strategy, _, option = name.partition(" with ")
            if option:
                row["over_plain"] = timing.ratio(taken, times[strategy])
            elif strategy in STRATEGIES:
                row["strategy"], row["a2a_size"] = self.resolve(strategy)
                row |= self.footprint(strategy, steps[name])
                if modelled is not None:
                    estimate = cost.estimate(self.problem, modelled, self.nodes, row["strategy"], row["a2a_size"])
                    row |= {"modelled_seconds": estimate.seconds, "modelled_peak_bytes": estimate.memory}
            rows.append(row)
        return rows
