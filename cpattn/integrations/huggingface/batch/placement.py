"""Where the tokens of a batch are while the backbone runs, and the way there and back.

    InRows       every rank has the batch, and holds the same columns of each row
    InOneRow     every rank has the batch, whose pieces lie end to end, without padding or repeated prompts

`balanced/exchanged.py` has a third, for ranks with batches of their own. A tensor *of the batch* is
`[batch, seq, ...]`, and one that is *held* has `held_shape` in place of those two axes.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import Bools, Ints
from cpattn_kernels.runtime.uploads import upload

from ....distributed.context import ContextParallel
from ....distributed.sharding import Sharding
from ....sequence.layout import of_runs, runs_of
from ....sequence.mask import Mask
from .masks import Edges
from .pieces import Pieces
from .prompts import leaders_of
from .row import JoinedPieces

T = TypeVar("T")


class BatchMask(NamedTuple):
    mask: Mask  # in the batch's rows and columns
    edges: Edges | None  # unless it has more to it than these and the documents


class Placement:
    """What the three have in common.

    Attributes:
        sources: The tokens that this rank takes from its batch, counted row after row.
        drops_padding: Whether any rank's batch has tokens that no rank holds: padding, or copies of a prompt.
        has_padding: Whether any rank holds padding.
        is_partial: Whether some pieces may be left to other passes.
        has_own_batch: Whether the ranks have different batches.
    """

    sharding: Sharding
    shape: tuple[int, int]
    held_shape: tuple[int, int]
    sources: Ints
    drops_padding = False
    has_padding = False
    is_partial = False
    has_own_batch = False

    def __init__(self, cp: ContextParallel, device: torch.device) -> None:
        self.cp = cp
        self.device = device

    @cached_property
    def _sources(self) -> Tensor:
        return upload(self.sources, self.device)

    def send(self, rows: Tensor) -> Tensor:
        """From a row for each of `sources` to a held tensor."""
        return rows.unflatten(0, self.held_shape)

    def take(self, x: Tensor) -> Tensor:
        """From a tensor of the batch, or of one row that stands for all, to a held one."""
        sources = self._sources.to(x.device)
        return self.send(x.flatten(0, 1).index_select(0, sources if len(x) > 1 else sources % self.shape[1]))

    def take_all(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.take(x) for name, x in inputs.items()}

    def take_on_host(self, x: Ints) -> Ints:
        return x.reshape(-1, *x.shape[2:])[self.sources].reshape(*self.held_shape, *x.shape[2:])

    def gather(self, x: Tensor) -> Tensor:
        """From a held tensor to one of the batch, with zeros for tokens that no rank holds. All ranks must call it."""
        raise NotImplementedError

    def gather_last(self, x: Tensor, columns: int) -> Tensor:
        """As `gather`, but only so many columns."""
        return self.gather(x)[:, -columns:]

    def running(self) -> Ints:
        """The tokens of this rank's batch that some rank holds."""
        return np.arange(self.shape[0] * self.shape[1])

    def completed(self, gathered: Tensor) -> Tensor:
        """With the results of earlier passes."""
        return gathered

    def total(self, x: Tensor) -> Tensor:
        """The sum of a held tensor over the batch's tokens."""
        return self.cp.sharding(self.cp.size).unshard(x.sum((0, 1))[None], 0).sum(0)

    def share(self, what: str, value: T) -> list[T]:
        """That of each batch that the ranks run together."""
        return [value]

    def columns(self) -> Ints:
        """That of each held token in its batch."""
        raise NotImplementedError

    def row_lengths(self) -> int | Ints:
        """That of each held token's batch."""
        return self.shape[1]

    def masks(self, own: Mapping[str | None, BatchMask]) -> dict[str | None, Mask]:
        """As attention takes them."""
        raise NotImplementedError


class InRows(Placement):
    def __init__(self, cp: ContextParallel, device: torch.device, real: Bools, layout: str, mask: Mask) -> None:
        super().__init__(cp, device)
        batch, length = self.shape = real.shape
        self.sharding = cp.sharding(length, layout=layout, mask=mask)
        self.held_shape = batch, len(self.sharding.positions)
        self.sources = (np.arange(batch)[:, None] * length + self.columns()).ravel()
        self.has_padding = not real.all()

    def take(self, x: Tensor) -> Tensor:
        return self.sharding.shard(x, 1)

    def gather(self, x: Tensor) -> Tensor:
        return self.sharding.unshard(x, 1)

    def columns(self) -> Ints:
        return self.sharding.positions.numpy()

    def masks(self, own: Mapping[str | None, BatchMask]) -> dict[str | None, Mask]:
        return {name: each.mask for name, each in own.items()}


class InPieces(Placement):
    """A row of pieces.

    Attributes:
        pieces: Those of this rank's batch.
        row: Those in the row of this rank's group.
        are_documents: Whether that holds for the pieces of every batch.
    """

    pieces: Pieces
    row: JoinedPieces
    are_documents: bool

    def documents(self, edges: Edges) -> Mask:
        return self.row.documents(edges)

    def _as_batch(self, rows: Tensor, places: Tensor) -> Tensor:
        zeros = rows.new_zeros(self.shape[0] * self.shape[1], *rows.shape[1:])
        return zeros.index_copy_(0, places.to(rows.device), rows).unflatten(0, self.shape)

    def _in_row(self, bands: list[Bands]) -> Bands:
        """Those of the row's pieces, from the `Pieces.bands_of` of each batch."""
        raise NotImplementedError

    def _total_of_copies(self, x: Tensor, held: Ints, pieces: JoinedPieces, own: slice) -> Tensor:
        """What the skipped prompts of `own` pieces add to `total`. `held` are the tokens of `x`, among `pieces`."""
        leaders = np.flatnonzero(pieces.shared > pieces.skipped)
        piece = pieces.starts.searchsorted(held, "right") - 1
        rows = np.flatnonzero(held - pieces.starts[piece] < pieces.shared[piece])
        indices, prompts = upload(np.stack([rows, leaders.searchsorted(piece[rows])]), x.device)
        sums = x.new_zeros(len(leaders), *x.shape[2:]).index_add(0, prompts, x[0].index_select(0, indices))
        sums = self.cp.sharding(self.cp.size).unshard(sums[None], 0).sum(0)
        copies = leaders.searchsorted(pieces.leaders[own][pieces.skipped[own] > 0])
        return sums.index_select(0, upload(copies, x.device)).sum(0)

    def masks(self, own: Mapping[str | None, BatchMask]) -> dict[str | None, Mask]:
        tables = {name: (each.edges, self.pieces.bands_of(each.mask).table) for name, each in own.items()}
        shared = self.share("their masks", tables)
        if len({None in each for each in shared}) > 1:
            raise NotImplementedError("only some ranks' batches have a 4-D attention_mask; give one to all, or to none")
        found = {}
        for name in own:
            if all(name in each for each in shared):  # no layer has a kind of mask that some ranks lack
                edges, *other_edges = {each[name][0] for each in shared}
                if self.are_documents and edges is not None and not other_edges:
                    found[name] = self.documents(edges)
                else:
                    found[name] = self.row.mask_of(self._in_row([Bands(each[name][1]) for each in shared]))
        return found


class InOneRow(InPieces):
    drops_padding = True

    def __init__(self, cp: ContextParallel, device: torch.device, pieces: Pieces, layout: str, is_causal: bool) -> None:
        super().__init__(cp, device)
        self.pieces, self.shape = pieces, pieces.shape
        self.are_documents, self.has_padding = pieces.are_documents, not pieces.are_documents
        leaders = leaders_of(pieces.prompt_lengths, pieces.digests)
        self.row = JoinedPieces(pieces.starts, pieces.lengths, pieces.prompt_lengths, leaders)
        if self.row.length < cp.size:  # every rank needs a token
            self.row = JoinedPieces(pieces.starts, pieces.lengths, pieces.prompt_lengths, np.arange(len(leaders)))
        kept = self.running()
        self.sharding = cp.sharding(len(kept), layout=layout, mask=self.row.documents(Edges(causal=is_causal)))
        self.sources = kept[self.sharding.positions.numpy()]
        self.held_shape = 1, len(self.sources)
        self._kept = upload(kept, device)

    def running(self) -> Ints:
        return self.row.tokens()

    def gather(self, x: Tensor) -> Tensor:
        return self._as_batch(self.sharding.unshard(x, 1)[0], self._kept)

    def gather_last(self, x: Tensor, columns: int) -> Tensor:
        """Only their tokens travel. Those of a shared prompt reach all its rows."""
        batch, length = self.shape
        wanted = np.arange(batch)[:, None] * length + np.arange(length)[-columns:]
        places = self.row.places_of(wanted)
        sent = np.unique(places[places >= 0])
        owners = runs_of(self.sharding.layout).owner_of(sent)
        own = self.sharding.positions.numpy().searchsorted(sent[owners == self.cp.rank])
        sharding = self.cp.sharding(len(sent), layout=of_runs(np.ones_like(sent), owners, self.cp.size))
        rows = sharding.unshard(x[0].index_select(0, upload(own, x.device)), 0)
        rows = torch.cat([rows.new_zeros(1, *rows.shape[1:]), rows])
        return rows[upload(sent.searchsorted(places, "right"), x.device)]

    def total(self, x: Tensor) -> Tensor:
        total = super().total(x)
        return total + self._total_of_copies(x, self.sources, self.row, slice(None)) if self.row.shared.any() else total

    def columns(self) -> Ints:
        return self.sources % self.shape[1]

    def _in_row(self, bands: list[Bands]) -> Bands:
        (shown,) = bands
        return shown
