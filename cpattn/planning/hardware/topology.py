"""Where a rank runs, as far as plans and the choice of strategy care."""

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


class Host(NamedTuple):
    node: int  # equal for the ranks of one node
    links: int  # the node's active InfiniBand or RoCE ports
    ranks: int  # how many ranks of the whole job share them
    rates: Rates = Rates()  # as `cpattn tune` has stored them there

    def encode(self) -> list[int]:
        return [self.node, self.links, self.ranks, *self.rates]

    @staticmethod
    def decode(numbers: list[int]) -> Host:
        node, links, ranks, *measured = numbers
        return Host(node, links, ranks, Rates(*measured))


def this_host(device_type: str) -> Host:
    # Containers may share a host name, so torchrun's node number counts too.
    name = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"
    links = 0
    for state in Path("/sys/class/infiniband").glob("*/ports/*/state"):
        with suppress(OSError):
            links += "ACTIVE" in state.read_text()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or torch.cuda.device_count() or 1)
    node = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "big")
    return Host(node, links, ranks, rates.load(device_type))


def numbered(nodes: Iterable[int]) -> tuple[int, ...]:
    """From 0, in the order in which they come."""
    numbers: dict[int, int] = {}
    return tuple(numbers.setdefault(node, len(numbers)) for node in nodes)


def likely_nodes(global_ranks: Iterable[int], world_size: int) -> tuple[int, ...]:
    """The node of each rank, if torchrun's nodes are equally large. All ranks get the same answer without a word."""
    nodes = int(os.environ.get("GROUP_WORLD_SIZE") or 1)
    return numbered(rank * nodes // world_size for rank in global_ranks)


class Nodes:
    """Which ranks share a node. A rank's *lane* is its index among them."""

    def __init__(self, names: Sequence[int] | Ints) -> None:
        _, self.of_rank, self.sizes = np.unique(names, return_inverse=True, return_counts=True)
        self.count = len(self.sizes)
        self._by_node = self.of_rank.argsort(kind="stable")
        self._first = offsets(self.sizes)
        self.lane = self._by_node.argsort() - self._first[self.of_rank]

    def rank_at(self, node: Ints, lane: Ints) -> Ints:
        """Lanes wrap around in a node that has too few."""
        return self._by_node[self._first[node] + lane % self.sizes[node]]

    def are_apart(self, ranks: Ints, others: Ints) -> Bools:
        return self.of_rank[ranks] != self.of_rank[others]
