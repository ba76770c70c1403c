"""Try a kernel before its first use. If it fails, warn, so that the caller can fall back to another."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch

from .uploads import refuse_if_capturing

# Runs a kernel on a small input. It returns how the results are wrong, or `None` if they are right.
Check = Callable[[], str | None]


def failure_of(check: Check) -> str | None:
    """An error counts as a failure: a kernel can fail in any way, for want of a C compiler, for example."""
    try:
        return check()
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernel
    except Exception as error:
        return f"it raised {type(error).__name__}: {error}"


def reason_to_drop(kernel: str, device: torch.device, check: Check) -> str | None:
    """Why the kernel with this description must not be used, or `None` if it has passed. Callers cache the answer."""
    refuse_if_capturing(device)
    failure = failure_of(check)
    if failure is None:
        return None
    reason = f"it failed its check against the reference on {device}: {failure}"
    warnings.warn(f"cpattn dropped {kernel}: {reason}", RuntimeWarning, stacklevel=2)
    return reason
