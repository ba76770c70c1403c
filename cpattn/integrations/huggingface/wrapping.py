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


def replaced(results: Any, **changes: Any) -> Any:
    """A `ModelOutput` with other values. A field that becomes `None` is left out."""
    return type(results)(**{name: x for name, x in {**results, **changes}.items() if x is not None})


class Forward:
    """Replaces a module's `forward`, or another method. Hooks would not do: PEFT calls `forward` past them."""

    _method = "forward"

    def __init__(self, module: Any, method: str = "forward") -> None:
        self.module = module
        self._method = method
        self._replaced = vars(module).get(method)
        setattr(module, method, self)

    def remove(self) -> None:
        delattr(self.module, self._method)
        if self._replaced is not None:
            setattr(self.module, self._method, self._replaced)

    def __enter__(self) -> None:
        """It stands in only until the block ends."""

    def __exit__(self, *error: object) -> None:
        self.remove()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._replaced or MethodType(getattr(type(self.module), self._method), self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        """`Trainer` and `generate` read it."""
        return inspect.signature(self.__wrapped__)

    def takes_any_keyword(self) -> bool:
        return any(each.kind is each.VAR_KEYWORD for each in self.__signature__.parameters.values())

    def by_name(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        return dict(**self.__signature__.bind_partial(*arguments).arguments, **keywords) if arguments else keywords
