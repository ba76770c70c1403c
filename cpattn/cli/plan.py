"""Model each strategy's balance, traffic, memory and time, with no GPU and no process group."""

from __future__ import annotations

import argparse
from dataclasses import asdict, replace
from pathlib import Path

from ..planning import cost
from ..planning.hardware.machine import MACHINES, Cluster, Machine
from ..planning.needs import needs_of
from . import plan_step, report, workload
from .workload import above

MOST_RANKS = 1024
_COLUMNS: report.Columns = {
    "name": ("strategy", str),
    "balance": ("busiest/mean", "{:.3f}".format),
    "sent_bytes": ("sent MiB", report.mebibytes),
    "peak_bytes": ("peak MiB", report.mebibytes),
    "posts": ("sends, receives, collectives", str),
    "host_seconds": ("host ms", report.milliseconds),
    "modelled_seconds": ("modelled ms", report.milliseconds),
    "of_ideal": ("of ideal", "{:.0%}".format),
    "auto": ("", lambda chosen: "<- auto" if chosen else ""),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=above(0), default=8, help=f"2 to {MOST_RANKS} (default: 8)")
    parser.add_argument(
        "--plot", type=Path, nargs="?", const="plan.png", metavar="FILE", help="draw the mask and timelines"
    )
    report.add_argument(parser)
    workload.add_arguments(parser, several_masks=False)
    plan_step.add_arguments(parser)
    add = parser.add_argument_group("machine").add_argument
    add(
        "--machine",
        choices=MACHINES,
        default="h100",
        help="the machine that the next flags change (default: h100)",
    )
    add("--ranks-per-node", type=above(0))
    add("--links", type=above(0, float), help="network links per node")
    add("--link-gbits", type=above(0, float), help="the attained speed of one link")
    add("--tflops", type=above(0, float), help="the attained speed of attention on one rank")


def _machine(args: argparse.Namespace) -> Machine:
    changes = {
        "ranks_per_node": args.ranks_per_node,
        "links": args.links,
        "link_bandwidth": args.link_gbits and args.link_gbits * 1e9 / 8,
        "flops": args.tflops and args.tflops * 1e12,
    }
    return replace(MACHINES[args.machine], **{name: value for name, value in changes.items() if value})


def run(args: argparse.Namespace) -> None:
    if not 2 <= args.ranks <= MOST_RANKS:
        raise ValueError(f"--ranks must be 2 to {MOST_RANKS}, got {args.ranks}")
    machine, device_type = _machine(args), "cpu" if args.machine == "cpu" else "cuda"
    nodes = tuple(rank // machine.ranks_per_node for rank in range(args.ranks))
    plan_step.check_flags(args)
    if args.lengths is not None:
        plan_step.run(args, Cluster(nodes, machine), device_type)
        return
    (load,) = workload.from_arguments(args, device_type)
    problem = load.problem(args.ranks, device_type, nodes)
    estimates = cost.estimates(problem, machine, nodes)
    pairs = needs_of(problem.mask, problem.layout, problem.layout).work.mean()
    ideal = load.flop(float(pairs)) / machine.flops
    rows = [
        {
            "name": each.name,
            "strategy": each.strategy,
            "a2a_size": each.a2a_size,
            "balance": each.balance,
            "sent_bytes": round(each.sent),
            "peak_bytes": round(each.memory),
            "posts": each.host_work.messages + each.host_work.collectives,
            "host_seconds": each.host_seconds,
            "modelled_seconds": each.seconds,
            "of_ideal": ideal / each.seconds,
            "auto": each is cost.best(estimates),
        }
        for each in estimates
    ]
    title = f"{load}, {args.ranks} ranks"
    if args.json != "-":
        print(f"{title}; forward and backward of one layer, per rank")
        print(
            f"Modelled, not measured: {machine.name}. Attained: {machine.flops / 1e12:g} TFLOP/s; per node "
            f"{machine.ranks_per_node} ranks and "
            f"{machine.links:g} links of {machine.link_bandwidth * 8 / 1e9:g} Gbit/s\n"
        )
        print(report.table(_COLUMNS, rows))
    report.write_json(args.json, {"workload": str(load), "ranks": args.ranks, "machine": asdict(machine), "rows": rows})
    if args.plot:
        try:
            from .plot import draw
        except ImportError as error:
            raise ValueError(f"--plot needs matplotlib ({error}); install it, or cpattn's `plot` extra") from None
        draw(problem, estimates, f"{title}\ntimes modelled for {machine.name}", args.plot)
