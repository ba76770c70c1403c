"""A strict CPU model of `cudnn.flex_attention`. The facts come from the source of nvidia-cudnn-frontend 1.35.1.

It multiplies every hidden value by zero, which the kernel does only within a tile. So any NaN in its inputs spreads.
"""

import math
import types

import torch

from cpattn_kernels.runtime import gpu

from .modelled_gpu import capability

PLANS = []  # the shape of `q` of each plan that was made
CALLS = []  # the rows of `q` and `k` of each forward call
DETERMINISTIC = []  # for each backward call, whether the kernel was asked to be


def _is_aligned(x, size):
    steps = [x.storage_offset(), *x.stride()[:-1]]
    return x.stride(-1) == 1 and all(step * x.element_size() % size == 0 for step in steps)


def _shapes(*tensors):
    return [(x.shape, x.dtype) for x in tensors]


def _layouts(*tensors):
    return [None if x is None else (x.shape, x.stride(), x.dtype) for x in tensors]


class MaskPlan:
    def __init__(self, endpoints, q, k, v, *, build_backward):
        widths = q.shape[3], v.shape[3]
        assert widths in ((192, 128), (256, 256)) or all(width % 8 == 0 and width <= 128 for width in widths)
        assert q.dtype in (torch.float16, torch.bfloat16) and q.dtype == k.dtype == v.dtype
        assert k.shape[:3] == v.shape[:3] and (len(q), q.shape[3]) == (len(k), k.shape[3])
        assert q.shape[2] % k.shape[2] == 0 and all(x.stride(3) == 1 and x.numel() for x in (q, k, v))
        is_grouped_on_hopper = q.shape[2] > k.shape[2] and capability() == gpu.HOPPER
        assert widths[0] == widths[1] or not (build_backward and is_grouped_on_hopper)
        assert endpoints.dtype == torch.int32 and endpoints.is_contiguous()
        heads, count, rows = endpoints.shape
        assert heads == 1 and count % 2 == 1 and rows == q.shape[:2].numel()
        assert endpoints.min() >= 0 and endpoints.max() <= k.shape[1] and (endpoints.diff(dim=1) >= 0).all()
        PLANS.append(q.shape)
        passed = (torch.arange(k.shape[1]) >= endpoints[0, :, :, None]).sum(0)
        self.visible = (passed % 2 == 0).view(len(q), 1, q.shape[1], k.shape[1])
        self.shapes, self.has_backward = _shapes(q, k, v), build_backward

    def scores(self, q, k, v, scale):
        """And `q`, `k` and `v` as `[batch, heads, rows, dim]` in fp32."""
        assert _shapes(q, k, v) == self.shapes
        q = q.transpose(1, 2).float()
        k, v = (x.transpose(1, 2).float().repeat_interleave(q.shape[1] // x.shape[2], 1) for x in (k, v))
        return (q @ k.mT * scale).masked_fill(~self.visible, -math.inf), q, k, v


class _Executor:
    workspace_size = 256
    is_compiled = False

    def compile(self):
        self.is_compiled = True

    def _check(self, tensors, workspace):
        assert self.is_compiled and _layouts(*tensors) == self.layouts, "it holds for the strides of its samples"
        assert workspace.dtype == torch.uint8 and workspace.numel() >= self.workspace_size


class FlexAttentionFwd(_Executor):
    def __init__(self, q, k, v, out, plan, lse, *, sample_max_logit):
        self.layouts = _layouts(q, k, v, out, lse, sample_max_logit)

    def execute(self, q, k, v, out, plan, lse, *, workspace, softmax_scale, max_logit_tensor):
        self._check([q, k, v, out, lse, max_logit_tensor], workspace)
        assert all(_is_aligned(x, 16) for x in (q, k, v, out)) and _is_aligned(lse, 4) and softmax_scale > 0
        CALLS.append((q.shape[1], k.shape[1]))
        scores, _, _, values = plan.scores(q, k, v, softmax_scale)
        weights = scores.softmax(3).where(plan.visible, 0)
        out.copy_((weights.to(out.dtype).float() @ values).transpose(1, 2))
        lse.copy_(scores.logsumexp(3))
        if max_logit_tensor is not None:
            max_logit_tensor.copy_(scores.amax((0, 2, 3)))


class FlexAttentionBwd(_Executor):
    def __init__(self, q, k, v, out, dout, lse, dq, dk, dv, plan, dlse, *, deterministic):
        assert type(deterministic) is bool and plan.has_backward
        self.layouts, self.deterministic = _layouts(q, k, v, out, dout, lse, dq, dk, dv, dlse), deterministic

    def execute(self, q, k, v, out, dout, lse, dq, dk, dv, plan, dlse, *, workspace, softmax_scale):
        self._check([q, k, v, out, dout, lse, dq, dk, dv, dlse], workspace)
        is_widest = q.shape[3] == 256
        assert all(_is_aligned(x, 128 if is_widest else 16) for x in (q, k, v, out, dout, dq, dk, dv))
        assert all(x is None or (_is_aligned(x, 4) and x.dtype == torch.float32) for x in (lse, dlse))
        assert dlse is None or not is_widest or capability() == gpu.HOPPER
        DETERMINISTIC.append(self.deterministic)
        scores, queries, keys, values = plan.scores(q, k, v, softmax_scale)
        upstream, final = dout.transpose(1, 2).float(), out.transpose(1, 2).float()
        weights = (scores - lse.where(lse != -math.inf, 0)[..., None]).exp()
        delta = (upstream * final).sum(3, keepdim=True) - (0 if dlse is None else dlse[..., None])
        dscores = weights * (upstream @ values.mT - delta) * softmax_scale
        dq.copy_((dscores @ keys).transpose(1, 2))
        for into, grad in ((dk, dscores.mT @ queries), (dv, weights.mT @ upstream)):
            into.copy_(grad.unflatten(1, (k.shape[2], -1)).sum(2).transpose(1, 2))


def install(stack):
    return types.SimpleNamespace(
        create_mask_plan=MaskPlan, FlexAttentionFwd=FlexAttentionFwd, FlexAttentionBwd=FlexAttentionBwd
    )
