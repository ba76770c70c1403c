"""The two functions that transformers calls: one for the mask, one for attention."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from ...functional import attention
from ...sequence.mask import Mask
from .keywords import refuse_unknown
from .masks import LazyMask
from .shard import KEYWORD, current_shard
from .whole import WholeCall
from .wrapping import Forward

# Both mean cpattn in a config. They tell which attention unsharded calls use, through copies and pickles too.
_OVER_EAGER, _OVER_SDPA = NAMES = ("cpattn", "cpattn_fused")


def _switch(config: Any, supports_sdpa: bool) -> None:
    """Other implementations than these two load their kernel by the config's name, so SDPA stands in for them."""
    former = config._attn_implementation
    if former not in NAMES:
        config._attn_implementation_internal = _OVER_SDPA if supports_sdpa and former != "eager" else _OVER_EAGER


@contextmanager
def switching(*models: Any) -> Iterator[None]:
    """Switch the models' text attention to cpattn. An error in the block switches it back."""
    configs = [(config, model) for model in models for config in (model.config, model.config.get_text_config())]
    before = [config._attn_implementation for config, _ in configs]
    try:
        for config, model in configs:
            _switch(config, model._supports_sdpa)
        yield
    except BaseException:
        for (config, _), implementation in zip(configs, before, strict=True):
            config._attn_implementation_internal = implementation
        raise


def _is_eager(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) != _OVER_SDPA


def _make_mask(**request: Any) -> Any:
    shard = current_shard()
    if shard is not None:
        return LazyMask(shard, request["mask_function"], request.get("attention_mask"))
    return (eager_mask if _is_eager(request.get("config")) else sdpa_mask)(**request)


def _unsharded_attention(module: nn.Module, mask: Tensor | None) -> Callable[..., Any] | None:
    """Each model's file has its own eager attention."""
    has_config = hasattr(module, "config")
    is_eager = _is_eager(module.config) if has_config else mask is not None and mask.dtype != torch.bool
    if not is_eager:
        return sdpa_attention_forward
    files = (sys.modules.get(cls.__module__) for cls in type(module).__mro__)
    return next(filter(None, (getattr(file, "eager_attention_forward", None) for file in files)), None)


def _options(
    shard: Any,
    /,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    deterministic: bool = False,
    **keywords: Any,
) -> dict[str, Any]:
    refuse_unknown(keywords, "its attention", getattr(shard, "for_others", frozenset()))
    options = {"scale": scaling, "dropout_p": dropout, "softcap": softcap, "sinks": s_aux}
    return options | ({"deterministic": True} if deterministic else {})


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor | None,
    *arguments: Any,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """From `[batch, heads, seq, dim]` to `[batch, seq, heads, dim]`."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if isinstance(attention_mask, LazyMask):
        options = _options(attention_mask.shard, *arguments, **keywords)
        return attention_mask.shard.attend(q, k, v, attention_mask.resolve(), **options), None
    shard = keywords.get(KEYWORD) or current_shard()
    if shard is not None and isinstance(vars(module).get("prepare_dynamic_mask"), Forward):  # it has made a bias
        return shard.attend(q, k, v, Mask(), bias=attention_mask, **_options(shard, *arguments, **keywords)), None
    if shard is not None and not isinstance(shard, WholeCall):
        if attention_mask is None and keywords.get("is_causal"):
            raise NotImplementedError(
                "a hook has removed the attention mask, as accelerate's own context parallelism does; "
                "set its cp_size to 1"
            )
        raise NotImplementedError("the model builds its own attention mask, which cpattn cannot split")

    own = _unsharded_attention(module, attention_mask)
    if own is not None:
        return own(module, query, key, value, attention_mask, *arguments, **keywords)
    return attention(q, k, v, bias=attention_mask, **_options(shard, *arguments, **keywords)), None


for _name in NAMES:
    AttentionInterface.register(_name, _attend)
    AttentionMaskInterface.register(_name, _make_mask)  # without this, padding would vanish silently
