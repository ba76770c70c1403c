"""Stand-ins for the functions by which the recurrent layers of transformers mix tokens.

Each model's file has its own copy of these functions, under the same names. A stand-in replaces the copy while
a sharded call runs, and while activation checkpointing can still run its layers again.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad, softplus
from transformers.activations import ACT2FN

from ....recurrent.functional import causal_conv1d, gated_delta_rule, mamba2_scan
from .. import internals, patches, zero
from ..batch.shard import KEYWORD, current_shard
from ..batch.whole import WholeCall, WholeShard
from ..checks.keywords import refuse_unknown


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
    has_padding = isinstance(shard, WholeShard) and shard.placement.has_padding
    return attention_mask if has_padding else None


_BY_KIND: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "convolution module": _convolution_module,
    "delta rule": _delta_rule,
    "mamba2": _mamba2,
    "fused layer": _no_fused_layer,
}
_LAYERS = {name: _BY_KIND[kind] for name, kind in internals.RECURRENT_FUNCTIONS.items()}


class _StandIn(patches.StandIn):
    def __init__(self, sharded: Callable[..., Any], own: Callable[..., Any]) -> None:
        super().__init__(own)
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


STAND_INS: patches.StandIns = {
    name: partial(_StandIn, sharded) for name, sharded in (_LAYERS | {internals.RECURRENT_PADDING: _padding}).items()
}


def files_with_recurrences(model: nn.Module) -> list[str]:
    return patches.files_with(model, _LAYERS)


def has_biases(model: nn.Module) -> bool:
    """A recurrent layer sets its padding to zero before its projections. After a bias, padding changes its state."""
    return any(isinstance(module, nn.Linear) and "bias" in zero.weights_of(module) for module in model.modules())
