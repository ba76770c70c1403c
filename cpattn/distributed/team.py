"""A `ContextParallel` as plain values, which can pass through an operator as one string."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from cpattn_kernels.caches import cached

from . import agreement, comm
from .comm import Group


@dataclass(frozen=True)
class Team:
    group_names: tuple[str, ...]  # none for a lone process, one, or the a2a and p2p groups
    strategy: str
    a2a_size: int | None
    timeout: float | None
    first_rank: int  # global; it tells this team from the others of the job

    def encode(self) -> str:
        return json.dumps(astuple(self))

    @staticmethod
    @cached(64)
    def decode(text: str) -> Team:
        names, *rest = json.loads(text)
        return Team(tuple(names), *rest)

    def groups(self) -> list[Group]:
        return [Group.named(name, self.timeout) for name in self.group_names]

    def rank(self) -> int:
        rank = 0
        for group in reversed(self.groups()):
            rank = rank * group.size + group.rank
        return rank

    @contextmanager
    def calling(
        self,
        device: torch.device,
        operation: str,
        fields: Callable[[], agreement.Fields],
        checksum: Tensor | None = None,
        alike: Callable[[], Tensor] | None = None,
    ) -> Iterator[list[Group]]:
        """The groups, for one call that moves tensors of `device`, once the ranks agree on it.

        `agreement.check` explains the last three arguments. The two functions run only in calls that are checked.
        """
        groups = self.groups()
        if comm.arrive(groups, device):
            first = {"the operation": operation, "strategy": self.strategy, "a2a_size": self.a2a_size}
            last = {"CPATTN_CHECK_ALL_CALLS": comm.checks_all_calls()}
            agreement.check(groups, device, first | fields() | last, checksum, None if alike is None else alike())
        try:
            yield groups
        except BaseException as error:
            # Transfers may be in flight. A retry, say after running out of memory, would pair with them.
            for group in groups:
                group.abandon(f"a call ended midway with {type(error).__name__}")
            raise
