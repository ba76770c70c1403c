"""Differentiable transfers inside one call of a recurrent layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..distributed.comm import Group
from ..distributed.routing import Routes


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, anchor: Tensor, routes: Routes, groups: Sequence[Group]) -> Tensor:
        ctx.route, ctx.groups = routes.back, groups
        return routes.there.move(groups, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.route.move(ctx.groups, grad), None, None, None


class Exchange:
    """Every rank takes part in every transfer of backward, even one that sent or received nothing in forward."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        self._anchor = torch.empty(0, device="cpu", requires_grad=True)
        self._received: list[Tensor] = []

    def move(self, routes: Routes, rows: Tensor) -> Tensor:
        self._received.append(_Move.apply(rows, self._anchor, routes, self.groups))
        return self._received[-1]

    def gradients(self, out: Tensor, dout: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
        ends = [(x, torch.zeros_like(x)) for x in self._received] + [(out, dout)] * out.requires_grad
        if not ends:
            return [torch.zeros_like(leaf) for leaf in leaves]
        results, seeds = zip(*ends, strict=True)
        return list(torch.autograd.grad(results, [*leaves, self._anchor], seeds, materialize_grads=True)[:-1])
