"""The causal convolution. It runs over a rank's tokens as if they were one run, and then mends each piece's start."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv1d

from cpattn_kernels.indexing.ranges import expand, offsets
from cpattn_kernels.merge import accum_dtype
from cpattn_kernels.runtime.caches import cached
from cpattn_kernels.runtime.uploads import upload

from ..distributed.routing import Place, Routes
from .exchange import Exchange
from .pieces import DocumentSplit


class _Plan:
    """A *head* is one of a piece's first `width - 1` tokens. Its window lies in `[zeros, halo, heads]`."""

    def __init__(self, split: DocumentSplit, width: int, place: Place) -> None:
        reach, own = width - 1, np.flatnonzero(split.owner == place.rank)
        halo = split.halo(reach)
        self.routes = Routes.of(place, halo.messages.holder, halo.messages.target)
        self.sent = upload(halo.messages.item[halo.messages.holder == place.rank], place.device)

        # For each own piece, where its tokens from `reach` before its start to `reach` after it are.
        sources = np.zeros((len(own), 2 * reach), dtype=np.int64)
        arrives = halo.messages.target == place.rank
        sources[own.searchsorted(halo.piece[arrives]), reach - halo.distance[arrives]] = 1 + np.arange(arrives.sum())
        piece, within = expand(np.zeros_like(own), np.minimum(split.length[own], reach))
        sources[piece, reach + within] = 1 + arrives.sum() + np.arange(len(piece))
        self.heads = upload(offsets(split.length[own])[piece] + within, place.device)
        self.windows = upload(sources[piece[:, None], within[:, None] + np.arange(width)], place.device)


@cached(8)
def _plan(split: DocumentSplit, width: int, place: Place) -> _Plan:
    return _Plan(split, width, place)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, split: DocumentSplit, place: Place, exchange: Exchange
) -> Tensor:
    """`x` is `[real tokens, channels]`, and `weight` `[channels, width]`."""
    channels, width = weight.shape
    plan = _plan(split, width, place)
    halo = exchange.move(plan.routes, x.index_select(0, plan.sent))
    if not len(x):
        return x
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    out = conv1d(x.T[None], weight[:, None], bias, padding=width - 1, groups=channels)[0, :, : len(x)].T

    precise = accum_dtype(x.dtype)
    windows = torch.cat([x.new_zeros(1, channels), halo, x.index_select(0, plan.heads)])[plan.windows]
    heads = (windows.to(precise) * weight.T.to(precise)).sum(1)
    heads = heads if bias is None else heads + bias
    return out.index_copy(0, plan.heads, heads.to(x.dtype))
