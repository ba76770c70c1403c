"""Pooling groups of tokens. The rank that holds a group's last token fetches the others, and holds the result there.

With overlap, as in DeepSeek V4, a token has two halves: the first joins the next group, and the second its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.merge import accum_dtype
from cpattn_kernels.runtime.caches import cached
from cpattn_kernels.runtime.uploads import upload

from ..distributed.comm import Group
from ..sequence.layout import runs_of
from ..utils import torch_state
from .fetch import Fetch, Site, joined, with_spare_row
from .groups import Groups
from .operators import Function, Setting, Where, opened, register, setting_of


class OwnGroups:
    """The finished groups whose last token this rank holds.

    Attributes:
        members: `[groups, size]`: the fetched row of each token.
        earlier: Likewise for the group before, or -1 at a document's start. `None` without overlap.
        rows: Those of the last tokens, among this rank's `batch * tokens`.
        before: The number of tokens before each group in its document.
    """

    def __init__(self, groups: Groups, site: Site, overlap: bool) -> None:
        runs, device = runs_of(site.by_place), site.place.device
        members, last = groups.members[groups.finished], groups.last_places
        has_earlier = overlap & (groups.before[groups.finished] > 0)
        earlier = np.where(has_earlier[:, None], groups.members[groups.finished - 1], -1)
        owner = runs.owner_of(last)
        self.fetch = Fetch(site, joined(site, owner, np.where(has_earlier, earlier[:, 0], members[:, 0]), last + 1))
        is_own = owner == site.place.rank
        self.members = upload(self.fetch.rows_of(members[is_own]), device)
        self.earlier = upload(self.fetch.rows_of(earlier[is_own]), device) if overlap else None
        self.rows = upload(runs.row_of(last[is_own]), device)
        self.before = upload(groups.before[groups.finished][is_own], device)

    def at_last_tokens(self, pooled: Tensor, batch: int, tokens: int) -> Tensor:
        """From `[groups, ...]` to `[batch, tokens, ...]`."""
        result = pooled.new_zeros(batch, tokens, *pooled.shape[1:])
        result.flatten(0, 1).index_copy_(0, self.rows, pooled)
        return result


_own_groups = cached(8)(OwnGroups)


def _own_groups_of(setting: Setting, size: int, overlap: bool) -> OwnGroups:
    return _own_groups(setting.groups(size), setting.site, overlap)


class Arguments(NamedTuple):
    x: Tensor
    gates: Tensor | None
    bias: Tensor | None
    group: int
    overlap: bool


class _Pool(Function):
    name, arguments, differentiable = "pool_keys", Arguments, 3

    def __init__(self, given: Arguments, setting: Setting) -> None:
        self._given = given
        self.own = _own_groups_of(setting, given.group, given.overlap)

    @staticmethod
    def empty_results(given: Arguments) -> list[Tensor]:
        return [given.x.new_empty(*given.x.shape[:-1], given.x.shape[-1] // (1 + given.overlap))]

    def _fetched(self, groups: Sequence[Group]) -> Tensor:
        """`[rows, x and perhaps gates, ...]`"""
        x, gates = self._given.x, self._given.gates
        return self.own.fetch.bring(groups, x[:, :, None] if gates is None else torch.stack([x, gates], dim=2))

    def _pooled(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        own, rows = self.own, with_spare_row(rows).to(accum_dtype(rows.dtype))
        if own.earlier is None:
            tokens = rows[own.members]
        else:
            first, second = rows.chunk(2, dim=-1)
            tokens = torch.cat([first[own.earlier], second[own.members]], dim=1)
            bias = None if bias is None else torch.cat(bias.chunk(2, dim=-1))
        x = tokens[:, :, 0]
        gates = torch.zeros_like(x) if self._given.gates is None else tokens[:, :, 1]
        gates = gates if bias is None else gates + bias.to(gates.dtype)
        if own.earlier is not None:
            is_missing = torch.cat([own.earlier, own.members], dim=1) < 0
            gates = gates.masked_fill(is_missing.view(*is_missing.shape, *[1] * (x.ndim - 2)), -math.inf)
        return (x * gates.softmax(1)).sum(1).to(self._given.x.dtype)

    def forward(self, groups: Sequence[Group]) -> list[Tensor]:
        pooled = self._pooled(self._fetched(groups), self._given.bias)
        return [self.own.at_last_tokens(pooled, *self._given.x.shape[:2])]

    def backward(self, groups: Sequence[Group], results: list[Tensor], dout: Tensor) -> list[Tensor | None]:
        x, gates, bias, _, _ = self._given
        rows, dpooled = self._fetched(groups), dout.flatten(0, 1).index_select(0, self.own.rows)
        with torch_state.with_autograd(), torch.enable_grad():
            leaves = [each.detach().requires_grad_() for each in (rows, bias) if each is not None]
            pooled = self._pooled(leaves[0], None if bias is None else leaves[1])
            drows, *dbias = torch.autograd.grad(pooled, leaves, dpooled)
        returned = self.own.fetch.give_back(groups, drows, x)
        return [returned[:, :, 0], None if gates is None else returned[:, :, 1], dbias[0] if dbias else None]


pool = register(_Pool)


def tokens_by_group(x: Tensor, size: int, where: Where) -> tuple[Tensor, OwnGroups]:
    """`[groups, size, ...]`, without a gradient: for code that pools in its own way."""
    with opened(_Pool, Arguments(x, None, None, size, False), where) as (function, groups):
        return function.own.fetch.bring(groups, x.detach())[function.own.members], function.own


def counts_before(x: Tensor, size: int, where: Where) -> Tensor:
    """`[batch, tokens]`, as `x` is. At a group's last token, it is `OwnGroups.before`. Nothing is sent."""
    own = _own_groups_of(setting_of(x, where), size, False)
    return own.at_last_tokens(own.before, *x.shape[:2])
