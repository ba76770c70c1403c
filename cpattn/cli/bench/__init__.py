"""Time forward and backward under each strategy, beside the limit and PyTorch's own ring."""

from __future__ import annotations

import argparse
import os
import platform

import torch
import torch.distributed as dist

from .. import launch, report, workload
from ..workload import Workload
from . import flags, host_time, modules, overhead
from .flags import add_arguments
from .strategies import Comparison, Row

__all__ = ["add_arguments", "run"]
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


def _measure(args: argparse.Namespace, load: Workload, device: torch.device) -> tuple[str, list[Row]]:
    """A title, and the rows of a table."""
    if args.jagged:
        return modules.jagged(args, load, device)
    if args.decode is not None:
        return modules.decode(args, load, device)
    return str(load), Comparison(args, load, device).rows()


def _show(args: argparse.Namespace, title: str, rows: list[Row], hardware: str) -> None:
    processes = dist.get_world_size()
    ranks = "1 rank" if processes == 1 else f"{processes} ranks"
    if args.replay:
        ranks = f"one replayed rank of {args.replay}"
    print(f"{title}\n{ranks}, {hardware}, torch {torch.__version__}; median of {args.repeats}")
    named = [row | {"name": f"auto ({row['strategy']})"} if row["name"] == "auto" else row for row in rows]
    print(report.table(_COLUMNS, named), end="\n\n", flush=True)


def _run_as_rank(args: argparse.Namespace, loads: list[Workload], device: torch.device) -> None:
    hardware = f"{platform.machine()} CPU, {args.threads} thread each"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    results = []
    for load in loads:
        title, rows = _measure(args, load, device)
        results.append({"mask": load.name, "workload": title, "rows": rows})
        if dist.get_rank() == 0 and args.json != "-":
            _show(args, title, rows, hardware)
    if dist.get_rank() == 0:
        setting = {"ranks": args.replay or dist.get_world_size(), "replay": bool(args.replay), "hardware": hardware}
        report.write_json(args.json, setting | {"torch": torch.__version__, "results": results})


def run(args: argparse.Namespace) -> None:
    flags.check_mode(args)
    if (args.overhead or args.host_time) and os.environ.get("RANK", "0") != "0":
        return  # they need one process, and others would compete for the CPU that they time
    if args.overhead:
        return overhead.run(args)
    if args.host_time:
        return host_time.run(args)
    launched = int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ else None
    processes = flags.count_processes(args, launched)
    shape = args
    if args.jagged:  # its lengths are no mask's
        shape = argparse.Namespace(**vars(args) | {"median": None, "sigma": None, "kv_heads": 1})
    loads = workload.from_arguments(shape, args.device)
    if not launched and processes > 1:
        return launch.start_ranks(processes, ["-m", "--", "cpattn", *args.argv])
    torch.set_num_threads(args.threads)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that measures memory is talkative
    with launch.joined(args.device) as device:
        _run_as_rank(args, loads, device)
