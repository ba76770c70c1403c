"""Long and hostile runs on CPU ranks. Each prints its result, and fails if that is wrong. They need Linux."""

from __future__ import annotations

import argparse
import json
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import cpattn
from cpattn.cli import launch
from cpattn.cli.bench.baselines import differentiate

ROOT = Path(__file__).resolve().parent.parent
LOCAL: list[Any] = [ROOT / "launch" / "local.sh"]
TWO_NODES = [ROOT / "scripts" / "two-nodes", ROOT / "launch" / "multinode.sh", "--nproc-per-node=1"]


def records(folder: Path) -> list[dict[str, Any]]:
    lines = (folder / "log").read_text().splitlines(keepends=True) if (folder / "log").exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def start(launcher: list[Any], folder: Path, *flags: Any) -> subprocess.Popen[bytes]:
    folder.mkdir(exist_ok=True)
    command = [*launcher, ROOT / "examples" / "train.py", "--device", "cpu", "--log", folder / "log", *flags]
    with (folder / "output").open("a") as output:
        environment = os.environ | {"PYTHON": sys.executable, "NPROC_PER_NODE": "2", "OMP_NUM_THREADS": "1"}
        return subprocess.Popen([*map(str, command)], env=environment, stdout=output, stderr=output)


def finish(job: subprocess.Popen[bytes], folder: Path) -> list[dict[str, Any]]:
    if job.wait():
        sys.exit((folder / "output").read_text()[-4000:])
    return records(folder)


def wait_until(job: subprocess.Popen[bytes], folder: Path, condition: Callable[[], Any]) -> Any:
    while not (result := condition()):
        if job.poll() is not None:
            sys.exit(f"the job ended too early:\n{(folder / 'output').read_text()[-4000:]}")
        time.sleep(0.01)
    return result


def difference(got: list[dict[str, Any]], want: list[dict[str, Any]]) -> float:
    if [record["step"] for record in got] != [record["step"] for record in want]:
        sys.exit("steps were lost or repeated")
    return max(abs(a["loss"] - b["loss"]) for a, b in zip(got, want, strict=True))


def packings(folder: Path) -> bool:
    """1,000 training steps, each with other documents."""
    log = finish(start(LOCAL, folder, "--steps", 1000, "--seq-len", 2048, "--dim", 64, "--ffn-dim", 64), folder)
    peaks = [log[step - 1]["peak_memory_bytes"] / 2**20 for step in (100, 500, 1000)]
    print("peak memory of a rank after 100, 500 and 1,000 steps: {:.0f}, {:.0f} and {:.0f} MiB".format(*peaks))
    return peaks[2] < 1.05 * peaks[0]


def million(folder: Path) -> bool:
    """A window of 1,024 over 2**20 tokens on two ranks, compared with the reference where their parts meet."""
    if "RANK" not in os.environ:
        launch.start_ranks(2, [__file__, "million"])
        return True
    with launch.joined("cpu"):
        length, window = 2**20, 1024
        mask = cpattn.Mask(causal=True, window=(window, 0))
        torch.manual_seed(0)
        whole = [torch.randn(1, length, heads, 32) for heads in (2, 1, 1, 2)]
        began = time.perf_counter()
        sharding = cpattn.ContextParallel().sharding(length, mask=mask)
        attend = partial(cpattn.attention, mask=mask, sharding=sharding)
        results = differentiate(attend, *(sharding.shard(x, 1) for x in whole))
        seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        seam = next(int(x) for x in sharding.layout.positions(1) if x > 2 * window)
        around, exact = slice(seam - 2 * window, seam + 2 * window), slice(window, 3 * window)
        want = differentiate(partial(cpattn.reference_attention, mask=mask), *(x[:, around].double() for x in whole))
        got = [sharding.unshard(x, 1)[:, around] for x in results]
        error = max(float((a - b)[:, exact].abs().max()) for a, b in zip(got, want, strict=True))
        if dist.get_rank() == 0:
            print(f"forward and backward in {seconds:.1f} s, peak {peak:,.0f} MiB per rank, largest error {error:.1e}")
    return error < 1e-5


def kills(folder: Path) -> bool:
    """SIGKILL to a random rank, 20 times, under `--max-restarts`."""
    flags, rng = ["--steps", 200, "--seq-len", 256, "--dropout", 0.1], random.Random(0)
    want = finish(start(LOCAL, folder / "whole", *flags), folder / "whole")
    saved = folder / "saved"
    job = start([*LOCAL, "--max-restarts=20"], folder, *flags, "--checkpoint-dir", saved, "--checkpoint-every", 1)
    children, within_a_save, newest = Path(f"/proc/{job.pid}/task/{job.pid}/children"), 0, 0
    gone: set[int] = set()

    def new_ranks() -> set[int]:
        return ranks if len(ranks := set(map(int, children.read_text().split())) - gone) == 2 else set()

    def has_saved_after(step: int) -> bool:
        return any(int(path.name[5:]) > step for path in saved.glob("step-*[0-9]"))

    for _ in range(20):
        gone |= (ranks := wait_until(job, folder, new_ranks))
        if newest and not has_saved_after(newest - 1):
            sys.exit(f"the checkpoint of step {newest} is lost")
        if starting := rng.random() < 0.25:
            time.sleep(rng.uniform(0, 6))
        else:
            wait_until(job, folder, partial(has_saved_after, len(records(folder))))
            time.sleep(rng.uniform(0, 0.8))
        newest = max((int(path.name[5:]) for path in saved.glob("step-*[0-9]")), default=0)
        with suppress(ProcessLookupError):
            os.kill(rng.choice(sorted(ranks)), signal.SIGKILL)
        within_a_save += not starting and any(saved.glob("*.partial"))
    worst = difference(finish(job, folder), want)
    print(f"20 kills, {within_a_save} of them within a save; the 200 losses differ by at most {worst:.1e}")
    return worst < 1e-6


def cut(folder: Path) -> bool:
    """The link between two nodes goes down under `--timeout 10`. Then the job is started again."""
    flags = ["--steps", 60, "--seq-len", 512, "--timeout", 10]
    want = finish(start(LOCAL, folder / "whole", *flags), folder / "whole")
    flags += ["--checkpoint-dir", folder / "saved", "--checkpoint-every", 5]
    job = start(TWO_NODES, folder, *flags)
    wait_until(job, folder, lambda: len(records(folder)) >= 12)
    inside = ["nsenter", f"--target={job.pid}", "--user", "--net", "--preserve-credentials"]
    subprocess.run([*inside, "ip", "link", "set", "node0", "down"], check=True)
    began = time.perf_counter()
    status, seconds = job.wait(120), time.perf_counter() - began
    errors = [line for line in (folder / "output").read_text().splitlines() if "]: RuntimeError" in line]
    worst = difference(finish(start(TWO_NODES, folder, *flags), folder), want)
    print(*(line[:200] for line in errors), sep="\n")
    print(f"both nodes ended {seconds:.0f} s after the cut; resumed, the losses differ by at most {worst:.1e}")
    return status != 0 and worst < 1e-6


if __name__ == "__main__":
    runs = {run.__name__: run for run in (packings, million, kills, cut)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=runs, help=" ".join(f"{name}: {run.__doc__}" for name, run in runs.items()))
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if runs[parser.parse_args().run](Path(scratch)) else "FAILED")
