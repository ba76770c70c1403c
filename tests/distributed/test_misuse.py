"""State that reaches the wrong rank, and calls that pair up wrongly: refused, and the group goes on."""

import pickle
import tempfile
from contextlib import suppress
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

from cpattn import ContextParallel, DotProductAttention, Mask, MultiheadAttention, attention, reference_attention
from cpattn.distributed import comm

CAUSAL = Mask(causal=True)


def whole(length, seed=0):
    return torch.randn(length, 2, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def assert_works(sharding):
    x = whole(sharding.layout.seq_len)
    part = sharding.shard(x, 0)
    want = sharding.shard(reference_attention(x, x, x, CAUSAL), 0)
    torch.testing.assert_close(attention(part, part, part, CAUSAL, sharding), want, rtol=0, atol=1e-10)


def test_a_launched_process_without_a_group_is_warned(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(RuntimeWarning, match="init_process_group") as caught:
        assert ContextParallel().size == 1
    assert caught[0].filename == __file__


def use_rank_zeros(length):
    own = ContextParallel().sharding(length, layout="contiguous")
    sent = [own, ContextParallel()]
    dist.broadcast_object_list(sent)
    for sharding in (sent[0], sent[1].sharding(length)):
        with pytest.raises(ValueError, match=r"another's on rank 1\. Each rank makes its own"):
            assert_works(sharding)
        with pytest.raises(ValueError, match="another's on rank 1"):
            sharding.unshard(sharding.positions, 0)
    with (
        mock.patch.object(comm, "_costs_a_sync", lambda device: True),
        mock.patch.object(comm, "CHECKED_CALLS", 0),
        pytest.raises(ValueError, match="made on another rank"),
    ):
        dist.broadcast_object_list(theirs := [own], src=1)
        assert_works(sent[0] if dist.get_rank() else theirs[0])
    assert_works(pickle.loads(pickle.dumps(own)))


@pytest.mark.parametrize("length", [12, 13])
def test_another_ranks_sharding_is_refused(ranks, length):
    ranks(2).run(use_rank_zeros, length)


def outlive_the_group(folder):
    rank, stale = dist.get_rank(), ContextParallel().sharding(12)
    assert_works(stale)
    dist.destroy_process_group()
    with pytest.raises(RuntimeError, match=r"was destroyed.*Make a new ContextParallel"):
        assert_works(stale)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=1 - rank)
    with pytest.raises(ValueError, match="has since been destroyed"):
        assert_works(stale)
    assert_works(ContextParallel().sharding(12))


@pytest.mark.slow
def test_a_sharding_does_not_outlive_its_group(ranks):
    with tempfile.TemporaryDirectory() as folder:
        ranks(2).run(outlive_the_group, folder, replay=False)
        ranks(2).close()


def backward_in_opposite_orders(way):
    sharding = ContextParallel().sharding(12)

    def attend(x):
        return attention(x, x, x, CAUSAL, sharding)

    layer = {
        "eager": attend,
        "checkpoint": partial(checkpoint, attend, use_reentrant=False),
        "compiled": torch.compile(attend, fullgraph=True, backend="aot_eager"),
        "unshard": partial(sharding.unshard, dim=0),
    }[way]

    def losses():
        return [layer(sharding.shard(whole(12, seed), 0).requires_grad_()).sum() for seed in (1, 2)]

    with pytest.raises(ValueError, match=r"which call's backward.*in the same order"):
        losses()[dist.get_rank()].backward()
    for loss in losses():
        loss.backward()


@pytest.mark.parametrize("way", ["eager", "checkpoint", "unshard", pytest.param("compiled", marks=pytest.mark.slow)])
def test_backward_must_pair_with_its_own_forward(ranks, way):
    ranks(2).run(backward_in_opposite_orders, way)


def go_on_after_an_error(kind):
    group, x = dist.new_group(), torch.ones(6, 2, 8)
    sharding = ContextParallel(group).sharding(12)
    bad_call = {
        "dtype": lambda: attention(x, x, x.int(), CAUSAL, sharding),
        "length": lambda: attention(x[1:], x, x, CAUSAL, sharding),
        "unshard": lambda: sharding.unshard(x[1:], 0),
        "shard": lambda: sharding.shard(x, 0),
        "shard_batch": lambda: sharding.shard_batch(torch.arange(5)),
        "sharding": lambda: ContextParallel(group).sharding(-1),
        "DotProductAttention": lambda: DotProductAttention(2, 8, cp_group=group)(x, x, x),
        "MultiheadAttention": lambda: MultiheadAttention(8, 2)(x, x[0], x, sharding=sharding),
    }[kind]
    with pytest.raises((TypeError, ValueError)):
        bad_call()
    assert_works(sharding)  # all ranks skipped it
    with suppress(TypeError, ValueError):
        if dist.get_rank() == 1:
            bad_call()
    with pytest.raises(ValueError, match="refused and then went on from: 0 on rank 0, 1 on rank 1"):
        assert_works(sharding) if dist.get_rank() else sharding.unshard(x, 0)
    for later in (sharding, sharding, ContextParallel(group, "a2a").sharding(12)):
        with pytest.raises(RuntimeError, match=r"fell out of step.*Restart"):
            assert_works(later)
    dist.destroy_process_group(group)


@pytest.mark.parametrize(
    "kind",
    ["dtype", "length", "unshard", "shard", "shard_batch", "sharding", "DotProductAttention", "MultiheadAttention"],
)
def test_ranks_that_are_out_of_step_never_compute_together(ranks, kind):
    ranks(2).run(go_on_after_an_error, kind)


def go_on_past_the_checked_calls():
    sharding, x = ContextParallel(dist.new_group(), timeout=2).sharding(12), torch.ones(6, 2, 8)
    assert_works(sharding)
    with mock.patch.object(comm, "_costs_a_sync", lambda device: True), mock.patch.object(comm, "CHECKED_CALLS", 0):
        for _ in range(2):
            with pytest.raises(TypeError):
                attention(x, x, x.int(), CAUSAL, sharding)
            assert_works(sharding)  # all ranks skipped it
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="failed"):  # it waits for keys in vain
                assert_works(sharding)
        else:
            with pytest.raises(TypeError):
                attention(x, x, x.int(), CAUSAL, sharding)
            with pytest.raises(ValueError, match="1 on rank 1, but not on all"):
                assert_works(sharding)
        with pytest.raises(RuntimeError, match="unusable"):
            assert_works(sharding)


@pytest.mark.slow
def test_nor_do_they_in_calls_that_nccl_leaves_unchecked(ranks):
    ranks(2).run(go_on_past_the_checked_calls, replay=False)
    ranks(2).close()


def refuse_one_batch():
    cp, tokens = ContextParallel(), torch.arange(12)
    sharding, keys, x = cp.sharding(12), cp.sharding(12), torch.ones(6, 2, 8)
    for cut_by in (sharding, keys, sharding):
        cut_by.shard_batch(tokens + dist.get_rank())
        for _ in range(2):  # trying again does not make the batch right
            with pytest.raises(ValueError, match="the batch that they sharded"):
                attention(x, x, x, None, sharding, kv_sharding=keys)
        cut_by.shard_batch(tokens)
        attention(x, x, x, None, sharding, kv_sharding=keys)
    assert_works(sharding)


def test_a_sharding_accepts_good_batches_after_a_bad_one(ranks):
    ranks(2).run(refuse_one_batch)


def reuse_jagged_offsets():
    x, offsets = whole(12), torch.tensor([0, 4, 12])
    sharding, kept = ContextParallel().sharding(12), []
    for middle in (4, 9):
        offsets[1] = middle
        kept.append(part := sharding.shard(torch.nested.nested_tensor_from_jagged(x, offsets), 1))
        got = sharding.unshard(attention(part, part, part, CAUSAL, sharding), 1).values()
        torch.testing.assert_close(got, reference_attention(x, x, x, Mask(causal=True, cu_seqlens=[0, middle, 12])))
    assert_works(pickle.loads(pickle.dumps(sharding)))


def test_jagged_offsets_may_change_in_place_and_the_sharding_still_pickles(ranks):
    ranks(2).run(reuse_jagged_offsets)


def pass_a_dtensor():
    sharding = ContextParallel().sharding(12, layout="contiguous")
    x = torch.ones(6, 2, 8)
    spread = DTensor.from_local(x, init_device_mesh("cpu", (2,)), [Shard(0)])
    for call in (
        lambda: attention(x, spread, x, None, sharding),
        lambda: attention(x, x, x, None, sharding, bias=spread),
        lambda: sharding.shard(spread, 0),
    ):
        with pytest.raises(TypeError, match=r"is a DTensor.*to_local"):
            call()
    assert_works(sharding)


def test_a_dtensor_is_refused_by_name(ranks):
    ranks(2).run(pass_a_dtensor)
