"""Which keywords cpattn may pass over. A model hands all that it does not name on to its layers."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from numbers import Number
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import internals, quirks
from ..batch.shard import KEYWORD
from ..batch.structure import BOUNDARY_KEYS

SHARES = "cpattn_shares"  # in a short batch of a trainer, which user code may hand to the model as it is
_OF_BATCH = ("input_ids", "position_ids", "cache_position", "token_type_ids", "cu_seqlens", *BOUNDARY_KEYS, KEYWORD)
_OF_MASK = ("sliding_window", "is_causal")  # the layer's mask says the same
_OF_MODEL = ("use_cache", "return_dict", "output_hidden_states", "output_router_logits")
OF_HEAD = ("labels", "shift_labels", "logits_to_keep", "margin")  # `RewardTrainer` passes on its whole batch
_KNOWN = frozenset((*_OF_BATCH, *_OF_MASK, *_OF_MODEL, *OF_HEAD, "num_items_in_batch"))
_OF_PEFT = ("adapter_names", "task_ids", "alora_offsets")


def meant_for_others(model: Any, keywords: Mapping[str, Any]) -> frozenset[str]:
    """Of a caller's keywords: what a collator notes on the samples, such as their names, and options of the loss."""
    unknown = {name: x for name, x in keywords.items() if name not in _KNOWN and x is not None}
    notes = {name for name, x in unknown.items() if not isinstance(x, Tensor | Number)}
    of_loss = _parameters_of(internals.own_loss_function(model)) | {"ignore_index"}
    return frozenset(notes | of_loss)


def _parameters_of(function: Any) -> set[str]:
    parameters = () if function is None else inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}


def refuse_unknown(keywords: Mapping[str, Any], receiver: str, for_others: frozenset[str]) -> None:
    for name, x in keywords.items():
        if name == "output_attentions" and x:
            raise NotImplementedError("cpattn never builds the attention weights; unset output_attentions")
        quirks.refuse_keyword(name, x)
        is_off = x is None or (x is False and name.startswith(("output_", "return_", "use_")))
        if not is_off and name not in _KNOWN and name not in for_others:
            raise NotImplementedError(
                f"the model passes {name} to {receiver}, which cpattn does not know; "
                "if that came from your batch, leave it out"
            )


def refuse_unused_by_scores(function: str, model: nn.Module, inputs: Mapping[str, Any]) -> None:
    """Such a function takes what describes the batch, and returns nothing but its scores."""
    parts = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    named = {name for part in parts for name in _parameters_of(part.forward)} | {
        *_OF_BATCH,
        *_OF_PEFT,
        "use_cache",
        SHARES,
    }
    for name, x in inputs.items():
        if name in ("logits_to_keep", "shift_labels", "skip_logits"):
            raise TypeError(f"{function} takes no {name}; mark the tokens to leave out with -100 in labels")
        asks_for_results = name.startswith(("output_", "return_"))
        if x is not None and (x is not False if asks_for_results else name not in named):
            raise TypeError(
                f"{function} takes no {name}: it takes the model's inputs, and returns only its scores; "
                "for anything else, call the model"
            )
