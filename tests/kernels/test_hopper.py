"""The `hopper` backend: its own source on a CPU model, and on a GPU under `-m gpu`."""

import math
import random
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch

import cpattn
from cpattn import Mask
from cpattn_kernels.backends.hopper import Hopper
from cpattn_kernels.dispatch import dispatcher, selfcheck
from cpattn_kernels.kernel import Request
from support import any_masks, cases, gluon_model
from support.cases import Case

PACKED = Mask(causal=True, window=(290, 0), documents=[(0, 400), (400, 401), (410, 520)])


def on_hopper(device, **keywords):
    return gluon_model.on_hopper(**keywords) if device == "cpu" else nullcontext()


@pytest.fixture
def with_hopper(with_triton, request):
    if "cuda" in request.node.name and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    return with_triton


def hopper_case(device, *arguments, **keywords):
    defaults = {"heads": 2, "kv_heads": 1, "dim": 64, "dtype": torch.bfloat16, "backend": "hopper", "device": device}
    return Case(*arguments, **defaults | keywords)


def own_share(items):
    return items[torch.distributed.get_rank() :: 2]


def nan_in_padding(inputs):
    for name in ("q", "k", "v", "dout"):
        inputs[name][:, 401:410] = inputs[name][:, 520:] = math.nan


def check_head_sizes(device):
    sizes = [(64, 64, torch.float16), (128, 128, torch.bfloat16), (192, 128, torch.bfloat16), (256, 256, torch.float16)]
    with on_hopper(device):
        for dim, v_dim, dtype in own_share(sizes):
            case = hopper_case(device, 530, PACKED, dim=dim, v_dim=v_dim, dtype=dtype)
            cases.assert_matches(case, cases.local(replace(case, edit=nan_in_padding)))


def test_head_sizes_with_nan_in_the_padding(with_hopper):
    with_hopper(2, check_head_sizes)


def check_random_problems(device):
    with on_hopper(device):
        for seed in own_share(range(24)):
            rng = random.Random(seed)
            dim, v_dim = rng.choice([(64, 64), (8, 24), (72, 64), (136, 128)])
            fixed = {"dim": dim, "v_dim": v_dim, "heads": 2, "kv_heads": rng.choice([1, 2]), "scale": None}
            fixed |= {"sinks": rng.random() < 0.3, "options": rng.choice([{}, {}, {"softcap": 2.0}])}
            fixed |= {"dtype": torch.bfloat16, "backend": "hopper", "device": device}
            if seed < 20:
                case = cases.random_case(seed, 300, **fixed)
            else:  # trees, functions and their combinations
                case = any_masks.random_case(2 * seed, longest=80, **fixed)
            cases.assert_matches(case, cases.local(case))


@pytest.mark.long
def test_random_problems_with_batches_sinks_and_softcap(with_hopper):
    with_hopper(2, check_random_problems)


def check_strides(device):
    torch.manual_seed(0)
    fused = torch.randn(150, 2, 2, 3 * 64 + 8).to(device, torch.bfloat16).transpose(0, 1)  # sequence first
    offset = (8, 1)[torch.distributed.get_rank()]  # TMA reads the first in place, and not the second
    q, k, v = (x.requires_grad_() for x in fused[..., offset : offset + 192].split(64, dim=3))
    results = []
    with on_hopper(device):
        for inputs in ([q, k, v], [x.contiguous() for x in (q, k, v)]):
            out = cpattn.attention(*inputs, Mask(causal=True), backend="hopper")
            results.append([out, *torch.autograd.grad(out.sum(), inputs)])  # that gradient has strides of 0
    torch.testing.assert_close(*results)


def test_strided_and_misaligned_inputs(with_hopper):
    with_hopper(2, check_strides)


def check_together(device, strategy, dim):
    case = hopper_case(device, 530, PACKED, kv_heads=2, dim=dim, lse=True, layout="balanced")
    with on_hopper(device):
        results = cases.sharded(replace(case, edit=nan_in_padding), cases.context(strategy))
    cases.assert_matches(case, results)


@pytest.mark.parametrize("strategy, dim", [("p2p", 64), ("p2p", 192), ("all_gather", 128), ("a2a", 64)])
@pytest.mark.long
def test_through_the_strategies(with_hopper, strategy, dim):
    with_hopper(2, check_together, strategy, dim)


def check_settings(device):
    request = Request(torch.device(device), torch.bfloat16, 64, 64)
    with on_hopper(device):
        choices = Hopper().choices(request) | Hopper().choices(request._replace(direction="backward"))
        tuned = Hopper().configured({name: values[0] for name, values in choices.items()})
        backend, trial = own_share([(Hopper(), selfcheck.QUICK), (tuned, selfcheck.THOROUGH)])[0]
        with mock.patch.object(selfcheck, "_BATCH", 1 if device == "cpu" else 2):  # the model is slow
            assert selfcheck.Check(request, trial).failure(backend) is None


@pytest.mark.long
def test_it_passes_its_checks_with_every_setting_that_the_tuner_tries(with_hopper):
    with_hopper(2, check_settings)


def early_release(rings):
    """Hand a buffer of keys, values or queries back as soon as it is full."""
    take, seen = rings.take, set()

    def take_and_release(ring, use):
        buffer = take(ring, use)
        key = id(ring.empty), int(use), gluon_model.block.current.partition
        if ring.buffers.shape[0] > 1 and key not in seen:
            seen.add(key)
            release(ring, use)
        return buffer

    release = rings.release
    only_single = lambda ring, use: release(ring, use) if ring.buffers.shape[0] == 1 else None  # noqa: E731
    return mock.patch.multiple(rings, take=take_and_release, release=only_single)


def check_faults(device):
    case = hopper_case(device, 64, Mask(), kv_len=520, heads=1)
    with on_hopper(device):
        from cpattn_kernels.hopper import backward, rings

        faults = [
            (early_release(rings), gluon_model.Race, "overwrites a buffer that may still be read"),
            (mock.patch.object(rings, "release", lambda ring, use: None), gluon_model.Deadlock, "wait for ever"),
            (mock.patch.object(backward, "fence_async_shared", lambda: None), gluon_model.Race, "without a fence"),
            (mock.patch.object(backward, "sync_warps", lambda: None), gluon_model.Race, "may still be written"),
        ]
        for fault, error, words in own_share(faults):
            with fault, pytest.raises(error, match=words):
                cases.local(case)


@pytest.mark.slow
def test_the_model_catches_an_early_release_a_deadlock_and_missing_fences(ranks):
    pytest.importorskip("triton")
    ranks(2, "interpreter").run(check_faults, "cpu")


def test_it_is_passed_over_until_the_tuner_has_passed_it_and_for_a_deterministic_backward():
    request = Request(torch.device("meta"), torch.bfloat16, 128, 128)
    assert "only when named, until `cpattn tune --dtype bfloat16 --dim 128 --group 4`" in dispatcher.refusal(
        "hopper", request
    )
    assert dispatcher.choose(request).name != "hopper"
    assert dispatcher.choose(request, "hopper").name == "hopper"
    for feature in ("deterministic backward", "alibi", "dropout", "fp8", "scale <= 0"):
        with pytest.raises(ValueError, match=f"it has no {feature}"):
            dispatcher.choose(request._replace(features=frozenset([feature])), "hopper")
    for unfit in ({"qk_dim": 100}, {"v_dim": 264}, {"dtype": torch.float32}, {"device": torch.device("cpu")}):
        assert dispatcher.inability("hopper", request._replace(**unfit))
