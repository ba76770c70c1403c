"""The CUDA adapters: against strict CPU models of their operators, and on the real ones under `-m gpu`."""

import os
import random
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import accumulate
from unittest import mock

import numpy as np
import pytest
import torch

import cpattn
from cpattn import Layout, Mask
from cpattn.planning.blocks import local_block
from cpattn.planning.p2p.choice import P2PProblem
from cpattn.planning.p2p.rank_plan import p2p_plan
from cpattn_kernels.backends import flash_attn, package, packing
from cpattn_kernels.backends.torch_flash import TorchFlash
from cpattn_kernels.bands import Bands
from cpattn_kernels.dispatch import preference, selfcheck
from cpattn_kernels.indexing.ranges import Ranges
from cpattn_kernels.kernel import Block, Request
from cpattn_kernels.runtime import gpu
from support import any_masks, cases, flash_models
from support.cases import Case
from support.flash_models import modelled

NAMES = ["torch_flash", "flash_attn_2", "flash_attn_3", "flash_attn_4"]
CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=NAMES)
def backend(request, device):
    name = request.param
    if device == "cuda":
        x = torch.ones(1, 1, 64, dtype=torch.bfloat16, device=device)
        if reason := cpattn.explain_backends(x, x, x)[name]:
            assert "failed its check" not in reason
            pytest.skip(reason)
    elif not flash_models.available(name):
        pytest.skip("run scripts/fetch-flash-attn for the released package's Python layer")
    with modelled(name) if device == "cpu" else nullcontext():
        yield name


EDGE_CASES = [
    Case(8, Mask(causal=True), kv_len=4),  # flash-attn 2 would drop the right edge
    Case(4, Mask(causal=True), kv_len=8),
    Case(8, Mask(causal=True, bottom_right=True), kv_len=4),  # rows without keys
    Case(12, Mask(window=(9, -1)), kv_len=4),  # flash-attn 2 would invent a right edge
    Case(12, Mask(window=(9, 1)), kv_len=4),
    Case(1, Mask(), kv_len=9),
    Case(9, Mask(), kv_len=1),
    Case(300, Mask(window=(40, 20), cu_seqlens=[0, 5, 5, 170, 290]), batch=2, dim=64),
    Case(200, Mask(causal=True), dim=192, v_dim=128),
    Case(50, Mask(causal=True, window=(0, 0)), lse=True),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_edge_cases(backend, device, dtype):
    for case in EDGE_CASES:
        case = Case(**vars(case) | {"dtype": dtype, "backend": backend, "device": device})
        cases.assert_matches(case, cases.local(case))


def test_random_problems(backend, device):
    for seed in range(60):
        make = cases.random_case if seed < 52 or seed % 2 else any_masks.random_case
        case = make(seed, dtype=torch.float16, backend=backend, device=device)
        cases.assert_matches(case, cases.local(case))


def test_options_that_the_operator_can_express(backend, device):
    for seed in range(10):
        options = {} if backend == "torch_flash" else {"softcap": 2.0}
        case = cases.random_case(seed, dtype=torch.float16, backend=backend, device=device, sinks=True, options=options)
        cases.assert_matches(case, cases.local(case))


@pytest.mark.skipif(not flash_models.available("flash_attn_4"), reason="run scripts/fetch-flash-attn")
@pytest.mark.parametrize("dim, v_dim", [(192, 128), (160, 64), (256, 256)])
def test_flash_attn_4_takes_wide_heads_on_blackwell_and_the_gradient_of_lse_as_it_is(dim, v_dim):
    case = Case(40, dim=dim, v_dim=v_dim, lse=True, dtype=torch.bfloat16, backend="flash_attn_4")
    with modelled("flash_attn_4", major=10):
        cases.assert_matches(case, cases.local(case))


@pytest.mark.skipif(not flash_models.available("flash_attn_4"), reason="run scripts/fetch-flash-attn")
@pytest.mark.parametrize(
    "mask, batches", [(Mask(causal=True), [3]), (Mask(window=(5, 2)), [3]), (Mask(cu_seqlens=[0, 12, 24]), [])]
)
def test_flash_attn_4_gets_no_cu_seqlens_unless_the_job_has_documents(mask, batches):
    case = Case(24, mask, batch=3, lse=True, dtype=torch.float16, backend="flash_attn_4")
    with modelled("flash_attn_4", major=10):
        cases.local(case)
        flash_models.BATCHES.clear()
        cases.assert_matches(case, cases.local(case))
    assert batches * 2 == flash_models.BATCHES


@pytest.mark.skipif(not flash_models.available("flash_attn_4"), reason="run scripts/fetch-flash-attn")
@pytest.mark.parametrize("window", [None, (5, 0)])
def test_a_packed_job_keeps_its_kernels_and_its_check_for_a_batch_that_is_one_document(window):
    packed = Case(24, Mask(causal=True, window=window, cu_seqlens=[0, 9, 24]), dtype=torch.float16)
    whole = replace(packed, mask=Mask(causal=True, window=window))
    with modelled("flash_attn_4"):
        cases.local(packed)
        flash_models.BATCHES.clear()
        with mock.patch.object(selfcheck, "Check", side_effect=AssertionError):
            cases.assert_matches(whole, cases.local(whole))
    assert flash_models.BATCHES == []


@pytest.mark.skipif(not flash_models.available("flash_attn_4"), reason="run scripts/fetch-flash-attn")
@pytest.mark.parametrize("kv_heads, backward_width", [(2, 128), (1, 192)])
def test_flash_attn_4_pads_192_128_only_for_grouped_backward_on_hopper(kv_heads, backward_width):
    case = Case(heads=2, kv_heads=kv_heads, dim=192, v_dim=128, dtype=torch.float16, backend="flash_attn_4")
    with modelled("flash_attn_4"), mock.patch.object(flash_models, "Packed", wraps=flash_models.Packed) as model:
        cases.assert_matches(case, cases.local(case))
    assert [call.args[2].shape[2] for call in model.call_args_list[-2:]] == [128, backward_width]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="on ROCm the adapter needs torch 2.13")
def test_on_rocm_pytorchs_operator_gets_no_window():
    """It would measure one from the other corner."""
    with (
        modelled("torch_flash"),
        mock.patch.object(torch.version, "hip", "7.1"),
        mock.patch.object(gpu, "is_amd", lambda device: True),
    ):
        flash_models.CALLS.clear()
        for seed in range(20):
            case = cases.random_case(seed, dtype=torch.float16, backend="torch_flash")
            cases.assert_matches(case, cases.local(case))
    assert set(flash_models.CALLS) == {packing.FULL, packing.CAUSAL}


@pytest.mark.skipif(not flash_models.available("flash_attn_3"), reason="run scripts/fetch-flash-attn")
def test_flash_attn_3_is_refused_in_forward_where_its_backward_cannot_be_deterministic():
    x = torch.ones(4, 1, 256, dtype=torch.bfloat16)
    with modelled("flash_attn_3"), mock.patch("torch.are_deterministic_algorithms_enabled", lambda: True):
        assert cpattn.explain_backends(x[..., :192], x[..., :192], x[..., :192])["flash_attn_3"] is None
        with pytest.raises(ValueError, match="deterministic only up to head size 192"):
            cpattn.attention(x, x, x, backend="flash_attn_3")


@contextmanager
def torchs_switch(warn_only):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
        assert torch.is_deterministic_algorithms_warn_only_enabled() == warn_only
    finally:
        torch.use_deterministic_algorithms(False)


SWITCHES = {
    "none": nullcontext,
    "torch": lambda: torchs_switch(warn_only=False),
    "torch, warn only": lambda: torchs_switch(warn_only=True),
    "TransformerEngine": lambda: mock.patch.dict(os.environ, NVTE_ALLOW_NONDETERMINISTIC_ALGO="0"),
    "Megatron": lambda: mock.patch.object(cpattn.DotProductAttention, "_is_deterministic", lambda self: True),
}


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("name", [name for name in NAMES if flash_models.available(name)])
def test_every_request_for_determinism_reaches_the_kernel(name, switch):
    x = torch.randn(9, 1, 2, 8, dtype=torch.bfloat16, requires_grad=True)
    with modelled(name), SWITCHES[switch]():
        out = cpattn.DotProductAttention(2, 8, window_size=(3, 0))(x, x, x)
        flash_models.DETERMINISTIC.clear()
        out.sum().backward()
    assert set(flash_models.DETERMINISTIC) == {switch != "none"}
    assert not torch.are_deterministic_algorithms_enabled()


def test_strided_and_misaligned_inputs(backend, device):
    fused = torch.randn(2, 20, 4, 3 * 16 + 1).to(device, torch.float16)
    q, k, v = fused[..., 1:].split(16, dim=3)
    got = cpattn.attention(q, k, v, Mask(causal=True), backend=backend)
    assert torch.equal(got, cpattn.attention(q.clone(), k.clone(), v.clone(), Mask(causal=True), backend=backend))


def check_on_ranks(seeds):
    with modelled("torch_flash"):
        for seed in seeds:
            case = cases.random_case(seed, dtype=torch.float16, backend="torch_flash")
            cases.check(case, cases.STRATEGIES[seed % 4])


@pytest.mark.slow
@pytest.mark.long
def test_the_adapter_under_every_strategy(ranks):
    ranks(4).run(check_on_ranks, range(32))


def shown_by(packs, queries, keys):
    """The pairs that the model of flash-attn 2 shows for these calls, with how often it shows each."""
    counts = np.zeros((queries, keys), dtype=int)
    for pack in packs:
        rows, columns = pack.queries.index(CPU), pack.keys.index(CPU)
        assert len(rows.unique()) == len(rows)
        q, k = (torch.zeros(len(x), 1, 8, dtype=torch.float16) for x in (rows, columns))
        segments = pack.cu_seqlens_q, pack.cu_seqlens_k, pack.max_seqlen_q, pack.max_seqlen_k
        model = flash_models.Packed(q, k, k, *segments, 1.0, pack.causal, *pack.window)
        for a, b in model.segments:
            counts[np.ix_(rows[a].numpy(), columns[b].numpy())] += model._segment(a, b)[3][0].isfinite().numpy()
    return counts


@pytest.mark.parametrize("any_window", [True, False])
def test_packed_calls_show_any_bands_exactly(any_window):
    from support.dense import draw

    rng = random.Random(0)
    for _ in range(600):
        # Side by side, so that they are disjoint but share queries.
        corners = [(*sorted(rng.sample(range(25), 2)), 12 * i + rng.randint(0, 5), 12 * i + 12) for i in range(3)]
        diagonals = [sorted(12 * i + rng.randint(-24, 12) for _ in "01") for i in range(3)]
        bands = Bands.of(*np.array(corners).T, *np.array(diagonals).T)
        if len(bands):
            block = Block(bands, Ranges.whole(24), Ranges.whole(36))
            packs = packing.packs(block, 1, CPU, packing.Limits(any_window=any_window))
            assert (shown_by(packs, 24, 36) == draw(bands, 24, 36)[0]).all()
            assert any_window or {pack.window for pack in packs} <= {packing.FULL, packing.CAUSAL}


def gathered_keys(block, batch):
    """In the layout of the wire, where batch rows do not lie end to end."""
    k = torch.empty(len(block.keys), batch, 1, 8).transpose(0, 1)
    return sum(pack.keys.count for pack in packing.packs(block, batch, CPU) if not pack.keys.is_view_of(k))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", any_masks.IRREGULAR)
def test_no_round_gathers_more_than_twice_its_keys(name, batch):
    mask = any_masks.IRREGULAR[name](1024)
    layout = Layout.zigzag(1024, 8)
    ring = p2p_plan(P2PProblem(mask, layout, layout, (0,) * 8, 1), 5)
    for block in (local_block(mask, 1024, 1024), ring.forward[0].local, *(each.remote for each in ring.rounds)):
        assert not block.has_work or gathered_keys(block, batch) <= 2 * batch * len(block.keys)


@pytest.mark.parametrize("name", any_masks.IRREGULAR)
def test_staircases_with_calls_of_their_own(backend, device, name):
    case = Case(64, any_masks.IRREGULAR[name](64), batch=2, dtype=torch.float16, backend=backend, device=device)
    cases.assert_matches(case, cases.local(case))


def test_the_branches_of_a_tree_share_one_copy_of_their_prompt():
    packs = packing.packs(local_block(Mask.tree([100] + [10] * 8, [-1] + [0] * 8), 180, 180), 1, CPU)
    assert sorted(pack.keys.count for pack in packs) == [100, 180]


@pytest.mark.parametrize("options", [{"causal": True}, {}, {"causal": True, "window": (40, 0)}, {"window": (40, 9)}])
@pytest.mark.parametrize("layout", ["zigzag", "balanced"])
@pytest.mark.parametrize("documents", [10, 1000])
def test_the_number_of_calls_does_not_grow_with_the_documents(options, layout, documents):
    rng = random.Random(0)
    cu = [0, *accumulate(rng.randint(1, 300) for _ in range(documents))]
    mask = Mask(cu_seqlens=cu, **options)
    assert len(packing.packs(local_block(mask, cu[-1], cu[-1]), 2, CPU)) == 1
    layout = getattr(Layout, layout)(cu[-1], 4, mask)
    ring = p2p_plan(P2PProblem(mask, layout, layout, (0,) * 4, 1), 1)
    for block in (ring.forward[0].local, *(each.remote for each in ring.rounds)):
        assert not len(block.bands) or len(packing.packs(block, 2, CPU)) <= 4


def test_causal_zigzag_takes_one_call_per_round_and_copies_nothing():
    layout = Layout.zigzag(64, 4)
    ring = p2p_plan(P2PProblem(Mask(causal=True), layout, layout, (0,) * 4, 1), 1)
    for block in (ring.forward[0].local, *(each.remote for each in ring.rounds)):
        (pack,) = packing.packs(block, 1, CPU)
        assert pack.queries.is_one_run and pack.keys.is_one_run


@pytest.mark.parametrize("fault", ["mask", "gradient", "crash"])
def test_a_backend_that_fails_its_check_is_dropped_with_a_warning(fault):
    forward, backward = TorchFlash.packed_forward, TorchFlash.packed_backward

    def ignore_window(self, q, k, v, pack, scores):
        return forward(
            self, q, k, v, type(pack)(**vars(pack) | {"window": packing.Window(-1, pack.window.right)}), scores
        )

    patch = {
        "mask": ("packed_forward", ignore_window),
        "gradient": ("packed_backward", lambda *given: [1.1 * x for x in backward(*given)]),
        "crash": ("packed_forward", mock.Mock(side_effect=RuntimeError("no kernel image"))),
    }[fault]
    case = Case(mask=Mask(window=(5, 0)), dtype=torch.bfloat16)
    with modelled("torch_flash"), mock.patch.object(TorchFlash, *patch):
        with pytest.warns(RuntimeWarning, match="dropped backend 'torch_flash'"):
            cases.assert_matches(case, cases.local(case))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            cases.local(case)
        with pytest.raises(ValueError, match="failed its check"):
            cases.local(replace(case, backend="torch_flash"))


def test_the_check_has_the_jobs_own_group_size():
    forward = TorchFlash.packed_forward

    def wrong_for_seven(self, q, k, v, pack, scores):
        return forward(self, q.roll(int(q.shape[1] == 7 * k.shape[1]), 1), k, v, pack, scores)

    with modelled("torch_flash"), mock.patch.object(TorchFlash, "packed_forward", wrong_for_seven):
        cases.local(Case(heads=2, kv_heads=1, dtype=torch.bfloat16, backend="torch_flash"))
        with pytest.warns(RuntimeWarning, match="dropped backend"), pytest.raises(ValueError, match="its out is off"):
            cases.local(Case(heads=7, kv_heads=1, dtype=torch.bfloat16, backend="torch_flash"))


def test_the_check_has_more_jobs_than_multiprocessors_and_compares_the_last():
    forward, jobs = TorchFlash.packed_forward, []

    def wrong_in_the_second_wave(self, q, k, v, pack, scores):
        out, *rest = forward(self, q, k, v, pack, scores)
        jobs.append(pack.segments * k.shape[1])
        out[-1] = 0
        return out, *rest

    request = Request(CPU, torch.float16, 8, 8, groups=(1,))
    with (
        modelled("torch_flash"),
        mock.patch.object(gpu, "multiprocessors", lambda device: 132),
        mock.patch.object(TorchFlash, "packed_forward", wrong_in_the_second_wave),
    ):
        assert "its out is off" in selfcheck.Check(request).failure(TorchFlash())
    assert min(jobs) > 132


def test_the_check_leaves_the_random_state_alone_and_runs_in_inference_mode():
    x = torch.randn(5, 2, 8).bfloat16()
    state = torch.get_rng_state()
    with modelled("torch_flash"), torch.inference_mode():
        cpattn.attention(x, x, x, backend="torch_flash")
    assert torch.equal(state, torch.get_rng_state())


def test_versions_outside_the_tested_range_are_passed_over():
    with mock.patch.object(package.metadata, "version", lambda name: "2.5.8"):
        assert "not 2.5.8" in flash_attn.FlashAttn2().missing()


@pytest.mark.parametrize("given, seen", [(None, "1"), ("0", "0")])
def test_a_packages_disk_cache_is_on_when_it_is_imported_unless_the_user_has_set_it(given, seen):
    switch = "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"
    with (
        mock.patch.dict(os.environ, {switch: given} if given else {}, clear=True),
        mock.patch.object(package.metadata, "version", lambda name: "4.0.0b43"),
        mock.patch.object(package.importlib, "import_module", lambda name: found.append(os.environ[switch])),
    ):
        found = []
        assert preference.BACKENDS["flash_attn_4"].missing() is None
    assert found == [seen]


def test_flash_attn_3_fills_the_newer_spelling_of_its_entries():
    def entry(dout, is_causal=False, window_size_left=-1, window_size_right=-1, sm_margin=0, num_splits=1):
        return dout, is_causal, window_size_left, window_size_right, sm_margin, num_splits

    (pack,) = packing.packs(local_block(Mask(causal=True), 9, 9), 1, CPU)
    called = flash_attn.FlashAttn3().beside_transfers()._call(entry, pack, mock.Mock(), dout="x")
    assert called == ("x", True, -1, 0, 8, 1)


@pytest.mark.gpu
def test_a_call_with_a_known_mask_makes_no_sync():
    q, k, v = (torch.randn(1, 512, 4, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in "qkv")
    cpattn.attention(q, k, v)  # the first use checks the backend
    torch.cuda.set_sync_debug_mode("error")
    try:
        cpattn.attention(q, k, v, Mask(window=(50, 3), cu_seqlens=[0, 100, 300, 500])).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert q.grad[:, :500].abs().sum() > 0
