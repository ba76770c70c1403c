"""`enable`: switching a model to cpattn, and refusing a call that would come out wrong."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ....utils.torch_state import untraced
from .. import internals
from ..batch.shard import KEYWORD, Shard
from ..checks import limits
from ..checks.keywords import meant_for_others
from ..checks.trial import Trial, can_run_alone
from ..layers import attention
from ..layers.running import RunsLayers, wrap_layers
from ..quirks import by_place
from ..wrapping import pretrained_in
from .batch import Sealed

# The keywords that a trial makes up for itself.
_TRIALS_OWN = ("input_ids", "inputs_embeds", "position_ids", "attention_mask", "use_cache", KEYWORD)
_TRIALS_LOSS = ("labels", "shift_labels", "num_items_in_batch")
_LOSS_CURE = "use huggingface.parallelize, or pass no labels and compute the loss from this rank's logits"


def _calling_model(backbone: nn.Module) -> tuple[Any, dict[str, Any]] | None:
    """The model around a backbone that was enabled alone, and the arguments of its running `forward`."""
    frame, found = sys._getframe(1), None
    while frame.f_back is not None:
        frame = frame.f_back
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(caller, PreTrainedModel) and caller is not backbone and backbone in caller.modules():
            found = caller, {name: frame.f_locals.get(name) for name in ("labels", "logits_to_keep")}
    return found


class OpensBatch(RunsLayers):
    """Runs a batch from `shard_batch`, once such a call is known to be exact."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.tried: list[tuple[Any, ...]] = []

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        sealed = keywords.get("attention_mask")
        if not isinstance(sealed, Sealed):
            return self.__wrapped__(*arguments, **keywords)
        self.check(sealed.shard, keywords)
        with self.running_on(sealed.shard, keywords["position_ids"]):
            return self.__wrapped__(*arguments, **keywords | {"attention_mask": sealed.mask})

    @untraced
    def check(self, shard: Shard, keywords: dict[str, Any]) -> None:
        model, forward = self.module, self.__wrapped__
        if not attention.is_switched(model.config):
            raise ValueError("the model's attention was changed after huggingface.enable; call that again")
        self.prepare_layers()
        caller = _calling_model(model)
        if caller is not None:
            model, keywords = caller[0], keywords | caller[1]
            forward = model.forward
        shard.for_others = meant_for_others(model, keywords)
        if shard.sharding.layout.ranks > 1:
            if keywords.get("output_router_logits", getattr(model.config.get_text_config(), "output_router_logits", 0)):
                raise ValueError(
                    "the router's balancing loss would see only this rank's tokens; "
                    "unset output_router_logits, or use huggingface.parallelize"
                )
            kept = keywords.get("logits_to_keep")
            if isinstance(kept, int) and 0 < kept < shard.sharding.layout.seq_len:
                raise ValueError(
                    "logits_to_keep would keep each rank's last tokens, not the sequence's; "
                    "drop it, or use huggingface.parallelize"
                )
        self.try_once(model, forward, keywords, shard.has_shifted_labels)
        if shard.numbers_padding and (type(model), by_place) not in self.tried:
            if Trial(model, forward).why_not_numbered_by(by_place) is not None:
                raise limits.refusal(model, "it does not count padding in its positions; pass position_ids")
            self.tried.append((type(model), by_place))

    def try_once(self, model: Any, forward: Callable[..., Any], keywords: Mapping[str, Any], is_shifted: bool) -> None:
        if (type(model),) not in self.tried:
            reason = Trial(model, forward).why_not_per_token()
            if reason is not None:
                raise limits.refusal(model, reason)
            self.tried.append((type(model),))
        if keywords.get("labels") is None:
            return
        others = {name: x for name, x in keywords.items() if name not in _TRIALS_OWN + _TRIALS_LOSS and x is not None}
        others = {name: x for name, x in others.items() if not isinstance(x, Tensor) or x.ndim > 1}
        loss_function = internals.own_loss_function(model) or getattr(model, "loss_type", None)
        kind = type(model), loss_function, sorted(others), is_shifted
        if kind not in self.tried:
            reason = Trial(model, forward).why_not_its_loss(others, is_shifted)
            if reason is not None:
                raise limits.refusal(model, f"{reason}; {_LOSS_CURE}")
            self.tried.append(kind)


def enable(model: nn.Module) -> None:
    """Make a model of transformers take the batches of `shard_batch`, in place.

    It runs the model on eight tokens. For a model that is sharded or on `meta`, and for the loss, that trial
    waits for the first sharded call.

    Args:
        model: A `PreTrainedModel`, or a wrapper around one, such as PEFT's.

    Raises:
        ValueError: If the model would come out wrong, with the reason.
    """
    inner = pretrained_in(model)
    internals.check_models()
    reason = next(limits.reasons(inner), None)
    if any(getattr(each, "is_prompt_learning", False) for each in getattr(model, "peft_config", {}).values()):
        reason = "PEFT's prompt learning would put its tokens in front of each rank's part; use huggingface.parallelize"
    if reason is not None:
        raise limits.refusal(inner, reason)

    wrap_layers(inner)
    with attention.switching(inner):
        reason = Trial(inner, inner.forward).why_not_per_token() if can_run_alone(inner) else None
        if reason is not None:
            raise limits.refusal(inner, reason)
    for module in {inner, inner.base_model}:
        if not isinstance(module.forward, OpensBatch):
            OpensBatch(module)
    if can_run_alone(inner):
        inner.forward.tried.append((type(inner),))
