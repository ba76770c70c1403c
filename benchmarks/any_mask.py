"""A tree against its separate sequences, and the cost of making a mask from a function, on CPU ranks.

torchrun --nproc-per-node 2 benchmarks/any_mask.py
"""

from __future__ import annotations

import time
import timeit
import tracemalloc
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

import cpattn
from cpattn.cli import launch, timing
from cpattn.cli.bench.measure import peak_bytes
from cpattn.integrations import huggingface
from small_models import CPU, REPEATS, build, parallel, random_tokens, say

PREFIX, BRANCHES, BRANCH = 4096, 8, 512
BLOCK = 128
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "causal with image blocks": lambda b, h, q, kv: (kv <= q) | ((q // 1024 == kv // 1024) & (q // 1024 % 2 == 1)),
    "a 2-D neighbourhood": lambda b, h, q, kv: ((q // 128 - kv // 128).abs() < 4) & ((q % 128 - kv % 128).abs() < 4),
}


def report_tree() -> None:
    model = parallel(build())
    branches = random_tokens(BRANCHES * BRANCH).view(BRANCHES, BRANCH)
    sequences = torch.cat([random_tokens(PREFIX + 1)[:, 1:].expand(BRANCHES, -1), branches], 1)

    def on_tree() -> None:
        torch.cat(huggingface.token_log_probs(model, cpattn.PrefixTree(sequences))).mean().backward()

    def on_rows() -> None:
        huggingface.token_log_probs(model, sequences).mean().backward()

    tree, rows = timing.seconds([on_tree, on_rows], REPEATS, CPU)
    say(f"tree {median(tree):.2f} s, sequences {median(rows):.2f} s: {timing.ratio(rows, tree):.2f} times as fast")


def report_function(name: str, length: int) -> None:
    make = partial(cpattn.Mask.from_function, FUNCTIONS[name], length, length)
    began = time.perf_counter()
    make()
    seconds = time.perf_counter() - began
    tensors = peak_bytes(make, CPU)
    tracemalloc.start()
    make()
    _, arrays = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    say(f"from_function, {name}, {length} tokens: {seconds:.1f} s, at most {(tensors + arrays) / 2**20:.0f} MiB")


def packed_block_mask(length: int, documents: int) -> BlockMask:
    """As `create_block_mask` makes it, which would itself evaluate every pair."""
    cuts = torch.randperm(length, generator=torch.Generator().manual_seed(0))[: documents - 1]
    document = torch.zeros(length, dtype=torch.int64).index_fill(0, cuts, 1).cumsum(0)
    first, last, block = document[::BLOCK], document[BLOCK - 1 :: BLOCK], torch.arange(length // BLOCK)
    is_full = (first == last[:, None]) & (block < block[:, None])
    is_partial = (last >= first[:, None]) & (block <= block[:, None]) & ~is_full

    def listed(table: Tensor) -> tuple[Tensor, Tensor]:
        return table.sum(1).int()[None, None], table.argsort(dim=1, descending=True, stable=True).int()[None, None]

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (document[query] == document[key]) & (key <= query)

    return BlockMask.from_kv_blocks(*listed(is_partial), *listed(is_full), BLOCK, is_visible)


def report_block_mask(length: int, documents: int) -> None:
    make = partial(cpattn.Mask.from_block_mask, packed_block_mask(length, documents))
    seconds = median(timeit.repeat(make, cpattn.clear_caches, number=1, repeat=5))
    say(f"from_block_mask, {documents} causal documents in {length} tokens: {seconds:.2f} s")


if __name__ == "__main__":
    with launch.joined("cpu"):
        report_tree()
        for function in FUNCTIONS if dist.get_rank() == 0 else ():
            for tokens in (16_384, 32_768):
                report_function(function, tokens)
        for count in (1, 8, 64, 1024) if dist.get_rank() == 0 else ():
            report_block_mask(131_072, count)
