"""Sparse attention in PyTorch, a few queries at a time. It serves every request.

In the products, `q` is a query, `c` a column and `d` a head's numbers. A *unit* `u` is the heads `g` that have both
their key head and their pairs in common.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..merge import accum_dtype
from .interface import Dropout, Forward, Kernels, Keys, Request, Term, is_dense, shown

_MOST_ELEMENTS = {"cpu": 2**19, "cuda": 2**26}  # of a temporary. On a CPU it should stay in the cache.
_LEAST_DENSE_QUERIES = 16  # dense keys are read once for all of them
_TILE = 32  # a multiple of the rows and columns that a matrix product computes together


class _Chunk:
    """Some queries with their pairs."""

    def __init__(self, queries: slice, pairs: Tensor, k: Tensor) -> None:
        self.queries = queries
        self._pairs = pairs[queries]
        self._dtype = accum_dtype(k.dtype)
        self._units = max(pairs.shape[1], k.shape[1])
        self.hidden = ~shown(self._pairs)[:, :, None]  # `[q, u or 1, 1, c]`
        if not is_dense(pairs):
            head = torch.arange(self._units, device=k.device)[:, None] * k.shape[1] // self._units
            self._rows, self._heads = self._pairs.remainder(len(k)).long(), head

    def by_unit(self, x: Tensor) -> Tensor:
        """From `[all queries, heads, ...]` to `[q, u, g, ...]`."""
        return x[self.queries].unflatten(1, (self._units, -1)).to(self._dtype)

    def take(self, x: Tensor) -> Tensor:
        """`[q, u, c, d]`, or for dense pairs `[u, c, d]`."""
        if is_dense(self._pairs):
            return x.transpose(0, 1).to(self._dtype).expand(self._units, -1, -1)
        if x.shape[1] == 1:
            return x[:, 0].index_select(0, self._rows.flatten()).view(*self._rows.shape, -1).to(self._dtype)
        return x[self._rows, self._heads].to(self._dtype)

    def products(self, x: Tensor, taken: Tensor) -> Tensor:
        """`[q, u, g, c]`, from `[q, u, g, d]`."""
        return torch.einsum("qugd,ucd->qugc", x, taken) if is_dense(self._pairs) else x @ taken.mT

    def mix(self, weights: Tensor, taken: Tensor) -> Tensor:
        """`[q, heads, d]`, from `[q, u, g, c]`."""
        mixed = torch.einsum("qugc,ucd->qugd", weights, taken) if is_dense(self._pairs) else weights @ taken
        return mixed.flatten(1, 2)

    def add_to_keys(self, total: Tensor, weights: Tensor, x: Tensor) -> None:
        """The backward pass of `take` and `products`. For dense pairs there is one key head."""
        if is_dense(self._pairs):
            total[:, 0] += torch.einsum("qugc,qugd->cd", weights, x)
        elif total.shape[1] == 1:
            total[:, 0].index_add_(0, self._rows.flatten(), (weights.mT @ x).flatten(0, 2))
        else:
            total.index_put_((self._rows, self._heads), weights.mT @ x, accumulate=True)


def _most_elements(like: Tensor) -> int:
    return _MOST_ELEMENTS.get(like.device.type, _MOST_ELEMENTS["cuda"])


def _chunks(q: Tensor, k: Tensor, pairs: Tensor) -> Iterator[_Chunk]:
    queries, choices, columns = pairs.shape
    per_column = q.shape[1] if is_dense(pairs) else max(q.shape[1], max(choices, k.shape[1]) * k.shape[2])
    height = _most_elements(q) // max(per_column * columns, 1)
    height = max(height, _LEAST_DENSE_QUERIES if is_dense(pairs) else 1)
    return (_Chunk(slice(start, start + height), pairs, k) for start in range(0, queries, height))


def _factors(chunk: _Chunk, dropout: Dropout) -> Tensor:
    return chunk.by_unit(dropout.kept) / (1 - dropout.p)


def _in_whole_tiles(x: Tensor) -> Tensor:
    x = x.to(accum_dtype(x.dtype))
    return torch.cat([x, x.new_zeros(-len(x) % _TILE, *x.shape[1:])])


def _dense_scores(q: Tensor, k: Tensor, pairs: Tensor, term: Term, weights: Tensor) -> Tensor:
    """An indexer's. Equal keys must tie wherever they lie, but products and sums round otherwise at a ragged edge.

    So the tiles are whole, and the heads are added one by one.
    """
    (queries, choices, columns), heads = pairs.shape, q.shape[1]
    q, k, weights = _in_whole_tiles(q), _in_whole_tiles(k[:, 0]), _in_whole_tiles(weights)
    scores = q.new_zeros(len(q), choices, len(k))
    width = max(_most_elements(q) // len(q) // _TILE, 1) * _TILE
    for start in range(0, len(k), width):
        keys, sums = k[start : start + width].T, scores[:, :, start : start + width]
        for head in range(heads):
            terms = q[:, head] @ keys
            sums[:, head * choices // heads] += (terms.relu_() if term == "relu" else terms).mul_(
                weights[:, head, None]
            )
    return scores[:queries, :, :columns].contiguous()


class Chunked(Kernels):
    name = "torch"

    def refusal(self, request: Request) -> str | None:
        return None

    def forward(
        self, q: Tensor, keys: Keys, pairs: Tensor, scale: float, dropout: Dropout | None
    ) -> tuple[Tensor, Tensor]:
        v_dim = keys.v.shape[2]
        out, lse = q.new_empty(*q.shape[:2], v_dim), q.new_empty(q.shape[:2], dtype=accum_dtype(q.dtype))
        for chunk in _chunks(q, keys.k, pairs):
            k = chunk.take(keys.k)
            scores = chunk.products(chunk.by_unit(q) * scale, k).masked_fill_(chunk.hidden, -math.inf)
            top = scores.amax(3, keepdim=True).clamp_min_(torch.finfo(scores.dtype).min)
            weights = scores.sub_(top).exp_()
            total = weights.sum(3, keepdim=True)  # at least 1 if there is a key
            lse[chunk.queries] = (top + total.log()).flatten(1)
            weights /= total.clamp_min_(1)
            if dropout is not None:
                weights *= _factors(chunk, dropout)
            out[chunk.queries] = chunk.mix(weights, k[..., :v_dim] if keys.is_shared else chunk.take(keys.v))
        return out, lse

    def backward(
        self, q: Tensor, keys: Keys, pairs: Tensor, scale: float, dropout: Dropout | None, given: Forward, into: Keys
    ) -> Tensor:
        dq, v_dim = q.new_empty(q.shape), keys.v.shape[2]
        for chunk in _chunks(q, keys.k, pairs):
            own_q, dout, k = chunk.by_unit(q), chunk.by_unit(given.dout), chunk.take(keys.k)
            scores = chunk.products(own_q * scale, k)
            weights = scores.sub_(chunk.by_unit(given.lse)[..., None]).exp_().masked_fill_(chunk.hidden, 0)
            dweights = chunk.products(dout, k[..., :v_dim] if keys.is_shared else chunk.take(keys.v))
            applied = weights
            if dropout is not None:
                factors = _factors(chunk, dropout)
                applied, dweights = weights * factors, dweights.mul_(factors)
            delta = (dout * chunk.by_unit(given.out)).sum(3, keepdim=True)
            dscores = dweights.sub_(delta).mul_(weights).mul_(scale).masked_fill_(chunk.hidden, 0)
            dq[chunk.queries] = chunk.mix(dscores, k)
            if keys.is_shared:  # one sum for both
                padded = torch.nn.functional.pad(dout, (0, q.shape[2] - v_dim))
                chunk.add_to_keys(into.k, torch.cat([dscores, applied], dim=2), torch.cat([own_q, padded], dim=2))
            else:
                chunk.add_to_keys(into.k, dscores, own_q)
                chunk.add_to_keys(into.v, applied, dout)
        return dq

    def head_sums(self, q: Tensor, k: Tensor, pairs: Tensor, term: Term, numbers: Tensor, scale: float = 1.0) -> Tensor:
        if is_dense(pairs) and term != "softmax":
            return _dense_scores(q, k, pairs, term, numbers).masked_fill_(~pairs, 0)
        sums = q.new_empty(pairs.shape, dtype=accum_dtype(q.dtype))
        for chunk in _chunks(q, k, pairs):
            terms, own = chunk.products(chunk.by_unit(q), chunk.take(k)), chunk.by_unit(numbers)[..., None]
            if term == "softmax":
                terms.mul_(scale).sub_(own).exp_()
            else:
                (terms.relu_() if term == "relu" else terms).mul_(own)
            sums[chunk.queries] = terms.flatten(1, 2).unflatten(1, (pairs.shape[1], -1)).sum(2)
        return sums.masked_fill_(~shown(pairs), 0)

    def head_sums_backward(
        self, q: Tensor, k: Tensor, pairs: Tensor, term: Term, numbers: Tensor, dsums: Tensor, dk: Tensor
    ) -> tuple[Tensor, Tensor]:
        dq, dnumbers = q.new_empty(q.shape), torch.empty_like(numbers)
        for chunk in _chunks(q, k, pairs):
            # A query without keys may hold NaN.
            is_idle = chunk.hidden.all(3, keepdim=True)
            own_q, own = chunk.by_unit(q).masked_fill(is_idle, 0), chunk.by_unit(numbers)[..., None]
            taken, own_dsums = chunk.take(k), dsums[chunk.queries, :, None].masked_fill(chunk.hidden, 0)
            products = chunk.products(own_q, taken)
            dterms = own_dsums * (products > 0) if term == "relu" else own_dsums.expand_as(products)
            dnumbers[chunk.queries] = (dterms * products).sum(3).flatten(1)
            dproducts = dterms * own.masked_fill(is_idle, 0)
            dq[chunk.queries] = chunk.mix(dproducts, taken)
            chunk.add_to_keys(dk, dproducts, own_q)
        return dq, dnumbers
