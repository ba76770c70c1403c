"""One rank of a larger job on one device: its real plan, copies and kernels, but no transfers."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor

from cpattn_kernels import dispatch
from cpattn_kernels.kernel import Kernel, Queries, Request
from cpattn_kernels.scores import Scores

from ..comm import Group, Pending
from ..geometry import is_regular
from ..strategies import build
from .baselines import Step, random_inputs
from .workload import Workload


class _Offline:
    """Stands in for a `Group`. What it receives is random numbers."""

    def __init__(self, size: int, rank: int) -> None:
        self.size, self.rank = size, rank
        self._noise: dict[torch.dtype, Tensor] = {}

    def split(self, size: int) -> tuple[_Offline, _Offline]:
        return _Offline(size, self.rank % size), _Offline(self.size // size, self.rank // size)

    def _receive(self, like: Tensor, rows: int) -> Pending[Tensor]:
        count = rows * like.shape[1:].numel()
        if like.dtype not in self._noise or len(self._noise[like.dtype]) < count:
            self._noise[like.dtype] = like.new_empty(count).normal_()
        result = self._noise[like.dtype][:count].view(rows, *like.shape[1:]).clone()
        return Pending(lambda: result)

    def exchange(self, rows: Tensor, send: dict[int, int], receive: dict[int, int]) -> Pending[Tensor]:
        return self._receive(rows, sum(receive.values()))

    all_to_all = exchange

    def all_gather(self, rows: Tensor) -> Pending[Tensor]:
        return self._receive(rows, self.size * len(rows))


def step(
    load: Workload,
    strategy: str,
    a2a_size: int,
    ranks: int,
    rank: int,
    device: torch.device,
    backend: str | None,
) -> Step:
    problem = load.problem(ranks, device.type)
    runner = build.named(strategy, a2a_size, problem, cast(Group, _Offline(ranks, rank)))
    features = frozenset([] if is_regular(load.mask) else ["irregular mask"])
    chosen = dispatch.choose(Request(device, load.dtype, load.dim, load.dim, features), backend)
    kernel = Kernel(chosen.beside_transfers(), Scores(load.dim**-0.5))
    q, k, v, dout = random_inputs(load, device, int(problem.layout._counts[rank]), load.heads, load.kv_heads)
    return lambda: runner.backward(kernel, Queries(q, *runner.forward(kernel, q, k, v), dout), k, v)
