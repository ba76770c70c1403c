"""What a model that an earlier release prepared, and that was pickled whole, still refers to."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, NamedTuple

from . import head, model
from .batch import Sealed
from .wrapping import Forward


def _open_batch(module: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """The hook of c63dde9's `enable`. It puts today's wrapper in place, which comes too late for the running call."""
    sealed = keywords.get("attention_mask")
    if isinstance(module.forward, model.OpensBatch) or not isinstance(sealed, Sealed):
        return None
    wrapper, stack = model.OpensBatch(module), ExitStack()
    wrapper.check(sealed.shard, keywords)
    stack.enter_context(wrapper.running_on(sealed.shard, keywords["position_ids"]))
    stack.enter_context(module.register_forward_hook(lambda *_: stack.close(), always_call=True))
    return arguments, keywords | {"attention_mask": sealed.mask}


class Form(NamedTuple):
    """What 53f05df had found out about a head. Nothing reads it."""

    vocabulary: int
    scale: float
    softcap: float | None
    heeds_shift_labels: bool


class _ScoresLabels(Forward):
    """53f05df's wrapper of the output layer."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*arguments, **keywords)


def register() -> None:
    vars(model).update(_open_batch=_open_batch, _OpensBatch=model.OpensBatch)
    vars(head).update(Form=Form, _ScoresLabels=_ScoresLabels)
