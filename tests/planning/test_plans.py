"""Layouts and plans against dense masks, with no process group."""

import pickle
import random

import numpy as np
import pytest
import torch

from cpattn import Layout, Mask
from cpattn.planning import heads, plan
from cpattn.reference import dense_mask
from cpattn.sequence.layout import by_name
from support.cases import LAYOUTS, random_mask
from support.dense import draw

CPU = torch.device("cpu")


def test_layouts_deal_every_token_once_and_evenly():
    rng = random.Random(0)
    for _ in range(400):
        seq_len, ranks = rng.randint(0, 70), rng.randint(1, 9)
        layout = by_name(rng.choice([*LAYOUTS, "auto"]), seq_len, ranks, random_mask(rng, seq_len, None))
        held = [layout.positions(rank) for rank in range(ranks)]
        assert sorted(torch.cat(held).tolist()) == list(range(seq_len))
        assert [len(x) for x in held] == [seq_len // ranks + (rank < seq_len % ranks) for rank in range(ranks)]
        assert all(x.dtype == torch.int64 and (x.diff() > 0).all() for x in held)


@pytest.mark.parametrize("lengths", [[24], [6, 0, 18, 12]])
def test_zigzag_is_megatrons_order(lengths):
    mask = Mask(cu_seqlens=np.cumsum([0, *lengths]).tolist())
    documents = [x.view(6, -1) for x in torch.arange(sum(lengths)).split(lengths) if len(x)]
    for rank in range(3):
        want = torch.cat([x[chunk] for x in documents for chunk in (rank, 5 - rank)])
        assert torch.equal(Layout.zigzag(sum(lengths), 3, mask).positions(rank), want)


def test_masks_and_layouts_are_immutable_values():
    mask = Mask(causal=True, window=(4, 0), cu_seqlens=torch.tensor([0, 3, 8]))
    assert mask == Mask(causal=True, window=[4, 0], cu_seqlens=[0, 3, 8]) != Mask(causal=True)
    assert repr(mask) == "Mask(causal=True, window=(4, 0), cu_seqlens=(0, 3, 8))"
    for value in (mask, Layout.zigzag(8, 2, mask)):
        assert pickle.loads(pickle.dumps(value)) in {value}
        with pytest.raises(AttributeError, match="immutable"):
            value.causal = False


def messages(rows, counts):
    return dict(zip(counts, np.split(rows, np.cumsum(list(counts.values()))), strict=False))


@pytest.mark.parametrize("make", [plan.ring_plan, plan.gather_plan])
def test_plans_compute_each_visible_pair_once_and_move_only_needed_rows(make):
    rng = random.Random(1)
    for _ in range(250):
        ranks, q_len, kv_len = (
            rng.randint(2, 7),
            rng.randint(0, 90),
            rng.choice([None, None, rng.randint(0, 90)]),
        )
        mask = random_mask(rng, q_len, kv_len)
        layout = by_name(rng.choice([*LAYOUTS, "balanced"]), q_len, ranks, mask)
        kv_layout = layout if kv_len is None else Layout.zigzag(kv_len, ranks)
        dense = dense_mask(mask, q_len, kv_layout.seq_len)[:, 0].numpy()
        plans = [make(mask, layout, kv_layout, rank) for rank in range(ranks)]
        held = [kv_layout.positions(rank).numpy() for rank in range(ranks)]
        posted = {(a, b): [] for a in range(ranks) for b in range(ranks)}
        for rank, each in enumerate(plans):
            for step in each.rounds:
                for peer, rows in messages(held[rank][step.send.index(CPU).numpy()], step.send_counts).items():
                    posted[rank, peer].append(rows)

        for rank, each in enumerate(plans):
            queries, fetched = layout.positions(rank).numpy(), []
            work = [(half, held[rank]) for half in each.local_halves]
            for step in each.rounds:
                parts = [posted[peer, rank].pop(0) for peer in step.arrival.counts]
                assert [len(part) for part in parts] == list(step.arrival.counts.values())
                arrived = np.concatenate([np.zeros(0, int), *parts])
                keys = arrived[step.arrival.sort.index(CPU).numpy()]
                assert (keys[step.arrival.unsort.index(CPU).numpy()] == arrived).all()
                work += [(step.remote, keys), (step.local, held[rank])]
                fetched += keys.tolist()
            counts = np.zeros(dense[:, queries].shape, dtype=int)
            for block, keys in work:
                assert (block.keys.positions() == keys).all()
                counts[:, :, keys] += draw(block.bands, len(queries), len(keys), len(dense))
            assert (counts == dense[:, queries]).all(), mask
            assert sorted(fetched) == sorted(set(dense[:, queries].any((0, 1)).nonzero()[0]) - set(held[rank]))
        assert not any(posted.values())


def test_causal_zigzag_keeps_the_plain_ring():
    layout = Layout.zigzag(4096, 8)
    rounds = plan.ring_plan(Mask(causal=True), layout, layout, 2).rounds
    assert [list(each.arrival.counts) for each in rounds] == [[(2 - s) % 8] for s in range(1, 8)]


def test_stages_give_every_head_to_one_rank_with_its_key_head():
    for kv_heads in range(1, 7):
        for group, ranks, wanted in np.ndindex(6, 9, 4):
            group, ranks, wanted = group + 1, ranks + 1, wanted + 1
            stages, given = heads.stages(kv_heads * group, kv_heads, ranks, wanted), []
            for rank in range(ranks):
                mine, held = [], None
                for stage in stages:
                    q, new, done = (list(range(99)[part[rank]]) for part in stage)
                    assert not (new and held)
                    held = new or held
                    if q:
                        assert [head // group for head in q] == np.repeat(held, len(q) // len(held)).tolist()
                    assert done in ([], held)
                    held, mine = None if done else held, mine + q
                assert held is None
                given.append(mine)
            assert sum(given, []) == list(range(kv_heads * group))  # noqa: RUF017
            assert max(map(len, given)) - min(map(len, given)) <= 1
