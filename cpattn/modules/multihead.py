"""`MultiheadAttention`: torch's module, for jagged and sharded input too."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.group_spec import INPUT_ERRORS
from ..distributed.sharding import Sharding, note_refusal
from ..functional import attention
from ..ops.multihead import Multihead
from ..ops.prepare import jagged_mask
from ..porting import scope
from ..sequence import jagged
from ..sequence.mask import Mask
from ..utils import checks


class _ShapeError(ValueError, AssertionError):
    """torch's module asserts on shapes, so its callers catch `AssertionError`."""


def _check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        checks.local_tensor(name, x)
    shapes = f"{tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
    if query.ndim not in (2, 3) or not query.ndim == key.ndim == value.ndim:
        raise _ShapeError(f"query, key and value must all have 3 axes, or all have 2 and no batch; got {shapes}")
    if key.shape[:-1] != value.shape[:-1]:
        raise _ShapeError(f"key and value must have one length and batch size; query, key and value are {shapes}")


def _check_axes(name: str, mask: Tensor, allowed: Sequence[int]) -> None:
    if mask.ndim not in allowed:
        raise _ShapeError(f"{name} must have {' or '.join(map(str, allowed))} axes, got shape {tuple(mask.shape)}")


def _additive(name: str, mask: Tensor, like: Tensor) -> Tensor:
    checks.instance(name, mask, Tensor)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} must be boolean or floating point, got {mask.dtype}")
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention` with the same constructor, call and state dict.

    It also takes jagged tensors, needs no mask for `is_causal`, and splits the sequence with `sharding=`.
    """

    @wraps(nn.MultiheadAttention.__init__)  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._masks = {causal: Mask(causal=causal) for causal in (False, True)}

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, **options: Any) -> Tensor:
        """On `[batch, seq, width]` or `[tokens, width]`."""
        widths = query.shape[-1], key.shape[-1], value.shape[-1]
        expected = self.embed_dim, self.kdim, self.vdim
        if widths != expected:
            raise _ShapeError(f"query, key and value have widths {widths}, but embed_dim, kdim and vdim are {expected}")
        multihead = Multihead(
            heads=self.num_heads,
            packed_weight=self.in_proj_weight,
            weights=(self.q_proj_weight, self.k_proj_weight, self.v_proj_weight),
            packed_bias=self.in_proj_bias,
            learned_key=self.bias_k,
            learned_value=self.bias_v,
            has_zero_key=self.add_zero_attn,
            dropout_p=self.dropout if self.training else 0.0,
        )
        return self.out_proj(multihead.attend(query, key, value, partial(attention, mask=mask, **options)))

    def _jagged(self, inputs: dict[str, Tensor], causal: bool, **shardings: Sharding | None) -> Tensor:
        if not self.batch_first:
            raise ValueError("a jagged tensor's first axis is the batch; make the module with batch_first=True")
        (query, key, value), sides = jagged.unwrap_all(inputs, ndim=3)
        query = sides.queries.without_holes(query)
        if inputs["query"] is inputs["key"] is inputs["value"]:
            key = value = query
        else:
            key, value = sides.keys.without_holes(key), sides.keys.without_holes(value)
        mask = jagged_mask(self._masks[causal], sides, **shardings)
        return sides.queries.wrap(self._attend(query, key, value, mask, **shardings))

    def _dense(
        self,
        inputs: dict[str, Tensor],
        padding: Tensor | None,
        mask: Tensor | None,
        causal: bool,
        **shardings: Sharding | None,
    ) -> Tensor:
        query, key, value = inputs.values()
        _check_shapes(query, key, value)
        swapped = query.ndim == 3 and not self.batch_first
        if swapped:
            same = query is key is value
            query = query.transpose(0, 1)
            key, value = (query, query) if same else (key.transpose(0, 1), value.transpose(0, 1))
        terms = []
        if padding is not None:
            padding = _additive("key_padding_mask", padding, query)
            _check_axes("key_padding_mask", padding, (1, 2))
            terms.append(padding[..., None, None, :])
        if mask is not None and not causal:  # `is_causal` says what the mask holds
            mask = _additive("attn_mask", mask, query)
            _check_axes("attn_mask", mask, (2, 3, 4))
            terms.append(mask.unflatten(0, (-1, self.num_heads)) if mask.ndim == 3 else mask)
        bias = sum(terms[1:], terms[0]) if terms else None
        out = self._attend(query, key, value, self._masks[causal], bias=bias, **shardings)
        return out.transpose(0, 1) if swapped else out

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool | None = None,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        sharding: Sharding | None = None,
        kv_sharding: Sharding | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Project, attend and project back. The arguments that are not listed are those of torch's module.

        Args:
            query: `[seq, batch, embed_dim]`, or with `batch_first` `[batch, seq, embed_dim]`, dense or jagged.
            key: Likewise, with `kdim`.
            value: Likewise, with `vdim`.
            need_weights: It defaults to False on jagged or sharded input, where True is refused.
            is_causal: It needs no `attn_mask`.
            sharding: How the queries are split. The masks then have this rank's queries and all keys, in natural order.
            kv_sharding: How the keys are split, in cross attention.

        Returns:
            The result, like `query`, and the weights or `None`.

        Raises:
            ValueError: If the shapes do not fit, or jagged input comes with masks or without `batch_first`.
        """
        inputs = {"query": query, "key": key, "value": value}
        shardings = {"sharding": sharding, "kv_sharding": kv_sharding}
        try:
            return self._forward(
                inputs, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal, shardings
            )
        except INPUT_ERRORS as error:
            note_refusal(sharding, error)
            raise

    def _forward(
        self,
        inputs: dict[str, Tensor],
        key_padding_mask: Tensor | None,
        need_weights: bool | None,
        attn_mask: Tensor | None,
        average_attn_weights: bool,
        is_causal: bool,
        shardings: dict[str, Sharding | None],
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = inputs.values()
        causal = checks.flag("is_causal", is_causal)
        is_jagged = any(map(jagged.is_jagged, inputs.values()))
        is_sharded = any(each is not None for each in shardings.values())
        if not is_sharded and scope.current() is not None:  # `context_parallel` sees the call of torch's module
            return super().forward(
                query, key, value, key_padding_mask, need_weights is not False, attn_mask, average_attn_weights, causal
            )
        if need_weights and (is_jagged or is_sharded):
            raise ValueError(
                "need_weights=True needs dense, unsharded input: jagged weights would have two ragged axes, and "
                "sharded ones are never built. Pass need_weights=False."
            )
        if is_jagged:
            if key_padding_mask is not None or attn_mask is not None:
                raise ValueError("jagged rows have no padding and share no mask; pass only is_causal")
            return self._jagged(inputs, causal, **shardings), None
        need_weights = need_weights is None or need_weights
        is_plain = key_padding_mask is None and (attn_mask is None or causal) and not query.is_nested
        has_extra_key = self.add_zero_attn or self.bias_k is not None
        if is_sharded or (is_plain and not need_weights and not has_extra_key):
            return self._dense(inputs, key_padding_mask, attn_mask, causal, **shardings), None
        # What is left builds a matrix of queries by keys anyway, and torch's own code does that exactly.
        if causal and attn_mask is None:
            axis = int(self.batch_first and query.ndim == 3)
            attn_mask = torch.ones(query.shape[axis], key.shape[axis], dtype=torch.bool, device=query.device).triu(1)
            if key_padding_mask is not None and key_padding_mask.is_floating_point():
                attn_mask = _additive("attn_mask", attn_mask, key_padding_mask)
            causal = False
        return super().forward(
            query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, causal
        )
