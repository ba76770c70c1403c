"""Standing in for a Python function, whatever names and objects refer to it.

Setting an attribute of its module would miss `from module import function`, `self.attend = function` and
`torch.compile(function)`. So the function object stays, and gets code that calls the stand-in.
"""

from __future__ import annotations

import copy
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from inspect import Parameter
from operator import attrgetter
from types import CodeType, FunctionType, ModuleType
from typing import Any

# It gets a copy of the function that it replaces, and returns what to call in its place. That gets every argument,
# defaults included, and by keyword only those that have no place.
MakeStandIn = Callable[[Callable[..., Any]], Callable[..., Any]]

_SOURCE = """
def outer({cells}):
    def front{signature}:
        {declaration}
        return {stand_in}({arguments})
    return front
"""
_PASSED_ON: dict[Any, str] = {
    Parameter.VAR_POSITIONAL: "*{0}",
    Parameter.KEYWORD_ONLY: "{0}={0}",
    Parameter.VAR_KEYWORD: "**{0}",
}


def _front_of(function: FunctionType, stand_in: str) -> CodeType:
    """Code with the function's own parameters, which the compiler remembers, and free variables, which Python wants."""
    parameters = [Parameter(each.name, each.kind) for each in inspect.signature(function).parameters.values()]
    cells = function.__code__.co_freevars
    source = _SOURCE.format(
        cells=", ".join(cells),
        signature=inspect.Signature(parameters),
        declaration=f"nonlocal {', '.join(cells)}" if cells else "pass",
        stand_in=stand_in,
        arguments=", ".join(_PASSED_ON.get(each.kind, "{0}").format(each.name) for each in parameters),
    )
    names: dict[str, Any] = {}
    exec(compile(source, f"<cpattn's stand-in for {function.__qualname__}>", "exec"), names)
    return names["outer"](*cells).__code__.replace(co_name=function.__name__)


class _Replacement:
    def __init__(self, function: FunctionType, make_stand_in: MakeStandIn) -> None:
        self._function = function
        self._own = FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        )
        self._own.__kwdefaults__ = function.__kwdefaults__
        name = f"_cpattn_stand_in_for_{function.__name__}"
        function.__globals__[name] = make_stand_in(self._own)  # it stays, for a call that another thread has begun
        self.front = _front_of(function, name)

    def apply(self) -> None:
        vars(self._function)["__wrapped__"] = self._own  # for those who read its source, as TorchScript does
        self._function.__code__ = self.front

    def undo(self) -> None:
        self._function.__code__ = self._own.__code__
        vars(self._function).pop("__wrapped__", None)


class StandIns:
    """They are in place while some holder lives, also in modules that are imported meanwhile.

    Other threads may call the functions at that time, so a stand-in passes on every call that is not ours.

    Args:
        by_module: By a module's name and then a function's, what makes its stand-in. Missing ones are left out.
        on_new_code: It gets the code that a function is about to run for the first time.
    """

    def __init__(
        self, by_module: Mapping[str, Mapping[str, MakeStandIn]], on_new_code: Callable[[CodeType], None] | None = None
    ) -> None:
        self._by_module = by_module
        self._on_new_code = on_new_code
        self._replacements: dict[FunctionType, _Replacement] = {}  # kept, since new code would be compiled anew
        self._holders = 0
        self._lock = threading.RLock()  # a holder may also end when garbage is collected, inside the lock

    def keep_for(self, holder: object) -> None:
        with self._lock:
            self._holders += 1
            if self not in sys.meta_path:
                sys.meta_path.insert(0, self)
            for name in self._by_module:
                if sys.modules.get(name) is not None:
                    self._replace_in(name, sys.modules[name])
        weakref.finalize(holder, self._release)

    def _release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                # A new list, since an import may be walking through the old one.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                for replacement in self._replacements.values():
                    replacement.undo()

    def _replace_in(self, module_name: str, module: ModuleType) -> None:
        for name, make_stand_in in self._by_module[module_name].items():
            if not hasattr(module, name.partition(".")[0]):
                continue
            found = attrgetter(name)(module)
            function = inspect.unwrap(getattr(found, "__func__", found), stop=self._replacements.__contains__)
            if not isinstance(function, FunctionType):
                raise NotImplementedError(
                    f"{module_name}.{name} has been replaced by {found!r}, whose calls cpattn cannot see; restore it"
                )
            if function not in self._replacements:
                self._replacements[function] = _Replacement(function, make_stand_in)
                if self._on_new_code is not None:
                    self._on_new_code(self._replacements[function].front)
            self._replacements[function].apply()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Python asks this on an import. A model may import flash-attn as late as in its first forward pass."""
        if name not in self._by_module:
            return None
        found = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, found), None)
        if spec is None or spec.loader is None:
            return spec
        loader = spec.loader

        def exec_module(module: ModuleType) -> None:
            loader.exec_module(module)
            with self._lock:
                if self._holders:
                    self._replace_in(name, module)

        spec.loader = copy.copy(loader)
        spec.loader.exec_module = exec_module
        return spec
