"""Every call that the library makes into `torch.distributed`. Only the benchmark has others.

All transfers are asynchronous and move dense buffers of bytes, which every backend takes for every
dtype. They keep NCCL's rules also on gloo: no tags, equal sizes on both sides, batched sends.
"""

from __future__ import annotations

import os
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from cpattn_kernels.runtime import gpu

from ..planning.hardware import topology
from ..planning.hardware.machine import Cluster
from . import absence

T = TypeVar("T")
U = TypeVar("U")
CHECKED_CALLS = 256  # on NCCL, where a check costs a host sync


class Pending(Generic[T]):
    """A transfer in flight. `wait` gives its result; on a GPU it orders streams and does not block."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish = [finish]

    @staticmethod
    def done(result: U) -> Pending[U]:
        return Pending(lambda: result)

    def wait(self) -> T:
        return self._finish.pop()()  # popped, so that the buffers it holds are freed

    def then(self, function: Callable[[T], U]) -> Pending[U]:
        return Pending(lambda: function(self.wait()))


def wait_all(transfers: Iterable[Pending[T]]) -> list[T]:
    return [transfer.wait() for transfer in transfers]


class Message(NamedTuple):
    peer: int
    buffer: Tensor  # contiguous


@dataclass
class Calls:
    """This rank's calls on the mesh that some groups span."""

    opened: int = 0
    refused: int = 0  # by this rank alone as far as it knows, since the last call that was opened


@dataclass
class _State:
    """What is known of a process group, for as long as it lives."""

    backends: dict[str, str]  # by device type
    place: int  # a hash of this process's global rank and the group's members
    clusters: dict[str, Cluster] = field(default_factory=dict)  # by device type, once the ranks have met
    fault: str | None = None
    sent: int = 0
    arrivals: int = 0  # at checked calls
    comparisons: int = 0  # of refused calls, through the store
    calls: dict[tuple[str, ...], Calls] = field(default_factory=dict)  # of each mesh that begins with this group


_STATES: weakref.WeakKeyDictionary[dist.ProcessGroup, _State] = weakref.WeakKeyDictionary()


def _bytes(x: Tensor) -> Tensor:
    return x.view(-1).view(torch.uint8) if x.numel() else x.new_empty(0, dtype=torch.uint8)


def _row_bytes(rows: Tensor) -> int:
    return rows.shape[1:].numel() * rows.element_size()


def process_group(group: Any) -> dist.ProcessGroup | None:
    """The process group that a `group` argument means, or `None` for a lone process."""
    if group is None:
        return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group must be a 1-D DeviceMesh, such as mesh['cp']; this one has {group.ndim} dimensions"
            )
        return group.get_group()
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("group does not contain this rank; pass the group that this rank is in")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group, a 1-D DeviceMesh or a pair of them, got {group!r}")
    return group


def warn_if_launched_with_peers() -> None:
    """For a process that is about to work alone because it has no process group."""
    world_size = os.environ.get("WORLD_SIZE", "")
    if world_size.isdigit() and int(world_size) > 1:
        warnings.warn(
            f"WORLD_SIZE is {world_size}, but torch.distributed is not initialised, so this process works alone, "
            "as rank 0 of 1. Call torch.distributed.init_process_group() before ContextParallel().",
            RuntimeWarning,
            stacklevel=3,
        )


def own_global_rank() -> int:
    return dist.get_rank()


def name_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return f"ranks {list(ranks[:16])}" + (f" and {len(ranks) - 16} more" if len(ranks) > 16 else "")


def rank_and_size(group: Any) -> tuple[int, int]:
    resolved = process_group(group)
    return (0, 1) if resolved is None else (resolved.rank(), resolved.size())


def device_of(group: Any) -> torch.device:
    """Where a tensor must be for `group` to carry it."""
    return torch.device("cpu" if "cpu:" in dist.get_backend_config(process_group(group)) else "cuda")


def first_rank(groups: Sequence[dist.ProcessGroup]) -> int:
    """The global rank at the origin of the mesh that these groups span."""
    lowest = [min(dist.get_process_group_ranks(group)) for group in groups]
    return sum(lowest) - (len(groups) - 1) * dist.get_rank() if groups else 0


def likely_nodes(group: dist.ProcessGroup) -> tuple[int, ...]:
    return topology.likely_nodes(dist.get_process_group_ranks(group), dist.get_world_size())


def shared_ranks(first: dist.ProcessGroup, second: dist.ProcessGroup) -> list[int]:
    return sorted(set(dist.get_process_group_ranks(first)) & set(dist.get_process_group_ranks(second)))


@dataclass(frozen=True)
class Group:
    """Some ranks of a process group. Peers are named by their index in `members`."""

    process_group: dist.ProcessGroup
    members: range
    timeout: timedelta | None

    @classmethod
    def named(cls, name: str, timeout: float | None) -> Group:
        try:
            group = c10d._resolve_process_group(cast(Any, name))
        except RuntimeError as error:
            raise RuntimeError(
                "the process group of this ContextParallel was destroyed, or belongs to another process. "
                "Make a new ContextParallel after init_process_group, and new shardings from that."
            ) from error
        return cls(group, range(group.size()), None if timeout is None else timedelta(seconds=timeout))

    @classmethod
    def world(cls) -> Group:
        assert dist.group.WORLD is not None
        return cls.named(dist.group.WORLD.group_name, None)

    @property
    def size(self) -> int:
        return len(self.members)

    @cached_property
    def rank(self) -> int:
        return self.members.index(self.process_group.rank())

    def split(self, size: int) -> tuple[Group, Group]:
        """This rank's block of `size` consecutive ranks, and the ranks at its place in every block."""
        block, place = divmod(self.rank, size)
        inner = self.members[block * size : (block + 1) * size]
        across = self.members[place::size]
        return Group(self.process_group, inner, self.timeout), Group(self.process_group, across, self.timeout)

    @cached_property
    def _state(self) -> _State:
        if self.process_group not in _STATES:
            config = dist.get_backend_config(self.process_group)
            backends = dict(entry.split(":") for entry in config.split(","))
            ranks = dist.get_rank(), dist.get_process_group_ranks(self.process_group)
            _STATES[self.process_group] = _State(backends, place=zlib.crc32(repr(ranks).encode()))
        return _STATES[self.process_group]

    @property
    def bytes_sent(self) -> int:
        """All that this rank has sent to others in the process group."""
        return self._state.sent

    def _count(self, rows: Tensor, send: dict[int, int]) -> None:
        self._state.sent += (sum(send.values()) - send.get(self.rank, 0)) * _row_bytes(rows)

    def require(self, device: torch.device) -> None:
        """Refuse a group that has failed, or cannot carry tensors of `device`."""
        state = self._state
        if state.fault:
            raise RuntimeError(f"this process group is unusable since {state.fault}. Restart the job.")
        backend = state.backends.get(device.type)
        if backend is None or (backend == "gloo" and device.type != "cpu"):
            raise ValueError(
                f"the tensors are on {device}, but group has the backends {state.backends}. "
                "Use NCCL for CUDA tensors and gloo for CPU tensors."
            )

    def meet(self, device: torch.device) -> Cluster:
        """Where its ranks run. The first call is a collective, which NCCL needs before a part of them can exchange."""
        clusters = self._state.clusters
        if device.type not in clusters:
            mine = torch.tensor([topology.this_node(device.type).encode()], device=device)
            hosts = [topology.NodeInfo.decode(host) for host in poll([self], mine)]
            self._connect(device)
            clusters[device.type] = Cluster.of(hosts, device.type)
        return clusters[device.type]

    def _connect(self, device: torch.device) -> None:
        """Send every peer a byte. NCCL allocates a pair's buffers at its first send, and later memory may be full."""
        one_each = dict.fromkeys(range(self.size), 1)
        greetings = torch.zeros(self.size, dtype=torch.uint8, device=device)
        self.all_to_all(greetings, one_each, one_each, is_poll=True).wait()

    def known_cluster(self, device_type: str) -> Cluster | None:
        return self._state.clusters.get(device_type)

    def abandon(self, reason: str) -> None:
        """Refuse all later calls: what is still in flight would pair with them and corrupt them."""
        self._state.fault = self._state.fault or reason

    def _failure(self, operation: str, peers: Iterable[int], error: RuntimeError) -> RuntimeError:
        """Abandon the group after a failed transfer, and say whose fault it is."""
        everyone, own = dist.get_process_group_ranks(self.process_group), dist.get_rank()
        global_peers = [everyone[self.members[peer]] for peer in sorted(set(peers))]
        ranks = [rank for rank in global_peers if rank != own]
        fault = f"{operation} between rank {own} and {name_ranks(ranks)} failed"
        if late := absence.missing(self.process_group.get_group_store(), everyone, self._state.arrivals):
            fault = f"{name_ranks(late)} died or never reached this call, so {fault}"
        self.abandon(fault)
        return RuntimeError(
            f"{fault}. Every rank must make the same calls in the same order; "
            f"look for an earlier error on those ranks. The cause here: {error}"
        )

    def _post(
        self,
        operation: str,
        peers: Sequence[int],
        start: Callable[[], list[Any]],
        result: T,
        block: bool,
    ) -> Pending[T]:
        """Start a transfer. `block` says that the host may wait for it, which a timeout needs."""
        try:
            works = start()
        except RuntimeError as error:
            raise self._failure(operation, peers, error) from error
        # With a timeout, NCCL's wait would block the host.
        timeout = [self.timeout] if self.timeout and block else []

        def finish(keep_alive: Any = start) -> T:
            try:
                for work in works:
                    work.wait(*timeout)
            except RuntimeError as error:
                raise self._failure(operation, peers, error) from error
            return result

        return Pending(finish)

    def _bounded(self, options: Any) -> Any:
        """Options under which gloo abandons a late collective; a timeout on `wait` leaves it running."""
        options.timeout, options.asyncOp = self.timeout, True
        return options

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Pending[None]:
        """One batch of sends and receives. The messages between two ranks pair up in order."""
        rank = self.rank
        if to_itself := [buffer for peer, buffer in sends if peer == rank]:  # which gloo cannot send
            for source, target in zip(to_itself, (buffer for peer, buffer in receives if peer == rank), strict=True):
                target.copy_(source)
            sends, receives = ([each for each in side if each.peer != rank] for side in (sends, receives))
        self._state.sent += sum([message.buffer.nbytes for message in sends])
        operations = [
            dist.P2POp(operation, _bytes(buffer), group=self.process_group, group_peer=self.members[peer])
            for operation, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, buffer in messages
            if buffer.numel()
        ]
        if not operations:
            return Pending(lambda: None)
        peers = [message.peer for message in (*sends, *receives)]
        on_cpu = operations[0].tensor.is_cpu
        return self._post("send and receive", peers, lambda: dist.batch_isend_irecv(operations), None, block=on_cpu)

    def all_gather(self, rows: Tensor, *, is_poll: bool = False) -> Pending[Tensor]:
        """The equally shaped `rows` of every rank of the whole process group, end to end."""
        result = rows.new_empty(self.size * len(rows), *rows.shape[1:])
        buffers = _bytes(result), _bytes(rows)
        if not is_poll:
            self._count(rows, dict.fromkeys(range(self.size), len(rows)))

        def start() -> list[Any]:
            if self.timeout:
                return [self.process_group._allgather_base(*buffers, self._bounded(c10d.AllgatherOptions()))]
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed after 2.11
            return [gather(*buffers, group=self.process_group, async_op=True)]

        operation = "the check that opens a call" if is_poll else "all_gather"
        return self._post(
            operation, range(self.size), start if rows.numel() else list, result, block=is_poll or rows.is_cpu
        )

    def _splits(self, counts: dict[int, int], row_bytes: int) -> list[int]:
        """The bytes for each rank of the whole process group."""
        sizes = [0] * self.process_group.size()
        for peer, count in counts.items():
            sizes[self.members[peer]] = count * row_bytes
        return sizes

    def all_to_all(
        self,
        rows: Tensor,
        send: dict[int, int],
        receive: dict[int, int],
        *,
        into: Tensor | None = None,
        is_poll: bool = False,
    ) -> Pending[Tensor]:
        """Send `send[peer]` of `rows` to each peer in ascending order, and receive `receive[peer]` likewise.

        It is a collective of the whole process group.
        """
        result = rows.new_empty(sum(receive.values()), *rows.shape[1:]) if into is None else into
        if not is_poll:
            self._count(rows, send)
        row_bytes = _row_bytes(rows)
        arguments = _bytes(result), _bytes(rows), self._splits(receive, row_bytes), self._splits(send, row_bytes)

        def start() -> list[Any]:
            if self.timeout:
                return [self.process_group.alltoall_base(*arguments, self._bounded(c10d.AllToAllOptions()))]
            return [dist.all_to_all_single(*arguments, group=self.process_group, async_op=True)]

        return self._post("all_to_all", range(self.size), start, result, block=is_poll or rows.is_cpu)


def gather(groups: Sequence[Group], rows: Tensor, *, is_poll: bool = False) -> Tensor:
    """The equally shaped `rows` of every rank of the mesh that `groups` span, end to end."""
    for group in groups:
        rows = group.all_gather(rows, is_poll=is_poll).wait()
    return rows


def poll(groups: Sequence[Group], rows: Tensor) -> list[list[int]]:
    """As `gather`, for a few integers that the host waits for."""
    return gather(groups, rows, is_poll=True).tolist()


def _costs_a_sync(device: torch.device) -> bool:
    return device.type != "cpu"


def place_in(groups: Sequence[Group]) -> str:
    """It differs from process to process, and where a group's name has passed to other ranks."""
    return " ".join([str(group._state.place) for group in groups])


def calls_on(groups: Sequence[Group]) -> Calls:
    mesh = tuple(group.process_group.group_name for group in groups)
    return groups[0]._state.calls.setdefault(mesh, Calls())


def arrive(groups: Sequence[Group], device: torch.device) -> bool:
    """Open a call on the mesh that `groups` span, and say whether to check it. All its ranks get one answer."""
    check_all = checks_all_calls()
    for group in groups:
        group.require(device)
    calls = calls_on(groups)
    calls.opened += 1
    checked = not _costs_a_sync(device) or calls.opened <= CHECKED_CALLS or check_all
    checked &= not gpu.is_capturing(device)  # a graph cannot sync
    for group in groups if checked else ():
        group._state.arrivals += 1
        absence.note(group.process_group.get_group_store(), dist.get_rank(), group._state.arrivals)
    for group in groups:
        group.meet(device)
    return checked


def all_refused_alike(groups: Sequence[Group]) -> bool:
    """For an unchecked call that follows refused ones. Peers that refused nothing are elsewhere, and never come."""
    calls = calls_on(groups)
    for group in groups:
        group._state.comparisons += 1
        point = f"{group._state.comparisons}/{calls.opened}/{calls.refused}"
        if not absence.all_reach(group.process_group.get_group_store(), point, group.size, group.timeout):
            return False
    return True


def end_checked_calls(groups: Sequence[Group]) -> None:
    """Skip to the calls that no longer cost a sync, as a benchmark must. All ranks of the mesh call this."""
    calls = calls_on(groups)
    calls.opened = max(calls.opened, CHECKED_CALLS)


def checks_all_calls() -> bool:
    if (value := os.environ.get("CPATTN_CHECK_ALL_CALLS", "")) not in ("", "0", "1"):
        raise ValueError(f"CPATTN_CHECK_ALL_CALLS must be 0 or 1, got {value!r}")
    return value == "1"


def largest(groups: Sequence[Group], x: Tensor) -> Tensor:
    """The maximum of a small tensor over the ranks."""
    return gather(groups, x[None]).amax(0)
