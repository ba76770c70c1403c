"""The cuDNN adapter: against a strict CPU model of its operator, and on the real one under `-m gpu`."""

import random
from contextlib import nullcontext
from itertools import permutations
from unittest import mock

import pytest
import torch

import cpattn
from cpattn import Mask
from cpattn_kernels.backends.cudnn import Cudnn
from support import cases, cudnn_model
from support.cases import Case
from support.flash_models import modelled


def check_random(device, seeds, strategy=None):
    with modelled("cudnn") if device == "cpu" else nullcontext():
        for seed in seeds:
            rng = random.Random(seed)
            mask = Mask(causal=rng.random() < 0.8, bottom_right=rng.random() < 0.5)
            case = cases.random_case(seed, mask=mask, dtype=torch.float16, backend="cudnn", device=device)
            cases.check(case, strategy) if strategy else cases.assert_matches(case, cases.local(case))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs Hopper or data-centre Blackwell")
    return request.param


def test_random_problems(device):
    check_random(device, range(60 if device == "cpu" else 15))


@pytest.mark.parametrize("strategy", cases.STRATEGIES[:4])
@pytest.mark.slow
def test_under_every_strategy(ranks, device, strategy):
    ranks(4, device).run(check_random, device, range(8 if device == "cpu" else 3), strategy)


def calls_of_a_ring():
    with modelled("cudnn"):
        for _ in range(2):  # the first use is checked
            cudnn_model.CALLS.clear()
            cases.check(Case(64, dtype=torch.bfloat16), "p2p")
    return cudnn_model.CALLS


def test_it_is_the_default_for_causal_input_with_one_call_per_round(ranks):
    assert ranks(2).run(calls_of_a_ring) == [[(32, 32, True), (16, 32, False)], [(32, 32, True), (32, 16, False)]]


@pytest.mark.filterwarnings("ignore:cpattn dropped backend .torch_flash")  # which is not modelled here
def test_it_leaves_other_masks_and_a_deterministic_backward_to_others():
    x = torch.ones(4, 1, 8).bfloat16()
    with modelled("cudnn"):
        assert (
            cpattn.explain_backends(x, x, x, Mask(window=(1, 0)))["cudnn"] == "it has no mask but a full or causal one"
        )
        torch.use_deterministic_algorithms(True)
        try:
            assert cpattn.explain_backends(x, x, x)["cudnn"] == "it has no determinism"
            cases.assert_matches(Case(dtype=torch.float16), cases.local(Case(dtype=torch.float16)))
        finally:
            torch.use_deterministic_algorithms(False)
        assert cpattn.explain_backends(*[x.half()] * 3)["cudnn"] is None


def test_a_version_with_faults_at_odd_lengths_is_passed_over():
    x = torch.ones(4, 1, 8).bfloat16()
    with modelled("cudnn"), mock.patch("torch.backends.cudnn.version", lambda: 91002):
        assert "needs cuDNN 9.15.1, and this torch has 91002" in cpattn.explain_backends(x, x, x)["cudnn"]


@pytest.mark.parametrize(
    "major, dim, v_dim", [(9, 256, 256), (9, 192, 128), (9, 130, 200), (10, 192, 128), (10, 136, 8)]
)
def test_wide_heads(major, dim, v_dim):
    case = Case(dim=dim, v_dim=v_dim, dtype=torch.bfloat16, backend="cudnn")
    with modelled("cudnn", major):
        cases.assert_matches(case, cases.local(case))


def test_heads_of_256_are_refused_on_blackwell():
    x = torch.ones(4, 1, 256).bfloat16()
    with modelled("cudnn", major=10):
        assert "up to 192/128" in cpattn.explain_backends(x, x, x)["cudnn"]


def test_a_tile_of_one_head_gets_an_aligned_lse():
    """Its queries start at the fourth row."""
    mask = Mask(causal=True, bottom_right=True)
    case = Case(24, mask, kv_len=21, heads=1, kv_heads=1, dtype=torch.float16, backend="cudnn")
    with modelled("cudnn"):
        cases.assert_matches(case, cases.local(case))


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
@pytest.mark.parametrize("v_dim", [128, 192])
def test_backward_gets_out_and_its_gradient_in_the_layout_of_forward(order, v_dim):
    """`order` is that of q's batch, rows and heads in memory. The gradient of `out` has the reverse order."""

    def reordered(x, axes):
        return torch.empty_permuted(x.shape, (*axes, 3), dtype=x.dtype).copy_(x)

    case = Case(batch=2, dim=192, v_dim=v_dim, dtype=torch.bfloat16, backend="cudnn")
    inputs = case.inputs()
    case.inputs = lambda: inputs | {"q": reordered(inputs["q"], order), "dout": reordered(inputs["dout"], order[::-1])}
    with modelled("cudnn"), mock.patch.object(Cudnn, "needs_check", False):
        cases.assert_matches(case, cases.local(case))


@pytest.mark.filterwarnings("ignore:cpattn dropped backend .torch_flash")  # which is not modelled here
def test_determinism_that_is_switched_on_after_forward_reaches_backward():
    x = torch.randn(1, 8, 1, 8).bfloat16().requires_grad_()
    with modelled("cudnn"):
        cpattn.attention(x, x, x).sum().backward()  # the first use is checked
        cudnn_model.CALLS.clear()
        out = cpattn.attention(x, x, x)
        torch.use_deterministic_algorithms(True)
        try:
            with mock.patch.object(Cudnn, "call_backward", side_effect=AssertionError("it is not deterministic")):
                (grad,) = torch.autograd.grad(out.sum(), x)
        finally:
            torch.use_deterministic_algorithms(False)
    assert cudnn_model.CALLS == [(8, 8, False)]
    torch.testing.assert_close(grad, x.grad, atol=0.05, rtol=0.05)
