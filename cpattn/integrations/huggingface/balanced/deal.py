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
from ..batch.prompts import leaders_of
from ..batch.row import JoinedPieces


def _bundles(leaders: Ints, lengths: Ints, prompt_lengths: Ints, capacity: int | None) -> Ints:
    """The pieces that share a prompt, cut where they would not fit one pass. Each gets the first of its bundle."""
    if capacity is None:
        return leaders
    firsts, tokens = np.arange(len(leaders)), lengths.copy()
    latest: dict[int, int] = {}
    for piece in np.flatnonzero(leaders != firsts).tolist():
        leader, added = int(leaders[piece]), lengths[piece] - prompt_lengths[piece]
        first = latest.get(leader, leader)
        if tokens[first] + added <= capacity:
            firsts[piece] = first
            tokens[first] += added
        else:
            latest[leader] = piece
    return firsts


class Table(NamedTuple):
    """All ranks' pieces. Their tokens are counted through the batches, rank after rank."""

    firsts: Ints  # of each rank's batch
    row_lengths: Ints  # likewise
    starts: Ints  # of each piece
    lengths: Ints
    samples: Ints  # pieces with the same number run in the same pass
    prompt_lengths: Ints
    leaders: Ints  # within the sample

    @staticmethod
    def of(batches: Sequence[Pieces], in_pairs: bool, capacity: int | None) -> Table:
        """With `in_pairs`, a sample is a row of a batch's first half and its counterpart in the second.

        Otherwise it is the pieces with one prompt, as far as they fit the `capacity` of a pass.
        """
        firsts = offsets(ints([rows * length for (rows, length), *_ in batches]))[:-1]
        starts = np.concatenate([first + each.starts for first, each in zip(firsts, batches, strict=True)])
        lengths = np.concatenate([each.lengths for each in batches])
        prompt_lengths = np.concatenate([each.prompt_lengths for each in batches])
        digests = np.concatenate([each.digests for each in batches])
        if in_pairs:
            pairs = (each.starts // each.shape[1] % max(each.shape[0] // 2, 1) for each in batches)
            samples = np.concatenate([first + pair for first, pair in zip(firsts, pairs, strict=True)])
            leaders = leaders_of(prompt_lengths, digests, samples)
        else:
            samples = leaders = _bundles(leaders_of(prompt_lengths, digests), lengths, prompt_lengths, capacity)
        row_lengths = ints([each.shape[1] for each in batches])
        return Table(
            firsts, row_lengths, starts, lengths, np.unique(samples, return_inverse=True)[1], prompt_lengths, leaders
        )

    def joined(self, pieces: Ints, least_length: int = 0) -> JoinedPieces:
        """`pieces` ascend, and are those of whole samples."""
        leaders = pieces.searchsorted(self.leaders[pieces])
        return JoinedPieces(
            self.starts[pieces], self.lengths[pieces], self.prompt_lengths[pieces], leaders, least_length
        )

    def owner_of(self, tokens: Ints) -> Ints:
        return self.firsts.searchsorted(tokens, "right") - 1


class Row(NamedTuple):
    """One group's in one pass. With fewer tokens than ranks, it is filled up."""

    pieces: Ints  # ascending
    joined: JoinedPieces
    layout: Layout


class Runs(NamedTuple):
    """Stretches of a pass's tokens that have one owner and one holder, in the order of the `Table`."""

    starts: Ints
    lengths: Ints
    owners: Ints
    holders: Ints


class Deal:
    def __init__(
        self, table: Table, layer: Layer, cluster: Cluster, limit: int | None, is_causal: bool, in_pairs: bool
    ) -> None:
        self.table = table
        self.shardings: list[Sharding] = []  # which keep the plans that were made ahead
        self.edges = Edges(causal=is_causal)
        self.all_pieces = table.joined(np.arange(len(table.starts)))
        lengths, skipped, samples = table.lengths, self.all_pieces.skipped, table.samples
        count = int(samples.max(initial=-1)) + 1
        pairs = lengths * (lengths + 1) // 2 if is_causal else lengths * lengths
        pairs -= skipped * (skipped + 1) // 2
        tokens = sum_by(samples, lengths - skipped, count)
        if in_pairs:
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
        ranks = len(self._nodes)
        joined = self.table.joined(pieces, least_length=ranks)
        return Row(
            pieces, joined, Layout.balanced(joined.length, ranks, joined.documents(self.edges), nodes=self._nodes)
        )

    def _plan(self, number: int) -> tuple[list[Row], Runs]:
        rows = [self._row(number, group) for group in range(self.groups)]
        parts = []
        for group, (_, joined, layout) in enumerate(rows):
            bounds, held = joined.bounds, runs_of(layout)
            cuts = distinct(np.concatenate([bounds, held.bounds[held.bounds < bounds[-1]]]))
            piece = bounds.searchsorted(cuts[:-1], "right") - 1
            starts = (joined.starts + joined.skipped)[piece] + cuts[:-1] - bounds[piece]
            parts.append(np.stack([starts, np.diff(cuts), group * layout.ranks + held.owner_of(cuts[:-1])]))
        found = np.concatenate(parts, axis=1)
        starts, lengths, holders = found[:, found[0].argsort()]
        return rows, Runs(starts, lengths, self.table.owner_of(starts), holders)
