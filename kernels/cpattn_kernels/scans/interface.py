"""What every local scan takes and gives.

For each head, a state `S` of `[key dim, value dim]` is read by `out = S^T q` after each token's update:

    gated delta rule    S = (I - beta k k^T) diag(exp(g)) S + beta k v^T
    Mamba-2             S = exp(g) S + k v^T

Both are linear in `S`. So a whole piece acts as `S_end = transition @ S_start + summary`, where the summary is the
state that it reaches from zero.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..indexing.ranges import Ints, expand, offsets
from ..runtime.caches import Derives
from ..runtime.uploads import upload


class Tokens(NamedTuple):
    """Pieces end to end, without padding."""

    q: Tensor  # `[tokens, key heads, key dim]`; the key heads divide the heads
    k: Tensor
    v: Tensor  # `[tokens, heads, value dim]`
    g: Tensor  # the logarithm of the decay: `[tokens, heads]`, or `[tokens, heads, key dim]`
    beta: Tensor | None  # `[tokens, heads]`; `None` for Mamba-2


class Pieces(Derives):
    """The lengths of runs of tokens that lie end to end, with their tables on a device."""

    def __init__(self, lengths: Ints, device: torch.device) -> None:
        self.lengths = lengths
        self.starts = offsets(lengths)[:-1]
        self.device = device


class Selection(Derives):
    """Some of the pieces, by their ascending indices."""

    def __init__(self, among: Pieces, which: Ints) -> None:
        self.among = among
        self.which = which

    def rows(self) -> Tensor:
        starts = self.among.starts[self.which]
        stops = starts + self.among.lengths[self.which]
        return self.derive("rows", lambda: upload(expand(starts, stops)[1], self.among.device))

    def pieces(self) -> Pieces:
        """These alone, laid end to end."""
        return self.derive("pieces", lambda: Pieces(self.among.lengths[self.which], self.among.device))

    def take(self, tokens: Tokens) -> Tokens:
        return Tokens._make(None if x is None else x.index_select(0, self.rows()) for x in tokens)


class Scan(Protocol):
    """One call's scan. It is differentiable, and its states are in fp32, or in fp64 for such inputs."""

    def __init__(self, tokens: Tokens, pieces: Pieces) -> None: ...

    def summaries(self, selection: Selection) -> Tensor:
        """`[pieces, heads, key dim, value dim]`"""

    def transitions(self, selection: Selection) -> Tensor:
        """`[pieces, heads, key dim, key dim]`; for Mamba-2 a factor, `[pieces, heads, 1, 1]`."""

    def outputs(self, initial: Tensor) -> Tensor:
        """`[tokens, heads, value dim]`, from each piece's initial state."""


class Walk:
    """Runs of items, taken side by side: step `t` has item `t` of each run that is long enough.

    The runs are ordered from the longest, so that those of a step are the first of the step before.

    Attributes:
        runs: The runs in that order.
        finished: Where each run lies in that order.
        items: All items, step after step.
        widths: The number of items in each step.
    """

    def __init__(self, starts: Ints, lengths: Ints) -> None:
        self.runs = np.argsort(-lengths, kind="stable")
        self.finished = self.runs.argsort()
        widths = len(lengths) - np.bincount(lengths, minlength=1).cumsum()[:-1]
        step, place = expand(np.zeros_like(widths), widths)
        self.items = starts[self.runs[place]] + step
        self.widths: list[int] = widths.tolist()
