"""The process groups of a `DotProductAttention`, as TransformerEngine's callers set and read them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...distributed import comm
from ...distributed.context import ContextParallel, group_spec_of
from ...planning.problem import STRATEGIES
from ...utils import checks

_TOKEN_ORDERS = ("dual_chunk_swap", "no_load_balance")


class OnGroups(nn.Module):
    """It keeps its groups by name, because a process group can be neither copied nor pickled."""

    num_attention_heads: int
    tp_size: int
    # Modules that were pickled in format 1 lack these.
    _cp_comm_type = "p2p"
    _is_contiguous = False
    _tp_group_name: str | None = None

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """The group tells which of the model's heads are here, for dropout and ALiBi's default slopes."""
        group = None if tp_group is None else comm.process_group(tp_group)
        rank, size = (0, self.tp_size) if group is None else (group.rank(), group.size())
        if size != self.tp_size:
            raise ValueError(f"tp_group has {size} ranks, but tp_size is {self.tp_size}")
        self._tp_group_name = None if group is None else group.group_name
        self._first_head = rank * self.num_attention_heads // size
        self._knows_its_heads = size == 1 or group is not None

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: Sequence[int] | None,
        cp_stream: torch.cuda.Stream | None,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: Any = "dual_chunk_swap",
    ) -> None:
        """Split the sequence over a group of ranks.

        Args:
            cp_group: A process group, `[a2a_group, p2p_group]`, or `None` to turn context parallelism off.
            cp_global_ranks: The group's global ranks, or `None`.
            cp_stream: Nothing is queued on it, since transfers overlap compute on NCCL's own stream.
            cp_comm_type: The name of a strategy.
            load_balancing_strategy: A `CPLoadBalancingStrategy` or its value. `"dual_chunk_swap"` is the zigzag order,
                and `"no_load_balance"` gives each rank one run of tokens.

        Raises:
            ValueError: If a name is unknown, or the strategy does not fit the groups.
        """
        checks.one_of("cp_comm_type", cp_comm_type, STRATEGIES)
        order = getattr(load_balancing_strategy, "value", load_balancing_strategy)
        checks.one_of("load_balancing_strategy", order, _TOKEN_ORDERS)
        if cp_stream is not None and not isinstance(cp_stream, torch.Stream):
            raise TypeError(f"cp_stream must be a stream or None, got {cp_stream!r}")
        self._cp = None if cp_group is None else _context_parallel(cp_group, cp_global_ranks, cp_comm_type)
        self._cp_comm_type = cp_comm_type
        self._is_contiguous = order == "no_load_balance"

    @property
    def tp_group(self) -> Any:
        name = self._tp_group_name
        return None if name is None else comm.Group.named(name, None).process_group

    @tp_group.setter
    def tp_group(self, tp_group: Any) -> None:
        self.set_tensor_parallel_group(tp_group)

    @property
    def cp_group(self) -> Any:
        if self._cp is None:
            return None
        groups = [group.process_group for group in group_spec_of(self._cp).groups()]
        return groups[0] if len(groups) == 1 else groups

    @cp_group.setter
    def cp_group(self, cp_group: Any) -> None:
        _regroup(self, cp_group, self.cp_comm_type)

    @property
    def cp_comm_type(self) -> str:
        return self._cp_comm_type if self._cp is None else self._cp.strategy

    @cp_comm_type.setter
    def cp_comm_type(self, cp_comm_type: str) -> None:
        _regroup(self, self.cp_group, cp_comm_type)


def _context_parallel(cp_group: Any, cp_global_ranks: Sequence[int] | None, cp_comm_type: str) -> ContextParallel:
    if isinstance(cp_group, list | tuple) and len(cp_group) == 1:
        (cp_group,) = cp_group
    if cp_comm_type == "a2a+p2p" and not isinstance(cp_group, list | tuple):
        raise ValueError("cp_comm_type='a2a+p2p' needs cp_group=[a2a_group, p2p_group]")
    cp = ContextParallel(cp_group, cp_comm_type)
    if cp_global_ranks is not None:
        listed = list(cp_global_ranks)
        if len(listed) != cp.size or listed[cp.rank] != comm.own_global_rank():
            raise ValueError(f"cp_global_ranks={listed} must list the {cp.size} ranks of cp_group, in order")
    return cp


def _regroup(module: OnGroups, cp_group: Any, cp_comm_type: str) -> None:
    """Keep the token order."""
    order = "no_load_balance" if module._is_contiguous else "dual_chunk_swap"
    OnGroups.set_context_parallel_group(module, cp_group, None, None, cp_comm_type, order)


@contextmanager
def on_other_group(module: OnGroups, cp_group: Any, cp_comm_type: str) -> Iterator[None]:
    """Give `module` another context-parallel group for a while."""
    own = module._cp, module._cp_comm_type
    try:
        _regroup(module, cp_group, cp_comm_type)
        yield
    finally:
        module._cp, module._cp_comm_type = own
