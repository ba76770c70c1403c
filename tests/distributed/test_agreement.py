"""Ranks that disagree, die or never come: a prompt error on every other rank, with names."""

import os
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cpattn
from cpattn import ContextParallel, Layout, Mask, attention
from cpattn.distributed import comm
from support import cases, nccl_rules

USUAL = {"length": 12, "layout": "zigzag", "dtype": torch.float32, "shape": (1, 4, 2, 8), "strategy": "p2p", "seed": 0}
ODD = [
    (r"seq_len.*\[12, 12\] on ranks \[0, 2\], \[15, 15\] on rank 1", {"length": 15}),
    ("the layout", {"layout": "contiguous"}),
    (r"causal: False on ranks \[0, 2\], True on rank 1", {"mask": Mask(causal=True)}),
    (r"window: None .* \[3, 0\] on rank 1", {"mask": Mask(window=(3, 0))}),
    (r"cu_seqlens: .*\[0, 1, 2, 3, 4, 5\] and 7 more", {"mask": Mask(cu_seqlens=list(range(13)))}),
    ("dtype: .*float64 on rank 1", {"dtype": torch.float64}),
    ("batch size", {"shape": (2, 4, 2, 8)}),
    (" heads: 4 .* 8 on rank 1", {"shape": (1, 8, 2, 8)}),
    ("kv_heads", {"shape": (1, 4, 4, 8)}),
    ("head dim", {"shape": (1, 4, 2, 16)}),
    ("strategy: p2p .* a2a on rank 1", {"strategy": "a2a"}),
    ("the batch that they sharded: .* on rank 1", {"seed": 1}),
    ("scale", {"scale": 0.5}),
    ("softcap", {"softcap": 5.0}),
    ("dropout_p", {"dropout_p": 0.1}),
    ("sinks", {"sinks": torch.zeros(4)}),
    ("alibi_slopes", {"alibi_slopes": torch.ones(4)}),
    ("bias", {"bias": torch.zeros(12)}),
    ("visible", {"visible": torch.ones(12).bool()}),
    ("return_lse", {"return_lse": True}),
    ("return_max_logit", {"return_max_logit": True}),
    ("fp8", {"fp8": True}),
]


def call(length, layout, dtype, shape, strategy, seed, fp8=False, group=None, **options):
    sharding = ContextParallel(group, strategy).sharding(length, layout=layout)
    sharding.shard_batch(torch.randperm(length, generator=torch.Generator().manual_seed(seed)))
    batch, heads, kv_heads, dim = shape
    q, k = (torch.ones(batch, len(sharding.positions), n, dim, dtype=dtype) for n in (heads, kv_heads))
    with cpattn.fp8_autocast(fp8):
        return attention(q.requires_grad_(), k, k, sharding=sharding, **options), sharding


def disagree():
    for message, change in ODD:
        with pytest.raises(ValueError, match=f"the ranks disagree.*{message}"):
            call(**USUAL | (change if dist.get_rank() == 1 else {}))
    assert not nccl_rules.payload(nccl_rules.CALLS)
    out, sharding = call(**USUAL)  # the group lives on
    with pytest.raises(ValueError, match=r"operation: attention's backward on rank 0, attention on ranks \[1, 2\]\."):
        call(**USUAL) if dist.get_rank() else out.sum().backward()
    with pytest.raises(ValueError, match="the other axes"):
        sharding.unshard(torch.ones(4, 1 + dist.get_rank()), 0)


def test_every_rank_names_the_field_and_the_ranks(ranks):
    ranks(3).run(disagree)


def disagree_on_a_grid():
    usual = USUAL | {"strategy": "a2a+p2p", "group": cases.grid(2)}
    with pytest.raises(ValueError, match=r"softcap: None on ranks \[0, 1, 2\], 2.0 on rank 3"):
        call(**usual, softcap=2.0 if dist.get_rank() == 3 else None)


def test_a_disagreement_reaches_all_ranks_of_two_groups(ranks):
    ranks(4).run(disagree_on_a_grid)


def shard_more_than_the_peer():
    sharding, x = ContextParallel().sharding(8), torch.ones(4, 1, 8)
    sharding.shard(torch.randn(8) + dist.get_rank(), 0)
    attention(x, x, x, None, sharding)
    if dist.get_rank():
        sharding.shard(torch.arange(8), 0)
    return attention(x, x, x, None, sharding).shape


def test_what_is_harmless_is_no_disagreement(ranks):
    assert ranks(2).run(shard_more_than_the_peer) == [(4, 1, 8)] * 2


def checks_under_nccls_rule(switch):
    group, counts = dist.new_group(), []
    with (
        mock.patch.object(comm, "_costs_a_sync", lambda device: True),
        mock.patch.object(comm, "CHECKED_CALLS", 2),
        mock.patch.dict(os.environ, CPATTN_CHECK_ALL_CALLS=switch),
    ):
        for _ in range(4):
            before = len(nccl_rules.CALLS)
            call(**USUAL, group=group)  # each through a new ContextParallel
            counts.append(sum(each.kind == "poll" for each in nccl_rules.CALLS[before:]))
    return counts


def test_where_a_check_costs_a_sync_only_the_first_calls_have_it(ranks):
    assert ranks(2).run(checks_under_nccls_rule, "0") == [[2, 1, 0, 0]] * 2  # the first also introduces the ranks
    assert ranks(2).run(checks_under_nccls_rule, "1") == [[2, 1, 1, 1]] * 2


def miss_a_rank(calls_before, strategy):
    group, x = dist.new_group([1, 2, 3]), torch.ones(4, 1, 8)
    if dist.get_rank():
        for _ in range(calls_before):
            attention(x, x, x, None, ContextParallel(group, strategy).sharding(12))
        sharding = ContextParallel(group, strategy, timeout=1.5).sharding(12)
        dist.barrier(group)
    if dist.get_rank() in (1, 3):
        for message in ("^rank 2 died or never reached this call", "unusable since rank 2"):
            with pytest.raises(RuntimeError, match=message):
                attention(x, x, x, None, sharding)
    dist.barrier()


@pytest.mark.parametrize("calls_before, strategy", [(0, "p2p"), (2, "a2a")])
@pytest.mark.slow
def test_a_rank_that_never_arrives_is_named(ranks, calls_before, strategy):
    ranks(4).run(miss_a_rank, calls_before, strategy, replay=False)


def stall_midway(strategy):
    group, x = dist.new_group(), torch.ones(4, 2, 8)
    attention(x, x, x, None, ContextParallel(group, strategy).sharding(8))  # a first call may be slow
    sharding = ContextParallel(group, strategy, timeout=1).sharding(8)
    dist.barrier()
    with (
        mock.patch("cpattn.strategies.build.for_groups", side_effect=MemoryError)
        if dist.get_rank()
        else mock.MagicMock()
    ):
        for message in (r"^[\w ]+ between rank 0 and rank 1 failed", "unusable"):
            with pytest.raises((RuntimeError, MemoryError), match=None if dist.get_rank() else message):
                attention(x, x, x, None, sharding)
    dist.barrier()
    time.sleep(0.1)


@pytest.mark.parametrize("strategy", ["p2p", "all_gather", "a2a"])
@pytest.mark.slow
def test_a_rank_that_stops_within_a_call_ends_it_for_its_peers(ranks, strategy):
    ranks(2).run(stall_midway, strategy, replay=False)


def outlive_a_peer():
    sharding, x = ContextParallel(timeout=5).sharding(12), torch.ones(4, 1, 8)
    attention(x, x, x, None, ContextParallel().sharding(12))
    dist.barrier()
    if dist.get_rank() == 1:
        return threading.Timer(0.5, os._exit, [1]).start()
    with pytest.raises(RuntimeError, match=r"^rank 1 died"):
        attention(x, x, x, None, sharding)


def test_a_dead_rank_is_named(ranks):
    ranks(3).run(outlive_a_peer, replay=False)
    ranks(3).close()


@pytest.mark.parametrize(
    "message, make",
    [
        ("134,217,729 tokens", lambda: ContextParallel().sharding(2**27 + 1)),
        ("134,217,729 tokens", lambda: attention(*[torch.ones(1, 1, 1).expand(2**27 + 1, 1, 1)] * 3)),
        ("1,048,577 documents", lambda: Mask(cu_seqlens=torch.arange(2**20 + 2))),
        ("4,097 ranks", lambda: Layout.zigzag(8, 4097)),
    ],
)
def test_limits(message, make):
    with pytest.raises(ValueError, match=f"{message}, past cpattn's limit"):
        make()
