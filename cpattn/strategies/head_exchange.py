"""The transfers of `a2a`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from cpattn_kernels.indexing import row_ops
from cpattn_kernels.scores import Dense

from ..distributed.comm import Group, Pending
from ..planning.arrival import Arrival, one_row_each
from ..planning.heads import width
from .wire import on_wire, side_by_side


def _spacing(heads: list[slice]) -> int | None:
    """How far apart the peers' heads begin, if they are equally many and equally far apart."""
    first, count = heads[0].start, width(heads[0])
    spacing = heads[1].start - first if len(heads) > 1 else count
    expected = [slice(first + peer * spacing, first + peer * spacing + count) for peer in range(len(heads))]
    return spacing if 0 < count <= spacing and heads == expected else None


def _head_sizes(tensors: Sequence[Tensor]) -> list[int]:
    return [x.shape[3] for x in tensors]


@dataclass(frozen=True)
class HeadExchange:
    """Moves tensors between "my rows, all heads" and "all rows of the group, my heads".

    Tensors that differ only in their head size travel in one message, side by side.
    """

    group: Group
    arrival: Arrival

    def _sizes(self, batch: int, dim: int, heads: list[slice]) -> tuple[dict[int, int], dict[int, int]]:
        """Elements per peer on the side split by rows, and on the side split by heads."""
        own_rows = self.arrival.counts.get(self.group.rank, 0)
        own_heads = width(heads[self.group.rank])
        by_rows = {peer: own_rows * width(part) * batch * dim for peer, part in enumerate(heads)}
        by_heads = {peer: rows * own_heads * batch * dim for peer, rows in self.arrival.counts.items()}
        return by_rows, by_heads

    @staticmethod
    def _parts(flat: Tensor, tensors: Sequence[Tensor], heads: list[slice]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each peer's heads of each tensor, and their place in the message `flat`; all peers at once if that can be."""
        batch, rows = tensors[0].shape[:2]
        dims = _head_sizes(tensors)
        if spacing := _spacing(heads):
            first, count = heads[0].start, width(heads[0])
            places: Sequence[Tensor] = flat.view(len(heads), rows, batch, count, sum(dims)).split(dims, dim=4)
            for x, place in zip(tensors, places, strict=True):
                yield x[:, :, first : heads[-1].stop].unfold(2, count, spacing).permute(2, 1, 0, 4, 3), place
            return
        messages = flat.split([rows * batch * width(part) * sum(dims) for part in heads])
        for part, message in zip(heads, messages, strict=True):
            places = side_by_side(message.view(rows, batch, width(part), sum(dims)), dims)
            for x, place in zip(tensors, places, strict=True):
                yield x[:, :, part], place

    def to_heads(self, tensors: Sequence[Tensor], heads: list[slice]) -> Pending[list[Tensor]]:
        first, dims = tensors[0], _head_sizes(tensors)
        send, receive = self._sizes(first.shape[0], sum(dims), heads)
        flat = first.new_empty(sum(send.values()))
        for part, place in self._parts(flat, tensors, heads):
            place.copy_(part)
        shape = len(self.arrival.positions), first.shape[0], width(heads[self.group.rank]), sum(dims)
        message = self.group.all_to_all(flat, send, receive)
        return message.then(lambda rows: row_ops.take(self.arrival.sort, side_by_side(rows.view(shape), dims)))

    def to_rows(
        self,
        tensors: Sequence[Tensor],
        heads: list[slice],
        targets: Sequence[Tensor],
        put: Callable[[Tensor, Tensor], Tensor],
    ) -> Pending[None]:
        def finish(flat: Tensor) -> None:
            for part, place in self._parts(flat, targets, heads):
                put(part, place)

        first, dims = tensors[0], _head_sizes(tensors)
        batch, rows, own_heads, _ = first.shape
        receive, send = self._sizes(batch, sum(dims), heads)
        if len(tensors) == 1 and self.arrival.unsort.is_one_run:
            message = on_wire(first).contiguous()
        else:
            message = first.new_empty(rows, batch, own_heads, sum(dims))
            row_ops.take_into(self.arrival.unsort, tensors, side_by_side(message, dims))
        return self.group.all_to_all(message.view(-1), send, receive).then(finish)

    def _route(self, option: Dense, heads: list[slice]) -> tuple[HeadExchange, list[slice]]:
        """How an option travels: with one row per rank, or one head for all, where it broadcasts."""
        if option.values.shape[2] == 1:
            heads = [slice(0, min(width(part), 1)) for part in heads]
        if option.values.shape[1] != 1 or 1 in self.arrival.counts.values():
            return self, heads
        return HeadExchange(self.group, one_row_each(self.group.size)), heads

    def option_to_heads(self, option: Dense, heads: list[slice]) -> Pending[Dense]:
        exchange, heads = self._route(option, heads)
        rows = None if exchange is self else self.arrival.owner_of_each_row(option.values.device)

        def arrived(tensors: list[Tensor]) -> Dense:
            (values,) = tensors
            return Dense(values, None if option.grad is None else option.grad.new_zeros(values.shape), rows)

        return exchange.to_heads([option.values], heads).then(arrived)

    def option_to_rows(self, moved: Dense, heads: list[slice], option: Dense) -> list[Pending[None]]:
        if moved.grad is None or option.grad is None:
            return []
        exchange, heads = self._route(option, heads)
        return [exchange.to_rows([moved.grad.to(option.values.dtype)], heads, [option.grad], Tensor.add_)]
