"""Freeing the default group at a safe time, so that a job on gloo ends cleanly.

After a collective, a thread of gloo needs the GIL to let go of its tensors, and may be late in asking for it. If the
interpreter is shutting down by then, the process aborts. If DDP frees the group, it waits for that thread while it
holds the GIL, forever. The group's own Python object waits without the GIL. So it goes after DDP, and before shutdown.
"""

from __future__ import annotations

import atexit
import importlib
from typing import Any

import torch.distributed as dist

_KEPT_UNTIL_EXIT: list[Any] = []
atexit.register(_KEPT_UNTIL_EXIT.clear)

# That module binds the default group for good when it is imported, as the first `Mask` or optimizer would have it.
if dist.is_available() and not dist.is_initialized():
    importlib.import_module("torch.distributed.nn.functional")


def keep_default_group() -> None:
    """Until Python's exit handlers run, or this is called for a later one."""
    if dist.is_available() and dist.is_initialized():
        _KEPT_UNTIL_EXIT[:] = [dist.group.WORLD]
