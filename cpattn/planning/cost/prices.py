"""What the cost models of all strategies share.

Takes: a `Problem`, a `Machine`, and the node of each rank.
Gives: `Prices`: the problem's sizes in bytes, and the seconds that a visible pair, a transfer or a copy takes.
"""

from __future__ import annotations

from typing import NamedTuple, TypeVar

import numpy as np

from cpattn_kernels.indexing.ranges import ints

from ...sequence.layout import runs_of
from ..hardware import host
from ..hardware.machine import HostWork, Machine
from ..needs import needs_of
from ..problem import Problem

Bytes = TypeVar("Bytes", float, np.ndarray)
TILE = 128  # along a diagonal, kernels compute tiles this tall, half of them hidden


class Direction(NamedTuple):
    name: str
    work: float  # in units of forward's: five matrix products to two
    key_trips: int  # keys come, and in backward their gradients go back
    kernel_call: HostWork
    expansions: int  # products with the up-projection: backward repeats forward's, and has two of its own


FORWARD = Direction("forward", work=1, key_trips=1, kernel_call=host.FORWARD_CALL, expansions=1)
BACKWARD = Direction("backward", work=2.5, key_trips=2, kernel_call=host.BACKWARD_CALL, expansions=3)
# Passes in fp32 over the query rows of one more call. Our GPU kernels merge by themselves, and always sum dq in fp32.
_QUERY_PASSES = {"cpu": {FORWARD: 3, BACKWARD: 5}, "cuda": {FORWARD: 2, BACKWARD: 0}}


class Prices:
    def __init__(self, problem: Problem, machine: Machine, nodes: tuple[int, ...]) -> None:
        self.problem = problem
        self.machine = machine
        self.nodes = ints(nodes)
        self.ranks = len(nodes)
        self.shard = runs_of(problem.layout).longest_shard
        self.kv_shard = runs_of(problem.kv_layout).longest_shard
        self.accum_growth = max(problem.element_size, 4) / problem.element_size  # of a tensor's bytes, in fp32
        # Of one token and head: the bytes of q and out together, or of k and v.
        self.row_bytes = problem.batch * (problem.qk_dim + problem.v_dim) * problem.element_size
        self.q_bytes = self.shard * problem.heads * self.row_bytes / 2
        latent = problem.latent
        self.kv_row_bytes = self.row_bytes if latent is None else problem.batch * sum(latent) * problem.element_size
        self.kv_bytes = self.kv_shard * problem.kv_heads * self.kv_row_bytes

        self.query_passes = _QUERY_PASSES.get(problem.device_type, _QUERY_PASSES["cuda"])
        self.needs = needs_of(problem.mask, problem.layout, problem.kv_layout)

        whole = self.needs.bands
        diagonal_length = float((whole.lower_corner + whole.upper_corner).sum())
        waste = TILE / 2 * diagonal_length / max(int(whole.pairs().sum()), 1)
        flop_per_pair = problem.batch * 2 * (problem.qk_dim + problem.v_dim)
        self.pair_seconds = flop_per_pair * (1 + waste) / machine.flops  # in forward, for one head

    def wire(self, intra: Bytes, inter: Bytes, messages: int = 1) -> Bytes:
        """The time in which a rank moves these bytes inside its node and between nodes."""
        machine = self.machine
        intra_seconds = intra / machine.node_bandwidth + (intra > 0) * messages * machine.latency
        inter_seconds = inter / machine.network_bandwidth + (inter > 0) * messages * machine.network_latency
        return np.maximum(intra_seconds, inter_seconds)

    def copying(self, size: Bytes) -> Bytes:
        return size / self.machine.memory_bandwidth

    def expanding(self, direction: Direction) -> float:
        """The time in which one token's latent becomes one head's key and value, and in backward gets its gradient."""
        problem = self.problem
        if problem.latent is None:
            return 0.0
        flop = problem.batch * 2 * problem.latent.dim * (problem.qk_dim - problem.latent.rotary_dim + problem.v_dim)
        # The rotary part is joined to the keys, and the two gradients to each other.
        return direction.expansions * flop / self.machine.flops + self.copying(direction.key_trips * self.row_bytes)

    def expanded_bytes(self, rows: float, heads: int) -> float:
        """At the peak, where so many latents are expanded in chunks: keys and values, and their gradients twice."""
        if self.problem.latent is None:
            return 0.0
        return 3 * min(rows, self.problem.most_expanded_rows(heads)) * heads * self.row_bytes
