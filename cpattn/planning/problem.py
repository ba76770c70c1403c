"""A distributed call as every rank sees it alike, and the strategies that can run it."""

from __future__ import annotations

from dataclasses import dataclass

from cpattn_kernels.ranges import cdiv

from ..sequence.layout import Layout, in_blocks
from ..sequence.mask import Mask, batch_of
from .heads import Stage, stages
from .needs import needs_of
from .plan import RingProblem

STRATEGIES = ("auto", "p2p", "all_gather", "a2a", "a2a+p2p")
_MOST_STAGES = 4
# The query rows times heads that a stage needs to run at full speed: 512 tiles fill a GPU.
_STAGE_ROWS = {"cpu": 8192, "cuda": 65_536}
# The visible pairs times heads that make a round long beside the cost of a call: a millisecond on an H100.
_ROUND_PAIRS = {"cpu": 2**20, "cuda": 2**30}
_PAIRS_TO_HIDE_A_ROW = 2**14  # of one key head, between nodes of H100s


@dataclass(frozen=True, kw_only=True)
class Problem:
    mask: Mask
    layout: Layout
    kv_layout: Layout
    batch: int
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    element_size: int
    device_type: str
    dense_options: bool = False  # whether options with a value per pair belong to the queries
    keeps_exchanged: bool = False  # whether `a2a` saves its inputs and results in their exchanged form

    def ring(self, nodes: tuple[int, ...], a2a_size: int = 1) -> RingProblem:
        """`p2p` among the blocks of `a2a_size` ranks, which lie on these nodes."""
        alike_rows = self.batch if batch_of(self.mask) is None else 1  # others count in a mask's pairs
        heads = cdiv(self.heads, a2a_size * len(self.a2a_stages(a2a_size))) if a2a_size > 1 else self.heads
        full_round = _ROUND_PAIRS.get(self.device_type, _ROUND_PAIRS["cuda"]) // max(alike_rows * heads, 1)
        layouts = in_blocks(self.layout, a2a_size), in_blocks(self.kv_layout, a2a_size)
        return RingProblem(self.mask, *layouts, nodes, max(full_round, 1))

    def _ring_stages(self, a2a_size: int) -> int:
        """The most stages around a ring. Two that share a key head each fetch its rows, so compute must hide both."""
        kv_heads = self.kv_heads // a2a_size
        if kv_heads > 1:
            return kv_heads
        needs = needs_of(self.mask, in_blocks(self.layout, a2a_size), in_blocks(self.kv_layout, a2a_size))
        stage_pairs = int(needs.work.max()) * (self.heads // a2a_size // 2)
        return 2 if stage_pairs >= _PAIRS_TO_HIDE_A_ROW * needs.fetched.max() else 1

    def a2a_stages(self, a2a_size: int) -> list[Stage]:
        """Several stages overlap the exchange of heads with compute."""
        wanted = 1
        if not self.dense_options:  # those would travel once per stage
            rows = self.batch * self.layout.seq_len * self.heads // self.layout.ranks
            full_stages = rows // _STAGE_ROWS.get(self.device_type, _STAGE_ROWS["cuda"])
            wanted = min(max(full_stages, 1), _MOST_STAGES)
        if wanted > 1 and a2a_size < self.layout.ranks:
            wanted = min(wanted, self._ring_stages(a2a_size))
        return stages(self.heads, self.kv_heads, a2a_size, wanted)
