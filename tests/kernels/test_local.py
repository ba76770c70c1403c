"""Attention on one rank: the CPU backends, the operator's contract, and the reference itself."""

from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

import cpattn
from cpattn import Mask
from cpattn.planning.blocks import local_block
from cpattn_kernels.accumulators import SoftmaxAccumulator, merge_
from cpattn_kernels.backends.cpu import Cpu
from cpattn_kernels.dispatch import preference
from cpattn_kernels.kernel import Grads, Queries
from cpattn_kernels.scores import Scores
from support import cases
from support.cases import Case

BACKENDS = ["cpu", "unfused", "tiled"]
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_problems(backend, dtype):
    for seed in range(DTYPES.index(dtype), 160, len(DTYPES)):
        case = cases.random_case(seed, backend=backend, dtype=dtype)
        cases.assert_matches(case, cases.local(case))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:cpattn is using its slow")
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_problems_on_a_gpu(dtype):
    for seed in range(40):
        case = cases.random_case(seed, longest=1500 if seed % 4 == 0 else 48, dtype=dtype, device="cuda")
        cases.assert_matches(case, cases.local(case))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "mask",
    [
        Mask(causal=True),
        Mask(window=(1100, 30)),
        Mask(window=(200, -1)),
        Mask(causal=True, cu_seqlens=[0, 1200, 1500]),
    ],
)
@pytest.mark.slow
def test_lengths_that_span_many_tiles(backend, mask):
    case = Case(1537, mask, heads=2, kv_heads=1, backend=backend, lse=True)
    cases.assert_matches(case, cases.local(case))


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_strides(backend):
    case = Case(batch=2, backend=backend)
    inputs = case.inputs()
    odd = {name: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0) for name, x in inputs.items() if x.ndim == 4}
    case.inputs = lambda: inputs | odd
    cases.assert_matches(case, cases.local(case))


def test_packed_form_and_broadcast_gradient():
    q, k, v = (torch.randn(9, heads, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 1, 1))
    mask = Mask(causal=True, cu_seqlens=torch.tensor([0, 4, 9], dtype=torch.int32))
    results = []
    for function in (cpattn.attention, cpattn.reference_attention):
        out, lse = function(q, k, v, mask, return_lse=True)
        assert out.shape == (9, 4, 8) and lse.shape == (4, 9)
        results.append([out, lse, *torch.autograd.grad(out.sum() + lse.sum(), (q, k, v))])
    torch.testing.assert_close(*results)


class LargestTensor(TorchDispatchMode):
    elements = pairs = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            queries, keys = arguments[0].shape[2], arguments[1].shape[2]
            is_causal = len(arguments) > 4 and arguments[4]  # then it stops at the next multiple of 512 keys
            self.pairs += sum(min(query // 512 * 512 + 512, keys) if is_causal else keys for query in range(queries))
        for x in result if isinstance(result, tuple) else [result]:
            self.elements = max(self.elements, x.numel() if isinstance(x, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mask", [Mask(causal=True), Mask(window=(1024, 0)), Mask(cu_seqlens=[0, 1000, 3000, 8192])])
@pytest.mark.slow
def test_hidden_blocks_are_skipped_and_nothing_quadratic_is_built(backend, mask):
    x, block = torch.randn(1, 8192, 4 if backend == "cpu" else 1, 2), local_block(mask, 8192, 8192)
    with LargestTensor() as seen:
        running = SoftmaxAccumulator(x, 2)
        preference.BACKENDS[backend].forward(x, x, x, block, Scores(1.0), running)
        preference.BACKENDS[backend].backward(
            Queries(x, *running.result(), x), x, x, block, Scores(1.0), Grads.like(x, x, x)
        )
    assert seen.elements <= 256 * 2048  # one tile's mask
    assert seen.pairs <= 1.15 * block.bands.pairs().sum()


def test_the_merge_is_associative_and_survives_extremes():
    torch.manual_seed(0)
    outs, lses = torch.randn(3, 5, 4, dtype=torch.float64), torch.randn(3, 5, 1, dtype=torch.float64)
    lses[0, 0], lses[1, 1], lses[:, 2] = 2000, -torch.inf, -torch.inf
    outs[1, 1] = outs[:, 2] = 0
    want = (lses.softmax(0).nan_to_num() * outs).sum(0), lses.logsumexp(0)
    for first, *others in ((0, 1, 2), (2, 0, 1), (1, 2, 0)):
        out, lse = outs[first].clone(), lses[first].clone()
        for other in others:
            merge_(out, lse, outs[other], lses[other])
        torch.testing.assert_close((out, lse), want)


def test_the_reference_agrees_with_pytorch_for_every_form_of_mask():
    q, k, v = (torch.randn(2, 7, heads, 5, dtype=torch.float64) for heads in (4, 2, 2))
    dense = torch.ones(7, 7, dtype=torch.bool).tril().triu(-2)
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    want = scaled_dot_product_attention(*heads_first, dense, enable_gqa=True).transpose(1, 2)
    for mask in (dense, Mask(window=(2, 0)), lambda b, h, i, j: (j <= i) & (i - j <= 2)):
        torch.testing.assert_close(cpattn.reference_attention(q, k, v, mask), want)


def test_ragged_lengths_in_the_reference_equal_separate_runs():
    q, k = torch.randn(8, 2, 4), torch.randn(9, 2, 4)
    got = cpattn.reference_attention(q, k, k, Mask(cu_seqlens=[0, 3, 7], cu_seqlens_kv=[0, 5, 9]))
    parts = [cpattn.reference_attention(a, b, b) for a, b in ((q[:3], k[:5]), (q[3:7], k[5:]))]
    torch.testing.assert_close(got, torch.cat([*parts, torch.zeros(1, 2, 4)]))


def test_the_dispatcher_says_why_it_passes_over_a_backend():
    x = torch.randn(3, 1, 8)
    reasons = cpattn.explain_backends(x, x, x)
    assert [name for name, reason in reasons.items() if reason is None] == BACKENDS
    assert "GPU" in reasons["torch_flash"]


def test_autocast_casts_as_pytorch_does():
    q, v = torch.randn(1, 9, 2, 8), torch.randn(1, 9, 2, 8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        got = cpattn.attention(q, q, v)
    assert torch.equal(got, cpattn.attention(q.bfloat16(), q.bfloat16(), v))


@pytest.mark.parametrize("mask", [None, Mask(causal=True, cu_seqlens=[0, 2, 5])])
def test_the_result_may_be_changed_in_place(mask):
    x = torch.randn(1, 6, 2, 8, requires_grad=True)
    want = cpattn.attention(x, x, x, mask).detach() * 2
    assert torch.equal(cpattn.attention(x, x, x, mask).mul_(2), want)


def test_a_second_derivative_is_refused():
    x = torch.randn(1, 4, 1, 8, requires_grad=True)
    (grad,) = torch.autograd.grad(cpattn.attention(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        grad.sum().backward()


@pytest.mark.parametrize("window, batch", [((1024, 0), 1), ((100, 0), 2), ((300, 500), 1)])
def test_a_long_window_takes_few_calls_on_a_cpu(window, batch):
    case = Case(2600, Mask(window=window, documents=[(7, 2590)]), batch=batch, heads=2, kv_heads=1, dim=4, lse=True)
    with mock.patch.object(Cpu, "call_forward", autospec=True, side_effect=Cpu.call_forward) as call:
        cases.assert_matches(case, cases.local(case))
    assert max(len(each.args[1]) for each in call.call_args_list) > batch  # some tiles share a call
