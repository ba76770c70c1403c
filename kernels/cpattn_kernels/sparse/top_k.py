"""The best columns of a table of scores. Which of several equal ones `torch.topk` returns is not defined."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def best_columns(scores: Tensor, count: int) -> Tensor:
    """`[..., at most count]`, in ascending order. Of equal scores, the first columns win.

    A score of `-inf` is never chosen. Places that stay empty come last, and hold the number of columns.
    """
    width = scores.shape[-1]
    count = min(count, width)
    best, columns = scores.topk(count, sorted=False)
    least = best.amin(-1, keepdim=True)
    # The nth place that holds the least score gets the nth column that does.
    is_tie = best == least
    ties_so_far = (scores == least).cumsum(-1, dtype=torch.int32)
    first_ties = torch.searchsorted(ties_so_far, is_tie.cumsum(-1, dtype=torch.int32))
    return first_ties.where(is_tie, columns).masked_fill_(best == -math.inf, width).sort().values
