"""FP8: the numerics through torch's float8 types and in Triton, the traffic, and the state of delayed scaling."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import cpattn
from cpattn import DelayedScaling, DotProductAttention, Float8CurrentScaling, Mask, fp8_autocast
from support import cases, nccl_rules
from support.cases import STRATEGIES, Case

pytestmark = pytest.mark.filterwarnings("ignore:cpattn is using its slow")
PACKED = Case(70, Mask(causal=True, cu_seqlens=[0, 9, 60]), heads=4, dim=32, dtype=torch.bfloat16, fp8=True)
OPTIONS = replace(
    PACKED, heads=2, sinks=True, alibi=(True,), bias=(True, True), options={"softcap": 5.0, "dropout_p": 0.6, "seed": 1}
)


def loud_on_one_rank(inputs):
    inputs["v"][:, 20:24] *= 1000
    inputs["dout"] *= 1e-7


@pytest.mark.parametrize("strategy", STRATEGIES[:4])
def test_under_every_strategy(ranks, strategy):
    for case in (PACKED, OPTIONS, replace(PACKED, edit=loud_on_one_rank), replace(PACKED, seq_len=3, mask=Mask())):
        ranks(4).run(cases.check, case, strategy)


def check_in_triton(device):
    if device == "cuda" and torch.cuda.get_device_capability()[0] < 9:
        return
    for case in (replace(PACKED, heads=2, edit=loud_on_one_rank), OPTIONS):
        with cases.unchecked():
            cases.check(replace(case, backend="triton", device=device), "p2p")


@pytest.mark.long
def test_in_triton(with_triton):
    with_triton(2, check_in_triton)


def test_tiny_weights_of_a_long_context_do_not_underflow():
    def flat(inputs):
        inputs["q"] *= 0.1

    case = Case(8, Mask(), 200_000, heads=1, kv_heads=1, dtype=torch.float32, fp8=True, edit=flat)
    cases.assert_matches(case, cases.local(case))


@pytest.mark.parametrize("value", [1e6, math.nan])
def test_padding_does_not_reach_the_scales(value):
    def pad(inputs):
        for name in ("q", "k", "v", "dout"):
            inputs[name][:, 60:] = value

    torch.testing.assert_close(cases.local(replace(PACKED, edit=pad)), cases.local(PACKED), rtol=0, atol=0)


def test_the_output_is_quantised_and_an_infinite_gradient_stays_visible():
    x = torch.randn(1, 64, 2, 16, requires_grad=True)
    with fp8_autocast():
        out = cpattn.attention(x, x, x)
    assert len(out.unique()) <= 256
    assert not torch.autograd.grad(out, x, torch.full_like(out, math.inf))[0].isfinite().any()


def forward_only(strategy, fp8):
    sharding, x = cases.context(strategy).sharding(512), torch.randn(1, 256, 2, 64).bfloat16()
    with fp8_autocast(fp8):
        cpattn.attention(x, x, x, None, sharding)


@pytest.mark.parametrize("strategy", ["p2p", "all_gather"])
def test_keys_and_values_travel_as_one_byte(ranks, strategy):
    sent = []
    for fp8 in (False, True):
        ranks(2).run(forward_only, strategy, fp8)
        sent.append(nccl_rules.bytes_sent(ranks(2).logs[0], 0))
    assert sent[1] / sent[0] == pytest.approx(0.5, abs=0.002)


def delayed(**keywords):
    return fp8_autocast(fp8_recipe=DelayedScaling(fp8_dpa=True, **keywords))


def qkv(size=1.0, seed=0):
    return size * torch.randn(16, 1, 3, 2, 8, generator=torch.Generator().manual_seed(seed))


def history_on_ranks():
    module = DotProductAttention(2, 8, cp_group=dist.group.WORLD)
    for step in range(4):
        with delayed(amax_history_len=3):
            module(qkv_layer=qkv(1 + step + 10 * dist.get_rank()))
    return module.state_dict()["amax_history"]


def test_ranks_keep_one_history_of_the_largest_values(ranks):
    first, second = ranks(2).run(history_on_ranks)
    assert torch.equal(first, second)
    assert torch.equal(first[:, :3], torch.stack([qkv(size).abs().amax((0, 1, 3, 4)) for size in (14, 13, 12)]))


def history_over_a_wider_group():
    module = DotProductAttention(2, 8)
    recipe = DelayedScaling(fp8_dpa=True, fp8_mha=False, amax_history_len=1)
    with cpattn.autocast(recipe=recipe, amax_reduction_group=dist.group.WORLD):
        module(qkv_layer=qkv(1 + dist.get_rank()), fp8_output=True)
    return module.amax_history[0, :3]


def test_fp8_group_shares_the_history(ranks):
    for history in ranks(2).run(history_over_a_wider_group):
        assert torch.equal(history, qkv(2).abs().amax((0, 1, 3, 4)))


@pytest.mark.parametrize("by_variable", [False, True])
def test_backward_may_stay_in_high_precision(monkeypatch, by_variable):
    """The inputs are exact in FP8, and the gradient of `v` does not depend on the rounded output."""
    if by_variable:
        monkeypatch.setenv("NVTE_FP8_DPA_BWD", "0")
    x, dout = qkv().to(torch.float8_e4m3fn).float().requires_grad_(), torch.randn(16, 1, 16)
    module = DotProductAttention(2, 8)
    with fp8_autocast():
        out = module(qkv_layer=x, bf16_backward=not by_variable)
    (got,), (want,) = (torch.autograd.grad(each, x, dout) for each in (out, module(qkv_layer=x)))
    torch.testing.assert_close(got[:, :, 2], want[:, :, 2])
    assert (got - want).norm() < 0.03 * want.norm()


def test_what_transformer_engine_alone_does_is_refused():
    with pytest.raises(NotImplementedError, match="fp8_dpa=True alone"):
        Float8CurrentScaling(fp8_dpa=True, fp8_mha=True)
    with pytest.raises(NotImplementedError, match="does not calibrate"), cpattn.autocast(True, True):
        pass


def test_the_history_sets_the_scale():
    def error(**keywords):
        module, values = DotProductAttention(2, 8), torch.tensor([1, 1, 30.0]).view(3, 1, 1)
        for x in (qkv() * values, qkv(), qkv() * values):
            with delayed(**keywords):
                out = module(qkv_layer=x)
        return (out - module(qkv_layer=x)).norm() / out.norm()

    assert error() < 0.1 and error(amax_compute_algo="most_recent", margin=5) < 0.1
    assert error(amax_compute_algo="most_recent") > 1 and error(amax_history_len=1) > 1  # they saturate


def test_the_state_dict_carries_the_history():
    module, other = DotProductAttention(2, 8), DotProductAttention(2, 8)
    assert not module.state_dict()
    with delayed():
        module(qkv_layer=qkv(0.1))
        other.load_state_dict(module.half().state_dict())
        assert torch.equal(module(qkv_layer=qkv()), other(qkv_layer=qkv()))
    other.load_state_dict({})
    assert not other.state_dict()


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("recipe", [DelayedScaling(fp8_dpa=True), Float8CurrentScaling(fp8_dpa=True)])
def test_recomputation_is_in_fp8_and_does_not_advance_the_history(recipe, inside):
    def train(run):
        modules, grads = [DotProductAttention(2, 8) for _ in range(2)], []

        def layer(module, x):
            with fp8_autocast(module is modules[0], recipe) if inside else torch.enable_grad():
                return x + module(qkv_layer=x, checkpoint_core_attention=run is None).view(16, 1, 1, 2, 8)

        for step in range(3):
            x = leaf = qkv(3.0**step).requires_grad_()
            with fp8_autocast(not inside, recipe):
                for module in modules:
                    with fp8_autocast(module is modules[0] and not inside, recipe):
                        x = run(layer, module, x) if run else layer(module, x)
            x.square().sum().backward()
            grads.append(leaf.grad)
        return grads, [module.state_dict() for module in modules]

    want = train(lambda function, *arguments: function(*arguments))
    for run in (None, *(partial(checkpoint, use_reentrant=reentrant) for reentrant in (False, True))):
        torch.testing.assert_close(train(run), want, rtol=0, atol=0)


def test_attention_must_be_asked_for():
    x = torch.randn(9, 2, 8)
    with fp8_autocast(fp8_recipe=DelayedScaling()):
        inside = cpattn.attention(x, x, x)
    assert torch.equal(inside, cpattn.attention(x, x, x))


@pytest.mark.parametrize(
    "message, recipe, dtype",
    [
        ("only DotProductAttention", lambda: DelayedScaling(fp8_dpa=True), torch.float32),
        ("not float64", lambda: None, torch.float64),
        ("fp8_recipe must be", lambda: "delayed", torch.float32),
        ("amax_compute_algo", lambda: DelayedScaling(amax_compute_algo="mean"), torch.float32),
        ("fp8_format", lambda: Float8CurrentScaling(fp8_format="E5M2"), torch.float32),
    ],
)
def test_bad_input(message, recipe, dtype):
    x = torch.ones(2, 1, 8, dtype=dtype)
    with pytest.raises((TypeError, ValueError), match=message), fp8_autocast(fp8_recipe=recipe()):
        cpattn.attention(x, x, x)
