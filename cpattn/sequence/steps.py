"""`pack_step`: an optimizer step's samples, packed into rows that all ranks share."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import Ints, offsets, sum_by

from ..utils import checks, limits
from . import bins, geometry
from .layout import Layout
from .mask import Integers, Mask, is_derived

# The layers around attention cost a token as much as this many visible pairs, in a dense model of 8B parameters.
PAIRS_PER_TOKEN = 23_000


class Pass(NamedTuple):
    """One forward and backward pass of a step. Its samples lie end to end in one row.

    Attributes:
        samples: Their indices into the step's `lengths`, in the row's order.
        mask: Each sample is a document.
        layout: It gives the ranks equally many tokens, and equal work.
        loss_weight: The factor on this rank's summed loss. Added up over the passes and reduced over all ranks as
            the gradients are, that gives the step's mean loss.
    """

    samples: list[int]
    mask: Mask
    layout: Layout
    loss_weight: float


def in_one_row(mask: Mask, lengths: Ints) -> Mask:
    """`mask` within each of these documents."""
    within = {"causal": mask.causal, "window": mask.window, "prefix": mask.prefix, "chunk": mask.chunk}
    return Mask(cu_seqlens=offsets(lengths).tolist(), **within)  # type: ignore[arg-type]


def pairs_by_document(mask: Mask, lengths: Ints) -> Ints:
    bounds = offsets(lengths)
    shown = geometry.bands(in_one_row(mask, lengths), int(bounds[-1]), int(bounds[-1]))
    return sum_by(bounds.searchsorted(shown.q0, "right") - 1, shown.pairs(), len(lengths))


def _checked_mask(mask: Mask | None) -> Mask:
    if mask is None:
        return Mask(causal=True)
    checks.instance("mask", mask, Mask)
    if is_derived(mask) or geometry.has_documents(mask) or mask.bands is not None:
        raise ValueError("mask holds within each sample, so it may only have causal, window, prefix and chunk")
    return mask


def pack_step(
    lengths: Integers,
    ranks: int,
    *,
    max_tokens_per_rank: int | None = None,
    mask: Mask | None = None,
    labels: int | None = None,
    gradients: str = "mean",
    groups: int = 1,
    group: int = 0,
    nodes: Integers | None = None,
) -> list[Pass]:
    """Pack the samples of an optimizer step into the fewest passes that fit, without padding.

    It is a pure function, so every rank that calls it gets the same passes. In each, short samples stay whole on one
    rank, and only long ones are cut.

    Args:
        lengths: The number of tokens in each sample of the step, over all ranks.
        ranks: How many ranks share a row.
        max_tokens_per_rank: The most that a rank may hold in a pass. Without it there is one pass.
        mask: What a token sees within its sample, such as a window. The default is `Mask(causal=True)`.
        labels: How many tokens of the step count in the loss. By default all but each sample's first.
        gradients: How your trainer reduces them over the ranks: `"mean"` or `"sum"`.
        groups: For a large job, into how many groups of `ranks` it is split. They get equal work, and equally many
            passes, some of which may be empty. `cpattn plan --lengths` tells the best number.
        group: The group whose passes to return.
        nodes: The node number of each of the group's ranks, as for `Layout.balanced`.

    Returns:
        The passes, to be run in order.

    Raises:
        ValueError: If a sample is too long for `ranks` ranks of `max_tokens_per_rank`.
    """
    tokens = checks.integers("lengths", lengths)
    if not len(tokens):
        raise ValueError("lengths must have the number of tokens of each sample, for at least one sample")
    if tokens.min() < 0:
        raise ValueError(f"each of lengths is a number of tokens, so it cannot be {tokens.min()}")
    limits.check("lengths", len(tokens), "documents")
    limits.check("lengths", sum(tokens.tolist()), "tokens")
    ranks = limits.check("ranks", checks.integer("ranks", ranks, least=1), "ranks")
    groups = checks.integer("groups", groups, least=1)
    limits.check("groups", groups * ranks, "ranks")
    if checks.integer("group", group, least=0) >= groups:
        raise ValueError(f"group must be below groups={groups}, got {group}")
    capacity = None
    if max_tokens_per_rank is not None:
        capacity = ranks * checks.integer("max_tokens_per_rank", max_tokens_per_rank, least=1)
    bins.refuse_too_long(tokens, ranks, max_tokens_per_rank)
    labels = int(np.maximum(tokens - 1, 0).sum()) if labels is None else checks.integer("labels", labels, least=0)
    averaged = groups * ranks if checks.one_of("gradients", gradients, ("mean", "sum")) == "mean" else 1
    within = _checked_mask(mask)

    work = pairs_by_document(within, tokens) + PAIRS_PER_TOKEN * tokens
    pass_of, group_of = bins.deal(tokens, work, groups, capacity)
    passes = []
    for number in range(pass_of.max() + 1):
        samples = np.flatnonzero((pass_of == number) & (group_of == group))
        row = in_one_row(within, tokens[samples])
        layout = Layout.balanced(int(tokens[samples].sum()), ranks, row, nodes=nodes)  # type: ignore[arg-type]
        passes.append(Pass(samples.tolist(), row, layout, averaged / max(labels, 1)))
    return passes
