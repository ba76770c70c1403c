"""The score options: on one rank, under every strategy, and as the table in the docs states them."""

import math
import warnings
from contextlib import nullcontext
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import cpattn
from cpattn import Mask
from cpattn.ops import operators
from cpattn.ops.prepare import place, prepare
from cpattn.reference import dropout_pattern
from cpattn_kernels.backends.package import FromPackage
from cpattn_kernels.backends.tiled import Tiled
from cpattn_kernels.dispatch import dispatcher, preference, tuning
from cpattn_kernels.kernel import Request
from cpattn_kernels.runtime import gpu, launch
from support import cases, flash_models, gluon_model, manual, nccl_rules
from support.cases import STRATEGIES, Case

ALL = (True,) * 4
OWN_KERNELS = ("triton", "hopper")
OPTIONS = {
    "every `Mask`": {"mask": Mask(causal=True, prefix=4, chunk=9, documents=[[(0, 11), (13, 24)], [(5, 22)]])},
    "cross attention": {"kv_len": 31, "mask": Mask(causal=True, bottom_right=True)},
    "`d_qk != d_v`": {"dim": 16, "v_dim": 8},
    "head size above 256": {"dim": 264},
    "fp32": {"dtype": torch.float32},
    "fp64": {"dtype": torch.float64},
    "FP8": {"dtype": torch.float32, "fp8": True},
    "`sinks`": {"sinks": True},
    "`return_lse`": {"lse": True},
    "`softcap`": {"options": {"softcap": 1.5}},
    "`alibi_slopes`": {"alibi": (True, True)},
    "`bias`": {"bias": ALL, "bias_grad": False},
    "gradient of `bias`": {"bias": ALL},
    "`visible`": {"visible": ALL},
    "`dropout_p`": {"options": {"dropout_p": 0.25, "seed": 7}},
    "`return_max_logit`": {"options": {"return_max_logit": True}},
}


def documented():
    return manual.table("options.md", "## Support")


def test_the_table_lists_every_option_strategy_and_backend():
    assert list(documented()) == list(OPTIONS)
    assert all(set(row) == {*STRATEGIES[:4], *preference.BACKENDS} for row in documented().values())


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.long
@pytest.mark.slow
def test_the_table_is_true(ranks, option):
    row = documented()[option]
    for strategy in STRATEGIES[:4]:
        assert row[strategy] == "yes"
        ranks(4).run(cases.check, Case(batch=2, **OPTIONS[option]), strategy)
    for name in filter(flash_models.available, preference.BACKENDS):
        if name in OWN_KERNELS:
            continue
        with nullcontext() if name in ("cpu", "unfused", "tiled") else flash_models.modelled(name):
            check_cell(option, name, row[name])
    if find_spec("triton"):
        ranks(2, "interpreter").run(check_own_kernels, option, row)


def check_own_kernels(option, row):
    name = OWN_KERNELS[dist.get_rank()]
    with gluon_model.on_hopper() if name == "hopper" else nullcontext():
        check_cell(option, name, row[name])


def check_cell(option, name, cell):
    case = Case(**{"batch": 2, "heads": 2, "dtype": torch.float16, "backend": name} | OPTIONS[option])
    case.dtype = torch.float16 if case.fp8 else case.dtype
    if cell == "yes":
        with cases.unchecked():
            cases.assert_matches(case, cases.local(case))
    else:
        with pytest.raises(ValueError, match=f"backend='{name}' cannot run this call"):
            cases.local(case)


@pytest.mark.parametrize("backend", [None, "tiled"])
def test_random_options(backend):
    for seed in range(250):
        case = cases.random_case(seed, with_options=True, backend=backend)
        cases.assert_matches(case, cases.local(case))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.filterwarnings("ignore:cpattn is using its slow")
def test_all_options_together_over_many_tiles(device, dtype, fused):
    options = {} if fused else {"softcap": 5.0, "dropout_p": 0.2, "seed": 3, "return_max_logit": True}
    tensors = {"sinks": True, "alibi": (True,), "bias": (True, False, True), "visible": (True, True)}
    mask = Mask(window=(600, 40), bottom_right=True)
    case = Case(700, mask, 1100, heads=2, lse=True, options=options, bias_grad=not fused, **tensors)
    case.dtype, case.device = dtype, device
    cases.assert_matches(case, cases.local(case))


def hide_with_the_bias(inputs):
    inputs["bias"][inputs["bias"] < 0] = -math.inf
    inputs["bias"][:, :, 3] = -math.inf
    inputs["sinks"][0] = -math.inf


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("bias_grad", [False, True])
def test_a_bias_of_minus_infinity_may_hide_whole_rows(ranks, strategy, bias_grad):
    ranks(2).run(cases.check, Case(bias=ALL, sinks=True, bias_grad=bias_grad, edit=hide_with_the_bias), strategy)


def check_own_key_bias(strategy):
    """A bias that broadcasts over queries belongs to the queries of the rank that passes it."""
    cp, inputs = cases.context(strategy), Case().inputs()
    sharding, biases = cp.sharding(24), inputs["dlse"][0, : cp.size].clone().requires_grad_()
    own = biases[cp.rank].detach().requires_grad_()
    cpattn.attention(
        *(sharding.shard(inputs[name], 1) for name in "qkv"), None, sharding, bias=own
    ).square().sum().backward()
    owner = sharding.unshard(torch.full([24 // cp.size], cp.rank), 0)
    cpattn.reference_attention(*map(inputs.get, "qkv"), bias=biases[owner]).square().sum().backward()
    torch.testing.assert_close(own.grad, biases.grad[cp.rank])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_bias_per_key_stays_with_its_rank(ranks, strategy):
    ranks(4).run(check_own_key_bias, strategy)


def test_a_bias_per_key_travels_as_one_row(ranks):
    sent = []
    for bias in (None, None, (True,)):
        ranks(2).run(cases.check, Case(256, bias=bias), "a2a")
        sent.append(nccl_rules.bytes_sent([call for call in ranks(2).logs[0] if call.kind == "all_to_all"], 0))
    assert sent[2] - sent[1] == 3 * 256 * 8


def nan_in_padding(inputs):
    inputs["dout"][:, 20:] = inputs["q"][:, 20:] = inputs["v"][:, 20:] = math.nan


def test_padding_stays_out_of_the_sinks_gradient():
    mask = Mask(causal=True, cu_seqlens=[0, 20])
    cases.assert_matches(Case(24, mask, sinks=True), cases.local(Case(24, mask, sinks=True, edit=nan_in_padding)))


def check_revealed_dropout(strategy):
    """With the identity as V, the output is the weights after dropout."""
    cp = cases.context(strategy)
    torch.manual_seed(cp.rank)  # no seed is passed, and the generators differ
    sharding, inputs, mask = cp.sharding(16), Case(16, dim=16, kv_heads=4).inputs(), Mask(causal=True)
    whole = [
        x.requires_grad_() for x in (inputs["q"], inputs["k"], torch.eye(16).double()[None, :, None].repeat(1, 1, 4, 1))
    ]
    local = [sharding.shard(x.detach(), 1).requires_grad_() for x in whole]
    out = cpattn.attention(*local, mask, sharding, dropout_p=0.5)
    kept = sharding.unshard(out.detach(), 1) != 0
    assert 0.4 < kept.sum() / (4 * 16 * 17 / 2) < 0.6
    weights = cpattn.reference_attention(*whole[:2], whole[2].detach(), mask) * kept * 2
    want = torch.einsum("bqhk,bkhd->bqhd", weights, whole[2])
    grads = torch.autograd.grad(out, local, sharding.shard(inputs["dout"], 1))
    torch.testing.assert_close(grads, [sharding.shard(x, 1) for x in torch.autograd.grad(want, whole, inputs["dout"])])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_gradients_follow_the_revealed_dropout_pattern(ranks, strategy):
    ranks(2).run(check_revealed_dropout, strategy)


def check_checkpointed_dropout(strategy):
    sharding, results = cases.context(strategy).sharding(24), []

    def layer(x):
        return x + cpattn.attention(x, x, x, Mask(causal=True), sharding, dropout_p=0.5)

    for reentrant in (None, False, True):
        torch.manual_seed(0)
        x = leaf = sharding.shard(Case().inputs()["q"], 1).requires_grad_()
        for _ in range(2):
            x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
        x.square().sum().backward()
        results.append(leaf.grad)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_checkpointing_replays_dropout(ranks, strategy):
    ranks(2).run(check_checkpointed_dropout, strategy)


def drop_in_subgroups():
    torch.manual_seed(0)
    sharding, x = cpattn.ContextParallel(dist.new_subgroups(2)[0]).sharding(16), torch.randn(8, 2, 4)
    return cpattn.attention(x, x, x, None, sharding, dropout_p=0.5)


def test_groups_with_equal_generators_drop_differently(ranks):
    results = ranks(4).run(drop_in_subgroups)
    assert not torch.equal(results[0], results[2])


def test_the_seed_is_an_integer_a_tensor_or_the_generators_state():
    x = torch.randn(9, 2, 4)

    def drop(seed=None):
        return cpattn.attention(x, x, x, dropout_p=0.5, seed=seed)

    assert torch.equal(drop(5), drop(torch.tensor([5]))) and not torch.equal(drop(5), drop(5 + 2**32))
    torch.manual_seed(1)
    first, second = drop(), drop()
    torch.manual_seed(1)
    assert torch.equal(first, drop()) and not torch.equal(first, second)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_the_dropout_pattern_is_unbiased_and_uncorrelated(p):
    patterns = torch.stack([dropout_pattern(seed, p, (2, 4, 256, 256)) for seed in (0, 1)])
    noise = (patterns.double() - (1 - p)) / math.sqrt(p * (1 - p))
    products = [noise, noise * noise.mT.roll(1, 0), *(noise * noise.roll(1, axis) for axis in range(5))]
    products.append(products[-1] * products[-1].roll(1, 3))  # the corners of a rectangle
    for product in products:
        assert product.mean().abs() < 6 / math.sqrt(noise.numel())
    for axis in (3, 4):  # each row and each column scatters as coins do
        assert noise.sum(axis).var() / 256 == pytest.approx(1, abs=0.1)


def check_deterministic(strategy, device):
    case = Case(300, heads=6, dim=16, dtype=torch.bfloat16, device=device, sinks=True)
    torch.use_deterministic_algorithms(True)  # this also fills uninitialised memory with NaN
    try:
        for case.bias, case.options in ((None, {}), ((True,), {"dropout_p": 0.1, "seed": 1})):
            first, second = (cases.sharded(case, cases.context(strategy)) for _ in range(2))
            assert all(torch.equal(first[name], second[name]) for name in first)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("strategy", STRATEGIES[:4])
def test_deterministic_reruns_are_bit_identical(ranks, strategy, device):
    ranks(4, device).run(check_deterministic, strategy, device)


def test_the_operator_meets_torchs_contract():
    inputs = Case(8, bias=ALL, sinks=True, visible=(True,)).inputs()
    given = {name: inputs[name].requires_grad_() for name in ("q", "k", "v", "bias", "sinks")}
    call = prepare(
        **given,
        placement=place(None, None, None),
        visible=inputs["visible"],
        dropout_p=0.1,
        return_max_logit=True,
    )
    assert set(torch.library.opcheck(operators.forward, call.flatten()).values()) == {"SUCCESS"}


def test_only_what_needs_it_leaves_the_fused_kernel():
    with mock.patch.object(Tiled, "forward", side_effect=AssertionError):
        cases.local(Case(bias=ALL, alibi=(True,), visible=ALL, sinks=True, lse=True))
    with mock.patch.object(Tiled, "backward", side_effect=AssertionError):
        cases.local(Case(options={"return_max_logit": True}))
    x = torch.ones(2, 1, 8)
    assert cpattn.explain_backends(x, x, x, dropout_p=0.1)["cpu"] == "it has no dropout"


def test_falling_back_on_a_gpu_warns_once_with_the_reason():
    flash_models.forget_choices()
    with (
        mock.patch.object(gpu, "capability", lambda device: 9),
        mock.patch.object(FromPackage, "missing", lambda self: None),
        mock.patch.object(launch, "is_installed", lambda: False),
        mock.patch.object(tuning, "results_for", lambda request: None),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        for features in (["dropout"], ["dropout"], ["dropout", "max logit"]):  # as in forward and backward
            request = Request(torch.device("cuda", 0), torch.bfloat16, 64, 64, frozenset(features))
            assert dispatcher.choose(request).name == "tiled"
    flash_models.forget_choices()
    assert len(caught) == 1 and "flash_attn_2: it has no dropout" in str(caught[0].message)
