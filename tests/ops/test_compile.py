"""`torch.compile`, autocast and selective checkpointing."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch._dynamo.testing
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cpattn
from cpattn import DotProductAttention, Mask
from cpattn_kernels.backends.cpu import Cpu
from support import cases, nccl_rules
from support.cases import STRATEGIES


def compiled(function, backend="aot_eager"):
    torch._dynamo.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True), counter


def assert_same(functions, x, *arguments, **keywords):
    x = x.detach().requires_grad_()
    results = [function(x, x, x, *arguments, **keywords) for function in functions]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), x)] for y in results))


def module_for(strategy, **keywords):
    group = cases.grid(2) if strategy == "a2a+p2p" else dist.group.WORLD
    return DotProductAttention(2, 8, cp_group=group, cp_comm_type=strategy, **keywords)


def compile_packings(strategy):
    module = module_for(strategy, qkv_format="thd", attn_mask_type="padding_causal", softmax_type="learnable")
    (fast, counter), rng, counts = compiled(module), random.Random(0), []
    for step in range(22):
        slots = torch.tensor([*cases.random_boundaries(rng, 40, 2 + step % 7)[:-1], 40], dtype=torch.int32)
        real = torch.nn.functional.pad((slots.diff() * 3 // 4).cumsum(0), (1, 0)).int()
        assert_same((fast, module), torch.randn(20, 2, 8), cu_seqlens_q=real, cu_seqlens_q_padded=slots)
        counts.append(counter.frame_count)
    return counts


@pytest.mark.parametrize("strategy", ["p2p", "a2a+p2p"])
@pytest.mark.slow
def test_the_module_compiles_nothing_for_new_packings(ranks, strategy):
    for counts in ranks(2).run(compile_packings, strategy):
        assert counts[-1] == counts[1] <= 2  # the second makes the number of documents dynamic


def compile_dense_formats():
    module, x = module_for("p2p", window_size=(5, 0)), torch.randn(6, 2, 2, 8)
    hidden, sharding = torch.arange(12) >= torch.tensor([9, 12]).view(2, 1, 1, 1), cases.context("a2a").sharding(12)
    bias = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": torch.randn(1, 2, 6, 12)}
    torch.manual_seed(0)
    for keywords in (
        {"attn_mask_type": "padding_causal", "attention_mask": hidden, **bias},
        {"attn_mask_type": "arbitrary", "attention_mask": torch.rand(2, 1, 12, 12) < 0.3},
        {"sharding": sharding, "checkpoint_core_attention": True, "core_attention_bias_type": "alibi"},
    ):
        assert_same((compiled(module)[0], module), x, **keywords)


@pytest.mark.slow
def test_the_module_compiles_with_dense_formats_and_options(ranks):
    ranks(2).run(compile_dense_formats)


@pytest.mark.slow
def test_compiled_fp8_keeps_its_history():
    modules = [DotProductAttention(2, 8) for _ in range(2)]
    functions = compiled(modules[0])[0], modules[1]
    for step in range(3):
        with cpattn.fp8_autocast(fp8_recipe=cpattn.DelayedScaling(fp8_dpa=True)):
            assert_same(functions, torch.randn(9, 1, 2, 8) * (step + 1))
    torch.testing.assert_close(*(module.state_dict() for module in modules))


@pytest.mark.slow
@pytest.mark.long
def test_inductor_under_autocast():
    module = DotProductAttention(2, 8, qkv_format="thd", attn_mask_type="padding_causal")
    with torch.autocast("cpu", torch.bfloat16):
        functions = compiled(module, "inductor")[0], module
        results = [each(*[torch.ones(9, 2, 8)] * 3, cu_seqlens_q=torch.tensor([0, 4, 8])) for each in functions]
    assert results[0].dtype == torch.bfloat16 and torch.equal(*results)


def test_every_operator_is_marked_unsafe_for_cuda_graphs():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("cpattn::")]
    operators = [getattr(torch.ops.cpattn, name.removeprefix("cpattn::")).default for name in names]
    assert len(operators) == 13 and all(torch.Tag.cudagraph_unsafe in each.tags for each in operators)


@pytest.mark.slow
@pytest.mark.long
def test_under_reduce_overhead_inductor_keeps_the_operators_out_of_its_graphs():
    from torch._inductor import config, scheduler

    module = DotProductAttention(2, 8, qkv_format="thd", attn_mask_type="padding_causal")
    should_partition, reasons = scheduler.Scheduler.should_partition, {}

    def as_on_a_gpu(self, node):
        with mock.patch.object(scheduler.BaseSchedulerNode, "is_gpu", lambda node: True):
            reasons[str(getattr(node.node, "op_overload", "fused"))] = should_partition(self, node)
        return should_partition(self, node)

    def layer(q, k, v, cu_seqlens, mask):
        mixed = cpattn.causal_conv1d(q.flatten(1)[None].sin(), k.new_ones(16, 3), mask=mask).view_as(q)
        return module(mixed, k, v, cu_seqlens_q=cu_seqlens).cos()

    torch._dynamo.reset()
    fast = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    with (
        mock.patch.object(scheduler.Scheduler, "should_partition", as_on_a_gpu),
        config.patch(force_disable_caches=True),
    ):
        for bounds in ([0, 4, 9], [0, 7, 9]):
            assert_same((fast, layer), torch.randn(9, 2, 8), torch.tensor(bounds), Mask(cu_seqlens=bounds))
    ours = [reason for name, reason in reasons.items() if name.startswith("cpattn.")]
    assert len(ours) == 5 and all(ours) and reasons["fused"] is None


def keep_attention(strategy):
    sharding, weight = cases.context(strategy).sharding(24), torch.randn(8, 8)

    def layer(x):
        q = x @ weight
        return cpattn.attention(q, q, q, Mask(causal=True), sharding).tanh()

    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.cpattn.attention.default])
    x, records = torch.randn(1, 12, 2, 8, requires_grad=True), []
    layer(x)  # the first call introduces the ranks
    for run in (layer, partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)):
        before = len(nccl_rules.CALLS)
        with mock.patch.object(Cpu, "forward", autospec=True, side_effect=Cpu.forward) as forward:
            with torch.autocast("cpu", torch.bfloat16):
                out = run(x)
            (grad,) = torch.autograd.grad(out.sum(), x)
        records.append((grad.tolist(), forward.call_count, len(nccl_rules.CALLS) - before))
    assert records[0] == records[1]


@pytest.mark.parametrize("strategy", STRATEGIES[:4])
def test_selective_checkpointing_repeats_neither_attention_nor_its_transfers(ranks, strategy):
    ranks(2).run(keep_attention, strategy)


def train_after_inference():
    module, x, sharding = module_for("p2p"), torch.randn(7, 1, 2, 8), cases.context("p2p").sharding(14)
    with torch.inference_mode():
        sharding.shard(torch.arange(14), 0)
        want = module(x, x, x)
    for keywords in ({}, {"sharding": sharding}):
        out = module(x.requires_grad_(), x, x, checkpoint_core_attention=True, **keywords)
        out.sum().backward()
        assert torch.equal(out, want)


def test_what_inference_mode_left_in_caches_can_be_checkpointed(ranks):
    ranks(2).run(train_after_inference)


@pytest.mark.slow
def test_jagged_input_and_a_cache_break_the_graph_and_stay_right():
    torch._dynamo.reset()
    modules = cpattn.MultiheadAttention(16, 2, batch_first=True), DotProductAttention(2, 8, qkv_format="bshd")
    multihead, dot_product = (torch.compile(module, backend="aot_eager") for module in modules)
    caches = [cpattn.InferenceParams(1, 16, 2, 8, torch.float32) for _ in range(2)]
    for lengths in ((3, 5), (1, 7), (4, 2)):
        x = torch.nested.nested_tensor([torch.randn(n, 16) for n in lengths], layout=torch.jagged)
        torch.testing.assert_close(*(f(x, x, x, is_causal=True)[0].values() for f in (multihead, modules[0])))
        x, results = torch.randn(1, lengths[0], 2, 8), []
        for function, cache in zip((dot_product, modules[1]), caches, strict=True):
            cache.pre_step({0: lengths[0]})
            results.append(function(x, x, x, inference_params=cache))
        torch.testing.assert_close(*results)


def make_all_inside():
    def layer(q, k, v, boundaries):
        mask = Mask(causal=True, cu_seqlens=boundaries)
        sharding = cpattn.ContextParallel().sharding(12, mask=mask)
        positions = sharding.shard_batch(torch.arange(12)).positions.view(-1, 1, 1)
        return sharding.unshard(cpattn.attention(sharding.shard(q, 0) + positions, k[:6], v[:6], mask, sharding), 0)

    torch._dynamo.reset()
    for boundaries in ([0, 5, 12], [0, 2, 9, 12]):
        assert_same((torch.compile(layer, backend="aot_eager"), layer), torch.randn(12, 2, 8), boundaries)


@pytest.mark.slow
def test_a_mask_and_a_sharding_made_inside_break_the_graph_and_stay_right(ranks):
    ranks(2).run(make_all_inside)


def shard_inside():
    def layer(q, k, v, sharding):
        return sharding.shard(q, 0) * sharding.shard(torch.arange(12).view(-1, 1), 0)

    function = compiled(layer)[0]
    for layout in ("zigzag", "contiguous"):
        assert_same((function, layer), torch.randn(12, 8), cpattn.ContextParallel().sharding(12, layout=layout))


def test_shard_stays_in_the_graph(ranks):
    ranks(2).run(shard_inside)
