"""Bands and ranges against dense masks."""

import random

import numpy as np
import pytest

from cpattn.reference import dense_mask
from cpattn.sequence.geometry import bands
from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import Ranges, ints
from support.cases import random_mask
from support.dense import draw


def random_band(rng, size):
    corners = [*sorted(rng.randint(0, size) for _ in "01"), *sorted(rng.randint(0, size) for _ in "01")]
    lo, hi = sorted(rng.randint(-size, size) for _ in "01")
    row, column = np.ogrid[:size, :size]
    q0, q1, k0, k1 = corners
    dense = (q0 <= row) & (row < q1) & (k0 <= column) & (column < k1) & (lo <= column - row) & (column - row <= hi)
    return Bands.of(*corners, lo, hi), dense


def random_ranges(rng, size):
    starts = ints([rng.randint(0, size) for _ in range(rng.randint(0, 7))])
    stops = np.minimum(starts + ints([rng.randint(0, 8) for _ in starts]), size)
    ranges = Ranges(starts, stops)
    assert ranges.positions().tolist() == sorted({p for a, b in zip(starts, stops, strict=True) for p in range(a, b)})
    return ranges


def test_a_band_its_area_and_its_cuts_match_the_dense_mask():
    rng = random.Random(0)
    for _ in range(1500):
        band, dense = random_band(rng, 12)
        assert (draw(band, 12, 12)[0] == dense).all()
        assert band.pairs().sum() == dense.sum()
        assert (band.pairs_per_query(12) == dense.sum(1)).all()
        assert (draw(band.transpose(), 12, 12)[0] == dense.T).all()
        slabs = band.split_queries(most := rng.randint(1, 5))
        assert (draw(slabs, 12, 12)[0] == dense).all() and (slabs.q1 - slabs.q0 <= most).all()


def test_localized_bands_show_the_held_rows_and_columns():
    rng = random.Random(1)
    for _ in range(3000):
        band, dense = random_band(rng, 24)
        queries, keys = random_ranges(rng, 24), random_ranges(rng, 24)
        drawn = draw(band.localize(queries, keys), len(queries), len(keys))[0]
        assert (drawn == dense[np.ix_(queries.positions(), keys.positions())]).all()


def test_masks_yield_the_bands_of_their_dense_form():
    rng = random.Random(2)
    for _ in range(1000):
        q_len, kv_len = rng.randint(0, 20), rng.choice([None, rng.randint(0, 20)])
        mask = random_mask(rng, q_len, kv_len)
        kv_len = q_len if kv_len is None else kv_len
        dense = dense_mask(mask, q_len, kv_len)[:, 0].numpy()
        assert (draw(bands(mask, q_len, kv_len), q_len, kv_len, len(dense)) == dense).all(), mask


@pytest.mark.parametrize("key_rank, pairs", [(1, 8 * 9 // 2), (0, 8 * 4), (2, 4 * 8)])
def test_two_zigzag_chunks_against_two_are_one_band(key_rank, pairs):
    def chunks(rank):
        return Ranges(ints([4 * rank, 20 - 4 * rank]), ints([4 * rank + 4, 24 - 4 * rank]))

    local = Bands.of(0, 24, 0, 24, hi=0).localize(chunks(1), chunks(key_rank))
    assert local.pairs().tolist() == [pairs]
