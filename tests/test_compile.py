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


@pytest.mark.parametrize("strategy", STRATEGIES[:4])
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


def test_the_module_compiles_with_dense_formats_and_options(ranks):
    ranks(2).run(compile_dense_formats)


def test_compiled_fp8_keeps_its_history():
    modules = [DotProductAttention(2, 8) for _ in range(2)]
    functions = compiled(modules[0])[0], modules[1]
    for step in range(3):
        with cpattn.fp8_autocast(fp8_recipe=cpattn.DelayedScaling(fp8_dpa=True)):
            assert_same(functions, torch.randn(9, 1, 2, 8) * (step + 1))
    torch.testing.assert_close(*(module.state_dict() for module in modules))


def test_inductor_under_autocast():
    module = DotProductAttention(2, 8, qkv_format="thd", attn_mask_type="padding_causal")
    with torch.autocast("cpu", torch.bfloat16):
        functions = compiled(module, "inductor")[0], module
        results = [each(*[torch.ones(9, 2, 8)] * 3, cu_seqlens_q=torch.tensor([0, 4, 8])) for each in functions]
    assert results[0].dtype == torch.bfloat16 and torch.equal(*results)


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
