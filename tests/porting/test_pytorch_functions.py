"""PyTorch's attention functions inside `context_parallel`, against their own runs on the whole sequence."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.nn.attention import varlen
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import cpattn
from cpattn import Mask
from cpattn.porting import masks
from cpattn.reference import dense_mask
from cpattn.sequence import block_masks
from support import cases
from support.ported import assert_equal, by_documents, by_window, compare, plain_attention, randoms

SEQ, BOUNDS = 23, [0, 4, 4, 15, 23]
sdpa = F.scaled_dot_product_attention


def check_sdpa():
    def qkv(*leading, kv=None):
        return randoms((*leading, SEQ, 4), (*(kv or leading), SEQ, 4), (*(kv or leading), SEQ, 6))

    (bias,) = randoms((2, 1, SEQ, SEQ))
    keeps = (torch.arange(SEQ) < torch.tensor([[SEQ], [9]]))[:, None, None]
    for options in ({}, {"is_causal": True, "scale": 0.3}, {"attn_mask": bias[0, 0] > -0.5}, {"attn_mask": keeps}):
        compare(partial(sdpa, **options), qkv(2, 4), -2)
    compare(partial(sdpa, attn_mask=bias.requires_grad_()), qkv(2, 4), -2, weights=[bias])
    compare(partial(sdpa, attn_mask=causal_lower_right(SEQ, SEQ)), qkv(2, 4), -2)
    compare(lambda *x: torch.ops.aten.scaled_dot_product_attention.default(*x, None, 0.0, True), qkv(2, 4), -2)
    compare(lambda q, k, v: sdpa(query=q, key=k, value=v, enable_gqa=True), qkv(2, 4, kv=(2, 2)), -2)
    for inputs in (qkv(), qkv(3), qkv(2, 3, 2), qkv(2, 4, kv=(1, 1)), qkv(1, 1, kv=(2, 3))):
        compare(partial(sdpa, is_causal=True), inputs, -2)
    compare(partial(sdpa, attn_mask=bias.detach()[:, None]), qkv(2, 3, 2), -2)

    visible = by_documents(BOUNDS) & by_window(SEQ, 5, 0)
    narrowing = Mask(cu_seqlens=BOUNDS, window=(5, 5))
    compare(partial(sdpa, is_causal=True), qkv(2, 4), -2, partial(sdpa, attn_mask=visible), narrowing, "contiguous")


def test_sdpa(ranks):
    ranks(3).run(check_sdpa)


def check_jagged_sdpa():
    (values,) = randoms((SEQ, 2, 4))
    x = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 4, 15, 23]))
    sharding = cpattn.ContextParallel().sharding(x)
    with cpattn.context_parallel(sharding):
        out = sdpa(*[sharding.shard(x, 1).transpose(1, 2)] * 3, is_causal=True).transpose(1, 2)
    want = sdpa(*[values.transpose(0, 1)] * 3, by_documents(BOUNDS).tril()).transpose(0, 1)
    assert_equal(sharding.unshard(out, 1).values(), want)


def test_sdpa_on_jagged_tensors(ranks):
    ranks(2).run(check_jagged_sdpa)


def check_multihead(kind):
    causal = torch.ones(SEQ, SEQ, dtype=torch.bool).triu(1)
    padding = torch.arange(SEQ) >= torch.tensor([[SEQ], [9]])
    variants = [
        ({}, {}),
        ({"batch_first": True}, {"attn_mask": causal, "is_causal": True, "key_padding_mask": padding}),
        ({"bias": False}, {"attn_mask": randoms((4, SEQ, SEQ))[0], "need_weights": False}),
        ({"add_bias_kv": True, "add_zero_attn": True}, {"attn_mask": causal}),
        ({}, {"attn_mask": ~by_window(SEQ, 3, 0), "is_causal": True}),  # torch reads the mask here
        ({"kdim": 4, "vdim": 6}, {"key_padding_mask": padding}),
    ]
    for made_with, options in variants:
        torch.manual_seed(0)
        module = kind(8, 2, dtype=torch.float64, **made_with)
        leading = (2, SEQ) if module.batch_first else (SEQ, 2)
        inputs = randoms(*((*leading, width) for width in (8, module.kdim, module.vdim)))
        weights = list(module.parameters())
        compare(lambda *x: module(*x, **options)[0], inputs, int(module.batch_first), weights=weights)  # noqa: B023
    unbatched = kind(8, 2, dtype=torch.float64)
    compare(lambda x: unbatched(x, x, x, key_padding_mask=padding[1])[0], randoms((SEQ, 8)), 0)


@pytest.mark.parametrize("kind", [nn.MultiheadAttention, cpattn.MultiheadAttention])
def test_multihead_attention(ranks, kind):
    ranks(2).run(check_multihead, kind)


def check_encoder():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, dtype=torch.float64)
    encoder, (x,) = nn.TransformerEncoder(layer, 2), randoms((2, SEQ, 8))

    def causally(x):
        return encoder(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype))

    compare(causally, [x], 1, weights=list(encoder.parameters()))

    padding = torch.arange(SEQ) >= torch.tensor([[SEQ], [9]])
    want = [encoder(x, src_key_padding_mask=each) for each in (None, padding)]
    sharding = cpattn.ContextParallel().sharding(SEQ)
    encoder.eval()
    with torch.no_grad(), cpattn.context_parallel(sharding):  # here torch would take its fused path
        for each, expected in zip((None, padding), want, strict=True):
            assert_equal(encoder(sharding.shard(x, 1), src_key_padding_mask=each), sharding.shard(expected, 1))


def test_an_encoder_in_training_and_evaluation(ranks):
    ranks(2).run(check_encoder)


def check_varlen():
    cu, inputs = torch.tensor(BOUNDS, dtype=torch.int32), randoms(*[(SEQ, 2, 4)] * 3)
    for window, narrowing, narrowed in (((-1, -1), None, -1), ((-1, 0), Mask(window=(2, 2)), 2), ((3, 1), None, 3)):

        def call(q, k, v, window=window):
            wanted = varlen.AuxRequest(lse=True)
            out, lse = varlen_attn(q, k, v, cu, cu, 11, 11, return_aux=wanted, scale=0.3, window_size=window)
            return out, lse.T

        def want(*inputs, window=(narrowed, window[1])):
            visible = by_documents(BOUNDS) & by_window(SEQ, *window)
            return tuple(x.transpose(0, 1) for x in plain_attention(*(x.transpose(0, 1) for x in inputs), visible, 0.3))

        compare(call, inputs, 0, want, narrowing)


def test_varlen_attn(ranks):
    ranks(2).run(check_varlen)


def check_flex():
    document = torch.tensor([[0] * 4 + [1] * 19, [0] * 15 + [1] * 8])
    visible = ((document[:, :, None] == document[:, None]).tril())[:, None]
    inputs = randoms((2, 4, SEQ, 4), (2, 2, SEQ, 4), (2, 2, SEQ, 4))

    def is_visible(b, h, q, kv):
        return (document[b, q] == document[b, kv]) & (kv <= q)

    blocks = create_block_mask(is_visible, 2, None, SEQ, SEQ, "cpu", BLOCK_SIZE=4)
    own = flex_attention(*inputs, block_mask=blocks, enable_gqa=True)  # on a CPU it has no backward
    assert_equal(own, plain_attention(*inputs, visible)[0])

    def call(q, k, v):
        out, aux = flex_attention(q, k, v, None, blocks, 0.3, True, return_aux=flex.AuxRequest(lse=True))
        return out, aux.lse

    compare(call, inputs, 2, partial(plain_attention, visible=visible, scale=0.3))
    narrowed = partial(plain_attention, visible=visible & by_window(SEQ, 3, 0), scale=0.3)
    compare(call, inputs, 2, narrowed, Mask(window=(3, 0)))
    both = flex.and_masks(lambda b, h, q, kv: kv <= q, flex.or_masks(lambda b, h, q, kv: q - kv <= 3))
    blocks = create_block_mask(both, None, None, SEQ, SEQ, "cpu", BLOCK_SIZE=4)
    compare(call, inputs, 2, partial(plain_attention, visible=by_window(SEQ, 3, 0), scale=0.3))
    compare(partial(flex_attention, enable_gqa=True), inputs, 2, partial(sdpa, enable_gqa=True))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(ranks):
    ranks(2).run(check_flex)


def test_a_block_mask_is_read_again_only_when_it_has_changed(monkeypatch):
    state = {"shift": 0, "last": torch.tensor([7])}
    blocks = create_block_mask(
        lambda b, h, q, kv: (kv <= q + state["shift"]) & (kv <= state["last"][0]), None, None, 8, 8, "cpu"
    )
    reader, reads = block_masks._Reader, []
    monkeypatch.setattr(block_masks, "_Reader", lambda given: reads.append(1) or reader(given))

    def pairs():
        return [int(dense_mask(Mask.from_block_mask(blocks), 8, 8).sum()) for _ in range(3)][-1], len(reads)

    assert pairs() == (36, 1)
    state["last"].data[0] = 0
    assert pairs() == (8, 2)
    state["shift"] = -1
    assert pairs() == (7, 3)
    with torch.inference_mode():
        state["last"] = torch.tensor([1])
        assert pairs() == (13, 4)
        state["last"][0] = 2
        assert pairs() == (18, 5)
    blocks.kv_num_blocks.zero_()
    assert pairs() == (0, 6)


@pytest.mark.parametrize("seed", range(60))
def test_a_narrowed_mask_shows_what_both_show(seed):
    rng = random.Random(seed)
    narrowing = cases.random_mask(rng, 20, None)
    cu = rng.choice([None, torch.tensor([0, rng.randint(0, 20), 20])])
    call = masks.CallMask(rng.random() < 0.5, rng.randint(-1, 4), rng.randint(-1, 4), rng.choice([0, 0, 3]), cu, cu)
    want = dense_mask(masks.narrowed(call, None, 20), 20, 20) & dense_mask(narrowing, 20, 20)
    assert torch.equal(dense_mask(masks.narrowed(call, narrowing, 20), 20, 20).expand_as(want), want)
    encoded = torch.ops.cpattn.narrow_mask(narrowing._tensor, 20, *call)
    assert cpattn.utils.encoding.decode(Mask, encoded) == masks.narrowed(call, narrowing, 20)


def check_refusals():
    sharding = cpattn.ContextParallel().sharding(16)
    x, other, rows = randoms((1, 2, 8, 4), (1, 2, 5, 4), (8, 2, 4))
    own, whole = torch.tensor([0, 8]), torch.tensor([0, 16])
    module = nn.MultiheadAttention(4, 2, dtype=torch.float64)
    with_key = nn.MultiheadAttention(4, 2, add_bias_kv=True, dtype=torch.float64)
    local_blocks = create_block_mask(lambda b, h, q, kv: kv <= q, None, None, 8, 8, "cpu")
    by_row = create_block_mask(lambda b, h, q, kv: kv <= q + b, None, None, 16, 16, "cpu")
    refused = {
        "5 queries and 5 keys.*holds 8 of 16.*leave_unsharded": lambda: sdpa(other, other, other),
        "8 queries and 5 keys.*leave_unsharded": lambda: sdpa(x, other, other),
        "attn_mask is for 8 queries and 8 keys.*is_causal": lambda: sdpa(x, x, x, torch.ones(8, 8) > 0),
        "enable_gqa=True": lambda: sdpa(x.repeat(1, 2, 1, 1), x, x),
        "key_padding_mask is for 1 queries and 8 keys": lambda: module(rows, rows, rows, torch.zeros(2, 8) > 0),
        "weights are never built": lambda: torch.mean(module(rows, rows, rows)[1]),
        "never built": lambda: module(rows, rows, rows)[1][0],
        "hides the key": lambda: with_key(rows, rows, rows, None, False, torch.zeros(8, 8), is_causal=True),
        "cu_seqlens ends at 8.*whole sequence has 16": lambda: varlen_attn(rows, rows, rows, own, own, 8, 8),
        "missing 2 required": lambda: varlen_attn(rows, rows, rows, whole, whole),
        "make it with B=2": lambda: flex_attention(*[x.repeat(2, 1, 1, 1)] * 3, block_mask=by_row),
        "unexpected keyword argument 'causal'": lambda: varlen_attn(
            rows, rows, rows, whole, whole, 16, 16, causal=True
        ),
        "does not take score_mod": lambda: flex_attention(x, x, x, lambda score, *_: score * 2),
        "only lse": lambda: flex_attention(x, x, x, return_aux=flex.AuxRequest(max_scores=True)),
        "block_mask is for 8 queries": lambda: flex_attention(x, x, x, block_mask=local_blocks),
        "takes no mask": lambda: cpattn.context_parallel(None, Mask()),
        "must be a Sharding": lambda: cpattn.context_parallel(cpattn.ContextParallel()).__enter__(),
        "past the 16 tokens": lambda: cpattn.context_parallel(sharding, Mask(cu_seqlens=[0, 20])).__enter__(),
        "has no forward": lambda: cpattn.leave_unsharded(nn.ModuleList()),
    }
    with cpattn.context_parallel(sharding):
        for words, call in refused.items():
            with pytest.raises((ValueError, TypeError), match=words):
                call()
        assert sdpa(x, x, x).view(2, 8, 4).isfinite().all()  # the group is still in step
    packed = cpattn.ContextParallel().sharding(16, mask=Mask(cu_seqlens=[0, 5, 16]))
    with cpattn.context_parallel(packed), pytest.warns(UserWarning, match="Pass context_parallel that mask"):
        sdpa(x, x, x)


def test_what_cannot_be_honoured_is_refused(ranks):
    ranks(2).run(check_refusals)
