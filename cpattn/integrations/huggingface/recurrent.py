"""Stand-ins for the functions by which the recurrent layers of transformers mix tokens.

Each model's file has its own copy of these functions, under the same names. A stand-in replaces the copy, and passes
every unsharded call on to it.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad, softplus
from transformers.activations import ACT2FN

from ...recurrent.functional import causal_conv1d, gated_delta_rule, mamba2_scan
from .keywords import refuse_unknown
from .shard import KEYWORD, current_shard
from .whole import WholeCall, WholeShard


def _refuse_unknown(shard: Any, keywords: dict[str, Any]) -> None:
    refuse_unknown(keywords, "a recurrent layer", shard.for_others)


def _convolution(
    shard: Any,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **keywords: Any,
) -> Tensor:
    """On `[batch, channels, tokens]`."""
    _refuse_unknown(shard, keywords)
    if dilation > 1:  # zeros go between the taps
        weight = pad(weight[..., None], (dilation - 1, 0)).flatten(1)[:, dilation - 1 :]
    fused = "silu" if activation in ("silu", "swish") else None
    out = shard.recur(causal_conv1d, {"x": hidden_states.mT}, weight=weight, bias=bias, activation=fused).mT
    return out if fused or activation is None else ACT2FN[activation](out)


def _convolution_module(
    shard: Any,
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **keywords: Any,
) -> Tensor:
    if cache is not None:
        raise NotImplementedError("the model passes cache to a recurrent layer, which cpattn does not take")
    return _convolution(shard, hidden_states, conv1d.weight.squeeze(1), conv1d.bias, activation, **keywords)


def _delta_rule(
    shard: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    use_qk_l2norm_in_kernel: bool = False,
    **keywords: Any,
) -> tuple[Tensor, None]:
    _refuse_unknown(shard, keywords)
    per_token = {"v": value.to(query.dtype), "q": query, "k": key.to(query.dtype), "g": g, "beta": beta}
    return shard.recur(gated_delta_rule, per_token, normalize_qk=use_qk_l2norm_in_kernel), None


def _mamba2(
    shard: Any,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **keywords: Any,
) -> Tensor:
    _refuse_unknown(shard, keywords)
    if dt_bias is not None:
        dt = dt + dt_bias.to(dt.dtype)
    if dt_softplus:
        dt = softplus(dt)
    return shard.recur(mamba2_scan, {"x": hidden_states, "dt": dt.clamp(*dt_limit), "B": B, "C": C}, A=A, D=D)


def _no_fused_layer(shard: Any, *arguments: Any, **keywords: Any) -> None:
    """Given `None`, the model calls the convolution and the scan one by one."""


def _padding(shard: Any, attention_mask: Tensor | None = None, **keywords: Any) -> Tensor | None:
    """The model's own function would take a rank with one token for a step of decoding, and drop its mask."""
    has_padding = isinstance(shard, WholeShard) and not shard.structure.real.all()
    return attention_mask if has_padding else None


_LAYERS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "causal_conv1d_forward": _convolution_module,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba2_split_conv1d_scan_combined": _no_fused_layer,
}


class _StandIn:
    def __init__(self, own: Callable[..., Any], sharded: Callable[..., Any]) -> None:
        self.__wrapped__ = own
        self._sharded = sharded

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        # A checkpointed layer runs again after the model's call has ended. Then only the keyword tells the shard.
        shard = keywords.get(KEYWORD)
        if shard is None:
            shard = current_shard()
            if isinstance(shard, WholeShard) and self._sharded is not _padding:
                raise NotImplementedError(
                    "the model does not pass its keywords on to a recurrent layer, so cpattn cannot reach that layer"
                )
        if shard is None or isinstance(shard, WholeCall):
            return self.__wrapped__(*arguments, **keywords)
        return self._sharded(shard, *arguments, **keywords)


def _files(model: nn.Module) -> Iterator[str]:
    for cls in {cls for module in model.modules() for cls in type(module).__mro__}:
        if cls.__module__ in sys.modules:
            yield cls.__module__


def files_with_recurrences(model: nn.Module) -> list[str]:
    """The names of the Python modules that define the model's layers, and have one of the functions."""
    return sorted({name for name in _files(model) if _LAYERS.keys() & vars(sys.modules[name]).keys()})


def stand_in(files: list[str]) -> None:
    """It is cheap to repeat. A model that was unpickled in another process needs that."""
    for file in files:
        names = vars(sys.modules[file])
        for name, sharded in (_LAYERS | {"create_recurrent_attention_mask": _padding}).items():
            if name in names and not isinstance(names[name], _StandIn):
                names[name] = _StandIn(names[name], sharded)
