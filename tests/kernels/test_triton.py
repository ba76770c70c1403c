"""The Triton backend: in the interpreter, and on a GPU under `-m gpu`. `scripts/compile-triton` compiles it."""

import math
import random
from unittest import mock

import numpy as np
import pytest
import torch

import cpattn
from cpattn import Mask
from cpattn.sequence.geometry import bands
from cpattn_kernels.backends.triton import Triton
from cpattn_kernels.triton import tables
from support import any_masks, cases
from support.cases import Case
from support.dense import draw

ALL = (True,) * 4


def test_the_table_covers_each_pair_once_visits_nothing_hidden_and_masks_only_edges():
    rng = random.Random(0)
    for _ in range(300):
        q_len, kv_len, height, step = rng.randint(1, 60), rng.randint(1, 60), rng.choice([4, 8]), rng.choice([2, 4])
        whole = bands(cases.random_mask(rng, q_len, kv_len), q_len, kv_len)
        if not len(whole):
            continue
        table = tables.build(whole, 2, q_len, height, step, torch.device("cpu"))
        counts, owners, work = np.zeros((2, 80, 80), int), np.zeros((2, q_len), int), []
        for batch, top, bottom, first, last in table.lines.programs.tolist():
            entries = table.lines.entries[first:last]
            work.append((entries[:, 3] - entries[:, 2]).sum())
            owners[batch, top:bottom] += 1
            for q0, q1, k0, k1, lo, hi, core_start, core_stop in entries.tolist():
                assert top <= q0 < q1 <= bottom <= top + height
                for number, start in enumerate(range(k0, k1, step)):
                    row, key = np.ogrid[top : top + height, start : start + step]
                    inside = (q0 <= row) & (row < q1) & (key < k1) & (lo <= key - row) & (key - row <= hi)
                    assert inside.any() and inside.all() == (core_start <= number < core_stop)
                    counts[batch, top : top + height, start : start + step] += inside
                assert core_stop <= number + 1
        visible = draw(whole, q_len, kv_len, 2)
        assert (counts[:, :q_len, :kv_len] == visible).all()
        assert (owners == visible.any(2)).all()  # so a tile never holds padding
        gaps = [] if table.gaps is None else table.gaps.flat_numbers(2, q_len).tolist()
        assert gaps == np.flatnonzero(owners == 0).tolist()
        assert work == sorted(work, reverse=True)


def small_case(seed, device, **fixed):
    """The interpreter is slow, and a GPU compiles for every head size."""
    rng = random.Random(seed)
    shape = {"kv_heads": 1 + seed % 2, "heads": 2, "dim": 13, "v_dim": rng.choice([None, 20])}
    if seed % 6 == 5:  # trees, functions and their combinations
        return any_masks.random_case(seed, longest=12, **shape | fixed, backend="triton", device=device)
    return cases.random_case(seed, 70, with_options=True, **shape | fixed, backend="triton", device=device)


def check_alone(device, dtype, seeds):
    with cases.unchecked():
        for seed in seeds[torch.distributed.get_rank() :: 2]:
            case = small_case(seed, device, dtype=dtype)
            cases.assert_matches(case, cases.local(case))


@pytest.mark.parametrize(
    "dtype, seeds", [(torch.float32, range(12)), (torch.float16, range(24, 30)), (torch.bfloat16, range(30, 36))]
)
def test_random_problems_with_options(with_triton, dtype, seeds):
    with_triton(2, check_alone, dtype, seeds)


def check_together(device, strategy):
    options = {"softcap": 3.0, "dropout_p": 0.2, "seed": -5, "return_max_logit": True}
    tensors = {"sinks": True, "alibi": (True,), "bias": (True, False, True), "visible": (True, True)}
    mask = Mask(causal=True, bottom_right=True, cu_seqlens=[0, 9, 70], cu_seqlens_kv=[0, 20, 90])
    case = Case(72, mask, 90, heads=2, dtype=torch.float32, lse=True, options=options, **tensors)
    case.backend, case.device = "triton", device
    with cases.unchecked():
        cases.check(case, strategy)


@pytest.mark.parametrize("strategy", ["p2p", "all_gather", "a2a"])
@pytest.mark.long
def test_every_option_through_the_strategies(with_triton, strategy):
    with_triton(2, check_together, strategy)


def nan_in_padding(inputs):
    for name in ("q", "k", "v", "dout"):
        inputs[name][:, 30:35] = math.nan


def check_padding_and_first_use(device):
    mask, dim = Mask(causal=True, documents=[(0, 30), (35, 50)]), (16, 256)[torch.distributed.get_rank()]
    case = Case(
        50, mask, heads=2, dim=dim, dtype=torch.float32, backend="triton", device=device, options={"softcap": 9.0}
    )
    cases.assert_matches(case, cases.local(Case(**vars(case) | {"edit": nan_in_padding})))
    x = torch.ones(2, 1, 16, device=device)
    if device == "cpu":  # the interpreter is for tests: it runs only when named
        with mock.patch.object(Triton, "forward", side_effect=AssertionError):
            cpattn.attention(x, x, x, softcap=9.0)


def test_padding_stays_out_and_the_first_use_check_passes(with_triton):
    with_triton(2, check_padding_and_first_use)


def check_far_rows(device):
    rows = 2**31 // 4096 + 8
    buffer = torch.empty(rows, 4096, dtype=torch.float16, device=device)  # untouched pages cost nothing
    x, far = buffer[:, None, :16], slice(rows - 8, rows)
    x[far] = torch.randn(8, 1, 16).to(x)
    with cases.unchecked():
        got = cpattn.attention(x, x, x, Mask(documents=[(rows - 8, rows)]), backend="triton")
        torch.testing.assert_close(got[far], cpattn.attention(*[x[far].clone()] * 3, backend="triton"))


def test_offsets_past_32_bits(with_triton):
    with_triton(2, check_far_rows)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("mask", [Mask(causal=True), Mask(window=(700, 30), cu_seqlens=[0, 1500, 1501, 2900])])
def test_many_tiles_on_a_gpu(dim, mask):
    case = Case(3001, mask, heads=8, dim=dim, dtype=torch.bfloat16, backend="triton", device="cuda")
    first, second = cases.local(case), cases.local(case)
    cases.assert_matches(case, first)
    assert all(torch.equal(first[name], second[name]) for name in first)
