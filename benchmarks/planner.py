"""The quality and speed of balanced layouts and their plans, on batches of log-normal documents."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable

import numpy as np

from cpattn import Layout, Mask
from cpattn.cli import report
from cpattn.cli.workload import packed_boundaries
from cpattn.planning import cost, plan
from cpattn.planning.machine import MACHINES
from cpattn.planning.problem import Problem

COLUMNS: report.Columns = {
    "name": ("", str),
    "documents": ("documents", "{:.0f}".format),
    "balance": ("busiest/mean", "{:.3f}".format),
    "rounds": ("rounds/mean", "{:.3f}".format),
    "rows": ("of ring's rows", "{:.1%}".format),
    "buffer": ("buffer, shards", "{:.1f}".format),
    "layout": ("layout ms", report.milliseconds),
    "plan": ("plan ms", report.milliseconds),
    "auto": ("auto ms", report.milliseconds),
}
SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "mean": lambda values: float(np.mean(values)),
    "99th percentile": lambda values: float(np.percentile(values, 99)),
    "worst": max,
}


def measure(ranks: int, shard: int, median: int, seed: int) -> dict[str, float]:
    boundaries = packed_boundaries(ranks * shard, median, 1.5, seed)
    mask = Mask(causal=True, cu_seqlens=boundaries)
    marks = [time.perf_counter()]
    layout = Layout.balanced(ranks * shard, ranks, mask)
    marks.append(time.perf_counter())
    plan.ring_plan(mask, layout, layout, ranks // 2)
    marks.append(time.perf_counter())
    problem = Problem(
        mask=mask,
        layout=layout,
        kv_layout=layout,
        batch=1,
        heads=32,
        kv_heads=8,
        qk_dim=128,
        v_dim=128,
        element_size=2,
        device_type="cuda",
    )
    cost.choose(problem, MACHINES["h100"], tuple(rank // 8 for rank in range(ranks)))
    marks.append(time.perf_counter())

    schedule = plan.schedule(mask, layout, layout)
    load, mean = schedule.load(np.zeros(ranks, dtype=np.int64)), schedule.work.mean()
    return dict(zip(("layout", "plan", "auto"), np.diff(marks), strict=True)) | {
        "documents": len(boundaries) - 1,
        "balance": schedule.work.max() / mean,
        "rounds": (load.local.max() + load.work.max(axis=1).sum()) / mean,  # a round lasts as its slowest rank
        "rows": load.rows / (ranks * (ranks - 1) * shard),
        "buffer": load.near.max(initial=0) / shard,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=1000, help="the lengths are heavy-tailed, so a mean needs many")
    batches = parser.parse_args().batches
    measure(2, 64, 16, 0)  # imports and first calls
    rows = []
    for ranks, median in ((8, 2048), (64, 2048), (64, 205)):
        results = [measure(ranks, 8192, median, seed) for seed in range(batches)]
        for name, reduce in SUMMARIES.items():
            summary = {key: reduce([result[key] for result in results]) for key in results[0]}
            rows.append({"name": f"{ranks} ranks, median {median}, {name}"} | summary)
    print(report.table(COLUMNS, rows))


if __name__ == "__main__":
    main()
