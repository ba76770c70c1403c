"""The benchmarks of whole modules: a jagged batch beside a padded one, and decoding from a cache."""

from __future__ import annotations

import argparse
import math
import random
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...cache.params import InferenceParams
from ...distributed.comm import Group, end_checked_calls
from ...modules.multihead import MultiheadAttention
from ...modules.te.dot_product import DotProductAttention
from .. import timing
from ..workload import Workload
from . import measure

Rows = list[dict[str, Any]]
_SEQUENCES = 32
_TOKENS = 16  # decoded in each repeat
_CHUNK = 16_384


def jagged(args: argparse.Namespace, load: Workload, device: torch.device) -> tuple[str, Rows]:
    rng = random.Random(args.seed or 0)
    middle, sigma = args.median or 128, args.sigma or 1
    lengths = [math.ceil(rng.lognormvariate(math.log(middle), sigma)) for _ in range(_SEQUENCES)]
    width, causal = load.heads * load.dim, args.mask != ["full"]
    place: dict[str, Any] = {"device": device, "dtype": load.dtype}
    kinds = nn.MultiheadAttention, MultiheadAttention
    theirs, ours = (kind(width, load.heads, batch_first=True, **place) for kind in kinds)
    batch = torch.nested.nested_tensor([torch.randn(n, width, **place) for n in lengths], layout=torch.jagged)
    padded, position = torch.nested.to_padded_tensor(batch, 0.0), torch.arange(max(lengths), device=device)
    # Under a causal mask no real token sees padding on the right, which lets torch use its fastest path.
    if causal:
        masks = {"attn_mask": position > position[:, None]}
    else:
        masks = {"key_padding_mask": position >= position.new_tensor(lengths)[:, None]}

    def step(module: nn.Module, x: Tensor, **keywords: Any) -> None:
        x = x.detach().requires_grad_()
        out = module(x, x, x, need_weights=False, is_causal=causal, **keywords)[0]
        torch.autograd.grad((out.values() if out.is_nested else out).sum(), [x, *module.parameters()])

    times = timing.seconds([partial(step, theirs, padded, **masks), partial(step, ours, batch)], args.repeats, device)
    rows = [
        measure.summary(name, taken) | {"speedup": timing.ratio(times[0], taken)}
        for name, taken in zip(("torch, padded", "cpattn, jagged"), times, strict=True)
    ]
    sizes = f"{_SEQUENCES} sequences of {min(lengths)} to {max(lengths):,} tokens, {sum(lengths):,} in all"
    return f"MultiheadAttention({width}, {load.heads}), {'causal' if causal else 'full'}, {sizes}, {load.dtype}", rows


def decode(args: argparse.Namespace, load: Workload, device: torch.device) -> tuple[str, Rows]:
    world = Group.world()
    sizes = load.heads, load.dim, load.kv_heads
    attend = DotProductAttention(*sizes, qkv_format="bshd", window_size=load.mask.window, cp_group=dist.group.WORLD)
    paging: dict[str, Any] = {"is_paged": True, "page_size": args.page_size} if args.page_size else {}
    torch.manual_seed(args.seed or 0)
    end_checked_calls([world])

    def inputs(tokens: int) -> list[Tensor]:
        heads = load.heads, load.kv_heads, load.kv_heads
        return [torch.randn(load.batch, tokens, n, load.dim, dtype=load.dtype, device=device) for n in heads]

    def run(cache: InferenceParams, qkv: list[Tensor], steps: int, **keywords: Any) -> None:
        for _ in range(steps):
            cache.pre_step(dict.fromkeys(range(load.batch), qkv[0].shape[1]))
            attend(*qkv, inference_params=cache, **keywords)

    rows = []
    for context in args.decode or [load.seq_len * 4**power for power in range(4)]:
        longest = context + _TOKENS * (args.repeats + 2)
        cache = InferenceParams(load.batch, longest, load.kv_heads, load.dim, load.dtype, **paging)
        for start in range(0, context, _CHUNK):  # a window of one key fills the cache in linear time
            run(cache, inputs(min(_CHUNK, context - start)), 1, window_size=(0, 0))
        (taken,) = timing.seconds([partial(run, cache, inputs(1), _TOKENS)], args.repeats, device)
        before = world.bytes_sent
        run(cache, inputs(1), 1)
        row = measure.summary(f"context of {context:,}", [each / _TOKENS for each in taken])
        rows.append(row | {"context": context, "bytes_per_token": (world.bytes_sent - before) / load.batch})
    kind = f"pages of {args.page_size}" if args.page_size else "contiguous"
    window = f", window of {load.mask.window[0]:,}" if load.mask.window else ""
    heads = f"{load.heads}/{load.kv_heads} heads of {load.dim}"
    return f"one layer's time per decoded token, batch of {load.batch}, {heads}, {load.dtype}, {kind}{window}", rows
