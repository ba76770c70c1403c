"""`cudnn.flex_attention` from NVIDIA's cuDNN front end: any block in one call. See `intervals.py`.

It turns a block's intervals into a plan of tiles on the device, and the host waits for the plan's size. A plan holds
for one dtype and shape, and lives as long as its block. So it serves every layer, forward and backward.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..kernel import ANY_MASK, DETERMINISM, Backend, Block, HeadCounts, Queries, Request
from ..runtime import gpu, uploads
from ..runtime.caches import Derives
from ..scores import Scores
from .fused import Fused, common_widths
from .intervals import IntervalCall, interval_call
from .package import FromPackage


@dataclass(eq=False)
class _Plan(Derives):
    mask: Any  # the package's `MaskPlan`

    def executor(self, tensors: Sequence[Tensor | None], deterministic: bool, make: Callable[[], Any]) -> Any:
        """One of the package's `FlexAttentionFwd` or `FlexAttentionBwd`, which holds for tensors of fixed strides."""

        def compiled() -> Any:
            executor = make()
            executor.compile()  # the package compiles a kernel only once for all lengths
            return executor

        return self.derive((deterministic, *(None if x is None else x.stride() for x in tensors)), compiled)


def _workspace(executor: Any, like: Tensor) -> Tensor:
    return like.new_empty(executor.workspace_size, dtype=torch.uint8)


def _heads_first(x: Tensor) -> Tensor:
    """From `[batch, rows, heads, 1]` to `[batch, heads, rows]`, with dense strides on the axes of size 1 too."""
    batch, rows, heads, _ = x.shape
    return x.transpose(1, 2).contiguous().view(-1).view(batch, heads, rows)


@dataclass(frozen=True)
class CudnnFlex(Fused[IntervalCall], FromPackage):
    deterministic: bool = False
    has_padding: bool = True

    name = "cudnn_flex"
    distribution, versions, module_name = "nvidia-cudnn-frontend", ">=1.35.1,<1.36", "cudnn.flex_attention"
    disk_cache_switch = "FLEX_ATTENTION_CUTE_DSL_CACHE_ENABLED"
    features = frozenset([ANY_MASK, *DETERMINISM, "lse gradient", "max logit"])
    needs_check = True
    syncs_for_each_block = True
    alignment = 8

    def misfit(self, request: Request) -> str | None:
        if reason := gpu.refusal(request.device, request.dtype, range(gpu.HOPPER, gpu.BLACKWELL + 1)):
            return reason
        if max(request.qk_dim, request.v_dim) > 256:
            return "it takes head sizes up to 256"
        is_widest = common_widths(request.qk_dim, request.v_dim) == (256, 256)
        if is_widest and "lse gradient" in request.features and gpu.capability(request.device) == gpu.BLACKWELL:
            return "on Blackwell it has no lse gradient above head size 192/128"
        return None

    def for_request(self, request: Request) -> Backend:
        return replace(self, deterministic=request.is_deterministic, has_padding=request.has_padding)

    def takes_dlse(self) -> bool:
        return True

    def widths(self, qk_dim: int, v_dim: int, device: torch.device) -> tuple[int, int]:
        if max(qk_dim, v_dim) <= 128:  # on Hopper it refuses some unequal widths, such as 64/128
            return super().widths(qk_dim, v_dim, device)
        return common_widths(qk_dim, v_dim)

    def backward_widths(self, qk_dim: int, v_dim: int, device: torch.device, group: int) -> tuple[int, int]:
        if group > 1 and gpu.capability(device) == gpu.HOPPER:  # which it refuses with unequal widths
            qk_dim = v_dim = max(qk_dim, v_dim)
        return self.widths(qk_dim, v_dim, device)

    def alignment_at(self, width: int) -> int:
        return 64 if width == 256 else self.alignment

    def calls(self, block: Block, q: Tensor, scores: Scores) -> Sequence[IntervalCall]:
        return [self._call(block, len(q))]

    def _call(self, block: Block, batch: int) -> IntervalCall:
        sizes = batch, self.has_padding
        return block.derive((IntervalCall, *sizes), lambda: interval_call(block, *sizes))

    def prepare(self, blocks: Sequence[Block], q: Tensor, v_dim: int, counts: HeadCounts) -> None:
        dims, group = (q.shape[3], v_dim, q.device), counts.heads // counts.kv_heads
        for block in blocks:
            for widths in {self.widths(*dims), self.backward_widths(*dims, group)} if block.has_work else ():
                self._plan(self._call(block, len(q)), q, counts, widths)

    def _plan(self, call: IntervalCall, like: Tensor, counts: HeadCounts, widths: tuple[int, int]) -> _Plan:
        def sample(rows: int, heads: int, width: int) -> Tensor:
            """Only its shape is read."""
            return like.new_empty(width).expand(call.batch, rows, heads, width)

        def make() -> _Plan:
            endpoints = uploads.upload(call.endpoints(), like.device)
            q = sample(call.queries.count, counts.heads, widths[0])
            k, v = (sample(call.keys.count, counts.kv_heads, width) for width in widths)
            serves_backward = self.backward_widths(*widths, like.device, counts.heads // counts.kv_heads) == widths
            with torch.inference_mode(False):
                plan = _Plan(self.module.create_mask_plan(endpoints, q, k, v, build_backward=serves_backward))
            uploads.track(plan)
            return plan

        return call.derive((like.device, like.dtype, counts, widths), make)

    def _plan_for(self, call: IntervalCall, q: Tensor, v: Tensor) -> _Plan:
        return self._plan(call, q, HeadCounts(q.shape[2], v.shape[2]), (q.shape[3], v.shape[3]))

    def call_forward(
        self, q: Tensor, k: Tensor, v: Tensor, call: IntervalCall, scores: Scores
    ) -> tuple[Tensor, Tensor]:
        batch, rows, heads, _ = q.shape
        plan = self._plan_for(call, q, v)
        out = q.new_empty(batch, rows, heads, v.shape[3])
        lse = q.new_empty(batch, heads, rows, dtype=torch.float32)
        max_logit = None if scores.max_logit is None else lse.new_empty(heads)
        arguments = q, k, v, out, plan.mask, lse
        executor = plan.executor(
            [q, k, v, max_logit], False, lambda: self.module.FlexAttentionFwd(*arguments, sample_max_logit=max_logit)
        )
        workspace = _workspace(executor, q)
        executor.execute(*arguments, workspace=workspace, softmax_scale=scores.scale, max_logit_tensor=max_logit)
        if max_logit is not None and scores.max_logit is not None:
            scores.max_logit.clamp_min_(max_logit.view(1, 1, heads, 1))
        return out, lse.transpose(1, 2).unsqueeze(3)

    def call_backward(
        self, queries: Queries, k: Tensor, v: Tensor, call: IntervalCall, scores: Scores
    ) -> Sequence[Tensor]:
        q, plan = queries.q, self._plan_for(call, queries.q, v)
        inputs = q, k, v, queries.out, queries.dout, _heads_first(queries.lse)
        dlse = None if queries.dlse is None else _heads_first(queries.dlse)
        grads = [x.new_empty(x.shape) for x in (q, k, v)]
        arguments = *inputs, *grads, plan.mask, dlse
        executor = plan.executor(
            [*inputs, dlse],
            self.deterministic,
            lambda: self.module.FlexAttentionBwd(*arguments, deterministic=self.deterministic),
        )
        executor.execute(*arguments, workspace=_workspace(executor, q), softmax_scale=scores.scale)
        return grads
