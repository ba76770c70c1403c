"""TRL's fused head, which calls the backbone and the output layer itself. Each rank has it score its own labels."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.runtime.uploads import upload

from .. import internals
from ..batch.structure import IGNORED, Structure
from ..batch.whole import WholeCall
from ..wrapping import replaced
from . import experts
from .head import next_labels


def _on_host(structure: Structure, keywords: dict[str, Any]) -> np.ndarray:
    """Each token's target. The structure has read the labels already."""
    if keywords.get("shift_labels") is not None:
        return structure.on_host.of(keywords["shift_labels"])
    return np.pad(structure.on_host.of(keywords["labels"])[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)


def run(model: Any, forward: Callable[..., Any], call: WholeCall, keywords: dict[str, Any]) -> Any:
    is_shifted = keywords.get("shift_labels") is not None
    targets = keywords["shift_labels"] if is_shifted else next_labels(keywords["labels"])
    call.targets = targets if call.may_drop_padding else None
    config = model.config.get_text_config()
    files = []
    if keywords.get("output_router_logits", getattr(config, "output_router_logits", False)):
        files.append(importlib.import_module(internals.FUSED_HEAD_BALANCING_LOSS_FILE).__name__)
    shard = call.lay_out(keywords, for_good=True)
    placement = shard.placement

    held_targets = placement.take_on_host(_on_host(shard.structure, keywords)).ravel()
    predicting = np.flatnonzero(held_targets != IGNORED)
    predicting = predicting if len(predicting) else np.zeros(1, dtype=np.int64)  # every rank runs the output layer
    rows, labels = upload(np.stack([predicting, held_targets[predicting]]), targets.device)
    call.own_rows = rows

    own = {"labels": None, "shift_labels": labels[None]}
    for name in internals.FUSED_HEAD_PER_LABEL:
        if keywords.get(name) is not None:
            held = placement.take(keywords[name] if is_shifted else keywords[name].roll(-1, 1))
            own[name] = held.flatten(0, 1).index_select(0, rows)[None]
    with experts.standing_in(files):
        results = forward(**keywords | own)

    def whole(name: str, x: Tensor) -> Tensor:
        if name == internals.FUSED_HEAD_LABEL_MASK:
            found = targets != IGNORED
        else:
            held = x.new_zeros(len(held_targets), *x.shape[2:]).index_copy(0, rows.to(x.device), x[0])
            found = placement.completed(placement.gather(held.unflatten(0, placement.held_shape)))
        return found[:, : None if is_shifted else -1]

    fields = {name: whole(name, x) for name, x in results.items() if x.ndim}
    count = keywords.get("num_items_in_batch")
    loss = -fields["log_probs"].sum() / (torch.clamp((targets != IGNORED).sum(), min=1) if count is None else count)
    if results.get("aux_loss") is not None:
        weight = keywords.get("router_aux_loss_coef")
        loss = loss + results["aux_loss"] * (getattr(config, "router_aux_loss_coef", 0.0) if weight is None else weight)
    return replaced(results, **fields, loss=loss)
