"""Standing in front of a model's `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ...utils import checks


def pretrained_in(model: nn.Module) -> Any:
    """`model` may be a wrapper, such as PEFT's or DDP's."""
    checks.instance("model", model, nn.Module)
    inner = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"model must be a transformers PreTrainedModel, got {type(model).__name__}")
    return inner


class Forward:
    """Replaces a module's `forward`. Hooks would not do: wrappers such as PEFT's call `forward` past them."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._replaced = vars(module).get("forward")
        module.forward = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._replaced or MethodType(type(self.module).forward, self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        """`Trainer` and `generate` read it."""
        return inspect.signature(self.__wrapped__)
