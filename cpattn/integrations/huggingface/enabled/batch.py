"""From what a collator gives to one rank's keywords for the model."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from cpattn_kernels.runtime.uploads import upload

from ....distributed.context import ContextParallel
from ....utils import checks
from ..batch.shard import KEYWORD, Shard
from ..batch.structure import BOUNDARY_KEYS, Structure

_MEDIA = ("pixel_", "image_", "video_", "audio_", "input_features")  # how the names of such inputs start


class Sealed:
    """An `attention_mask` that only an enabled model can open. Any other would attend to this rank's tokens alone."""

    def __init__(self, mask: Tensor, shard: Shard) -> None:
        self.mask = mask
        self.shard = shard

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(_why_sealed(sys._getframe(1).f_globals.get("__name__", "")))

    @classmethod
    def __torch_function__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(_why_sealed(sys._getframe(1).f_globals.get("__name__", "")))


def _why_sealed(reader: str) -> str:
    if reader.startswith("transformers."):
        return "a batch from shard_batch needs a model that cpattn's huggingface.enable has prepared"
    return (
        f"{reader} reads attention_mask itself, but after shard_batch that covers only this rank's tokens, and is "
        "for a model that huggingface.enable has prepared; read it from the whole batch"
    )


def _check_is_per_token(name: str, x: Any, structure: Structure) -> None:
    if not isinstance(x, Tensor):
        return
    is_per_token = x.shape[:2] == structure.shape
    if name.startswith(_MEDIA) and not (is_per_token and x.ndim == 2):
        raise ValueError(
            f"shard_batch splits text only: the model would not find the tokens of {name} on one rank; "
            "use huggingface.parallelize"
        )
    if not is_per_token:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, so shard_batch cannot split it by tokens")


def shard_batch(
    batch: Mapping[str, Any], cp: ContextParallel, *, num_items_in_batch: float | None = None, layout: str = "auto"
) -> dict[str, Any]:
    """This rank's keywords for a model that `enable` has prepared. It communicates nothing.

    Averaged over the ranks, the model's loss and gradients are those of the unsharded batch.

    Args:
        batch: `input_ids`, `labels`, and `attention_mask` or packed `position_ids`; the same on every rank of `cp`.
        cp: The ranks that share the batch.
        num_items_in_batch: What the summed loss is divided by; by default the batch's own number of labels.
            With data parallelism or gradient accumulation, pass `count_labels` of the step.
        layout: As in `ContextParallel.sharding`.

    Returns:
        The keywords, with tensors of `[batch, local tokens]`.

    Raises:
        ValueError: If the batch has an input that cannot be split, or fewer tokens per row than there are ranks.
    """
    checks.instance("cp", cp, ContextParallel)
    structure = Structure(batch)
    shard = Shard(structure, cp, layout)
    # With an attention mask, transformers does not take the jumps in this rank's positions for documents.
    whole = {"attention_mask": structure.real.astype(np.int64), "position_ids": structure.positions.copy()}
    result: dict[str, Any] = {name: upload(x, structure.device) for name, x in whole.items()}
    if (labels := structure.shifted_labels(batch)) is not None:
        result["shift_labels"] = labels
    for name, x in batch.items():
        if name in (*whole, *BOUNDARY_KEYS, "labels", "shift_labels", "num_items_in_batch") or x is None:
            continue
        _check_is_per_token(name, x, structure)
        result[name] = x
    result = {name: shard.sharding.shard(x, 1) if isinstance(x, Tensor) else x for name, x in result.items()}
    if labels is not None:
        count = batch.get("num_items_in_batch") if num_items_in_batch is None else num_items_in_batch
        count = float(len(structure.counted_labels(batch)) if count is None else count)
        result |= {"labels": result["shift_labels"], "num_items_in_batch": (count or 1) / cp.size}
    return result | {KEYWORD: shard, "attention_mask": Sealed(result["attention_mask"], shard), "use_cache": False}
