"""Bringing a prompt's rollouts into one call of the model, so that the prompt is computed once.

TRL shuffles a generation batch, and splits it into micro-batches. Within one optimizer step we choose anew:

    TRL's micro-batches     a b   c a   b c   a b   c c   a b
    sorted by prompt        a a   a a   b b   b b   c c   c c       where no row's weight depends on its neighbours
    joined                  a a a a     b b b b     c c c c         while a call has no more tokens than TRL's would

The loss is still TRL's own, for each micro-batch, from the scores of the joined call. After sorting, its metrics are
taken again for the micro-batches that TRL had made.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Ints, distinct

from ..batch.prompts import first_of_each

_LEAST_GAIN = 0.05


class Sizes(NamedTuple):
    """Of each row of a generation batch."""

    prompt: Ints  # the first row with the same one
    prompt_length: Ints
    completion_length: Ints
    prompt_width: int  # with its padding

    @staticmethod
    def of(prompt_ids: Tensor, prompt_mask: Tensor, completion_mask: Tensor, first_row: int, per_prompt: int) -> Sizes:
        """Rows that repeat one sample have the same images too. `first_row` counts through all processes' rows."""
        texts = np.array([hash(row.tobytes()) for row in prompt_ids.cpu().numpy()])
        samples = (first_row + np.arange(len(texts))) // per_prompt
        lengths = torch.stack([prompt_mask.sum(1), completion_mask.sum(1)]).cpu().numpy()
        return Sizes(first_of_each(samples, texts), lengths[0], lengths[1], prompt_ids.shape[1])

    def tokens(self, rows: Ints) -> int:
        return int(self.prompt_length[distinct(self.prompt[rows])].sum() + self.completion_length[rows].sum())


class Grouping(NamedTuple):
    batches: Ints  # `[micro-batches, rows]`
    per_call: int
    is_sorted: bool = False

    def tokens_by_call(self, sizes: Sizes) -> list[int]:
        calls = np.split(self.batches, range(self.per_call, len(self.batches), self.per_call))
        return [sizes.tokens(each.ravel()) for each in calls]

    def tokens(self, sizes: Sizes) -> float:
        """Infinite if a call would have more than TRL's largest micro-batch, with its padding."""
        most = self.batches.shape[1] * (sizes.prompt_width + sizes.completion_length[self.batches].max())
        tokens = self.tokens_by_call(sizes)
        return sum(tokens) if max(tokens) <= most else math.inf


def cheapest(batches: Ints, sizes: Sizes | None, accelerator: Any, *, may_sort: bool, is_limited: bool) -> Grouping:
    """All ranks must call it, and choose alike. One whose rows cannot share their prompts passes no `sizes`.

    `is_limited` tells that `max_tokens_per_rank` splits any call, so that one may take all rows.
    """
    groupings = [Grouping(batches, per_call) for per_call in range(1, len(batches) + 1)]
    if may_sort:
        rows = batches.ravel()
        by_prompt = rows if sizes is None else rows[sizes.prompt[rows].argsort(kind="stable")]
        groupings += [Grouping(by_prompt.reshape(batches.shape), per_call, True) for per_call in range(1, len(batches))]
    own = [math.inf if sizes is None else each.tokens(sizes) for each in groupings]
    tokens = accelerator.reduce(torch.tensor(own, dtype=torch.float64, device=accelerator.device), "sum").cpu().numpy()
    if is_limited and np.isfinite(tokens[0]):
        return groupings[len(batches) - 1]
    best = int(tokens.argmin())
    return groupings[best if tokens[best] < (1 - _LEAST_GAIN) * tokens[0] else 0]


def rows_of(batch: Mapping[str, Any], rows: Ints) -> dict[str, Any]:
    def taken(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x[torch.from_numpy(rows)] if x.ndim else x
        return None if x is None else [x[row] for row in rows.tolist()]

    return {name: taken(x) for name, x in batch.items()}
