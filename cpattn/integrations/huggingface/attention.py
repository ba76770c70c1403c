"""The two functions that transformers calls: one for the mask, one for attention."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import sdpa_mask

from ...functional import attention
from .batch import KEYWORD, Shard

_HARMLESS = ("position_ids", "cache_position", "labels", "shift_labels", "num_items_in_batch", "token_type_ids")


def _edges(function: Callable[..., Any]) -> dict[str, Any]:
    """The keywords of `Mask` that a mask function stands for. Some models state their window nowhere else."""
    maker = function.__qualname__.split(".")[0]
    held = inspect.getclosurevars(function).nonlocals
    if maker == "and_masks":
        return {name: value for part in held["mask_functions"] for name, value in _edges(part).items()}
    if maker in ("causal_mask_function", "bidirectional_mask_function"):
        return {"causal": maker == "causal_mask_function"}
    if maker == "sliding_window_overlay":
        return {"window": (held["sliding_window"] - 1, -1)}
    if maker == "sliding_window_bidirectional_overlay":
        return {"window": (held["sliding_window"],) * 2}
    if maker == "chunked_overlay":
        return {"chunk": held["chunk_size"]}
    raise NotImplementedError(f"the model's mask uses {maker}, which cpattn cannot read in global positions")


class LazyMask:
    """What the model asked for, in place of a mask of this rank's tokens."""

    def __init__(self, **request: Any) -> None:
        self._request = request
        self.shard = getattr(request.get("attention_mask"), KEYWORD, None)

    @cached_property
    def edges(self) -> dict[str, Any]:
        return _edges(self._request["mask_function"])

    @cached_property
    def dense(self) -> Tensor | None:
        return sdpa_mask(**self._request | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


def find_shard(attention_mask: Any, keywords: dict[str, Any]) -> Shard | None:
    """Most models pass their keywords on to attention. For the others the shard rides on the padding mask."""
    return keywords.get(KEYWORD) or getattr(attention_mask, "shard", None)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """From `[batch, heads, seq, dim]` to `[batch, seq, heads, dim]`."""
    if unknown := [name for name, x in keywords.items() if isinstance(x, Tensor) and name not in _HARMLESS]:
        raise NotImplementedError(f"the model passes {unknown[0]} to its attention, which cpattn does not know")
    if keywords.get("output_attentions"):
        raise NotImplementedError("cpattn never builds the attention weights; unset output_attentions")
    shard = find_shard(attention_mask, keywords)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    options: dict[str, Any] = {"scale": scaling, "dropout_p": dropout, "softcap": softcap, "sinks": s_aux}
    if shard is not None and isinstance(attention_mask, LazyMask):
        options |= {"mask": shard.mask(**attention_mask.edges), "sharding": shard.sharding}
    elif shard is not None or attention_mask is None:
        raise NotImplementedError("the model builds its own attention mask, which cpattn cannot split")
    else:  # a call without `shard_batch`, as in `generate`
        dense = attention_mask.dense if isinstance(attention_mask, LazyMask) else attention_mask
        options["visible" if dense is None or dense.dtype == torch.bool else "bias"] = dense
    return attention(q, k, v, **options), None
