"""Choosing each query's keys by the indexer's scores, a chunk of queries at a time.

The indexer is that of DeepSeek V3.2 (https://arxiv.org/abs/2512.02556):

    score(query, key) = sum over heads of  weight[query, head] * relu(q[query, head] . k[key])
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Ints
from cpattn_kernels.merge import accum_dtype
from cpattn_kernels.sparse import choice
from cpattn_kernels.sparse.interface import Kernels, Request, Term
from cpattn_kernels.sparse.top_k import best_columns

from ..distributed.comm import Group
from ..sequence import geometry
from .operators import Function, Setting, register
from .seen import DenseChunk, seen_under


class Indexer(NamedTuple):
    """This rank's queries, row after row."""

    kernels: Kernels
    term: Term
    q: Tensor
    weights: Tensor

    @staticmethod
    def of(
        q: Tensor, weights: Tensor | None, relu: bool, choices: int, backend: str | None, setting: Setting
    ) -> Indexer:
        term: Term = "relu" if relu else "linear"
        request = Request(q.device, q.dtype, q.shape[2], 1, choices, q.shape[3], term)
        kernels = choice.choose(request._replace(is_deterministic=setting.must_repeat_itself), backend)
        weights = q.new_ones(q.shape[:3]) if weights is None else weights
        return Indexer(kernels, term, q.flatten(0, 1), weights.flatten(0, 1).to(accum_dtype(q.dtype)))

    def scores(self, queries: slice, k: Tensor, pairs: Tensor) -> Tensor:
        return self.kernels.head_sums(self.q[queries], k, pairs, self.term, self.weights[queries])


class Arguments(NamedTuple):
    q: Tensor
    k: Tensor
    weights: Tensor | None
    budget: int
    group: int
    pooled: bool
    local: int
    unfinished: bool
    choices: int
    relu: bool
    backend: str | None


class _Select(Function):
    """An *item* is what is chosen: a token, which is known by its place, or a group, by its number."""

    name, arguments = "select_keys", Arguments

    def __init__(self, given: Arguments, setting: Setting) -> None:
        self._given = given
        self._groups = setting.groups(given.group) if given.group > 1 else None
        if given.local:
            geometry.refuse_tree(setting.mask, "local counts", "give sparse_attention a window from Mask.tree")
        self._seen = seen_under(setting.mask, setting.site, self._groups if given.pooled else None)
        self._indexer = Indexer.of(given.q, given.weights, given.relu, given.choices, given.backend, setting)

    @staticmethod
    def empty_results(given: Arguments) -> list[Tensor]:
        return [
            given.q.new_empty(*given.q.shape[:2], given.choices, given.budget + given.unfinished, dtype=torch.int32)
        ]

    def _items(self, places: Tensor) -> Tensor:
        return places if self._groups is None else self._seen.group_of_place(self._groups)[places]

    def _positions(self, items: Tensor) -> Tensor:
        """Of their first tokens. -1 stays."""
        groups, length = self._groups, self._seen.site.length
        if groups is None:
            return (items % length).where(items >= 0, -1)
        return self._seen.table(("first of group", groups), lambda: groups.members[:, 0] % length)[items]

    def _scores(self, chunk: DenseChunk, k: Tensor) -> Tensor:
        """Finite for every pair, and `-inf` elsewhere."""
        pairs = self._seen.dense_pairs(chunk, self._given.choices)
        if self._seen.intervals.counts[chunk.queries].max() <= self._given.budget:  # all are chosen
            scores = k.new_zeros(pairs.shape, dtype=accum_dtype(k.dtype))
        else:
            scores = self._indexer.scores(chunk.queries, chunk.keys.take(k[None])[0], pairs)
        return scores.nan_to_num_(nan=torch.finfo(scores.dtype).min).masked_fill_(~pairs, -math.inf)

    def _by_block(self, chunk: DenseChunk, scores: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        """A column for each group, with the score of its best token."""
        assert self._groups is not None
        first, last = self._groups.of_place[self._seen.fetch.places[[chunk.span.start, chunk.span.stop - 1]]].tolist()
        best = scores.new_full((*scores.shape[:2], last + 1 - first), -math.inf)
        best.scatter_reduce_(2, (items.long() - first).expand_as(scores), scores, "amax")
        return best, torch.arange(first, last + 1, dtype=torch.int32, device=scores.device)

    def _best(self, chunk: DenseChunk, k: Tensor) -> Tensor:
        given, seen = self._given, self._seen
        scores, items = self._scores(chunk, k), self._items(chunk.keys.take(seen.key_places[None])[0])
        if given.group > 1 and not given.pooled:
            scores, items = self._by_block(chunk, scores, items)
        if given.local:
            behind = self._items(seen.own_places[chunk.queries])[:, None, None] - items
            scores.masked_fill_((behind >= 0) & (behind < given.local) & (scores > -math.inf), math.inf)
        return self._positions(torch.cat([items, items.new_full([1], -1)])[best_columns(scores, given.budget)])

    def _unfinished(self) -> Tensor:
        """Each query's own group, unless the query is its last token."""
        seen, groups = self._seen, self._groups
        assert groups is not None

        def table() -> Ints:
            own = seen.site.own_places()
            members = np.append(groups.members[:, [0, -1]], [[-1, -1]], axis=0)[groups.of_place[own]]
            return np.where((members[:, 0] >= 0) & (members[:, 1] != own), members[:, 0] % seen.site.length, -1)

        return seen.table("unfinished", table)[:-1]

    def forward(self, groups: Sequence[Group]) -> list[Tensor]:
        given, seen = self._given, self._seen
        k = seen.fetch.bring(groups, given.k)[:, None].contiguous()
        (result,) = self.empty_results(given)
        by_query = result.fill_(-1).flatten(0, 1)
        for chunk in seen.intervals.dense_chunks(given.choices):
            best = self._best(chunk, k)
            by_query[chunk.queries, :, : best.shape[2]] = best
        if given.unfinished:
            by_query[:, :, -1] = self._unfinished()[:, None]
        return [result]


select = register(_Select)
