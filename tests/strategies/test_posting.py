"""How many calls into `torch.distributed` a layer makes, of which kind, and in which order with its kernels."""

import re
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cpattn
from cpattn import Mask
from cpattn.cli.workload import packed_boundaries
from cpattn.distributed import comm
from cpattn.planning import call_plan, cost
from cpattn.planning.hardware.machine import MACHINES
from cpattn_kernels.backends.cpu import Cpu
from support import cases, nccl_rules
from support.cases import Case
from support.flash_models import modelled

PACKED = Mask(causal=True, cu_seqlens=[0, 9, 150, 160, 230, 256])
ONE_NODE, TWO_NODES = (0,) * 8, (0, 0, 0, 0, 1, 1, 1, 1)


def warm_step(case, strategy, **groups):
    """A function for one layer's forward and backward, after which the log holds its calls alone."""
    sharding = cases.context(strategy, **groups).sharding(case.seq_len, layout=case.layout, mask=case.mask)
    q, k, v = (sharding.shard(case.inputs()[name], 1).requires_grad_() for name in "qkv")

    def step():
        nccl_rules.CALLS.clear()
        cpattn.attention(q, k, v, case.mask, sharding).sum().backward()
        return nccl_rules.payload(nccl_rules.CALLS)

    step()
    return step


def count_posts(calls):
    return sum(len(call.sends) + len(call.receives) if call.kind == "p2p" else 1 for call in calls)


def events_of(case, strategy, nodes=None):
    """P for each post, c for each kernel call, and w for each wait, without the checks of agreement."""
    events, post = [], comm.Group._post

    def noting_post(group, operation, *arguments, **keywords):
        pending = post(group, operation, *arguments, **keywords)
        if operation.startswith("the check"):
            return pending
        events.append("P")
        return pending.then(lambda result: events.append("w") or result)

    def noting(method):
        return lambda *arguments: events.append("c") or method(*arguments)

    with cases.on_nodes(nodes, round_pairs=1, stage_rows=1):
        step = warm_step(case, strategy)
        with (
            mock.patch.object(comm.Group, "_post", noting_post),
            mock.patch.multiple(Cpu, call_forward=noting(Cpu.call_forward), call_backward=noting(Cpu.call_backward)),
        ):
            step()
    return re.sub(r"(.)\1+", r"\1", "".join(events))


def test_the_ring_posts_then_computes_and_only_then_waits(ranks):
    # Forward fetches beside the local work and two rounds. Backward also returns beside the third and local work.
    assert ranks(4).run(events_of, Case(64), "p2p") == ["Pcw" * 3 + "c" + "Pcw" * 5] * 4


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [ONE_NODE, TWO_NODES])
def test_collectives_too_run_beside_the_compute(ranks, nodes):
    case = Case(512, Mask(), layout="contiguous") if nodes == TWO_NODES else Case(256, PACKED, layout="zigzag")
    for events, log in zip(ranks(8).run(events_of, case, "p2p", nodes), ranks(8).logs, strict=True):
        assert re.fullmatch("(Pcw)+c(Pcw)+(Pw)?", events)
        assert nodes == ONE_NODE or any(call.kind == "all_to_all" for call in log)


@pytest.mark.parametrize("strategy", ["all_gather", "a2a"])
def test_the_next_heads_travel_while_these_are_computed(ranks, strategy):
    for events in ranks(2).run(events_of, Case(64, heads=4, kv_heads=2), strategy):
        assert events.startswith("Pcw" if strategy == "all_gather" else "Pwc")


def calls_of(case, strategy, nodes=None, round_pairs=2**20, **groups):
    with cases.on_nodes(nodes, round_pairs):
        return warm_step(case, strategy, **groups)()


def test_the_plain_ring_sends_its_keys_from_where_they_lie(ranks):
    for calls in ranks(4).run(calls_of, Case(64), "p2p", round_pairs=1):
        assert {call.kind for call in calls} == {"p2p"} and count_posts(calls) == 3 * 3 * 4


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_packed_batch_on_two_nodes_takes_a_few_collectives(ranks, seed):
    """The batches of 4,096 tokens per rank with a median of 2,048, at a sixteenth of the size."""
    case = Case(2048, Mask(causal=True, cu_seqlens=packed_boundaries(2048, 128, 1.5, seed)), layout="balanced")
    by_rank = ranks(8).run(calls_of, case, "p2p", TWO_NODES, round_pairs=4 * 2**25 // 16**2)
    assert max(map(count_posts, by_rank)) <= 40 and any(call.kind == "all_to_all" for call in by_rank[0])


def test_a2a_sends_keys_and_values_in_one_message(ranks):
    """Forward: q, k with v, out and lse. Backward: q with out and dout, lse, k with v, dq, and dk with dv."""
    assert [count_posts(calls) for calls in ranks(2).run(calls_of, Case(16), "a2a")] == [9, 9]


def check_rings_that_share_a_group(nodes, heads):
    case = Case(256, PACKED, heads=heads, kv_heads=1, layout="balanced")
    with cases.on_nodes(nodes, round_pairs=2**10):
        cases.check(case, "a2a+p2p")
        return sum(call.kind == "all_to_all" for call in warm_step(case, "a2a+p2p")())


@pytest.mark.slow
@pytest.mark.parametrize(
    "nodes, heads, is_in_step", [(TWO_NODES, 2, True), ((0, 0, 0, 1, 1, 1, 1, 1), 2, False), (TWO_NODES, 1, False)]
)
def test_rings_that_share_a_group_post_collectives_only_in_step(ranks, nodes, heads, is_in_step):
    """A ring on other nodes has other phases, and one without a head has none."""
    for collectives in ranks(8).run(check_rings_that_share_a_group, nodes, heads):
        assert collectives > 9 if is_in_step else collectives == 9  # those that exchange the heads


def first_calls():
    group = dist.new_group()
    x = torch.ones(1, 2, 1, 8)
    sharding = cpattn.ContextParallel(group, "p2p").sharding(8, layout="contiguous")
    for _ in range(2):
        cpattn.attention(x, x, x, Mask(window=(0, 0)), sharding)  # which needs no transfer
    return [call for call in nccl_rules.CALLS if call.kind != "poll"]


def test_a_groups_first_call_connects_all_peers(ranks):
    for (call,) in ranks(4).run(first_calls):
        assert call.sends == call.receives == [(peer, 1) for peer in range(4)]


def calls_under_auto(case, machine):
    meet = comm.Group.meet
    with mock.patch.object(comm.Group, "meet", lambda *arguments: meet(*arguments)._replace(machine=machine)):
        cases.check(case, "auto")
        return [[call.kind for call in warm_step(case, strategy)()] for strategy in ("auto", "p2p", "a2a")]


def test_auto_runs_what_the_model_finds_fastest(ranks):
    """Contiguous causal shards leave the ring's first ranks idle, which an exchange of heads does not."""
    machine = replace(MACHINES["cpu"], flops=1e6)
    for layout, wanted in (("contiguous", "a2a"), ("zigzag", "p2p")):
        case = Case(64, heads=4, kv_heads=1, layout=layout)
        for auto, p2p, a2a in ranks(2).run(calls_under_auto, case, machine):
            assert p2p != a2a and auto == {"p2p": p2p, "a2a": a2a}[wanted]


def modelled_and_real_posts(case, strategy, nodes):
    with cases.on_nodes(nodes, round_pairs=2**12):
        with mock.patch.object(cost, "choose", side_effect=cost.choose) as choose:
            warm_step(case, "auto")
        problem, machine, its_nodes = choose.call_args.args
        work = cost.estimate(problem, machine, its_nodes, strategy, 8 if strategy == "a2a" else 1).host_work
        return work.messages + work.collectives, count_posts(warm_step(case, strategy)())


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["p2p", "all_gather", "a2a"])
@pytest.mark.parametrize("mask", [Mask(causal=True), PACKED])
def test_the_model_counts_the_posts_of_the_busiest_rank(ranks, strategy, mask):
    case = Case(256, mask, heads=8, kv_heads=4, layout="auto")
    counted, real = zip(*ranks(8).run(modelled_and_real_posts, case, strategy, TWO_NODES), strict=True)
    assert max(real) <= counted[0] <= 1.25 * max(real)


def check_keys_in_arrival_order(backend):
    """Whether some round of this rank had more bands than sorted keys would have given it."""
    plans = []

    def noting(*arguments, make=call_plan.p2p_plan):
        plans.append(make(*arguments))
        return plans[-1]

    cpattn.clear_caches()
    with (
        modelled(backend) if backend == "torch_flash" else nullcontext(),
        cases.on_nodes(None, round_pairs=2**30),
        mock.patch.object(call_plan, "p2p_plan", noting),
    ):
        for batch in (1, 2):
            mask = Mask(causal=True, cu_seqlens=[0, 70, 80, 200, 210, 256])
            case = Case(256, mask, batch=batch, layout="zigzag", backend=backend, lse=True)
            with_positions = {"alibi": (True,), "options": {"dropout_p": 0.2, "seed": 1}}
            changes = {"dtype": torch.float16} if backend == "torch_flash" else with_positions
            cases.check(replace(case, **changes), "p2p")
    return any(each.remote.if_sorted is not None for plan in plans for each in plan.rounds)


@pytest.mark.parametrize("backend", ["tiled", "torch_flash"])
def test_keys_are_used_in_the_order_in_which_they_arrive(ranks, backend):
    assert any(ranks(4).run(check_keys_in_arrival_order, backend))
