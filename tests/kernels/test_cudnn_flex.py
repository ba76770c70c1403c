"""The adapter of `cudnn.flex_attention`: against a strict CPU model, and on the real package under `-m gpu`."""

import math
import random
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

import cpattn
from cpattn import Layout, Mask
from cpattn.planning.blocks import local_block
from cpattn.planning.p2p.choice import P2PProblem
from cpattn.planning.p2p.rank_plan import p2p_plan
from cpattn.reference import dense_mask
from cpattn_kernels.backends.intervals import interval_call
from cpattn_kernels.indexing import row_ops
from cpattn_kernels.runtime import gpu, uploads
from support import any_masks, cases, flash_models, flex_model
from support.cases import Case
from support.flash_models import modelled

CPU = torch.device("cpu")
TREE = Mask.tree([20, 14, 30], [-1, 0, 0])


def on(device):
    return modelled("cudnn_flex") if device == "cpu" else nullcontext()


def flex_case(*arguments, **keywords):
    return Case(*arguments, **{"dtype": torch.float16, "backend": "cudnn_flex"} | keywords)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        x = torch.ones(1, 1, 64, dtype=torch.float16, device="cuda")
        if reason := cpattn.explain_backends(x, x, x)["cudnn_flex"]:
            assert "failed its check" not in reason
            pytest.skip(reason)
    return request.param


def check_random(device, seeds, strategy=None):
    # On a GPU every shape of head is compiled anew.
    fixed = {} if device == "cpu" else {"heads": 4, "kv_heads": 2, "dim": 64, "v_dim": None}
    plain = {"alibi": None, "bias": None, "visible": None, "dtype": torch.float16, "backend": "cudnn_flex"}
    with on(device):
        for seed in seeds:
            make = any_masks.random_case if seed % 3 else cases.random_case
            case = make(seed, **plain, **fixed, device=device, options={"return_max_logit": seed % 4 == 0})
            cases.check(case, strategy) if strategy else cases.assert_matches(case, cases.local(case))


def test_random_problems(device):
    check_random(device, range(60))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", cases.STRATEGIES[:4])
@pytest.mark.long
def test_under_every_strategy(ranks, device, strategy):
    ranks(4, device).run(check_random, device, range(8), strategy)


@pytest.mark.parametrize("major", [gpu.HOPPER, gpu.BLACKWELL])
@pytest.mark.parametrize("dim, v_dim", [(128, 64), (192, 128), (136, 8), (256, 256)])
def test_wide_heads(major, dim, v_dim):
    with modelled("cudnn_flex", major):
        for kv_heads in (1, 2):
            case = flex_case(64, TREE, heads=2, kv_heads=kv_heads, dim=dim, v_dim=v_dim, lse=v_dim < 256)
            cases.assert_matches(case, cases.local(case))


def test_what_it_lacks_on_blackwell_is_refused():
    x = torch.ones(4, 1, 256, dtype=torch.float16)
    with modelled("cudnn_flex", gpu.BLACKWELL):
        assert "no lse gradient" in cpattn.explain_backends(x, x, x, return_lse=True)["cudnn_flex"]


PADDED = [
    Mask.tree([20, 14, 25], [-1, 0, 0]),
    any_masks.frames(64) & Mask(documents=[(2, 30), (33, 64)]),
    any_masks.frames(64) & Mask(documents=[[(0, 64)], [(5, 30), (31, 50)]]),
]


@pytest.mark.parametrize("mask", PADDED)
def test_nan_in_padding_stays_harmless(device, mask):
    visible = dense_mask(mask, 64, 64).expand(2, 1, 64, 64)[:, 0]

    def spoil(inputs):
        for name in ("q", "dout", "k", "v"):
            inputs[name][~visible.any(2 if name in ("q", "dout") else 1)] = math.nan

    clean = flex_case(64, mask, batch=2, dim=64, device=device)
    with on(device):
        cases.assert_matches(clean, cases.local(flex_case(**vars(clean) | {"edit": spoil})))


def shown_by(call):
    """The pairs that the endpoints stand for, as `[batch, queries, keys]` in the rows of the call."""
    passed = (np.arange(call.keys.count) >= call.endpoints()[0, :, :, None]).sum(0)
    return torch.from_numpy(passed % 2 == 0).view(call.batch, call.queries.count, -1)


def test_the_intervals_show_any_mask_exactly():
    for seed in range(100):
        mask, dense = any_masks.random_mask(random.Random(seed), 30, batch=2)
        block = local_block(mask, 30, 30)
        if block.has_work:
            call = interval_call(block, 2, has_padding=False)
            shown = torch.zeros(2, 30, 30, dtype=torch.bool)
            shown[:, call.queries.index(CPU)[:, None], call.keys.index(CPU)] = shown_by(call)
            assert torch.equal(shown, dense.expand(2, 1, 30, 30)[:, 0]), seed


@pytest.mark.parametrize("name", any_masks.IRREGULAR)
def test_an_irregular_mask_is_one_call_that_copies_nothing(name):
    case = flex_case(64, any_masks.IRREGULAR[name](64), batch=2, backend=None)
    with modelled("cudnn_flex"):
        cases.local(case)
        flex_model.CALLS.clear()
        with mock.patch.object(row_ops, "take", side_effect=AssertionError):
            cases.assert_matches(case, cases.local(case))
    assert flex_model.CALLS == [(64, 64)]


def test_the_steps_of_a_staircase_join_into_few_intervals_on_any_rank():
    layout = Layout.zigzag(1024, 8)
    ring = p2p_plan(P2PProblem(any_masks.frames(1024, 256), layout, layout, (0,) * 8, 1), 5)
    for block in (ring.forward[0].local, *(each.remote for each in ring.rounds)):
        assert interval_call(block, 1, has_padding=False).endpoints().shape[1] <= 5


def test_one_plan_serves_every_layer_in_both_directions():
    x = torch.randn(1, 64, 2, 8, dtype=torch.float16, requires_grad=True)
    with modelled("cudnn_flex"):
        cpattn.attention(x, x, x, any_masks.binary_tree(64))
        flex_model.PLANS.clear()
        y = x
        for _ in range(3):
            y = cpattn.attention(y, y, y, Mask.tree([20, 14, 30], [-1, 0, 0]))
        y.sum().backward()
    assert [x.shape] == flex_model.PLANS


def test_a_plan_outlives_the_caches_once_a_graph_is_captured():
    x = torch.ones(1, 64, 2, 8, dtype=torch.float16)
    with modelled("cudnn_flex"), mock.patch.dict(uploads._KEPT_FOR_GRAPHS, clear=True):
        cpattn.attention(x, x, x, TREE)
        with mock.patch.object(gpu, "is_capturing", lambda device: True):
            uploads.keep_if_capturing(CPU)
            with pytest.raises(RuntimeError, match="Run the step once with the same mask"):
                cpattn.attention(x, x, x, any_masks.binary_tree(64))
        flash_models.forget_choices()
        kept = [getattr(each, "mask", None) for each in uploads._KEPT_FOR_GRAPHS.values()]
        assert any(isinstance(each, flex_model.MaskPlan) and each.shapes[0][0] == x.shape for each in kept)


def test_a_request_for_determinism_reaches_the_kernel(monkeypatch):
    x = torch.randn(9, 1, 2, 8, dtype=torch.bfloat16, requires_grad=True)
    for allowed in "10":
        monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", allowed)
        with modelled("cudnn_flex"):
            cpattn.DotProductAttention(2, 8, window_size=(3, 0))(x, x, x).sum().backward()
        assert flex_model.DETERMINISTIC[-1] == (allowed == "0")


def test_naming_it_without_the_extra_gives_the_command_that_installs_it():
    with modelled("torch_flash"), pytest.raises(ValueError, match=r'not installed. Run `pip install ".\[gpu\]"`'):
        cases.local(flex_case())
