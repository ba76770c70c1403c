"""What a model that an earlier release prepared, and that was pickled whole, still refers to."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, NamedTuple

from ... import moved
from .enabled import model
from .enabled.batch import Sealed
from .wrapping import Forward

# Within this package. `cpattn/moved.py` explains the table.
_NOW_AT = {
    "backbone:GathersInput": "quirks:GathersInput",
    "backbone:GathersKeyBias": "quirks:GathersKeyBias",
    "backbone:ShardsTokens": "parallelized.backbone:ShardsTokens",
    "batch:Sealed": "enabled.batch:Sealed",
    "batch:Shard": "batch.shard:Shard",
    "head:Form": "released:Form",
    "head:_ScoresLabels": "released:_ScoresLabels",
    "masks": "batch.masks",
    "model:_OpensBatch": "enabled.model:OpensBatch",
    "model:_open_batch": "released:_open_batch",
    "parallel": "parallelized.model",
    "positions": "quirks",
    "shard": "batch.shard",
    "structure": "batch.structure",
}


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
    moved.register({f"{__package__}.{old}": f"{__package__}.{new}" for old, new in _NOW_AT.items()})
