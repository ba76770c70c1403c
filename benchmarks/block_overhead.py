"""The host time that `context_parallel` adds, in one process, on tensors so small that nothing else counts.

python benchmarks/block_overhead.py
"""

from __future__ import annotations

import timeit
from collections.abc import Callable

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

import cpattn

TOKENS = 16


def microseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=200, repeat=15)) / 200 * 1e6


def main() -> None:
    torch.set_num_threads(1)
    mask, sharding = cpattn.Mask(causal=True), cpattn.ContextParallel().sharding(TOKENS)
    x = torch.randn(1, TOKENS, 2, 8)
    by_head, packed, cu_seqlens = x.transpose(1, 2), x[0], torch.tensor([0, TOKENS])
    blocks = create_block_mask(lambda b, h, q, kv: kv <= q, None, None, TOKENS, TOKENS, "cpu")
    calls: dict[str, Callable[[], object]] = {
        "SDPA": lambda: scaled_dot_product_attention(by_head, by_head, by_head, is_causal=True),
        "varlen_attn": lambda: varlen_attn(
            packed, packed, packed, cu_seqlens, cu_seqlens, TOKENS, TOKENS, window_size=(-1, 0)
        ),
        "flex_attention": lambda: flex_attention(by_head, by_head, by_head, block_mask=blocks),
    }

    def open_and_close() -> None:
        with cpattn.context_parallel(sharding):
            pass

    direct, plain = microseconds(lambda: cpattn.attention(x, x, x, mask, sharding)), microseconds(x.neg)
    print(f"opening and closing the block: {microseconds(open_and_close):.0f} µs")
    with cpattn.context_parallel(sharding):
        print(f"any other operation: {microseconds(x.neg) - plain:.1f} µs more")
        for name, call in calls.items():
            print(f"{name}: {microseconds(call) - direct:.0f} µs more than cpattn.attention's {direct:.0f}")


if __name__ == "__main__":
    main()
