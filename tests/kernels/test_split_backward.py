"""Where the grid is small, several blocks of `hopper` and `triton` share the query heads of a key head."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import occupancy
from cpattn import Mask
from cpattn_kernels.bands import Bands
from cpattn_kernels.triton import tables
from support import cases, gluon_model
from support.cases import Case

MASK = Mask(causal=True, documents=[(0, 30), (35, 50)]) | Mask(bands=[(40, 50, 0, 9)])


def split_in(count):
    return mock.patch.object(tables, "splits", return_value=count)


def check_triton(device):
    """Each query head has its own slope and its own pattern of dropout."""
    options = {"alibi": (True,), "options": {"dropout_p": 0.2, "seed": 1}}
    case = Case(50, MASK, heads=8, kv_heads=2, dim=16, dtype=torch.float16, backend="triton", device=device, **options)
    with cases.unchecked(), split_in(2) as splits:
        cases.check(case, "p2p")
    assert splits.called


def test_triton(with_triton):
    with_triton(2, check_triton)


def check_hopper(device):
    dim, count = [(64, 2), (192, 4)][dist.get_rank()]
    case = Case(50, MASK, heads=8, kv_heads=2, dim=dim, v_dim=64, dtype=torch.float16, backend="hopper", device=device)
    on_hopper = gluon_model.on_hopper() if device == "cpu" else nullcontext()
    with on_hopper, split_in(count) as splits:
        cases.assert_matches(case, cases.local(case))
    assert splits.called


def test_hopper(with_triton, request):
    if "cuda" in request.node.name and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    with_triton(2, check_hopper)


def check_determinism(device):
    case = Case(8, dim=16, dtype=torch.float16, backend="triton", device=device)
    with cases.unchecked(), split_in(2) as splits:
        with mock.patch("torch.are_deterministic_algorithms_enabled", lambda: True):
            cases.local(case)
        assert not splits.called


def test_a_deterministic_backward_is_not_split(with_triton):
    with_triton(2, check_determinism)


@pytest.mark.parametrize("heads, kv_heads", occupancy.HEADS)
@pytest.mark.parametrize("backend", occupancy.KERNELS)
def test_the_modelled_share_of_busy_multiprocessors(backend, heads, kv_heads):
    assert min(occupancy.busy_shares(backend, heads, kv_heads)) >= 0.84


@pytest.mark.parametrize("length, group, wanted", [(32_768, 4, 1), (8192, 4, 4), (8192, 7, 7), (512, 8, 4), (64, 8, 1)])
def test_only_a_small_grid_of_long_blocks_is_split(length, group, wanted):
    meta = torch.device("meta")
    table = tables.build(Bands.of(0, length, 0, length, lo=0), 1, length, 128, 64, meta)
    assert tables.splits(table, 8, group, meta) == wanted
