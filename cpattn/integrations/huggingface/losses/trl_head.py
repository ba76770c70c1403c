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
    call.targets = targets = keywords["shift_labels"] if is_shifted else next_labels(keywords["labels"])
    call.results = "sharded"
    config = model.config.get_text_config()
    files = []
    if keywords.get("output_router_logits", getattr(config, "output_router_logits", False)):
        files.append(importlib.import_module(internals.FUSED_HEAD_BALANCING_LOSS_FILE).__name__)
    sharding = call.lay_out(keywords, for_good=True).sharding

    own = {"labels": None, "shift_labels": sharding.shard(targets, 1)}
    for name in internals.FUSED_HEAD_PER_LABEL:
        if keywords.get(name) is not None:
            own[name] = sharding.shard(keywords[name] if is_shifted else keywords[name].roll(-1, 1), 1)
    with experts.standing_in(files):
        results = forward(**keywords | own)

    def whole(x: Tensor) -> Tensor:
        return sharding.unshard(x, 1)[:, : None if is_shifted else -1]

    fields = {name: whole(x) for name, x in results.items() if x.ndim}
    count = keywords.get("num_items_in_batch")
    loss = -fields["log_probs"].sum() / (torch.clamp((targets != IGNORED).sum(), min=1) if count is None else count)
    if results.get("aux_loss") is not None:
        weight = keywords.get("router_aux_loss_coef")
        loss = loss + results["aux_loss"] * (getattr(config, "router_aux_loss_coef", 0.0) if weight is None else weight)
    return replaced(results, **fields, loss=loss)
