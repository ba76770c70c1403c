"""The host's time for one layer's forward and backward, beside that of an earlier commit. It needs no GPU.

A middle rank calls `cpattn.attention` under `auto` on meta tensors, and really posts its transfers on a fake process
group. PyTorch's flash operator only allocates its results, and Triton's kernels are not started. Each commit runs in a
process of its own, and the two take turns on each batch of log-normal documents.

Both processes run this file, so it imports each name from a module that has had it since 53f05df.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import cpattn
from cpattn.cli import report
from cpattn.cli.plan import MACHINES
from cpattn.cli.workload import packed_boundaries
from cpattn.distributed import comm
from cpattn.utils import torch_state
from cpattn_kernels.backends.torch_flash import TorchFlash
from cpattn_kernels.backends.triton import launch

ROOT = Path(__file__).parent.parent
META = torch.device("meta")
# The strategy, the ranks, those of a node, and each rank's tokens.
JOBS = [("p2p", 8, 4, 4096), ("auto", 8, 8, 8192), ("auto", 64, 8, 4096), ("auto", 64, 8, 8192)]
TURNS, REPEATS = 3, 5
COLUMNS: report.Columns = {
    "name": ("", str),
    "calls_before": ("calls of the busiest rank, before", "{:.0f}".format),
    "calls": ("now", "{:.0f}".format),
    "most_calls": ("now, worst batch", "{:.0f}".format),
    "seconds_before": ("host ms, before", report.milliseconds),
    "seconds": ("now", report.milliseconds),
    "ratio": ("now/before", "{:.2f}".format),
}


class Transfers(TorchDispatchMode):
    """Counts the sends, receives and collectives."""

    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.count += function.namespace == "c10d"
        return function(*arguments, **(keywords or {}))


def flash_forward(q: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
    return torch.empty(q.shape, dtype=q.dtype, device=META), torch.empty(q.shape[1], q.shape[0], device=META)


def flash_backward(dout: Tensor, *inputs: Any, **keywords: Any) -> tuple[Tensor, ...]:
    return tuple(torch.empty(x.shape, dtype=x.dtype, device=META) for x in inputs[:3])


def stub_the_gpu() -> None:
    dist.Backend.backend_capability["fake"].append("meta")
    aten = torch.ops.aten
    for patch in (
        mock.patch.object(aten._flash_attention_forward.default, "_op", flash_forward),
        mock.patch.object(aten._flash_attention_backward.default, "_op", flash_backward),
        mock.patch.object(launch, "run", lambda each: None),
        mock.patch.object(TorchFlash, "refusal", lambda self, request: None),
        mock.patch.object(TorchFlash, "needs_check", False),
        mock.patch.object(torch_state, "observes_operators", lambda tensors: False),  # as for a GPU's tensors
        mock.patch.object(torch, "is_autocast_enabled", lambda device_type: False),  # which knows no meta device
        mock.patch.object(comm, "CHECKED_CALLS", 0),
    ):
        patch.start()


def layer(strategy: str, ranks: int, node_size: int, tokens: int, seed: int, rank: int) -> Callable[[], object]:
    """Join a new fake group as `rank`."""
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    nodes = tuple(each // node_size for each in range(ranks))
    cluster = comm.Cluster(nodes, MACHINES["h100"])
    for method in ("meet", "known_cluster"):  # a fake group cannot tell where its ranks run
        setattr(comm.Group, method, lambda self, device: cluster)
    mask = cpattn.Mask(causal=True, cu_seqlens=packed_boundaries(ranks * tokens, 2048, 1.5, seed))
    layout = cpattn.Layout.balanced(ranks * tokens, ranks, mask, nodes=nodes)
    sharding = cpattn.ContextParallel(None, strategy).sharding(ranks * tokens, layout=layout)
    q, k, v, dout = (torch.empty(1, tokens, heads, 128, dtype=torch.bfloat16, device=META) for heads in (32, 8, 8, 32))
    leaves = [x.requires_grad_() for x in (q, k, v)]

    def step() -> object:
        return torch.autograd.grad(cpattn.attention(q, k, v, mask, sharding, backend="torch_flash"), leaves, dout)

    step()
    return step


def count_calls(job: list[Any]) -> float:
    """Of the busiest rank."""
    counts = []
    for rank in range(job[1]):
        step = layer(*job, rank=rank)  # type: ignore[misc]
        with Transfers() as transfers:
            step()
        counts.append(transfers.count)
    return max(counts)


def time_host(job: list[Any]) -> float:
    step, times = layer(*job, rank=job[1] // 2 - 1), []  # type: ignore[misc]
    for _ in range(REPEATS):
        began = time.process_time()
        step()
        times.append(time.process_time() - began)
    return min(times)


def serve() -> None:
    """Answer the requests on standard input, with the cpattn that is on the path."""
    torch.set_num_threads(1)
    stub_the_gpu()
    for line in sys.stdin:
        measure, *job = json.loads(line)
        print({"calls": count_calls, "seconds": time_host}[measure](job), flush=True)


def start_server(tree: Path, stack: ExitStack) -> Callable[..., float]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tree), str(tree / "kernels")])}
    command = [sys.executable, __file__, "--serve"]
    process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    stack.enter_context(process)

    def ask(*request: Any) -> float:
        assert process.stdin is not None and process.stdout is not None
        print(json.dumps(request), file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return ask


def compare(before: Callable[..., float], now: Callable[..., float], job: tuple[Any, ...], batches: int) -> dict:
    """Medians over the batches."""
    rows = []
    for seed in range(batches):
        turns = [(before("seconds", *job, seed), now("seconds", *job, seed)) for _ in range(TURNS)]
        seconds_before, seconds = map(min, zip(*turns, strict=True))
        calls = {"calls_before": before("calls", *job, seed), "calls": now("calls", *job, seed)}
        rows.append(calls | {"seconds_before": seconds_before, "seconds": seconds, "ratio": seconds / seconds_before})
    strategy, ranks, node_size, tokens = job
    medians = {key: median(row[key] for row in rows) for key in rows[0]}
    name = f"{strategy}, {ranks // node_size} x {node_size} ranks of {tokens:,} tokens"
    return medians | {"name": name, "most_calls": max(row["calls"] for row in rows)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--before", default="53f05df", metavar="COMMIT", help="default: 53f05df")
    parser.add_argument("--batches", type=int, default=10, help="default: 10")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        archive = subprocess.run(["git", "-C", ROOT, "archive", args.before], stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        before, now = start_server(Path(folder), stack), start_server(ROOT, stack)
        print(report.table(COLUMNS, [compare(before, now, job, args.batches) for job in JOBS]))


if __name__ == "__main__":
    main()
