"""Attention of new tokens over a cache: store their keys, then move either the keys or the results.

| The step                                   | The path         | What travels        |
|--------------------------------------------|------------------|---------------------|
| One token per sequence, on every rank      | `_decode_tokens` | `out` and `lse`     |
| Few tokens beside the context              | `decode`         | `out` and `lse`     |
| Many tokens, or tokens split between ranks | `prefill`        | as a strategy has it |
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels import sinks
from cpattn_kernels.decoding import single_token
from cpattn_kernels.decoding.multi_token import Decoder
from cpattn_kernels.dispatch import dispatcher
from cpattn_kernels.indexing.ranges import Ints, expand, offsets
from cpattn_kernels.indexing.rows import Rows
from cpattn_kernels.kernel import ANY_MASK, Backend, Request
from cpattn_kernels.merge import accum_dtype, merge_all
from cpattn_kernels.runtime import gpu, uploads
from cpattn_kernels.runtime.caches import cached
from cpattn_kernels.runtime.uploads import upload
from cpattn_kernels.scores import Scores

from ..distributed import agreement, comm
from ..distributed.group_spec import GroupSpec
from ..distributed.routing import Route
from ..distributed.sharding import Sharding, state_of
from ..ops import operators
from ..ops.call import Call
from ..ops.prepare import place
from ..ops.setup import Setup, setup_of
from ..sequence import geometry
from ..sequence.layout import Layout, runs_of
from ..sequence.mask import Mask, with_documents
from ..utils import checks
from ..utils.encoding import encode
from .arriving import Arriving, TokenRows
from .pages import Step
from .store import Layer, Store

T = TypeVar("T")
OutAndMaxLogit = tuple[Tensor, Tensor | None]


def _route(groups: Sequence[comm.Group], rank: int, rows: Tensor, holder: Ints, target: Ints) -> Tensor:
    return Route([group.size for group in groups], rank, holder, target, rows.device).move(groups, rows)


@cached(64)
def _backend(request: Request, switched_off: str) -> Backend:
    """Triton's kernels if they can run, since only they read pages in place."""
    request = request._replace(features=request.features | {ANY_MASK}, work="packed")
    request = request._replace(has_documents=True, has_padding=True)  # the pool's free rows may hold anything
    forced = None if dispatcher.refusal("triton", request, switched_off) else "triton"
    return dispatcher.choose(request, forced, switched_off)


@cached(64)
def _diagonals(mask: Mask) -> tuple[int, int]:
    """A query sees the keys where `lo <= key - query <= hi`."""
    left, right = geometry.reach(mask)
    return -left, 0 if mask.causal else right


def _token_rows(step: Step, arriving: Arriving) -> Rows:
    return step.derive(("tokens", arriving.starts.tobytes()), lambda: Rows(arriving.starts, arriving.starts + step.new))


def _calling(
    cache: Store, group_spec: GroupSpec | None, layer_number: int, call: Call, arriving: Arriving | TokenRows
) -> AbstractContextManager[Sequence[comm.Group]]:
    """The groups, once the ranks agree on the step."""
    if group_spec is None:
        return nullcontext(())
    step, q = cache.step, call.inputs.q
    sharding = arriving.sharding if isinstance(arriving, Arriving) else None

    def spelt_out() -> Arriving:
        return arriving if isinstance(arriving, Arriving) else arriving.spelt_out(step)

    def fields() -> agreement.Fields:
        layout = sharding.layout if sharding else Layout.contiguous(q.shape[1], 1)
        own = {"layer_number": layer_number, "where the sequences start": agreement.short(spelt_out().starts)}
        return cache.shared_fields() | own | call.shared_fields(layout, layout)

    operation = "attention over a cache"
    if sharding is not None:
        return group_spec.calling(q.device, operation, fields, [state_of(sharding).checksum])
    return group_spec.calling(q.device, operation, fields, alike=lambda: _token_rows(step, spelt_out()).take(q))


def _scores(call: Call, setup: Setup) -> Scores:
    q, slopes = call.inputs.q, call.inputs.slopes
    if slopes is None and not call.options.return_max_logit:
        return setup.plain_scores
    max_logit = None
    if call.options.return_max_logit:
        max_logit = q.new_full((1, 1, q.shape[2], 1), -math.inf, dtype=accum_dtype(q.dtype))
    return Scores(call.options.scale, call.options.softcap, slopes=slopes, max_logit=max_logit)


def _max_logit(scores: Scores, groups: Sequence[comm.Group]) -> Tensor | None:
    return None if scores.max_logit is None else comm.largest(groups, scores.max_logit.flatten())


class _GeneralStep:
    """One layer's work in a step whose tables are built on the host."""

    def __init__(self, cache: Store, layer: Layer, call: Call, arriving: Arriving) -> None:
        self.cache = cache
        self.layer = layer
        self.call = call
        self.arriving = arriving
        self.step = cache.step
        self.rank = cache.rank
        self.ranks = cache.table.ranks
        self.mask = call.decoded_mask()
        self.stops = arriving.starts + self.step.new

    def _derive(self, name: Hashable, make: Callable[[], T]) -> T:
        layout = self.arriving.sharding and self.arriving.sharding.layout
        return self.step.derive((name, self.arriving.starts.tobytes(), layout), make)

    def moves_results(self) -> bool:
        """Whether the queries should meet the keys where they lie: in decoding, and where that sends less."""
        step, heads, kv_heads = self.step, self.call.inputs.q.shape[2], self.call.inputs.k.shape[2]
        if self.arriving.sharding is not None or not step.new_tokens:
            return False
        result_rows = len(step.new) * step.new.max() * heads * max(self.ranks, 2)
        key_rows = 2 * step.lengths.sum() * kv_heads
        return bool(step.is_decoding or result_rows < key_rows)

    def store(self, groups: Sequence[comm.Group]) -> None:
        k, v, sharding = self.call.inputs.k, self.call.inputs.v, self.arriving.sharding

        def find() -> tuple[Ints, Ints, Tensor, Tensor]:
            target, pool_row = self.step.destinations(self.ranks)
            _, source = expand(self.arriving.starts, self.stops)
            holder = target
            if sharding is not None:
                holder = runs_of(sharding.layout).owner_of(source)
                source = runs_of(sharding.layout).row_of(source)
            source, pool_row = source[holder == self.rank], pool_row[target == self.rank]
            return holder, target, upload(source, k.device), upload(pool_row, k.device)

        holder, target, sources, pool_rows = self._derive("store", find)
        k, v = k[0, sources], v[0, sources]
        if sharding is not None:
            both = _route(groups, self.rank, torch.cat([k, v], 2), holder, target)
            k, v = both.split([k.shape[2], v.shape[2]], 2)
        self.layer.k[0].index_copy_(0, pool_rows, k)
        self.layer.v[0].index_copy_(0, pool_rows, v)

    def decoder(self, backend: Backend) -> Decoder:
        inputs, step = self.call.inputs, self.step
        lo, hi = _diagonals(self.mask)
        heads, kv_heads = inputs.q.shape[2], inputs.k.shape[2]
        by_position = inputs.slopes is not None or self.call.options.return_max_logit

        def make() -> Decoder:
            return Decoder(
                backend,
                step.held(self.rank, self.ranks),
                past=step.past,
                new=step.new,
                lo=lo,
                hi=hi,
                heads=heads,
                kv_heads=kv_heads,
                by_position=by_position,
            )

        return step.derive((backend, lo, hi, heads, kv_heads, by_position), make)

    def decode(self, decoder: Decoder, scores: Scores, groups: Sequence[comm.Group]) -> OutAndMaxLogit:
        """Every rank attends to the keys that it holds, and only `out` and `lse` travel."""
        q, new, tokens = self.call.inputs.q, self.step.new, _token_rows(self.step, self.arriving)
        starts = np.arange(len(new)) * new.max()
        unpadded = self.step.derive("unpadded", lambda: Rows(starts, starts + new))
        padded = q.new_zeros(1, len(new) * int(new.max()), *q.shape[2:])
        unpadded.put(padded, tokens.take(q))
        results = decoder(padded[0].unflatten(0, (len(new), -1)), self.layer.k, self.layer.v, scores)
        parts = comm.gather(groups, unpadded.take(torch.cat(results, 3).flatten(0, 1)[None]))
        merged, lse = merge_all(parts[..., :-1], parts[..., -1:])
        if self.call.inputs.sinks is not None:
            sinks.add_(merged, lse, self.call.inputs.sinks)
        out = q.new_zeros(*q.shape[:3], merged.shape[2])
        tokens.put(out, merged[None].to(q.dtype))
        return out, _max_logit(scores, groups)

    def prefill(self, group_spec: GroupSpec | None) -> OutAndMaxLogit:
        """Cross attention to all that the cache holds, under the call's strategy."""
        key_rows, kv_sharding = self.cache.keys()
        q, sharding = self.call.inputs.q, self.arriving.sharding
        bounds = offsets(self.step.lengths)
        query_spans = np.stack([self.arriving.starts, self.stops], axis=1)
        mask = with_documents(self.mask, query_spans, np.stack([bounds[:-1], bounds[1:]], axis=1))
        own_sharding = None
        if group_spec is not None and sharding is None:
            sharding = own_sharding = Sharding(group_spec, self.rank, Layout.zigzag(q.shape[1], self.ranks, mask), None)
            q = sharding.shard(q, 1)
        encodings = place(mask, sharding, None).encodings.without_checksums()
        encodings = encodings._replace(kv_layout=encode(kv_sharding.layout) if kv_sharding else None)
        call = self.call.with_inputs(q=q, k=key_rows.take(self.layer.k), v=key_rows.take(self.layer.v))
        results = operators.attend(call._replace(encodings=encodings))
        return own_sharding.unshard(results.out, 1) if own_sharding else results.out, results.max_logit


def _decode_tokens(
    cache: Store,
    layer: Layer,
    call: Call,
    setup: Setup,
    decoder: single_token.TokenDecoder,
    rows: TokenRows,
    groups: Sequence[comm.Group],
) -> OutAndMaxLogit:
    inputs, scores = call.inputs, _scores(call, setup)
    work = single_token.Work(
        q=inputs.q,
        new_k=inputs.k,
        new_v=inputs.v,
        k_pool=layer.k,
        v_pool=layer.v,
        tables=cache.token_tables(setup.signature.device),
        is_packed=rows.is_packed,
        window=-_diagonals(setup.mask)[0],
        scores=scores,
    )
    if groups:
        out = decoder.finish(comm.gather(groups, decoder.partial(work)), inputs.sinks, inputs.q.dtype)
    else:
        out = decoder.whole(work, inputs.sinks)
    return out, _max_logit(scores, groups)


def _attend(
    cache: Store,
    layer: Layer,
    layer_number: int,
    call: Call,
    arriving: Arriving | TokenRows,
    group_spec: GroupSpec | None,
) -> OutAndMaxLogit:
    setup = setup_of(call)
    request, switched_off = setup.request("forward"), call.options.switched_off
    if isinstance(arriving, TokenRows):
        decoder = single_token.decoder_for(_backend(request, switched_off).name, request)
        if decoder is not None:
            with _calling(cache, group_spec, layer_number, call, arriving) as groups:
                return _decode_tokens(cache, layer, call, setup, decoder, arriving, groups)
        arriving = arriving.spelt_out(cache.step)

    uploads.refuse_if_capturing(request.device)
    work = _GeneralStep(cache, layer, call, arriving)
    general = work.decoder(_backend(request, switched_off)) if work.moves_results() else None
    with _calling(cache, group_spec, layer_number, call, arriving) as groups:
        work.store(groups)
        if general is not None:
            return work.decode(general, _scores(call, setup), groups)
    return work.prefill(group_spec)


class _NoGradient(torch.autograd.Function):
    """Without this, backward would pass attention by in silence."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], OutAndMaxLogit], *inputs: Tensor | None) -> OutAndMaxLogit:
        out, max_logit = run()
        if max_logit is not None:
            ctx.mark_non_differentiable(max_logit)
        return out, max_logit

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError("attention over inference_params has no gradient; train without the cache")


def attend(
    cache: Store,
    layer_number: int,
    call: Call,
    arriving: Arriving | TokenRows,
    group_spec: GroupSpec | None,
    ranks: int,
) -> OutAndMaxLogit:
    """`call` has one batch row, and a mask without documents."""
    inputs, device = call.inputs, call.inputs.q.device
    checks.plain_autograd("attention over inference_params", inputs)
    layer = cache.layer_for(layer_number, inputs.k, inputs.v, group_spec, ranks)

    def run() -> OutAndMaxLogit:
        if torch.is_autocast_enabled(device.type):
            with torch.autocast(device.type, enabled=False):
                return run()
        return _attend(cache, layer, layer_number, call, arriving, group_spec or cache.group_spec)

    differentiable = inputs.q, inputs.k, inputs.v, inputs.sinks
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in differentiable):
        results = _NoGradient.apply(run, *differentiable)
    else:
        results = run()
    layer.step = cache.step.number
    layer.is_captured = layer.is_captured or gpu.is_capturing(device)
    return results
