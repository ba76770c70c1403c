"""Registering cpattn's operators with PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def host_operator(name: str, schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Registers `cpattn::name`, which decides on the host what to launch.

    A CUDA graph would replay the launches of the first batch's documents on every later batch. So the tag has
    Inductor end its graph before the operator, and begin another after it.
    """
    return torch.library.custom_op(
        f"cpattn::{name}", mutates_args=(), schema=schema, tags=(torch.Tag.cudagraph_unsafe,)
    )
