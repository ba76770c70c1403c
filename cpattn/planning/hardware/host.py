"""What each step of a strategy asks of the host.

Takes: a `Machine`, and the size of a group.
Gives: how long a round must be to be worth its fixed costs, and from how many peers on a collective is cheaper.
"""

from __future__ import annotations

from .machine import HostWork, Machine

# A vendor's attention kernel comes with gathers and a merge, and in backward with sums.
FORWARD_CALL = HostWork(launches=3)
BACKWARD_CALL = HostWork(launches=5)
COPY = HostWork(launches=1)
COLLECTIVE = HostWork(collectives=1)
PEER = HostWork(messages=2)  # a send and a receive
RETURNED_SUMS = HostWork(launches=2)
EXCHANGE_OF_HEADS = COLLECTIVE + COPY * 3

_ROUND = FORWARD_CALL + BACKWARD_CALL + (COPY + COLLECTIVE) * 3 + RETURNED_SUMS
_CALLS_PER_FULL_ROUND = 10  # forward's work in a round should outlast the fixed cost of a call by this factor


def full_round_seconds(machine: Machine, group_size: int) -> float:
    """Of forward's work. A shorter round would lose more to the device's or the host's fixed costs than it hides."""
    return max(_CALLS_PER_FULL_ROUND * machine.launch, machine.host_seconds(_ROUND, group_size))


def most_direct_peers(machine: Machine, group_size: int) -> int:
    """With more peers than that, a collective takes the host less time than a send and a receive for each."""
    return int(machine.host_seconds(COLLECTIVE, group_size) / machine.host_seconds(PEER, group_size))
