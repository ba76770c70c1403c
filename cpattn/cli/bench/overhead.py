"""What a GPU and its host do besides attention, without a GPU: each rank's forward and backward, on meta tensors.

Bytes, launches and the calls into `torch.distributed` are counted. The GPU's times are modelled, from the two rates
below. The host's time is measured, with transfers posted on a fake process group and no kernel started.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cpattn_kernels.backends.fused import Fused
from cpattn_kernels.dispatch import preference
from cpattn_kernels.kernel import Backend, Queries
from cpattn_kernels.runtime import launch

from ...planning import cost
from ...planning.needs import needs_of
from .. import replay, report, workload
from ..launch import smallest_factor
from ..workload import Workload
from . import flags

_META = torch.device("meta")
_FLOPS = 550e12  # of attention
_BYTES_PER_SECOND = 2.5e12  # of all else
_TOKENS_PER_RANK = 8192
_MOST_RANKS = 128
_TIMED_STEPS = 5
_BACKENDS = ("hopper", "triton", "cudnn", "torch_flash")  # flash-attn gets the same calls as torch_flash
_COLUMNS: report.Columns = {
    "name": ("", str),
    "attention_seconds": ("attention ms", report.milliseconds),
    "mean_bytes": ("other MiB", report.mebibytes),
    "mean_share": ("other/attention, mean rank", "{:.1%}".format),
    "worst_share": ("worst", "{:.1%}".format),
    "mean_launches": ("launches, mean rank", "{:.0f}".format),
    "worst_launches": ("worst", str),
}
_HOST_COLUMNS: report.Columns = {
    "name": ("", str),
    "mean_posts": ("sends, receives, collectives, mean rank", "{:.0f}".format),
    "worst_posts": ("worst", str),
    "mean_host_seconds": ("host ms, mean rank", report.milliseconds),
    "worst_host_seconds": ("worst", report.milliseconds),
}


@dataclass
class Count:
    launches: int = 0
    bytes: int = 0  # read and written, by all kernels but attention's
    posts: int = 0  # sends, receives and collectives


def _traffic(name: str, inputs: list[int], outputs: list[int]) -> int:
    """Of a PyTorch operator, from the sizes of its tensors."""
    if "attention" in name:
        return 0
    if name.startswith("index_select"):
        return 2 * outputs[0]
    if name.startswith("index_add"):
        return 3 * inputs[-1]
    if name.startswith("index_copy"):
        return 2 * inputs[-1]
    if name.startswith("copy_"):
        return sum(inputs)
    if name.startswith(("new_", "zero", "fill", "full", "index_fill")):  # the last is charged for all rows
        return sum(outputs)
    return sum(inputs) + sum(outputs)


class _Operators(TorchDispatchMode):
    def __init__(self, count: Count) -> None:
        super().__init__()
        self._count = count

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        result, name = function(*arguments, **(keywords or {})), function.__name__
        if function.namespace == "c10d":
            self._count.posts += 1
            return result
        inputs, outputs = (
            [x.nbytes for x in tree_leaves(side) if isinstance(x, Tensor) and x.is_meta] for side in (arguments, result)
        )
        is_free = function.is_view or "empty" in name or name.startswith("_unsafe_view")
        if any(outputs) and not is_free:
            self._count.launches += 1
            self._count.bytes += _traffic(name, inputs, outputs)
        return result


def count(step: Callable[[], object]) -> Count:
    """Of a warm call. The bytes of transfers are left out."""
    found = Count()
    with launch.recording():
        step()
    with launch.recording() as launches, _Operators(found):
        step()
    found.launches += len(launches)
    found.bytes += sum(each.traffic() for each in launches if each.traffic is not None)
    return found


class _WithoutOperator:
    """For a `Fused` backend. An operator's meta function is written in Python, and takes longer than its launch."""

    def call_forward(self, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        out = torch.empty(*q.shape[:3], v.shape[3], dtype=q.dtype, device=q.device)
        return out, torch.empty(*q.shape[:3], 1, device=q.device)

    def call_backward(self, queries: Queries, k: Tensor, v: Tensor, *_: Any) -> Sequence[Tensor]:
        return [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in (queries.q, k, v)]


def _for_timing(backend: Backend) -> Backend:
    if not isinstance(backend, Fused):
        return backend
    return type(type(backend).__name__, (_WithoutOperator, type(backend)), {})()


def _host_seconds(step: Callable[[], object]) -> float:
    """The least of a few warm calls."""
    times = []
    for _ in range(1 + _TIMED_STEPS):
        with launch.recording():
            began = time.perf_counter()
            step()
            times.append(time.perf_counter() - began)
    return min(times)


def _workloads(args: argparse.Namespace, ranks: int) -> list[Workload]:
    if ranks > _MOST_RANKS:
        raise ValueError(f"--overhead goes through every rank, so --replay can be at most {_MOST_RANKS}")
    masks = args.mask or workload.implied_masks(args) or ["causal", "packed", "window"]
    defaults: dict[str, Any] = {"seq_len": _TOKENS_PER_RANK * ranks, "mask": masks, "seed": 3}
    if "window" in masks:
        defaults["window"] = 4095
    if "packed" in masks:
        defaults |= {"median": 2048, "sigma": 1.5}
    given = {name: value for name, value in vars(args).items() if value is not None or name not in defaults}
    return workload.from_arguments(argparse.Namespace(**defaults | given), "cuda")


def _backends(load: Workload, named: str | None) -> list[str]:
    """Those that an H100 could run, whether or not this machine's PyTorch has them."""
    if named is not None and named not in _BACKENDS:
        raise ValueError(f"--overhead counts the backends {', '.join(_BACKENDS)}; flash-attn's are as torch_flash's")
    if load.dtype.itemsize != 2 or load.dim % 8 or load.dim > 128:
        raise ValueError("--overhead takes bf16 or fp16, and a --dim that is a multiple of 8 up to 128")
    needed = replay.request_for(load, _META, "forward").features
    able = [name for name in _BACKENDS if needed <= preference.BACKENDS[name].features]
    if named is not None and named not in able:
        raise ValueError(f"--backend {named} cannot run the {load.name} mask; choose another --mask")
    return able if named is None else [named]


def _rows(load: Workload, ranks: int, strategy: str, a2a_size: int, backend: str | None) -> list[dict[str, Any]]:
    nodes, machine = replay.cluster_of(ranks, "cuda")
    problem, title = load.problem(ranks, "cuda", nodes), strategy
    if strategy == "auto":
        strategy, a2a_size = cost.choose(problem, machine, nodes)
        title = f"auto ({strategy})"
    pairs = float(needs_of(load.mask, problem.layout, problem.layout).work.mean())
    attention_seconds = load.flop(pairs) / _FLOPS
    setting: dict[str, Any] = {"strategy": strategy, "a2a_size": a2a_size, "ranks": ranks, "device": _META}
    found = []
    for name in _backends(load, backend):
        counted, timed = preference.BACKENDS[name], _for_timing(preference.BACKENDS[name])
        counts, host_seconds = [], []
        for rank in range(ranks):
            with replay.fake_group(ranks, rank) as group:
                counts.append(count(replay.step(load, rank=rank, backend=counted, group=group, **setting)))
                host_seconds.append(_host_seconds(replay.step(load, rank=rank, backend=timed, group=group, **setting)))
        by_rank: dict[str, Sequence[float]] = {
            "share": [each.bytes / _BYTES_PER_SECOND / attention_seconds for each in counts],
            "launches": [each.launches for each in counts],
            "posts": [each.posts for each in counts],
            "host_seconds": host_seconds,
        }
        row = {
            "name": f"{title}, {name}",
            "attention_seconds": attention_seconds,
            "mean_bytes": mean(each.bytes for each in counts),
        }
        for measure, values in by_rank.items():
            row |= {f"mean_{measure}": mean(values), f"worst_{measure}": max(values)}
        found.append(row)
    return found


def run(args: argparse.Namespace) -> None:
    ranks, strategies = args.replay or 8, args.strategy or ["p2p"]
    flags.check_a2a_size(args, ranks, strategies)
    a2a_sizes = {"a2a": ranks, "a2a+p2p": args.a2a_size or smallest_factor(ranks)}
    rates = f"modelled at {_FLOPS / 1e12:.0f} TFLOP/s and {_BYTES_PER_SECOND / 1e12} TB/s"
    results = []
    for load in _workloads(args, ranks):
        rows = []
        for strategy in strategies:
            rows += _rows(load, ranks, strategy, a2a_sizes.get(strategy, 1), args.backend)
        results.append({"mask": load.name, "workload": str(load), "rows": rows})
        if args.json != "-":
            print(f"{load}\n{ranks} ranks, up to 8 per node; the GPU's times {rates}, the host's measured here")
            print(report.table(_COLUMNS, rows), report.table(_HOST_COLUMNS, rows), sep="\n", end="\n\n", flush=True)
    report.write_json(args.json, {"ranks": ranks, "times": rates, "results": results})
