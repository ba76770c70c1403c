"""Masks with very many bands: finding them, combining them, and computing them."""

import random
from unittest import mock

import numpy as np
import pytest
import torch

from cpattn import Layout, Mask
from cpattn.sequence import geometry, meeting, scan
from cpattn.utils import limits
from cpattn_kernels.backends import patchwork
from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import Ranges
from support import any_masks, cases


def scattered(seed, length, batch=1):
    """Random blocks, with rows and columns that show nothing."""
    generator = torch.Generator().manual_seed(seed)
    height, width = 1 + seed % 5, 1 + seed % 3
    table = torch.rand(batch, length, length, generator=generator) < 0.4
    table &= (torch.rand(2, length, generator=generator) < 0.9)[0, :, None] & (torch.arange(length) % 7 != 3)
    dense = table[:, torch.arange(length) // height][:, :, torch.arange(length) // width]
    dense = dense | (torch.eye(length, dtype=torch.bool).roll(2, 1) & (seed % 2 == 1))
    return Mask.from_function(lambda b, h, q, kv: dense[b, q, kv], length, length, batch=batch), dense


def shown(mask, length):
    return geometry.visible_rows(mask, torch.arange(length), length, length)[:, 0]


@pytest.mark.parametrize("rows_at_once", [1, 2, 7])
def test_a_function_gives_the_same_bands_in_slabs_of_any_height(rows_at_once):
    for seed in range(6):
        whole, dense = scattered(seed, 24)
        with mock.patch.object(scan, "PAIRS_AT_ONCE", 24 * rows_at_once):
            assert scattered(seed, 24)[0] == whole
        assert torch.equal(shown(whole, 24), dense)


def test_bands_that_meet_are_found_once_when_the_tables_are_halved():
    for seed in range(10):
        a, b = (geometry.bands(scattered(seed + shift, 30, 2)[0], 30, 30) for shift in (0, 11))
        with mock.patch.multiple(meeting, _FEW_CANDIDATES=seed * 20 + 1, _CANDIDATES_PER_BAND=0, _TESTED_AT_ONCE=50):
            found = [pair for first, second in meeting.pairs(a, b) for pair in zip(first, second, strict=True)]
        first, second = np.divmod(np.arange(len(a) * len(b)), len(b))
        assert len(set(found)) == len(found) == len(a[first].intersect(b[second]))
        first, second = np.array(found).T
        assert len(a[first].intersect(b[second])) == len(found)


def test_many_bands_with_the_same_queries():
    bands = [(0, 64, 2 * i, 2 * i + 1) for i in range(20_000)]
    assert len(geometry.bands(Mask(bands=bands), 64, 40_000)) == 20_000
    with pytest.raises(ValueError, match="two show query 63 key 30000"):
        Mask(bands=[*bands, (63, 65, 30_000, 30_001)])


def test_a_band_is_cut_only_at_the_edges_of_its_own_keys():
    keys = np.arange(0, 2000, 2)
    columns = Bands.of(keys, 2000, keys, keys + 1)
    assert len(columns._slabs(Ranges.whole(2000), Ranges(keys, keys + 1)).band) <= 3 * len(columns)


def test_a_tree_with_many_forks_meets_itself():
    parents = [-1, *(trunk for trunk in range(0, 600, 2) for _ in range(2))]
    tree = Mask.tree([2] * 601, parents)
    narrow = Mask.tree([2] * 601, parents, window=100)
    assert torch.equal(shown(tree & narrow, 1202), shown(narrow, 1202))
    assert torch.equal(shown(tree | narrow, 1202), shown(tree, 1202))


def test_too_many_bands_are_refused_before_they_are_made():
    with pytest.raises(ValueError, match="chunk=1 means 134,217,728 bands"):
        Layout.balanced(2**27, 8, Mask(causal=True, chunk=1))
    rows, columns = (
        Mask(bands=[(i, i + 1, 0, 99) for i in range(99)]),
        Mask(bands=[(0, 99, i, i + 1) for i in range(99)]),
    )
    slabs = []

    def checkered(b, h, q, kv):
        slabs.append(q)
        return (kv + 2 * q) % 4 == 0

    with mock.patch.dict(limits._MOST, bands=1000), mock.patch.object(scan, "PAIRS_AT_ONCE", 2**14):
        with pytest.raises(ValueError, match=r"the combined mask means .* bands or more"):
            geometry.bands(rows & columns, 99, 99)
        with pytest.raises(ValueError, match=r"the mask function means .* bands or more"):
            Mask.from_function(checkered, 131_072, 512)
    assert len(slabs) <= 2


def check_patchworks(seed, strategy):
    rng = random.Random(seed)
    length, batch = rng.randint(30, 70), rng.randint(1, 2)
    mask, dense = scattered(seed, length, batch)
    if seed % 4 == 0:
        mask = mask | any_masks.random_tree(rng, length)[0]
        dense = shown(mask, length)

    def poison(inputs):
        for name, axis in (("q", 2), ("k", 1), ("v", 1)):
            inputs[name][~dense.any(axis)] = torch.nan

    fixed = {"seq_len": length, "kv_len": None, "batch": batch, "mask": mask, "backend": rng.choice([None, "tiled"])}
    case = cases.random_case(seed, with_options=seed % 2 == 1, **fixed)
    cp = None if strategy is None else cases.context(strategy)
    with (
        mock.patch.multiple(patchwork, _CELL_QUERIES=16, _CELL_KEYS=32, _FEWEST_BANDS=3),
        mock.patch.object(patchwork, "_patchwork", wraps=patchwork._patchwork) as made,
    ):
        clean = cases.local(case) if cp is None else cases.sharded(case, cp)
        cases.assert_matches(case, clean)
        case.edit = poison
        poisoned = cases.local(case) if cp is None else cases.sharded(case, cp)
    torch.testing.assert_close(poisoned, clean)
    return made.call_count


def test_thin_bands_share_calls_and_read_no_padding():
    assert all(check_patchworks(seed, None) for seed in range(16))


def test_thin_bands_share_calls_across_ranks(ranks):
    assert all(sum(ranks(2).run(check_patchworks, seed, "p2p" if seed % 4 else "a2a")) for seed in range(1, 7))


def test_wide_bands_and_a_few_documents_keep_their_own_calls():
    for mask in (Mask(causal=True, window=(16, 0)), Mask(causal=True, chunk=32), any_masks.frames(4096)):
        bands = geometry.bands(mask, 4096, 4096)
        patchworks, rest = patchwork.split_off(mock.Mock(bands=bands))
        assert not patchworks
        assert sorted(rest) == sorted(bands)
