"""Check each backend, and show which one each kind of work gets; under torchrun, check every strategy too."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from cpattn_kernels.dispatch import dispatcher, preference, selfcheck, tuning
from cpattn_kernels.kernel import DIRECTIONS, WORK, Request

from .. import __version__
from ..distributed.context import ContextParallel
from ..functional import attention
from ..planning.problem import STRATEGIES
from ..reference import reference_attention
from ..sequence.mask import Mask
from . import launch
from .steps import differentiate
from .workload import DTYPES, above, head_sizes, prompt_tree

_MASKS = Mask(causal=True), Mask(causal=True, window=(90, 0), cu_seqlens=[0, 170, 180, 250]), prompt_tree(257)


class Finding(NamedTuple):
    subject: str
    text: str
    has_failed: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=DTYPES, help="default: fp32 on a CPU, bf16 on a GPU")
    parser.add_argument(
        "--dim", type=head_sizes, default=(64, 64), help="the head size, or 192/128 for q and v (default: 64)"
    )
    parser.add_argument("--group", type=above(0), default=4, help="the query heads per key head (default: 4)")


def _backends(request: Request) -> Iterator[Finding]:
    request = request._replace(work="packed")  # whose trial has every kind of band
    for name, backend in preference.BACKENDS.items():
        if reason := backend.refusal(request):
            yield Finding(name, f"missing: {reason}")
            continue
        if reason := dispatcher.distrust(name, request):  # it could hang this process
            yield Finding(name, f"not run: {reason}")
            continue
        options = backend.features & selfcheck.FEATURES
        failure = selfcheck.Check(request).failure(backend)
        with_options = request._replace(features=options)
        if options and not failure and backend.refusal(with_options) is None:
            failure = selfcheck.Check(with_options).failure(backend)
        yield (
            Finding(name, f"FAILED: {failure}", has_failed=True)
            if failure
            else Finding(name, f"ok ({backend.version()})")
        )


def _choices(request: Request) -> Iterator[Finding]:
    stored = tuning.load(request.device)
    if tuning.results_for(request) is not None:
        yield Finding("tuning", str(tuning.path(request.device)))
    else:
        problem = stored.problem or f"there are results only for {', '.join(stored.shapes)}"
        yield Finding("tuning", f"none: {problem}. Run `{dispatcher.tune_command(request)}`.")
    for work in WORK:
        for direction in DIRECTIONS:
            job = request.for_job(work, direction)
            name, why = dispatcher.explain(job)
            yield Finding(tuning.job(job), f"{name}: {why}")


def _strategy(strategy: str, request: Request) -> Finding:
    a2a_size = launch.smallest_factor(dist.get_world_size()) if strategy == "a2a+p2p" else None
    cp = ContextParallel(None, strategy, a2a_size=a2a_size, timeout=120)
    generator = torch.Generator().manual_seed(0)
    heads, qk_dim, v_dim = 2 * request.groups[0], request.qk_dim, request.v_dim
    shapes = (heads, qk_dim), (2, qk_dim), (2, v_dim), (heads, v_dim)
    whole = [torch.randn(1, 257, *shape, generator=generator).to(request.dtype) for shape in shapes]
    for mask in _MASKS:
        sharding = cp.sharding(257, mask=mask)
        parts = (sharding.shard(x.to(request.device), 1) for x in whole)
        results = differentiate(partial(attention, mask=mask, sharding=sharding), *parts)
        exact, plain = (
            differentiate(partial(reference_attention, mask=mask), *(x.to(dtype) for x in whole))
            for dtype in (torch.float64, request.dtype)
        )
        for name, got, want, rounded in zip(("out", "dq", "dk", "dv"), results, exact, plain, strict=True):
            if failure := selfcheck.compare(name, sharding.unshard(got, 1).cpu(), want, rounded):
                return Finding(strategy, f"FAILED under {mask}: {failure}", has_failed=True)
    return Finding(strategy, f"ok on {cp.size} ranks")


def run(args: argparse.Namespace) -> None:
    with launch.joined(args.device) as device:
        dtype = DTYPES[args.dtype or ("bf16" if device.type == "cuda" else "fp32")]
        qk_dim, v_dim = args.dim
        request, rank = Request(device, dtype, qk_dim, v_dim, groups=(args.group,)), dist.get_rank()
        if rank == 0:
            dim = "/".join(map(str, dict.fromkeys(args.dim)))
            hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
            print(f"cpattn {__version__}, torch {torch.__version__}, {hardware}, {dtype}, head size {dim}")
        findings = list(_backends(request))
        if dist.get_world_size() > 1:
            findings += [_strategy(strategy, request) for strategy in STRATEGIES if strategy != "auto"]
        findings += _choices(request)
    for subject, text, has_failed in findings:
        if rank == 0:
            print(f"{subject:<18} {text}", flush=True)
        elif has_failed:
            print(f"{subject:<18} {text} (rank {rank})", flush=True)
    if any(finding.has_failed for finding in findings):
        sys.exit(1)
