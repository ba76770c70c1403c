"""A method that is overridden, but that the trainer no longer calls, would fail in silence."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_called(bases: Iterable[type], name: str) -> bool:
    """Whether another method of these classes names it."""
    methods = (inspect.unwrap(each) for base in bases for key, each in vars(base).items() if key != name)
    return any(name in _names_in(each.__code__) for each in methods if inspect.isfunction(each))


def refusal(trainer_class: type, name: str) -> NotImplementedError:
    return NotImplementedError(
        f"cpattn overrides {name}, which this {trainer_class.__name__} does not have or does not call, so the loss "
        "would come out wrong; upgrade cpattn, or install transformers 5.27 and TRL 1.20"
    )


def check(trainer: Any, mixin: type, names: Iterable[str]) -> None:
    bases = type(trainer).__mro__[type(trainer).__mro__.index(mixin) + 1 :]
    for name in names:
        if not hasattr(super(mixin, trainer), name) or not _is_called(bases, name):
            raise refusal(bases[0], name)
