"""Trees, functions, combinations and layouts of the user's own, across ranks."""

import random

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import cross_entropy

import cpattn
from cpattn import Mask
from support import any_masks, cases

STRATEGIES = ["p2p", "all_gather", "a2a", "a2a+p2p"]


def _random_cases(strategy, seeds):
    for seed in seeds:
        case = any_masks.random_case(seed, dist.get_world_size())
        with cases.on_nodes((0, 0, 1, 1) if seed % 4 == 0 else None, round_pairs=4):
            try:
                cases.check(case, strategy)
            except ValueError as error:
                assert "with ALiBi, combined masks" in str(error)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_random_masks_match_the_reference(ranks, strategy):
    first = 100 * STRATEGIES.index(strategy)
    ranks(4).run(_random_cases, strategy, range(first, first + 14))


def _reshard(two_groups):
    cp = cases.context("a2a+p2p", two_groups=two_groups)
    for seed in range(8):
        rng = random.Random(seed)
        source, target = (cp.sharding(21, layout=any_masks.random_layout(rng, 21, 4)) for _ in "st")
        whole, weights = torch.randn(2, 3, 21, 2, generator=torch.Generator().manual_seed(seed))
        x = source.shard(whole, 1).requires_grad_()
        moved = source.reshard(x, 1, target)
        assert torch.equal(moved, target.shard(whole, 1))
        moved.backward(target.shard(weights, 1))
        assert torch.equal(x.grad, source.shard(weights, 1))
    with pytest.raises(ValueError, match="disagree on the operation: reshard to"):
        source.reshard(x, 1, target if cp.rank else source)
    with pytest.raises(ValueError, match="same 21 tokens"):
        source.reshard(x, 1, cp.sharding(20))


@pytest.mark.parametrize("two_groups", [False, True])
def test_reshard(ranks, two_groups):
    ranks(4).run(_reshard, two_groups)


def _logits(weights, tokens, positions, mask, sharding=None):
    x = (weights[0][tokens] + weights[1][positions]).unflatten(2, (2, 4))
    for _ in range(2):
        x = x + cpattn.attention(x, x, x, mask, sharding)
    return x.flatten(2)


def _prefix_trees():
    cp = cpattn.ContextParallel()
    for seed in range(12):
        rng = random.Random(seed)
        sequences = [[rng.randint(0, 2) for _ in range(rng.randint(2, 5))]]
        for _ in range(5):  # among them twins, and prefixes of others
            shared = rng.choice(sequences)[: rng.randint(0, 9)]
            sequences.append(shared + [rng.randint(0, 7) for _ in range(rng.randint(0, 3))])
        labels = [[token if rng.random() < 0.8 else -100 for token in each] for each in sequences]
        weights = torch.randn(2, 24, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        weights.requires_grad_()

        rows = [torch.tensor([each], dtype=torch.int64) for each in sequences]
        apart = [_logits(weights, row, torch.arange(row.shape[1]), Mask(causal=True))[0] for row in rows]
        shifted = torch.tensor([label for each in labels for label in each[1:]])
        want = cross_entropy(torch.cat([each[:-1] for each in apart]), shifted)

        tree = cpattn.PrefixTree(sequences)
        prefixes = {tuple(each[: stop + 1]) for each in sequences for stop in range(len(each))}
        assert tree.tokens.shape == (1, len(prefixes))
        sharding = cp.sharding(len(prefixes), mask=tree.mask)
        batch = tree.shard(sharding, labels)
        logits = _logits(weights, batch.tokens, batch.positions, tree.mask, sharding)
        torch.testing.assert_close(tree.unpack(sharding.unshard(logits, 1)), apart)
        loss = (cross_entropy(logits[0, batch.rows], batch.labels, reduction="none") * batch.weights).sum()
        for got, wanted in (
            (loss.detach(), want),
            (*torch.autograd.grad(loss, weights), *torch.autograd.grad(want, weights)),
        ):
            dist.all_reduce(got)
            torch.testing.assert_close(got / cp.size, wanted)


def test_a_prefix_tree_trains_as_its_sequences_do(ranks):
    ranks(3).run(_prefix_trees)


def _disagreeing():
    sharding = cpattn.ContextParallel().sharding(8)
    q, own = torch.zeros(1, 4, 1, 4), dist.get_rank()
    for name, mask in {
        "tree": Mask.tree([4, 2, 2], [-1, 0, own]),
        "regions": Mask.from_function(lambda b, h, q, kv: kv <= q + own, 8, 8),
        "operands": Mask(causal=True) | Mask(chunk=2 + own),
    }.items():
        with pytest.raises(ValueError, match=f"disagree on the mask's {name}"):
            cpattn.attention(q, q, q, mask, sharding)


def test_ranks_must_agree_on_the_mask(ranks):
    ranks(2).run(_disagreeing)


def _compiled():
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    attend, cp = torch.compile(cpattn.attention, backend=counter, fullgraph=True), cpattn.ContextParallel()
    whole = torch.randn(2, 16, 2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for seed in range(6):
        mask, dense = any_masks.random_mask(random.Random(seed), 16, 2)
        sharding = cp.sharding(16, mask=mask)
        x = sharding.shard(whole, 1)
        want = cpattn.reference_attention(whole, whole, whole, dense)
        torch.testing.assert_close(attend(x, x, x, mask, sharding), sharding.shard(want, 1))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_all_compile_once(ranks):
    ranks(2).run(_compiled)
