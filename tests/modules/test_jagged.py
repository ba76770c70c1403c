"""Jagged nested tensors in `attention`, the modules and a sharding, against each row run alone."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import cpattn
from cpattn import Mask
from support import cases

assert_close = partial(torch.testing.assert_close, rtol=0, atol=1e-10)


def batch(lengths, *shape, holes=False, seed=0):
    """A jagged leaf. Its holes hold NaN."""
    generator, lengths = torch.Generator().manual_seed(seed), torch.tensor(lengths)
    offsets = nn.functional.pad((lengths + 2 * holes).cumsum(0), (1, 0)) + holes
    values = torch.full((int(offsets[-1]), *shape), torch.nan, dtype=torch.float64)
    for start, length in zip(offsets, lengths, strict=False):
        values[start : start + length] = torch.randn(length, *shape, generator=generator, dtype=torch.float64)
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths if holes else None).requires_grad_()


def rows(x):
    if not x.is_nested:
        return list(x)
    lengths = x.offsets().diff() if x.lengths() is None else x.lengths()
    return [x.values()[start : start + length] for start, length in zip(x.offsets(), lengths, strict=False)]


def with_gradients(results, leaves):
    whole = torch.cat(results)
    grads = torch.autograd.grad(whole, leaves, torch.arange(whole.numel()).view(whole.shape).double().cos())
    return [whole, *(x.values() if x.is_nested else x for x in grads)]


def check_attention(seed, strategy=None):
    rng = random.Random(seed)
    lengths, cross = [[rng.choice([0, 1, 4, 9, 13]) for _ in range(3)] + [5] for _ in "qk"], rng.random() < 0.4
    q = batch(lengths[0], 4, 8, holes=(holes := rng.random() < 0.5))
    k, v = (batch(lengths[cross], 2, dim, holes=holes, seed=dim) for dim in (8, 6))
    mask = Mask(causal=rng.random() < 0.7, window=rng.choice([None, (3, 1)]), bottom_right=rng.random() < 0.5)
    options = (
        {"alibi_slopes": torch.rand(4, generator=torch.manual_seed(0)).double(), "softcap": 3.0} if seed % 2 else {}
    )
    if strategy is None:
        out = cpattn.attention(q, k, v, mask, **options)
    else:
        cp, layout = cases.context(strategy), rng.choice(["auto", *cases.LAYOUTS])
        queries, keys = (cp.sharding(x, mask=mask, layout=layout) for x in (q, k))
        part = cpattn.attention(
            queries.shard(q, 1), keys.shard(k, 1), keys.shard(v, 1), mask, queries, kv_sharding=keys, **options
        )
        assert part.shape[:3] == queries.shard(q, 1).shape[:3]
        out = queries.unshard(part, 1, grad="slice")
    assert out.offsets() is q.offsets() and out.shape[:3] == q.shape[:3]
    got = with_gradients(rows(out), [q, k, v])
    for grad in got[1:] if strategy else ():
        dist.all_reduce(grad)
    alone = [cpattn.reference_attention(*each, mask, **options) for each in zip(*map(rows, (q, k, v)), strict=True)]
    assert_close(got, with_gradients(alone, [q, k, v]))


@pytest.mark.parametrize("seed", range(12))
def test_attention(seed):
    check_attention(seed)


@pytest.mark.parametrize("strategy", cases.STRATEGIES)
def test_a_batch_is_sharded_and_put_back_together(ranks, strategy):
    for seed in range(3):
        ranks(4).run(check_attention, seed + 3 * cases.STRATEGIES.index(strategy), strategy)


def test_lse_is_jagged_too():
    q = batch([3, 0, 5], 2, 8)
    lse = cpattn.attention(q, q, q, return_lse=True)[1]
    assert_close(lse.unbind()[2], cpattn.reference_attention(*[rows(q)[2]] * 3, return_lse=True)[1])


def shard_tokens():
    tokens = torch.nested.nested_tensor([torch.arange(n) + 10 * n for n in (3, 0, 5)], layout=torch.jagged)
    sharding = cpattn.ContextParallel().sharding(tokens)
    *parts, weight = sharding.shard_batch(tokens)
    return [sharding.unshard(x, 1).values().tolist() for x in parts[1:]], float(weight)


def test_shard_batch(ranks):
    want = [[31, 32, -100, 51, 52, 53, 54, -100], [0, 1, 2, 0, 1, 2, 3, 4]], 2 / 6
    assert ranks(2).run(shard_tokens) == [want] * 2


def check_dot_product(group=None):
    module = cpattn.DotProductAttention(2, 8, window_size=(3, 0), cp_group=group and dist.group.WORLD)
    qkv = batch([7, 0, 4], 3, 2, 8, holes=True)
    if group:
        sharding = cpattn.ContextParallel().sharding(qkv)
        out = sharding.unshard(module(qkv_layer=sharding.shard(qkv, 1), sharding=sharding), 1)
        with pytest.raises(ValueError, match="needs sharding="):
            module(qkv_layer=sharding.shard(qkv, 1))
    else:
        out = module(qkv_layer=qkv)
    want = [cpattn.reference_attention(*x.unbind(1), Mask(causal=True, window=(3, 0))).flatten(1) for x in rows(qkv)]
    assert_close(rows(out), want)


def test_dot_product_attention(ranks):
    check_dot_product()
    ranks(2).run(check_dot_product, True)


SETTINGS = [
    {},
    {"kdim": 6, "vdim": 10},
    {"bias": False, "add_zero_attn": True},
    {"add_bias_kv": True, "add_zero_attn": True},
]


def pair(**settings):
    torch.manual_seed(0)
    theirs, ours = (kind(16, 4, **settings).double() for kind in (nn.MultiheadAttention, cpattn.MultiheadAttention))
    for weight in theirs.parameters():
        nn.init.normal_(weight, std=0.3)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def causal_mask(q_len, kv_len):
    return torch.ones(q_len, kv_len).triu(1).bool()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("keys", ["self", "holes", "dense"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_module_on_jagged_input_equals_torchs_on_each_row(settings, keys, causal):
    (theirs, ours), x = pair(batch_first=True, **settings), batch([5, 0, 9], 16, holes=keys == "holes")
    inputs = [x, *(batch([4, 3, 7], width, holes=keys == "holes", seed=1) for width in (ours.kdim, ours.vdim))]
    if keys == "dense":
        inputs[1:] = [torch.randn(3, 6, width).double().requires_grad_() for width in (ours.kdim, ours.vdim)]
    elif keys == "self" and ours.kdim == 16:
        inputs = [x] * 3
    out, weights = ours(*inputs, is_causal=causal)
    assert weights is None and (x + out).shape == x.shape
    want = [
        theirs(q, k, v, attn_mask=causal_mask(len(q), len(k)) if causal else None)[0]
        for q, k, v in zip(*map(rows, inputs), strict=True)
        if len(q)
    ]
    got = with_gradients(rows(out), [*inputs, *ours.parameters()])
    assert_close(got, with_gradients(want, [*inputs, *theirs.parameters()]))


def dense_case(seed):
    rng = random.Random(seed)
    theirs, ours = pair(batch_first=rng.random() < 0.5, **rng.choice([{}, *SETTINGS]))
    lead = rng.choice([(), (2,), (2,)])
    shapes = [(*lead, 7, 16), (*lead, 7, ours.kdim), (*lead, 7, ours.vdim)]
    inputs = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    inputs = [x.transpose(0, 1) if lead and not ours.batch_first else x for x in inputs]
    inputs = inputs[:1] * 3 if ours.kdim == 16 and rng.random() < 0.5 else inputs
    masks = {
        "key_padding_mask": rng.choice([None, None, (torch.arange(7) > 4).expand(*lead, 7)]),
        "attn_mask": rng.choice([None, None, causal_mask(7, 7), causal_mask(7, 7).mT.expand(4 + 4 * len(lead), 7, 7)]),
    }
    if masks["attn_mask"] is not None and masks["attn_mask"].ndim == 3:
        masks = {"attn_mask": torch.randn(masks["attn_mask"].shape).double()}
    return rng, theirs, ours, inputs, masks, masks["attn_mask"] is None and rng.random() < 0.6


@pytest.mark.parametrize("seed", range(40))
def test_the_module_on_dense_input_equals_torchs(seed):
    rng, theirs, ours, inputs, masks, causal = dense_case(seed)
    flags = rng.choice([{}, {"average_attn_weights": False}, {"need_weights": False}, {"need_weights": False}])
    got = ours(*inputs, **masks, **flags, is_causal=causal)
    want = theirs(*inputs, **masks | ({"attn_mask": causal_mask(7, 7)} if causal else {}), **flags)
    assert_close(got, want)
    assert_close(*(with_gradients([x[0]], [*inputs, *m.parameters()]) for x, m in ((got, ours), (want, theirs))))


def check_sharded_module():
    sharding = cpattn.ContextParallel().sharding(7)
    for seed in range(12):
        _, _, module, inputs, masks, causal = dense_case(seed)
        axis, want = int(module.batch_first and inputs[0].ndim == 3), module(*inputs, **masks, is_causal=causal)[0]
        masks["attn_mask"] = None if masks["attn_mask"] is None else sharding.shard(masks["attn_mask"], -2)
        out, _ = module(*(sharding.shard(x, axis) for x in inputs), **masks, is_causal=causal, sharding=sharding)
        assert_close(out, sharding.shard(want, axis))
    module, x = pair(batch_first=True)[1], batch([5, 0, 9], 16, holes=True)
    part = (sharding := cpattn.ContextParallel().sharding(x)).shard(x, 1)
    out = sharding.unshard(module(part, part, part, is_causal=True, sharding=sharding)[0], 1)
    assert_close(rows(out), rows(module(x, x, x, is_causal=True)[0]))


def test_the_module_under_context_parallelism(ranks):
    ranks(2).run(check_sharded_module)


def test_the_module_drops_only_in_training():
    module, x = pair(batch_first=True, dropout=0.5)[1], batch([5, 9], 16)
    assert not torch.equal(*(module(x, x, x)[0].values() for _ in range(2)))
    assert torch.equal(*(module.eval()(x, x, x)[0].values() for _ in range(2)))


X, FLAT = batch([3, 5], 2, 8), batch([3, 5], 16)
BAD = [
    ("two ragged axes", lambda: pair(batch_first=True)[1](FLAT, FLAT, FLAT, need_weights=True)),
    ("batch_first=True", lambda: pair()[1](FLAT, FLAT, FLAT)),
    ("only is_causal", lambda: pair(batch_first=True)[1](FLAT, FLAT, FLAT, attn_mask=causal_mask(5, 5))),
    ("batch and seq the first", lambda: cpattn.attention(X.transpose(1, 2), X, X)),
    ("k and v must have the same offsets", lambda: cpattn.attention(X, X, batch([5, 3], 2, 8))),
    ("batch size 2", lambda: cpattn.attention(X, *[batch([8], 2, 8)] * 2)),
    ("documents differ", lambda: cpattn.attention(X, X, X, Mask(cu_seqlens=[0, 4, 8]))),
    ("bias and visible", lambda: cpattn.attention(X, X, X, bias=torch.zeros(8, 8))),
    ("its sharding has cut", lambda: cpattn.attention(X, X, X, None, cpattn.ContextParallel().sharding(X))),
    ("dim=1", lambda: cpattn.ContextParallel().sharding(X).shard(X, 0)),
    ("their own lengths", lambda: cpattn.DotProductAttention(2, 8)(X, X, X, cu_seqlens_q=X.offsets())),
]


@pytest.mark.parametrize("message, call", BAD, ids=[message for message, _ in BAD])
def test_bad_input(message, call):
    with pytest.raises(ValueError, match=message):
        call()
