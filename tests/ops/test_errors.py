"""Bad input gets an error that names the argument, before anything is sent."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from cpattn import ContextParallel, Layout, Mask, attention
from cpattn_kernels.backends.cpu import Cpu
from support import cases, nccl_rules
from support.nccl_rules import Call

X = torch.zeros(1, 8, 4, 8)
ALONE = ContextParallel().sharding(8)

BAD = [
    ("window", lambda: Mask(window=128)),
    ("window", lambda: Mask(window=(-2, 0))),
    ("window", lambda: Mask(window=(1.5, 0))),
    ("causal", lambda: Mask(causal="no")),
    ("cu_seqlens must start at 0", lambda: Mask(cu_seqlens=[3, 8])),
    ("cu_seqlens must start at 0", lambda: Mask(cu_seqlens=[])),
    ("cu_seqlens must not decrease", lambda: Mask(cu_seqlens=[0, 5, 3])),
    ("cu_seqlens must hold integers", lambda: Mask(cu_seqlens=torch.tensor([0.0, 8.0]))),
    ("cu_seqlens must have 1 dim", lambda: Mask(cu_seqlens=[[0, 8]])),
    ("cu_seqlens_kv", lambda: Mask(cu_seqlens_kv=[0, 8])),
    ("cu_seqlens_kv", lambda: Mask(cu_seqlens=[0, 4, 8], cu_seqlens_kv=[0, 8])),
    ("cu_seqlens ends at 9", lambda: attention(X, X, X, Mask(cu_seqlens=[0, 9]))),
    ("cu_seqlens ends at 9", lambda: ContextParallel().sharding(8, mask=Mask(cu_seqlens=[0, 9]))),
    ("documents must be a list", lambda: Mask(documents=[0, 3, 8])),
    ("documents must be .* without overlap", lambda: Mask(documents=[(0, 5), (4, 8)])),
    ("pass one of them", lambda: Mask(documents=[(0, 8)], cu_seqlens=[0, 8])),
    ("documents_kv needs", lambda: Mask(documents=[[(0, 8)], []], documents_kv=[[], [(0, 8)]])),
    ("for 2 batch rows", lambda: attention(X, X, X, Mask(documents=[[(0, 8)], [(0, 4)]]))),
    ("prefix is an exception", lambda: Mask(prefix=3)),
    ("prefix must be one", lambda: Mask(causal=True, prefix=[1, 2], cu_seqlens=[0, 8])),
    ("chunk", lambda: Mask(chunk=0)),
    ("bands must not overlap", lambda: Mask(bands=[(0, 8, 0, 8, -2, 0), (0, 8, 0, 1)])),
    ("bands must be a list", lambda: Mask(bands=[(0, 8, 0)])),
    ("bands reach past", lambda: attention(X, X, X, Mask(bands=[(0, 9, 0, 8)]))),
    ("softcap", lambda: attention(X, X, X, softcap=0)),
    ("dropout_p", lambda: attention(X, X, X, dropout_p=1)),
    ("seed", lambda: attention(X, X, X, dropout_p=0.1, seed=0.5)),
    ("sinks must be", lambda: attention(X, X, X, sinks=torch.zeros(3))),
    ("alibi_slopes must be", lambda: attention(X, X, X, alibi_slopes=torch.zeros(3))),
    ("alibi_slopes get no gradient", lambda: attention(X, X, X, alibi_slopes=torch.zeros(4, requires_grad=True))),
    ("bias must broadcast", lambda: attention(X, X, X, bias=torch.zeros(7, 8))),
    ("bias has 7 keys", lambda: attention(X, X, X, bias=torch.zeros(8, 7))),
    ("bias has dtype", lambda: attention(X, X, X, bias=torch.zeros(8, 8).bool())),
    ("visible has dtype", lambda: attention(X, X, X, visible=torch.zeros(8, 8))),
    ("q has shape", lambda: attention(X[0, 0], X, X)),
    ("k has shape", lambda: attention(X, X[0], X)),
    ("v must be a Tensor", lambda: attention(X, X, None)),
    ("q has dtype", lambda: attention(X.long(), X, X)),
    ("one dtype", lambda: attention(X, X.half(), X)),
    ("k is on meta", lambda: attention(X, X.to("meta"), X)),
    ("4 heads.* 3 heads", lambda: attention(X, X[:, :, :3], X[:, :, :3])),
    ("k and v may differ", lambda: attention(X, X, X[:, :7])),
    ("head dim", lambda: attention(X, X[..., :4], X)),
    ("batch size", lambda: attention(torch.cat([X, X]), X, X)),
    ("mask must be a Mask", lambda: attention(X, X, X, torch.ones(8, 8).bool())),
    ("scale", lambda: attention(X, X, X, scale=float("nan"))),
    ("backend='fast' is unknown", lambda: attention(X, X, X, backend="fast")),
    ("backend='torch_flash' cannot.*GPU", lambda: attention(X, X, X, backend="torch_flash")),
    ("sharding must be a Sharding", lambda: attention(X, X, X, None, ContextParallel())),
    ("kv_sharding needs sharding", lambda: attention(X, X, X, kv_sharding=ALONE)),
    (
        "same ContextParallel",
        lambda: attention(X, X, X, None, ALONE, kv_sharding=ContextParallel(None, "a2a").sharding(8)),
    ),
    ("k has 7 tokens.*kv_sharding", lambda: attention(X, X[:, :7], X[:, :7], None, ALONE)),
    ("strategy", lambda: ContextParallel(strategy="ring")),
    ("a2a_size", lambda: ContextParallel(strategy="a2a+p2p")),
    ("a2a_size", lambda: ContextParallel(strategy="p2p", a2a_size=1)),
    ("a2a_size=2 must divide", lambda: ContextParallel(strategy="a2a+p2p", a2a_size=2)),
    ("timeout", lambda: ContextParallel(timeout=0)),
    ("group", lambda: ContextParallel("p2p")),
    ("seq_len", lambda: ContextParallel().sharding(-1)),
    ("layout must be", lambda: ContextParallel().sharding(8, layout="striped")),
    ("layout is for 8 tokens on 2", lambda: ContextParallel().sharding(8, layout=Layout.zigzag(8, 2))),
    ("pass mask=", lambda: ContextParallel().sharding(8, layout="balanced")),
    ("ranks", lambda: Layout.contiguous(8, 0)),
    ("rank must be below", lambda: Layout.contiguous(8, 2).positions(2)),
    ("dim=2", lambda: ALONE.shard(X, 2)),
    ("dim=7", lambda: ALONE.unshard(X, 7)),
    ("grad", lambda: ALONE.unshard(X, 1, grad="mean")),
    ("labels", lambda: ALONE.shard_batch(torch.arange(8), torch.arange(7))),
]


@pytest.mark.parametrize("message, call", BAD, ids=[message for message, _ in BAD])
def test_bad_input(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def refuse_on_every_rank(strategy):
    sharding, half = cases.context(strategy).sharding(8), X[:, :4]
    for message, arguments in (
        ("q has 8 tokens.* 4 of 8", (X, X, X, None)),
        ("cu_seqlens ends at 9", (half, half, half, Mask(cu_seqlens=[0, 9]))),
        ("heads", (half, half[:, :, :3], half[:, :, :3], None)),
    ):
        with pytest.raises(ValueError, match=message):
            attention(*arguments, sharding)
    with pytest.raises(ValueError, match="share only this rank"):
        ContextParallel([dist.group.WORLD, dist.group.WORLD], "a2a+p2p")


@pytest.mark.parametrize("strategy", cases.STRATEGIES)
def test_nothing_is_sent_before_the_error_and_the_group_lives_on(ranks, strategy):
    ranks(2).run(refuse_on_every_rank, strategy)
    assert not any(ranks(2).logs)
    ranks(2).run(cases.check, cases.Case(), strategy)


def retry_after_a_failure():
    sharding = ContextParallel(dist.new_group(), "p2p").sharding(16)
    with mock.patch.object(Cpu, "forward", side_effect=torch.OutOfMemoryError), pytest.raises(torch.OutOfMemoryError):
        attention(X, X, X, None, sharding)
    with pytest.raises(RuntimeError, match=r"unusable.*OutOfMemoryError"):
        attention(X, X, X, None, sharding)


def test_a_call_that_ends_with_transfers_in_flight_retires_the_group(ranks):
    ranks(2).run(retry_after_a_failure, replay=False)
    ranks(2).close()


def send(peer, size=4):
    return Call("p2p", (), [(peer, size)], [], waited=True)


def receive(peer, size=4):
    return Call("p2p", (), [], [(peer, size)], waited=True)


def test_the_replay_catches_what_gloo_forgives():
    nccl_rules.replay([[send(1), receive(1)], [receive(0), send(0)]])
    with pytest.raises(AssertionError, match="deadlock"):
        nccl_rules.replay([[send(1), receive(1)], [send(0), receive(0)]])
    with pytest.raises(AssertionError, match="expects 8"):
        nccl_rules.replay([[send(1)], [receive(0, 8)]])
