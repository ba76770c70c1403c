"""Inputs with very many regions or documents, each in a process of its own that is capped at 2.5 GB. Needs Linux."""

from __future__ import annotations

import argparse
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import cpattn
from cpattn import Layout, Mask
from cpattn.cli.steps import differentiate
from cpattn.sequence import geometry

CAP = 2_500_000_000  # bytes of data


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def count_bands(mask: Mask, queries: int, keys: int) -> str:
    return f"{len(geometry.bands(mask, queries, keys)):,} bands"


def caterpillar(forks: int) -> tuple[Mask, int]:
    """A trunk with a leaf at each fork, and its number of tokens."""
    parents = [-1, *(trunk for trunk in range(0, 2 * forks, 2) for _ in range(2))]
    return Mask.tree([2] * len(parents), parents), 2 * len(parents)


def every_fourth_key(times: int) -> str:
    return count_bands(Mask.from_function(lambda b, h, q, k: k % 4 == 0, 524_288 * times, 512), 524_288 * times, 512)


def checkered(times: int) -> str:
    mask = Mask.from_function(lambda b, h, q, k: (k + 2 * q) % 4 == 0, 131_072 * times, 512)
    return count_bands(mask, 131_072 * times, 512)


def two_trees(times: int) -> str:
    """The bands grow with the square of the forks."""
    tree, length = caterpillar(round(300 * times**0.5))
    return count_bands(tree & Mask.tree([length], [-1], window=length // 2) & tree, length, length)


def columns(times: int) -> str:
    count = 20_000 * times
    mask = Mask(bands=[(0, 64, 2 * i, 2 * i + 1) for i in range(count)])
    q, k = torch.randn(1, 64, 1, 16), torch.randn(1, 2 * count, 1, 16)
    cpattn.attention(q, k, k, mask)
    return count_bands(mask, 64, 2 * count)


def tiny_chunks(times: int) -> str:
    return repr(Layout.balanced(2**27 * times, 8, Mask(causal=True, chunk=1)))


def _delta_rule_megabytes(tokens: int, document: int) -> float:
    q, k, v = (torch.randn(1, tokens, 2, 128, requires_grad=True) for _ in range(3))
    g, beta = -torch.rand(1, tokens, 2), torch.rand(1, tokens, 2)
    mask = Mask(causal=True, cu_seqlens=[*range(0, tokens, document), tokens])
    before = peak_megabytes()
    cpattn.gated_delta_rule(q, k, v, g, beta, mask=mask, normalize_qk=True).sum().backward()
    return peak_megabytes() - before


def delta_rule(document: int | None, times: int) -> str:
    _delta_rule_megabytes(8, 8)  # its imports
    return f"{_delta_rule_megabytes(4096 * times, document or 4096 * times):,.0f} MiB for forward and backward"


def _beside_visible(mask: Mask, length: int) -> str:
    visible = geometry.visible_rows(mask, torch.arange(length), length, length)
    inputs = [torch.randn(1, length, 4, 64) for _ in range(4)]

    def seconds(attend: Callable[..., Tensor]) -> float:
        began = time.perf_counter()
        differentiate(attend, *inputs)
        return time.perf_counter() - began

    for x in inputs[:3]:
        x.requires_grad_()
    dense = min(seconds(partial(cpattn.attention, visible=visible)) for _ in range(4))
    first, *later = (seconds(partial(cpattn.attention, mask=mask)) for _ in range(4))
    return f"{min(later) / dense:.2f} times the time of visible=, and {first / dense:.1f} times at first"


def tree_speed(times: int) -> str:
    return _beside_visible(*caterpillar(round(300 * times**0.5)))


def random_speed(times: int) -> str:
    """A query may see 256 runs of keys, so the blocks grow with the length."""
    table = torch.rand(512, 512, generator=torch.Generator().manual_seed(0)) < 0.5
    mask = Mask.from_function(lambda b, h, q, k: table[q // times, k // times], 512 * times, 512 * times)
    return _beside_visible(mask, 512 * times)


CASES: dict[str, Callable[[int], str]] = {
    **{case.__name__: case for case in (every_fourth_key, checkered, two_trees, columns, tiny_chunks)},
    "one_document": partial(delta_rule, None),
    **{f"documents_of_{length}": partial(delta_rule, length) for length in (1, 9, 65, 129)},
    **{case.__name__: case for case in (tree_speed, random_speed)},
}


def run_capped(name: str, times: int) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    began = time.perf_counter()
    try:
        result = CASES[name](times)
    except ValueError as error:
        result = f"refused: {str(error).split(';')[0]}"
    print(f"{name} x{times}: {result} ({time.perf_counter() - began:.1f} s, peak {peak_megabytes():,.0f} MiB)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--times", nargs="+", type=int, default=[1, 10], help="factors on each case's size")
    args = parser.parse_args()
    runs = [(name, times) for name in args.case for times in args.times]
    if len(runs) == 1:
        run_capped(*runs[0])
    else:
        commands = ([sys.executable, __file__, "--case", name, "--times", str(times)] for name, times in runs)
        sys.exit(sum(subprocess.call(command) != 0 for command in commands))
