"""Replacing a function in a model's file, for only as long as one of our calls needs that.

Other threads and other models of that file may call the function meanwhile. So a stand-in passes every call that is
not ours on to the function that it replaces.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_users: Counter[tuple[str, str]] = Counter()  # by file and name
_lock = threading.RLock()  # a patch may also end when garbage is collected, which can happen inside the lock


class StandIn:
    def __init__(self, own: Callable[..., Any]) -> None:
        self.__wrapped__ = own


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
