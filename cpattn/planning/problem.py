"""A distributed call as every rank sees it alike, and the strategies that can run it."""

from __future__ import annotations

from dataclasses import dataclass

from ..sequence.layout import Layout
from ..sequence.mask import Mask
from .heads import Stage, stages

STRATEGIES = ("auto", "p2p", "all_gather", "a2a", "a2a+p2p")
_MOST_STAGES = 4
# The query rows times heads that a stage needs to run at full speed: 512 tiles fill a GPU.
_STAGE_ROWS = {"cpu": 8192, "cuda": 65_536}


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

    def a2a_stages(self, a2a_size: int) -> list[Stage]:
        """Several stages overlap transfers with compute, but not around a ring."""
        wanted = 1
        if a2a_size == self.layout.ranks and not self.dense_options:  # those would travel once per stage
            rows = self.batch * self.layout.seq_len * self.heads // a2a_size
            full_stages = rows // _STAGE_ROWS.get(self.device_type, _STAGE_ROWS["cuda"])
            wanted = min(max(full_stages, 1), _MOST_STAGES)
        return stages(self.heads, self.kv_heads, a2a_size, wanted)
