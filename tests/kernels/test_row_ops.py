"""The fused kernels that gather, sum and merge rows: in Triton's interpreter, and on a GPU under `-m gpu`."""

import gc
import random
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from cpattn_kernels.accumulators import GradAccumulator, SoftmaxAccumulator
from cpattn_kernels.indexing import row_ops
from cpattn_kernels.indexing.rows import RowMap, Rows
from cpattn_kernels.runtime import launch


def random_rows(rng, batch, length, may_repeat):
    packed = rng.random() < 0.3
    cuts = [rng.randint(0, length * batch if packed else length) for _ in range(2 * rng.randint(1, 6))]
    cuts = cuts if may_repeat else sorted(cuts)
    starts, stops = np.sort(np.reshape(cuts, (-1, 2))).T
    return Rows(starts, stops, packed=packed, batch=None if packed or rng.random() < 0.7 else slice(batch - 1, batch))


def check_totals(device):
    for seed in range(dist.get_rank(), 24, 2):
        rng, dtype = random.Random(seed), (torch.float32, torch.bfloat16, torch.float16)[seed % 3]
        torch.manual_seed(seed)
        assert row_ops.is_fused(torch.device(device), dtype)
        batch, length, heads, dim = shape = (
            rng.randint(1, 2),
            rng.randint(1, 20),
            rng.randint(1, 3),
            rng.choice([1, 24]),
        )
        x = torch.randn(length, batch, heads, dim).to(device, dtype).transpose(0, 1)
        gradient, softmax = GradAccumulator(shape, dtype, x.device), SoftmaxAccumulator(x, dim)
        summed, weighted = torch.zeros(2, batch * length, heads, dim, dtype=torch.float64)
        weights = torch.zeros(batch * length, heads, 1, dtype=torch.float64)
        for _ in range(rng.randint(1, 7)):
            rows = random_rows(rng, batch, length, may_repeat=True)
            index = torch.from_numpy(rows.flat_numbers(batch, length))
            (part,) = row_ops.take(rows, [x])
            assert torch.equal(part.flatten(0, 1), x.flatten(0, 1)[index])
            summed.index_add_(0, index, part.flatten(0, 1).cpu().double())
            gradient.add(rows, part.clone())

            rows = random_rows(rng, batch, length, may_repeat=False)
            index = torch.from_numpy(rows.flat_numbers(batch, length))
            out, lse = torch.randn(rows.shape_in(x)).to(dtype), 9 * torch.randn(*rows.shape_in(x)[:3], 1)
            weighted.index_add_(0, index, (out * lse.double().exp()).flatten(0, 1))
            weights.index_add_(0, index, lse.double().exp().flatten(0, 1))
            softmax.merge(rows, out.to(device), lse.to(device))
        got = [x.cpu().flatten(0, 1) for x in (gradient.result(), *softmax.result())]
        want = [summed.to(dtype), (weighted / weights).nan_to_num().to(dtype), weights.log().float()]
        torch.testing.assert_close(got, want)


def test_random_gathers_sums_and_merges(with_triton):
    with_triton(2, check_totals)


def check_row_maps(device):
    """Each map is used on several tensors, since from the second time on its launch is prepared."""
    for seed in range(dist.get_rank(), 8, 2):
        rng, dtype = np.random.default_rng(seed), (torch.float32, torch.float16)[seed % 2]
        repeating, once = rng.integers(0, 9, 12), rng.permutation(15)[:12]
        spread = RowMap(Rows.of_numbers(repeating), Rows.of_numbers(once))
        back = RowMap(spread.target, spread.source)
        for batch, is_fused in ((1, True), (1, True), (2, True), (2, False)):
            x = torch.randint(-9, 9, (9, batch, 2, 24)).to(device, dtype).transpose(0, 1)
            target, sums = (torch.full((batch, rows, 2, 48), 77).to(x)[..., 24:] for rows in (15, 9))
            want, want_sums = target.clone(), sums.clone()
            want[:, once] = x[:, repeating]
            want_sums[:, repeating] = (x * torch.tensor(np.bincount(repeating, minlength=9)).to(x)[:, None, None])[
                :, repeating
            ]
            with mock.patch.object(row_ops, "is_fused", return_value=is_fused):
                row_ops.copy(spread, [x], [target])
                row_ops.write_sums(back, target, sums)
            assert torch.equal(target, want) and torch.equal(sums, want_sums)


def test_rows_are_spread_and_summed_back_and_the_others_stay(with_triton):
    with_triton(2, check_row_maps)


def test_a_prepared_launch_is_kept_for_tensors_that_triton_treats_alike():
    rows, memory = Rows([4, 0], [6, 1]), torch.empty(200, dtype=torch.float16, device="meta")
    x, misaligned = memory[:96].view(1, 6, 2, 8), memory[1:97].view(1, 6, 2, 8)
    with launch.recording() as launches:
        for each in (x, torch.empty_like(x), misaligned, x.bfloat16(), memory[:192].view(1, 6, 2, 16)[..., :8]):
            row_ops.take(rows, [each])
    assert launches[0].prepared is launches[1].prepared
    assert len({id(each.prepared) for each in launches}) == 4


def test_tables_are_freed_with_their_rows_even_without_the_collector():
    x = torch.empty(1, 6, 2, 8, dtype=torch.float16, device="meta")
    parts = [row_ops.Part(Rows([4, 0], [6, 4]), x) for _ in range(2)]
    with launch.recording():
        row_ops.accumulate(parts, None, x, None)
        row_ops.accumulate(parts[::-1], None, x, None)
    alive = [weakref.ref(part.rows) for part in parts]
    gc.disable()
    try:
        del parts
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()


def check_declared_traffic(device):
    from triton.runtime.interpreter import InterpreterBuilder

    x, rows, moved = torch.ones(1, 40, 2, 128, dtype=torch.float16), Rows([30, 0], [36, 9]), []

    def counting(method, mask_argument):
        def count(builder, pointers, *rest, **keywords):
            element = pointers.get_element_ty()
            if element.is_floating():  # tables of row numbers are not charged
                moved.append(np.count_nonzero(rest[mask_argument].data) * element.primitive_bitwidth // 8)
            return method(builder, pointers, *rest, **keywords)

        return count

    assert row_ops.is_fused(x.device, x.dtype)
    part, total, lse = row_ops.Part(rows, rows.take(x)), x.float(), x[..., :1].float().contiguous()
    with launch.recording() as launches:
        row_ops.take(rows, [x, lse])
        row_ops.take(Rows([3, 0], [9, 5]), [x])  # which reads two rows once for two places
        row_ops.write_sums(RowMap(Rows([0], [4]), Rows([5, 5], [7, 7])), x, x.clone())
        row_ops.accumulate([part, part], None, total, None)
        row_ops.accumulate([part], total, x, None)
        row_ops.accumulate([part._replace(lse=rows.take(lse))], total, total, lse)
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    with mock.patch.multiple(
        InterpreterBuilder, create_masked_load=counting(load, 0), create_masked_store=counting(store, 1)
    ):
        for each in launches:
            moved.clear()
            launch.run(each)
            assert sum(moved) == each.traffic()


@pytest.mark.slow
def test_the_bytes_that_a_launch_declares_are_those_that_it_moves(ranks):
    pytest.importorskip("triton")
    ranks(2, "interpreter").run(check_declared_traffic, "cpu")


def test_kernels_that_fail_their_check_give_way_to_pytorch():
    x = torch.arange(24.0).view(1, 6, 2, 2)
    row_ops._works.cache_clear()
    with (
        mock.patch.object(launch, "refusal", lambda device, dtype: None),
        mock.patch.object(launch, "run", side_effect=RuntimeError("no C compiler")),
        pytest.warns(RuntimeWarning, match=r"dropped its fused kernel that moves and sums rows.* no C compiler"),
    ):
        (taken,) = row_ops.take(Rows([4, 0], [6, 1]), [x])
    row_ops._works.cache_clear()
    assert torch.equal(taken, x[:, [4, 5, 0]])
