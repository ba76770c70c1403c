"""`FusedScaleMaskSoftmax` and its functions, on the PyTorch path and in Triton."""

import math
from unittest import mock

import pytest
import torch

import cpattn
from cpattn.modules.te.masks import MASK_TYPES
from support import cases
from support.cases import Case


def hide(scores, mask):
    return scores.masked_fill_(mask, -10_000.0)


def assert_is_softmax(function, x, hidden, scale):
    """Against fp64, to the roundings of the weights, of their gradient, and of a large exponent."""
    before, upstream = x.clone(), torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x)
    got = function(x := x.requires_grad_())
    exact = x.detach().double().requires_grad_()
    powers = (exact * scale).exp() * ~hidden
    want = powers / powers.sum(-1, keepdim=True).clamp_min(1e-300)
    assert got.dtype == x.dtype and torch.equal(x, before) and not (got * hidden).any()
    tolerance = 2 * torch.finfo(x.dtype).eps + 8 * torch.finfo(torch.float32).eps * (x.dtype != torch.float64) + 1e-14
    (dx,), (dexact,) = torch.autograd.grad(got, x, upstream), torch.autograd.grad(want, exact, upstream.double())
    assert (got - want).abs().max() <= tolerance * want.max()
    assert (dx - dexact).abs().max() <= tolerance * abs(scale) * want.max() * upstream.abs().max()


def check_module(device, dtype, fused):
    torch.manual_seed(0)
    for kind in MASK_TYPES:
        for queries, keys in ((7, 5), (3, 33), (2, 4100)):
            x = torch.randn(2, 2, queries, keys).to(device, dtype)
            query, key = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
            mask, real = None, torch.tensor([[queries - 1, keys - 2], [queries, 2]], device=device).view(2, 2, 1, 1, 1)
            diagonal = keys - queries if "bottom_right" in kind else 0
            if "padding" in kind:
                mask = (query >= real[:, 0]) | (key >= real[:, 1])
                diagonal = real[:, 1] - real[:, 0] if "bottom_right" in kind else 0
            elif kind == "arbitrary":
                mask = (torch.rand(1, 1, queries, keys, device=device) < 0.5) | (query == 1)
            hidden = (key > query + diagonal) & ("causal" in kind) | (False if mask is None else mask)
            module = cpattn.FusedScaleMaskSoftmax(hide)
            assert_is_softmax(lambda x, f=module, given=(mask, kind, 0.7): f(x, *given), x, hidden, 0.7)
            assert module.is_kernel_available(mask, *x.shape) == fused


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_every_mask_type_in_pytorch(dtype):
    check_module("cpu", dtype, fused=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_mask_type_in_triton(with_triton, dtype):
    with_triton(1, check_module, dtype, True)


def check_functions(device):
    x, ones = torch.randn(2, 3, 5, 9, device=device).half(), torch.ones(5, 9, device=device).bool()
    mask = torch.rand(2, 1, 5, 9, device=device) < 0.4
    for function, given, hidden in (
        (lambda x: cpattn.ScaledSoftmax.apply(x, -2.0), x, ~ones),
        (lambda x: cpattn.ScaledMaskedSoftmax.apply(x, mask, -2.0), x, mask),
        (lambda x: cpattn.ScaledUpperTriangMaskedSoftmax.apply(x, -2.0), x[0], ones.triu(1)),
        (lambda x: cpattn.ScaledAlignedCausalMaskedSoftmax.apply(x, -2.0), x, ones.triu(5)),
        (lambda x: cpattn.ScaledAlignedCausalMaskedSoftmax.apply(x, -2.0), x.mT, ones.T.triu(-3)),
    ):
        assert_is_softmax(function, given.clone(), hidden, -2.0)
    assert cpattn.ScaledMaskedSoftmax.apply(x.masked_fill(mask, math.nan), mask, 1.0).isfinite().all()
    assert cpattn.ScaledSoftmax.apply(x[:0], 1.0).shape == (0, 3, 5, 9)


def test_the_functions_in_pytorch():
    check_functions("cpu")


def check_unfused(device):
    check_functions(device)
    for case in (Case(20, cpattn.Mask(window=(5, 2)), dim=300, lse=True), Case(3, cpattn.Mask(), kv_len=600, heads=2)):
        case.dtype, case.device, case.backend = torch.float16, device, "unfused"
        cases.assert_matches(case, cases.local(case))
    with mock.patch.dict("os.environ", NVTE_MASKED_SOFTMAX_FUSION="0"):
        module = cpattn.FusedScaleMaskSoftmax(spy := mock.Mock(side_effect=hide))
    module(torch.ones(1, 1, 2, 2, device=device), None, "causal")
    assert spy.call_count == 1


def test_the_functions_the_unfused_backend_and_the_switch_in_triton(with_triton):
    with_triton(1, check_unfused)


@pytest.mark.parametrize(
    "message, arguments",
    [
        ("batch, heads", (torch.ones(2, 2), None, "causal")),
        ("attn_mask_type must be", (torch.ones(1, 1, 2, 2), None, "window")),
        ("needs a mask", (torch.ones(1, 1, 2, 2), None, "padding")),
        ("boolean", (torch.ones(1, 1, 2, 2), torch.ones(1, 1, 2, 2), "arbitrary")),
        ("mask must be", (torch.ones(1, 1, 2, 2), torch.ones(1, 1, 2, 3).bool(), "arbitrary")),
    ],
)
def test_bad_input(message, arguments):
    with pytest.raises((TypeError, ValueError), match=message):
        cpattn.FusedScaleMaskSoftmax(hide)(*arguments)
