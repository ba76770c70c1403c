"""Time forward and backward under each strategy, beside the limit and PyTorch's own ring."""

from __future__ import annotations

import argparse
import os
import platform
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from cpattn_kernels import dispatch

from .. import cost, machine, plan
from ..comm import Group
from ..context import ContextParallel
from ..fp8 import fp8_autocast
from ..functional import attention
from ..mask import Mask
from ..reference import reference_attention
from ..strategies.build import NAMES
from . import baselines, bench_modules, host_time, launch, measure, options, overhead, replay, report, workload
from .baselines import Step, differentiate, random_inputs
from .workload import Workload, above

_ERROR_TOKENS = 512  # the reference takes quadratic memory
_COLUMNS: report.Columns = {
    "name": ("", str),
    "seconds": ("ms", report.milliseconds),
    "spread": ("spread", "{:.0%}".format),
    "of_limit": ("of limit", "{:.1%}".format),
    "speedup": ("speed-up", "{:.2f}".format),
    "bytes_per_token": ("bytes sent per token", "{:,.0f}".format),
    "over_plain": ("time/plain", "{:.2f}".format),
    "modelled_seconds": ("modelled ms", report.milliseconds),
    "sent_bytes": ("sent MiB", report.mebibytes),
    "sent_over_needed": ("sent/needed", "{:.2f}".format),
    "wire_over_needed": ("wire/needed", "{:.3f}".format),
    "peak_bytes": ("peak MiB", report.mebibytes),
    "modelled_peak_bytes": ("modelled MiB", report.mebibytes),
    "saved_over_share": ("saved/share", "{:.2f}".format),
    "error_over_one_rank": ("error/1 rank", "{:.2f}".format),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=above(0), help="ranks to start when not under torchrun (default: 2, or one per GPU)")
    add(
        "--replay",
        type=above(1),
        metavar="RANKS",
        help="run the busiest rank of so many on one device, without transfers",
    )
    add("--strategy", choices=NAMES, nargs="+", help="default: all that differ at this number of ranks")
    add("--a2a-size", type=above(0), help="for a2a+p2p (default: the smallest factor of the ranks)")
    add("--option", choices=options.NAMES, nargs="+", default=[], help="also time each strategy with these")
    add("--peers", action="store_true", help="also time PyTorch's cuDNN, flash and FlexAttention on a rank's heads")
    add("--backend", choices=dispatch.BACKENDS)
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--threads", type=above(0), default=1, help="CPU threads per rank (default: 1)")
    add("--repeats", type=above(0), default=5, help="default: 5")
    add("--wire", action="store_true", help="count the bytes on loopback; use a private network namespace")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--jagged", action="store_true", help="time MultiheadAttention on 32 log-normal lengths, beside torch's")
    instead("--decode", type=above(0), nargs="*", metavar="CONTEXT", help="time decoding after so many tokens")
    instead("--overhead", action="store_true", help="count a GPU's bytes and launches besides attention; needs no GPU")
    instead("--host-time", action="store_true", help="time a tiny call and a decoding step, beside SDPA")
    add("--page-size", type=above(0), help="for --decode: use a paged cache")
    report.add_argument(parser)
    workload.add_arguments(parser, several_masks=True)


class _Bench:
    def __init__(self, args: argparse.Namespace, load: Workload, device: torch.device) -> None:
        self.args, self.load, self.device = args, load, device
        self.ranks = args.replay or dist.get_world_size()
        self.world = Group.named(dist.distributed_c10d._get_default_group().group_name, None)
        self.problem = load.problem(self.ranks, device.type)
        self.schedule = plan.schedule(load.mask, self.problem.layout, self.problem.layout)
        hosts = self.world.meet(device)
        self.machine = machine.of_hosts(hosts, device.type)
        self.nodes = tuple(host.node for host in hosts) * (args.replay or 1)
        self.a2a_size = args.a2a_size or launch.smallest_factor(self.ranks)

    def strategies(self) -> list[str]:
        return self.args.strategy or [name for name in (*NAMES[1:], "auto") if name != "a2a+p2p" or self.a2a_size > 1]

    def resolve(self, strategy: str) -> tuple[str, int]:
        if strategy == "auto":
            return cost.choose(self.problem, self.machine, self.nodes) if self.ranks > 1 else ("p2p", 1)
        return strategy, {"a2a": self.ranks, "a2a+p2p": self.a2a_size}.get(strategy, 1)

    def attend(self, strategy: str, load: Workload) -> tuple[Any, Any]:
        cp = ContextParallel(None, strategy, a2a_size=self.a2a_size if strategy == "a2a+p2p" else None)
        sharding = cp.sharding(load.seq_len, layout=load.layout, mask=load.mask)
        return partial(attention, mask=load.mask, sharding=sharding, backend=self.args.backend), sharding

    def step(self, strategy: str) -> Step:
        load = self.load
        if self.args.replay:
            busiest = int(self.schedule.work.argmax())
            strategy, a2a_size = self.resolve(strategy)
            return replay.step(
                load,
                strategy=strategy,
                a2a_size=a2a_size,
                ranks=self.ranks,
                rank=busiest,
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
        cu = mask.cu_seqlens and [min(each, length) for each in mask.cu_seqlens]
        load = replace(self.load, seq_len=length, mask=Mask(causal=mask.causal, window=mask.window, cu_seqlens=cu))
        torch.manual_seed(self.args.seed or 0)
        whole = random_inputs(load, self.device, length, load.heads, load.kv_heads)
        attend, sharding = self.attend(strategy, load)
        together = [sharding.unshard(x, 1) for x in differentiate(attend, *(sharding.shard(x, 1) for x in whole))]
        alone = differentiate(partial(attend, sharding=None), *whole)
        exact = differentiate(partial(reference_attention, mask=load.mask), *(x.double() for x in whole))
        return max(
            float((a - x).norm() / (b - x).norm().clamp_min(1e-30))
            for a, b, x in zip(together, alone, exact, strict=True)
        )

    def footprint(self, strategy: str, step: Step) -> dict[str, float | None]:
        load, device = self.load, self.device
        row: dict[str, float | None] = {"peak_bytes": measure.over_ranks([measure.peak_bytes(step, device)], device)[0]}
        if self.args.replay:
            return row
        before, saved = self.world.bytes_sent, measure.saved_bytes(step)
        (sent,) = measure.over_ranks([self.world.bytes_sent - before], device, dist.ReduceOp.SUM)
        # The rows that queries on other ranks see go out twice, and their gradients come back once.
        needed = 3 * int(self.schedule.fetched.sum()) * load.batch * load.kv_heads * 2 * load.dim * load.dtype.itemsize
        token = 2 * (load.heads + load.kv_heads) * load.dim * load.dtype.itemsize + load.heads * max(
            load.dtype.itemsize, 4
        )
        row["sent_bytes"], row["sent_over_needed"] = sent / self.ranks, sent / needed if needed else None
        if self.args.wire and needed:
            row["wire_over_needed"] = measure.loopback_bytes(step, device) / needed
        row["saved_over_share"] = measure.over_ranks([saved], device)[0] / (
            token * load.batch * load.seq_len / self.ranks
        )
        row["error_over_one_rank"] = self.error_ratio(strategy)
        return row

    def calibrated(self, limit: float) -> machine.Machine:
        """The machine with this run's kernel speed, and the speed of its links under an all-to-all."""
        flops = float(self.schedule.work.mean()) * self.load.batch * self.load.heads * self.load.dim * 14 / limit
        size = (2**22 if self.device.type == "cpu" else 2**27) // self.ranks
        counts = dict.fromkeys(range(self.ranks), size)
        rows = torch.zeros(size * self.ranks, dtype=torch.uint8, device=self.device)
        (times,) = measure.seconds([lambda: self.world.all_to_all(rows, counts, counts).wait()], 5, self.device)
        rate = size * (self.ranks - 1) / median(times)
        if len(set(self.nodes)) == 1:
            return replace(self.machine, flops=flops, node_bandwidth=rate)
        return replace(self.machine, flops=flops, link_bandwidth=rate, links=self.machine.ranks_per_node)

    def rows(self) -> list[dict[str, Any]]:
        limit_step, factor = baselines.limit(self.load, int(self.schedule.work.sum()), self.ranks, self.device)
        steps = {"limit": limit_step}
        if not self.args.replay and (ring := baselines.pytorch_ring(self.load, self.device)):
            steps["pytorch_ring"] = ring
        if self.args.peers:
            steps |= baselines.peers(self.load, self.ranks, self.device)
        for strategy in self.strategies():
            steps[strategy] = self.step(strategy)
            steps |= {f"{strategy} with {option}": self.option_step(strategy, option) for option in self.args.option}
        times = dict(zip(steps, measure.seconds(list(steps.values()), self.args.repeats, self.device), strict=True))
        times["limit"] = [each * factor for each in times["limit"]]
        modelled = self.calibrated(median(times["limit"])) if dist.get_world_size() > 1 else None
        rows = []
        for name, taken in times.items():
            row = measure.summary(name, taken)
            row["of_limit"] = median(limit / each for limit, each in zip(times["limit"], taken, strict=True))
            if " with " in name:
                plain = times[name.split()[0]]
                row["over_plain"] = median(each / base for each, base in zip(taken, plain, strict=True))
            elif name in NAMES:
                row["strategy"], row["a2a_size"] = self.resolve(name)
                row |= self.footprint(name, steps[name])
                if modelled:
                    estimate = cost.estimate(self.problem, modelled, self.nodes, *self.resolve(name))
                    row |= {"modelled_seconds": estimate.seconds, "modelled_peak_bytes": estimate.memory}
            rows.append(row)
        return rows


def _check(args: argparse.Namespace, launched: int | None) -> int:
    """The number of processes, after refusing flags that cannot be honoured."""
    gpus = torch.cuda.device_count()
    processes = launched or args.ranks or (1 if args.replay or args.jagged else gpus if args.device == "cuda" else 2)
    if args.jagged or args.decode is not None:
        bench_modules.check(args)
    elif args.page_size:
        raise ValueError("--page-size needs --decode")
    if args.ranks not in (None, processes):
        raise ValueError(f"--ranks {args.ranks} differs from the {processes} ranks that torchrun started; drop it")
    if args.replay and (processes > 1 or args.wire or args.option):
        raise ValueError("--replay runs in one process and sends nothing; drop --ranks, --wire, --option and torchrun")
    if args.device == "cuda" and not 0 < int(os.environ.get("LOCAL_WORLD_SIZE", processes)) <= gpus:
        raise ValueError(f"each rank needs a GPU, and this node has {gpus}; pass --device cpu or --replay")
    if args.peers and args.device != "cuda":
        raise ValueError("--peers are GPU kernels; on a CPU the limit is PyTorch's only fused one")
    if args.a2a_size and ((args.replay or processes) % args.a2a_size or "a2a+p2p" not in (args.strategy or NAMES)):
        raise ValueError("--a2a-size must divide the number of ranks, and needs a2a+p2p among the strategies")
    return processes


def _refuse_other_flags(args: argparse.Namespace, mode: str, used: set[str]) -> None:
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    for name, default in vars(parser.parse_args([])).items():
        if getattr(args, name) != default and name not in {mode, "json", *used}:
            raise ValueError(f"--{name} does not go with --{mode}".replace("_", "-"))


def _run_overhead(args: argparse.Namespace) -> None:
    shape = {"seq_len", "heads", "kv_heads", "dim", "dtype", "batch", "mask", "window", "median", "sigma", "seed"}
    _refuse_other_flags(args, "overhead", shape | {"layout", "replay", "strategy", "a2a_size", "backend"})
    ranks, strategies = args.replay or 8, args.strategy or ["p2p"]
    if "auto" in strategies:
        raise ValueError("--overhead knows no machine for --strategy auto to choose by; name the strategies")
    if args.a2a_size and (ranks % args.a2a_size or "a2a+p2p" not in strategies):
        raise ValueError("--a2a-size must divide the number of ranks, and needs a2a+p2p among the strategies")
    a2a_sizes = {"a2a": ranks, "a2a+p2p": args.a2a_size or launch.smallest_factor(ranks)}
    rates = f"modelled at {overhead.FLOPS / 1e12:.0f} TFLOP/s and {overhead.BYTES_PER_SECOND / 1e12} TB/s"
    results = []
    for load in overhead.workloads(args, ranks):
        rows = [
            row for name in strategies for row in overhead.rows(load, ranks, name, a2a_sizes.get(name, 1), args.backend)
        ]
        results.append({"mask": load.name, "workload": str(load), "rows": rows})
        if args.json != "-":
            print(f"{load}\n{ranks} ranks; bytes and launches counted, times {rates}")
            print(report.table(overhead.COLUMNS, rows), end="\n\n", flush=True)
    report.write_json(args.json, {"ranks": ranks, "times": rates, "results": results})


def _run_host_time(args: argparse.Namespace) -> None:
    _refuse_other_flags(args, "host_time", {"device", "repeats", "threads", "backend"})
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("PyTorch sees no GPU here; pass --device cpu")
    torch.set_num_threads(args.threads)
    title = f"host time on {host_time.TOKENS} tokens and {host_time.HEADS} heads of {host_time.DIM}, {args.device}"
    rows = host_time.rows(torch.device(args.device), args.repeats, args.backend)
    if args.json != "-":
        print(f"{title}, torch {torch.__version__}\n{report.table(host_time.COLUMNS, rows)}")
    report.write_json(args.json, {"torch": torch.__version__, "results": [{"workload": title, "rows": rows}]})


def run(args: argparse.Namespace) -> None:
    if args.overhead:
        return _run_overhead(args)
    if args.host_time:
        return _run_host_time(args)
    launched = int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ else None
    processes = _check(args, launched)
    # The lengths of a jagged batch are no mask's.
    shape = argparse.Namespace(**vars(args) | {"median": None, "sigma": None, "kv_heads": 1}) if args.jagged else args
    loads = workload.from_arguments(shape, args.device)
    if not launched and processes > 1:
        return launch.start_ranks(processes, ["-m", "--", "cpattn", *args.argv])
    torch.set_num_threads(args.threads)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that measures memory is talkative
    with launch.joined(args.device) as device:
        hardware = f"{platform.machine()} CPU, {args.threads} thread each"
        if device.type == "cuda":
            hardware = torch.cuda.get_device_name(device)
        results = []
        for load in loads:
            other = bench_modules.jagged if args.jagged else None if args.decode is None else bench_modules.decode
            title, rows = other(args, load, device) if other else (str(load), _Bench(args, load, device).rows())
            results.append({"mask": load.name, "workload": title, "rows": rows})
            if dist.get_rank() == 0 and args.json != "-":
                ranks = (
                    f"one replayed rank of {args.replay}" if args.replay else f"{processes} rank{'s' * (processes > 1)}"
                )
                print(f"{title}\n{ranks}, {hardware}, torch {torch.__version__}; median of {args.repeats}")
                named = [row | {"name": f"auto ({row['strategy']})"} if row["name"] == "auto" else row for row in rows]
                print(report.table(_COLUMNS, named), end="\n\n", flush=True)
        if dist.get_rank() == 0:
            setting = {"ranks": args.replay or processes, "replay": bool(args.replay), "hardware": hardware}
            report.write_json(args.json, setting | {"torch": torch.__version__, "results": results})
