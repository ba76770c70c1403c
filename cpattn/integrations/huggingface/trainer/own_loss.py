"""`Trainer`'s own `compute_loss`, in the two cases where several processes would not get the loss of one.

It multiplies a loss by the number of groups, to undo the averaging of their gradients. That is right only for a sum
that was divided by `num_items_in_batch`, and not for a mean, such as a classifier's loss or the experts' balancing
loss. So the count is divided by that number, which leaves a sum as it was, and so is the result.

Under label smoothing, it shifts the labels if it knows the name of the model's class, which FSDP2 changes.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from ....utils.attributes import attribute_set
from .. import internals


def _is_renamed_causal_lm(model: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # inside PEFT's wrapper
    own_class = next(each for each in type(inner).__mro__ if not issubclass(each, FSDPModule))
    return own_class is not type(inner) and own_class.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


class OwnLoss:
    """It comes just before `Trainer` among the bases. So a subclass sees the count of all groups, as it is."""

    accelerator: Any
    args: Any
    compute_loss_func: Any
    label_smoother: Any
    model: Any
    model_accepts_loss_kwargs: bool
    _ranks_per_batch: int

    def _excess_factor(self) -> int:
        """`"auto"` keeps the update of data parallelism. TRL and a `compute_loss_func` scale by their own rules."""
        is_models_own = self.compute_loss_func is None and not internals.trl_names(type(self))
        is_multiplied = self.args.average_tokens_across_devices and self.model_accepts_loss_kwargs
        if self._ranks_per_batch == 1 or not (is_models_own and is_multiplied):
            return 1
        return self.accelerator.num_processes // self._ranks_per_batch

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
        **keywords: Any,
    ) -> Any:
        compute = partial(super().compute_loss, model, inputs, return_outputs, **keywords)  # type: ignore[misc]
        smoother = self.label_smoother
        if smoother is not None and _is_renamed_causal_lm(self.model):
            smoother = partial(smoother, shift_labels=True)
        with attribute_set(self, "label_smoother", smoother):
            if num_items_in_batch is None or (factor := self._excess_factor()) == 1:
                return compute(num_items_in_batch)
            results = compute(num_items_in_batch / factor)
        return (results[0] / factor, results[1]) if return_outputs else results / factor
