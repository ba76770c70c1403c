"""The few numbers about hardware that the cost model needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .topology import Host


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
    latency: float  # of one transfer
    launch: float  # what one more round of the kernel costs

    @property
    def network_bandwidth(self) -> float:
        """A rank's share of its node's links. It cannot use more than one."""
        return self.link_bandwidth * min(self.links / self.ranks_per_node, 1)


# The GPU figures are assumptions drawn from data sheets, not measurements.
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
        launch=80e-6,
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
        launch=80e-6,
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
        launch=1e-3,
    ),
}
_ETHERNET_LINKS = 0.25  # a GPU node without InfiniBand is taken to have 100 Gbit/s


def of_hosts(hosts: Sequence[Host], device_type: str) -> Machine:
    """The machine that a job runs on. Every rank has the same `hosts`, so all get the same answer."""
    per_node = max(host.ranks for host in hosts)
    if device_type == "cpu":
        return replace(MACHINES["cpu"], ranks_per_node=per_node)
    links = min(host.links for host in hosts) or _ETHERNET_LINKS
    return replace(MACHINES["h100"], links=links, ranks_per_node=per_node)
