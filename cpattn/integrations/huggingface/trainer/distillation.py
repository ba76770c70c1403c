"""`DistillationTrainer` takes both models' hidden states, and computes their divergence in chunks itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from ....distributed.context import ContextParallel
from .. import internals, patches
from ..parallelized.model import LAST_COLUMNS
from ..wrapping import Forward, pretrained_in


class _AsksForLastColumns(Forward):
    def __init__(self, module: Any, columns: int) -> None:
        super().__init__(module)
        self._columns = columns

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*arguments, **keywords, **{LAST_COLUMNS: self._columns})


def hidden_states(
    method: Callable[..., Any],
    unwrapped_model: Any,
    input_ids: Any,
    attention_mask: Any,
    logits_to_keep: int,
    *rest: Any,
    **keywords: Any,
) -> Any:
    """TRL keeps those that predict the completions. So the padding is dropped, and the prompts are not gathered."""
    with _AsksForLastColumns(pretrained_in(unwrapped_model).base_model, logits_to_keep + 1):
        return method(unwrapped_model, input_ids, attention_mask, logits_to_keep, *rest, **keywords)


def _divergence(cp: ContextParallel, own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    given = inspect.signature(own).bind(*arguments, **keywords).arguments
    is_counted = given[internals.DIVERGENCE_PER_TOKEN[-1]].flatten() != 0
    if given.get("num_items_in_batch") is None:
        given["num_items_in_batch"] = is_counted.sum().clamp(min=1)
    rows = is_counted.nonzero()[:, 0].tensor_split(cp.size)[cp.rank]
    has_rows = len(rows) > 0
    for name in internals.DIVERGENCE_PER_TOKEN:  # a rank without any runs one that does not count
        flat = given[name].flatten(0, 1)
        given[name] = (flat[rows] if has_rows else flat[:1] * 0)[None]
    loss, entropy, _ = own(**given)
    loss, entropy = cp.sharding(cp.size).unshard(torch.stack([loss, entropy.detach()])[None], 0).sum(0)
    return loss, entropy, is_counted.sum()


def splitting_the_divergence(cp: ContextParallel) -> AbstractContextManager[None]:
    """Each rank of a group computes that of an equal share of the tokens."""
    stand_in = patches.in_this_thread(partial(_divergence, cp))
    return patches.patched(internals.DIVERGENCE_FILE, internals.DIVERGENCE, stand_in)
