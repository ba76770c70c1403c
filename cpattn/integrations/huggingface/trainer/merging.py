"""Joining the batches of one optimizer step into one, so that its samples can be packed anew."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cpattn_kernels.indexing.ranges import offsets
from cpattn_kernels.runtime.uploads import upload

from ..batch.structure import BOUNDARY_KEYS, IGNORED, Structure
from ..layers import pictures
from ..wrapping import replaced

Batch = Mapping[str, Any]


def _with_plain_documents(batch: Batch) -> dict[str, Any]:
    """In a form that survives padding: `attention_mask`, and for packed rows `seq_idx`."""
    plain = {name: x for name, x in batch.items() if name not in BOUNDARY_KEYS and x is not None}
    tokens = batch["input_ids"]
    if any(batch.get(name) is not None for name in ("position_ids", *BOUNDARY_KEYS)):
        plain["seq_idx"] = upload(Structure(batch).starts.cumsum(axis=1), tokens.device)
    return {"attention_mask": torch.ones_like(tokens)} | plain


def _is_per_token(name: str, batch: Batch) -> bool:
    return name not in pictures.INPUTS and batch[name].shape == batch["input_ids"].shape


def _can_be_joined(name: str, batches: Sequence[Batch], in_pairs: bool) -> bool:
    """Tensors with an entry for each token, for each sample, or for each picture."""
    having = [batch for batch in batches if name in batch]
    if not all(isinstance(batch[name], Tensor) and batch[name].ndim for batch in having):
        return False
    if name in pictures.INPUTS:
        return len({batch[name].shape[1:] for batch in having}) == 1
    if len(having) < len(batches):
        return False
    if all(_is_per_token(name, batch) for batch in batches):
        return True
    return in_pairs and all(batch[name].shape == (len(batch["input_ids"]) // 2,) for batch in batches)


def merged(batches: Sequence[Batch], in_pairs: bool, pad_token: int) -> dict[str, Any] | None:
    """Rows are padded on the right. `None` for batches with something whose meaning is unknown.

    With `in_pairs`, a batch has its chosen rows and then its rejected ones, and so has the result.
    """
    if not all(isinstance(batch, Mapping) and getattr(batch.get("input_ids"), "ndim", 0) == 2 for batch in batches):
        return None
    try:
        batches = [_with_plain_documents(batch) for batch in batches]
    except ValueError:
        return None
    names = dict.fromkeys(name for batch in batches for name in batch)
    if not all(_can_be_joined(name, batches, in_pairs) for name in names):
        return None

    length = max(batch["input_ids"].shape[1] for batch in batches)
    fillers = {"input_ids": pad_token, "labels": IGNORED, "shift_labels": IGNORED}
    joined = {}
    for name in names:
        parts = [batch[name] for batch in batches if name in batch]
        is_per_token = name not in pictures.INPUTS and parts[0].ndim == 2
        if is_per_token:
            parts = [pad(x, (0, length - x.shape[1]), value=fillers.get(name, 0)) for x in parts]
        if in_pairs and (is_per_token or name in pictures.INPUTS):
            parts = [x.chunk(2)[half] for half in range(2) for x in parts]
        joined[name] = torch.cat(parts)
    return joined


def part_of(outputs: Any, batches: Sequence[Batch], number: int, in_pairs: bool) -> Any:
    """From a model's outputs for the merged batches, those that the batch of that number would have had."""
    shapes = np.array([batch["input_ids"].shape for batch in batches])
    halves = 1 + in_pairs
    first, last = offsets(shapes[:, 0] // halves)[number : number + 2]
    padding = shapes[:, 1].max() - shapes[number, 1]

    def part(name: str, x: Any) -> Any:
        if type(x) is not Tensor or not x.ndim:
            return x
        rows = x.detach().unflatten(0, (halves, -1))[:, first:last].flatten(0, 1)
        return rows if name == "logits" else rows[:, : x.shape[1] - padding]  # a reward model's are one for each row

    return replaced(outputs, **{name: part(name, x) for name, x in outputs.items()})


def have_equally_many_rows(batches: Sequence[Batch]) -> bool:
    return len({len(batch["input_ids"]) for batch in batches}) == 1
