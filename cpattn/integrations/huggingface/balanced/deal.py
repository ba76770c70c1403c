"""From the pieces of all ranks' batches to the row of each group and pass. Every rank derives the same, alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import Ints, distinct, ints, offsets, sum_by

from ....distributed.sharding import Sharding
from ....planning.cost import step
from ....planning.cost.step import Layer
from ....planning.hardware.machine import Cluster
from ....sequence import bins
from ....sequence.layout import Layout, runs_of
from ..batch.masks import Edges
from ..batch.pieces import Pieces
from ..batch.placement import of_documents


class Table(NamedTuple):
    """All ranks' pieces. Their tokens are counted through the batches, rank after rank."""

    firsts: Ints  # of each rank's batch
    row_lengths: Ints  # likewise
    starts: Ints  # of each piece
    lengths: Ints
    samples: Ints  # pieces with the same number run in the same pass

    @staticmethod
    def of(batches: Sequence[Pieces], in_pairs: bool) -> Table:
        """With `in_pairs`, a sample is a row of a batch's first half and its counterpart in the second."""
        firsts = offsets(ints([rows * length for (rows, length), *_ in batches]))[:-1]
        starts = np.concatenate([first + each.starts for first, each in zip(firsts, batches, strict=True)])
        samples = starts
        if in_pairs:
            pairs = (each.starts // each.shape[1] % max(each.shape[0] // 2, 1) for each in batches)
            samples = np.concatenate([first + pair for first, pair in zip(firsts, pairs, strict=True)])
        lengths = np.concatenate([each.lengths for each in batches])
        row_lengths = ints([each.shape[1] for each in batches])
        return Table(firsts, row_lengths, starts, lengths, np.unique(samples, return_inverse=True)[1])

    def owner_of(self, tokens: Ints) -> Ints:
        return self.firsts.searchsorted(tokens, "right") - 1


class Row(NamedTuple):
    """One group's in one pass. With fewer tokens than ranks, it is filled up."""

    pieces: Ints  # ascending
    layout: Layout


class Runs(NamedTuple):
    """Stretches of a pass's tokens that have one owner and one holder, in the order of the `Table`."""

    starts: Ints
    lengths: Ints
    owners: Ints
    holders: Ints


class Deal:
    def __init__(self, table: Table, layer: Layer, cluster: Cluster, limit: int | None, is_causal: bool) -> None:
        self.table = table
        self.shardings: list[Sharding] = []  # which keep the plans that were made ahead
        self.edges = Edges(causal=is_causal)
        lengths, samples = table.lengths, table.samples
        count = int(samples.max(initial=-1)) + 1
        pairs = lengths * (lengths + 1) // 2 if is_causal else lengths * lengths
        tokens = sum_by(samples, lengths, count)
        if count < len(lengths):
            bins.refuse_too_long(
                tokens, len(cluster.nodes), limit, "a sample, with its chosen and rejected rows together,"
            )
        split = step.choose_split(layer, tokens, sum_by(samples, pairs, count), cluster, limit)
        self.groups, self.passes = split.groups, split.passes
        self.pass_of, self._group_of = split.pass_of[samples], split.group_of[samples]
        self._nodes = step.first_group(cluster, self.groups).nodes
        self._planned = [self._plan(number) for number in range(self.passes)]

    def of_pass(self, number: int) -> tuple[list[Row], Runs]:
        """Another call may need more passes than this one, which then has no pieces left."""
        return self._planned[number] if number < self.passes else self._plan(number)

    def _row(self, number: int, group: int) -> Row:
        pieces = np.flatnonzero((self.pass_of == number) & (self._group_of == group))
        lengths, ranks = self.table.lengths[pieces], len(self._nodes)
        mask = of_documents(lengths, self.edges)
        return Row(pieces, Layout.balanced(max(int(lengths.sum()), ranks), ranks, mask, nodes=self._nodes))

    def _plan(self, number: int) -> tuple[list[Row], Runs]:
        rows = [self._row(number, group) for group in range(self.groups)]
        parts = []
        for group, (pieces, layout) in enumerate(rows):
            bounds, held = offsets(self.table.lengths[pieces]), runs_of(layout)
            cuts = distinct(np.concatenate([bounds, held.bounds[held.bounds < bounds[-1]]]))
            piece = bounds.searchsorted(cuts[:-1], "right") - 1
            starts = self.table.starts[pieces[piece]] + cuts[:-1] - bounds[piece]
            parts.append(np.stack([starts, np.diff(cuts), group * layout.ranks + held.owner_of(cuts[:-1])]))
        found = np.concatenate(parts, axis=1)
        starts, lengths, holders = found[:, found[0].argsort()]
        return rows, Runs(starts, lengths, self.table.owner_of(starts), holders)
