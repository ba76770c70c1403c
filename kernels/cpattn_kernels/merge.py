"""Merging attention over two sets of keys.

With `lse` the logarithm of a softmax's denominator, the results over sets A and B combine as

    lse = log(exp(lse_A) + exp(lse_B))
    out = out_A * exp(lse_A - lse) + out_B * exp(lse_B - lse)
        = out_A * sigmoid(lse_A - lse_B) + out_B * sigmoid(lse_B - lse_A)

A query that sees no key has `out = 0` and `lse = -inf`.

This is the online softmax (https://arxiv.org/abs/1805.02867), as FlashAttention uses it between the tiles of one call
(https://arxiv.org/abs/2205.14135).
"""

from __future__ import annotations

import torch
from torch import Tensor


def accum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are accumulated."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def merge_(out: Tensor, lse: Tensor, part_out: Tensor | None, part_lse: Tensor) -> None:
    """Fold attention over more keys into `out` `[..., dim]` and `lse` `[..., 1]`. `None` stands for zeros."""
    # The sigmoids sum to 1 even where a large lse is coarsely rounded.
    gap = (part_lse - lse).nan_to_num_(0.0)  # NaN where neither side has a key, and both are zero
    if part_out is not None and part_out.dtype == out.dtype:
        out.lerp_(part_out, gap.sigmoid())
    else:
        out.mul_(gap.neg().sigmoid_())
        if part_out is not None:
            out.addcmul_(part_out, gap.sigmoid())
    torch.logaddexp(lse, part_lse, out=lse)


def merge_all(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """The merge of partial results that are stacked along the first axis."""
    if len(outs) == 1:
        return outs[0], lses[0]
    weights = lses.softmax(0).nan_to_num_(0.0)  # NaN where no part has a key
    return (outs * weights).sum(0), lses.logsumexp(0)
