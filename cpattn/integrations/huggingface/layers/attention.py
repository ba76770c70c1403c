"""The two functions that transformers calls: one for the mask, one for attention."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ....functional import attention
from ....sequence.mask import Mask
from .. import internals, quirks
from ..batch.masks import LazyMask
from ..batch.shard import KEYWORD, current_shard
from ..batch.whole import WholeCall
from ..checks.keywords import refuse_unknown
from .indexed.masks import SparseMask
from .latent import Latent, Unexpanded

# Both mean cpattn in a config. They tell which attention unsharded calls use, through copies and pickles too.
_OVER_EAGER, _OVER_SDPA = _NAMES = ("cpattn", "cpattn_fused")


def _switch(config: Any, supports_sdpa: bool) -> None:
    """Other implementations than these two load their kernel by the config's name, so SDPA stands in for them."""
    former = internals.attention_name(config)
    if former not in _NAMES:
        internals.set_attention_name(config, _OVER_SDPA if supports_sdpa and former != "eager" else _OVER_EAGER)


@contextmanager
def switching(*models: Any) -> Iterator[None]:
    """Switch the models' text attention to cpattn. An error in the block switches it back."""
    configs = [(config, model) for model in models for config in (model.config, model.config.get_text_config())]
    configs += [(config, model) for model in models for config in quirks.copied_configs(model)]
    before = [internals.attention_name(config) for config, _ in configs]
    try:
        for config, model in configs:
            _switch(config, internals.supports_sdpa(model))
        yield
    except BaseException:
        for (config, _), implementation in zip(configs, before, strict=True):
            internals.set_attention_name(config, implementation)
        raise


def is_switched(config: Any) -> bool:
    return internals.attention_name(config) in _NAMES


def _is_eager(config: Any) -> bool:
    return internals.attention_name(config) != _OVER_SDPA


def _make_mask(**request: Any) -> Any:
    shard = current_shard()
    if shard is not None:
        return LazyMask(shard, request["mask_function"], request.get("attention_mask"))
    return (internals.eager_mask if _is_eager(request.get("config")) else internals.sdpa_mask)(**request)


def _unsharded_attention(module: nn.Module, mask: Tensor | None) -> Callable[..., Any] | None:
    """Each model's file has its own eager attention."""
    has_config = hasattr(module, "config")
    is_eager = _is_eager(module.config) if has_config else mask is not None and mask.dtype != torch.bool
    if not is_eager:
        return internals.sdpa_attention
    files = (sys.modules.get(cls.__module__) for cls in type(module).__mro__)
    return next(filter(None, (getattr(file, internals.EAGER_ATTENTION, None) for file in files)), None)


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
    if deterministic and not torch.are_deterministic_algorithms_enabled():
        raise ValueError("cpattn takes no deterministic=True; call torch.use_deterministic_algorithms(True) instead")
    options = {"scale": scaling, "dropout_p": dropout, "sinks": s_aux}
    return options if softcap is None else options | {"softcap": softcap}


def _sharded(q: Tensor, key: Any, value: Any, mask: LazyMask, *arguments: Any, **keywords: Any) -> Tensor:
    keywords = {name: x for name, x in keywords.items() if x is not mask}  # the indices that it stands for
    options = _options(mask.shard, *arguments, **keywords)
    keys: Latent | tuple[Tensor, Tensor]
    if isinstance(key, Unexpanded) and value is key:
        keys = key.parts
    else:
        k = key.transpose(1, 2)
        keys = k, k if value is key else value.transpose(1, 2)
    if isinstance(mask, SparseMask):
        if "softcap" in options:
            raise NotImplementedError("the model caps the scores of its sparse attention, which cpattn does not")
        return mask.attend(q, keys, **options)
    if isinstance(keys, Latent):
        return mask.shard.attend_to_latent(q, keys, mask.resolve(), **options)
    return mask.shard.attend(q, *keys, mask.resolve(), **options)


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
    if isinstance(attention_mask, LazyMask):
        return _sharded(query.transpose(1, 2), key, value, attention_mask, *arguments, **keywords), None
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    shard = keywords.get(KEYWORD) or current_shard()
    if shard is not None and quirks.has_made_bias(module):
        return shard.attend(q, k, v, Mask(), bias=attention_mask, **_options(shard, *arguments, **keywords)), None
    if shard is not None and not isinstance(shard, WholeCall):
        if attention_mask is None and keywords.get("is_causal"):
            raise NotImplementedError(
                "a hook has removed the attention mask, as accelerate's own context parallelism does; "
                "set its cp_size to 1"
            )
        raise NotImplementedError("the model builds its own attention mask, which cpattn cannot split")

    if attention_mask is None and keywords.get("block_indices") is not None:
        raise ValueError("the model has the config of one that cpattn shards; call huggingface.parallelize on it too")
    own = _unsharded_attention(module, attention_mask)
    if own is not None:
        return own(module, query, key, value, attention_mask, *arguments, **keywords)
    return attention(q, k, v, bias=attention_mask, **_options(shard, *arguments, **keywords)), None


for _name in _NAMES:
    AttentionInterface.register(_name, _attend)
    AttentionMaskInterface.register(_name, _make_mask)  # without this, padding would vanish silently
