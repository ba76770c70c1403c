"""From what a collator gives to one rank's keywords for the model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...distributed import comm
from ...distributed.context import ContextParallel
from ...distributed.sharding import Sharding
from ...sequence.mask import Mask
from ...utils import checks

KEYWORD = "cpattn_batch"
_IGNORED = -100
_RESTATED = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")  # say what position_ids do


class Shard:
    """What attention needs of the whole batch. It reaches every layer as a keyword of the model."""

    def __init__(self, sharding: Sharding, documents: Any, highest_positions: list[int]) -> None:
        self.sharding = sharding
        self._documents = documents
        self.highest_positions = highest_positions  # of each rank
        self._masks: dict[Any, Mask] = {}

    def mask(self, **edges: Any) -> Mask:
        key = tuple(edges.items())
        if key not in self._masks:
            self._masks[key] = Mask(documents=self._documents, **edges)
        return self._masks[key]


class Sealed:
    """An `attention_mask` that only an enabled model can open. Any other would attend to this rank's tokens alone."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def __getattr__(self, name: str) -> Any:
        raise AttributeError("a batch from shard_batch needs a model that cpattn's huggingface.enable has prepared")


class _Structure:
    """Where a batch's documents and padding are, as `[batch, seq]` arrays on the host."""

    def __init__(self, batch: Mapping[str, Any]) -> None:
        checks.instance("batch", batch, Mapping, "Pass what the collator gives.")
        tokens = batch.get("input_ids", batch.get("inputs_embeds"))
        if not isinstance(tokens, Tensor) or tokens.ndim < 2:
            raise ValueError("batch needs input_ids, a tensor of [batch, seq]")
        self.shape, self.device = tokens.shape[:2], tokens.device
        self.real = self._read(batch, "attention_mask", np.ones(self.shape[1], dtype=np.int64))
        if not np.isin(self.real, (0, 1)).all():
            raise ValueError("attention_mask must hold 0 and 1; mark packed documents by restarting position_ids")
        self.real = self.real.astype(bool)
        self.positions = self._read(batch, "position_ids", np.arange(self.shape[1]))
        restated = [name for name in _RESTATED if name in batch]
        if batch.get("position_ids") is None and restated:
            raise ValueError(f"{restated[0]} needs position_ids, from which cpattn reads the documents")
        # Whether each token follows a real one.
        self.follows = np.pad(self.real[:, :-1], ((0, 0), (1, 0)))
        if ((self.real & ~self.follows).sum(axis=1) > 1).any():
            raise ValueError("attention_mask has padding between real tokens; pad only on the left or the right")
        continues = self.follows & (np.diff(self.positions, prepend=0) == 1)
        self.starts = self.real & ~continues  # whether each token is the first of a document

    def _read(self, batch: Mapping[str, Any], name: str, default: np.ndarray) -> np.ndarray:
        if (x := batch.get(name)) is None:
            return np.broadcast_to(default, self.shape)
        if not isinstance(x, Tensor) or x.shape not in (self.shape, (1, self.shape[1])):
            raise ValueError(f"{name} must be a tensor of {tuple(self.shape)}, got {getattr(x, 'shape', type(x))}")
        return np.broadcast_to(x.long().cpu().numpy(), self.shape)

    def documents(self) -> Any:
        rows = []
        for real, starts in zip(self.real, self.starts, strict=True):
            begins = starts.nonzero()[0].tolist()
            bounds = [*begins, begins[0] + int(real.sum())] if begins else []
            rows.append(list(pairwise(bounds)))
        if any(row != rows[0] for row in rows) or not rows[0]:
            return rows
        return None if rows[0] == [(0, self.shape[1])] else rows[0]

    def shifted_labels(self, batch: Mapping[str, Any]) -> Tensor | None:
        """Each token's target. Padding and the first token of each packed document are left out of the loss."""
        name = "labels" if batch.get("shift_labels") is None else "shift_labels"
        if (labels := batch.get(name)) is None:
            return None
        if not isinstance(labels, Tensor) or labels.shape != self.shape:
            raise ValueError(f"{name} must be a tensor of {tuple(self.shape)}, one for each token")
        if name == "shift_labels":
            return labels
        follows_other_document = self.starts & self.follows
        is_target = torch.from_numpy(self.real & ~follows_other_document).to(labels.device)
        return pad(labels.where(is_target, _IGNORED)[:, 1:], (0, 1), value=_IGNORED)


def count_labels(batches: Iterable[Mapping[str, Any]], group: Any = None) -> float:
    """The `num_items_in_batch` of one optimizer step: its labels per data-parallel replica, on average.

    Args:
        batches: This rank's whole, unsharded batches of the step.
        group: The ranks over which gradients are averaged, all of which must call this. By default the world.
    """
    if isinstance(batches, Mapping):
        batches = [batches]
    labels = (_Structure(batch).shifted_labels(batch) for batch in batches)
    count = sum(int((each != _IGNORED).sum()) for each in labels if each is not None)
    cp = ContextParallel(group)
    if cp.size == 1:
        return float(count)
    mine = torch.tensor([count], device=comm.device_of(group))
    return float(cp.sharding(cp.size).unshard(mine, 0).sum()) / cp.size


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
    """
    checks.instance("cp", cp, ContextParallel)
    structure = _Structure(batch)
    length, documents = structure.shape[1], structure.documents()
    if length < cp.size:
        raise ValueError(f"the batch has {length} tokens per row for {cp.size} ranks; pad it to at least that many")
    sharding = cp.sharding(length, layout=layout, mask=Mask(causal=True, documents=documents))
    # With an attention mask, transformers does not take the jumps in this rank's positions for documents.
    whole = {"attention_mask": structure.real.astype(np.int64), "position_ids": structure.positions.copy()}
    result: dict[str, Any] = {name: torch.from_numpy(x).to(structure.device) for name, x in whole.items()}
    if (labels := structure.shifted_labels(batch)) is not None:
        result["shift_labels"] = labels
    for name, x in batch.items():
        if name in (*whole, *_RESTATED, "labels", "shift_labels", "num_items_in_batch") or x is None:
            continue
        if isinstance(x, Tensor) and x.shape[:2] != structure.shape:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, so it cannot be split by tokens; remove it")
        result[name] = x
    result = {name: sharding.shard(x, 1) if isinstance(x, Tensor) else x for name, x in result.items()}
    if labels is not None:
        count = batch.get("num_items_in_batch") if num_items_in_batch is None else num_items_in_batch
        count = float((labels != _IGNORED).sum() if count is None else count)
        result |= {"labels": result["shift_labels"], "num_items_in_batch": (count or 1) / cp.size}
    highest = structure.positions.max(axis=0)
    highest_by_rank = [int(highest[sharding.layout.positions(rank)].max()) for rank in range(cp.size)]
    shard = Shard(sharding, documents, highest_by_rank)
    return result | {KEYWORD: shard, "attention_mask": Sealed(result["attention_mask"]), "use_cache": False}
