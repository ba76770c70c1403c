"""Where a step's new tokens lie in the one packed row of `q`, `k` and `v`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import Ints, offsets

from ..distributed.sharding import Sharding
from .pages import Step


class Arriving(NamedTuple):
    starts: Ints  # of each sequence, in the whole row
    sharding: Sharding | None  # `None` if every rank has the whole row


class TokenRows(NamedTuple):
    """The plain case of decoding: every rank has the whole row, and each sequence at most one token in it."""

    is_packed: bool  # whether the sequences that get no token are left out, rather than padded

    def spelt_out(self, step: Step) -> Arriving:
        return Arriving(offsets(step.new)[:-1] if self.is_packed else np.arange(len(step.new)), None)
