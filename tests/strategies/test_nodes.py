"""Relays between nodes, exchanges beside the ring, and plans made ahead, on real ranks."""

import inspect
import io
import multiprocessing
import os
import pickle
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cpattn
from cpattn import ContextParallel, Layout, Mask
from cpattn.planning import call_plan
from cpattn.planning.hardware import machine, rates, topology
from cpattn.planning.needs import Needs
from cpattn.planning.p2p.uneven import rounds
from cpattn.reference import dense_mask
from support import cases, nccl_rules
from support.cases import Case

CAUSAL = Mask(causal=True)
PACKED = Mask(causal=True, cu_seqlens=[0, 9, 150, 160, 230, 256])
TWO_NODES = (0, 0, 0, 0, 1, 1, 1, 1)


def check_on_nodes(nodes, case, strategy="p2p", is_ring=False, **groups):
    cpattn.clear_caches()
    with (
        cases.on_nodes(nodes, round_pairs=1, stage_rows=1),
        mock.patch.multiple(rounds, _BUSY_SENDER=0.2, _BUSY_RECEIVER=0.2),
        mock.patch.object(Needs, "is_fine_grained", is_ring),
    ):
        cases.check(case, strategy, **groups)
    cpattn.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize(
    "nodes, mask, layout, is_ring",
    [
        (TWO_NODES, CAUSAL, "zigzag", False),
        (TWO_NODES, PACKED, "balanced", False),
        ((0, 0, 0, 1, 2, 2, 1, 0), PACKED, "zigzag", True),
        ((0, 0, 0, 1, 1, 2, 2, 2), CAUSAL, "contiguous", False),
        ((0, 0, 0, 0, 1, 1, 2, 2), Mask(bands=[(0, 256, 0, 30, -256, 256)]), "contiguous", False),
    ],
)
def test_a_row_crosses_to_a_node_once_and_its_gradient_back(ranks, nodes, mask, layout, is_ring):
    case = Case(256, mask, layout=layout, batch=1, kv_heads=2, dim=8)
    ranks(8).run(check_on_nodes, nodes, case, is_ring=is_ring)
    crossed = 0
    for rank, log in enumerate(ranks(8).logs):
        sends = (each for call in nccl_rules.payload(log) if call.kind != "all_gather" for each in call.sends)
        crossed += sum(size for peer, size in sends if nodes[peer] != nodes[rank])
    split, dense, rows = cpattn.sequence.layout.by_name(layout, 256, 8, mask), dense_mask(mask, 256, 256)[0, 0], 0
    for node in set(nodes):
        own = torch.cat([split.positions(rank) for rank in range(8) if nodes[rank] == node])
        rows += int(dense[own].any(0).index_fill(0, own, False).sum())
    assert crossed == 3 * rows * 2 * 2 * 8 * 8  # twice out and once back, as k and v of 2 heads of 8 in fp64


def relay_in_triton(device):
    case = Case(64, CAUSAL, dim=16, dtype=torch.float16, batch=1, device=device, backend="tiled")
    check_on_nodes((0, 0, 1, 1), case)


@pytest.mark.long
def test_relays_sum_with_the_fused_kernel(with_triton):
    with_triton(4, relay_in_triton)


@pytest.mark.parametrize("two_groups", [False, True])
def test_the_exchange_of_heads_runs_beside_the_ring(ranks, two_groups):
    """The pool's replay also checks that two groups are never busy at once."""
    case = Case(64, CAUSAL, heads=8, kv_heads=4)
    ranks(4).run(check_on_nodes, None, case, "a2a+p2p", two_groups=two_groups)
    kinds = [call.kind for call in nccl_rules.payload(ranks(4).logs[0])]
    assert kinds.index("p2p") == 4  # the queries, and the keys with their values, of both stages come first


def sent_with_and_without_keeping(way):
    x, sent = torch.randn(1, 16, 4, 8, dtype=torch.float64, requires_grad=True), []
    for keep in (False, True):
        sharding = ContextParallel(None, "a2a", keep_exchanged=keep).sharding(32)

        def attend(x, sharding=sharding):
            return cpattn.attention(x, x, x, CAUSAL, sharding)

        run = torch.compile(attend, fullgraph=True, backend="aot_eager") if way == "compiled" else attend
        out = run(x)
        nccl_rules.CALLS.clear()
        (grad,) = torch.autograd.grad(out.sum(), x)
        sent.append((nccl_rules.bytes_sent(nccl_rules.CALLS, dist.get_rank()) // (x.nbytes // 2), grad))
    assert [tensors for tensors, _ in sent] == [8, 4] and torch.equal(sent[0][1], sent[1][1])


@pytest.mark.parametrize("way", ["eager", pytest.param("compiled", marks=pytest.mark.slow)])
def test_keep_exchanged_spares_backward_four_tensors(ranks, way):
    ranks(2).run(sent_with_and_without_keeping, way)
    with pytest.raises(ValueError, match="exchanges no heads"):
        ContextParallel(None, "p2p", keep_exchanged=True)


def planned_in_a_worker(cp, pipe):
    sharding = cp.sharding(256, mask=PACKED)
    cp.plan_ahead(sharding, PACKED, heads=4, kv_heads=2, dim=8, dtype=torch.float64, device="cpu")
    pipe.send_bytes(pickle.dumps(sharding))


def use_a_plan_made_ahead():
    cp, (ours, theirs) = ContextParallel(), multiprocessing.Pipe()
    cpattn.clear_caches()
    worker = multiprocessing.get_context("fork").Process(target=planned_in_a_worker, args=(cp, theirs))
    worker.start()
    pickled = ours.recv_bytes()
    worker.join()
    sharding, x = pickle.loads(pickled), torch.randn(256, 4, 8, generator=torch.Generator().manual_seed(0)).double()
    q = sharding.shard(x, 0)
    with mock.patch.object(call_plan, "_make", side_effect=AssertionError("planned again")):
        out = cpattn.attention(q, q[:, :2], q[:, 2:], PACKED, sharding)
    torch.testing.assert_close(out, sharding.shard(cpattn.reference_attention(x, x[:, :2], x[:, 2:], PACKED), 0))
    cpattn.clear_caches()
    with mock.patch.object(call_plan, "_planner_version", lambda: 0):
        kept = pickle.loads(pickled)
    assert kept.layout == sharding.layout and not call_plan._MADE_AHEAD


def test_a_plan_comes_with_its_sharding_from_a_worker(ranks):
    ranks(4).run(use_a_plan_made_ahead)


def layout_under_torchrun():
    with mock.patch.dict(os.environ, GROUP_WORLD_SIZE="2"):
        subgroup, _ = dist.new_subgroups_by_enumeration([[0, 2, 3], [1]])
        return [ContextParallel(group).sharding(256, mask=PACKED).layout for group in (None, subgroup)]


def test_layouts_take_the_nodes_from_torchrun(ranks):
    whole, part = ranks(4).run(layout_under_torchrun)[0]
    assert whole == Layout.balanced(256, 4, PACKED, nodes=[0, 0, 1, 1])
    assert part == Layout.balanced(256, 3, PACKED, nodes=[0, 1, 1])
    assert not nccl_rules.payload(ranks(4).logs[0])


def machine_with_unlike_files(folder):
    with mock.patch.dict(os.environ, CPATTN_CACHE_DIR=f"{folder}/{dist.get_rank()}"):
        if dist.get_rank():
            rates.save("cpu", rates.Rates(node_bandwidth=1000 * dist.get_rank(), node_latency=5000))
        group = dist.new_group()
        return cpattn.distributed.comm.Group.named(group.group_name, None).meet(torch.device("cpu")).machine


def test_all_ranks_take_the_same_rates(ranks, tmp_path, monkeypatch):
    want = replace(machine.MACHINES["cpu"], node_bandwidth=2000, latency=5e-6, ranks_per_node=1)
    assert ranks(4).run(machine_with_unlike_files, str(tmp_path)) == [want] * 4
    monkeypatch.setenv("CPATTN_CACHE_DIR", str(tmp_path))
    for text, cause in (('{"flops": "many"}', "whole numbers"), ("[1]", "the keys flops"), ('{"a": 1}', "the keys")):
        rates.path("cpu").write_text(text)
        with pytest.warns(UserWarning, match=f"{cause}.*run cpattn tune"):
            assert topology.this_node("cpu").rates == rates.Rates()


@pytest.mark.parametrize("strategy", ["p2p", "all_gather", "a2a"])
def test_the_version_of_a_pickled_plan_covers_every_class_in_it(strategy):
    files = set()

    class Noting(pickle.Pickler):
        def reducer_override(self, value):
            kinds = [kind for kind in type(value).__mro__ if kind.__module__.startswith("cpattn")]
            files.update(Path(inspect.getfile(kind)) for kind in kinds)
            return NotImplemented

    layout = cpattn.Layout.zigzag(256, 4, PACKED)
    sizes = {"batch": 1, "heads": 4, "kv_heads": 2, "qk_dim": 8, "v_dim": 8, "element_size": 2}
    problem = call_plan.Problem(mask=PACKED, layout=layout, kv_layout=layout, device_type="cpu", **sizes)
    request = call_plan.PlanRequest(problem, strategy, None, 1, machine.Cluster((0, 0, 1, 1), machine.MACHINES["cpu"]))
    Noting(io.BytesIO()).dump({request: call_plan.plan_call(request)})
    assert len(files) > 5 and files <= set(call_plan._source_files())
