"""Checking that all ranks make the same call, before any of its rows travel.

Messages here have a fixed size, since gloo aborts on one that is too long and accepts one that is too short.
A hash goes first. Only if the hashes differ do the ranks exchange what went into them.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.runtime.caches import cached

from ..sequence.layout import Layout, runs_of
from ..sequence.mask import Mask, arrays_of
from ..utils.encoding import numbers_of
from . import comm

Fields = dict[str, Any]  # what ranks must agree on, by the name that an error uses; values are short and plain
_TEXT_BYTES = 8192
# A checksum's bits, from the lowest: how many tensors went into it, whether the ranks have refused it, and the hash.
_REFUSED = 2**15
_HASH_SHIFT = 16

FORWARD_CALL = "which call's backward this is, counting the group's calls"
MAKE_YOUR_OWN = "Each rank makes its own, from the live group; send only the Mask or the Layout to other ranks."
_USUAL_CURE = (
    "All ranks of a group must shard the same whole batch, and make the same calls in the same order; "
    "seed the data loader by the data-parallel rank."
)
_CURES = {  # by words in a field's name
    "whose Sharding": MAKE_YOUR_OWN,
    FORWARD_CALL: "All ranks must run backward on their micro-batches in the same order.",
}


class DisagreementError(ValueError):
    """All ranks raise it in the same call."""


def out_of_step(groups: Sequence[comm.Group], evidence: str) -> DisagreementError:
    """Retire the groups. Whether a rank skipped its refused call or repeated it is unknown, so none can catch up."""
    for group in groups:
        group.abandon("its ranks fell out of step, when only some of them refused a call")
    return DisagreementError(
        f"the ranks disagree on how many calls they refused and then went on from: {evidence}. They are out of step, "
        "so this process group takes no more calls; restart the job. A rank that catches an error must not go on "
        "alone: all ranks skip the call, or none."
    )


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest(), "big")


def short(array: np.ndarray) -> str:
    more = f" and {len(array) - 6} more (hash {_digest(array.tobytes()):x})" if len(array) > 6 else ""
    return f"{array[:6].tolist()}{more}"


@cached(32)
def mask_fields(mask: Mask) -> Fields:
    arrays = arrays_of(mask)._asdict()
    fields = {name: None if array is None else short(array) for name, array in arrays.items()}
    named = {"causal": mask.causal, "bottom_right": mask.bottom_right, "window": mask.window, "chunk": mask.chunk}
    return {f"the mask's {name}": value for name, value in (fields | named).items()}


@cached(32)
def layout_field(layout: Layout) -> str:
    return f"{len(runs_of(layout).owners)} runs (hash {_digest(numbers_of(layout).tobytes()):x})"


def _mix(x: Tensor) -> Tensor:
    x = x * 0x2545F4914F6CDD1D
    return (x ^ (x >> 29)) * 0x369DEA0F31A53F85


def add_to_checksum(checksum: Tensor, x: Tensor) -> Tensor:
    """The int64 `checksum`, with an integer tensor added. It costs no sync.

    A checksum that the ranks have refused starts anew, since `x` then belongs to another batch.
    """
    by_place = _mix(torch.arange(x.numel(), device=x.device))
    hashed = _mix(x.flatten().long() + by_place).sum()
    kept = checksum * (checksum & _REFUSED == 0)
    return kept + (hashed * 2**_HASH_SHIFT + 1)


def _who_has_what(values: dict[int, Any]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, value in values.items():
        ranks.setdefault(str(value), []).append(rank)
    sides = [f"{value} on {comm.name_ranks(holders)}" for value, holders in ranks.items()]
    return ", ".join(sides if len(sides) <= 4 else [*sides[:4], "..."])


def _differences(groups: Sequence[comm.Group], text: bytes, ranks: list[int], device: torch.device) -> str:
    padded = torch.tensor([list(text.ljust(_TEXT_BYTES))], dtype=torch.uint8, device=device)
    calls = [json.loads(bytes(row)) for row in comm.poll(groups, padded)]
    names = [name for name in calls[0] if any(call.get(name) != calls[0][name] for call in calls)]
    names = names[:1] if "the operation" in names else names[:3]  # other operations have other fields
    differences = []
    for name in names:
        values = {rank: call.get(name) for rank, call in zip(ranks, calls, strict=True)}
        differences.append(f"{name}: {_who_has_what(values)}")
    return "; and on ".join(differences)


def _sketch(x: Tensor) -> Tensor:
    """The bits of two numbers: a projection of `x`, which rounding barely moves, and its norm."""
    x = x.detach().flatten().float()
    negated = _mix(torch.arange(len(x), device=x.device)) < 0
    return torch.stack([x.where(negated, -x).sum(), x.norm()]).double().view(torch.int64)


class _Report(NamedTuple):
    """What each rank tells the others."""

    rank: int  # global
    refused: int  # calls, since the last one that was opened
    digest: int  # of its fields
    checksum: int
    projection: int  # these two are the bits of a `_sketch`
    norm: int


def _unlike_tokens(reports: list[_Report]) -> str | None:
    sketches = np.array([(each.projection, each.norm) for each in reports], dtype=np.int64)
    projections, norms = sketches.view(np.float64).T
    is_apart = abs(projections - projections[0]) > norms.max() / 20
    if not is_apart.any():
        return None
    others = comm.name_ranks([each.rank for each, apart in zip(reports, is_apart, strict=True) if apart])
    return f"the new tokens, which all must have whole: those of {others} differ from rank {reports[0].rank}'s"


def _unlike_batches(reports: list[_Report]) -> str | None:
    checksums = {each.checksum for each in reports}
    tensor_counts = {checksum % _REFUSED for checksum in checksums}
    # A rank may shard more tensors than its peers, say for a log. Then the sums say nothing.
    if len(checksums) == 1 or len(tensor_counts) > 1:
        return None
    sums = {each.rank: f"checksum {each.checksum % 2**64 >> _HASH_SHIFT:x}" for each in reports}
    return f"the batch that they sharded: {_who_has_what(sums)}"


def check(
    groups: Sequence[comm.Group],
    device: torch.device,
    fields: Fields,
    checksums: Sequence[Tensor],
    alike: Tensor | None,
) -> None:
    """Raise on every rank if any two differ.

    `checksums` are those of the call's shardings; a refusal marks them in place. `alike` must be equal up to rounding.
    """
    text = json.dumps(fields).encode()
    refused = comm.calls_on(groups).refused
    own = torch.tensor([_Report(comm.own_global_rank(), refused, _digest(text), 0, 0, 0)], device=device)
    for checksum in checksums:
        own[0, _Report._fields.index("checksum")] += checksum & ~_REFUSED
    if alike is not None:
        own[0, _Report._fields.index("projection") :] = _sketch(alike)
    reports = [_Report(*row) for row in comm.poll(groups, own)]
    if any(each.refused != refused for each in reports):
        raise out_of_step(groups, _who_has_what({each.rank: each.refused for each in reports}))
    if len({each.digest for each in reports}) > 1:
        unlike_calls: str | None = _differences(groups, text, [each.rank for each in reports], device)
    else:
        unlike_calls = _unlike_tokens(reports)
    unlike_batches = _unlike_batches(reports)
    if unlike_batches is not None:
        for checksum in checksums:
            checksum |= _REFUSED
    problems = "; and on ".join(problem for problem in (unlike_calls, unlike_batches) if problem is not None)
    if problems:
        cure = next((cure for words, cure in _CURES.items() if words in problems), _USUAL_CURE)
        raise DisagreementError(f"the ranks disagree on {problems}. {cure}")
