"""Which key rows travel between which ranks, and when.

This is a pure function of mask, layouts and the map of nodes, so every rank derives the same answer without a word.

A row crosses to another node once. There it is passed on to all that need it, a phase later:

    node 0                    node 1
    owner ---- lead 2 ----> relay ---- lead 1 ----> each other rank that needs it

A hop's *lead* is the number of phases by which it comes before the round that computes on its rows. An owner that
many nodes need first deals its rows to the other ranks of its node, with lead 3. Gradients take the same ways back.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import Bools, Ints

from ..hardware.topology import Nodes
from ..needs import Needs, Transfers

NEAR, FAR = 0, 1
SENT, RECEIVED = 0, 1
FETCH, RETURN = -1, 1  # a hop of keys comes `lead` phases before its round, and that of their gradients as many after


class Moves(NamedTuple):
    """Runs of keys, each on one hop."""

    sender: Ints
    receiver: Ints
    start: Ints
    stop: Ints
    round: Ints
    lead: Ints
    is_relayed: Bools  # whether the sender got them in the phase before, and does not own them
    is_needed: Bools  # whether the receiver computes on them, and does not just pass them on

    @classmethod
    def of(
        cls,
        runs: Transfers,
        round_: Ints,
        lead: Ints | int = 1,
        sender: Ints | None = None,
        is_needed: Bools | bool = True,
    ) -> Moves:
        """By default the owner sends. Runs that would stay on a rank are left out."""
        sender = runs.owner if sender is None else sender
        columns = sender, runs.receiver, runs.start, runs.stop, round_, lead, sender != runs.owner, is_needed
        return cls._make(np.broadcast_arrays(*columns)).select(sender != runs.receiver)

    @classmethod
    def join(cls, *parts: Moves) -> Moves:
        return cls._make(np.concatenate(column) for column in zip(*parts, strict=True))

    def select(self, which: Ints | Bools) -> Moves:
        return Moves._make(column[which] for column in self)

    @property
    def rows(self) -> Ints:
        return self.stop - self.start


class Load(NamedTuple):
    """What the rounds ask of each rank, or of one that stands for all. Work is in visible pairs."""

    own: Ints  # `[ranks]`: the work on a rank's own keys
    remote: Ints  # `[rounds, ranks]`
    rows: Ints  # `[lead - 1, NEAR or FAR, SENT or RECEIVED, rounds, ranks]`
    mean_rows: float  # that a rank sends in one pass
    is_packed: bool  # whether rows are so scattered that they are copied into messages and out of them


class Schedule(ABC):
    needs: Needs
    rounds: int
    longest_lead: int
    startup: int  # the phases before the first round's
    wind_down: int  # in backward, those after the last round's
    least_own_work: int  # of any rank, on its own keys
    most_peers: Ints  # `[lead - 1, rounds]`: about the most that one rank sends to, or receives from, on a hop

    @abstractmethod
    def moves_of(self, rank: int) -> tuple[Moves, Moves]:
        """What `rank` receives, and what it sends."""

    @abstractmethod
    def load(self, nodes: Nodes) -> Load:
        """With the traffic sorted by these nodes' links."""

    def peers_by_phase(self, direction: int) -> Ints:
        """`most_peers` of all hops of each phase of backward, whose first phases are also those of forward."""
        return by_phase(self.most_peers, direction, self.startup, self.wind_down)


def by_phase(by_hop: np.ndarray, direction: int, startup: int, wind_down: int) -> np.ndarray:
    """From `[lead - 1, rounds, ...]` to `[phases, ...]`, for `FETCH` or `RETURN`."""
    leads, rounds = by_hop.shape[:2]
    # There is room at both ends for hops that no round has.
    table = np.zeros((leads + startup + rounds + wind_down + leads, *by_hop.shape[2:]), dtype=by_hop.dtype)
    for lead, values in enumerate(by_hop, 1):
        first = leads + startup + direction * lead
        table[first : first + rounds] += values
    return table[leads:-leads]
