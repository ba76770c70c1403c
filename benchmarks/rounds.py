"""The kernel calls and the gathered rows in each round of `p2p`'s forward pass, counted with no GPU.

It goes through all of 8 ranks at 65,536 tokens, and reports the mean round and the worst. Gathered rows are relative
to the round's own. `hopper` and `triton` are not listed: they take one launch, and gather nothing.
"""

from __future__ import annotations

from statistics import mean

import torch
from torch import Tensor

from cpattn.cli import replay, report
from cpattn.cli.workload import Workload
from cpattn_kernels.accumulators import SoftmaxAccumulator
from cpattn_kernels.backends.fused import Fused
from cpattn_kernels.dispatch.preference import BACKENDS
from cpattn_kernels.kernel import Backend, Block, Grads, Queries, Request
from cpattn_kernels.runtime import launch
from cpattn_kernels.scores import Scores
from gpu_targets import MASKS, RANKS, workload

META = torch.device("meta")
MEASURES = ("calls", "gathered keys", "gathered queries")


class Counting(Backend):
    """Notes what a backend would do with each block."""

    def __init__(self, backend: Backend) -> None:
        assert isinstance(backend, Fused)
        self._backend = backend
        self.rounds: list[tuple[float, ...]] = []  # `MEASURES` of each

    def refusal(self, request: Request) -> str | None:
        return None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores, into: SoftmaxAccumulator) -> None:
        calls = self._backend.calls(block, q, scores)
        keys = sum(call.keys.count for call in calls if not call.keys.is_view_of(k))
        queries = sum(call.queries.count for call in calls if not call.queries.is_view_of(q))
        self.rounds.append((len(calls), keys / k.shape[1], queries / q.shape[1]))

    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Grads) -> None:
        """Its calls are those of forward."""


def rounds_of(load: Workload, name: str) -> list[tuple[float, ...]]:
    counting = Counting(BACKENDS[name].for_request(replay.request_for(load, META, "forward")))
    with launch.recording():
        for rank in range(RANKS):
            replay.step(load, strategy="p2p", a2a_size=1, ranks=RANKS, rank=rank, device=META, backend=counting)()
    return counting.rounds


def main() -> None:
    rows = []
    for mask in MASKS:
        for name in ("flash_attn_4", "cudnn_flex", "torch_flash"):
            columns = zip(MEASURES, zip(*rounds_of(workload(mask, 65_536), name), strict=True), strict=True)
            rows.append({"name": f"{mask}, {name}"} | {key: f"{mean(x):.2f}, {max(x):.2f}" for key, x in columns})
    print(report.table({"name": ("", str)} | {key: (key, str) for key in MEASURES}, rows))


if __name__ == "__main__":
    main()
