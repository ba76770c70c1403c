"""Replacing a function in a model's file, for only as long as one of our calls needs that.

Other threads and other models of that file may call the function meanwhile. So a stand-in passes every call that is
not ours on to the function that it replaces.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

_users: Counter[tuple[str, str]] = Counter()  # by file and name
_lock = threading.RLock()  # a patch may also end when garbage is collected, which can happen inside the lock


class StandIn:
    def __init__(self, own: Callable[..., Any]) -> None:
        self.__wrapped__ = own


class _InThisThread(StandIn):
    def __init__(self, ours: Callable[..., Any], own: Callable[..., Any]) -> None:
        super().__init__(own)
        self._ours, self._thread = ours, threading.get_ident()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if threading.get_ident() != self._thread:
            return self.__wrapped__(*arguments, **keywords)
        return self._ours(self.__wrapped__, *arguments, **keywords)


def in_this_thread(ours: Callable[..., Any]) -> Callable[[Any], StandIn]:
    """What makes a stand-in. `ours` gets the function that it replaces, and then the call's arguments."""
    return partial(_InThisThread, ours)


StandIns = Mapping[str, Callable[[Any], StandIn]]  # by a function's name, what makes its stand-in from it


def unpatched(file: str, name: str) -> Any:
    function = getattr(sys.modules[file], name)
    return function.__wrapped__ if isinstance(function, StandIn) else function


@contextmanager
def patched(file: str, name: str, make_stand_in: Callable[[Any], StandIn]) -> Iterator[None]:
    """`file` is the name of a Python module. Blocks may overlap in any order, and the last one to end restores it."""
    module = sys.modules[file]
    with _lock:
        _users[file, name] += 1
        if not isinstance(getattr(module, name), StandIn):
            setattr(module, name, make_stand_in(getattr(module, name)))
    try:
        yield
    finally:
        with _lock:
            _users[file, name] -= 1
            if not _users[file, name]:
                setattr(module, name, unpatched(file, name))


def files_with(model: nn.Module, names: Iterable[str]) -> list[str]:
    """The Python modules that define the model's layers, and have one of these functions."""
    files = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
    return sorted(file for file in files & sys.modules.keys() if set(names) & vars(sys.modules[file]).keys())


def standing_in(files: list[str], stand_ins: StandIns) -> ExitStack:
    """The stand-ins are in place until the result is closed."""
    stack = ExitStack()
    for file in files:
        for name, make_stand_in in stand_ins.items():
            if name in vars(sys.modules[file]):
                stack.enter_context(patched(file, name, make_stand_in))
    return stack


def stand_in_for(shard: object, files: list[str], stand_ins: StandIns) -> None:
    """For as long as the shard lives. A checkpointed layer holds it until it has run again."""
    if files:
        weakref.finalize(shard, standing_in(files, stand_ins).close)
