"""Blocks, which are what a strategy hands to a kernel.

Takes: a mask and its lengths; or a block, and shares of its work.
Gives: the one block of an unsharded call; or a block for each share.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import numpy as np

from cpattn_kernels.indexing.ranges import Ints, Ranges, offsets
from cpattn_kernels.kernel import Block
from cpattn_kernels.runtime.caches import cached

from ..sequence.geometry import bands
from ..sequence.mask import Mask

# A model has a few masks per batch, and a pipeline stage a few batches in flight.
CACHED_PLANS = 32


@cached(CACHED_PLANS)
def local_block(mask: Mask, q_len: int, kv_len: int) -> Block:
    return Block(bands(mask, q_len, kv_len), Ranges.whole(q_len), Ranges.whole(kv_len))


def pairs_of(block: Block) -> int:
    return int(block.bands.pairs().sum())


def split_by_work(block: Block, work: Ints, by_keys: bool = False) -> list[Block]:
    """Cut `block` between queries or between keys, into pieces with about so much work each."""
    nothing = block.rows(0, 0)
    if np.count_nonzero(work) <= 1:
        return [block if each else nothing for each in work.tolist()]
    bands, rows = (block.bands.transpose(), block.keys) if by_keys else (block.bands, block.queries)
    cuts = pairwise(offsets(bands.pairs_per_query(len(rows))).searchsorted(offsets(work)).tolist())

    def piece(start: int, stop: int) -> Block:
        return replace(block, bands=block.bands.clip(k0=start, k1=stop)) if by_keys else block.rows(start, stop)

    return [piece(start, stop) if start < stop else nothing for start, stop in cuts]
