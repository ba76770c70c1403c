"""The keys that each node needs, in *segments*: ranges throughout which the same ranks of the node need them.

Takes: `Needs` and `Nodes`.
Gives: `Segments`: what ranks need from their own node, what nodes need from others, and who needs each segment.

    rank 0 needs   [-----------)
    rank 1 needs         [-----------)
    segments       [ 0  )[ 0, 1)[ 1  )      with their receivers
"""

from __future__ import annotations

import numpy as np

from cpattn_kernels.indexing.ranges import Bools, Ints, distinct, expand, offsets, sum_by

from ...hardware.topology import Nodes
from ...needs import KeyRanges, Needs, intersect

# A multicast group is known by its node and a bit for each local rank.
# Ranks that share a bit only make the rounds less even.
_BITMASK_WIDTH = 40
_NODE_SHIFT = 48


class Segments:
    """An *entry* is a segment and one of its receivers.

    Attributes:
        intra_node: What ranks need from others of their own node, by receiver and start.
        intra_node_work: For each of those requests.
        inter_node: What each node needs from other nodes, by segment. Its `receiver` is the node.
        inter_node_segment: For each of those requests, its segment.
        inter_node_rows: For each segment, how many of its keys lie on other nodes.
        inter_node_work: For each rank, its work on keys of other nodes.
        receivers: For each segment, how many ranks need it.
        multicast_group: For each segment, a number that is equal where the receivers are the same.
        entry_segment, entry_rank: The entries, by segment and rank.
        entry_work_per_row: For each entry, the mean work on one of its keys from another node.
    """

    def __init__(self, needs: Needs, nodes: Nodes) -> None:
        def to_node_axes(ranges: KeyRanges) -> tuple[Ints, Ints]:
            shift = nodes.of_rank[ranges.rank] * needs.stride
            return ranges.start + shift, ranges.stop + shift

        # A segment lies between two neighbouring edges of what the node's ranks see.
        self._ranks = needs.ranks
        edges = distinct(np.concatenate(to_node_axes(needs.key_edges)))
        seen_range, left_edge = expand(*map(edges.searchsorted, to_node_axes(needs.seen)))
        used_edges, segment = np.unique(left_edge, return_inverse=True)
        count = len(used_edges)
        node, start = np.divmod(edges[used_edges], needs.stride)
        stop = start + np.diff(edges)[used_edges]
        entries = KeyRanges(needs.seen.rank[seen_range], start[segment], stop[segment])

        by_owner, its_segment = intersect(KeyRanges(node, start, stop), needs.held)
        is_inter_node = nodes.of_rank[by_owner.owner] != by_owner.receiver
        self.inter_node = by_owner.select(is_inter_node)
        self.inter_node_segment = its_segment[is_inter_node]
        self.inter_node_rows = sum_by(self.inter_node_segment, self.inter_node.rows, count)

        on_node, its_entry = needs.within_groups(entries, nodes.of_rank)
        work_on_node = needs.work_on(on_node.wanted)
        is_remote = on_node.receiver != on_node.owner
        self.intra_node = on_node.select(is_remote)
        self.intra_node_work = work_on_node[is_remote]
        work_off_node = needs.work_on(entries) - sum_by(its_entry, work_on_node, len(segment))
        self.inter_node_work = sum_by(entries.rank, work_off_node, needs.ranks)

        order = segment.argsort(kind="stable")
        self.entry_segment = segment[order]
        self.entry_rank = entries.rank[order]
        self.entry_work_per_row = (work_off_node / np.maximum(self.inter_node_rows, 1)[segment])[order]
        self.receivers = np.bincount(segment, minlength=count)
        self._first_entry = offsets(self.receivers)
        bitmask = sum_by(segment, 1 << (nodes.local_rank[entries.rank] % _BITMASK_WIDTH), count)
        _, self.multicast_group = np.unique(bitmask + (node << _NODE_SHIFT), return_inverse=True)

    def entries_of(self, segment: Ints) -> tuple[Ints, Ints]:
        """For all entries of these segments: the index into `segment`, and the entry."""
        return expand(self._first_entry[segment], self._first_entry[segment + 1])

    def receiver(self, segment: Ints, index: Ints) -> Ints:
        """One of each segment's receivers. The index wraps around."""
        return self.entry_rank[self._first_entry[segment] + index % self.receivers[segment]]

    def is_needed_by(self, segment: Ints, rank: Ints | int) -> Bools:
        entries = self.entry_segment * self._ranks + self.entry_rank
        asked = segment * self._ranks + rank
        return entries.searchsorted(asked, "right") > entries.searchsorted(asked)
