"""What the benchmark compares cpattn with. Each function gives one rank's forward and backward step."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from cpattn_kernels.dispatch import dispatcher
from cpattn_kernels.indexing.ranges import cdiv
from cpattn_kernels.kernel import Request

from ..steps import Step, differentiate, random_inputs
from ..workload import Workload


def _share(load: Workload, ranks: int) -> tuple[int, int]:
    heads = cdiv(load.heads, ranks)
    return heads, heads // math.gcd(heads, load.heads // load.kv_heads)


def flex_attention_for(shown: Callable[..., Tensor], seq_len: int, device: torch.device) -> Callable[..., Tensor]:
    """PyTorch's FlexAttention under the mask `shown(batch, head, query, key)`, for `[batch, heads, seq, dim]`."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = torch.compile(create_block_mask)(shown, None, None, seq_len, seq_len, device)
    return partial(torch.compile(flex_attention), block_mask=blocks, enable_gqa=True)


def peers(load: Workload, ranks: int, device: torch.device) -> dict[str, Step]:
    """Other GPU kernels on one rank's share of the heads, where they take the workload."""
    inputs = [x.transpose(1, 2) for x in random_inputs(load, device, load.seq_len, *_share(load, ranks))]
    mask, position = load.mask, torch.arange(load.seq_len, device=device)
    document = torch.bucketize(position, position.new_tensor(mask.cu_seqlens or [0]), right=True)

    def shown(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        result = key <= query if mask.causal else key >= 0
        result = result & (query - key <= mask.window[0]) if mask.window else result
        return result & (document[query] == document[key]) if mask.cu_seqlens else result

    kernels = {"flex_attention": flex_attention_for(shown, load.seq_len, device)}
    if load.name in ("causal", "full") and load.dtype.itemsize == 2:
        plain = partial(scaled_dot_product_attention, is_causal=mask.causal, enable_gqa=True)
        for name, backend in (("cudnn", SDPBackend.CUDNN_ATTENTION), ("flash", SDPBackend.FLASH_ATTENTION)):
            kernels[f"pytorch_{name}"] = sdpa_kernel(backend)(plain)
    return {name: partial(differentiate, kernel, *inputs) for name, kernel in kernels.items()}


def limit(load: Workload, pairs: int, ranks: int, device: torch.device) -> tuple[Step, float]:
    """PyTorch's fused kernel on one rank's share of the heads, and the factor from its time to the limit.

    That kernel has no window and no documents. There the limit is its speed on an unmasked square of as
    many pairs as the mask shows.
    """
    heads, kv_heads = _share(load, ranks)
    side = load.seq_len if load.name in ("causal", "full") else math.isqrt(pairs)
    inputs = [x.transpose(1, 2) for x in random_inputs(load, device, side, heads, kv_heads)]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, is_causal=load.name == "causal", enable_gqa=heads > kv_heads)

    factor = load.heads / ranks / heads * (1 if load.name == "causal" else pairs / side**2)
    return lambda: differentiate(attend, *inputs), factor


def _ring_kernels(load: Workload, device: torch.device) -> dict[str, str]:
    """For each row of the benchmark, an operator of PyTorch that its ring takes."""
    if device.type == "cpu":
        return {"pytorch_ring": "_scaled_dot_product_flash_attention_for_cpu"}
    kernels = {
        "torch_flash": ("pytorch_ring", "_scaled_dot_product_flash_attention"),
        "cudnn": ("pytorch_ring_cudnn", "_scaled_dot_product_cudnn_attention"),
    }
    request = Request(device, load.dtype, load.dim, load.dim)
    return dict(each for backend, each in kernels.items() if dispatcher.inability(backend, request) is None)


def pytorch_rings(load: Workload, device: torch.device) -> dict[str, Step]:
    """PyTorch's own ring with its default options, around each of its fused kernels that takes the workload."""
    ranks = dist.get_world_size()
    if load.name != "causal" or ranks == 1 or load.seq_len % (2 * ranks):
        return {}
    try:
        from torch.distributed.tensor.experimental._context_parallel._attention import (
            _templated_ring_attention as forward,
        )
        from torch.distributed.tensor.experimental._context_parallel._attention import (
            _templated_ring_attention_backward as backward,
        )
    except ImportError:  # it is private, and may move
        return {}
    inputs = random_inputs(load, device, load.seq_len // ranks, load.heads, load.kv_heads)
    q, k, v, dout = (x.transpose(1, 2) for x in inputs)
    group = dist.group.WORLD
    assert group is not None

    def step(name: str) -> object:
        kernel, kernel_backward = getattr(torch.ops.aten, name), getattr(torch.ops.aten, f"{name}_backward")
        bias: dict[str, Any] = {"attn_bias": None} if "cudnn" in name else {}
        with_lse: dict[str, Any] = {"compute_log_sumexp": True} if "cudnn" in name else {}
        out, lse, *rest = forward(group, 2, kernel, q, k, v, is_causal=True, **bias, **with_lse)
        names = ("cum_seq_q", "cum_seq_k", "max_q", "max_k", "philox_seed", "philox_offset")
        more = dict(zip(names, rest, strict=False)) | bias  # only the CUDA kernels have these
        return backward(group, 2, kernel_backward, dout, "grad_out", q, k, v, out, lse, True, dropout_p=0.0, **more)

    return {row: partial(step, name) for row, name in _ring_kernels(load, device).items()}
