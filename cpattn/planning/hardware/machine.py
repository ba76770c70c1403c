"""The few numbers about hardware that the cost model needs.

Takes: the `NodeInfo` of every rank, with any rates that were measured there.
Gives: a `Cluster`: the node of each rank, and one `Machine` that all ranks agree on.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_low
from typing import NamedTuple

from .rates import Rates
from .topology import NodeInfo, numbered

_SMALL_GROUP = 64


def collective_growth(group_size: int) -> float:
    """Of the host's time, over that in a small group. An all-to-all loops over all ranks, even for no rows."""
    return max(group_size / _SMALL_GROUP, 1)


@dataclass(frozen=True)
class HostWork:
    messages: int = 0  # sends and receives
    collectives: int = 0
    launches: int = 0

    def __add__(self, other: HostWork) -> HostWork:
        return HostWork(
            self.messages + other.messages, self.collectives + other.collectives, self.launches + other.launches
        )

    def __mul__(self, count: int) -> HostWork:
        return HostWork(self.messages * count, self.collectives * count, self.launches * count)


@dataclass(frozen=True)
class Machine:
    """Rates are those that a job attains, per rank and per second. Bandwidths count one direction."""

    name: str
    flops: float  # of attention, counting 4 per pair and unit of head size in forward and 10 in backward
    memory_bandwidth: float  # of the copies and sums around the kernel
    node_bandwidth: float  # to a rank on the same node
    link_bandwidth: float  # of one network link
    links: float  # per node
    ranks_per_node: int
    latency: float  # of one transfer inside a node
    network_latency: float
    launch: float  # what one more round of the kernel costs the device
    host_message: float  # what the host takes to post one send or one receive
    host_collective: float  # likewise a collective, in a group of up to `_SMALL_GROUP` ranks
    host_launch: float  # likewise a kernel, with the Python around it

    @property
    def network_bandwidth(self) -> float:
        """A rank's share of its node's links. It cannot use more than one."""
        return self.link_bandwidth * min(self.links / self.ranks_per_node, 1)

    def host_seconds(self, work: HostWork, group_size: int) -> float:
        collectives = work.collectives * self.host_collective * collective_growth(group_size)
        return work.messages * self.host_message + collectives + work.launches * self.host_launch


# The GPU figures are assumptions, not measurements: from data sheets, and for the host from its time without a GPU.
MACHINES = {
    "h100": Machine(
        name="H100, NVLink, 400 Gbit/s InfiniBand",
        flops=550e12,
        memory_bandwidth=2.5e12,
        node_bandwidth=350e9,
        link_bandwidth=45e9,
        links=8,
        ranks_per_node=8,
        latency=30e-6,
        network_latency=30e-6,
        launch=80e-6,
        host_message=20e-6,
        host_collective=80e-6,
        host_launch=30e-6,
    ),
    "a100": Machine(
        name="A100, NVLink, 200 Gbit/s InfiniBand",
        flops=200e12,
        memory_bandwidth=1.5e12,
        node_bandwidth=220e9,
        link_bandwidth=22e9,
        links=8,
        ranks_per_node=8,
        latency=30e-6,
        network_latency=30e-6,
        launch=80e-6,
        host_message=20e-6,
        host_collective=80e-6,
        host_launch=30e-6,
    ),
    "cpu": Machine(
        name="one CPU core per rank, gloo, 10 Gbit/s Ethernet",
        flops=25e9,
        memory_bandwidth=2e9,
        node_bandwidth=0.8e9,
        link_bandwidth=1.1e9,
        links=1,
        ranks_per_node=8,
        latency=300e-6,
        network_latency=300e-6,
        launch=1e-3,
        host_message=40e-6,
        host_collective=100e-6,
        host_launch=50e-6,
    ),
}
_ETHERNET_LINKS = 0.25  # a GPU node without InfiniBand is taken to have 100 Gbit/s


def measured(machine: Machine, rates: Rates) -> Machine:
    """With those rates that are known."""
    if rates.flops:
        machine = replace(machine, flops=rates.flops)
    if rates.node_bandwidth:
        machine = replace(machine, node_bandwidth=rates.node_bandwidth, latency=rates.node_latency / 1e9)
    if rates.network_bandwidth and rates.ranks_per_node:
        link_bandwidth = rates.network_bandwidth / rates.ranks_per_node
        machine = replace(machine, link_bandwidth=link_bandwidth, links=rates.ranks_per_node)
        machine = replace(machine, network_latency=rates.network_latency / 1e9)
    if rates.host_message and rates.host_collective:
        machine = replace(machine, host_message=rates.host_message / 1e9, host_collective=rates.host_collective / 1e9)
    if rates.host_launch:
        machine = replace(machine, host_launch=rates.host_launch / 1e9)
    return machine


def of_nodes(hosts: Sequence[NodeInfo], device_type: str) -> Machine:
    """The machine that a job runs on. Every rank has the same `hosts`, so all get the same answer."""
    machine = replace(MACHINES["cpu" if device_type == "cpu" else "h100"], ranks_per_node=max(h.ranks for h in hosts))
    if device_type != "cpu":
        machine = replace(machine, links=min(host.links for host in hosts) or _ETHERNET_LINKS)
    by_rate = zip(*(host.rates for host in hosts), strict=True)
    return measured(machine, Rates._make(median_low([x for x in found if x] or [0]) for found in by_rate))


class Cluster(NamedTuple):
    nodes: tuple[int, ...]  # of each rank of a group
    machine: Machine

    @staticmethod
    def of(hosts: Sequence[NodeInfo], device_type: str) -> Cluster:
        return Cluster(numbered(host.node for host in hosts), of_nodes(hosts, device_type))
