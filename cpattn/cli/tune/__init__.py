"""Check and time every backend on this device, and under torchrun the links, and store the results for later jobs."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace

import torch

from cpattn_kernels.dispatch import tuning
from cpattn_kernels.kernel import Request
from cpattn_kernels.runtime import caches

from .. import report
from ..workload import DTYPES, above, head_sizes
from . import cluster
from .child import Child
from .search import Search
from .trials import Size

_DEFAULT_SIZES = {"cpu": Size(seq_len=2048, heads=8, kv_heads=2), "cuda": Size(seq_len=16_384, heads=32, kv_heads=8)}
_DEFAULT_GROUPS = {"cpu": [4], "cuda": [1, 4, 8]}
_COLUMNS: report.Columns = {
    "job": ("", str),
    "backend": ("fastest", str),
    "milliseconds": ("ms", "{:.2f}".format),
    "others": ("the others, in ms", str),
    "settings": ("its settings", str),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=DTYPES, nargs="+", help="default: fp32 on a CPU, bf16 on a GPU")
    add(
        "--dim",
        type=head_sizes,
        nargs="+",
        default=[(64, 64), (128, 128)],
        help="head sizes, such as 128, or 192/128 for q and v (default: 64 128)",
    )
    add(
        "--group",
        type=above(0),
        nargs="+",
        help="the query heads per key head to check the kernels for (default: 4 on a CPU, 1 4 8 on a GPU)",
    )
    add("--seq-len", type=above(63), help="the tokens of the timed calls (default: 2048 on a CPU, 16384 on a GPU)")
    add("--timeout", type=above(0, float), default=180, help="seconds until a trial counts as hung (default: 180)")
    add("--force", action="store_true", help="measure again what is already stored")


def _summary(results: tuning.Results) -> str:
    rows = [
        {
            "job": job,
            "backend": best.backend,
            "milliseconds": best.milliseconds,
            "others": ", ".join(f"{other.backend} {other.milliseconds:.2f}" for other in others),
            "settings": tuning.describe(best.settings) or None,
        }
        for job, (best, *others) in results.rankings.items()
    ]
    failures = [f"{backend} FAILED, and runs only when named: {why}" for backend, why in results.failures.items()]
    return "\n".join([report.table(_COLUMNS, rows), *failures])


def _require_last_resort(results: tuning.Results) -> None:
    """`tiled` is plain PyTorch, so its failure is the run's fault. Stored, it would leave some calls no backend."""
    if why := results.failures.get("tiled"):
        raise ValueError(
            f"even the tiled backend failed, so these results are not stored: {why}. "
            "Pass a longer --timeout or a shorter --seq-len, on a device that no other job uses"
        )


def _store(request: Request, results: tuning.Results) -> None:
    caches.clear()  # another node may have added to the file
    tuning.save(request.device, tuning.load(request.device).shapes | {tuning.shape(request): results})
    caches.clear()


def _tune(request: Request, size: Size, args: argparse.Namespace) -> None:
    title = f"{tuning.device_name(request.device)}, {tuning.shape(request)}"
    results = tuning.results_for(request)
    if results is not None and results.is_complete and results.has_checked(request.groups) and not args.force:
        print(f"{title}: already tuned; pass --force to measure again\n{_summary(results)}\n")
        return
    if results is not None:  # the new results replace those, so they must cover their groups too
        request = request._replace(groups=tuple(sorted({*request.groups, *results.groups})))
    with Child(args.timeout) as child:
        for results in Search(request, size, child.call).run():
            _require_last_resort(results)
            _store(request, results)  # as it goes, so that an interrupted run is not lost
    assert results is not None
    print(f"{title}, {size}\n{_summary(results)}\n", flush=True)


def run(args: argparse.Namespace) -> None:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("PyTorch sees no GPU here; run this on the node that will train, or pass --device cpu")
    device = torch.device("cuda", 0) if args.device == "cuda" else torch.device("cpu")
    tuning.require_writable_folder()
    size = _DEFAULT_SIZES[device.type]
    size = replace(size, seq_len=args.seq_len or size.seq_len)
    dtypes = args.dtype or ["bf16" if device.type == "cuda" else "fp32"]
    if "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        cluster.tune(device.type, size, DTYPES[dtypes[0]], dim=args.dim[-1][0])
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return  # under torchrun, one rank tunes for its node
    groups = tuple(sorted(set(args.group or _DEFAULT_GROUPS[device.type])))
    for dtype in dtypes:
        for qk_dim, v_dim in args.dim:
            _tune(Request(device, DTYPES[dtype], qk_dim, v_dim, groups=groups), size, args)
    print(f"Jobs on this kind of device now follow {tuning.path(device)}")
