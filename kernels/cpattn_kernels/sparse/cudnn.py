"""`cudnn.deepseek_sparse_attention` from NVIDIA's cuDNN front end, for DeepSeek's one wide key head.

Its indexer is not used: that knows only causal masks, and does not say which of two equal scores wins.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backends.cudnn_flex import CudnnFlex
from ..backends.package import Package
from ..indexing.ranges import next_power_of_2
from ..runtime import gpu
from .interface import Dropout, Forward, Kernels, Keys, Request

_HEADS = {gpu.HOPPER: (16, 32, 64, 96, 128), gpu.BLACKWELL: (64, 96, 128)}
_COLUMN_TILE = 128  # its own autograd function pads to this


def _padded(pairs: Tensor) -> Tensor:
    """Its backward is compiled for the number of columns. Where that follows the packing, few numbers must occur."""
    width = pairs.shape[2]
    step = max(next_power_of_2(width) // 8, _COLUMN_TILE)
    return pad(pairs[:, 0], (0, -width % step), value=-1)


class CudnnSparse(Kernels, Package):
    name = "cudnn_sparse"
    distribution, versions = CudnnFlex.distribution, CudnnFlex.versions
    module_name = "cudnn.deepseek_sparse_attention"

    def refusal(self, request: Request) -> str | None:
        if request.term is not None:
            return "it computes only attention itself"
        if reason := gpu.refusal(request.device, request.dtype, range(gpu.HOPPER, gpu.BLACKWELL + 1)):
            return reason
        if (request.kv_heads, request.v_dim, request.is_shared) != (1, 512, True) or request.qk_dim not in (512, 576):
            return "it needs one key head of 512 or 576, whose first 512 numbers are the value"
        if request.heads not in (heads := _HEADS[gpu.capability(request.device) or 0]):
            return f"here it takes only these numbers of heads: {heads}"
        if request.has_dropout or request.is_deterministic or not request.has_positive_scale:
            return "it has no dropout, no deterministic backward pass and no scale <= 0"
        return self.missing()

    def forward(
        self, q: Tensor, keys: Keys, pairs: Tensor, scale: float, dropout: Dropout | None
    ) -> tuple[Tensor, Tensor]:
        inputs = q.contiguous(), keys.k[:, 0].contiguous(), _padded(pairs)
        result = self.module.sparse_attention_forward_wrapper(*inputs, softmax_scale=scale)
        is_idle = (pairs < 0).all(2)
        return result["out"].masked_fill_(is_idle[..., None], 0), result["lse"].masked_fill_(is_idle, -math.inf)

    def backward(
        self, q: Tensor, keys: Keys, pairs: Tensor, scale: float, dropout: Dropout | None, given: Forward, into: Keys
    ) -> Tensor:
        is_idle = (pairs < 0).all(2)
        no_sinks = torch.full(q.shape[1:2], -math.inf, dtype=torch.float32, device=q.device)  # `lse` has them
        inputs = q, keys.k[:, 0], given.out, given.dout, given.lse.masked_fill(is_idle, 0), no_sinks, _padded(pairs)
        result = self.module.sparse_attention_backward_wrapper(*(x.contiguous() for x in inputs), softmax_scale=scale)
        into.k[:, 0] += result["dkv"]
        return result["dq"].masked_fill_(is_idle[..., None], 0)
