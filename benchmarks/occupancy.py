"""The share of an H100's multiprocessors that the kernel for `dk` and `dv` keeps busy, modelled with no GPU.

It takes the real launches of three ranks of 8, causal, at 65,536 tokens. Each block goes to the multiprocessor that is
free first, and takes its steps and two more for its start and end. NCCL is taken to hold 8 multiprocessors.
"""

from __future__ import annotations

import heapq
from typing import Any
from unittest import mock

import numpy as np
import torch

from cpattn import Mask
from cpattn.cli import replay, report
from cpattn.cli.workload import Workload
from cpattn_kernels.indexing.ranges import Ints, cdiv, offsets
from cpattn_kernels.runtime import launch
from cpattn_kernels.triton import tables

HEADS = ((32, 8), (32, 4), (8, 1))
MULTIPROCESSORS = (132, 124)
FIXED_STEPS = 2
KERNELS = {"hopper": "hopper.backward.backward", "triton": "triton.attention.backward_dkv"}


def steps_of_blocks(each: launch.Launch, kv_heads: int) -> Ints:
    """In the order of the grid."""
    programs: Any = tables.Program(*each.arguments["table"].programs.T)  # each field holds a column
    entries: Any = tables.Entry(*each.arguments["table"].entries.T)
    sizes = each.arguments["SIZES"].source
    before = offsets(cdiv(entries.other_stop - entries.other_start, sizes.block_n))
    steps = before[programs.end_entry] - before[programs.first_entry]
    splits = each.programs // (len(steps) * kv_heads)
    return np.tile((steps * sizes.group // splits).repeat(splits), kv_heads)


def finishing_time(blocks: Ints, multiprocessors: int) -> int:
    free_at = [0] * multiprocessors
    for steps in blocks.tolist():
        heapq.heapreplace(free_at, free_at[0] + steps + FIXED_STEPS)
    return max(free_at)


def busy_shares(backend: str, heads: int, kv_heads: int) -> list[float]:
    """For each of `MULTIPROCESSORS`."""
    load = Workload("causal", Mask(causal=True), "balanced", 1, 65_536, heads, kv_heads, 128, torch.bfloat16)
    meta = torch.device("meta")
    with launch.recording() as launches, mock.patch.object(tables, "upload", lambda values, device: values):
        for rank in (0, 3, 7):
            replay.step(load, strategy="p2p", a2a_size=1, ranks=8, rank=rank, device=meta, backend=backend)()
    grids = [steps_of_blocks(each, kv_heads) for each in launches if each.kernel == KERNELS[backend]]
    work = sum(int(grid.sum()) for grid in grids)
    return [work / count / sum(finishing_time(grid, count) for grid in grids) for count in MULTIPROCESSORS]


def main() -> None:
    columns: dict[str, Any] = {"name": ("", str)}
    columns |= {str(count): (f"of {count}", "{:.3f}".format) for count in MULTIPROCESSORS}
    rows = []
    for backend in KERNELS:
        for heads, kv_heads in HEADS:
            shares = dict(zip(map(str, MULTIPROCESSORS), busy_shares(backend, heads, kv_heads), strict=True))
            rows.append({"name": f"{backend}, {heads}/{kv_heads} heads", **shares})
    print(report.table(columns, rows))


if __name__ == "__main__":
    main()
