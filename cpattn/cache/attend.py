"""Attention of new tokens over a cache: store their keys, then move either the keys or the results."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels import dispatch, sinks
from cpattn_kernels.decoding import Decoder
from cpattn_kernels.merge import merge_all, wide
from cpattn_kernels.ranges import Ints, expand, offsets
from cpattn_kernels.rows import Rows, upload
from cpattn_kernels.scores import Scores

from .. import agreement, comm, geometry, operators
from ..arguments import place
from ..call import Arguments
from ..layout import Layout
from ..mask import with_documents
from ..sharding import Sharding
from ..team import Team
from .params import InferenceParams, Layer


class Arriving(NamedTuple):
    """Where a step's new tokens lie in the one packed row of `q`, `k` and `v`."""

    starts: Ints  # of each sequence, in the whole row
    sharding: Sharding | None  # `None` if every rank has the whole row


def _route(groups: Sequence[comm.Group], rank: int, rows: Tensor, holder: Ints, target: Ints) -> Tensor:
    """Move each token from its `holder` to its `target`, along one axis of the mesh at a time."""
    stride = 1
    for group in groups:
        here, there = holder // stride % group.size, target // stride % group.size
        following = holder + (there - here) * stride
        peers = there[holder == rank], here[following == rank]
        counts = (dict(enumerate(np.bincount(side, minlength=group.size).tolist())) for side in peers)
        rows = group.all_to_all(rows[upload(peers[0].argsort(kind="stable"), rows.device)], *counts).wait()
        rows = rows[upload(peers[1].argsort(kind="stable").argsort(), rows.device)]
        holder, stride = following, stride * group.size
    return rows


class _Call:
    def __init__(self, cache: InferenceParams, layer: Layer, call: Arguments, arriving: Arriving, team: Team | None):
        self.cache, self.layer, self.call, self.arriving, self.team = cache, layer, call, arriving, team
        self.step, (self.rank, self.ranks) = cache._current(), cache._place()
        self.mask, self.stops = call.decoded_mask(), arriving.starts + self.step.new
        self.tokens = self._derive("tokens", lambda: Rows(arriving.starts, self.stops))

    def _derive(self, name: str, make: Any) -> Any:
        layout = self.arriving.sharding and self.arriving.sharding.layout
        return self.step.derive((name, self.arriving.starts.tobytes(), layout), make)

    def moves_results(self) -> bool:
        """Whether the queries should meet the keys where they lie: in decoding, and where that sends less."""
        step, heads, kv_heads = self.step, self.call.q.shape[2], self.call.k.shape[2]
        if self.arriving.sharding is not None or not step.new.any():
            return False
        results, keys = len(step.new) * step.new.max() * heads * max(self.ranks, 2), 2 * step.lengths.sum() * kv_heads
        return bool(step.new.max() == 1 or results < keys)

    @contextmanager
    def calling(self, layer_number: int) -> Iterator[list[comm.Group]]:
        if self.team is None:
            yield []
            return
        sharding, q = self.arriving.sharding, self.call.q

        def fields() -> dict[str, Any]:
            layout = sharding.layout if sharding else Layout.contiguous(q.shape[1], 1)
            own = {"layer_number": layer_number, "where the sequences start": agreement.short(self.arriving.starts)}
            return self.cache._fields() | own | self.call.shared_fields((layout, layout))

        batch, alike = (sharding._batch, None) if sharding else (None, self.tokens.take(q))
        with self.team.calling(q.device, "attention over a cache", fields, batch, alike) as groups:
            yield groups

    def store(self, groups: list[comm.Group]) -> None:
        (k, v), sharding = self.call[1:3], self.arriving.sharding

        def find() -> tuple[Ints, Ints, Tensor, Tensor]:
            target, row = self.step.destinations(self.ranks)
            source, holder = expand(self.arriving.starts, self.stops)[1], target
            if sharding is not None:
                holder = sharding.layout._owner_of(source)
                source = sharding.layout._rows(source)
            source, row = source[holder == self.rank], row[target == self.rank]
            return holder, target, upload(source, k.device), upload(row, k.device)

        holder, target, sources, rows = self._derive("store", find)
        k, v = k[0, sources], v[0, sources]
        if sharding is not None:
            k, v = _route(groups, self.rank, torch.cat([k, v], 2), holder, target).split([k.shape[2], v.shape[2]], 2)
        self.layer.k[0].index_copy_(0, rows, k)
        self.layer.v[0].index_copy_(0, rows, v)

    def decoder(self) -> Decoder:
        call, step, request = self.call, self.step, self.call.request(backward=False)
        # Only Triton's kernel reads pages in place.
        request = request._replace(features=request.features | {"irregular mask"})
        forced = None if dispatch.refusal("triton", request, call.switched_off) else "triton"
        backend = dispatch.choose(request, forced, call.switched_off)
        left, right = geometry.reach(self.mask)
        by_head = call.slopes is not None or call.return_max_logit
        shape = (-left, 0 if self.mask.causal else right), (call.q.shape[2], call.k.shape[2]), by_head
        return step.derive(
            (backend, shape), lambda: Decoder(backend, step.held(self.rank, self.ranks), step.past, step.new, *shape)
        )

    def decode(self, decoder: Decoder, groups: list[comm.Group]) -> tuple[Tensor, Tensor]:
        """Every rank attends to the keys that it holds, and only `out` and `lse` travel."""
        call, new, q = self.call, self.step.new, self.call.q
        starts = np.arange(len(new)) * new.max()
        real = self.step.derive("real", lambda: Rows(starts, starts + new))
        padded = q.new_zeros(1, len(new) * int(new.max()), *q.shape[2:])
        real.put(padded, self.tokens.take(q))
        largest = q.new_full((1, 1, q.shape[2], 1), -math.inf, dtype=wide(q.dtype))
        scores = Scores(call.scale, slopes=call.slopes, max_logit=largest if call.return_max_logit else None)
        results = decoder(padded[0].unflatten(0, (len(new), -1)), self.layer.k, self.layer.v, scores)
        parts = comm.gather(groups, real.take(torch.cat(results, 3).flatten(0, 1)[None]))
        merged, lse = merge_all(parts[..., :-1], parts[..., -1:])
        if call.sinks is not None:
            sinks.add_(merged, lse, call.sinks)
        out = q.new_zeros(*q.shape[:3], merged.shape[2])
        self.tokens.put(out, merged[None].to(q.dtype))
        return out, comm.largest(groups if call.return_max_logit else [], largest.flatten())

    def prefill(self) -> tuple[Tensor, Tensor]:
        """Cross attention to all that the cache holds, under the call's strategy."""
        (rows, keys), q, queries = self.cache._keys(), self.call.q, self.arriving.sharding
        bounds = offsets(self.step.lengths)
        spans = np.stack([self.arriving.starts, self.stops], axis=1), np.stack([bounds[:-1], bounds[1:]], axis=1)
        mask, own = with_documents(self.mask, *spans), None
        if self.team is not None and queries is None:
            queries = own = Sharding(self.team, self.rank, Layout.zigzag(q.shape[1], self.ranks, mask), None)
            q = own.shard(q, 1)
        placement = place(mask, queries, None)
        call = self.call._replace(
            q=q, k=rows.take(self.layer.k), v=rows.take(self.layer.v), mask=placement.mask, layout=placement.layout,
            kv_layout=keys.layout._tensor if keys else None, team=placement.team,
        )  # fmt: skip
        out, _, largest, _ = operators.forward(*call)
        return own.unshard(out, 1) if own else out, largest


class _NoGradient(torch.autograd.Function):
    """Without this, backward would pass attention by in silence."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor | None) -> Tensor:
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError("attention over inference_params has no gradient; train without the cache")


def attend(
    cache: InferenceParams, layer_number: int, call: Arguments, arriving: Arriving, team: Team | None, ranks: int
) -> tuple[Tensor, Tensor]:
    """`out` and the largest logits. `call` has one batch row, and a mask without documents."""
    layer = cache._layer(layer_number, call.k, call.v, team, ranks)
    work = _Call(cache, layer, call, arriving, team or cache._team)
    with torch.no_grad(), torch.autocast(call.q.device.type, enabled=False):
        decoder = work.decoder() if work.moves_results() else None
        with work.calling(layer_number) as groups:
            work.store(groups)
            results = decoder and work.decode(decoder, groups)
        out, largest = results or work.prefill()
    layer.step = work.step.number
    return _NoGradient.apply(out, *call[:4]), largest
