"""The methods in front of which cpattn stands in TRL's trainers that sample: GRPO, RLOO and distillation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from .. import internals
from ..balanced.passes import opened
from ..wrapping import pretrained_in
from . import distillation, sampling
from .balancing import BalancedSteps
from .one_process import GroupAsProcess
from .rewarded import Joined, LeftForLater, Scorer

TRAINERS = "GRPOTrainer", "RLOOTrainer", "DistillationTrainer"


class Online:
    """For a trainer whose constructor has ended. `balanced` is that of `cp_size="auto"`."""

    def __init__(self, trainer: Any, balanced: BalancedSteps | None) -> None:
        self._trainer, self._balanced = trainer, balanced
        self._group = GroupAsProcess(trainer) if balanced is None and trainer.cp.size > 1 else None
        self._scorer: Scorer | None = None
        self._prepared: list[Any] | None = None  # while a step runs, which may take several passes
        self._is_training_step = False
        fronts: dict[str, Callable[..., Any]] = {
            internals.PREPARE_INPUTS: self._prepare_inputs,
            internals.SAMPLE_AND_SCORE: self._sample_and_score,
            internals.SAMPLE: self._sample,
            "compute_loss": self._compute_loss,
        }
        if "DistillationTrainer" in internals.trl_names(type(trainer)):
            internals.check_divergence()
            fronts[internals.HIDDEN_STATES] = distillation.hidden_states
        else:
            self._scorer = Scorer(trainer, balanced is not None and balanced.is_limited)
            fronts[internals.SCORE] = self._score
            if self._group is not None:
                fronts[internals.CALCULATE_REWARDS] = self._group.calculate_rewards
        vars(trainer).update({name: partial(front, getattr(trainer, name)) for name, front in fronts.items()})

    def by_group(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._group is None:
            return method(*arguments, **keywords)
        return self._group.run(method, *arguments, **keywords)

    def open_step(self, micro_batches: int) -> None:
        if self._scorer is not None:
            self._scorer.open_step(micro_batches)

    @contextmanager
    def preparing_once(self, is_training_step: bool = False) -> Iterator[None]:
        self._prepared, self._is_training_step = [], is_training_step
        try:
            yield
        finally:
            self._prepared, self._is_training_step = None, False

    def training_step(self, step: Callable[[], Any]) -> Any:
        try:
            with self.preparing_once(is_training_step=True):
                return step()
        except LeftForLater:
            return torch.zeros((), device=self._trainer.args.device)

    def _prepare_inputs(self, method: Callable[..., Any], inputs: Any) -> Any:
        if self._prepared:
            return self._prepared[0]
        batch = self.by_group(method, inputs)
        if self._balanced is not None:
            self._balanced.note_tallies()
        if self._is_training_step and self._scorer is not None:
            batch = self._scorer.in_place_of(batch)
        if self._prepared is not None:
            self._prepared.append(batch)
        return batch

    def _sample_and_score(self, method: Callable[..., Any], inputs: Any) -> Any:
        with opened(None):  # these calls of the model are no part of the step's passes
            batch = method(inputs) if self._group is None else self._group.sample_and_score(method, inputs)
        if self._scorer is not None and self._trainer.model.training:
            self.by_group(self._scorer.note_generation_batch, batch)
        return batch

    def _sample(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        model = pretrained_in(self._trainer.model)
        if self._balanced is None:
            stand_in = sampling.ForGroup(model, self._trainer.cp)
        else:
            stand_in = sampling.ForOwnPrompts(model, self._balanced.group_for_generation())
        with stand_in:
            return method(*arguments, **keywords)

    def _score(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        assert self._scorer is not None
        if self._balanced is not None and not torch.is_grad_enabled():
            method = partial(self._balanced.without_update, method)
        return self._scorer.score(method, *arguments, **keywords)

    def _compute_loss(self, method: Callable[..., Any], model: Any, inputs: Any, *rest: Any, **keywords: Any) -> Any:
        def of_batch(batch: Any) -> Any:
            return self.by_group(method, model, batch, *rest, **keywords)

        if self._scorer is None:
            with nullcontext() if self._group is None else distillation.splitting_the_divergence(self._trainer.cp):
                return of_batch(inputs)
        loss = self._scorer.loss(of_batch, inputs) if isinstance(inputs, Joined) else of_batch(inputs)
        if self._group is not None and isinstance(loss, torch.Tensor) and loss.requires_grad:
            self._group.check_loss(loss)
        return loss
