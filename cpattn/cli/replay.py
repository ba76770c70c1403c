"""One rank of a larger job on one device: its real plan, copies and kernels, but no transfers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from cpattn_kernels.dispatch import dispatcher
from cpattn_kernels.kernel import Backend, Kernel, Queries, Request
from cpattn_kernels.scores import Scores

from ..distributed.comm import Group, Message, Pending
from ..ops import work
from ..planning.call_plan import PlanRequest, plan_call
from ..planning.hardware.machine import MACHINES, Cluster
from ..strategies import build
from .steps import Step, random_inputs
from .workload import Workload


class _Offline:
    """Stands in for a `Group`. What it receives is random numbers."""

    def __init__(self, size: int, rank: int) -> None:
        self.size = size
        self.rank = rank
        self._noise: dict[torch.dtype, Tensor] = {}

    def split(self, size: int) -> tuple[_Offline, _Offline]:
        return _Offline(size, self.rank % size), _Offline(self.size // size, self.rank // size)

    def _fill(self, buffer: Tensor) -> Tensor:
        """A copy stands for NCCL's writes. On the meta device nothing does, since transfers are not counted."""
        if buffer.is_meta:
            return buffer
        if buffer.dtype not in self._noise or len(self._noise[buffer.dtype]) < buffer.numel():
            self._noise[buffer.dtype] = buffer.new_empty(buffer.numel()).normal_()
        return buffer.copy_(self._noise[buffer.dtype][: buffer.numel()].view(buffer.shape))

    def _receive(self, like: Tensor, rows: int) -> Pending[Tensor]:
        result = self._fill(like.new_empty(rows, *like.shape[1:]))
        return Pending(lambda: result)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Pending[None]:
        for message in receives:
            self._fill(message.buffer)
        return Pending(lambda: None)

    def all_to_all(
        self, rows: Tensor, send: dict[int, int], receive: dict[int, int], *, into: Tensor | None = None
    ) -> Pending[Tensor]:
        return self._receive(rows, sum(receive.values())) if into is None else Pending.done(self._fill(into))

    def all_gather(self, rows: Tensor) -> Pending[Tensor]:
        return self._receive(rows, self.size * len(rows))


@contextmanager
def fake_group(ranks: int, rank: int) -> Iterator[Group]:
    """A process group for meta tensors. Transfers are posted through `torch.distributed`, and then dropped."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # which also registers the backend

    if "meta" not in dist.Backend.backend_capability["fake"]:
        dist.Backend.backend_capability["fake"].append("meta")
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield Group.world()
    finally:
        dist.destroy_process_group()


def cluster_of(ranks: int, device_type: str) -> Cluster:
    """The job that is replayed has nodes of eight."""
    machine = MACHINES["cpu" if device_type == "cpu" else "h100"]
    return Cluster(tuple(rank // machine.ranks_per_node for rank in range(ranks)), machine)


def request_for(load: Workload, device: torch.device, direction: str) -> Request:
    plain = Request(device, load.dtype, load.dim, load.dim, direction=direction, groups=(load.heads // load.kv_heads,))
    return work.for_mask(plain, load.mask, load.batch, load.seq_len, load.seq_len)


def step(
    load: Workload,
    *,
    strategy: str,
    a2a_size: int,
    ranks: int,
    rank: int,
    device: torch.device,
    backend: str | Backend | None,
    group: Group | None = None,
) -> Step:
    """Without a `group`, nothing is posted."""
    cluster = cluster_of(ranks, "cuda" if device.type == "meta" else device.type)
    problem = load.problem(ranks, "cuda" if device.type == "meta" else device.type, cluster.nodes)
    plan = plan_call(PlanRequest(problem, strategy, a2a_size, rank, cluster))
    runner = build.from_plan(plan, problem, [group or cast(Group, _Offline(ranks, rank))])
    q, k, v, dout = random_inputs(load, device, len(problem.layout.positions(rank)), load.heads, load.kv_heads)

    def kernel(direction: str) -> Kernel:
        request = request_for(load, device, direction)
        chosen = backend.for_request(request) if isinstance(backend, Backend) else dispatcher.choose(request, backend)
        return Kernel(chosen.beside_transfers(), Scores(load.dim**-0.5))

    forward, backward = kernel("forward"), kernel("backward")

    def run() -> object:
        out, lse = runner.forward(forward, q, k, v)
        return runner.backward(backward, Queries(q, out, lse, dout), k, v)

    return run
