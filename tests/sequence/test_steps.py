"""`pack_step`: the passes of a step."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

import cpattn
from cpattn import Mask, pack_step
from cpattn.planning.needs import needs_of
from cpattn.sequence.steps import PAIRS_PER_TOKEN
from support import cases


def log_normal(count, seed=0, longest=131_072):
    return np.minimum(np.ceil(np.random.default_rng(seed).lognormal(np.log(2048), 1.5, count)), longest).astype(int)


def fewest_bins(lengths, capacity):
    """Of all orders, by filling one bin after the other."""

    def count(order):
        bins, room = 0, -1
        for length in order:
            bins, room = (bins, room - length) if length <= room else (bins + 1, capacity - length)
        return bins

    return min(map(count, set(itertools.permutations(lengths))))


@pytest.mark.parametrize("seed", range(40))
def test_every_sample_runs_once_in_the_fewest_passes_that_fit(seed):
    rng = random.Random(seed)
    ranks, limit, groups = rng.randint(1, 4), rng.randint(3, 9), rng.randint(1, 3)
    lengths = [rng.randint(0, ranks * limit * 2 // 3 + 1) for _ in range(rng.randint(1, 7))]
    by_group = [pack_step(lengths, ranks, max_tokens_per_rank=limit, groups=groups, group=g) for g in range(groups)]
    assert {len(passes) for passes in by_group} == {-(-fewest_bins(lengths, ranks * limit) // groups)}
    passes = [each for passes in by_group for each in passes]
    assert sorted(sample for each in passes for sample in each.samples) == list(range(len(lengths)))
    for samples, mask, layout, loss_weight in passes:
        assert mask == Mask(causal=True, cu_seqlens=np.cumsum([0, *(lengths[sample] for sample in samples)]))
        assert max(len(layout.positions(rank)) for rank in range(ranks)) <= limit
        assert loss_weight == ranks * groups / max(sum(max(length - 1, 0) for length in lengths), 1)


def test_a_tight_step_needs_the_search():
    lengths = [5, 5, 4, 4, 3, 3, 3, 3]  # best fit alone takes four passes
    assert len(pack_step(lengths, 2, max_tokens_per_rank=5)) == 3


def test_a_large_step_fills_its_passes():
    lengths = log_normal(3000)
    assert len(pack_step(lengths, 8, max_tokens_per_rank=16_384)) == -(-lengths.sum() // 131_072)


def test_ranks_and_groups_get_equal_work():
    lengths = log_normal(800)
    work = []
    for group in range(4):
        ((samples, mask, layout, _),) = pack_step(lengths, 8, groups=4, group=group)
        pairs = needs_of(mask, layout, layout).work
        assert pairs.max() < 1.02 * pairs.mean()
        work.append(pairs.sum() + PAIRS_PER_TOKEN * lengths[samples].sum())
    assert max(work) < 1.001 * min(work)


def test_the_mask_the_labels_and_summed_gradients_are_honoured():
    (only,) = pack_step(torch.tensor([3, 5]), 2, mask=Mask(causal=True, window=(2, 0)), labels=4, gradients="sum")
    assert only.mask == Mask(causal=True, window=(2, 0), cu_seqlens=[0, 3, 8]) and only.loss_weight == 1 / 4


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"max_tokens_per_rank": 4}, "a sample has 9 tokens.*hold only 8.*allow 5 per rank"),
        ({"max_tokens_per_rank": 0}, "at least 1"),
        ({"lengths": []}, "at least one sample"),
        ({"lengths": [3, -1]}, "number of tokens"),
        ({"lengths": [2**40]}, "limit"),
        ({"mask": Mask(cu_seqlens=[0, 12])}, "within each sample"),
        ({"group": 1}, "below groups=1"),
        ({"nodes": [0]}, "each of the 2 ranks"),
        ({"gradients": "max"}, "mean, sum"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        pack_step(**{"lengths": [3, 9], "ranks": 2} | changes)


def check_gradient():
    generator = torch.Generator().manual_seed(0)
    samples = [torch.randint(8, (length,), generator=generator) for length in (2, 17, 1, 5, 9, 3)]
    table = torch.randn(8, 1, 8, dtype=torch.float64, generator=generator, requires_grad=True)

    def summed_loss(tokens, labels, attend):
        x = table[tokens][None]
        return torch.nn.functional.cross_entropy(attend(x, x, x)[0, :, 0], labels, reduction="sum")

    def alone(q, k, v):
        return cpattn.reference_attention(q, k, v, Mask(causal=True))

    total = sum(summed_loss(x[:-1], x[1:], alone) for x in samples if len(x) > 1)
    (want,) = torch.autograd.grad(total / sum(len(x) - 1 for x in samples), table)

    cp = cases.context("p2p")
    passes = pack_step([len(x) for x in samples], cp.size, max_tokens_per_rank=6)
    assert len(passes) == 3
    for each in passes:
        sharding = cp.sharding(each.layout.seq_len, layout=each.layout, mask=each.mask)
        batch = sharding.shard_batch(torch.cat([samples[sample] for sample in each.samples]))
        loss = summed_loss(batch.tokens, batch.labels, lambda *qkv: cpattn.attention(*qkv, each.mask, sharding))  # noqa: B023
        (loss * each.loss_weight).backward()
    dist.all_reduce(table.grad)
    torch.testing.assert_close(table.grad / cp.size, want)


def test_the_passes_add_up_to_the_steps_gradient(ranks):
    ranks(3).run(check_gradient)
