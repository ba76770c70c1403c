"""A distributed call as every rank sees it alike.

Takes: the mask, the layouts and the tensors' sizes.
Gives: with a machine's speeds, how many stages `a2a` has, and the `P2PProblem` that `p2p` must solve.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from cpattn_kernels.indexing.ranges import cdiv

from ..sequence.layout import Layout, in_blocks
from ..sequence.mask import Mask, batch_of
from .hardware import host
from .hardware.machine import Machine
from .hardware.topology import numbered
from .heads import Stage, stages, width
from .needs import needs_of
from .p2p.choice import P2PProblem
from .p2p.transfers import ANY_PEERS

STRATEGIES = ("auto", "p2p", "all_gather", "a2a", "a2a+p2p")
_MOST_STAGES = 4
# The query rows times heads that a stage needs to run at full speed: 512 tiles fill a GPU.
_STAGE_ROWS = {"cpu": 8192, "cuda": 65_536}
_STAGES_PER_FULL_ROUND = 2  # with less work, a stage's collectives would take the host longer than the device
_MOST_PAIRS = 2**60  # more than any mask has, whatever rates a file holds
_PAIRS_TO_HIDE_A_ROW = 2**14  # of one key head, between nodes of H100s
_MOST_EXPANDED = 2**19  # latents times heads, at a time. For DeepSeek V3 their keys and values take 320 MiB.


class Latent(NamedTuple):
    """The widths of a row that keys and values are made from."""

    dim: int
    rotary_dim: int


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
    latent: Latent | None = None  # it travels in place of keys and values, as one key head

    def with_keys_expanded(self) -> Problem:
        return replace(self, kv_heads=self.heads, latent=None)

    def most_expanded_rows(self, heads: int) -> int:
        """For one kernel call on so many heads."""
        return cdiv(_MOST_EXPANDED, max(self.batch, 1) * heads)

    def full_round(self, machine: Machine, heads: int) -> int:
        """The visible pairs that make a round of so many heads long beside its fixed costs."""
        alike_rows = self.batch if batch_of(self.mask) is None else 1  # others count in a mask's pairs
        flop_per_pair = max(2 * (self.qk_dim + self.v_dim) * alike_rows * heads, 1)
        pairs = host.full_round_seconds(machine, self.layout.ranks) * machine.flops / flop_per_pair
        return int(min(max(pairs, 1), _MOST_PAIRS))

    def ring(self, machine: Machine, nodes: tuple[int, ...], a2a_size: int = 1) -> P2PProblem:
        """`p2p` among the blocks of `a2a_size` ranks, which lie on these nodes."""
        heads = cdiv(self.heads, a2a_size * len(self.a2a_stages(machine, a2a_size))) if a2a_size > 1 else self.heads
        layouts = in_blocks(self.layout, a2a_size), in_blocks(self.kv_layout, a2a_size)
        return P2PProblem(self.mask, *layouts, nodes, self.full_round(machine, heads))

    def most_direct_peers(self, machine: Machine, nodes: tuple[int, ...], a2a_size: int) -> int:
        """For the `a2a_size` rings that share a process group, whose ranks lie on `nodes`.

        All of them must join a collective. Unless they have the same phases in every stage, they post none.
        """
        has_idle_rank = a2a_size > 1 and any(
            not width(heads) for stage in self.a2a_stages(machine, a2a_size) for heads in stage.q
        )
        are_nodes_alike = len({numbered(nodes[place::a2a_size]) for place in range(a2a_size)}) == 1
        return host.most_direct_peers(machine, len(nodes)) if are_nodes_alike and not has_idle_rank else ANY_PEERS

    def _ring_stages(self, a2a_size: int) -> int:
        """The most stages around a ring. Two that share a key head each fetch its rows, so compute must hide both."""
        kv_heads = self.kv_heads // a2a_size
        if kv_heads > 1:
            return kv_heads
        needs = needs_of(self.mask, in_blocks(self.layout, a2a_size), in_blocks(self.kv_layout, a2a_size))
        stage_pairs = int(needs.work.max()) * (self.heads // a2a_size // 2)
        return 2 if stage_pairs >= _PAIRS_TO_HIDE_A_ROW * needs.fetched.max() else 1

    def a2a_stages(self, machine: Machine, a2a_size: int) -> list[Stage]:
        """Several stages overlap the exchange of heads with compute. Each must fill the device and outlast the host."""
        wanted = 1
        if not self.dense_options:  # those would travel once per stage
            rows = self.batch * self.layout.seq_len * self.heads // self.layout.ranks
            full_stages = rows // _STAGE_ROWS.get(self.device_type, _STAGE_ROWS["cuda"])
            pairs = int(needs_of(self.mask, self.layout, self.kv_layout).work.mean())
            long_stages = _STAGES_PER_FULL_ROUND * pairs // self.full_round(machine, self.heads)
            wanted = max(min(full_stages, long_stages, _MOST_STAGES), 1)
        if wanted > 1 and a2a_size < self.layout.ranks:
            wanted = min(wanted, self._ring_stages(a2a_size))
        return stages(self.heads, self.kv_heads, a2a_size, wanted)
