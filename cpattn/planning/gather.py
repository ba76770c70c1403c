"""The plan of `all_gather`.

Takes: a mask, the layouts and a rank.
Gives: a `GatherPlan`: the blocks on its own and on the gathered keys, and the rows whose gradients come back.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from cpattn_kernels.indexing.ranges import ints
from cpattn_kernels.indexing.rows import RowMap, Rows
from cpattn_kernels.kernel import Block
from cpattn_kernels.runtime.caches import cached

from ..sequence.layout import Layout, runs_of
from ..sequence.mask import Mask
from .arrival import Arrival, rows_by_peer
from .blocks import CACHED_PLANS, pairs_of, split_by_work
from .needs import needs_of


@dataclass(frozen=True)
class GatherPlan:
    local: Block
    remote: Block
    arrival: Arrival
    send: Rows  # the rows of this rank's keys that others need, peer after peer; their gradients return so
    send_counts: dict[int, int]
    is_needed: bool  # by any rank

    @cached_property
    def returned(self) -> RowMap:
        """From the gradients that come back to this rank's keys."""
        return RowMap(Rows([0], [self.send.count]), self.send)

    @cached_property
    def own_keys(self) -> Rows:
        """All of this rank's key rows."""
        return Rows([0], [len(self.local.keys)])

    @cached_property
    def local_halves(self) -> list[Block]:
        """For backward, where local work must also hide the last return of gradients."""
        pairs = pairs_of(self.local)
        return split_by_work(self.local, ints([pairs // 2, pairs - pairs // 2]))


@cached(CACHED_PLANS)
def gather_plan(mask: Mask, layout: Layout, kv_layout: Layout, rank: int) -> GatherPlan:
    needs, queries = needs_of(mask, layout, kv_layout), runs_of(layout).held_by(rank)
    own_bands = needs.bands[queries.below(needs.bands.q1) > queries.below(needs.bands.q0)]
    incoming, outgoing = needs.requests_of(rank)
    arrival = Arrival(incoming.owner, incoming.start, incoming.stop)
    first_rows = needs.keys.row_of(outgoing.start)
    return GatherPlan(
        local=Block.between(own_bands, queries, needs.keys.held_by(rank)),
        remote=Block.between(own_bands, queries, arrival.positions),
        arrival=arrival,
        send=Rows(first_rows, first_rows + outgoing.rows),
        send_counts=rows_by_peer(outgoing.receiver, outgoing.rows),
        is_needed=bool(needs.fetched.any()),
    )
