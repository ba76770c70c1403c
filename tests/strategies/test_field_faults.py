"""Inputs that have broken other context-parallel libraries."""

import time

import pytest
import torch
import torch._dynamo.testing
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import cpattn
from cpattn import Mask
from cpattn.cli.bench.measure import peak_bytes
from cpattn.planning.blocks import CACHED_PLANS
from cpattn.planning.p2p.rank_plan import p2p_plan
from support import cases, nccl_rules
from support.cases import STRATEGIES, Case, check

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def pad_with_200(inputs):
    for name in ("q", "k", "v", "dout"):
        inputs[name][:, 7] = 200


def pad_with_nan(inputs):
    for name in ("q", "k", "v", "dout"):
        inputs[name][:, 7] = torch.nan


def check_padding(strategy, edit):
    mask = Mask(causal=True, cu_seqlens=[0, 3, 7])
    results = cases.sharded(Case(8, mask, edit=edit), cases.context(strategy))
    cases.assert_matches(Case(8, mask), results)
    assert all((x[:, 7] == 0).all() for x in results.values())


@every_strategy
@pytest.mark.parametrize("edit", [pad_with_200, pad_with_nan])
def test_padding_has_no_effect_and_gets_zero(ranks, strategy, edit):
    ranks(2).run(check_padding, strategy, edit)


def scores_of_0_and_200(inputs):
    inputs["q"][..., 0] = 10
    inputs["k"][:, 6:12, :, 0] = 20


FAULTS = {
    "merge overflows": (2, Case(edit=scores_of_0_and_200, scale=1.0, lse=True)),
    "a step has rows without keys": (4, Case(16, Mask(causal=True, window=(2, 0)))),
    "batch above one": (2, Case(batch=2)),
    "length does not divide": (2, Case(7)),
    "fewer tokens than ranks": (4, Case(3)),
    "8/2 heads": (4, Case(heads=8, kv_heads=2)),
    "7/1 heads": (4, Case(heads=7, kv_heads=1)),
    "heads split inside a group": (4, Case(heads=15, kv_heads=3)),
    "fewer heads than ranks": (4, Case(heads=1, kv_heads=1)),
    "unequal widths": (2, Case(dim=192, v_dim=128)),
    "zigzag without a causal mask": (2, Case(64, Mask())),
    "an empty batch": (2, Case(batch=0)),
}


@every_strategy
@pytest.mark.parametrize("fault", FAULTS)
def test_exact(ranks, strategy, fault):
    size, case = FAULTS[fault]
    ranks(size).run(check, case, strategy)


def check_overflow_in_fp32(strategy):
    case = Case(edit=scores_of_0_and_200, scale=1.0, dtype=torch.float32)  # exp(200) is no fp32 number
    results = cases.sharded(case, cases.context(strategy))
    # An fp32 lse near 200 fixes the weights to 200 eps. Each result is a sum of weights times these.
    largest = {name: x.norm(dim=-1).max() for name, x in case.inputs().items()}
    products = largest["dout"] * largest["v"]
    terms = {"out": largest["v"], "dv": largest["dout"], "dq": products * largest["k"], "dk": products * largest["q"]}
    for name, want in cases.reference(case).items():
        assert (results[name] - want).abs().max() <= 200 * torch.finfo().eps * terms[name], name


@every_strategy
def test_the_merge_does_not_overflow_in_fp32(ranks, strategy):
    ranks(2).run(check_overflow_in_fp32, strategy)


def check_subgroups():
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    case = Case(seed=dist.get_rank() % 2)
    for strategy in STRATEGIES:
        cp = cpattn.ContextParallel(group, strategy, a2a_size=2 if strategy == "a2a+p2p" else None)
        assert (cp.rank, cp.size) == (dist.get_rank() // 2, 2)
        cases.assert_matches(case, cases.sharded(case, cp))


def test_group_ranks_are_not_global_ranks(ranks):
    ranks(4).run(check_subgroups)


def check_meshes():
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("a2a", "p2p", "dp"))
    case = Case(seed=dist.get_rank() % 2)
    for cp in (
        cpattn.ContextParallel(mesh["p2p"]),
        cpattn.ContextParallel([mesh["a2a"], mesh["p2p"]], "a2a+p2p"),
    ):
        cases.assert_matches(case, cases.sharded(case, cp))
    assert cp.rank == mesh["p2p"].get_local_rank() * 2 + mesh["a2a"].get_local_rank()


@pytest.mark.slow
def test_device_meshes(ranks):
    ranks(8).run(check_meshes)


def bf16_errors(strategy):
    case = Case(256, dim=32, heads=8, dtype=torch.bfloat16)
    results = cases.sharded(case, cases.context(strategy))
    if dist.get_rank() == 0:
        exact, alone = cases.reference(case), cases.local(case)
        return {name: float((results[name] - x).norm() / (alone[name] - x).norm()) for name, x in exact.items()}


@every_strategy
@pytest.mark.slow
def test_bf16_error_does_not_grow_with_the_ranks(ranks, strategy):
    ratios = ranks(8).run(bf16_errors, strategy)[0]
    assert max(ratios.values()) <= 1.5, ratios


def check_large_messages(strategy):
    # Each rank holds 16 MiB of keys and values. A few queries keep the arithmetic small.
    case = Case(3, Mask(), kv_len=3 * 4096, heads=2, kv_heads=2, dim=128, layout="contiguous")
    time.sleep(0.5 * (dist.get_rank() == 1))
    check(case, strategy)


@pytest.mark.parametrize("strategy", ["p2p", "all_gather", "a2a"])
@pytest.mark.slow
@pytest.mark.long
def test_large_messages_with_a_late_rank(ranks, strategy):
    ranks(3).run(check_large_messages, strategy)


def train_step(strategy, mask, tokens_per_rank, layout="zigzag"):
    cp = cases.context(strategy)
    sharding = cp.sharding(tokens_per_rank * cp.size, layout=layout, mask=mask)
    q, k, v = (torch.randn(1, tokens_per_rank, 2, 16, requires_grad=True) for _ in "qkv")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = cpattn.attention(q, k, v, mask, sharding)
    out.sum().backward()
    return sum(x.untyped_storage().nbytes() for x in saved) / (q.nbytes * (4 + 1 / 16))


def ring_peak(round_pairs=1, nodes=None):
    with cases.on_nodes(nodes, round_pairs):
        return peak_bytes(lambda: train_step("p2p", Mask(causal=True), 128), torch.device("cpu"))


@pytest.mark.slow
def test_the_ring_does_not_keep_its_blocks(ranks):
    plain = max(ranks(8).run(ring_peak))
    assert plain <= 1.25 * max(ranks(4).run(ring_peak))
    buffers = 6 * 2 * 128 * 2 * 16 * 4  # joined or relayed rounds may double the ring's six buffers of k and v
    assert max(ranks(8).run(ring_peak, 2**20)) <= plain + buffers
    assert max(ranks(8).run(ring_peak, 1, [0, 0, 0, 0, 1, 1, 1, 1])) <= plain + buffers


@every_strategy
def test_only_a_share_of_q_k_v_out_and_lse_is_saved(ranks, strategy):
    assert ranks(4).run(train_step, strategy, Mask(causal=True), 16) == [1.0] * 4


@pytest.mark.parametrize("size", [4, 8])
def test_a_window_sends_only_its_own_width(ranks, size):
    pool = ranks(size)
    pool.run(train_step, "p2p", Mask(causal=True, window=(128, 0)), 256, "contiguous")
    sent = [nccl_rules.bytes_sent([call for call in log if call.kind == "p2p"], r) for r, log in enumerate(pool.logs)]
    assert max(sent) == 3 * 128 * (2 * 2 * 16 * 4)


@pytest.mark.parametrize(
    "strategy, kinds",
    [("p2p", "p2p"), ("all_gather", "all_gather all_to_all"), ("a2a", "all_to_all"), ("a2a+p2p", "all_to_all p2p")],
)
def test_each_strategy_uses_the_operation_it_is_named_for(ranks, strategy, kinds):
    ranks(4).run(train_step, strategy, Mask(causal=True), 16)
    assert {call.kind for call in nccl_rules.payload(ranks(4).logs[0])} == set(kinds.split())


def compile_many_packings(strategy):
    torch._dynamo.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    attend, cp = torch.compile(cpattn.attention, backend=counter, fullgraph=True), cases.context(strategy)
    for seed in range(2 * CACHED_PLANS // 3):
        mask = Mask(causal=True, cu_seqlens=cases.random_boundaries(cases.random.Random(seed), 40, 1 + seed % 7))
        sharding = cp.sharding(40, mask=mask)
        x = sharding.shard(Case(40).inputs()["q"], 1).requires_grad_()
        results = [function(x, x, x, mask, sharding) for function in (attend, cpattn.attention)]
        assert torch.equal(*results) and torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in results))
    assert p2p_plan.cache_info().currsize <= CACHED_PLANS
    return counter.frame_count


@pytest.mark.parametrize("strategy", ["all_gather", "a2a", "auto"])  # the module's test has the others
@pytest.mark.slow
def test_new_packings_compile_nothing(ranks, strategy):
    assert ranks(2).run(compile_many_packings, strategy) == [1, 1]


def check_two_layers(strategy):
    masks, cp = [Mask(causal=True, window=(3, 0)), Mask(causal=True)], cases.context(strategy)
    sharding, whole = cp.sharding(24, mask=masks[1]), Case().inputs()["q"].requires_grad_()
    want = whole
    for mask in masks:
        want = want + cpattn.reference_attention(want, want, want, mask)
    for run in (
        lambda f, *x: f(*x),
        *(lambda f, *x, r=r: checkpoint(f, *x, use_reentrant=r) for r in (False, True)),
    ):
        x = leaf = sharding.shard(whole.detach(), 1).requires_grad_()
        for mask in masks:
            x = run(lambda x, mask=mask: x + cpattn.attention(x, x, x, mask, sharding), x)
        x.square().sum().backward()
        (grad,) = torch.autograd.grad(want.square().sum(), whole, retain_graph=True)
        torch.testing.assert_close((x, leaf.grad), (sharding.shard(want, 1), sharding.shard(grad, 1)))


@every_strategy
def test_a_window_layer_and_a_full_one_with_and_without_checkpointing(ranks, strategy):
    ranks(2).run(check_two_layers, strategy)
