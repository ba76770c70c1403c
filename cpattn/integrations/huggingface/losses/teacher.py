"""A teacher's logits, kept as a formula from its call to the student's."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ....distributed import exchange
from ..batch.placement import Placement
from .formula import Formula, Input
from .source import Source


class OwnLogits(NamedTuple):
    """Those of this rank's tokens."""

    formula: Formula
    inputs: dict[Input, Tensor]


class Teacher:
    """`logits` are those of the whole batch. With `is_deferred`, each rank has the inputs for its own tokens."""

    def __init__(self, logits: Any, is_deferred: bool) -> None:
        self.vocabulary: int = logits.shape[2]
        self._source: Source | None = logits.source if is_deferred else None
        if is_deferred:
            self._logits = OwnLogits(logits.formula, logits.inputs)
        else:
            name = Input(has_tokens=True)
            self._logits = OwnLogits(name, {name: logits[:, : logits.shape[1]]})  # reading makes a deferred one plain

    def whole(self) -> Tensor:
        formula, inputs = self._logits
        return formula.evaluate(inputs) if self._source is None else self._source.evaluate(formula, inputs)

    def at(self, placement: Placement) -> OwnLogits:
        """For the student's tokens on this rank. Two models may drop different padding, or have different groups."""
        source = self._source
        if source is not None:
            own = source.placement
            is_alike = own.held_shape == placement.held_shape and np.array_equal(own.sources, placement.sources)
            is_alike &= own.sharding.layout == placement.sharding.layout
            if all(exchange.share(placement.cp, "where the teacher's tokens are", is_alike, placement.device)):
                return self._logits

        def moved(x: Tensor) -> Tensor:
            return placement.take(x if source is None else source.gather(x))

        formula, inputs = self._logits
        return OwnLogits(formula, {name: moved(x) if name.has_tokens else x for name, x in inputs.items()})
