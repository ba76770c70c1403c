"""Random trees, functions and combinations, each beside a dense boolean mask that is built without cpattn."""

import random
from itertools import pairwise

import torch

from cpattn import Layout, Mask
from cpattn.cli.workload import staircase
from cpattn.reference import dense_mask
from support import cases


def binary_tree(length, segments=15):
    bounds = [length * segment // segments for segment in range(segments + 1)]
    lengths = [stop - start for start, stop in pairwise(bounds)]
    return Mask.tree(lengths, [(segment - 1) // 2 for segment in range(segments)])


def frames(length, count=16):
    return staircase(length, length // count)


def lower_edges(length, count=8):
    """Steps that each see the keys from their own diagonal on."""
    size = length // count
    return Mask(bands=[(start, start + size, 0, length, -start, length) for start in range(0, length, size)])


# Masks whose bands share keys, by the sequence's length.
IRREGULAR = {
    "binary tree": binary_tree,
    "frames": frames,
    "lower edges": lower_edges,
    "union": lambda length: Mask(causal=True, window=(length // 8, 0)) | Mask(bands=[(0, length, 0, length // 16)]),
}


def random_tree(rng, length):
    bounds = cases.random_boundaries(rng, length, rng.randint(1, 7))
    lengths = [stop - start for start, stop in pairwise(bounds)]
    parents = [rng.choice([segment - 1, rng.randint(-1, segment - 1)]) for segment in range(len(lengths))]
    window = rng.choice([None, None, rng.randint(0, 9)])
    before = []  # of each token, on its path
    last = []  # of each segment's path
    for start, size, parent in zip(bounds, lengths, parents, strict=False):
        previous = last[parent] if parent >= 0 else None
        for token in range(start, start + size):
            before.append(previous)
            previous = token
        last.append(previous)
    dense = torch.zeros(1, 1, length, length, dtype=torch.bool)
    for query in range(len(before)):
        key, steps = query, 0
        while key is not None and (window is None or steps <= window):
            dense[0, 0, query, key] = True
            key, steps = before[key], steps + 1
    return Mask.tree(lengths, parents, window=window), dense


def random_function(rng, length, batch):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    table = torch.rand(batch, length, length, generator=generator) < rng.choice([0.1, 0.5, 0.9])
    group = torch.randint(3, (batch, length), generator=generator).sort().values
    width = rng.randint(1, 6)
    function, rows = rng.choice(
        [
            (lambda b, h, q, kv: table[0, q, kv], None),
            (lambda b, h, q, kv: table[b, q, kv], batch),
            (lambda b, h, q, kv: (kv <= q) | (group[b, q] == group[b, kv]), batch),
            (lambda b, h, q, kv: kv // width <= q // width, None),
            (lambda b, h, q, kv: ((q // width - kv // width).abs() < 2) & ((q % width - kv % width).abs() < 2), None),
            (lambda b, h, q, kv: (q - kv) % (width + 1) == 0, None),
        ]
    )
    index = torch.arange(length)
    dense = function(torch.arange(rows or 1).view(-1, 1, 1, 1), 0, index[:, None], index)
    return Mask.from_function(function, length, length, batch=rows), dense.expand(rows or 1, 1, length, length)


def random_mask(rng, length, batch, depth=2):
    kind = rng.choice(["tree", "function", *["plain"] * (depth < 2), *["&", "|", "|"] * (depth > 0)])
    if kind == "tree":
        return random_tree(rng, length)
    if kind == "function":
        return random_function(rng, length, batch)
    if kind == "plain":
        mask = cases.random_mask(rng, length, None, batch)
        return mask, dense_mask(mask, length, length)
    (a, dense_a), (b, dense_b) = (random_mask(rng, length, batch, depth - 1) for _ in "ab")
    return (a & b, dense_a & dense_b) if kind == "&" else (a | b, dense_a | dense_b)


def random_layout(rng, length, ranks):
    """Uneven, and often with a rank that holds nothing."""
    bounds = sorted([0, length, *(rng.randint(0, length) for _ in range(rng.randint(0, 8)))])
    ranges = [[] for _ in range(ranks)]
    for run in pairwise(bounds):
        rng.choice(ranges).append(run)
    return Layout.from_ranges(ranges)


def random_case(seed, ranks=None, longest=32, **fixed):
    rng = random.Random(seed)
    case = cases.random_case(seed, longest, with_options=seed % 2, **fixed)
    case.kv_len = None
    case.mask, dense = random_mask(rng, case.seq_len, case.batch)
    assert torch.equal(*torch.broadcast_tensors(dense_mask(case.mask, case.seq_len, case.seq_len), dense))
    if "tree" in repr(case.mask):
        case.alibi = None
    if ranks and seed % 3 == 0:
        case.layout = random_layout(rng, case.seq_len, ranks)
    return case
