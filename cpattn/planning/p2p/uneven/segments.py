"""The keys that each node's ranks need, in segments throughout which the same ranks need them."""

from __future__ import annotations

import numpy as np

from cpattn_kernels.indexing.ranges import Bools, Ints, distinct, expand, offsets, sum_by

from ...hardware.topology import Nodes
from ...needs import Needs, Spans, overlap


class Segments:
    """An *entry* is a segment and one rank that needs it.

    Attributes:
        near, near_work: What ranks need from others of their own node, by receiver and start.
        far, far_segment: What each node needs from other nodes, by segment. `receiver` is the node.
        needers: For each segment, how many ranks need it.
        audience: For each segment, a number that is equal where those ranks are.
        entry_segment, entry_rank: The entries, by segment and rank.
        work_per_far_row: For each entry.
    """

    def __init__(self, needs: Needs, nodes: Nodes) -> None:
        def on_node_axes(spans: Spans) -> tuple[Ints, Ints]:
            shift = nodes.of_rank[spans.rank] * needs.stride
            return spans.start + shift, spans.stop + shift

        self._ranks = needs.ranks
        edges = distinct(np.concatenate(on_node_axes(needs.key_edges)))
        span, edge = expand(*map(edges.searchsorted, on_node_axes(needs.seen)))
        used, segment = np.unique(edge, return_inverse=True)
        node, start = np.divmod(edges[used], needs.stride)
        stop = start + np.diff(edges)[used]
        entries = Spans(needs.seen.rank[span], start[segment], stop[segment])

        far, far_segment = overlap(Spans(node, start, stop), needs.held)
        is_far = nodes.of_rank[far.owner] != far.receiver
        self.far, self.far_segment = far.select(is_far), far_segment[is_far]
        self.far_rows = sum_by(self.far_segment, self.far.rows, len(used))
        inside, entry = needs.within_groups(entries, nodes.of_rank)
        inside_work = needs.work_on(inside.wanted)
        is_foreign = inside.receiver != inside.owner
        self.near, self.near_work = inside.select(is_foreign), inside_work[is_foreign]
        far_work = needs.work_on(entries) - sum_by(entry, inside_work, len(segment))
        self.far_work = sum_by(entries.rank, far_work, needs.ranks)  # of each rank

        order = segment.argsort(kind="stable")
        self.entry_segment, self.entry_rank = segment[order], entries.rank[order]
        self.work_per_far_row = (far_work / np.maximum(self.far_rows, 1)[segment])[order]
        self.needers = np.bincount(segment, minlength=len(used))
        self._first_entry = offsets(self.needers)
        lanes = sum_by(segment, 1 << nodes.lane[entries.rank] % 40, len(used))  # a clash only makes rounds less even
        _, self.audience = np.unique(lanes + (node << 48), return_inverse=True)

    def entries_of(self, segment: Ints) -> tuple[Ints, Ints]:
        """For all entries of these segments: the index into `segment`, and the entry."""
        return expand(self._first_entry[segment], self._first_entry[segment + 1])

    def needer(self, segment: Ints, turn: Ints) -> Ints:
        return self.entry_rank[self._first_entry[segment] + turn % self.needers[segment]]

    def is_needed_by(self, segment: Ints, rank: Ints | int) -> Bools:
        entries, asked = self.entry_segment * self._ranks + self.entry_rank, segment * self._ranks + rank
        return entries.searchsorted(asked, "right") > entries.searchsorted(asked)
