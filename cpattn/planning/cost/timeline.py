"""How long phases take in which ranks compute and transfer at once.

Takes: the seconds of compute and of transfers in each phase.
Gives: a `PhaseTime` for each phase.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class PhaseTime(NamedTuple):
    direction: str
    compute: float
    transfer: float
    seconds: float

    @staticmethod
    def of(direction: str, compute: float, transfer: float) -> PhaseTime:
        return PhaseTime(direction, compute, transfer, max(compute, transfer))


def pipeline(direction: str, compute: list[float], fetch: list[float], grad_return: list[float]) -> list[PhaseTime]:
    """Phase `i` computes `compute[i]`, fetches for the next phase and returns what the last one made."""
    transfer = np.zeros(len(compute))
    transfer[: len(fetch)] += fetch
    transfer[2 : 2 + len(grad_return)] += grad_return
    return [PhaseTime.of(direction, *times) for times in zip(compute, transfer.tolist(), strict=True)]


def by_rank(direction: str, packing: np.ndarray, compute: np.ndarray, transfer: np.ndarray) -> list[PhaseTime]:
    """From `[phases, ranks]`. A phase's transfers begin when the last rank that takes part has packed and posted them.

    A rank goes on when its own compute and transfers are done, so one that is late in one phase may catch up.
    """
    now, phases = np.zeros(compute.shape[1]), []
    for copying, computing, transferring in zip(packing, compute, transfer, strict=True):
        began, packed = now.max(), now + copying
        posted = packed.max(where=transferring > 0, initial=0)
        now = np.maximum(packed + computing, np.where(transferring > 0, posted + transferring, 0))
        seconds = float(now.max() - began)
        busy = (copying + computing).max()
        phases.append(PhaseTime(direction, min(busy, seconds), min(transferring.max(), seconds), seconds))
    return phases
