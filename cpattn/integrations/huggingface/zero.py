"""All that is special to DeepSpeed's ZeRO, with its private names.

Under stage 3 a weight is empty, but for the call of its module and that call's backward pass:

    forward     gather the weights --> marker --> the module --> release them --> marker
    backward    release them <-------- marker <-- the module <-- gather them <--- marker

A marker is an `autograd.Function` that returns its tensor detached. If a release renames what is named here, deferred
logits are gathered, which is exact, with a warning.

Under every stage, gradients fill their buckets in the order in which they arrive. So all ranks of the job must run
the same modules in the same order.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ...utils.torch_state import forward_pre_hooks

_CODE_OF_MARKERS = "deepspeed.runtime.zero.parameter_offload", "forward"
_MARKERS = "PreBackwardFunctionForModuleBackward", "PostBackwardFunctionModuleBackward"
_BETWEEN_CALLER_AND_US = "cpattn.", "torch."


def is_partitioned(module: nn.Module) -> bool:
    """Whether stage 3 holds its weights."""
    return hasattr(next(module.parameters(), None), "ds_id")


def shape_of(weight: Tensor) -> tuple[int, ...]:
    return getattr(weight, "ds_shape", weight.shape)


def weights_of(module: nn.Module) -> dict[str, nn.Parameter]:
    """To read one as an attribute would gather it, which all ranks must then do."""
    return dict(module.named_parameters(recurse=False))


def is_from_deepspeed(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("deepspeed.")


def is_marker(node: Any) -> bool:
    return type(node).__name__ in _MARKERS


def is_called_by_marker() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_BETWEEN_CALLER_AND_US):
        frame = frame.f_back
    return frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) == _CODE_OF_MARKERS


def forget_order(module: nn.Module) -> None:
    """Stage 3 records the modules of its first call, and from then on prefetches their weights in that order."""
    for hook in filter(is_from_deepspeed, forward_pre_hooks(module)):
        owner = inspect.getclosurevars(inspect.unwrap(hook)).nonlocals.get("self")
        coordinator = getattr(owner, "param_coordinator", None)
        if coordinator is not None and not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()


def clash(config: Mapping[str, Any]) -> str | None:
    """The part of a DeepSpeed config that cpattn does not work with."""
    if config.get("sequence_parallel_size", 1) > 1 or config.get("tensor_parallel", {}).get("autotp_size", 1) > 1:
        return "DeepSpeed's own sequence or tensor parallelism; remove that from its config"
    if config.get("expert_parallel", {}).get("enabled"):
        return "DeepSpeed's expert parallelism; remove expert_parallel from its config"
    if config.get("compile", {}).get("deepcompile"):
        return "DeepCompile, which moves the weights' transfers into its graphs; remove that from DeepSpeed's config"
    return None
