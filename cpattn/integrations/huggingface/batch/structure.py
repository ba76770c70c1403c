"""Where a whole batch's documents and padding are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cpattn_kernels.runtime.uploads import upload

from ....utils import checks
from .host import HostCopies

IGNORED = -100
BOUNDARY_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_READ = ("attention_mask", "position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "labels", "shift_labels")


def tokens_in(batch: Mapping[str, Any]) -> Any:
    """As ids, or else as embeddings."""
    return batch.get("inputs_embeds") if batch.get("input_ids") is None else batch["input_ids"]


def _has_only_image_axes(positions: Any) -> bool:
    return isinstance(positions, Tensor) and positions.ndim == 3 and len(positions) != 4


class Structure:
    """Its arrays are `[batch, seq]`, on the host."""

    def __init__(self, batch: Mapping[str, Any], is_whole: bool = False, others: Iterable[Tensor] = ()) -> None:
        """A batch that the model gets whole may have holes and images. `others` are read too, for `on_host`."""
        checks.instance("batch", batch, Mapping, "Pass what the collator gives.")
        tokens = tokens_in(batch)
        if not isinstance(tokens, Tensor) or tokens.ndim < 2:
            raise ValueError("batch needs input_ids, a tensor of [batch, seq]")
        self.shape, self.device = tokens.shape[:2], tokens.device
        described = (batch.get(name) for name in _READ)
        self.on_host = HostCopies([*(x for x in described if isinstance(x, Tensor) and x.ndim <= 3), *others])
        self.has_shifted_labels = batch.get("shift_labels") is not None
        real = self._read(batch, "attention_mask", np.ones(self.shape[1], dtype=np.int64))
        if not np.isin(real, (0, 1)).all():
            raise ValueError("attention_mask must hold 0 and 1; mark packed documents by restarting position_ids")
        self.real = real.astype(bool)
        self.positions, self.highest_position, has_one_axis = self._read_positions(batch, is_whole)
        follows_real = np.pad(self.real[:, :-1], ((0, 0), (1, 0)))
        is_first = self.real & ~follows_real
        self.has_holes = bool((is_first.sum(axis=1) > 1).any())
        if self.has_holes and not is_whole:
            raise ValueError(
                "attention_mask has padding between real tokens; pad only on the left or the right, "
                "or use huggingface.parallelize"
            )
        is_first &= self.real.cumsum(axis=1) == 1
        # Whether `positions` count leading padding, which some models would not.
        self.numbers_padding = batch.get("position_ids") is None and bool(is_first[:, 1:].any())

        step = np.diff(self.positions, prepend=0)
        lowest = np.where(self.real, self.positions, self.positions.max(initial=0)).min(axis=1, keepdims=True)
        restarts = has_one_axis & ((step < 0) | (self.positions == lowest))
        self.packed_starts = self.real & follows_real & (restarts | self._stated_starts(batch))
        self.starts = is_first | self.packed_starts  # whether attention starts anew at each token
        takes_any_jump = batch.get("attention_mask") is None and not _has_only_image_axes(batch.get("position_ids"))
        if takes_any_jump:  # as transformers does
            self.starts |= step != 1

    def _read_positions(self, batch: Mapping[str, Any], is_whole: bool) -> tuple[np.ndarray, int, np.ndarray]:
        """Those along the text, the highest that RoPE gets, and where a token's axes all have the same position.

        With images, `position_ids` may have an axis for time, height and width, and before them one for the text.
        """
        given = batch.get("position_ids")
        if not is_whole or not isinstance(given, Tensor) or given.ndim != 3:
            axes = self._read(batch, "position_ids", np.arange(self.shape[1]))[None]
        else:
            axes = np.broadcast_to(self.on_host.of(given), (len(given), *self.shape))
        along_text = axes if _has_only_image_axes(given) else axes[:1]
        return axes[0], int(axes[-3:].max(initial=0)), (along_text == axes[0]).all(axis=0)

    def _read(self, batch: Mapping[str, Any], name: str, default: np.ndarray) -> np.ndarray:
        x = batch.get(name)
        if x is None:
            return np.broadcast_to(default, self.shape)
        if not isinstance(x, Tensor) or x.shape not in (self.shape, (1, self.shape[1])):
            raise ValueError(f"{name} must be a tensor of {tuple(self.shape)}, got {getattr(x, 'shape', type(x))}")
        return np.broadcast_to(self.on_host.of(x), self.shape)

    def _stated_starts(self, batch: Mapping[str, Any]) -> np.ndarray:
        """Those of `seq_idx` and `cu_seq_lens_*`, which count the rows' tokens end to end, with padding or without."""
        starts = np.diff(self._read(batch, "seq_idx", np.zeros(1, dtype=np.int64)), prepend=0) != 0
        stated = [torch.as_tensor(batch[name]) for name in BOUNDARY_KEYS[:2] if batch.get(name) is not None]
        given = [self.on_host.of(x).tolist() for x in stated]
        if not given:
            return starts
        offsets = given[0]
        counted = np.arange(starts.size) if offsets[-1:] == [starts.size] else np.flatnonzero(self.real)
        if offsets != given[-1] or offsets[:1] != [0] or offsets[-1] != len(counted) or offsets != sorted(offsets):
            raise ValueError(
                f"cu_seq_lens_q and cu_seq_lens_k must be equal, and rise from 0 to the batch's {len(counted)} tokens"
            )
        starts.flat[counted[[offset for offset in offsets if offset < len(counted)]]] = True
        return starts

    def _documents_by_row(self) -> list[list[tuple[int, int]]]:
        rows = []
        for real, starts in zip(self.real, self.starts, strict=True):
            begins = starts.nonzero()[0].tolist()
            bounds = [*begins, int(real.nonzero()[0][-1]) + 1] if begins else []
            rows.append(list(pairwise(bounds)))
        return rows

    def documents_over_padding(self, leading: bool) -> list[list[tuple[int, int]]]:
        """Each row's last document takes in the padding after it, and with `leading` the first that before it."""
        rows = self._documents_by_row()
        for row in filter(None, rows):
            row[-1] = row[-1][0], self.shape[1]
            row[0] = 0 if leading else row[0][0], row[0][1]
        return rows

    def documents(self) -> Any:
        rows = self._documents_by_row()
        if any(row != rows[0] for row in rows) or not rows[0]:
            return rows
        return None if rows[0] == [(0, self.shape[1])] else rows[0]

    def _labels(self, batch: Mapping[str, Any]) -> Tensor | None:
        name = "shift_labels" if self.has_shifted_labels else "labels"
        labels = batch.get(name)
        if labels is not None and (not isinstance(labels, Tensor) or labels.shape != self.shape):
            raise ValueError(f"{name} must be a tensor of {tuple(self.shape)}, one for each token")
        return labels

    def _may_be_target(self) -> np.ndarray:
        """Padding and the first token of each packed document are left out of the loss."""
        return self.real & ~self.packed_starts

    def continues(self) -> np.ndarray:
        """Whether each token has a next one in its document, and neither is padding."""
        return self.real & np.pad((self.real & ~self.starts)[:, 1:], ((0, 0), (0, 1)))

    def shifted_labels(self, batch: Mapping[str, Any]) -> Tensor | None:
        """Each token's target."""
        labels = self._labels(batch)
        if labels is None or self.has_shifted_labels:
            return labels
        targets = labels.where(upload(self._may_be_target(), labels.device), IGNORED)
        return pad(targets[:, 1:], (0, 1), value=IGNORED)

    def counted_labels(self, batch: Mapping[str, Any]) -> np.ndarray:
        """Those of `shifted_labels` that are not ignored, end to end."""
        if (labels := self._labels(batch)) is None:
            return np.zeros(0, dtype=np.int64)
        values = self.on_host.of(labels)
        if not self.has_shifted_labels:
            values = np.where(self._may_be_target(), values, IGNORED)[:, 1:]
        return values[values != IGNORED]
