"""The placement of one pass, when each rank has a batch of its own. Tokens go to their holders, and results back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import Ints, expand
from cpattn_kernels.runtime.uploads import upload

from ....distributed import exchange
from ....sequence.mask import Mask
from ..batch.masks import Edges
from ..batch.pieces import Pieces
from ..batch.placement import InPieces
from ..batch.structure import IGNORED
from .deal import Deal
from .job import Job

T = TypeVar("T")


class Exchanged(InPieces):
    """`complete` takes a gathered tensor, and which of the batch's tokens are this pass's."""

    has_own_batch = True

    def __init__(
        self,
        job: Job,
        batches: list[Pieces],
        deal: Deal,
        number: int,
        device: torch.device,
        complete: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        super().__init__(job.cp, device)
        rank, group = job.cp.rank, job.group(deal.groups)
        rows, runs = deal.of_pass(number)
        self._job, self._table, self._complete = job, deal.table, complete
        self._row = rows[rank // group.size]
        self._exchange = exchange.Exchange(job.cp, runs.owners, runs.holders, runs.lengths, device)

        self.pieces, self.shape = batches[rank], batches[rank].shape
        self.row, self._all_pieces = self._row.joined, deal.all_pieces
        self.are_documents = all(each.are_documents for each in batches)
        self.has_padding = not self.are_documents
        self.drops_padding = bool(deal.all_pieces.length < sum(each.shape[0] * each.shape[1] for each in batches))
        self.is_partial = job.limit is not None  # even in one pass, since another call may need more
        self.sharding = group.sharding(self._row.layout.seq_len, layout=self._row.layout)
        self.held_shape = 1, len(self.sharding.positions)

        def tokens(is_selected: np.ndarray) -> Ints:
            return expand(runs.starts[is_selected], (runs.starts + runs.lengths)[is_selected])[1]

        self.sources = tokens(runs.owners == rank) - deal.table.firsts[rank]
        self._held = tokens(runs.holders == rank)  # what fills up the row comes after these

    def send(self, rows: Tensor) -> Tensor:
        held = self._exchange.move(rows)
        if len(held) < self.held_shape[1]:
            held = torch.cat([held, held.new_zeros(self.held_shape[1] - len(held), *held.shape[1:])])
        return held[None]

    def take_all(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A batch with images may have more axes of positions than the others, or embeddings with a gradient."""
        own = {name: (x.shape[2:].numel(), x.requires_grad) for name, x in inputs.items()}
        shared = self.share("their inputs", own)
        if unlike := set.union(*map(set, shared)) - set.intersection(*map(set, shared)):
            raise NotImplementedError(f"only some ranks' batches have {min(unlike)}; have the collator give it to all")
        held = {}
        for name, x in sorted(inputs.items()):
            widths, have_gradients = zip(*(each[name] for each in shared), strict=True)
            if name == "position_ids":
                x = _with_axes(x.long(), max(widths))
            held[name] = self.take(x.detach().requires_grad_() if any(have_gradients) and not x.requires_grad else x)
        return held

    def take_on_host(self, x: Ints) -> Ints:
        """Of labels. The host waits for them."""
        return (self.take(upload(x - IGNORED, self.device)) + IGNORED).cpu().numpy()

    def gather(self, x: Tensor) -> Tensor:
        return self._as_batch(self._exchange.move(x[0, : len(self._held)], back=True), self._sources)

    def completed(self, gathered: Tensor) -> Tensor:
        if not self.is_partial:
            return gathered
        return self._complete(gathered, self._as_batch(torch.ones_like(self._sources, dtype=torch.bool), self._sources))

    def total(self, x: Tensor) -> Tensor:
        total, table = self.completed(self.gather(x)).sum((0, 1)), self._table
        if not self._all_pieces.shared.any():
            return total
        own = slice(*table.owner_of(table.starts).searchsorted([self.cp.rank, self.cp.rank + 1]))
        return total + self._total_of_copies(x, self._held, self._all_pieces, own)

    def running(self) -> Ints:
        return self.sources

    def share(self, what: str, value: T) -> list[T]:
        return exchange.share(self.cp, what, value, self.device)

    def _filled_up(self, values: Ints, filler: int) -> Ints:
        return np.append(values, np.full(self.held_shape[1] - len(values), filler))

    def columns(self) -> Ints:
        table, owner = self._table, self._table.owner_of(self._held)
        return self._filled_up((self._held - table.firsts[owner]) % table.row_lengths[owner], 0)

    def row_lengths(self) -> Ints:
        return self._filled_up(self._table.row_lengths[self._table.owner_of(self._held)], self.shape[1])

    def documents(self, edges: Edges) -> Mask:
        self._job.edges.add(edges)
        return super().documents(edges)

    def _in_row(self, bands: list[Bands]) -> Bands:
        table, pieces = self._table, self._row.pieces
        firsts = table.firsts.repeat([len(each) for each in bands])
        shown = Bands.join(bands).shift(firsts, firsts)
        piece = table.starts.searchsorted(shown.q0, "right") - 1
        return shown[np.isin(piece, pieces)]


def _with_axes(positions: Tensor, axes: int) -> Tensor:
    """Text has the same position on every axis. Of four, the first is that along the text."""
    if axes == 1:
        return positions
    positions = positions.reshape(*positions.shape[:2], -1)
    return torch.cat([positions[..., :1].expand(-1, -1, axes - positions.shape[2]), positions], dim=2)
