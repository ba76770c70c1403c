"""Checking that all ranks make the same call, before any of its rows travel.

Messages here have a fixed size, since gloo aborts on one that is too long and accepts one that is too short.
A hash goes first. Only if the hashes differ do the ranks exchange what went into them.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.caches import cached

from . import comm
from .layout import Layout
from .mask import STORED, Mask

Fields = dict[str, Any]  # what ranks must agree on, by the name that an error uses; values are short and plain
_TEXT_BYTES = 8192
_COUNT_BITS = 16


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest(), "big")


def short(array: np.ndarray) -> str:
    more = f" and {len(array) - 6} more (hash {_digest(array.tobytes()):x})" if len(array) > 6 else ""
    return f"{array[:6].tolist()}{more}"


@cached(32)
def mask_fields(mask: Mask) -> Fields:
    arrays = {name: mask._array(name) for name in STORED}
    fields = {name: None if array is None else short(array) for name, array in arrays.items()}
    named = {"causal": mask.causal, "bottom_right": mask.bottom_right, "window": mask.window, "chunk": mask.chunk}
    return {f"the mask's {name}": value for name, value in (fields | named).items()}


@cached(32)
def layout_field(layout: Layout) -> str:
    return f"{len(layout._owners)} runs (hash {_digest(layout._key):x})"


def _mix(x: Tensor) -> Tensor:
    x = x * 0x2545F4914F6CDD1D
    return (x ^ (x >> 29)) * 0x369DEA0F31A53F85


def checksum(x: Tensor) -> Tensor:
    """One int64 for a whole integer tensor, with no sync. In a sum of these the low bits count the tensors."""
    return _mix(x.flatten().long() + _mix(torch.arange(x.numel(), device=x.device))).sum() * 2**_COUNT_BITS + 1


def _who_has_what(values: dict[int, Any]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, value in values.items():
        ranks.setdefault(str(value), []).append(rank)
    sides = [f"{value} on {comm.name_ranks(holders)}" for value, holders in ranks.items()]
    return ", ".join(sides[:4]) + ", ..." * (len(sides) > 4)


def _differences(groups: Sequence[comm.Group], text: bytes, ranks: list[int], device: torch.device) -> str:
    padded = torch.tensor([list(text.ljust(_TEXT_BYTES))], dtype=torch.uint8, device=device)
    calls = [json.loads(bytes(row)) for row in comm.poll(groups, padded)]
    names = [name for name in calls[0] if any(call.get(name) != calls[0][name] for call in calls)]
    return "; and on ".join(
        f"{name}: {_who_has_what({rank: call.get(name) for rank, call in zip(ranks, calls, strict=True)})}"
        for name in names[: 1 if "the operation" in names else 3]
    )


def _sketch(x: Tensor) -> Tensor:
    """The bits of two numbers: a projection of `x`, which rounding barely moves, and its norm."""
    x = x.detach().flatten().float()
    negated = _mix(torch.arange(len(x), device=x.device)) < 0
    return torch.stack([x.where(negated, -x).sum(), x.norm()]).double().view(torch.int64)


def check(
    groups: Sequence[comm.Group], device: torch.device, fields: Fields, batch: Tensor | None, alike: Tensor | None
) -> None:
    """Raise on every rank if any two differ.

    `batch` is the sum of the checksums of what this rank has sharded. `alike` must be equal up to rounding.
    """
    text = json.dumps(fields).encode()
    mine = torch.tensor([[comm.own_global_rank(), _digest(text), 0, 0, 0]], device=device)
    if batch is not None:
        mine[0, 2] = batch
    if alike is not None:
        mine[0, 3:] = _sketch(alike)
    ranks, digests, batches, *sketches = map(list, zip(*comm.poll(groups, mine), strict=True))
    projections, norms = np.array(sketches, dtype=np.int64).view(np.float64)
    problems = []
    if len(set(digests)) > 1:
        problems.append(_differences(groups, text, ranks, device))
    elif (apart := abs(projections - projections[0]) > norms.max() / 20).any():
        others = comm.name_ranks(np.array(ranks)[apart].tolist())
        problems.append(f"the new tokens, which all must have whole: those of {others} differ from rank {ranks[0]}'s")
    # A rank may shard more tensors than its peers, say for a log. Then the sums say nothing.
    if len({each % 2**_COUNT_BITS for each in batches}) == 1 < len(set(batches)):
        sums = {rank: f"checksum {each % 2**64 >> _COUNT_BITS:x}" for rank, each in zip(ranks, batches, strict=True)}
        problems.append(f"the batch that they sharded: {_who_has_what(sums)}")
    if problems:
        raise ValueError(
            f"the ranks disagree on {'; and on '.join(problems)}. All ranks of a group must shard the same whole "
            "batch, and make the same calls in the same order; seed the data loader by the data-parallel rank."
        )
