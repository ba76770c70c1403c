"""On the pretend GPU a warm call is right, mixes no devices, touches no buffer in flight and makes no host sync."""

import random
import warnings
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cpattn
from cpattn import DotProductAttention, InferenceParams, Mask
from cpattn.distributed import comm
from support import any_masks, cases, manual, recurrences
from support.cases import Case
from support.pretend_gpu import CUDA, pretend_gpu, warm

PACKED = Mask(causal=True, documents=[(0, 9), (9, 50), (53, 64)])
MASKS = {
    "causal": Mask(causal=True),
    "packed": PACKED,
    "window": Mask(causal=True, window=(20, 0)),
    "tree": any_masks.binary_tree(64, 7),
    "staircase": any_masks.frames(64),
}
KERNELS = {
    "_flash_attn_fwd": "flash_attn_4",
    "FlexAttentionFwd": "cudnn_flex",
    "_scaled_dot_product_cudnn_attention": "cudnn",
    "_flash_attention_forward": "torch_flash",
    "triton.attention.forward": "triton",
}


def on_host(results):
    return {name: x.cpu() for name, x in results.items()}


def check_warm_call(gpu, case, cp):
    """It gives the backends that ran."""
    on_gpu = replace(case, device="cuda")
    inputs = on_gpu.inputs()
    with mock.patch.object(Case, "inputs", lambda self: inputs):
        results = warm(gpu, cp, lambda: cases.sharded(on_gpu, cp))
    assert gpu.syncs == []
    backends = {backend for kernel, backend in KERNELS.items() if gpu.launches[kernel]}
    results = on_host(results)
    with gpu.off():
        cases.assert_matches(case, results)
    return backends


def check_strategy(strategy, two_groups):
    with pretend_gpu() as gpu, cases.on_nodes([0, 0, 1, 1], round_pairs=1, stage_rows=1):
        cp = cases.context(strategy, two_groups=two_groups)
        for name, batch in (("packed", 1), ("tree", 2)):
            case = Case(64, MASKS[name], batch=batch, dim=16, dtype=torch.bfloat16, layout="balanced", sinks=True)
            check_warm_call(gpu, replace(case, lse=True), cp)


def in_the_long_run(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    "strategy, two_groups",
    [
        ("p2p", False),
        *(in_the_long_run(each, False) for each in cases.STRATEGIES[1:]),
        in_the_long_run("a2a+p2p", True),
    ],
)
def test_every_strategy(on_pretend_gpu, strategy, two_groups):
    on_pretend_gpu(4, check_strategy, strategy, two_groups)


def check_options():
    options = {"dropout_p": 0.2, "seed": 3, "softcap": 2.0, "return_max_logit": True}
    case = Case(24, heads=2, kv_heads=1, dim=16, dtype=torch.float16, options=options)
    with pretend_gpu() as gpu, cases.unchecked():
        per_pair = (True,) * 4
        check_warm_call(gpu, replace(case, alibi=(True,), bias=per_pair, visible=per_pair), cases.context("a2a"))
        check_warm_call(gpu, replace(case, options={}, fp8=True), cases.context("p2p"))


def test_the_options_and_fp8(on_pretend_gpu):
    on_pretend_gpu(2, check_options)


def default_backends(model, extra):
    found = {}
    with pretend_gpu(model, extra) as gpu, cases.unchecked(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name, mask in MASKS.items():
            case = Case(64, mask, heads=1, kv_heads=1, dim=16, dtype=torch.bfloat16)
            (found[name],) = check_warm_call(gpu, case, cases.context("p2p"))
    return found, [str(each.message) for each in caught if "cpattn" in str(each.message)]


@pytest.mark.parametrize(
    "model, extra",
    [("H100", True), ("H100", False), in_the_long_run("B200", True)]
    + [in_the_long_run(model, False) for model in ("B200", "A100", "MI300")],
)
def test_the_manual_names_each_gpus_default_backends(on_pretend_gpu, model, extra):
    if model == "MI300" and torch.__version__ < "2.13":
        pytest.skip("on ROCm torch_flash needs torch 2.13")
    row = manual.table("backends.md", "## Which backend a call gets")
    wanted = row[f"{model}, with the extra" if extra else model]
    for found, messages in on_pretend_gpu(2, default_backends, model, extra):
        assert found == {name: wanted[name.capitalize()].strip("`") for name in MASKS}
        assert len(messages) == (model in ("H100", "B200") and not extra)
        assert all('pip install ".[gpu]"' in message and "flash-attn-4>=" in message for message in messages)


def check_new_masks(strategy):
    """Each layer's forward pass, and then each layer's backward pass."""
    with pretend_gpu() as gpu, cases.on_nodes(None, round_pairs=1, stage_rows=1):
        cp = cases.context(strategy)
        x = torch.ones(1, 32, 4, 16, dtype=torch.bfloat16, device=CUDA, requires_grad=True)

        def step(mask):
            sharding = cp.sharding(64, layout="zigzag", mask=mask)
            y = x
            for _ in range(2):
                y = cpattn.attention(y, y[:, :, :2], y[:, :, 2:], mask, sharding)
            y.sum().backward()

        warm(gpu, cp, lambda: [step(MASKS[name]) for name in ("packed", "tree")])
        gpu.forget()
        step(Mask(causal=True, cu_seqlens=[0, 20, 21, 64]))
        assert gpu.syncs == []

        order = []
        with mock.patch.object(gpu, "launch", lambda kernel, *tensors: order.append(kernel)):
            step(Mask.tree([20, 14, 30], [-1, 0, 0]))
        plans = order.count("create_mask_plan")
        assert order[:plans] == ["create_mask_plan"] * plans and len(gpu.syncs) == plans > 0


@pytest.mark.parametrize("strategy", ["p2p", in_the_long_run("all_gather"), in_the_long_run("a2a")])
def test_a_new_packing_costs_no_sync_and_a_new_tree_has_all_its_syncs_first(on_pretend_gpu, strategy):
    on_pretend_gpu(2, check_new_masks, strategy)


def check_recurrent_layers():
    cp, rows = cases.context("p2p"), [list(PACKED.documents)]
    for kind in recurrences.KINDS:
        function, loop, per_token, weights, options = recurrences.problem(kind, random.Random(0), 1, 64)
        whole = [x.requires_grad_() for x in (*per_token.values(), *weights.values())]
        want = recurrences.by_document(loop, rows, per_token, **weights, **options)
        wanted = [want, *torch.autograd.grad(want.sum(), whole[: len(per_token)])]
        with pretend_gpu() as gpu:
            sharding = cp.sharding(64, mask=PACKED)
            own = {name: sharding.shard(x.detach().to(CUDA), 1).requires_grad_() for name, x in per_token.items()}
            weights = {name: x.detach().to(CUDA).requires_grad_() for name, x in weights.items()}

            def step(function=function, arguments=own | weights | options | {"sharding": sharding}, own=own):
                out = function(**arguments)
                return [out, *torch.autograd.grad(out.sum(), list(own.values()))]

            results = warm(gpu, cp, step)
            assert gpu.syncs == [], kind
            results = [x.cpu() for x in results]
        torch.testing.assert_close(results, [x[:, sharding.positions] for x in wanted], rtol=0, atol=1e-10)


def test_the_recurrent_layers(on_pretend_gpu):
    on_pretend_gpu(2, check_recurrent_layers)


def check_decoding(paging):
    torch.manual_seed(0)
    history = [torch.randn(2, 30, heads, 16).half() for heads in (4, 2, 2)]
    want = cpattn.reference_attention(*(x.double() for x in history), Mask(causal=True)).flatten(2)
    with pretend_gpu() as gpu, cases.unchecked(), torch.no_grad():
        layer = DotProductAttention(4, 16, 2, attn_mask_type="padding_causal", qkv_format="bshd")
        layer.set_context_parallel_group(dist.group.WORLD, [0, 1], None)
        cache, tokens = InferenceParams(2, 64, 2, 16, torch.float16, **paging), [x.to(CUDA) for x in history]
        outs, bounds = [], [0, 20, 21, 23, 24, 27, 28, 29, 30]  # a prefill, and then one token or a few
        for start, stop in pairwise(bounds):
            if start == 24:
                comm.end_checked_calls([comm.Group.world()])
                gpu.forget()
            cache.pre_step({"a": stop - start, "b": stop - start})
            outs.append(layer(*(x[:, start:stop] for x in tokens), inference_params=cache))
        assert gpu.syncs == [] and gpu.launches["decoding.single_token.kernels.attend"] == 3
        got = torch.cat(outs, 1).cpu()
    torch.testing.assert_close(got.double(), want, rtol=0, atol=4e-3)


@pytest.mark.parametrize("paging", [in_the_long_run({}), {"is_paged": True, "page_size": 4}])
def test_decoding(on_pretend_gpu, paging):
    on_pretend_gpu(2, check_decoding, paging)


def check_collectives(name):
    with pretend_gpu() as gpu, cases.on_nodes(None, round_pairs=2**30):
        case = Case(64, MASKS[name], dim=16, dtype=torch.bfloat16, layout="contiguous")
        check_warm_call(gpu, case, cases.context("p2p"))
        return gpu.launches["NCCL's alltoall_base_"]


@pytest.mark.long
@pytest.mark.parametrize("name", ["packed", "tree"])
def test_phases_that_are_collectives(on_pretend_gpu, name):
    assert all(on_pretend_gpu(4, check_collectives, name))


def check_ported_calls():
    from torch.nn.attention.varlen import varlen_attn

    bounds = [0, 9, 50, 64]
    with pretend_gpu() as gpu:
        cp, mask = cpattn.ContextParallel(), Mask(causal=True, cu_seqlens=bounds)
        sharding = cp.sharding(64, mask=mask)
        whole = torch.randn(64, 2, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
        x = sharding.shard(whole.to(CUDA), 0).requires_grad_()
        cu = torch.tensor(bounds, dtype=torch.int32).to(CUDA)

        def step():
            with cpattn.context_parallel(sharding):
                packed = varlen_attn(x, x, x, cu, cu, 41, 41, window_size=(-1, 0))
            with cpattn.context_parallel(sharding, Mask(cu_seqlens=bounds)):
                dense = torch.nn.functional.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3, is_causal=True)
            outs = cpattn.attention(x, x, x, mask, sharding), packed, dense.transpose(0, 1)
            return [(out, *torch.autograd.grad(out.sum(), x)) for out in outs]

        results = warm(gpu, cp, step)
        assert gpu.syncs == [] and gpu.launches["_flash_attn_fwd"]
        direct, *ported = [[each.cpu() for each in result] for result in results]
    torch.testing.assert_close(ported, [direct] * 2, rtol=0, atol=0)


def test_calls_inside_context_parallel_take_the_same_kernels(on_pretend_gpu):
    on_pretend_gpu(2, check_ported_calls)
