"""Balanced layouts, rounds of equal work, and the cost model's choices."""

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

import cpattn
from cpattn import Layout, Mask
from cpattn.cli.workload import packed_boundaries
from cpattn.planning import cost
from cpattn.planning.call_plan import PlanRequest, plan_call
from cpattn.planning.hardware.machine import MACHINES, Cluster, measured, of_nodes
from cpattn.planning.hardware.rates import Rates
from cpattn.planning.hardware.topology import NodeInfo, Nodes
from cpattn.planning.needs import needs_of
from cpattn.planning.p2p.choice import P2PProblem, schedule_of
from cpattn.planning.p2p.rank_plan import p2p_plan
from cpattn.planning.p2p.schedule import RECEIVED, SENT
from cpattn.planning.p2p.uneven.rounds import UnevenSchedule
from cpattn.planning.problem import Problem
from cpattn.reference import dense_mask
from cpattn.sequence.layout import by_name, runs_of
from support import cases, nccl_rules
from support.cases import Case

MASKS = [
    Mask(causal=True),
    Mask(window=(0, -1)),
    Mask(causal=True, window=(700, 0)),
    Mask(window=(900, 900)),
    Mask(cu_seqlens=[0, 100, 1500, 1600, 2048]),
    Mask(causal=True, cu_seqlens=[0, 30, 1000, 1200]),
    Mask(causal=True, window=(300, 0), cu_seqlens=packed_boundaries(2048, 100, 1.5, 0)),
]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("size", [2, 3, 8])
def test_balanced_evens_out_any_mask(mask, size):
    per_query, layout = dense_mask(mask, 2048, 2048).sum((0, 1, 3)), Layout.balanced(2048, size, mask)
    work = torch.stack([per_query[layout.positions(rank)].sum() for rank in range(size)]).double()
    assert work.max() <= 1.02 * work.mean()


def test_short_documents_stay_whole():
    boundaries = packed_boundaries(8 * 8192, 100, 0.5, 0)
    layout = Layout.balanced(8 * 8192, 8, Mask(causal=True, cu_seqlens=boundaries))
    owner = runs_of(layout).owner_of(np.arange(layout.seq_len))
    assert sum(len(set(owner[a:b])) > 1 for a, b in pairwise(boundaries)) < 2 * 8 < len(boundaries) / 30


def packed(size, seed, median=2048):
    mask = Mask(causal=True, cu_seqlens=packed_boundaries(size * 8192, median, 1.5, seed))
    nodes = tuple(rank // 8 for rank in range(size))
    layout = Layout.balanced(size * 8192, size, mask, nodes=nodes)
    return P2PProblem(mask, layout, layout, nodes, full_round=2**25)


@pytest.mark.parametrize("size", [8, 64])
def test_packed_batches_get_even_work_few_rows_and_little_sorting(size):
    in_place, fetched = [], []
    for seed in range(4):
        ring = packed(size, seed)
        schedule = schedule_of(ring)
        load, needs = schedule.load(Nodes(ring.nodes)), schedule.needs
        assert needs.work.max() <= 1.011 * needs.work.mean()
        # If every rank did its share of the work in one folded document, it would need three quarters of its rows.
        lengths = np.diff(ring.mask.cu_seqlens).astype(float)
        assert needs.fetched.sum() <= 1.5 * 0.75 * (lengths**3).sum() / 2 / needs.work.mean()
        for rank in range(0, size, 3):
            ring_plan = p2p_plan(ring, rank)
            rounds = ring_plan.rounds
            assert all(phase.fetch.received_rows < 6 * 8192 for phase in ring_plan.forward)
            in_place += [each.keys.count * each.keys.is_one_run for each in rounds]
            fetched += [each.keys.count for each in rounds]
            if not isinstance(schedule, UnevenSchedule):  # the ring's load is that of a typical rank
                continue
            from_others = sum(each.fetch.received_rows - each.fetch.received.get(rank, 0) for each in ring_plan.forward)
            assert from_others == load.rows[:, :, RECEIVED, :, rank].sum()
            work = [each.remote.bands.pairs().sum() for each in rounds]
            assert work == pytest.approx(load.remote[:, rank], abs=0.02 * needs.work.mean())
    assert sum(in_place) > 0.9 * sum(fetched)


def test_a_document_that_fits_stays_on_one_node():
    lengths, nodes = [1000, 700, 700, 50, 100, 400, 200, 50] * 4, [0, 1, 2, 3] * 4
    boundaries = np.cumsum([0, *lengths]).tolist()
    layout = Layout.balanced(boundaries[-1], 16, Mask(causal=True, cu_seqlens=boundaries), nodes=nodes)
    node = np.array(nodes)[runs_of(layout).owner_of(np.arange(layout.seq_len))]
    assert all(len(set(node[a:b])) == 1 for a, b in pairwise(boundaries) if b - a == 1000)
    with pytest.raises(ValueError, match="a node number for each of the 16 ranks"):
        Layout.balanced(64, 16, Mask(), nodes=[0])


def test_random_documents_are_balanced_on_uneven_nodes():
    rng = random.Random(0)
    for seed in range(60):
        size, causal = rng.randint(2, 20), rng.random() < 0.7
        boundaries = packed_boundaries(size * 1000, rng.choice([20, 300, 3000]), 1.5, seed)
        mask, nodes = Mask(causal=causal, cu_seqlens=boundaries), [rng.randrange(3) for _ in range(size)]
        layout = Layout.balanced(size * 1000 + rng.randint(0, 500), size, mask, nodes=nodes)
        work = needs_of(mask, layout, layout).work
        assert work.max() <= 1.02 * work.mean()


def problem(size, mask=MASKS[0], shard=8192, heads=32, kv_heads=8):
    layout = by_name("auto", size * shard, size, mask)
    sizes = {"batch": 1, "heads": heads, "kv_heads": kv_heads, "qk_dim": 128, "v_dim": 128, "element_size": 2}
    return Problem(mask=mask, layout=layout, kv_layout=layout, device_type="cuda", **sizes)


def test_auto_keeps_the_head_trade_inside_a_node_when_the_network_is_poor():
    nodes = tuple(rank // 8 for rank in range(32))
    poor = of_nodes([NodeInfo(node, 1, 8) for node in nodes], "cuda")
    assert poor.network_bandwidth == MACHINES["h100"].link_bandwidth / 8
    fixed = {each.name: each.seconds for each in cost.estimates(problem(32), poor, nodes)}
    assert max(fixed["p2p"], fixed["a2a+p2p, a2a_size=8"]) < min(fixed["a2a"], fixed["a2a+p2p, a2a_size=16"])


def test_the_node_with_the_fewest_links_sets_the_speed_of_the_network():
    machine = of_nodes([NodeInfo(0, 8, 8), NodeInfo(1, 2, 8), NodeInfo(2, 8, 8)], "cuda")
    assert machine.network_bandwidth == MACHINES["h100"].link_bandwidth / 4


def test_the_ranks_of_an_uneven_schedule_do_not_all_begin_with_the_same_owners():
    layout, nodes = Layout.contiguous(8192, 8), Nodes([0] * 8)
    load = UnevenSchedule(needs_of(Mask(), layout, layout), nodes, full_round=1).load(nodes)
    sent = load.rows[:, :, SENT].sum(axis=(0, 1))  # by round and rank
    assert len(sent) > 1 and (sent.max(axis=1) <= 1.01 * sent.mean(axis=1)).all()


def test_auto_sends_only_the_edge_of_a_window_and_avoids_idle_ranks():
    assert cost.choose(problem(8, Mask(window=(128, 0))), MACHINES["h100"], (0,) * 8) == ("p2p", 1)
    assert cost.choose(problem(8, heads=3, kv_heads=1), MACHINES["h100"], (0,) * 8)[1] == 1


def step(strategy, case):
    sharding = cases.context(strategy).sharding(case.seq_len, layout=case.layout, mask=case.mask)
    q, k, v = (sharding.shard(case.inputs()[name], 1).requires_grad_() for name in "qkv")
    cpattn.attention(q, k, v, case.mask, sharding)
    nccl_rules.CALLS.clear()
    cpattn.attention(q, k, v, case.mask, sharding).sum().backward()


@pytest.mark.parametrize("strategy", cases.STRATEGIES[:4])
@pytest.mark.parametrize("mask", [MASKS[0], Mask(causal=True, cu_seqlens=[0, 9, 150, 160, 256])])
@pytest.mark.slow
def test_the_model_counts_the_bytes_that_are_sent(ranks, strategy, mask):
    case = Case(256, mask, heads=8, kv_heads=4, dim=128, dtype=torch.bfloat16, layout="auto")
    ranks(4).run(step, strategy, case)
    sent = np.mean([nccl_rules.bytes_sent(log, rank) for rank, log in enumerate(ranks(4).logs)])
    size = {"a2a": 4, "a2a+p2p": 2}.get(strategy, 1)
    small = replace(problem(4, mask, 64, 8, 4), device_type="cpu")
    assert cost.estimate(small, MACHINES["cpu"], (0,) * 4, strategy, size).sent == pytest.approx(sent, rel=0.01)


def test_a_slow_host_gets_fewer_rounds_stages_and_messages():
    fast = MACHINES["h100"]
    slow = replace(fast, host_message=20e-4, host_collective=80e-4, host_launch=30e-4)
    mask, nodes = Mask(causal=True, cu_seqlens=packed_boundaries(64 * 8192, 2048, 1.5, 0)), packed(64, 0).nodes
    for each, its_nodes in ((problem(64, mask), nodes), (problem(8), (0,) * 8)):
        with_fast, with_slow = (schedule_of(each.ring(machine, its_nodes)).rounds for machine in (fast, slow))
        assert with_slow < with_fast
        assert len(each.a2a_stages(slow, 8)) == 1 < len(each.a2a_stages(fast, 8))
    estimate = cost.estimate(problem(8), slow, (0,) * 8, "p2p", 1)
    assert estimate.seconds == estimate.host_seconds > sum(phase.seconds for phase in estimate.phases)


def test_auto_follows_the_price_of_a_message():
    machine, one_node = MACHINES["h100"], (0,) * 8
    assert cost.choose(problem(8, shard=4096), machine, one_node) == ("p2p", 1)
    assert cost.choose(problem(8, shard=4096), replace(machine, host_message=1e-3), one_node)[0] != "p2p"


@pytest.mark.parametrize("rate", [1, 2**63 - 1])
def test_any_rates_that_a_file_can_hold_give_a_plan(rate):
    machine, ring = measured(MACHINES["h100"], Rates._make([rate] * len(Rates._fields))), packed(16, 0)
    for strategy in ("auto", "p2p", "a2a"):
        assert plan_call(PlanRequest(problem(16, ring.mask), strategy, None, 3, Cluster(ring.nodes, machine))).a2a_size
