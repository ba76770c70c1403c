"""A trainer's steps under `cp_size="auto"`. `balanced/` explains how the model then runs.

Without `max_tokens_per_rank`, each batch is one pass. With it, the batches that a step accumulates are joined where
that is known to leave the loss as it is, and then run in as many passes as they need.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ....distributed import exchange
from ....distributed.context import ContextParallel
from .. import internals, quirks
from ..balanced.job import Job, layer_of
from ..balanced.passes import Passes, current_passes, opened
from ..losses import head
from ..wrapping import pretrained_in
from . import merging

_TRAINERS_OF_PAIRS = {"DPOTrainer", "RewardTrainer"}
_MOST_RANKS_IN_GENERATION = 8  # each rank runs the new tokens of its whole group


def has_known_loss(trainer: Any) -> bool:
    """Whether only the code of transformers and TRL makes it."""
    users = (each for each in type(trainer).__mro__ if not internals.is_from_trainers(each))
    overridden = {name for each in users if not each.__module__.startswith(f"{__package__}.") for name in vars(each)}
    is_overridden = not overridden.isdisjoint(internals.WAY_TO_THE_LOSS) or "compute_loss" in vars(trainer)
    return not is_overridden and trainer.label_smoother is None and trainer.compute_loss_func is None


def _losses_for_one_pass(trainer: Any) -> Iterator[str]:
    if getattr(trainer, "calculate_KL", False):
        yield "KTO's own loss, whose reference point is a mean over the batch"
    if getattr(trainer, "top_entropy_quantile", 1.0) < 1:
        yield "top_entropy_quantile, which compares the batch's tokens"
    if getattr(trainer, "use_adaptive_entropy", False):
        yield "use_adaptive_entropy, which every pass would update"
    if hasattr(trainer, "teacher_models"):
        yield "distillation, which runs the output layer on the whole batch"


class BalancedSteps:
    def __init__(self, trainer: Any, limit: int | None) -> None:
        self._trainer = trainer
        trl_names = internals.trl_names(type(trainer))
        self._is_from_trl = bool(trl_names)
        self._in_pairs = not _TRAINERS_OF_PAIRS.isdisjoint(trl_names)
        model, arguments = pretrained_in(trainer.model), trainer.args
        element_size = 2 if arguments.bf16 or arguments.fp16 else model.dtype.itemsize
        layer = layer_of(model.config.get_text_config(), element_size, arguments.device)
        self._job = Job(trainer.cp, layer, limit, self._in_pairs and limit is not None)
        self._batches: list[Any] = []  # of the running step
        self._following: Any = None  # the first of the next step
        self._merged: Any = None
        self._joined: list[Any] = []  # the batches whose metrics the running passes must give
        self._tallies: dict[str, Any] = {}  # from before the running pass
        self._must_divide_by_step = False
        self._backward = trainer.accelerator.backward
        if limit is not None:
            trainer.accelerator.backward = self._checked_backward

    @property
    def is_limited(self) -> bool:
        return self._job.limit is not None

    def group_for_generation(self) -> ContextParallel:
        """All ranks must call it."""
        ranks = self._job.cp.size
        size = max(size for size in range(1, _MOST_RANKS_IN_GENERATION + 1) if ranks % size == 0)
        return self._job.group(ranks // size)

    def check_loss(self) -> None:
        """Refuse now what the first step in several passes would refuse."""
        trainer = self._trainer
        if self._job.limit is None:
            return
        config = pretrained_in(trainer.model).config.get_text_config()
        if getattr(trainer, "aux_loss_enabled", getattr(config, "output_router_logits", False)):
            raise ValueError(
                "max_tokens_per_rank does not work with the experts' balancing loss, which is no sum over the samples; "
                "set TRL's router_aux_loss_coef to 0 or the config's output_router_logits to False, or drop the limit"
            )
        if any(each.startswith("aot") for each in getattr(trainer, "loss_types", ())):
            raise ValueError(
                "max_tokens_per_rank does not work with the aot losses, which sort a batch's samples; drop the limit"
            )
        if (reason := next(_losses_for_one_pass(trainer), None)) is not None:
            raise ValueError(f"max_tokens_per_rank does not work with {reason}; drop the limit")

    def open_step(self, batches: list[Any], following: Any) -> None:
        self._batches, self._following, self._merged = list(batches), following, None

    def _checked_backward(self, loss: Tensor, **keywords: Any) -> None:
        passes, accelerator = current_passes(), self._trainer.accelerator
        if passes is None:
            self._backward(loss, **keywords)
            return
        if self._must_divide_by_step and not passes.divides_by_step:
            raise NotImplementedError(
                "the model takes num_items_in_batch, but its loss does not divide by it, so cpattn cannot repack "
                "accumulated batches; set gradient_accumulation_steps=1 and raise the batch size"
            )
        passes.check_weights([loss])
        if passes.is_last and self._joined:
            self._take_metrics_by_batch(passes)
        is_last_batch = accelerator.sync_gradients
        accelerator.sync_gradients = is_last_batch and passes.is_last  # DeepSpeed's backward would take the step
        try:
            self._backward(loss, **keywords)
        finally:
            accelerator.sync_gradients = is_last_batch

    def _take_metrics_by_batch(self, passes: Passes) -> None:
        """TRL takes its metrics per call. So its loss runs again on each batch, with the outputs that are at hand.

        This comes before the last backward pass, which frees the weights that FSDP2 gathers for a call.
        """
        trainer = self._trainer
        vars(trainer).update(self._tallies)
        for number, batch in enumerate(self._joined):
            passes.answers = [merging.part_of(each, self._joined, number, self._in_pairs) for each in passes.outputs]
            with torch.no_grad():
                trainer.compute_loss(trainer.model, copy(batch))

    def note_tallies(self) -> None:
        """What TRL has added up so far stays. What the running pass adds from here on counts only if it is the last."""
        self._tallies = internals.tallies_of(self._trainer) if self.is_limited else {}

    def _run(self, passes: Passes, step: Callable[[], Any], model: Any = None) -> Any:
        """The last pass has the results of all samples, so its loss and its metrics are the batch's."""
        while True:
            self.note_tallies()
            with opened(passes), ExitStack() as stack:
                if isinstance(model, DistributedDataParallel) and not passes.is_last:  # unknown before the first
                    stack.enter_context(model.no_sync())
                result = step()
            if passes.is_last:
                break
            vars(self._trainer).update(self._tallies)
            passes.advance()
            if isinstance(model, DistributedDataParallel):
                model.require_forward_param_sync = False  # one batch gets one broadcast of the buffers
        passes.close(self._trainer.args.device)
        return result

    def without_update(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """For evaluation, and for a reference model's scores."""
        if (outer := current_passes()) is not None and outer.can_repeat:
            return method(*arguments, **keywords)
        return self._run(Passes(self._job), lambda: method(*map(_own_copy, arguments), **keywords))

    def _may_merge(self, count: Any) -> bool:
        """Whether the loss of the joined batches is the sum, or the mean, of theirs."""
        trainer, model = self._trainer, pretrained_in(self._trainer.model)
        if trainer.neftune_noise_alpha or quirks.has_rope_by_length(model):
            return False  # these depend on a batch's longest row
        if self._in_pairs:
            return "sft" not in getattr(trainer, "loss_types", ()) and merging.have_equally_many_rows(self._batches)
        if count is None or not trainer.model_accepts_loss_kwargs:
            return False
        return self._is_from_trl or head.has_standard_loss(model)

    def _merge(self, count: Any) -> Any:
        """All ranks do so, or none."""
        if self._job.limit is None or len(self._batches) < 2 or not has_known_loss(self._trainer):
            return None
        config = pretrained_in(self._trainer.model).config.get_text_config()
        pad_token = getattr(config, "pad_token_id", None) or 0
        merged = merging.merged(self._batches, self._in_pairs, pad_token) if self._may_merge(count) else None
        can_merge = exchange.share(self._job.cp, "their batches", merged is not None, self._trainer.args.device)
        return merged if all(can_merge) else None

    def training_step(self, step: Callable[..., Any], model: Any, inputs: Any, count: Any) -> Any:
        """Around the outermost `training_step`, which runs once."""
        trainer = self._trainer
        number = next((number for number, batch in enumerate(self._batches) if batch is inputs), None)
        following = None if number is None else [*self._batches, self._following][number + 1]
        if number == 0:
            self._merged = self._merge(count)
        is_merged = number is not None and self._merged is not None
        if is_merged and number != len(self._batches) - 1:  # the last one runs them all
            return torch.zeros((), device=trainer.args.device)
        self._joined = self._batches if is_merged and self._is_from_trl else []
        if is_merged:
            inputs, following, trainer.current_gradient_accumulation_steps = self._merged, None, 1
        if number == len(self._batches) - 1:
            self.open_step([], None)

        self._must_divide_by_step = is_merged and not self._is_from_trl
        with opened(Passes(self._job, following, can_repeat=False)):
            return step(model, inputs, count)

    def with_update(self, step: Callable[[Any], Any], model: Any, inputs: Any) -> Any:
        """Around `Trainer`'s own `training_step`, which runs once for each pass."""
        outer = current_passes()
        return self._run(Passes(self._job, outer and outer.following), lambda: step(_own_copy(inputs)), model)


def _own_copy(x: Any) -> Any:
    """A step may take entries out of its batch, which the next pass needs."""
    return copy(x) if isinstance(x, Mapping) else x
