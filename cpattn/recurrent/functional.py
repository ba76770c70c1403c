"""The recurrent layers of hybrid models, each on this rank's tokens. See docs/hybrid-models.md."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from cpattn_kernels.scans.choice import NAMES as BACKENDS

from ..distributed.group_spec import INPUT_ERRORS
from ..distributed.sharding import Sharding, note_refusal, state_of
from ..sequence.mask import Mask
from ..utils import checks
from ..utils.encoding import encode
from . import operators
from .layers import CONVOLUTION, DELTA_RULE, MAMBA2, Layer
from .operators import Where


def _check_shapes(**named: tuple[Tensor | None, str]) -> None:
    """Each tensor comes with the names of its axes. Axes with the same name must be equally long."""
    given = {name: each for name, each in named.items() if each[0] is not None or name not in ("bias", "D")}
    device = None
    for name, (x, _) in given.items():
        checks.local_tensor(name, x)
        assert x is not None
        if x.is_nested or x.dtype not in checks.DTYPES:
            raise TypeError(f"{name} must be a dense tensor of fp64, fp32, bf16 or fp16; pack a jagged one into a row")
        device = x.device if device is None else device
        if x.device != device:
            raise ValueError(f"{name} is on {x.device}, but the other tensors are on {device}")
    sizes = checks.axes(given)
    if any(size == 0 for axis, size in sizes.items() if axis not in ("batch", "tokens")):
        raise ValueError(f"only the batch and the tokens may be empty, got {sizes}")
    for axis in ("key heads", "groups"):
        if axis in sizes and sizes["heads"] % sizes[axis]:
            raise ValueError(f"the {sizes[axis]} {axis} must divide the {sizes['heads']} heads")


def _alike(**named: Tensor) -> list[Tensor]:
    """Under autocast they are cast as the inputs of attention are."""
    tensors = list(named.values())
    device = tensors[0].device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        tensors = [x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(device)) for x in tensors]
    if any(x.dtype != tensors[0].dtype for x in tensors):
        raise TypeError(f"{', '.join(named)} must have one dtype, got {[x.dtype for x in tensors]}")
    return tensors


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Layer:
    _check_shapes(x=(x, "batch, tokens, channels"), weight=(weight, "channels, width"), bias=(bias, "channels"))
    if activation not in (None, "silu"):
        raise ValueError(f"activation must be None or 'silu', got {activation!r}; apply any other to the result")
    return Layer(CONVOLUTION, _alike(x=x), [weight] if bias is None else [weight, bias], activation is not None)


def _delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    normalize_qk: bool = False,
    backend: str | None = None,
) -> Layer:
    keys, gates = "batch, tokens, key heads, key dim", "batch, tokens, heads"
    decays = f"{gates}, key dim" if getattr(g, "ndim", 3) == 4 else gates
    _check_shapes(q=(q, keys), k=(k, keys), v=(v, f"{gates}, value dim"), g=(g, decays), beta=(beta, gates))
    if scale is not None and not (isinstance(scale, Real) and math.isfinite(scale)):
        raise ValueError(f"scale must be a finite number or None, got {scale!r}")
    factor = q.shape[3] ** -0.5 if scale is None else float(scale)
    per_token = [*_alike(v=v, q=q, k=k), g, beta]
    return Layer(DELTA_RULE, per_token, [], checks.flag("normalize_qk", normalize_qk), factor, backend)


def _mamba2(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, backend: str | None = None
) -> Layer:
    steps, states = "batch, tokens, heads", "batch, tokens, groups, state dim"
    _check_shapes(x=(x, f"{steps}, dim"), dt=(dt, steps), A=(A, "heads"), B=(B, states), C=(C, states), D=(D, "heads"))
    return Layer(MAMBA2, [*_alike(x=x, C=C, B=B), dt], [A] if D is None else [A, D], backend=backend)


def where_of(mask: Mask | None, sharding: Sharding | None) -> Where:
    where = Where(None, None, None, None)
    if sharding is not None:
        checks.instance("sharding", sharding, Sharding, "Make one with cp.sharding(seq_len).")
        state = state_of(sharding)
        mask = state.mask if mask is None else mask
        where = Where(None, encode(sharding.layout), state.group_spec.encoded, state.checksum)
    if mask is not None:
        checks.instance("mask", mask, Mask, "Describe the documents with cpattn.Mask(cu_seqlens=...).")
        where = where._replace(mask=encode(mask))
    return where


def _run(describe: Callable[[], Layer], mask: Mask | None, sharding: Sharding | None) -> Tensor:
    try:
        layer = describe()
        if layer.backend is not None:
            checks.one_of("backend", layer.backend, BACKENDS)
        checks.plain_autograd(layer.name, [*layer.per_token, *layer.weights])
        where = where_of(mask, sharding)
    except INPUT_ERRORS as error:
        note_refusal(sharding, error)
        raise
    return operators.forward(*layer, *where)[0]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    mask: Mask | None = None,
    sharding: Sharding | None = None,
    activation: str | None = None,
) -> Tensor:
    """A causal depthwise convolution, in which the tokens before a document's start count as zeros.

        out[t] = bias + weight[:, -1] * x[t] + weight[:, -2] * x[t - 1] + ...

    Args:
        x: This rank's tokens, `[batch, tokens, channels]`.
        weight: `[channels, width]`. Its gradient is this rank's share, like that of any other parameter.
        bias: `[channels]`.
        mask: It gives the documents or the tree; the rest is for attention. The default is the sharding's mask.
        sharding: How the tokens are split. Without it the call is local.
        activation: `None` or `"silu"`.

    Returns:
        A tensor like `x`, with zeros at padding.

    Raises:
        ValueError: If the shapes do not fit, or the ranks disagree on the call.
    """
    return _run(lambda: _convolution(x, weight, bias, activation), mask, sharding)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    mask: Mask | None = None,
    sharding: Sharding | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    backend: str | None = None,
) -> Tensor:
    """The gated delta rule of Gated DeltaNet and Kimi Linear. Each document starts from a state of zeros.

        S = (I - beta k k^T) diag(exp(g)) S + beta k v^T
        out = scale * S^T q

    Args:
        q: This rank's queries, `[batch, tokens, key heads, key dim]`. The key heads divide the heads.
        k: Its keys, like `q`.
        v: Its values, `[batch, tokens, heads, value dim]`.
        g: The logarithm of the decay, at most 0: `[batch, tokens, heads]`, or with a last axis of `key dim`.
        beta: How strongly each token writes, `[batch, tokens, heads]`.
        mask: It gives the documents or the tree; the rest is for attention. The default is the sharding's mask.
        sharding: How the tokens are split. Without it the call is local.
        scale: By default `key dim ** -0.5`.
        normalize_qk: First divide `q` and `k` by `sqrt(their squared norm + 1e-6)`.
        backend: `"torch"` or `"fla"`. The default is flash-linear-attention wherever it can run.

    Returns:
        A tensor like `v`, with zeros at padding.

    Raises:
        ValueError: If the shapes do not fit, the backend cannot run, or the ranks disagree.
    """
    return _run(lambda: _delta_rule(q, k, v, g, beta, scale, normalize_qk, backend), mask, sharding)


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    mask: Mask | None = None,
    sharding: Sharding | None = None,
    backend: str | None = None,
) -> Tensor:
    """The selective scan of Mamba-2. Each document starts from a state of zeros.

        S = exp(dt * A) S + dt * B x^T
        out = S^T C + D * x

    Args:
        x: This rank's tokens, `[batch, tokens, heads, dim]`.
        dt: The step sizes, after any bias and softplus: `[batch, tokens, heads]`, at least 0.
        A: `[heads]`, at most 0. Its gradient is this rank's share, like that of any other parameter.
        B: `[batch, tokens, groups, state dim]`. The groups divide the heads.
        C: Like `B`.
        D: `[heads]`.
        mask: It gives the documents or the tree; the rest is for attention. The default is the sharding's mask.
        sharding: How the tokens are split. Without it the call is local.
        backend: `"torch"` or `"fla"`. The default is flash-linear-attention wherever it can run.

    Returns:
        A tensor like `x`, with zeros at padding.

    Raises:
        ValueError: If the shapes do not fit, the backend cannot run, or the ranks disagree.
    """
    return _run(lambda: _mamba2(x, dt, A, B, C, D, backend), mask, sharding)


def layer_of(function: Callable[..., Tensor], arguments: Mapping[str, Any]) -> Layer:
    """The checked arguments of a call of one of the three functions, without its mask and sharding."""
    if function is causal_conv1d:
        return _convolution(**arguments)
    return _delta_rule(**arguments) if function is gated_delta_rule else _mamba2(**arguments)
