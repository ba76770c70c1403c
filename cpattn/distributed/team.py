"""A `ContextParallel` as plain values, which can pass through an operator as one string."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from cpattn_kernels.runtime.caches import cached

from . import agreement, comm
from .comm import Group

REFUSALS = (TypeError, ValueError, RuntimeError)  # what a call can raise before it opens


@dataclass(frozen=True)
class Team:
    group_names: tuple[str, ...]  # none for a lone process, one, or the a2a and p2p groups
    strategy: str
    a2a_size: int | None
    timeout: float | None
    first_rank: int  # global; it tells this team from the others of the job
    place: str | None = None  # `comm.place_in` of the process that made it; pickles in format 1 lack it
    keep_exchanged: bool = False  # likewise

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

    def is_foreign(self, groups: Sequence[Group]) -> bool:
        """Whether it was made on another rank, or for groups whose names have since passed to other ranks."""
        return self.place is not None and self.place != comm.place_in(groups)

    def latest_call(self) -> int:
        """The number of the call that was opened last. It is the same on all ranks."""
        return comm.calls_on(self.groups()).opened

    def note_refusal(self, error: Exception) -> None:
        """Count a call that this rank refused by itself.

        If the caller catches the error and goes on, its next call meets the call that its peers are still in.
        The counts then differ, and the group takes no more calls.
        """
        if not self.group_names or isinstance(error, agreement.DisagreementError) or hasattr(error, "counted_by"):
            return
        error.counted_by = self  # type: ignore[attr-defined]  # since entry points call one another
        with suppress(RuntimeError):  # a destroyed group has no next call
            comm.calls_on(self.groups()).refused += 1

    def _agree(
        self,
        groups: Sequence[Group],
        device: torch.device,
        operation: str,
        fields: agreement.Fields,
        checksums: Sequence[Tensor],
        alike: Tensor | None,
    ) -> None:
        first = {
            "the operation": operation,
            "whose Sharding or ContextParallel they use": "another's" if self.is_foreign(groups) else "their own",
            "strategy": self.strategy,
            "a2a_size": self.a2a_size,
            "keep_exchanged": self.keep_exchanged,
        }
        last = {"CPATTN_CHECK_ALL_CALLS": comm.checks_all_calls()}
        agreement.check(groups, device, first | fields | last, checksums, alike)

    @contextmanager
    def calling(
        self,
        device: torch.device,
        operation: str,
        fields: Callable[[], agreement.Fields],
        checksums: Sequence[Tensor] = (),
        alike: Callable[[], Tensor] | None = None,
    ) -> Iterator[list[Group]]:
        """The groups, for one call that moves tensors of `device`, once the ranks agree on it.

        `agreement.check` explains the last three arguments. The two functions run only in calls that are checked.
        """
        groups = self.groups()
        is_checked, calls = comm.arrive(groups, device), comm.calls_on(groups)
        try:
            if is_checked:
                self._agree(groups, device, operation, fields(), checksums, None if alike is None else alike())
            elif calls.refused and not comm.all_refused_alike(groups):
                raise agreement.out_of_step(groups, f"{calls.refused} on rank {comm.own_global_rank()}, but not on all")
        finally:
            calls.refused = 0
        if self.is_foreign(groups):
            raise agreement.DisagreementError(
                "this Sharding or ContextParallel was made on another rank, or for a process group that has since "
                f"been destroyed. {agreement.MAKE_YOUR_OWN}"
            )
        try:
            yield groups
        except BaseException as error:
            # Transfers may be in flight. A retry, say after running out of memory, would pair with them.
            for group in groups:
                group.abandon(f"a call ended midway with {type(error).__name__}")
            raise
