import pickle
import random

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import cpattn
from cpattn import Layout, Mask
from cpattn.planning.needs import needs_of
from cpattn.sequence import geometry
from support import any_masks

CAUSAL = Mask(causal=True)


def times_shown(mask, q_len, kv_len, batch):
    ahead = torch.arange(kv_len) - torch.arange(q_len)[:, None]
    counts = torch.zeros(batch, 1, q_len, kv_len, dtype=torch.int64)
    for q0, q1, k0, k1, lo, hi, b0, b1 in geometry.bands(mask, q_len, kv_len):
        counts[b0:b1, :, q0:q1, k0:k1] += ((lo <= ahead) & (ahead <= hi))[q0:q1, k0:k1]
    return counts


def test_bands_show_each_visible_pair_once():
    for seed in range(300):
        rng = random.Random(seed)
        length, batch = rng.randint(0, 24), rng.randint(1, 3)
        mask, dense = any_masks.random_mask(rng, length, batch)
        dense = dense.expand(batch, -1, -1, -1)
        assert pickle.loads(pickle.dumps(mask)) == mask
        assert torch.equal(times_shown(mask, length, length, batch), dense.long()), mask
        queries = torch.arange(length)[seed % 2 :: 2]
        assert (geometry.visible_rows(mask, queries, length, length) == dense[:, :, queries]).all()
        drawn = cpattn.draw_mask(mask, length, batch_row=batch - 1)
        assert drawn.split() == ["#" if x else "." for x in dense[-1].flatten()]
        # FP8 takes what lies outside the documents for padding.
        documents = geometry.documents(mask, length)
        is_padding = torch.from_numpy(documents.fill(length, documents.start * 0, outside=1)).bool()
        assert not (dense.any(3)[:, 0] & is_padding).any()


def test_only_visible_rows_travel():
    for seed in range(40):
        rng = random.Random(seed)
        mask, dense = any_masks.random_mask(rng, 24, 2)
        layout = Layout.balanced(24, 3, mask)
        seen = [dense[:, 0, layout.positions(rank)].any(1).any(0) for rank in range(3)]
        foreign = [int(each.sum() - each[layout.positions(rank)].sum()) for rank, each in enumerate(seen)]
        assert needs_of(mask, layout, layout).fetched.tolist() == foreign


@pytest.mark.parametrize(
    "make",
    [
        lambda: Mask.tree([1024] + [128] * 8, [-1] + [0] * 8),
        lambda: CAUSAL | Mask(documents=[(100, 500), (900, 1600)]),
        lambda: Mask.from_function(lambda b, h, q, kv: kv // 256 <= q // 256, 2048, 2048),
    ],
)
def test_work_is_balanced(make):
    layout = Layout.balanced(2048, 4, mask := make())
    work = needs_of(mask, layout, layout).work
    assert work.max() <= 1.01 * work.mean()


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda b, h, q, kv: kv <= q, 1),
        (lambda b, h, q, kv: (kv <= q) & (q - kv < 100), 1),
        (lambda b, h, q, kv: (kv <= q) & (q // 1000 == kv // 1000), 3),
        (lambda b, h, q, kv: (kv <= q) | (kv < 500), 2),
    ],
)
def test_a_function_gives_few_bands(function, count):
    assert len(geometry.bands(Mask.from_function(function, 3000, 3000), 3000, 3000)) == count


def test_a_function_is_called_on_scalars():
    starts = torch.tensor([0, 3, 7])
    mask = Mask.from_function(lambda b, h, q, kv: (q >= starts).sum() == (kv >= starts).sum(), 9, 12)
    assert torch.equal(
        times_shown(mask, 9, 12, 1), times_shown(Mask(cu_seqlens=[0, 3, 7, 9], cu_seqlens_kv=[0, 3, 7, 12]), 9, 12, 1)
    )


def test_block_masks():
    prefix = torch.tensor([3, 20])
    made = create_block_mask(lambda b, h, q, kv: (kv <= q) | (kv < prefix[b]), 2, None, 37, 37, "cpu", BLOCK_SIZE=8)
    want = Mask(causal=True, documents=[[(0, 37)]] * 2, prefix=[3, 20])
    assert torch.equal(times_shown(Mask.from_block_mask(made), 37, 37, 2), times_shown(want, 37, 37, 2))
    # Blocks that are not listed are hidden, whatever the function says.
    counts, indices = torch.ones(1, 1, 2, dtype=torch.int32), torch.tensor([[[[1, 0], [0, 1]]]], dtype=torch.int32)
    listed = Mask.from_block_mask(BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=2))
    assert cpattn.draw_mask(listed, 4, size=2) == ". #\n# ."


def test_documents_of_combinations():
    def spans(mask):
        found = geometry.documents(mask, 12)
        return np.stack([found.start, found.stop], axis=1).tolist()

    packed, image = Mask(causal=True, cu_seqlens=[0, 5, 12]), Mask(documents=[(6, 9)])
    as_function = Mask.from_function(lambda b, h, q, kv: (q // 3 == 2) & (kv // 3 == 2), 12, 12)
    for mask in (packed | image, packed | as_function, packed | Mask(bands=[(6, 9, 6, 9)]), packed & as_function):
        assert spans(mask) == [[0, 5], [5, 12]]
    assert spans(CAUSAL | image) == [[0, 12]]
    assert spans(packed & Mask(cu_seqlens=[0, 8, 11])) == [[0, 5], [5, 8], [8, 11]]


def test_masks_say_what_they_are():
    tree = Mask.tree([2, 2, 1], [-1, 0, 0], window=3)
    assert tree.positions.tolist() == [0, 1, 2, 3, 2] and CAUSAL.positions is None
    combined = (CAUSAL | tree | Mask(chunk=2)) & Mask(window=(1, 1))
    assert eval(repr(combined)) == combined
    assert repr(Mask.from_function(lambda b, h, q, kv: kv <= q, 4, 5)) == (
        "Mask.from_function(<10 pairs in 1 bands>, q_len=4, kv_len=5)"
    )
    assert cpattn.draw_mask(CAUSAL, 3000, size=3) == "+ . .\n# + .\n# # +"


def attend(mask, length=4, batch=1, **options):
    return cpattn.attention(*[torch.zeros(batch, length, 1, 4)] * 3, mask, **options)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Mask.tree([1, 1], [-1, 1]), "earlier segment"),
        (lambda: Mask.tree([1], [-1, 0]), "parents has 2"),
        (lambda: Mask.tree([-1], [-1]), "negative"),
        (lambda: attend(Mask.tree([5], [-1])), "the tree ends at 5"),
        (lambda: attend(Mask.tree([4], [-1]) & CAUSAL, alibi_slopes=torch.ones(1)), "tree's paths; pass them as bias"),
        (
            lambda: cpattn.ContextParallel().sharding(1, mask=Mask.tree([1], [-1])).shard_batch(torch.tensor([1])),
            "Prefix",
        ),
        (lambda: Mask.from_function(lambda b, h, q, kv: q - kv < h, 4, 4), "depends on the head.*visible="),
        (lambda: Mask.from_function(lambda b, h, q, kv: q - kv < b, 4, 4), "pass batch="),
        (lambda: Mask.from_function(lambda b, h, q, kv: kv % 2 == 0, 10**6, 10**4), "too scattered.*visible="),
        (lambda: Mask.from_function(lambda b, h, q, kv: q - kv, 4, 4), "one boolean"),
        (lambda: Mask.from_block_mask(CAUSAL), "BlockMask"),
        (lambda: attend(Mask.from_function(lambda b, h, q, kv: kv <= q, 8, 8)), "made for 8 queries"),
        (lambda: attend(Mask.from_function(lambda b, h, q, kv: kv <= b, 4, 4, batch=2), batch=3), "for 2 batch rows"),
        (lambda: Mask(documents=[[], []]) | Mask(documents=[[], [], []]), "2 batch rows, and the other for 3"),
        (lambda: CAUSAL & True, "unsupported operand"),
        (lambda: Layout.from_ranges([[(0, 2)], [(3, 4)]]), "no rank holds position 2"),
        (lambda: Layout.from_ranges([[(0, 2)], [(1, 4)]]), "two ranks hold position 1"),
        (lambda: Layout.from_ranges([[(2, 4), (0, 2)]]), "ascend"),
    ],
)
def test_refusals(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call()
