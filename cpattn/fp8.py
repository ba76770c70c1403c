"""`fp8_autocast` and its recipes, and which of them is in force."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .distributed import comm
from .utils import checks, torch_state


@dataclass(frozen=True, kw_only=True)
class _Recipe:
    fp8_dpa: bool = False
    fp8_format: Any = "HYBRID"
    fp8_mha: bool = False

    def __post_init__(self) -> None:
        checks.flag("fp8_dpa", self.fp8_dpa)
        if checks.flag("fp8_mha", self.fp8_mha):
            raise NotImplementedError(
                "fp8_mha=True passes FP8 tensors between the layers, but cpattn's attention takes and returns "
                "ordinary ones; use fp8_dpa=True alone"
            )
        object.__setattr__(self, "fp8_format", getattr(self.fp8_format, "name", self.fp8_format))
        checks.one_of("fp8_format", self.fp8_format, ("HYBRID", "E4M3"))


@dataclass(frozen=True, kw_only=True)
class Float8CurrentScaling(_Recipe):
    """Each tensor is scaled by its own largest value over all ranks.

    Args:
        fp8_dpa: Whether attention runs in FP8. As in TransformerEngine, it must be asked for.
        fp8_format: `"HYBRID"`, which is E4M3 forward and E5M2 for gradients, or `"E4M3"` for both.
        fp8_mha: Must be False.
    """


@dataclass(frozen=True, kw_only=True)
class DelayedScaling(_Recipe):
    """Forward's tensors are scaled by the largest values of earlier calls, which `DotProductAttention` keeps.

    Args:
        fp8_dpa: As for `Float8CurrentScaling`.
        fp8_format: Likewise.
        fp8_mha: Likewise.
        margin: Leave room for values `2 ** margin` times as large.
        amax_history_len: How many calls to remember.
        amax_compute_algo: Scale by their `"max"`, or by the `"most_recent"`.
    """

    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("margin", self.margin, least=0)
        checks.integer("amax_history_len", self.amax_history_len, least=1)
        checks.one_of("amax_compute_algo", self.amax_compute_algo, ("max", "most_recent"))


class _Span(NamedTuple):
    """A finished `fp8_autocast`, as the sequence numbers of the autograd nodes that were made in it."""

    start: int
    stop: int
    recipe: _Recipe | None


class _Entered(NamedTuple):
    """The innermost `fp8_autocast` of a thread."""

    recipe: _Recipe | None
    backward_pass: int  # the one in which it was entered
    amax_group: Any = None


_THREAD = threading.local()
_OUTSIDE = _Entered(None, -1)
_SPANS: deque[_Span] = deque(maxlen=4096)


def is_recomputation() -> bool:
    return torch_state.backward_pass() != -1


@contextmanager
def fp8_autocast(
    enabled: bool = True, fp8_recipe: _Recipe | None = None, *, calibrating: bool = False, fp8_group: Any = None
) -> Iterator[None]:
    """Run `attention` and `DotProductAttention` in FP8. Their inputs and results keep their dtype.

    Args:
        enabled: False suspends an enclosing `fp8_autocast`.
        fp8_recipe: `DelayedScaling` or `Float8CurrentScaling`; by default `Float8CurrentScaling(fp8_dpa=True)`.
        calibrating: Must be False.
        fp8_group: A process group over which `DelayedScaling`'s history is the maximum, besides the
            context-parallel one. All its ranks must then run the same layers.

    Raises:
        NotImplementedError: If `calibrating` is set.
        TypeError: If the recipe is not one of cpattn's.
    """
    if checks.flag("calibrating", calibrating):
        raise NotImplementedError("cpattn does not calibrate: a call without a history uses its own scales; drop it")
    amax_group = None if fp8_group is None else comm.process_group(fp8_group)
    if fp8_recipe is None:
        fp8_recipe = _DEFAULT
    if not isinstance(fp8_recipe, _Recipe):
        raise TypeError(f"fp8_recipe must be cpattn.DelayedScaling or cpattn.Float8CurrentScaling, got {fp8_recipe!r}")
    recipe = fp8_recipe if checks.flag("enabled", enabled) and fp8_recipe.fp8_dpa else None
    outer = getattr(_THREAD, "entered", _OUTSIDE)
    _THREAD.entered = _Entered(recipe, torch_state.backward_pass(), amax_group)
    may_be_recomputed = not torch.compiler.is_compiling() and not is_recomputation()
    start = torch_state.next_node_number() if may_be_recomputed else 0
    try:
        yield
    finally:
        _THREAD.entered = outer
        stop = torch_state.next_node_number() if may_be_recomputed else 0
        if start < stop:
            _SPANS.append(_Span(start, stop, recipe))


def autocast(
    enabled: bool = True, calibrating: bool = False, recipe: _Recipe | None = None, amax_reduction_group: Any = None
) -> AbstractContextManager[None]:
    """`fp8_autocast`, under TransformerEngine's newer names.

    Args:
        enabled: False suspends an enclosing context.
        calibrating: Must be False.
        recipe: As `fp8_recipe`.
        amax_reduction_group: As `fp8_group`.
    """
    return fp8_autocast(enabled, recipe, calibrating=calibrating, fp8_group=amax_reduction_group)


def amax_group() -> Any:
    """The `fp8_group` of the innermost `fp8_autocast`."""
    return getattr(_THREAD, "entered", _OUTSIDE).amax_group


_DEFAULT = Float8CurrentScaling(fp8_dpa=True)


def current_recipe() -> _Recipe | None:
    """The recipe of this call, or of the call that it recomputes.

    Activation checkpointing recomputes in backward, after `fp8_autocast` has ended. The node that asks
    for the recomputation tells which one was in force.
    """
    entered = getattr(_THREAD, "entered", _OUTSIDE)
    if entered.backward_pass == torch_state.backward_pass():
        return entered.recipe
    number = torch_state.running_node_number()
    if number is None:
        return entered.recipe
    # Inner spans end first. One that has not ended is the entered one.
    return next((span.recipe for span in tuple(_SPANS) if span.start <= number < span.stop), entered.recipe)
