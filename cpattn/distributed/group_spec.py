"""`GroupSpec`: a `ContextParallel`'s process groups and settings as plain values, which an operator can take."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from cpattn_kernels.runtime.caches import cached

from . import agreement, comm
from .comm import Group
from .routing import Place

Method = TypeVar("Method", bound=Callable[..., Any])
INPUT_ERRORS = (TypeError, ValueError, RuntimeError)  # by which a call is refused before it sends anything


def counts_refusals(method: Method) -> Method:
    """Apply `GroupSpec.note_refusal` to a public method of a class that has a `_group_spec`."""

    @wraps(method)
    def counting(self: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(self, *arguments, **keywords)
        except INPUT_ERRORS as error:
            self._group_spec.note_refusal(error)
            raise

    return cast(Method, counting)


@dataclass(frozen=True)
class GroupSpec:
    group_names: tuple[str, ...]  # none for a lone process, one, or the a2a and p2p groups
    strategy: str
    a2a_size: int | None
    timeout: float | None
    first_rank: int  # global; it tells these groups from the others of the job
    place: str | None = None  # `comm.place_in` of the process that made it; pickles in format 1 lack it
    keep_exchanged: bool = False  # likewise
    encoded: str = field(init=False, compare=False, repr=False)  # the fields above, as one string for an operator

    def __post_init__(self) -> None:
        values = [getattr(self, each.name) for each in dataclasses.fields(self) if each.init]
        object.__setattr__(self, "encoded", json.dumps(values))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @staticmethod
    @cached(64)
    def decode(text: str) -> GroupSpec:
        names, *rest = json.loads(text)
        return GroupSpec(tuple(names), *rest)

    def groups(self) -> list[Group]:
        return [Group.named(name, self.timeout) for name in self.group_names]

    def rank(self) -> int:
        rank = 0
        for group in reversed(self.groups()):
            rank = rank * group.size + group.rank
        return rank

    def place_of(self, device: torch.device) -> Place:
        return Place(tuple(group.size for group in self.groups()), self.rank(), device)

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
