"""Balanced layouts, rounds of equal work, and the cost model's choices."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

import cpattn
from cpattn import Layout, Mask
from cpattn.cli.workload import packed_boundaries
from cpattn.planning import cost, plan
from cpattn.planning.machine import MACHINES, of_hosts
from cpattn.planning.problem import Problem
from cpattn.planning.topology import Host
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


@pytest.mark.parametrize("size", [8, 64])
def test_packed_batches_get_even_rounds_and_few_rows(size):
    for seed in range(6):
        mask = Mask(causal=True, cu_seqlens=packed_boundaries(size * 8192, 2048, 1.5, seed))
        layout = Layout.balanced(size * 8192, size, mask)
        plans = [plan.ring_plan(mask, layout, layout, rank) for rank in range(size)]
        work = np.zeros((size, size))
        for row, each in zip(work, plans, strict=True):
            row[0] = each.local.bands.pairs().sum()
            for number, step in enumerate(each.rounds, 1):
                row[number] = step.local.bands.pairs().sum() + step.remote.bands.pairs().sum()
                assert len(step.arrival.positions) < 6 * 8192
        assert work.sum(1).max() <= 1.03 * work.sum(1).mean()
        assert work.max(0).sum() <= 1.05 * work.sum(1).mean()
        load = plan.schedule(mask, layout, layout).load(np.zeros(size, dtype=int))
        assert load.local.max() + load.work.max(1).sum() == pytest.approx(work.max(0).sum(), rel=0.01)
        # If every rank did its share of the work at one position of one document, it would need this many rows.
        lengths = np.diff(mask.cu_seqlens).astype(float)
        assert load.rows <= 1.4 * (lengths**3).sum() / 3 / work.sum(1).mean()


def test_uneven_rounds_run_right_on_real_ranks(ranks):
    mask = Mask(causal=True, cu_seqlens=[0, 9, 150, 160, 230, 256])
    layout = Layout.balanced(256, 8, mask)
    assert plan.schedule(mask, layout, layout).equal_rounds[1] > 1
    ranks(8).run(cases.check, Case(256, mask, layout="balanced"), "p2p")


def problem(size, mask=MASKS[0], shard=8192, heads=32, kv_heads=8):
    layout = by_name("auto", size * shard, size, mask)
    sizes = {"batch": 1, "heads": heads, "kv_heads": kv_heads, "qk_dim": 128, "v_dim": 128, "element_size": 2}
    return Problem(mask=mask, layout=layout, kv_layout=layout, device_type="cuda", **sizes)


def test_auto_keeps_the_head_trade_inside_a_node_when_the_network_is_poor():
    nodes = tuple(rank // 8 for rank in range(32))
    poor = of_hosts([Host(node, 1, 8) for node in nodes], "cuda")
    assert poor.network_bandwidth == MACHINES["h100"].link_bandwidth / 8
    fixed = {each.name: each.seconds for each in cost.estimates(problem(32), poor, nodes)}
    assert fixed["a2a+p2p, a2a_size=8"] < min(fixed["p2p"], fixed["a2a"], fixed["a2a+p2p, a2a_size=16"])


def test_auto_sends_only_the_edge_of_a_window_and_avoids_idle_ranks():
    assert cost.choose(problem(8, Mask(window=(128, 0))), MACHINES["h100"], (0,) * 8) == ("p2p", 1)
    assert cost.choose(problem(8, heads=3, kv_heads=1), MACHINES["h100"], (0,) * 8)[1] == 1


def step(strategy, case):
    sharding = cases.context(strategy).sharding(case.seq_len, layout=case.layout, mask=case.mask)
    q, k, v = (sharding.shard(case.inputs()[name], 1).requires_grad_() for name in "qkv")
    cpattn.attention(q, k, v, case.mask, sharding)
    nccl_rules.CALLS.clear()
    with torch.profiler.profile() as trace:
        cpattn.attention(q, k, v, case.mask, sharding).sum().backward()
    return [event.name for event in sorted(trace.events(), key=lambda event: event.time_range.start)]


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


def test_transfers_are_posted_before_the_compute_that_hides_them(ranks):
    names = ranks(4).run(step, "p2p", Case(64))[1]
    assert {"cpattn.p2p.forward.round2", "cpattn.p2p.backward.round0"} <= set(names)
    order = "".join("T" if name == "c10d::send" else "c" for name in names if name == "c10d::send" or "for_cpu" in name)
    # Forward: fetch 0, local, then each round's compute follows the next fetch. Backward also ends in local work.
    assert order.replace("TT", "T") == "TcTcTcc" + "TcTcTTcTcTc"  # keys and values are a message each
