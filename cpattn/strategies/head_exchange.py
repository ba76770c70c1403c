"""The transfers of `a2a`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from cpattn_kernels import row_ops
from cpattn_kernels.scores import Dense

from ..distributed.comm import Group, Pending
from ..planning.heads import width
from ..planning.plan import Arrival, one_row_each


def _evenly_spaced(x: Tensor, heads: list[slice]) -> Tensor | None:
    """Each peer's heads as one view `[peers, rows, batch, heads, dim]`, if they are alike and equally far apart."""
    first, count = heads[0].start, width(heads[0])
    spacing = heads[1].start - first if len(heads) > 1 else count
    expected = [slice(first + peer * spacing, first + peer * spacing + count) for peer in range(len(heads))]
    if count == 0 or spacing < count or heads != expected:
        return None
    return x[:, :, first : heads[-1].stop].unfold(2, count, spacing).permute(2, 1, 0, 4, 3)


@dataclass(frozen=True)
class HeadExchange:
    """Moves tensors between "my rows, all heads" and "all rows of the group, my heads"."""

    group: Group
    arrival: Arrival

    def _sizes(self, x: Tensor, heads: list[slice]) -> tuple[dict[int, int], dict[int, int]]:
        """Elements per peer on the side split by rows, and on the side split by heads."""
        batch, _, _, dim = x.shape
        own_rows = self.arrival.counts.get(self.group.rank, 0)
        own_heads = width(heads[self.group.rank])
        by_rows = {peer: own_rows * width(part) * batch * dim for peer, part in enumerate(heads)}
        by_heads = {peer: rows * own_heads * batch * dim for peer, rows in self.arrival.counts.items()}
        return by_rows, by_heads

    @staticmethod
    def _parts(flat: Tensor, x: Tensor, heads: list[slice]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each peer's heads of `x`, and their place in the message `flat`; all at once where that can be."""
        if (together := _evenly_spaced(x, heads)) is not None:
            yield together, flat.view(together.shape)
            return
        parts = [x[:, :, part].transpose(0, 1) for part in heads]
        for part, place in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
            yield part, place.view(part.shape)

    def to_heads(self, x: Tensor, heads: list[slice]) -> Pending[Tensor]:
        send, receive = self._sizes(x, heads)
        flat = x.new_empty(sum(send.values()))
        for part, place in self._parts(flat, x, heads):
            place.copy_(part)
        shape = len(self.arrival.positions), len(x), width(heads[self.group.rank]), x.shape[3]
        message = self.group.all_to_all(flat, send, receive)
        return message.then(lambda rows: row_ops.take(self.arrival.sort, [rows.view(shape).transpose(0, 1)])[0])

    def to_rows(
        self, x: Tensor, heads: list[slice], into: Tensor, put: Callable[[Tensor, Tensor], Tensor]
    ) -> Pending[None]:
        def finish(flat: Tensor) -> None:
            for part, place in self._parts(flat, into, heads):
                put(part, place)

        receive, send = self._sizes(into, heads)
        if self.arrival.unsort.is_one_run:
            message = x.transpose(0, 1).contiguous()
        else:
            message = x.new_empty(x.shape[1], x.shape[0], *x.shape[2:])
            row_ops.take_into(self.arrival.unsort, [x], [message.transpose(0, 1)])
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

        def arrived(values: Tensor) -> Dense:
            return Dense(values, None if option.grad is None else option.grad.new_zeros(values.shape), rows)

        return exchange.to_heads(option.values, heads).then(arrived)

    def option_to_rows(self, moved: Dense, heads: list[slice], option: Dense) -> list[Pending[None]]:
        if moved.grad is None or option.grad is None:
            return []
        exchange, heads = self._route(option, heads)
        return [exchange.to_rows(moved.grad.to(option.values.dtype), heads, option.grad, Tensor.add_)]
