"""Moving rows from rank to rank, where every rank knows who holds each row and who gets it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Ints
from cpattn_kernels.runtime.uploads import upload

from .comm import Group


class _Hop(NamedTuple):
    """One all-to-all. An order of `None` leaves the rows as they are."""

    by_receiver: Tensor | None
    send: dict[int, int]
    receive: dict[int, int]
    in_order: Tensor | None


def _order(order: Ints, device: torch.device) -> Tensor | None:
    return None if (np.diff(order) > 0).all() else upload(order, device)


class Route:
    """Row `i` goes from rank `holder[i]` to rank `target[i]`. Each rank has its rows in that order, before and after.

    On a mesh of groups with these `sizes`, rows move along one axis at a time. With `lengths`, each `i` stands for
    a run of so many rows.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        rank: int,
        holder: Ints,
        target: Ints,
        device: torch.device,
        lengths: Ints | None = None,
    ) -> None:
        self._hops: list[_Hop | None] = []
        stride = 1
        for size in sizes:
            here, there = holder // stride % size, target // stride % size
            next_holder = holder + (there - here) * stride
            receivers, senders = there[holder == rank], here[next_holder == rank]
            if lengths is not None:
                receivers = receivers.repeat(lengths[holder == rank])
                senders = senders.repeat(lengths[next_holder == rank])
            hop = _Hop(
                by_receiver=_order(receivers.argsort(kind="stable"), device),
                send=dict(enumerate(np.bincount(receivers, minlength=size).tolist())),
                receive=dict(enumerate(np.bincount(senders, minlength=size).tolist())),
                in_order=_order(senders.argsort(kind="stable").argsort(), device),
            )
            self._hops.append(hop if (here != there).any() else None)
            holder, stride = next_holder, stride * size

    def move(self, groups: Sequence[Group], rows: Tensor) -> Tensor:
        for group, hop in zip(groups, self._hops, strict=True):
            if hop is not None:
                rows = rows.contiguous() if hop.by_receiver is None else rows.index_select(0, hop.by_receiver)
                rows = group.all_to_all(rows, hop.send, hop.receive).wait()
                rows = rows if hop.in_order is None else rows.index_select(0, hop.in_order)
        return rows


class Place(NamedTuple):
    """A rank in its mesh of groups."""

    sizes: tuple[int, ...]
    rank: int
    device: torch.device


class Routes(NamedTuple):
    there: Route
    back: Route

    @staticmethod
    def of(place: Place, holder: Ints, target: Ints, lengths: Ints | None = None) -> Routes:
        sizes, rank, device = place
        there = Route(sizes, rank, holder, target, device, lengths)
        return Routes(there, Route(sizes, rank, target, holder, device, lengths))
