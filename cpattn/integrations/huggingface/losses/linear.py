"""Keeping a head's linear layers such that they can be recorded, where another package has changed them.

ZeRO-3 replaces `linear` by an `autograd.Function`, which would get the whole tensor. Tensor parallelism wraps a
layer's input in a `DTensor`, inside which no one would notice that dropped padding is read.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from .. import internals, patches, zero
from ..wrapping import Forward
from .deferred import Deferred


def _linear(own: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(input, Deferred):
        return own(input, weight, bias)
    product = input.matmul(weight.t())
    return product if bias is None else product + bias.to(product.dtype)


class _WithWholeWeights(Forward):
    """Tensor parallelism would gather the logits. Here, as in TRL's head, the weights are gathered in their place."""

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = self.module.weight, self.module.bias
        return functional.linear(x, weight.full_tensor(), None if bias is None else bias.full_tensor())


class _WithWholeInput(Forward):
    def __call__(self, x: Tensor, *arguments: Any, **keywords: Any) -> Any:
        return self.__wrapped__(x[:, : x.shape[1]], *arguments, **keywords)  # reading makes a deferred one plain


def standing_in(model: Any) -> ExitStack:
    """Until the result is closed."""
    stack = ExitStack()
    if zero.is_from_deepspeed(patches.unpatched(functional.__name__, "linear")):
        stack.enter_context(patches.patched(functional.__name__, "linear", patches.in_this_thread(_linear)))
    styles = internals.split_styles(model)
    for name, layer in model.named_children() if styles else ():
        is_linear = type(layer).forward is nn.Linear.forward  # FSDP2 makes a subclass
        if is_linear and styles.get(name) == internals.GATHERS_ITS_RESULT:
            stack.enter_context(_WithWholeWeights(layer))
        elif name in styles:
            stack.enter_context(_WithWholeInput(layer))
    return stack
