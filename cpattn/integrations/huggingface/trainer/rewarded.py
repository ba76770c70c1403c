"""How `GRPOTrainer` and `RLOOTrainer` score their rollouts, in the calls that `regrouping.py` chooses."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import internals, quirks
from ..layers import pictures
from ..parallelized.model import setup_of
from ..wrapping import pretrained_in
from . import regrouping
from .balancing import has_known_loss
from .regrouping import Grouping, Sizes, rows_of

_ROWS = "cpattn_rows"  # TRL shuffles and splits it with the rest of its batch
# Under these, a row's share of a step's loss is the same in any of its micro-batches.
_WEIGH_ROWS_ALONE = "grpo", "dr_grpo", "dapo", "cispo", "sapo", "vespo", "luspo"
_WASTE_WORTH_A_WARNING = 1.5


class Joined(NamedTuple):
    """It takes the place of a micro-batch."""

    numbers: slice  # among the micro-batches that are regrouped


class LeftForLater(Exception):
    """The rows of this micro-batch run with those of a later one."""


class _Scored(Exception):
    """It ends a call of TRL's loss whose only purpose was to run the model."""


def _takes_trees(model: Any, has_images: bool) -> bool:
    inner = pretrained_in(model)
    is_known = not has_images or pictures.can_share_prompts(inner.base_model)
    return setup_of(inner).takes_trees and is_known and not quirks.has_rope_by_length(inner)


class Scorer:
    """With `is_limited`, a call of any size is split by `max_tokens_per_rank`."""

    def __init__(self, trainer: Any, is_limited: bool) -> None:
        self._trainer, self._accelerator, self._is_limited = trainer, trainer.accelerator, is_limited
        self._is_known = has_known_loss(trainer)
        self._may_join = self._is_known and not trainer.aux_loss_enabled and not trainer.neftune_noise_alpha
        self._whole: dict[str, Any] | None = None  # the latest generation batch
        self._sizes: Sizes | None = None
        self._to_come = 0  # micro-batches of the optimizer step
        self._originals: list[Any] = []  # TRL's micro-batches that are regrouped
        self._grouping = Grouping(np.zeros((0, 0), dtype=np.int64), 1)
        self._done = 0
        self._scores: list[tuple[Tensor, Tensor]] = []  # of the calls since sorting
        self._answer: tuple[Tensor, ...] | None = None
        self._only_scores = False
        self._has_warned = False

    def _sizes_of(self, prompt_ids: Tensor, prompt_mask: Tensor, completion_mask: Tensor) -> Sizes:
        trainer = self._trainer
        per_prompt = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        first_row = trainer.accelerator.process_index * len(prompt_ids)
        return Sizes.of(prompt_ids, prompt_mask, completion_mask, first_row, per_prompt)

    def note_generation_batch(self, batch: dict[str, Any]) -> None:
        """In training, before TRL shuffles it."""
        if not self._may_join:
            return
        self._whole, self._sizes = dict(batch), None
        has_rows = pictures.INPUTS.isdisjoint(batch)  # TRL 1.20 keeps the pixels, whose rows are not the batch's
        if has_rows and _takes_trees(self._trainer.model, batch.get("images") is not None):
            self._sizes = self._sizes_of(batch["prompt_ids"], batch["prompt_mask"], batch["completion_mask"])
        batch[_ROWS] = torch.arange(len(batch["prompt_ids"]), device="cpu")

    def open_step(self, micro_batches: int) -> None:
        self._to_come, self._originals, self._done = micro_batches, [], 0

    def _may_sort(self) -> bool:
        trainer = self._trainer
        if not hasattr(trainer, "loss_type"):  # RLOO takes the mean over the rows
            return True
        has_bonus = trainer.entropy_coef != 0 or trainer.use_adaptive_entropy
        return trainer.loss_type in _WEIGH_ROWS_ALONE and not has_bonus and trainer.top_entropy_quantile == 1

    def _regroup(self, first: Any) -> None:
        """As far as the optimizer step and the generation batch both reach."""
        buffered = internals.buffered_batches(self._trainer)
        number = next(number for number, batch in enumerate(buffered) if batch is first)
        self._originals, self._done, self._scores = buffered[number : number + max(self._to_come, 1)], 0, []
        batches = np.stack([batch[_ROWS].numpy() for batch in self._originals])
        self._grouping = Grouping(batches, 1)
        if len(batches) > 1:
            self._grouping = regrouping.cheapest(
                batches, self._sizes, self._accelerator, may_sort=self._may_sort(), is_limited=self._is_limited
            )
            self._warn_if_bounded()

    def _warn_if_bounded(self) -> None:
        if self._has_warned or self._sizes is None or self._is_limited or not self._may_sort():
            return
        waste = sum(self._grouping.tokens_by_call(self._sizes)) / self._sizes.tokens(self._grouping.batches.ravel())
        if waste > _WASTE_WORTH_A_WARNING:
            self._has_warned = True
            warnings.warn(
                f"this step runs {waste:.1f} times the tokens that it needs, since per_device_train_batch_size "
                "leaves no room for a prompt with all its rollouts. Raise it, and lower gradient_accumulation_steps; "
                "the rows of one prompt hold it only once.",
                stacklevel=2,
            )

    def in_place_of(self, batch: Any) -> Any:
        """What runs when TRL would run this micro-batch of a training step."""
        if not self._may_join:
            return batch
        if self._done == len(self._originals):
            self._regroup(batch)
        if batch is not self._originals[self._done]:
            raise NotImplementedError(f"TRL runs its micro-batches in an unknown order; {internals.cure('trl')}")
        self._done, self._to_come = self._done + 1, self._to_come - 1
        batches, per_call, is_sorted = self._grouping
        if per_call == 1 and not is_sorted:
            return batch
        if self._done % per_call and self._done < len(batches):
            raise LeftForLater
        return Joined(slice((self._done - 1) // per_call * per_call, self._done))

    def score(
        self,
        method: Callable[..., Any],
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        *rest: Any,
        **keywords: Any,
    ) -> Any:
        """The old policy and the reference score a generation batch in its order, `batch_size` rows at a time."""
        if self._answer is not None:
            return *self._answer, None
        size = keywords.get("batch_size")
        if self._is_known and size and len(input_ids) > size and len(input_ids) % size == 0:
            has_images = any(keywords.get(name) is not None for name in ("images", *pictures.INPUTS))
            prompt_mask, completion_mask = attention_mask.tensor_split([-logits_to_keep], dim=1)
            sizes = self._sizes_of(input_ids[:, :-logits_to_keep], prompt_mask, completion_mask)
            batches = np.arange(len(input_ids)).reshape(-1, size)
            known = sizes if _takes_trees(model, has_images) else None
            grouping = regrouping.cheapest(batches, known, self._accelerator, may_sort=False, is_limited=False)
            keywords["batch_size"] = size * grouping.per_call
        scores = method(model, input_ids, attention_mask, logits_to_keep, *rest, **keywords)
        if self._only_scores:
            raise _Scored(*scores[:2])
        return scores

    def _scores_of(self, compute_loss: Callable[[Any], Tensor], batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        self._only_scores = True
        try:
            compute_loss(batch)
        except _Scored as scored:
            return scored.args
        finally:
            self._only_scores = False
        raise internals.override_is_unused(type(self._trainer), internals.SCORE)

    @contextmanager
    def _answering(self, scores: Iterable[Tensor], is_last: bool) -> Iterator[None]:
        """TRL's adaptive entropy reads `sync_gradients`, to act once in a step."""
        ends_step = self._accelerator.sync_gradients
        self._answer, self._accelerator.sync_gradients = tuple(scores), ends_step and is_last
        try:
            yield
        finally:
            self._answer, self._accelerator.sync_gradients = None, ends_step

    def _summed(self, compute_loss: Callable[[Any], Tensor], batches: list[Any], scores: Sequence[Tensor]) -> Tensor:
        """TRL may have cut a micro-batch's padding."""
        losses = []
        for number, batch in enumerate(batches):
            own = (x.chunk(len(batches))[number][:, : batch["completion_ids"].shape[1]] for x in scores)
            with self._answering(own, is_last=number + 1 == len(batches)):
                losses.append(compute_loss(batch))
        return torch.stack(losses).sum()

    def loss(self, compute_loss: Callable[[Any], Tensor], joined: Joined) -> Tensor:
        assert self._whole is not None
        batches = self._grouping.batches[joined.numbers]
        log_probs, entropies = scores = self._scores_of(compute_loss, rows_of(self._whole, batches.ravel()))
        if not self._grouping.is_sorted:
            return self._summed(compute_loss, self._originals[joined.numbers], scores)

        tallies = internals.tallies_of(self._trainer)
        loss = self._summed(compute_loss, [rows_of(self._whole, rows) for rows in batches], scores)
        vars(self._trainer).update(tallies)
        self._scores.append((log_probs.detach(), entropies.detach()))
        if self._done == len(self._originals):
            self._take_metrics(compute_loss)
        return loss

    @torch.no_grad()
    def _take_metrics(self, compute_loss: Callable[[Any], Tensor]) -> None:
        ran, wanted = (
            self._grouping.batches.ravel(),
            np.concatenate([batch[_ROWS].numpy() for batch in self._originals]),
        )
        order = torch.from_numpy(ran.argsort()[np.sort(ran).searchsorted(wanted)])
        self._summed(
            compute_loss, self._originals, [torch.cat(each)[order] for each in zip(*self._scores, strict=True)]
        )
