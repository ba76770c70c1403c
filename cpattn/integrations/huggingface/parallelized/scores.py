"""`token_log_probs` and `token_divergence`: scores of each token, for reinforcement learning and distillation."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cpattn_kernels.indexing.ranges import expand
from cpattn_kernels.runtime.uploads import upload

from ....distributed.prefixes import PrefixTree, next_labels_of
from ....sequence import geometry
from ....sequence.mask import Mask
from ....utils import checks
from ..batch.structure import IGNORED
from ..checks.keywords import refuse_unused_by_scores
from ..losses import head
from ..losses.measures import Measure
from ..wrapping import pretrained_in
from .model import SCORING, is_parallelized

_Score = Callable[[Tensor, dict[str, Any]], Tensor]  # from the targets and the model's inputs


def _check(function: str, name: str, model: nn.Module, inputs: dict[str, Any]) -> None:
    inner = pretrained_in(model)
    if not is_parallelized(inner):
        raise ValueError(f"{function} needs a {name} that huggingface.parallelize has prepared")
    if not inner.can_generate():
        raise TypeError(f"{function} needs a causal language model, got {type(inner).__name__}")
    refuse_unused_by_scores(function, model, inputs)


def _measure(temperature: Any, return_entropy: Any, beta: Any = 1.0) -> Measure:
    if not isinstance(temperature, Real) or not 0 < float(temperature) < math.inf:
        raise ValueError(f"temperature must be a positive number, got {temperature!r}")
    if not isinstance(beta, Real) or not 0 <= float(beta) <= 1:
        raise ValueError(f"beta must be a number from 0 to 1, got {beta!r}")
    return Measure(float(temperature), checks.flag("return_entropy", return_entropy), float(beta))


def _scores(
    model: nn.Module, teacher: nn.Module | None, measure: Measure, targets: Tensor, inputs: dict[str, Any]
) -> Tensor:
    teacher_logits = None
    if teacher is not None:
        with torch.no_grad():
            teacher_logits = teacher(**inputs, **{SCORING: head.Scoring(targets, None)})["scores"]
    return model(**inputs, **{SCORING: head.Scoring(targets, measure, teacher_logits)})["scores"]


def _of_tree(
    score: _Score, tree: PrefixTree, labels: Any, device: torch.device, inputs: dict[str, Any]
) -> list[Tensor]:
    """A token at a fork has several targets, which lie along a third axis."""
    if "attention_mask" in inputs:
        raise TypeError("a PrefixTree has no padding and brings its own mask; leave attention_mask out")
    predicting, predicted, lengths = next_labels_of(tree, labels)
    is_counted = predicted != IGNORED
    pairs, pair_of = np.unique(np.stack([predicting, predicted])[:, is_counted], axis=1, return_inverse=True)
    counts = np.bincount(pairs[0], minlength=tree.tokens.shape[1])
    _, slot = expand(np.zeros_like(counts), counts)
    table = np.full((1, len(counts), counts.max(initial=0) + 1), IGNORED)  # the last slot is for ignored labels
    table[0, pairs[0], slot] = pairs[1]
    slots = np.full(len(predicted), -1)
    slots[is_counted] = slot[pair_of.ravel()]

    never_waits = device.type != "cpu"  # a copy to the host must have arrived before it is read
    given = {"input_ids": tree.tokens.to(device, non_blocking=never_waits), "attention_mask": tree.mask}
    scores = score(upload(table, device), dict(**given, **inputs))
    rows, columns = upload(np.stack([predicting, slots]), scores.device)
    return list(scores[0, rows, columns].split(lengths))


def _of_rows(score: _Score, input_ids: Tensor, labels: Any, inputs: dict[str, Any]) -> Tensor:
    checks.instance("input_ids", input_ids, Tensor)
    real = inputs.get("attention_mask")
    if isinstance(real, Mask):
        geometry.refuse_tree(real, "each token's label is found", "pass a PrefixTree in place of input_ids")
    labels = input_ids if labels is None else labels
    if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.shape != input_ids.shape:
        raise ValueError("input_ids and labels must be tensors of the same shape, [batch, seq], and not yet shifted")
    targets = head.next_labels(labels)
    if isinstance(real, Tensor) and real.shape == labels.shape:  # so that the padding need not attend
        real = real.to(labels.device).bool()
        targets = targets.where(real & real.roll(-1, 1), IGNORED)
    return score(targets, {"input_ids": input_ids, **inputs})[:, :-1]


def _measured(
    model: nn.Module, teacher: nn.Module | None, measure: Measure, input_ids: Any, labels: Any, inputs: dict[str, Any]
) -> Any:
    score = partial(_scores, model, teacher, measure)
    results: list[Any]
    if isinstance(input_ids, PrefixTree):
        rows = _of_tree(score, input_ids, labels, pretrained_in(model).device, inputs)
        results = [[row[:, number] for row in rows] for number in range(measure.width)]
    else:
        scores = _of_rows(score, input_ids, labels, inputs)
        results = [scores[:, :, number] for number in range(measure.width)]
    return tuple(results) if measure.with_entropy else results[0]


def token_log_probs(
    model: nn.Module,
    input_ids: Tensor | PrefixTree,
    labels: Any = None,
    *,
    temperature: float = 1.0,
    return_entropy: bool = False,
    **inputs: Any,
) -> Any:
    """The log-probability of each next token, without building the logits. All ranks must call it with the same batch.

    It is differentiable. Averaged over the ranks, gradients are those of the unsharded model.

    Args:
        model: A causal LM that `parallelize` has prepared, inside any wrappers such as DDP.
        input_ids: The whole batch, `[batch, seq]`; or a `PrefixTree`.
        labels: Unshifted, like `input_ids`, with -100 at tokens to leave out; for a tree, a list for each sequence.
            The default is the tokens themselves. Padding and each document's first token are always left out.
        temperature: What the logits are divided by.
        return_entropy: Also return the entropy of the distribution from which each of those tokens is predicted.
        **inputs: Further keywords for the model, such as `attention_mask`. With a tree, give those of its own
            tokens: `pixel_values` has a shared image once.

    Returns:
        `[batch, seq - 1]` in fp32, for `labels[:, 1:]`, with 0 at those left out. For a tree, a list with one such
        row for each sequence. With `return_entropy`, a pair of such results.

    Raises:
        ValueError: If the model was not prepared, or the ranks' batches differ.
        TypeError: For a keyword that is no input of the model.
    """
    _check("token_log_probs", "model", model, inputs)
    return _measured(model, None, _measure(temperature, return_entropy), input_ids, labels, inputs)


def token_divergence(
    student: nn.Module,
    teacher: nn.Module,
    input_ids: Tensor | PrefixTree,
    labels: Any = None,
    *,
    beta: float = 1.0,
    temperature: float = 1.0,
    return_entropy: bool = False,
    **inputs: Any,
) -> Any:
    """How far two models' distributions of each next token are apart, without building either's logits.

    All ranks must call it with the same batch. Only the student gets a gradient.

    Args:
        student: A causal LM that `parallelize` has prepared, inside any wrappers such as DDP.
        teacher: Likewise, with the same vocabulary.
        input_ids: The whole batch, `[batch, seq]`; or a `PrefixTree`.
        labels: As for `token_log_probs`. They only tell which tokens to leave out.
        beta: 1 gives KL(student || teacher), and 0 KL(teacher || student). A number in between gives the generalised
            Jensen-Shannon divergence, with this weight on the teacher. That is TRL's `beta`.
        temperature: What both models' logits are divided by.
        return_entropy: Also return the student's entropy.
        **inputs: Further keywords for both models.

    Returns:
        Results like those of `token_log_probs`.

    Raises:
        ValueError: If a model was not prepared, the vocabularies differ in size, or the ranks' batches differ.
        TypeError: For a keyword that is no input of the models.
    """
    _check("token_divergence", "student", student, inputs)
    _check("token_divergence", "teacher", teacher, inputs)
    return _measured(student, teacher, _measure(temperature, return_entropy, beta), input_ids, labels, inputs)
