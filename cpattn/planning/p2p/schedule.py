"""What a schedule is: which keys travel between which ranks, and when.

Takes: `Needs` and `Nodes`. All ranks have the same, so they derive the same schedule with no message.
Gives: the `Hops` of any rank, for its plan; and the `Load` of all ranks, for the cost model.

A key is sent to another node once. The *relay* there forwards it to all that need it, a phase later:

    node 0                         node 1
    owner ---- lookahead 2 ----> relay ---- lookahead 1 ----> each other rank that needs it

A hop's *lookahead* is the number of phases by which it comes before the round that computes on its keys. An owner that
many nodes need first scatters its keys over its own node, with lookahead 3. Gradients take the same ways back.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import Bools, Ints

from ..hardware.topology import Nodes
from ..needs import KeyRequests, Needs

INTRA_NODE, INTER_NODE = 0, 1
SENT, RECEIVED = 0, 1
# Keys are fetched `lookahead` phases before their round, and their gradients are returned as many phases after it.
FETCH, RETURN = -1, 1


class Hops(NamedTuple):
    """Ranges of keys, each on its way from one rank to the next."""

    sender: Ints
    receiver: Ints
    start: Ints
    stop: Ints
    round: Ints
    lookahead: Ints
    is_relayed: Bools  # whether the sender got them in the phase before, and does not own them
    is_needed: Bools  # whether the receiver computes on them, and does not just pass them on

    @classmethod
    def of(
        cls,
        runs: KeyRequests,
        round_: Ints,
        lookahead: Ints | int = 1,
        sender: Ints | None = None,
        is_needed: Bools | bool = True,
    ) -> Hops:
        """By default the owner sends. Runs that would stay on a rank are left out."""
        sender = runs.owner if sender is None else sender
        columns = sender, runs.receiver, runs.start, runs.stop, round_, lookahead, sender != runs.owner, is_needed
        return cls._make(np.broadcast_arrays(*columns)).select(sender != runs.receiver)

    @classmethod
    def join(cls, *parts: Hops) -> Hops:
        return cls._make(np.concatenate(column) for column in zip(*parts, strict=True))

    def select(self, which: Ints | Bools) -> Hops:
        return Hops._make(column[which] for column in self)

    @property
    def rows(self) -> Ints:
        return self.stop - self.start


class Load(NamedTuple):
    """What the rounds ask of each rank, or of one that stands for all. Work is in visible pairs."""

    own: Ints  # `[ranks]`: the work on a rank's own keys
    remote: Ints  # `[rounds, ranks]`
    rows: Ints  # `[lookahead - 1, INTRA_NODE or INTER_NODE, SENT or RECEIVED, rounds, ranks]`
    mean_rows: float  # that a rank sends in one pass
    is_packed: bool  # whether rows are so scattered that they are copied into messages and out of them


class Schedule(ABC):
    needs: Needs
    rounds: int
    max_lookahead: int
    startup: int  # the phases before the first round's
    wind_down: int  # in backward, those after the last round's
    least_own_work: int  # of any rank, on its own keys
    most_peers: Ints  # `[lookahead - 1, rounds]`: about the most that one rank sends to, or receives from, on a hop

    @abstractmethod
    def hops_of(self, rank: int) -> tuple[Hops, Hops]:
        """What `rank` receives, and what it sends."""

    @abstractmethod
    def load(self, nodes: Nodes) -> Load:
        """With the traffic sorted by these nodes' links."""

    def peers_by_phase(self, direction: int) -> Ints:
        """`most_peers` of all hops of each phase of backward, whose first phases are also those of forward."""
        return by_phase(self.most_peers, direction, self.startup, self.wind_down)


def by_phase(by_hop: np.ndarray, direction: int, startup: int, wind_down: int) -> np.ndarray:
    """From `[lookahead - 1, rounds, ...]` to `[phases, ...]`, for `FETCH` or `RETURN`."""
    lookaheads, rounds = by_hop.shape[:2]
    # There is room at both ends for hops that no round has.
    table = np.zeros((lookaheads + startup + rounds + wind_down + lookaheads, *by_hop.shape[2:]), dtype=by_hop.dtype)
    for lookahead, values in enumerate(by_hop, 1):
        first = lookaheads + startup + direction * lookahead
        table[first : first + rounds] += values
    return table[lookaheads:-lookaheads]
