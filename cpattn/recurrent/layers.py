"""The three layers, from a rank's tensors to its result and its gradients.

Padding is dropped first, so whatever it holds reaches nothing. Backward keeps only the inputs, and runs the layer
again under autograd.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from cpattn_kernels.indexing.ranges import Ints
from cpattn_kernels.merge import accum_dtype
from cpattn_kernels.runtime.caches import cached
from cpattn_kernels.runtime.uploads import keep_if_capturing, upload
from cpattn_kernels.scans import choice
from cpattn_kernels.scans.interface import Scan, Tokens

from ..distributed.comm import Group
from ..distributed.routing import Place, Routes
from ..sequence.layout import Layout
from ..sequence.mask import Mask
from .convolution import convolve
from .exchange import Exchange
from .pieces import DocumentSplit, Sizes, cheapest_split, split_of
from .scan import scan, scan_with_last_states

CONVOLUTION, DELTA_RULE, MAMBA2 = "causal_conv1d", "gated_delta_rule", "mamba2_scan"
_NORM_EPSILON = 1e-6


class Layer(NamedTuple):
    """One call's arguments.

    The tensors in `per_token` are `[batch, local tokens, ...]`, and the result is like the first:

        causal_conv1d       x                  weight, [bias]       flag: SiLU
        gated_delta_rule    v, q, k, g, beta                        flag: normalise q and k
        mamba2_scan         x, C, B, dt        A, [D]
    """

    name: str
    per_token: list[Tensor]
    weights: list[Tensor]
    flag: bool = False
    scale: float = 1.0
    backend: str | None = None

    def sizes(self) -> Sizes:
        first, _, keys = self.per_token[:3]
        token = sum(x.shape[2:].numel() * x.element_size() for x in (first, *self.per_token))
        state = first.shape[2] * accum_dtype(first.dtype).itemsize
        key_dim = keys.shape[3]
        return Sizes(token, state * key_dim * first.shape[3], state * (1 if self.name == MAMBA2 else key_dim**2))


def _normalized(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()


def scan_tokens(layer: Layer, real: Sequence[Tensor], weights: Sequence[Tensor]) -> Tokens:
    v, q, k = real[:3]
    precise = accum_dtype(v.dtype)
    if layer.name == MAMBA2:
        dt = real[3].to(precise)
        return Tokens(q, k, (v * dt[..., None]).to(v.dtype), dt * weights[0].to(precise), None)
    q, k = q.to(precise), k.to(precise)
    if layer.flag:
        q, k = _normalized(q), _normalized(k)
    return Tokens((q * layer.scale).to(v.dtype), k.to(v.dtype), v, real[3].to(precise), real[4])


def with_skip(out: Tensor, x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Mamba-2's `D * x`."""
    return (out + x * weights[1][:, None]).to(x.dtype) if weights[1:] else out


@cached(8)
def _real_rows(split: DocumentSplit, place: Place, rows: int) -> Tensor | None:
    real = split.rows_of(place.rank)
    return None if len(real) == rows else upload(real, place.device)


@cached(8)
def _reshard(given: DocumentSplit, used: DocumentSplit, place: Place) -> Routes:
    return Routes.of(place, given.owners_by_token(), used.owners_by_token())


class Run:
    """One rank's part of a call. Making it communicates nothing, and raises what there is to refuse."""

    def __init__(self, layer: Layer, mask: Mask, layout: Layout, place: Place) -> None:
        batch, rows = layer.per_token[0].shape[:2]
        keep_if_capturing(place.device)
        given = self._split = split_of(mask, layout, batch)
        self._layer = layer
        self._place = place
        self._real = _real_rows(given, place, batch * rows)
        self._scan_class: type[Scan] | None = None
        if layer.name != CONVOLUTION:
            self._split = cheapest_split(mask, layout, batch, layer.sizes())
            no_tokens = [x.detach().flatten(0, 1)[:0] for x in layer.per_token]
            self._scan_class = choice.choose(scan_tokens(layer, no_tokens, layer.weights), layer.backend)
        self._routes = None if self._split.layout == layout else _reshard(given, self._split, place)

    def _inward(self, x: Tensor, groups: Sequence[Group]) -> Tensor:
        x = x.detach().flatten(0, 1)
        x = x if self._real is None else x.index_select(0, self._real)
        return x if self._routes is None else self._routes.there.move(groups, x)

    def _outward(self, x: Tensor, groups: Sequence[Group]) -> Tensor:
        x = x if self._routes is None else self._routes.back.move(groups, x)
        shape = self._layer.per_token[0].shape[:2]
        if self._real is not None:
            x = x.new_zeros(shape.numel(), *x.shape[1:]).index_copy_(0, self._real, x)
        return x.unflatten(0, shape).contiguous() if x.numel() else x.new_empty(*shape, *x.shape[1:])

    def _compute(self, real: Sequence[Tensor], weights: Sequence[Tensor], exchange: Exchange) -> Tensor:
        layer, x = self._layer, real[0]
        if self._scan_class is None:
            out = convolve(x, weights[0], weights[1] if weights[1:] else None, self._split, self._place, exchange)
            return silu(out) if layer.flag else out
        out = scan(scan_tokens(layer, real, weights), self._scan_class, self._split, self._place, exchange)
        return with_skip(out, x, weights)

    def forward(self, groups: Sequence[Group]) -> Tensor:
        with torch.no_grad():
            real = [self._inward(x, groups) for x in self._layer.per_token]
            return self._outward(self._compute(real, self._layer.weights, Exchange(groups)), groups)

    def forward_with_last_states(self, groups: Sequence[Group]) -> tuple[Tensor, Tensor, Ints]:
        """For a scan. With the result come this rank's states at the ends of documents or paths, and who has each."""
        layer, split = self._layer, self._split
        assert self._scan_class is not None
        with torch.no_grad():
            real = [self._inward(x, groups) for x in layer.per_token]
            tokens = scan_tokens(layer, real, layer.weights)
            out, states = scan_with_last_states(tokens, self._scan_class, split, self._place, Exchange(groups))
            return self._outward(with_skip(out, real[0], layer.weights), groups), states, split.owner[split.is_last]

    def backward(self, groups: Sequence[Group], dout: Tensor) -> list[Tensor]:
        real = [self._inward(x, groups).requires_grad_() for x in self._layer.per_token]
        weights = [x.detach().requires_grad_() for x in self._layer.weights]
        exchange, dout = Exchange(groups), self._inward(dout, groups)
        with torch.enable_grad():
            out = self._compute(real, weights, exchange)
        grads = [x.detach() for x in exchange.gradients(out, dout, [*real, *weights])]
        return [*(self._outward(x, groups) for x in grads[: len(real)]), *(x.contiguous() for x in grads[len(real) :])]
