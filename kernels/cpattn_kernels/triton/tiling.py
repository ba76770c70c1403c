"""Tile sizes per architecture. They fit the chips, but have not been timed: `cpattn tune` tries others."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..runtime import gpu


class Tiling(NamedTuple):
    block_m: int  # the rows that a program owns: queries, or keys for `dkv`
    block_n: int  # how many of the others it takes at a time
    warps: int
    stages: int  # of the pipeline of loads


class Tilings(NamedTuple):
    forward: Tiling
    dq: Tiling
    dkv: Tiling


SHORT = 16  # the height of a tile in decoding: the least that tensor cores take
# By major compute capability and head size, for 16-bit inputs without options of a value per pair.
TILINGS = {
    (8, 64): Tilings(Tiling(128, 64, 4, 3), Tiling(128, 32, 4, 3), Tiling(128, 32, 8, 3)),
    (8, 128): Tilings(Tiling(128, 64, 8, 2), Tiling(64, 32, 4, 3), Tiling(64, 32, 8, 2)),
    (9, 64): Tilings(Tiling(128, 128, 8, 3), Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3)),
    (9, 128): Tilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3)),
    (10, 64): Tilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 2)),
    (10, 128): Tilings(Tiling(128, 64, 8, 2), Tiling(128, 64, 8, 2), Tiling(64, 32, 8, 2)),
}
# These fit the 99 KiB of shared memory of the smallest supported chips.
_MEDIUM = Tilings(Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 1), Tiling(64, 32, 8, 1))
_WIDE = Tilings(Tiling(64, 32, 8, 2), Tiling(32, 32, 8, 1), Tiling(32, 32, 8, 1))
_SMALL = Tilings(Tiling(32, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1))
_HUGE = Tilings(Tiling(32, 16, 8, 1), Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1))
_TINY = Tilings(Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1))
_FP8 = Tilings(Tiling(128, 64, 8, 2), Tiling(64, 64, 4, 2), Tiling(64, 32, 8, 2))
# By the bytes of a row, for the 64 KiB of shared memory of an MI200 or MI300. Their warps have 64 threads.
_AMD = {
    256: Tilings(Tiling(128, 64, 4, 1), Tiling(128, 32, 4, 1), Tiling(64, 32, 4, 1)),
    512: Tilings(Tiling(64, 32, 4, 1), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1)),
    2048: Tilings(Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1)),
}


def choose(device: torch.device, width: int, element_size: int, dense_options: bool) -> Tilings:
    """`width` is the larger head size, as a power of two."""
    if gpu.is_amd(device):
        row_bytes = max(width * element_size, 512 if dense_options or element_size > 2 else 0)
        return next(tilings for most, tilings in _AMD.items() if row_bytes <= most)
    major = gpu.capability(device)
    if major is None:  # in the interpreter
        return Tilings(*[Tiling(32, 32 if element_size == 1 else 16, 1, 1)] * 3)
    if width > 256:
        return {1: _WIDE, 2: _HUGE, 4: _TINY}[element_size]
    if element_size == 1:
        return _FP8 if width <= 128 and not dense_options else _MEDIUM
    if width * element_size > 512 or (element_size > 2 and width > 64):
        return _SMALL
    if width > 128:
        return _WIDE
    if element_size > 2 or dense_options:
        return _MEDIUM
    return TILINGS[major if major in (9, 10) else 8, max(width, 64)]


def alternatives(default: Tiling) -> list[Tiling]:
    """The neighbours of a tiling that are worth timing. Some may not fit a chip."""
    block_m, block_n, warps, stages = default
    neighbours = [
        Tiling(block_m, block_n * 2, warps, stages),
        Tiling(block_m, block_n // 2, warps, stages + 1),
        Tiling(block_m // 2, block_n, max(warps // 2, 4), stages),
        Tiling(block_m // 2, block_n * 2, max(warps // 2, 4), max(stages - 1, 1)),
        Tiling(block_m, block_n, warps, 2 if stages != 2 else 3),
    ]
    return [each for each in neighbours if min(each.block_m, each.block_n) >= 16 and each.block_n <= 128]
