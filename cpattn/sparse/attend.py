"""Attention over each query's chosen keys and its window, in one softmax.

Only the device knows which keys are chosen. So a rank fetches all that its queries may choose, and again in backward.
The fetched rows are those of tokens, and then any pooled ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels import dropout, sinks
from cpattn_kernels.kernel import Queries
from cpattn_kernels.merge import accum_dtype
from cpattn_kernels.runtime.caches import cached
from cpattn_kernels.sparse import choice
from cpattn_kernels.sparse.interface import Dropout, Forward, Keys, Request

from ..distributed.comm import Group
from ..sequence.mask import Mask
from ..utils.encoding import decode
from .chosen import chosen_items, rows_of_items
from .fetch import with_spare_row
from .operators import Function, Setting, register
from .seen import Intervals, Seen, most_pairs, seen_under, slices


class Arguments(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor | None
    pooled_k: Tensor | None
    pooled_v: Tensor | None
    sinks: Tensor | None
    indices: Tensor | None  # `[batch, tokens, choices, columns]`
    seed: Tensor | None
    window: Tensor | None  # an encoded `Mask`
    v_dim: int
    group: int
    scale: float
    dropout_p: float
    backend: str | None


class _Source(NamedTuple):
    seen: Seen
    k: Tensor
    v: Tensor | None

    def bring(self, groups: Sequence[Group]) -> Tensor:
        return self.seen.fetch.bring(groups, self.k if self.v is None else torch.cat([self.k, self.v], dim=3))


@cached(8)
def _within(documents: Mask, window: Mask | None) -> Mask:
    return Mask(bands=[]) if window is None else documents & window


class _Attend(Function):
    name, arguments, differentiable = "sparse_attention", Arguments, 6

    def __init__(self, given: Arguments, setting: Setting) -> None:
        self._given = given
        self._groups = setting.groups(given.group) if given.group > 1 else None
        site = setting.site
        window = _within(setting.documents, None if given.window is None else decode(Mask, given.window))
        if given.pooled_k is None:
            self._chosen = tokens = seen_under(setting.mask, site, None)
            self._sources = [_Source(tokens, given.k, given.v)]
            self._window = tokens.derive(window, lambda: Intervals(window, site, tokens.fetch))
        else:
            self._chosen, tokens = seen_under(setting.mask, site, self._groups), seen_under(window, site, None)
            self._sources = [_Source(tokens, given.k, given.v), _Source(self._chosen, given.pooled_k, given.pooled_v)]
            self._window = tokens.intervals
        self._choices = 1 if given.indices is None else given.indices.shape[2]
        request = Request(
            device=given.q.device,
            dtype=given.q.dtype,
            heads=given.q.shape[2],
            kv_heads=given.k.shape[2],
            choices=self._choices,
            qk_dim=given.q.shape[3],
            v_dim=given.v_dim,
            is_shared=given.v is None,
            has_dropout=given.dropout_p > 0,
            has_positive_scale=given.scale > 0,
            is_deterministic=setting.must_repeat_itself,
        )
        self._kernels = choice.choose(request, given.backend)

    @staticmethod
    def empty_results(given: Arguments) -> list[Tensor]:
        q = given.q
        return [q.new_empty(*q.shape[:3], given.v_dim), q.new_empty(*q.shape[:3], 1, dtype=accum_dtype(q.dtype))]

    def _as_keys(self, rows: Tensor) -> Keys:
        if self._given.v is None:
            return Keys.shared(rows, self._given.v_dim)
        k, v = rows.tensor_split([self._given.q.shape[3]], dim=2)
        return Keys(k, v, is_shared=False)

    def _pairs(self, queries: slice) -> Tensor:
        given, chosen = self._given, self._chosen
        if given.indices is None:
            rows = chosen.intervals.listed(queries)
        else:
            items = chosen_items(chosen, self._groups, queries, given.indices.flatten(0, 1)[queries])
            rows = rows_of_items(chosen, self._groups, queries, items)
        if not self._window.most:
            return rows
        if given.pooled_k is None:
            rows = rows.masked_fill(self._window.shows(queries, rows), -1)
        else:
            rows = (rows + len(self._sources[0].seen.fetch.places)).where(rows >= 0, -1)
        return torch.cat([self._window.listed(queries).expand(-1, self._choices, -1), rows], dim=2)

    def _dropout(self, queries: slice, pairs: Tensor) -> Dropout | None:
        """As in `attention`. A pooled key counts as lying a sequence's length after its last token."""
        given, length = self._given, self._chosen.site.length
        if given.seed is None:
            return None

        def key_positions() -> np.ndarray:
            places = (source.seen.fetch.places for source in self._sources)
            return np.concatenate([each % length + number * length for number, each in enumerate(places)])

        heads = given.q.shape[2]
        key = self._chosen.table(("dropout", self._sources[0].seen.fetch), key_positions)[pairs]
        own, head = self._chosen.own_places[queries, None, None], torch.arange(heads, device=key.device)[:, None]
        key = key.repeat_interleave(heads // self._choices, dim=1) if self._choices > 1 else key
        return Dropout(
            dropout.kept(given.seed, given.dropout_p, own // length, head, own % length, key), given.dropout_p
        )

    def _chunks(self) -> Iterator[tuple[slice, Tensor, Dropout | None]]:
        given = self._given
        per_index = given.group if given.pooled_k is None else 1
        chosen = self._chosen.intervals.most if given.indices is None else given.indices.shape[3] * per_index
        if columns := chosen + self._window.most:
            cost = columns * (self._choices if given.seed is None else given.q.shape[2])
            for queries in slices(len(self._window.counts), most_pairs(given.q.device) // cost):
                pairs = self._pairs(queries)
                yield queries, pairs, self._dropout(queries, pairs)

    def _fetched(self, groups: Sequence[Group]) -> Tensor:
        return with_spare_row(*(source.bring(groups) for source in self._sources))

    def forward(self, groups: Sequence[Group]) -> list[Tensor]:
        given, keys = self._given, self._as_keys(self._fetched(groups))
        out, lse = self.empty_results(given)
        q, out_rows, lse_rows = given.q.flatten(0, 1), out.zero_().flatten(0, 1), lse.fill_(-math.inf).flatten(0, 1)
        for queries, pairs, kept in self._chunks():
            out_rows[queries], lse_rows[queries, :, 0] = self._kernels.forward(
                q[queries], keys, pairs, given.scale, kept
            )
        if given.sinks is not None:
            sinks.add_(out, lse, given.sinks)
        return [out, lse]

    def backward(self, groups: Sequence[Group], results: list[Tensor], dout: Tensor) -> list[Tensor | None]:
        given, rows, (out, lse) = self._given, self._fetched(groups), results
        drows, dq = torch.zeros_like(rows, dtype=accum_dtype(rows.dtype)), given.q.new_zeros(given.q.shape)
        keys, into = self._as_keys(rows), self._as_keys(drows)
        q, dq_rows, *of_forward = (x.flatten(0, 1) for x in (given.q, dq, out, lse[..., 0], dout))
        for queries, pairs, kept in self._chunks():
            own = Forward(*(x[queries] for x in of_forward))
            dq_rows[queries] = self._kernels.backward(q[queries], keys, pairs, given.scale, kept, own, into)
        del rows, keys

        grads: list[Tensor | None] = [None] * 4  # of k, v, pooled_k and pooled_v
        parts = drows[:-1].split([len(source.seen.fetch.places) for source in self._sources])
        for number, (source, part) in enumerate(zip(self._sources, parts, strict=True)):
            returned = source.seen.fetch.give_back(groups, part, source.k)
            grads[2 * number : 2 * number + 2] = returned.tensor_split([given.q.shape[3]], dim=3)
        dsinks = None if given.sinks is None else sinks.gradient(Queries(given.q, out, lse, dout), given.sinks)
        return [dq, *grads, dsinks]


attend = register(_Attend)
