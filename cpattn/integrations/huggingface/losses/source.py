"""The way from a deferred tensor's formula to its values for the whole batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Bools
from cpattn_kernels.runtime.uploads import upload

from ..batch.placement import Placement
from . import formula
from .formula import Formula, Input

READ_AT_ONCE = "pass skip_logits=False to the model, which then computes the logits at once"


@dataclass
class Source:
    """What the deferred tensors that stem from one result of the backbone share.

    Attributes:
        kept: `[batch, seq]`: the tokens that went through the backbone.
        is_flat: Whether the result has the batch's rows end to end, as router logits do.
        width: Results up to this wide are computed at once.
        copies_weights: Whether a formula needs its own copy of a weight, since FSDP or ZeRO frees the gathered one.
        misses_padding: Whether the results of dropped padding were read during the model's call.
        with_padding: After that call, it gives the backbone's result again, for the whole batch and its padding.
    """

    placement: Placement
    kept: Bools
    is_flat: bool
    width: int
    copies_weights: bool
    was_gathered: bool = False
    misses_padding: bool = False
    with_padding: Callable[[], Tensor] | None = None

    @property
    def leading(self) -> tuple[int, ...]:
        """The whole tensor's shape, without its last axis."""
        return (self.kept.size,) if self.is_flat else self.kept.shape

    def gather(self, x: Tensor) -> Tensor:
        if self.is_flat:
            return self.placement.gather(x.unflatten(0, self.placement.held_shape)).flatten(0, 1)
        return self.placement.gather(x)

    def evaluate(self, of: Formula, inputs: Mapping[Input, Tensor]) -> Tensor:
        """It is differentiable, and all ranks must call it."""
        if self.placement.is_partial:  # the weights must get no gradient from the tokens of other passes
            return self.gather(of.evaluate(inputs))
        return formula.evaluate(of, inputs, self.gather)

    def completed(self, x: Tensor) -> Tensor:
        """With the results of earlier passes."""
        if not self.placement.is_partial:
            return x
        return self.placement.completed(x.view(*self.kept.shape, -1)).view(x.shape)

    def spares_padding(self, index: Any) -> bool:
        """Whether `index` picks single tokens, as a classifier does, where padding was dropped but none is picked."""
        if not self.placement.drops_padding or self.is_flat or not isinstance(index, tuple) or len(index) != 2:
            return False
        if not all(type(each) is int or (type(each) is Tensor and each.dtype == torch.int64) for each in index):
            return False
        is_kept = upload(self.kept, self.placement.device)[index].all()
        return all(self.placement.share("the tokens that they pick", bool(is_kept)))

    def padded(self, x: Tensor, of: Formula, inputs: Mapping[Input, Tensor], is_direct: bool) -> Tensor:
        """`x` is the value of that formula. The result has the unsharded model's values at dropped padding too.

        `is_direct` tells that the formula gives the gradient of `x` as well.
        """
        if not self.placement.drops_padding:
            return x
        if self.with_padding is None:
            self.misses_padding = True
            return x
        if not is_direct:
            raise RuntimeError(f"an autograd.Function has taken logits whose padding was dropped; {READ_AT_ONCE}")
        is_kept = upload(self.kept, x.device).view(*self.leading, 1)
        return x.where(is_kept, formula.from_the_start(of, inputs, self.with_padding()))
