"""`token_log_probs`: per-token log-probabilities, for DPO and reinforcement learning."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import numpy as np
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
from ..wrapping import pretrained_in
from .model import SCORING, is_parallelized


def _scores(model: nn.Module, targets: Tensor, temperature: float, inputs: dict[str, Any]) -> Tensor:
    inner = pretrained_in(model)
    if not is_parallelized(inner):
        raise ValueError("token_log_probs needs a model that huggingface.parallelize has prepared")
    if not inner.can_generate():
        raise TypeError(f"token_log_probs needs a causal language model, got {type(inner).__name__}")
    if not isinstance(temperature, Real) or not 0 < float(temperature) < math.inf:
        raise ValueError(f"temperature must be a positive number, got {temperature!r}")
    refuse_unused_by_scores(model, inputs)
    return model(**inputs, **{SCORING: head.Scoring(targets, float(temperature))})["scores"]


def _tree_log_probs(
    model: nn.Module, tree: PrefixTree, labels: Any, temperature: float, inputs: dict[str, Any]
) -> list[Tensor]:
    """A token at a fork has several targets, which lie along a third axis."""
    predicting, predicted, lengths = next_labels_of(tree, labels)
    is_counted = predicted != IGNORED
    pairs, pair_of = np.unique(np.stack([predicting, predicted])[:, is_counted], axis=1, return_inverse=True)
    counts = np.bincount(pairs[0], minlength=tree.tokens.shape[1])
    _, slot = expand(np.zeros_like(counts), counts)
    table = np.full((1, len(counts), counts.max(initial=0) + 1), IGNORED)  # the last slot is for ignored labels
    table[0, pairs[0], slot] = pairs[1]
    slots = np.full(len(predicted), -1)
    slots[is_counted] = slot[pair_of.ravel()]

    device = pretrained_in(model).device
    never_waits = device.type != "cpu"  # a copy to the host must have arrived before it is read
    given = {"input_ids": tree.tokens.to(device, non_blocking=never_waits), "attention_mask": tree.mask}
    scores = _scores(model, upload(table, device), temperature, dict(**given, **inputs))
    rows, columns = upload(np.stack([predicting, slots]), scores.device)
    return list(scores[0, rows, columns].split(lengths))


def token_log_probs(
    model: nn.Module, input_ids: Tensor | PrefixTree, labels: Any = None, *, temperature: float = 1.0, **inputs: Any
) -> Any:
    """The log-probability of each next token, without building the logits. All ranks must call it with the same batch.

    It is differentiable. Averaged over the ranks, gradients are those of the unsharded model.

    Args:
        model: A causal LM that `parallelize` has prepared, inside any wrappers such as DDP.
        input_ids: The whole batch, `[batch, seq]`; or a `PrefixTree`.
        labels: Unshifted, like `input_ids`, with -100 at tokens to leave out; for a tree, a list for each sequence.
            The default is the tokens themselves. Padding and each document's first token are always left out.
        temperature: What the logits are divided by.
        **inputs: Further keywords for the model, such as `attention_mask`. With a tree, give those of its own
            tokens: `pixel_values` has a shared image once.

    Returns:
        `[batch, seq - 1]` in fp32, for `labels[:, 1:]`, with 0 at those left out. For a tree, a list with one such
        row for each sequence.

    Raises:
        ValueError: If the model was not prepared, or the ranks' batches differ.
        TypeError: For a keyword that is no input of the model.
    """
    if isinstance(input_ids, PrefixTree):
        return _tree_log_probs(model, input_ids, labels, temperature, inputs)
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
    return _scores(model, targets, temperature, {"input_ids": input_ids, **inputs})[:, :-1]
