"""Taking a call of another package's Python function by the names of its parameters, which outlast their order."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..utils import torch_state
from .scope import LEAVE_ALONE, Scope, Translation, call_within, current


class Arguments:
    """Those of a call, by name. Each must be taken, or else have its default."""

    def __init__(self, function: str, given: dict[str, Any], defaults: Mapping[str, Any]) -> None:
        self.function = function
        self._given = given
        self._defaults = defaults

    def has(self, name: str) -> bool:
        """Whether this version of the function has that parameter."""
        return name in self._given

    def take(self, name: str, otherwise: Any = None) -> Any:
        return self._given.pop(name, otherwise)

    def refuse_the_rest(self, but_hints: tuple[str, ...]) -> None:
        """A hint only tunes the other package's kernel."""
        for name, value in self._given.items():
            default = self._defaults.get(name)
            is_default = value is default or (isinstance(value, (int, float)) and value == default)
            if not is_default and name not in but_hints:
                raise ValueError(
                    f"inside context_parallel, {self.function} does not take {name}; drop it, or call "
                    f"cpattn.attention, which has sinks, softcap, alibi_slopes and bias. {LEAVE_ALONE}"
                )


def stand_in(translation: Translation, own: Callable[..., Any]) -> Callable[..., Any]:
    """For a Python function that torch shows to no mode. `translation` gets the scope and the `Arguments`."""
    function, parameters = own.__name__, inspect.signature(own).parameters.values()
    names = tuple(each.name for each in parameters)
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    def translate(scope: Scope, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given = {**dict(zip(names, arguments, strict=False)), **keywords}
        return translation(scope, Arguments(function, given, defaults))

    def standing_in(*arguments: Any, **keywords: Any) -> Any:
        scope = current()
        if scope is None:
            return own(*arguments, **keywords)
        if torch.compiler.is_compiling():
            return scope.run(translate, arguments, keywords)
        return run_eagerly(None, scope.run, translate, arguments, keywords)  # our own operators need no mode

    # Where the graph breaks at this call, all of it runs eagerly.
    run_eagerly = torch_state.untraced(call_within)
    torch_state.compile_only_with_caller(standing_in.__code__)
    return standing_in
