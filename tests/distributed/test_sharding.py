"""Sharding tensors and batches, and putting them together again."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import cross_entropy

import cpattn
from cpattn import Mask
from cpattn.sequence.layout import NAMES, by_name
from support import cases


def check_unshard(two_groups):
    cp = cases.context("a2a+p2p", two_groups=two_groups)
    for seq_len in (0, 3, 23):
        sharding = cp.sharding(seq_len)
        whole = torch.arange(2.0 * seq_len * 3).view(2, seq_len, 3)
        assert torch.equal(sharding.shard(whole, -2), whole[:, sharding.positions])
        for dtype in (torch.bool, torch.int16, torch.bfloat16):
            assert torch.equal(sharding.unshard(sharding.shard(whole.to(dtype), 1), -2), whole.to(dtype))
        for grad, factor in (("sum", sum(range(1, cp.size + 1))), ("slice", cp.rank + 1)):
            x = sharding.shard(whole, 1).requires_grad_()
            (sharding.unshard(x, 1, grad=grad) * whole * (cp.rank + 1)).sum().backward()
            assert torch.equal(x.grad, sharding.shard(whole, 1) * factor)


@pytest.mark.parametrize("two_groups", [False, True])
def test_unshard_and_its_gradients(ranks, two_groups):
    ranks(4).run(check_unshard, two_groups)


def shard_batch(tokens, mask):
    sharding = cpattn.ContextParallel().sharding(tokens.shape[-1], mask=mask)
    return [sharding.unshard(x, -1).tolist() for x in sharding.shard_batch(tokens)[:3]]


def test_no_label_is_lost_at_a_shard_edge(ranks):
    tokens = torch.arange(10, 18)
    assert ranks(2).run(shard_batch, tokens, None)[0] == [
        tokens.tolist(),
        [*range(11, 18), -100],
        [*range(8)],
    ]


def test_documents_and_padding_have_no_label_across_their_ends(ranks):
    _, labels, positions = ranks(3).run(shard_batch, torch.arange(9)[None], Mask(cu_seqlens=[0, 3, 3, 7]))[0]
    assert labels == [[1, 2, -100, 4, 5, 6, -100, -100, -100]]
    assert positions == [0, 1, 2, 0, 1, 2, 3, 0, 0]


def test_documents_that_differ_by_row(ranks):
    tokens, mask = torch.arange(12).view(2, 6), Mask(documents=[[(0, 2), (3, 6)], [(2, 5)]])
    _, labels, positions = ranks(2).run(shard_batch, tokens, mask)[0]
    assert labels == [[1, -100, -100, 4, 5, -100], [-100, -100, 9, 10, -100, -100]]
    assert positions == [[0, 1, 0, 0, 1, 2], [0, 0, 0, 1, 2, 0]]


@pytest.mark.parametrize("kind", ["function", "block mask", "bands", "and", "or"])
def test_documents_that_only_the_regions_tell(ranks, kind):
    document = torch.tensor([0, 0, 0, 1, 2, 2, 2, 2, -1])

    def same(b, h, q, kv):
        return (document[q] == document[kv]) & (document[q] >= 0)

    def causal(b, h, q, kv):
        return same(b, h, q, kv) & (kv <= q)

    mask = {
        "function": lambda: Mask.from_function(causal, 9, 9),
        "block mask": lambda: Mask.from_block_mask(create_block_mask(causal, None, None, 9, 9, device="cpu")),
        "bands": lambda: Mask(causal=True, bands=[(0, 3, 0, 3), (3, 4, 3, 4), (4, 8, 4, 8)]),
        "and": lambda: Mask(causal=True, window=(1, 0)) & Mask.from_function(same, 9, 9),
        "or": lambda: Mask.from_function(causal, 9, 9) | Mask(documents=[(5, 7)]),
    }[kind]()
    _, labels, positions = ranks(2).run(shard_batch, torch.arange(9), mask)[0]
    assert labels == [1, 2, -100, -100, 5, 6, 7, -100, -100]
    assert positions == [0, 1, 2, 0, 0, 1, 2, 3, 0]


def test_the_documents_of_a_function_may_differ_by_row():
    document = torch.tensor([[0, 0, 1, 1, 1], [0, 1, 1, 1, 2]])
    mask = Mask.from_function(lambda b, h, q, kv: document[b, q] == document[b, kv], 5, 5, batch=2)
    _, labels, _ = shard_batch(torch.arange(10).view(2, 5), mask & Mask(causal=True))
    assert labels == [[1, -100, 3, 4, -100], [-100, 7, 8, -100, -100]]


def test_documents_whose_tokens_lie_apart_get_a_warning():
    document = torch.tensor([0, 0, 1, 1, 0, 0])
    mask = Mask.from_function(lambda b, h, q, kv: (document[q] == document[kv]) & (kv <= q), 6, 6)
    with pytest.warns(UserWarning, match="token 2 does not see the one before it"):
        shard_batch(torch.arange(6), mask)


def check_loss(labelled, gradients="mean"):
    torch.manual_seed(0)
    table, tokens = torch.randn(5, 5, dtype=torch.float64, requires_grad=True), torch.randint(5, (2, 8))
    labels = torch.full_like(tokens, -1)
    labels[:, labelled] = tokens[:, labelled]
    sharding = cpattn.ContextParallel().sharding(8, layout="contiguous")
    batch = sharding.shard_batch(tokens, labels, ignore_index=-1, gradients=gradients)
    loss = cross_entropy(table[batch.tokens].mT, batch.labels, ignore_index=-1, reduction="sum") * batch.loss_weight
    want = cross_entropy(table[tokens[:, :-1]].mT, labels[:, 1:], ignore_index=-1)
    got = [loss.detach(), *torch.autograd.grad(loss, table)]
    for x in got:
        dist.all_reduce(x.div_(dist.get_world_size() if gradients == "mean" else 1))
    torch.testing.assert_close(got, [want.nan_to_num(), torch.autograd.grad(want, table)[0].nan_to_num()])


def weights_of_a_tree(gradients):
    tree = cpattn.PrefixTree([[1, 2, 3, 4], [1, 2, 5]])
    sharding = cpattn.ContextParallel().sharding(tree.tokens.shape[1], mask=tree.mask)
    return float(tree.shard(sharding, gradients=gradients).weights.sum())


def test_gradients_that_are_summed(ranks):
    ranks(2).run(check_loss, [2, 5, 6, 7], "sum")
    assert sum(ranks(2).run(weights_of_a_tree, "sum")) == pytest.approx(1)
    with pytest.raises(ValueError, match="gradients must be"):
        weights_of_a_tree("average")


@pytest.mark.parametrize("labelled", [[2, 5, 6, 7], [6, 7], []], ids=["1 and 3", "a rank with none", "none at all"])
def test_the_loss_does_not_depend_on_the_split(ranks, labelled):
    ranks(2).run(check_loss, labelled)


@pytest.mark.parametrize("strategy", cases.STRATEGIES)
def test_a_lone_process_needs_no_process_group(strategy):
    cp = cpattn.ContextParallel(strategy=strategy, a2a_size=1 if strategy == "a2a+p2p" else None)
    cases.assert_matches(cases.Case(), cases.sharded(cases.Case(), cp))


@pytest.mark.parametrize("seed", range(40))
def test_every_layout_gives_each_rank_a_multiple(seed):
    rng = random.Random(seed)
    size, multiple = rng.randint(1, 9), rng.choice([2, 3, 16])
    seq_len = multiple * rng.randint(1, 30)
    mask = cases.random_mask(rng, seq_len, None)
    for name in NAMES:
        layout = by_name(name, seq_len, size, mask, multiple_of=multiple)
        held = [layout.positions(rank) for rank in range(size)]
        counts = [len(each) for each in held]
        assert {count % multiple for count in counts} == {0} and max(counts) - min(counts) <= multiple
        assert torch.cat(held).sort().values.tolist() == list(range(seq_len))
        if seq_len % (size * multiple) == 0:
            assert layout == by_name(name, seq_len, size, mask)


def check_multiples():
    cp, mask = cpattn.ContextParallel(), Mask(causal=True, cu_seqlens=[0, 5, 31, 40])
    sharding = cp.sharding(40, mask=mask, multiple_of=8)
    x = torch.randn(1, 40, 2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    out = cpattn.attention(*[sharding.shard(x, 1)] * 3, mask, sharding)
    torch.testing.assert_close(out, sharding.shard(cpattn.reference_attention(x, x, x, mask), 1), rtol=0, atol=1e-10)
    with pytest.raises(ValueError, match="pad it to 40, or to 48 for equally many on each rank"):
        cp.sharding(37, multiple_of=8)
    with pytest.raises(ValueError, match="gives rank 0 14 tokens, against multiple_of=8"):
        cp.sharding(40, layout=cpattn.Layout.contiguous(40, 3), multiple_of=8)
    with pytest.raises(ValueError, match="multiple_of must be at least 1"):
        cp.sharding(40, multiple_of=0)
    return len(sharding.positions)


def test_a_multiple_is_given_or_the_length_to_pad_to(ranks):
    assert ranks(3).run(check_multiples) == [16, 16, 8]
