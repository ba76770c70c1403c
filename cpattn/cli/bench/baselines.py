"""What the benchmark compares cpattn with. Each function gives one rank's forward and backward step."""

from __future__ import annotations

import math
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from cpattn_kernels.ranges import cdiv

from ..steps import Step, differentiate, random_inputs
from ..workload import Workload


def _share(load: Workload, ranks: int) -> tuple[int, int]:
    heads = cdiv(load.heads, ranks)
    return heads, heads // math.gcd(heads, load.heads // load.kv_heads)


def peers(load: Workload, ranks: int, device: torch.device) -> dict[str, Step]:
    """Other GPU kernels on one rank's share of the heads, where they take the workload."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    inputs = [x.transpose(1, 2) for x in random_inputs(load, device, load.seq_len, *_share(load, ranks))]
    mask, position = load.mask, torch.arange(load.seq_len, device=device)
    document = torch.bucketize(position, position.new_tensor(mask.cu_seqlens or [0]), right=True)

    def shown(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        result = key <= query if mask.causal else key >= 0
        result = result & (query - key <= mask.window[0]) if mask.window else result
        return result & (document[query] == document[key]) if mask.cu_seqlens else result

    blocks = torch.compile(create_block_mask)(shown, None, None, load.seq_len, load.seq_len, device)
    kernels = {"flex_attention": partial(torch.compile(flex_attention), block_mask=blocks, enable_gqa=True)}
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


def pytorch_ring(load: Workload, device: torch.device) -> Step | None:
    """PyTorch's own ring around its fused kernel, with its default options, where it takes the workload."""
    ranks, aten = dist.get_world_size(), torch.ops.aten
    half = load.dtype in (torch.bfloat16, torch.float16)
    if load.name != "causal" or ranks == 1 or load.seq_len % (2 * ranks) or (device.type == "cuda" and not half):
        return None
    try:
        from torch.distributed.tensor.experimental._context_parallel._attention import (
            _templated_ring_attention as forward,
        )
        from torch.distributed.tensor.experimental._context_parallel._attention import (
            _templated_ring_attention_backward as backward,
        )
    except ImportError:  # it is private, and may move
        return None
    inputs = random_inputs(load, device, load.seq_len // ranks, load.heads, load.kv_heads)
    q, k, v, dout = (x.transpose(1, 2) for x in inputs)
    name = "_scaled_dot_product_flash_attention" + ("_for_cpu" if device.type == "cpu" else "")
    kernel, kernel_backward = getattr(aten, name), getattr(aten, f"{name}_backward")
    group = dist.group.WORLD
    assert group is not None

    def step() -> object:
        out, lse, *rest = forward(group, 2, kernel, q, k, v, is_causal=True)
        names = ("cum_seq_q", "cum_seq_k", "max_q", "max_k", "philox_seed", "philox_offset")
        more = dict(zip(names, rest, strict=False))  # only the CUDA kernel has these
        return backward(group, 2, kernel_backward, dout, "grad_out", q, k, v, out, lse, True, dropout_p=0.0, **more)

    return step
