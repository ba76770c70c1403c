"""The steps in which the tokens of an indexed layer meet: in a sharded call, and in a trial."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .....sparse import pool, prepare
from .....sparse.functional import pool_keys, select_keys, sparse_attention
from .....utils.torch_state import untraced
from ...batch.whole import WholeShard
from ...checks.trial import OwnValue


class Sharded:
    """Groups skip padding, and padding chooses nothing. If the model counts it, it does both as tokens do."""

    def __init__(self, shard: WholeShard) -> None:
        self._shard = shard
        self._own_groups: dict[int, pool.OwnGroups] = {}  # by their size

    @cached_property
    def _place(self) -> tuple[Any, Any]:
        """The arguments `mask` and `sharding`."""
        shard = self._shard
        if shard.counts_padding:
            return prepare.Bounds(shard.causal(), shard.with_padding), shard.sharding
        return prepare.Bounds(shard.among_real_tokens(), shard.causal()), shard.sharding

    @untraced
    def tokens_by_group(self, x: Tensor, size: int) -> Tensor:
        """`[1, groups, size, dim]`: those that end on this rank. The model's code needs at least one."""
        tokens, self._own_groups[size] = pool.tokens_by_group(x, size, prepare.where(*self._place))
        return tokens[None] if len(tokens) else tokens.new_zeros(1, 1, *tokens.shape[1:])

    def at_last_tokens(self, pooled: Tensor, size: int) -> Tensor:
        """From a row for each of those groups to a held tensor."""
        own = self._own_groups[size]
        return own.at_last_tokens(pooled[0, : len(own.rows)], *self._shard.placement.held_shape)

    @untraced
    def pool(self, x: Tensor, gates: Tensor, bias: Tensor, overlap: bool) -> tuple[Tensor, Tensor]:
        """With the number of tokens before each group."""
        pooled = pool_keys(x, len(bias), *self._place, gates=gates, bias=bias, overlap=overlap)
        return pooled, pool.counts_before(x, len(bias), prepare.where(*self._place))

    def select(self, q: Tensor, k: Tensor, weights: Tensor | None, budget: int, **options: Any) -> Tensor:
        return select_keys(q, k, weights, budget, *self._place, **options)

    @untraced
    def attend(self, q: Tensor, k: Tensor, v: Tensor | None, indices: Tensor | None, **options: Any) -> Tensor:
        return sparse_attention(q, k, v, indices, *self._place, **options)


class Alone:
    """Each token's result depends on all of its own inputs, and on no other's. Its `indices` are one number."""

    def __init__(self, shard: OwnValue) -> None:
        self._shard = shard

    def tokens_by_group(self, x: Tensor, size: int) -> Tensor:
        return x[:, :, None].expand(-1, -1, size, -1)

    def at_last_tokens(self, pooled: Tensor, size: int) -> Tensor:
        return pooled

    def pool(self, x: Tensor, gates: Tensor, bias: Tensor, overlap: bool) -> tuple[Tensor, Tensor]:
        pooled = (x + gates).unflatten(2, (1 + overlap, -1)).sum(2)
        return pooled, torch.zeros(x.shape[:2], dtype=torch.long, device=x.device)

    def select(self, q: Tensor, k: Tensor, weights: Tensor | None, budget: int, **options: Any) -> Tensor:
        by_head = (q + k[:, :, None]).mean(3)
        return (by_head if weights is None else by_head + weights).mean(2)

    def attend(self, q: Tensor, k: Tensor, v: Tensor | None, indices: Tensor | None, **options: Any) -> Tensor:
        k = k + options.get("pooled_k", 0)
        q = q if indices is None else q + indices[:, :, None, None].to(q.dtype)
        return self._shard.attend(q, k, k[..., : options.get("v_dim")] if v is None else v, None)
