"""The two ways in which plans and device tables are kept: in bounded caches, and on the objects in those."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any, TypeVar, cast

import torch

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

_MISSING: Any = object()
_CLEARERS: list[Callable[[], None]] = []


def cached(size: int) -> Callable[[Function], Function]:
    """Like `functools.lru_cache`, but `clear` empties it."""

    def decorate(function: Function) -> Function:
        wrapper = lru_cache(maxsize=size)(function)
        on_clear(wrapper.cache_clear)
        return cast(Function, wrapper)

    return decorate


def on_clear(clear_one: Callable[[], None]) -> None:
    """Have `clear` empty a cache of another kind."""
    _CLEARERS.append(clear_one)


def clear() -> None:
    for clear_one in _CLEARERS:
        clear_one()


@contextmanager
def lasting_tensors() -> Iterator[None]:
    """For making tensors that outlive the call. Inference mode and `torch.func` would tie them to this one."""
    with torch.inference_mode(False), torch._C._DisableFuncTorch():
        yield


class Derives:
    """An object that keeps what is derived from it, for as long as it lives itself."""

    def __getstate__(self) -> dict[str, Any]:
        """Without what is derived, which may lie on a device."""
        return {name: value for name, value in vars(self).items() if name != "_derived"}

    @cached_property
    def _derived(self) -> dict[Hashable, Any]:
        return {}

    def derive(self, key: Hashable, make: Callable[[], T]) -> T:
        """The result of `make`, which is called only the first time for each `key`."""
        found = self._derived.get(key, _MISSING)
        if found is _MISSING:
            found = self._derived[key] = make()
        return found
