"""A `ContextParallel` as plain values, which can pass through an operator as one string."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from cpattn_kernels.caches import cached

from . import agreement, comm, cost, machine
from .comm import Group
from .strategies import build
from .strategies.base import Strategy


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
        batch: Tensor | None = None,
        alike: Callable[[], Tensor] | None = None,
    ) -> Iterator[list[Group]]:
        """The groups, for one call that moves tensors of `device`, once the ranks agree on it."""
        groups = self.groups()
        if comm.arrive(groups, device):
            common = {"strategy": self.strategy, "a2a_size": self.a2a_size}
            switch = {"CPATTN_CHECK_ALL_CALLS": comm.checks_all_calls()}
            agreement.check(
                groups, device, {"the operation": operation} | common | fields() | switch, batch, alike and alike()
            )
        try:
            yield groups
        except BaseException as error:
            # Transfers may be in flight. A retry, say after running out of memory, would pair with them.
            for group in groups:
                group.abandon(f"a call ended midway with {type(error).__name__}")
            raise

    def build(self, problem: build.Problem, groups: list[Group], device: torch.device) -> Strategy:
        if len(groups) == 2:
            return build.grid(problem, *groups)
        strategy, a2a_size = self.strategy, self.a2a_size
        if strategy == "auto":
            hosts = groups[0].meet(device)
            nodes = tuple(host.node for host in hosts)
            strategy, a2a_size = cost.choose(problem, machine.of_hosts(hosts, device.type), nodes)
        return build.named(strategy, a2a_size, problem, groups[0])
