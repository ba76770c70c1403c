"""Extreme values, and ways of differentiating other than backward: right, or refused."""

import math

import pytest
import torch
from torch.autograd import forward_ad

import cpattn
from cpattn import DotProductAttention, Mask, MultiheadAttention, attention, reference_attention
from support import cases

pytestmark = pytest.mark.filterwarnings("ignore:cpattn is using its slow", "ignore:.*torch.jit.script")
X = torch.randn(1, 6, 2, 8, generator=torch.Generator().manual_seed(0))


def attend(x):
    return attention(x, x, x, Mask(causal=True))


def with_dual(function):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(X, torch.ones_like(X)))


def backward_of_a_dual(dout):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(attend(x), x, dout)


@pytest.mark.parametrize(
    "message, differentiate",
    [
        ("forward-mode", lambda: torch.func.jvp(attend, (X,), (X,))),
        ("forward-mode", lambda: torch.func.jacfwd(attend)(X)),
        ("forward-mode", lambda: torch.func.jvp(torch.func.vmap(attend), (X[None],), (X[None],))),
        (
            "forward-mode",
            lambda: torch.func.jvp(lambda sinks: attention(X, X, X, sinks=sinks), *[(torch.ones(2),)] * 2),
        ),
        ("forward-mode", lambda: torch.func.jvp(lambda x: DotProductAttention(2, 8)(x, x, x), (X,), (X,))),
        ("forward-mode", lambda: with_dual(attend)),
        ("forward-mode", lambda: with_dual(backward_of_a_dual)),
        ("torch.func.grad", lambda: torch.func.grad(lambda x: attend(x).sum())(X)),
        ("torch.func.grad", lambda: torch.func.grad(lambda x: torch.func.vmap(attend)(x).sum())(X[None])),
    ],
)
def test_other_derivatives_are_refused(message, differentiate):
    with pytest.raises(NotImplementedError, match=f"{message}.*torch.autograd.grad"):
        differentiate()


def test_a_constant_attention_may_run_beside_other_derivatives():
    want = attend(X)
    torch.testing.assert_close(with_dual(lambda dual: forward_ad.unpack_dual(dual * attend(X)).tangent), want)
    torch.testing.assert_close(torch.func.grad(lambda x: (x * attend(X)).sum())(X), want)


def test_a_mask_first_made_under_a_transform_serves_compiled_calls():
    """The module caches its mask, which must not stay wrapped in the transform's tensor."""
    cpattn.clear_caches()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: DotProductAttention(2, 8)(x, x, x), (X,), (X,))
    module, x = DotProductAttention(2, 8), X.clone().requires_grad_()
    torch.testing.assert_close(torch.compile(module, backend="aot_eager", fullgraph=True)(x, x, x), module(x, x, x))


@pytest.mark.parametrize("option", [{"softcap": 1e39}, {"softcap": 1e-46}, {"scale": -1e39}])
def test_numbers_that_the_scores_cannot_hold_are_refused(option):
    with pytest.raises(ValueError, match=r"torch\.float32, the dtype of the scores"):
        attention(X, X, X, **option)


def check_rows_hidden_by_their_bias(device, backends=("triton",), dtypes=(torch.float32,)):
    torch.manual_seed(0)
    for backend in backends:
        for dtype in dtypes:
            for lowest in (torch.finfo(dtype).min, -1e9 if dtype == torch.float32 else -1e18):
                hidden = torch.rand(64, 64, device=device) < 0.3
                hidden[:3] = True
                bias = torch.randn(64, 64, dtype=dtype, device=device).masked_fill(hidden, lowest)
                leaves = [torch.randn(64, 2, 16, dtype=dtype, device=device, requires_grad=True) for _ in range(3)]
                got = attention(*leaves, bias=bias, backend=backend)
                want = reference_attention(*(x.double() for x in leaves), ~hidden, bias=bias.double()).to(dtype)
                dout = torch.randn_like(got)
                results = [[out, *torch.autograd.grad(out, leaves, dout)] for out in (got, want)]
                torch.testing.assert_close(*results)


def test_a_hugely_negative_bias_hides_as_minus_infinity_does():
    check_rows_hidden_by_their_bias("cpu", ("cpu", "tiled"), (torch.float32, torch.float64))


def test_a_hugely_negative_bias_hides_in_triton_too(with_triton):
    with_triton(2, check_rows_hidden_by_their_bias)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mask", [None, Mask(causal=True), Mask(window=(3, 0))])
def test_nan_is_never_swallowed(dtype, mask):
    for length in (1, 3, 7, 15, 16, 20):
        for poisoned, position in ((0, 0), (0, -1), (1, 0), (1, -1)):
            qkv = torch.randn(3, length, 2, 8, dtype=dtype)
            qkv[poisoned, position, 0, 0] = math.nan
            assert attention(*qkv, mask)[reference_attention(*qkv, mask).isnan()].isnan().all()


@pytest.mark.parametrize("key", [torch.ones(5, 8), torch.ones(8), torch.ones(5, 2, 4), torch.ones(4, 2, 8)])
def test_multihead_attention_raises_what_torchs_callers_catch(key):
    query = value = torch.ones(5, 2, 8)
    for caught in (AssertionError, ValueError):
        with pytest.raises(caught, match="query, key and value"):
            MultiheadAttention(8, 2)(query, key, value, need_weights=False)


@pytest.mark.parametrize("backend", ["cpu", "unfused", "tiled"])
@pytest.mark.parametrize("scale", [0.0, -0.0, -0.4, 1e-50, -1e-50])
def test_a_scale_of_zero_or_less(backend, scale):
    for length, mask, dtype in (
        (9, Mask(causal=True), torch.float64),
        (800, Mask(causal=True), torch.float32),
        (40, Mask(causal=True, window=(7, 0), cu_seqlens=[0, 3, 40]), torch.bfloat16),
    ):
        case = cases.Case(length, mask, heads=2, dtype=dtype, scale=scale, backend=backend, lse=True)
        cases.assert_matches(case, cases.local(case))


def test_backward_under_autocast_keeps_the_precision_of_forward():
    x = torch.randn(1, 40, 2, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    loss = cpattn.attention(x, x, x, Mask(causal=True), backend="tiled").square().sum()
    (want,) = torch.autograd.grad(loss, x, retain_graph=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(torch.autograd.grad(loss, x)[0], want)
