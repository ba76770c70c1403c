"""The quality and speed of balanced layouts and their plans, on batches of log-normal documents.

All times on GPUs are modelled. The times of planning are measured on this machine.
"""

from __future__ import annotations

import argparse
import time
import tracemalloc
from collections.abc import Callable
from itertools import pairwise

import numpy as np

import cpattn
from cpattn import Layout, Mask
from cpattn.cli import report
from cpattn.cli.workload import packed_boundaries
from cpattn.planning import cost
from cpattn.planning.call_plan import PlanRequest, plan_call
from cpattn.planning.hardware.machine import MACHINES, Cluster
from cpattn.planning.needs import needs_of
from cpattn.planning.problem import Problem

SHARD = 8192
H100 = MACHINES["h100"]
SHAPE = {"heads": 32, "kv_heads": 8, "qk_dim": 128, "v_dim": 128, "element_size": 2}
COLUMNS: report.Columns = {
    "name": ("", str),
    "balance": ("busiest/mean", "{:.3f}".format),
    "rows": ("of ring's rows", "{:.1%}".format),
    "p2p": ("p2p of ideal", "{:.3f}".format),
    "auto": ("auto of ideal", "{:.3f}".format),
    "layout": ("layout ms", report.milliseconds),
    "choice": ("auto ms", report.milliseconds),
    "plan": ("plan ms", report.milliseconds),
    "planning": ("all three ms", report.milliseconds),
}
SUMMARIES: dict[str, Callable[[list[float]], float]] = {"mean": lambda x: float(np.mean(x)), "least": min, "most": max}


def plan(mask: Mask, seq_len: int, ranks: int, batch: int = 1) -> tuple[Problem, Cluster, dict[str, float]]:
    """Lay out, choose and plan as a middle rank does."""
    cluster = Cluster(tuple(rank // H100.ranks_per_node for rank in range(ranks)), H100)
    marks = [time.perf_counter()]
    layout = Layout.balanced(seq_len, ranks, mask, nodes=cluster.nodes)
    marks.append(time.perf_counter())
    problem = Problem(mask=mask, layout=layout, kv_layout=layout, batch=batch, device_type="cuda", **SHAPE)  # type: ignore[arg-type]
    cost.choose(problem, H100, cluster.nodes)
    marks.append(time.perf_counter())
    plan_call(PlanRequest(problem, "auto", None, ranks // 2, cluster))
    marks.append(time.perf_counter())
    seconds = dict(zip(("layout", "choice", "plan"), np.diff(marks), strict=True))
    return problem, cluster, seconds | {"planning": marks[-1] - marks[0]}


def measure(ranks: int, median: int, seed: int) -> dict[str, float]:
    mask = Mask(causal=True, cu_seqlens=packed_boundaries(ranks * SHARD, median, 1.5, seed))
    problem, cluster, seconds = plan(mask, ranks * SHARD, ranks)
    needs = needs_of(mask, problem.layout, problem.layout)
    ideal = needs.work.mean() * SHAPE["heads"] * SHAPE["qk_dim"] * 14 / H100.flops
    chosen = cost.choose(problem, H100, cluster.nodes)
    return seconds | {
        "balance": needs.work.max() / needs.work.mean(),
        "rows": needs.fetched.sum() / (ranks * (ranks - 1) * SHARD),
        "p2p": ideal / cost.estimate(problem, H100, cluster.nodes, "p2p", 1).seconds,
        "auto": ideal / cost.estimate(problem, H100, cluster.nodes, *chosen).seconds,
    }


def unlike_rows(median: int) -> str:
    rows = [list(pairwise(packed_boundaries(SHARD, median, 1.5, seed))) for seed in range(128)]
    mask = Mask(causal=True, documents=rows)
    problem, _, seconds = plan(mask, SHARD, 8, batch=128)
    work = needs_of(mask, problem.layout, problem.layout).work
    cpattn.clear_caches()
    tracemalloc.start()
    plan(mask, SHARD, 8, batch=128)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return (
        f"128 rows of {SHARD} tokens with documents of their own, median {median}, on 8 ranks: "
        f"{seconds['planning']:.3f} s, {peak / 2**20:.0f} MiB, busiest/mean {work.max() / work.mean():.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batches", type=int, default=20, help="default: 20")
    batches = parser.parse_args().batches
    measure(16, 16, 0)  # imports and first calls
    rows = []
    for ranks, median in ((8, 2048), (64, 2048), (64, 205), (1024, 2048)):
        results = [measure(ranks, median, seed) for seed in range(batches)]
        for name, reduce in SUMMARIES.items():
            summary = {key: reduce([result[key] for result in results]) for key in results[0]}
            rows.append({"name": f"{ranks} ranks, median {median}, {name}"} | summary)
    print(report.table(COLUMNS, rows))
    for median in (2048, 205):
        print(unlike_rows(median))


if __name__ == "__main__":
    main()
