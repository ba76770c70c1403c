"""Runs the Hopper kernels' own source on a CPU. Gluon has no interpreter.

Each partition of warps is a thread, and barriers have real phases. Every access to shared memory must be
ordered after the last one that conflicts with it, by barriers and not by luck. So a buffer released too
early, or a missing fence, fails under any schedule. Register layouts and speed are not modelled.
"""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

from cpattn_kernels.backends.hopper import Hopper
from cpattn_kernels.runtime import caches, gpu

from . import language
from .block import Deadlock
from .memory import Race

__all__ = ["Deadlock", "Race", "on_hopper"]


@contextmanager
def on_hopper(multiprocessors=3, checked=False):
    """In Triton's interpreter: CPU tensors look like an H100's, and `hopper` runs on the model."""
    assert sys.modules.setdefault("cpattn_kernels.hopper.gluon", language) is language
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(gpu, "capability", lambda device: gpu.HOPPER))
        stack.enter_context(mock.patch.object(gpu, "multiprocessors", lambda device: multiprocessors))
        stack.enter_context(mock.patch.object(Hopper, "needs_check", checked))
        caches.clear()
        stack.callback(caches.clear)
        yield
