"""A causal LM's standard loss, with each rank taking only its own tokens through the output layer.

The model's own `forward` runs on deferred hidden states; see `deferred.py`. Only its loss function has a stand-in.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from cpattn_kernels.indexing.ranges import Ints
from cpattn_kernels.runtime.uploads import upload

from ....utils.torch_state import untraced
from .. import internals
from ..batch.shard import current_shard
from ..batch.structure import IGNORED, Structure
from ..batch.whole import WholeCall
from . import deferred, log_probs
from .measures import Measure
from .teacher import Teacher

_LOSS_SIGNATURE = inspect.signature(internals.causal_lm_loss)


class Scoring(NamedTuple):
    """What `token_log_probs` or `token_divergence` asks of a call."""

    targets: Tensor  # `[batch, seq]`; for a tree, with a third axis for the several targets of a fork
    measure: Measure | None  # without one, the result is a `Teacher`
    teacher: Teacher | None = None


def next_labels(labels: Tensor) -> Tensor:
    return pad(labels[:, 1:], (0, 1), value=IGNORED)


def has_standard_loss(model: Any) -> bool:
    """A parameter that transformers adds to that loss may change its meaning."""
    is_known = tuple(_LOSS_SIGNATURE.parameters) == internals.CAUSAL_LM_LOSS_PARAMETERS
    return is_known and model.can_generate() and model.loss_function is internals.causal_lm_loss


def standing_in(model: Any) -> AbstractContextManager[None]:
    return internals.with_loss_function(model, _loss)


def _is_scored_by_rank(logits: Tensor, call: WholeCall) -> bool:
    return deferred.may_bypass(logits) and getattr(logits, "source", None) is call.hidden_states


def _check_vocabulary(targets: Ints, vocabulary: int) -> None:
    """Every rank checks the whole batch's, so that all of them raise."""
    unknown = targets[(targets != IGNORED) & ((targets < 0) | (targets >= vocabulary))]
    if len(unknown):
        raise ValueError(
            f"labels must be below the vocabulary's {vocabulary} tokens, or {IGNORED} to leave a token out; "
            f"got {unknown[0]}"
        )


def _gathered_scores(logits: Any, targets: Ints, measure: Measure, teacher: Teacher | None, call: WholeCall) -> Tensor:
    _check_vocabulary(targets, logits.shape[2])
    call.shard.note_scored(targets)
    placement = call.shard.placement
    own = log_probs.of_own_tokens(
        logits, placement.take_on_host(targets), measure, None if teacher is None else teacher.at(placement)
    )
    return placement.completed(placement.gather(own))


def _described(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Of an unsharded call. With a cache, its padding mask covers the earlier tokens too."""
    padding: Any = keywords.get("attention_mask")
    length = keywords["input_ids"].shape[1]
    return {**keywords, "attention_mask": padding[:, -length:] if getattr(padding, "ndim", 0) == 2 else None}


@untraced
def scores(logits: Tensor, scoring: Scoring, call: WholeCall | None, keywords: Mapping[str, Any]) -> Any:
    """`Measure.of` for each of the whole batch's targets, or zeros where it is ignored or lies across an edge."""
    targets, measure, teacher = scoring
    if logits.shape[:2] != targets.shape[:2]:
        raise ValueError(
            f"the model gives logits for {logits.shape[1]} tokens, and not for the {targets.shape[1]} of input_ids, "
            "as under PEFT's prompt learning; score its logits yourself"
        )
    if measure is None:
        return Teacher(logits, call is not None and _is_scored_by_rank(logits, call))
    if teacher is not None and teacher.vocabulary != logits.shape[2]:
        raise ValueError(
            f"the student has logits for {logits.shape[2]} tokens, and the teacher for {teacher.vocabulary}; "
            "they need the same vocabulary, so resize one with resize_token_embeddings"
        )
    structure = (
        Structure(_described(keywords), is_whole=True, others=[targets]) if call is None else call.shard.structure
    )
    kept = structure.on_host.of(targets)
    if kept.ndim == 2:
        kept = np.where(structure.continues() if call is None else call.shard.continues(), kept, IGNORED)
    if call is not None and _is_scored_by_rank(logits, call):
        return _gathered_scores(logits, kept, measure, teacher, call)
    _check_vocabulary(kept, logits.shape[2])
    labels = upload(kept.reshape(*kept.shape[:2], -1), logits.device)
    found = measure.of(logits, labels.clamp(min=0), None if teacher is None else teacher.whole())
    return found.where(labels[..., None] != IGNORED, 0).view(*targets.shape, measure.width)


@untraced
def _loss(*arguments: Any, **keywords: Any) -> Tensor:
    call, bound = current_shard(), _LOSS_SIGNATURE.bind(*arguments, **keywords)
    bound.apply_defaults()
    logits, labels, vocabulary, count, ignored, shifted, _ = bound.arguments.values()
    given = labels if shifted is None else shifted
    if not isinstance(call, WholeCall) or not _is_scored_by_rank(logits, call) or logits.shape[2] != vocabulary:
        return internals.causal_lm_loss(*arguments, **keywords)
    if given.numel() != logits.shape[:2].numel():
        raise ValueError(f"labels must be {tuple(logits.shape[:2])}, one for each token")

    targets = call.shard.structure.on_host.of(given).reshape(logits.shape[:2])
    if shifted is None:
        targets = np.pad(targets[:, 1:], ((0, 0), (0, 1)), constant_values=ignored)
    targets = np.where(targets == ignored, IGNORED, targets)
    total = -_gathered_scores(logits, targets, Measure(), None, call).sum()
    if call.passes is not None:
        call.passes.divides_by_step = count is not None
    count = int((targets != IGNORED).sum()) if count is None else count
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)
