"""A tree against its separate sequences, and the cost of `Mask.from_function`, on CPU ranks.

torchrun --nproc-per-node 2 benchmarks/any_mask.py
"""

from __future__ import annotations

import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
from torch import Tensor

import cpattn
from cpattn.cli import launch, timing
from cpattn.cli.bench.measure import peak_bytes
from cpattn.integrations import huggingface
from small_models import CPU, REPEATS, build, parallel, random_tokens, say

PREFIX, BRANCHES, BRANCH = 4096, 8, 512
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


if __name__ == "__main__":
    with launch.joined("cpu"):
        report_tree()
        for function in FUNCTIONS if dist.get_rank() == 0 else ():
            for tokens in (16_384, 32_768):
                report_function(function, tokens)
