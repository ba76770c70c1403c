"""The indexer's loss of DeepSeek V3.2 (https://arxiv.org/abs/2512.02556), a chunk of queries at a time.

    target = the attention weights, summed over the heads and normalised
    loss   = sum over keys of  target * (log(target) - log_softmax(scores))
    dloss / dscores = softmax(scores) - target

Backward computes both distributions again, so nothing is kept for a pair.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cpattn_kernels.indexing.rows import Rows
from cpattn_kernels.merge import accum_dtype
from cpattn_kernels.sparse import choice
from cpattn_kernels.sparse.interface import Keys, Request, shown

from ..distributed.comm import Group
from .chosen import chosen_items, rows_of_items
from .fetch import with_spare_row
from .operators import Function, Setting, register
from .seen import most_pairs, seen_under, slices
from .select import Indexer


class Arguments(NamedTuple):
    index_q: Tensor
    index_k: Tensor
    weights: Tensor | None
    q: Tensor
    k: Tensor
    indices: Tensor | None  # `[batch, tokens, choices, columns]`
    scale: float
    group: int
    pooled: bool
    k_pooled: bool
    choices: int
    relu: bool
    backend: str | None


class _Side(NamedTuple):
    """The indexer's part of a chunk, or attention's."""

    pairs: Tensor
    keys: Rows | None = None  # for dense pairs

    def take(self, fetched: Tensor) -> Tensor:
        return fetched if self.keys is None else self.keys.take(fetched[None])[0]


class _Loss(Function):
    name, arguments, differentiable = "indexer_loss", Arguments, 3

    def __init__(self, given: Arguments, setting: Setting) -> None:
        self._given = given
        self._groups = groups = setting.groups(given.group) if given.group > 1 else None
        self._of_indexer = seen_under(setting.mask, setting.site, groups if given.pooled else None)
        self._of_attention = seen_under(setting.mask, setting.site, groups if given.k_pooled else None)
        self._indexer = Indexer.of(given.index_q, given.weights, given.relu, given.choices, given.backend, setting)
        q, k = given.q, given.k
        request = Request(q.device, q.dtype, q.shape[2], k.shape[2], given.choices, q.shape[3], "softmax")
        self._kernels = choice.choose(request, given.backend)

    @staticmethod
    def empty_results(given: Arguments) -> list[Tensor]:
        return [given.q.new_empty(given.q.shape[:2], dtype=accum_dtype(given.index_q.dtype))]

    def _listed(self, queries: slice, items: Tensor) -> tuple[slice, _Side, _Side]:
        scored = rows_of_items(self._of_indexer, self._groups, queries, items)
        if self._of_attention is self._of_indexer:
            return queries, _Side(scored), _Side(scored)
        tokens = rows_of_items(self._of_attention, self._groups, queries, items.where(scored >= 0, -1))
        return queries, _Side(scored), _Side(tokens)

    def _chunks(self) -> Iterator[tuple[slice, _Side, _Side]]:
        given, seen = self._given, self._of_indexer
        if given.indices is None and seen is self._of_attention:
            for chunk in seen.intervals.dense_chunks(given.choices):
                side = _Side(seen.dense_pairs(chunk, given.choices), chunk.keys)
                yield chunk.queries, side, side
            return
        columns = seen.intervals.most if given.indices is None else given.indices.shape[3]
        height = most_pairs(given.q.device) // max(columns * given.group * given.choices, 1)
        for queries in slices(len(seen.intervals.counts) if columns else 0, height):
            if given.indices is not None:
                indices = given.indices.flatten(0, 1)[queries]
                yield self._listed(queries, chosen_items(seen, self._groups, queries, indices))
            elif self._groups is not None:
                items = seen.group_of_place(self._groups)[seen.key_places[seen.intervals.listed(queries)]]
                yield self._listed(queries, items.expand(-1, given.choices, -1))

    def _target(self, queries: slice, k: Tensor, side: _Side, columns: int) -> Tensor:
        """A group's is the sum of its tokens'."""
        q, k, scale = self._given.q.flatten(0, 1)[queries], side.take(k), self._given.scale
        _, lse = self._kernels.forward(q, Keys.shared(k, 1), side.pairs, scale, None)
        target = self._kernels.head_sums(q, k, side.pairs, "softmax", lse, scale).unflatten(2, (columns, -1)).sum(3)
        return target / target.sum(2, keepdim=True).clamp_min(torch.finfo(target.dtype).tiny)

    def _distributions(self, index_k: Tensor, k: Tensor) -> Iterator[tuple[slice, _Side, Tensor, Tensor]]:
        """For each chunk: the target, and the logarithm of the indexer's. Both are 0 where there is no pair."""
        for queries, side, of_attention in self._chunks():
            hidden = ~shown(side.pairs)
            scores = self._indexer.scores(queries, side.take(index_k), side.pairs).masked_fill_(hidden, -math.inf)
            target = self._target(queries, k, of_attention, scores.shape[2]).to(scores.dtype)
            yield queries, side, target, scores.log_softmax(2).masked_fill_(hidden, 0)

    def _fetched(self, groups: Sequence[Group]) -> tuple[Tensor, Tensor]:
        index_k = self._of_indexer.fetch.bring(groups, self._given.index_k)[:, None]
        return with_spare_row(index_k), with_spare_row(self._of_attention.fetch.bring(groups, self._given.k))

    def forward(self, groups: Sequence[Group]) -> list[Tensor]:
        (loss,) = self.empty_results(self._given)
        by_query = loss.zero_().view(-1)
        for queries, _, target, log_guess in self._distributions(*self._fetched(groups)):
            by_query[queries] = (target.xlogy(target) - target * log_guess).sum(2).mean(1)
        return [loss]

    def backward(self, groups: Sequence[Group], results: list[Tensor], dout: Tensor) -> list[Tensor | None]:
        given, (kernels, term, q, weights), (index_k, k) = self._given, self._indexer, self._fetched(groups)
        dq, dweights, dk = q.new_zeros(q.shape), torch.zeros_like(weights), weights.new_zeros(index_k.shape)
        for queries, side, target, log_guess in self._distributions(index_k, k):
            dscores = (log_guess.exp_() - target) * (dout.flatten()[queries, None, None] / given.choices)
            own_k = side.take(index_k)
            own_dk = dk if side.keys is None else dk.new_zeros(own_k.shape)
            dq[queries], dweights[queries] = kernels.head_sums_backward(
                q[queries], own_k, side.pairs, term, weights[queries], dscores, own_dk
            )
            if side.keys is not None:
                side.keys.add(dk[None], own_dk[None])
        returned = self._of_indexer.fetch.give_back(groups, dk[:-1, 0], given.index_k)
        of_weights = None if given.weights is None else dweights.view(given.weights.shape).to(given.weights.dtype)
        return [dq.view(given.index_q.shape), returned, of_weights]


loss = register(_Loss)
