"""A process for work that may hang or poison a device. No exception reports a hung GPU, but a time limit does."""

from __future__ import annotations

import multiprocessing
import os
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

T = TypeVar("T")
_CONTEXT = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
_SECONDS_TO_END = 30


class Raised(Exception):
    """The work raised an exception."""


class Lost(Exception):
    """The work hung, or ended its process."""


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _serve(pipe: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((function(*arguments), None))
        except Exception as error:
            pipe.send((None, f"it raised {type(error).__name__}: {error}"))


class Child:
    """After any failure the next call gets a new process, since an error on a GPU outlasts its kernel."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._process: Any = None

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def _start(self) -> None:
        self._pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join(_SECONDS_TO_END)
            self._pipe.close()
            self._process = None

    def _reply(self) -> Any:
        if not self._pipe.poll(self._timeout):
            raise Lost(f"it gave no result in {self._timeout:g} s")
        try:
            result, failure = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(_SECONDS_TO_END)
            raise Lost(f"its process ended with status {self._process.exitcode}") from None
        if failure is not None:
            raise Raised(failure)
        return result

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._process is None:
            self._start()
        self._pipe.send((function, arguments))
        try:
            return self._reply()
        except (Raised, Lost):
            self._stop()
            raise
