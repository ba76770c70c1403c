"""`Mask.from_block_mask`, against the blocks and the function as FlexAttention's kernel reads them."""

import random

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

from cpattn import Mask
from cpattn.reference import dense_mask
from cpattn.sequence import geometry, scan


def random_function(rng, batch, length):
    document = torch.tensor([sorted(rng.choices(range(4), k=length)) for _ in range(batch)])
    noise, size = torch.rand(length, length) < 0.5, rng.randint(1, 9)
    return rng.choice(
        [
            lambda b, h, q, kv: (document[b, q] == document[b, kv]) & (kv <= q),
            lambda b, h, q, kv: document[0][q] >= document[0][kv],
            lambda b, h, q, kv: ((q - kv).abs() < size) | (kv < 2),
            lambda b, h, q, kv: kv % size == 0,
            lambda b, h, q, kv: q // size == kv // size,
            lambda b, h, q, kv: noise[q, kv],
            lambda b, h, q, kv: q < 0,
        ]
    )


@pytest.mark.parametrize("seed", range(60))
def test_the_blocks_give_the_mask_of_their_function(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(scan, "PAIRS_AT_ONCE", rng.choice([40, 700, 2**21]))
    batch, q_len, kv_len = rng.randint(1, 2), rng.randint(1, 50), rng.randint(1, 50)
    function = random_function(rng, batch, 50)
    size = rng.choice([1, 4, 8, 13, 128]), rng.choice([1, 4, 8, 13, 128])
    mask = Mask.from_block_mask(create_block_mask(function, batch, 2, q_len, kv_len, "cpu", BLOCK_SIZE=size))

    want = create_mask(function, batch, 1, q_len, kv_len, "cpu")
    assert torch.equal(dense_mask(mask, q_len, kv_len).expand_as(want), want)
    by_pairs = Mask.from_function(function, q_len, kv_len, batch=batch)
    assert len(geometry.bands(mask, q_len, kv_len)) == len(geometry.bands(by_pairs, q_len, kv_len))


def test_only_partial_blocks_are_evaluated(monkeypatch):
    document = torch.arange(2048) // 700
    blocks = create_block_mask(
        lambda b, h, q, kv: (document[q] == document[kv]) & (kv <= q), 1, 1, 2048, 2048, "cpu", 32
    )
    evaluate, pairs = scan.evaluate, []
    monkeypatch.setattr(scan, "evaluate", lambda *given: pairs.append(torch.Size(given[1]).numel()) or evaluate(*given))
    mask = Mask.from_block_mask(blocks)
    assert pairs[:2] == [1, 4]  # whether it has changed, and which axes it reads
    assert sum(pairs[2:]) == blocks.kv_num_blocks.sum() * 32 * 32 < 2048**2 / 20
    packed = Mask(causal=True, cu_seqlens=[0, 700, 1400, 2048])
    assert (geometry.bands(mask, 2048, 2048).table == geometry.bands(packed, 2048, 2048).table).all()


def test_a_full_block_shows_all_whatever_the_function_says():
    one = torch.ones(1, 1, 2, dtype=torch.int32)
    own, other = (torch.tensor([[order]], dtype=torch.int32) for order in ([[0, 1], [1, 0]], [[1, 0], [0, 1]]))
    blocks = BlockMask.from_kv_blocks(one, own, one, other, 2, lambda b, h, q, kv: q == kv, seq_lengths=(3, 3))
    assert dense_mask(Mask.from_block_mask(blocks), 3, 3)[0, 0].tolist() == [[1, 0, 1], [0, 1, 1], [1, 1, 1]]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda b, h, q, kv: kv <= q + 8 * h, "differs by head"),
        (lambda b, h, q, kv: kv % 2 == h, "depends on the head"),
    ],
)
def test_heads_that_differ_are_refused(function, words):
    with pytest.raises(ValueError, match=words):
        Mask.from_block_mask(create_block_mask(function, None, 2, 16, 16, "cpu", BLOCK_SIZE=4))
