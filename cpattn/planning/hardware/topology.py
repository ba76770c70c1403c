"""Where the ranks run.

Takes: this process's host name and torchrun's variables; or the node of every rank.
Gives: this rank's `NodeInfo`; or `Nodes`, which finds a rank's node and its neighbours there.
"""

from __future__ import annotations

import hashlib
import os
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from cpattn_kernels.indexing.ranges import Bools, Ints, offsets

from . import rates
from .rates import Rates


class NodeInfo(NamedTuple):
    node: int  # equal for the ranks of one node
    links: int  # the node's active InfiniBand or RoCE ports
    ranks: int  # how many ranks of the whole job share them
    rates: Rates = Rates()  # as `cpattn tune` has stored them there

    def encode(self) -> list[int]:
        return [self.node, self.links, self.ranks, *self.rates]

    @staticmethod
    def decode(numbers: list[int]) -> NodeInfo:
        node, links, ranks, *measured = numbers
        return NodeInfo(node, links, ranks, Rates(*measured))


def this_node(device_type: str) -> NodeInfo:
    # Containers may share a host name, so torchrun's node number counts too.
    name = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"
    links = 0
    for state in Path("/sys/class/infiniband").glob("*/ports/*/state"):
        with suppress(OSError):
            links += "ACTIVE" in state.read_text()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or torch.cuda.device_count() or 1)
    node = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "big")
    return NodeInfo(node, links, ranks, rates.load(device_type))


def numbered(nodes: Iterable[int]) -> tuple[int, ...]:
    """From 0, in the order in which they come."""
    numbers: dict[int, int] = {}
    return tuple(numbers.setdefault(node, len(numbers)) for node in nodes)


def likely_nodes(global_ranks: Iterable[int], world_size: int) -> tuple[int, ...]:
    """The node of each rank, if torchrun's nodes are equally large. All ranks get the same answer, with no message."""
    nodes = int(os.environ.get("GROUP_WORLD_SIZE") or 1)
    return numbered(rank * nodes // world_size for rank in global_ranks)


class Nodes:
    """Which ranks share a node.

    Attributes:
        of_rank: The node of each rank, from 0.
        sizes: The number of ranks on each node.
        local_rank: Each rank's index among the group's ranks on its node.
    """

    def __init__(self, names: Sequence[int] | Ints) -> None:
        _, self.of_rank, self.sizes = np.unique(names, return_inverse=True, return_counts=True)
        self.count = len(self.sizes)
        self._by_node = self.of_rank.argsort(kind="stable")
        self._first = offsets(self.sizes)
        self.local_rank = self._by_node.argsort() - self._first[self.of_rank]

    def rank_at(self, node: Ints, local_rank: Ints) -> Ints:
        """Local ranks wrap around in a node that has too few."""
        return self._by_node[self._first[node] + local_rank % self.sizes[node]]

    def on_different_nodes(self, ranks: Ints, others: Ints) -> Bools:
        return self.of_rank[ranks] != self.of_rank[others]
