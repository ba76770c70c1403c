"""TRL's fused head, which calls the backbone and the output layer itself. Each rank has it score its own tokens."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..batch.structure import IGNORED
from ..batch.whole import WholeCall
from ..wrapping import replaced
from . import experts
from .head import next_labels


def run(model: Any, forward: Callable[..., Any], call: WholeCall, keywords: dict[str, Any]) -> Any:
    is_shifted = keywords.get("shift_labels") is not None
    targets = keywords["shift_labels"] if is_shifted else next_labels(keywords["labels"])
    call.targets = targets if call.may_drop_padding else None
    call.results = "sharded"
    config = model.config.get_text_config()
    files = []
    if keywords.get("output_router_logits", getattr(config, "output_router_logits", False)):
        files.append(importlib.import_module(internals.FUSED_HEAD_BALANCING_LOSS_FILE).__name__)
    placement = call.lay_out(keywords, for_good=True).placement

    own = {"labels": None, "shift_labels": placement.take(targets)}
    for name in internals.FUSED_HEAD_PER_LABEL:
        if keywords.get(name) is not None:
            own[name] = placement.take(keywords[name] if is_shifted else keywords[name].roll(-1, 1))
    with experts.standing_in(files):
        results = forward(**keywords | own)

    def whole(name: str, x: Tensor) -> Tensor:
        is_label_mask = name == internals.FUSED_HEAD_LABEL_MASK
        found = targets != IGNORED if is_label_mask else placement.completed(placement.gather(x))
        return found[:, : None if is_shifted else -1]

    fields = {name: whole(name, x) for name, x in results.items() if x.ndim}
    count = keywords.get("num_items_in_batch")
    loss = -fields["log_probs"].sum() / (torch.clamp((targets != IGNORED).sum(), min=1) if count is None else count)
    if results.get("aux_loss") is not None:
        weight = keywords.get("router_aux_loss_coef")
        loss = loss + results["aux_loss"] * (getattr(config, "router_aux_loss_coef", 0.0) if weight is None else weight)
    return replaced(results, **fields, loss=loss)
