"""Operations that treat each token alone, recorded so that they can run later on any of the tokens.

Such an operation gives a token the same result whichever other tokens are there. Every tensor that has tokens is
`[batch, tokens, width]`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_ELEMENTWISE = """
    add sub mul div true_divide neg pow abs exp log sqrt rsqrt square tanh sigmoid silu gelu relu softplus
    clamp clamp_min clamp_max minimum maximum masked_fill where
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __rdiv__ __neg__ __pow__
"""
_CASTS = "to type_as float double half bfloat16 contiguous clone"


def _named(names: str) -> frozenset[Any]:
    homes = Tensor, torch, functional
    return frozenset(getattr(home, name) for home in homes for name in names.split() if hasattr(home, name))


_ELEMENTWISE_FUNCTIONS, _CAST_FUNCTIONS = _named(_ELEMENTWISE), _named(_CASTS)
_PRODUCTS, _NORMS = _named("linear matmul __matmul__"), _named("layer_norm rms_norm")


def is_cast(function: Any) -> bool:
    return function in _CAST_FUNCTIONS


def treats_tokens_alone(
    function: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any], has_tokens: Callable[[Any], bool]
) -> bool:
    if keywords.get("inplace") or "out" in keywords or not arguments:
        return False
    first, *others = *arguments, *keywords.values()
    if function in _ELEMENTWISE_FUNCTIONS:
        shared = (x for x in (first, *others) if isinstance(x, Tensor) and not has_tokens(x))
        finds_indices = function is torch.where and not others
        return not finds_indices and all(x.ndim <= 3 and x.shape[:-1].numel() == 1 for x in shared)
    if is_cast(function):
        return has_tokens(first)
    if not has_tokens(first) or any(map(has_tokens, others)) or not others:
        return False
    if function in _PRODUCTS:
        return isinstance(others[0], Tensor) and others[0].ndim == 2
    if function in _NORMS:
        return len(arguments) > 1 and len(arguments[1]) == 1  # over the last axis
    return function is functional.dropout


@dataclass(frozen=True, eq=False)
class Input:
    """A tensor that a formula reads: one with tokens, or one that all tokens share, such as a weight.

    A weight has the `checksum` that it had when it was recorded. A tensor with tokens is the backbone's result, or
    was computed from that by its `origin`.
    """

    has_tokens: bool
    checksum: Tensor | None = None
    origin: Origin | None = None

    def evaluate(self, values: Mapping[Input, Tensor]) -> Tensor:
        return values[self]


class Operation:
    """A call whose tensors are formulas. It runs under the autocast under which it was recorded."""

    def __init__(self, function: Any, arguments: list[Any], keywords: dict[str, Any], device_type: str) -> None:
        self._function = function
        self._arguments = arguments
        self._keywords = keywords
        self._autocast = device_type, torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)

    def evaluate(self, values: Mapping[Input, Tensor]) -> Tensor:
        def value(x: Any) -> Any:
            return x.evaluate(values) if isinstance(x, Formula) else x

        arguments, keywords = list(map(value, self._arguments)), {name: value(x) for name, x in self._keywords.items()}
        # A cast that autocast keeps from a pass without gradients would have none later.
        with torch.autocast(*self._autocast, cache_enabled=False):
            return self._function(*arguments, **keywords)


@dataclass(frozen=True, eq=False)
class Renamed:
    """A formula on other inputs, which may then stand beside its own in a larger one."""

    formula: Formula
    names: Mapping[Input, Input]

    def evaluate(self, values: Mapping[Input, Tensor]) -> Tensor:
        return self.formula.evaluate({old: values[new] for old, new in self.names.items()})


Formula = Input | Operation | Renamed


class Origin(NamedTuple):
    operation: Operation
    inputs: Mapping[Input, Tensor]


def detached(formula: Formula, inputs: Mapping[Input, Tensor]) -> tuple[Formula, dict[Input, Tensor]]:
    names = {each: replace(each) for each in inputs}
    renamed = names[formula] if isinstance(formula, Input) else Renamed(formula, names)
    return renamed, {names[each]: x.detach() for each, x in inputs.items()}


def evaluate(formula: Formula, inputs: Mapping[Input, Tensor], take: Callable[[Tensor], Tensor]) -> Tensor:
    """On other tokens than those of `inputs`: `take` gives them, for each input that has tokens."""
    return formula.evaluate({each: take(x) if each.has_tokens else x for each, x in inputs.items()})


def from_the_start(formula: Formula, inputs: Mapping[Input, Tensor], result: Tensor) -> Tensor:
    """On another result of the backbone."""

    def value(each: Input, x: Tensor) -> Tensor:
        found = result if each.origin is None else from_the_start(*each.origin, result)
        return found if x.requires_grad else found.detach()

    return formula.evaluate({each: value(each, x) if each.has_tokens else x for each, x in inputs.items()})
