"""TRL's fused head, which calls the backbone and the output layer itself. Each rank has it score its own labels."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.runtime.uploads import upload

from ....utils.torch_state import unguarded, untraced
from .. import internals
from ..batch.structure import IGNORED, Structure
from ..batch.whole import WholeCall
from ..wrapping import replaced
from . import experts
from .head import next_labels


def _is_shifted(keywords: dict[str, Any]) -> bool:
    return keywords.get("shift_labels") is not None


def _on_host(structure: Structure, keywords: dict[str, Any]) -> np.ndarray:
    """Each token's target. The structure has read the labels already."""
    if _is_shifted(keywords):
        return structure.on_host.of(keywords["shift_labels"])
    return np.pad(structure.on_host.of(keywords["labels"])[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)


@untraced
def _own_labels(call: WholeCall, targets: Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
    """The head's keywords for this rank's tokens that predict a label. It settles the call's layout."""
    call.targets = targets if call.may_drop_padding else None
    shard = call.lay_out(keywords, for_good=True)
    held_targets = shard.placement.take_on_host(_on_host(shard.structure, keywords)).ravel()
    predicting = np.flatnonzero(held_targets != IGNORED)
    predicting = predicting if len(predicting) else np.zeros(1, dtype=np.int64)  # every rank runs the output layer
    rows, labels = upload(np.stack([predicting, held_targets[predicting]]), targets.device)
    call.own_rows = rows

    own = {"labels": None, "shift_labels": labels[None]}
    for name in internals.FUSED_HEAD_PER_LABEL:
        if keywords.get(name) is not None:
            held = shard.placement.take(keywords[name] if _is_shifted(keywords) else keywords[name].roll(-1, 1))
            own[name] = held.flatten(0, 1).index_select(0, rows)[None]
    return own


@untraced
def _gathered(results: Any, call: WholeCall, targets: Tensor, is_shifted: bool) -> dict[str, Tensor]:
    """The head's results for each token, for the whole batch."""
    placement, rows = call.shard.placement, call.own_rows
    assert rows is not None

    def whole(name: str, x: Tensor) -> Tensor:
        if name == internals.FUSED_HEAD_LABEL_MASK:
            return targets != IGNORED
        held = x.new_zeros(math.prod(placement.held_shape), *x.shape[2:])
        held = held.index_copy(0, rows.to(x.device), x[0]).unflatten(0, placement.held_shape)
        return placement.completed(placement.gather(held))

    return {name: whole(name, x)[:, : None if is_shifted else -1] for name, x in results.items() if x.ndim}


@unguarded
def run(model: Any, forward: Callable[..., Any], call: WholeCall, keywords: dict[str, Any]) -> Any:
    config = model.config.get_text_config()
    files = []
    if keywords.get("output_router_logits", getattr(config, "output_router_logits", False)):
        files.append(importlib.import_module(internals.FUSED_HEAD_BALANCING_LOSS_FILE).__name__)
    targets = keywords["shift_labels"] if _is_shifted(keywords) else next_labels(keywords["labels"])
    own = _own_labels(call, targets, keywords)
    with experts.standing_in(files):
        results = forward(**keywords | own)

    fields = _gathered(results, call, targets, _is_shifted(keywords))
    count = keywords.get("num_items_in_batch")
    loss = -fields["log_probs"].sum() / (torch.clamp((targets != IGNORED).sum(), min=1) if count is None else count)
    if results.get("aux_loss") is not None:
        weight = keywords.get("router_aux_loss_coef")
        loss = loss + results["aux_loss"] * (getattr(config, "router_aux_loss_coef", 0.0) if weight is None else weight)
    return replaced(results, **fields, loss=loss)
