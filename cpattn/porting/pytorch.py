"""PyTorch's attention functions: SDPA, `nn.MultiheadAttention`'s, `varlen_attn` and `flex_attention`."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from ..functional import attention
from ..ops.multihead import Multihead
from ..sequence import jagged
from ..sequence.mask import Mask, batch_of
from ..utils import torch_state
from ..utils.torch_state import break_graph, untraced
from . import masks
from .arguments import Arguments, stand_in
from .masks import CallMask
from .scope import LEAVE_ALONE, Scope, current

_FLEX, _VARLEN = "torch.nn.attention.flex_attention", "torch.nn.attention.varlen"


def _check_heads(function: str, query: Tensor, key: Tensor, dim: int, enable_gqa: bool) -> None:
    if not enable_gqa and query.shape[dim] != key.shape[dim]:
        raise ValueError(
            f"{function} got {query.shape[dim]} query heads and {key.shape[dim]} key heads; pass enable_gqa=True"
        )


def _is_causal_bias(attn_mask: Any) -> bool:
    """From `torch.nn.attention.bias`, which takes a second to import. On a square, both of its kinds are causal."""
    return hasattr(attn_mask, "seq_len_kv") and attn_mask.seq_len_q == attn_mask.seq_len_kv


def _with_one_batch_axis(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """From `[..., heads, rows, columns]`, where the leading axes broadcast to `batch`."""
    heads, rows, columns = (1, 1, 1, *x.shape)[-3:]
    return x.expand(*batch, heads, rows, columns).reshape(math.prod(batch), heads, rows, columns)


def _laid_out_like(query: Tensor, out: Tensor) -> Tensor:
    """From cpattn's axes to torch's. Its callers rely on the query's order in memory, with `view`."""
    return out.transpose(1, 2).contiguous() if query.is_contiguous() else out.transpose(1, 2)


@untraced
def _on_jagged(scope: Scope, inputs: list[Tensor], causal: bool, **options: Any) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in inputs)
    mask = masks.narrowed(CallMask(causal), scope.mask, scope.seq_len())
    return attention(q, k, v, mask, scope.sharding, **options).transpose(1, 2)


def _scaled_dot_product_attention(
    scope: Scope,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    name = "scaled_dot_product_attention"
    if _is_causal_bias(attn_mask):
        attn_mask, is_causal = None, True
    options: dict[str, Any] = {"scale": scale, "dropout_p": dropout_p}
    if jagged.is_jagged(query):
        return _on_jagged(scope, [query, key, value], is_causal, bias=attn_mask, **options)
    scope.check_lengths(name, query, key, dim=-2)

    batch = tuple(torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3]))
    q, k, v = (_with_one_batch_axis(x, batch) for x in (query, key, value))
    if q.shape[1] == 1:  # heads broadcast too
        q = q.expand(-1, k.shape[1], -1, -1)
    _check_heads(name, q, k, 1, enable_gqa or k.shape[1] == 1)
    if k.shape[1] != v.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if attn_mask is not None:
        dense = scope.own_rows("attn_mask", attn_mask)
        dense = _with_one_batch_axis(dense, batch) if len(batch) > 1 else dense
        options["visible" if dense.dtype == torch.bool else "bias"] = dense

    out, _ = scope.attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), CallMask(is_causal), **options)
    out = _laid_out_like(query, out)
    axes = max(query.ndim, key.ndim, value.ndim)
    return out if axes == 4 else out.reshape((*batch, *out.shape[1:])[-axes:])


class UnbuiltWeights:
    """What `nn.MultiheadAttention` returns in place of its weights. It builds them by default, and most drop them."""

    _MESSAGE = (
        "inside context_parallel, nn.MultiheadAttention's weights are never built; pass need_weights=False. "
        + LEAVE_ALONE
    )

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise ValueError(self._MESSAGE)

    __getitem__ = __len__ = __add__ = __radd__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: {self._MESSAGE}")

    @classmethod
    def __torch_function__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ValueError(cls._MESSAGE)


def _added_to_scores(hidden: Tensor, like: Tensor) -> Tensor:
    return (
        torch.zeros_like(hidden, dtype=like.dtype).masked_fill(hidden, -math.inf)
        if hidden.dtype == torch.bool
        else hidden
    )


def _multi_head_attention_forward(
    scope: Scope,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, UnbuiltWeights | None]:
    scope.check_lengths("nn.MultiheadAttention", query, key, dim=0)
    if static_k is not None or static_v is not None:
        raise ValueError(f"inside context_parallel, multi-head attention takes no static_k or static_v. {LEAVE_ALONE}")
    # `is_causal` says what the mask holds, and torch then reads the mask only in two cases. One that the model has made
    # for this rank's length cannot be read.
    is_whole = attn_mask is not None and attn_mask.shape[-1] == scope.seq_len()
    reads_mask = need_weights or key_padding_mask is not None
    is_causal = is_causal and not (reads_mask and is_whole)
    if is_causal and not reads_mask and (add_zero_attn or bias_k is not None):
        raise ValueError(
            "with is_causal=True and need_weights=False, torch hides the key of add_bias_kv or add_zero_attn from "
            "every query; drop that option, or pass need_weights=True to show the key"
        )
    terms = []
    if key_padding_mask is not None:
        terms.append(scope.own_rows("key_padding_mask", key_padding_mask[..., None, None, :]))
    if attn_mask is not None and not is_causal:
        dense = scope.own_rows("attn_mask", attn_mask)
        terms.append(dense.unflatten(0, (-1, num_heads)) if dense.ndim == 3 else dense)
    terms = [_added_to_scores(term, query) for term in terms]
    bias = sum(terms[1:], terms[0]) if terms else None

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        out, lse = scope.attend(q, k, v, CallMask(bool(is_causal)), bias=bias, **options)
        return out if lse is None else (out, lse)

    multihead = Multihead(
        heads=num_heads,
        packed_weight=None if use_separate_proj_weight else in_proj_weight,
        weights=(q_proj_weight, k_proj_weight, v_proj_weight),
        packed_bias=in_proj_bias,
        learned_key=bias_k,
        learned_value=bias_v,
        has_zero_key=add_zero_attn,
        dropout_p=dropout_p if training else 0.0,
    )
    batch_first = (
        [query.movedim(0, -2)] * 3 if query is key is value else [x.movedim(0, -2) for x in (query, key, value)]
    )
    out = multihead.attend(batch_first[0], batch_first[1], batch_first[2], attend).movedim(-2, 0)
    return F.linear(out, out_proj_weight, out_proj_bias), UnbuiltWeights() if need_weights else None


def _without_fast_path(own: Callable[[], bool]) -> Callable[[], bool]:
    """In evaluation, torch's modules would run one fused operator, or take the padding mask for their input's."""

    def is_enabled() -> bool:
        return current() is None and torch_state.is_fast_path_enabled()

    return is_enabled


def _varlen_attn(scope: Scope, given: Arguments) -> Any:
    q, k, v = given.take("query"), given.take("key"), given.take("value")
    left, right = given.take("window_size")
    mask = CallMask(False, left, right, 0, given.take("cu_seq_q"), given.take("cu_seq_k"))
    scale, enable_gqa, wanted = given.take("scale"), given.take("enable_gqa", True), given.take("return_aux")
    given.refuse_the_rest(("max_q", "max_k", "num_splits"))
    if q.ndim != 3:
        raise ValueError(f"{given.function} takes [tokens, heads, dim]; query has shape {tuple(q.shape)}")
    scope.check_lengths(given.function, q, k, dim=0)
    _check_heads(given.function, q, k, 1, enable_gqa)
    out, lse = scope.attend(q, k, v, mask, scale=scale, return_lse=wanted is not None and wanted.lse)
    return out if lse is None else (out, lse)


@untraced
def _mask_of_blocks(scope: Scope, block_mask: Any, batch: int) -> Mask:
    if tuple(block_mask.seq_lengths) != (scope.seq_len(), scope.seq_len()):
        raise ValueError(
            f"block_mask is for {block_mask.seq_lengths[0]} queries and {block_mask.seq_lengths[1]} keys, but inside "
            f"context_parallel it describes the whole sequence of {scope.seq_len()} tokens; make it before you shard"
        )
    own = Mask.from_block_mask(block_mask)
    if batch_of(own) not in (None, batch):
        raise ValueError(f"block_mask depends on the batch row, and has {batch_of(own)} rows; make it with B={batch}")
    return masks.both(own, scope.mask)


def _flex_attention(scope: Scope, given: Arguments) -> Any:
    inputs = [given.take("query"), given.take("key"), given.take("value")]
    block_mask, scale, enable_gqa = given.take("block_mask"), given.take("scale"), given.take("enable_gqa")
    wanted, return_lse = given.take("return_aux"), given.take("return_lse")
    given.refuse_the_rest(("kernel_options",))
    if wanted is not None and (wanted.max_scores or return_lse):
        raise ValueError("inside context_parallel, flex_attention's return_aux gives only lse, and not with return_lse")
    if any(x.ndim != 4 for x in inputs):
        raise ValueError(f"flex_attention takes [batch, heads, seq, dim]; query has shape {tuple(inputs[0].shape)}")
    scope.check_lengths(given.function, inputs[0], inputs[1], dim=2)
    _check_heads(given.function, inputs[0], inputs[1], 1, enable_gqa)

    mask: CallMask | Mask = CallMask()
    if block_mask is not None:
        break_graph("cpattn reads a BlockMask on the host. Pass None, and give context_parallel Mask.from_block_mask.")
        mask = _mask_of_blocks(scope, block_mask, len(inputs[0]))
    q, k, v = (x.expand(len(inputs[0]), -1, -1, -1).transpose(1, 2) for x in inputs)
    out, lse = scope.attend(q, k, v, mask, scale=scale, return_lse=return_lse or (wanted is not None and wanted.lse))
    out = _laid_out_like(inputs[0], out)
    if wanted is not None:
        return out, sys.modules[_FLEX].AuxOutput(lse=lse)
    return out if lse is None else (out, lse)


_SDPA = torch.ops.aten.scaled_dot_product_attention
# Torch shows the calls of these to a mode. That is the only way to see those of a built-in function.
TRANSLATIONS: dict[Any, Any] = {
    F.scaled_dot_product_attention: _scaled_dot_product_attention,
    _SDPA: _scaled_dot_product_attention,
    _SDPA.default: _scaled_dot_product_attention,
    F.multi_head_attention_forward: _multi_head_attention_forward,
}
STAND_INS: dict[str, Any] = {
    "torch.backends.mha": {"get_fastpath_enabled": _without_fast_path},
    _VARLEN: dict.fromkeys(("varlen_attn", "varlen_attn_out"), partial(stand_in, _varlen_attn)),
    _FLEX: {"flex_attention": partial(stand_in, _flex_attention)},
}
