"""The convolution and the scans, against token-by-token loops in fp64."""

import random
from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import cpattn
from cpattn import Layout, Mask
from cpattn.distributed.comm import Group
from cpattn.recurrent import layers, pieces
from cpattn_kernels.scans import short
from support import any_masks, cases, recurrences
from support.recurrences import KINDS, problem


def gradients(out, dout, tensors):
    if not out.requires_grad:  # all is padding
        return [torch.zeros_like(x) for x in tensors]
    return torch.autograd.grad(out, tensors, dout, materialize_grads=True)


def check(kind, seed, cp, longest=40, wrap=lambda function: function, dtype=torch.float64, tolerance=1e-10, **fixed):
    rng = random.Random(seed)
    batch, length = rng.randint(1, 2), fixed.get("length") or rng.choice([rng.randint(0, 5), rng.randint(0, longest)])
    batch = fixed.get("batch", batch)
    rows = [cases.random_spans(rng, length, rng.randint(1, 4)) for _ in range(batch)]
    if rng.random() < 0.6:
        bounds = cases.random_boundaries(rng, length, rng.choice([1, 2, 7]))
        rows = [list(zip(bounds, [*bounds[1:-1], length], strict=False))] * batch
    rows = [fixed["documents"]] * batch if "documents" in fixed else rows
    mask = fixed.get("mask") or Mask(causal=True, documents=rows[0] if rows[0] == rows[-1] else rows)
    layout = fixed.get("layout") or rng.choice([*cases.LAYOUTS, any_masks.random_layout(rng, length, cp.size)])
    sharding = cp.sharding(length, layout=layout, mask=mask)
    function, loop, per_token, weights, options = problem(kind, random.Random(fixed.get("shape", seed)), batch, length)
    per_token = {name: x.to(dtype).double() for name, x in per_token.items()}

    whole = [x.requires_grad_() for x in (*per_token.values(), *weights.values())]
    if "paths" in fixed:
        want = recurrences.by_path(loop, fixed["paths"], per_token, **weights, **options)
    else:
        want = recurrences.by_document(loop, rows, per_token, **weights, **options)
    dout = torch.randn(want.shape, generator=torch.Generator().manual_seed(seed)).to(dtype).double()
    wanted = [want, *gradients(want, dout, whole)]

    is_real = torch.tensor([[any(a <= t < b for a, b in row) for t in range(length)] for row in rows], dtype=torch.bool)
    own = {}
    for name, x in (per_token | {"dout": dout}).items():
        poisoned = x.detach().where(is_real.view(batch, length, *[1] * (x.ndim - 2)), torch.nan)
        own[name] = sharding.shard(poisoned.to(dtype), 1).requires_grad_()
    dout = own.pop("dout").detach()
    out = wrap(function)(**own, **weights, **options, sharding=sharding)
    results = [out, *torch.autograd.grad(out, [*own.values(), *weights.values()], dout)]
    for number, (got, want) in enumerate(zip(results, wanted, strict=True)):
        got = got.detach()
        got = sharding.unshard(got, 1) if number <= len(own) else cp.sharding(cp.size).unshard(got[None], 0).sum(0)
        assert (got - want).norm() <= tolerance * max(want.norm(), 1), (kind, seed, number)


@pytest.mark.parametrize("kind", KINDS)
def test_on_one_rank(kind):
    for seed in range(12):
        check(kind, seed, cpattn.ContextParallel(), longest=150)


def check_across_ranks(kind):
    for seed in range(16):
        cp = cases.context("a2a+p2p", two_groups=True) if seed % 4 == 3 else cpattn.ContextParallel()
        sizes = pieces.Sizes(token=0 if seed % 2 else 10**9, summary=1, transition=1)  # reshard, or never
        with mock.patch.object(layers.Layer, "sizes", lambda _, sizes=sizes: sizes):
            check(kind, 100 + seed, cp)


@pytest.mark.parametrize("kind", KINDS)
def test_on_every_layout(ranks, kind):
    ranks(4).run(check_across_ranks, kind)


def check_trees(kind):
    for seed in range(12):
        rng = random.Random(seed)
        lengths = [rng.choice([0, 1, 1, 2, 5, 11]) for _ in range(rng.randint(1, 9))]
        parents = [rng.randint(-1 if rng.random() < 0.3 else min(0, number - 1), number - 1) for number in range(9)]
        paths, parents = [], parents[: len(lengths)]
        for (start, stop), parent in zip(pairwise(accumulate(lengths, initial=0)), parents, strict=True):
            paths.append([*(paths[parent] if parent >= 0 else ()), *range(start, stop)])
        tree = {"mask": Mask.tree(lengths, parents), "paths": paths, "documents": [(0, sum(lengths))]}
        sizes = pieces.Sizes(token=0 if seed % 3 == 0 else 10**9, summary=1, transition=1)
        with mock.patch.object(layers.Layer, "sizes", lambda _, sizes=sizes: sizes):
            check(kind, seed, cpattn.ContextParallel(), length=sum(lengths) + 1 + seed % 2, **tree)


@pytest.mark.parametrize("kind", KINDS)
def test_a_branch_starts_from_its_parents_state(ranks, kind):
    check_trees(kind)
    ranks(3).run(check_trees, kind)


def check_short_documents(kind):
    rng = random.Random(0)
    for longest in (0, 150):  # with and without a document that needs states
        lengths = [*(rng.choice([1, 1, 1, 1, 2, 3, 5]) for _ in range(100)), longest]
        rng.shuffle(lengths)
        documents = list(pairwise(accumulate(lengths, initial=0)))
        with mock.patch.object(short, "ChunkedScan", wraps=short.ChunkedScan) as stateless:
            check(kind, 1, cpattn.ContextParallel(), length=sum(lengths), batch=2, documents=documents, layout="zigzag")
        assert longest or stateless.called  # a long document may take up a whole rank


@pytest.mark.parametrize("kind", KINDS[1:])
def test_many_short_documents_need_no_states(ranks, kind):
    ranks(2).run(check_short_documents, kind)


def check_documents_of_a_function(kind):
    document = torch.tensor([0] * 5 + [1] * 8 + [2] * 3)
    mask = Mask.from_function(lambda b, h, q, kv: (document[q] == document[kv]) & (kv <= q), 16, 16)
    check(kind, 2, cpattn.ContextParallel(), length=16, documents=[(0, 5), (5, 13), (13, 16)], mask=mask)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_no_state_crosses_the_documents_of_a_function(ranks, kind):
    ranks(2).run(check_documents_of_a_function, kind)


def check_half_precision():
    for kind in KINDS:  # bf16 rounds by 2 ** -9, a few times over
        check(kind, 0, cpattn.ContextParallel(), length=40, dtype=torch.bfloat16, tolerance=0.02)
    with recurrences.fla_model() as calls:
        for kind in KINDS[1:]:
            check(kind, 0, cpattn.ContextParallel(), length=40, dtype=torch.bfloat16, tolerance=0.02, layout="zigzag")
    assert set(calls) == {"gated_delta_rule", "kda", "simple_gla"}


def test_half_precision_and_the_fla_adapter(ranks):
    ranks(2).run(check_half_precision)


def test_a_wrong_kernel_is_dropped():
    function, _, per_token, weights, _ = problem("mamba2", random.Random(0), 1, 9)
    per_token = {name: x.bfloat16() for name, x in per_token.items()}
    with recurrences.fla_model(error=0.1):
        with pytest.warns(RuntimeWarning, match="dropped backend 'fla'"):
            assert torch.equal(function(**per_token, **weights), function(**per_token, **weights, backend="torch"))
        with pytest.raises(ValueError, match="failed its check"):
            function(**per_token, **weights, backend="fla")


def test_running_out_of_memory_in_the_check_drops_no_kernel():
    function, _, per_token, weights, _ = problem("mamba2", random.Random(0), 1, 9)
    per_token = {name: x.bfloat16() for name, x in per_token.items()}
    with recurrences.fla_model() as calls:
        full = mock.patch("cpattn_kernels.scans.fla.FlaScan.outputs", side_effect=torch.OutOfMemoryError)
        with full, pytest.raises(torch.OutOfMemoryError):
            function(**per_token, **weights)
        calls.clear()
        function(**per_token, **weights)
    assert calls


def check_checkpointed_and_compiled():
    cp = cpattn.ContextParallel()
    for seed, kind in enumerate(KINDS):
        check(kind, seed, cp, wrap=lambda function: lambda **named: checkpoint(function, **named, use_reentrant=False))
        torch._dynamo.reset()
        counter = CompileCounterWithBackend("aot_eager")
        for packing in range(3):
            fixed = {"length": 24, "batch": 1, "shape": seed, "layout": "balanced"}
            check(kind, packing, cp, wrap=lambda f, c=counter: torch.compile(f, backend=c, fullgraph=True), **fixed)
        assert counter.frame_count == 1


@pytest.mark.slow
def test_checkpointed_and_compiled_once(ranks):
    ranks(2).run(check_checkpointed_and_compiled)


def bytes_sent(layout, dim):
    function, _, per_token, _, _ = problem("delta", random.Random(0), 1, 64, dim)
    mask = Mask(causal=True, cu_seqlens=[0, 32, 64])
    sharding = cpattn.ContextParallel().sharding(64, layout=layout, mask=mask)
    own = {name: sharding.shard(x, 1) for name, x in per_token.items()}
    before = Group.world().bytes_sent
    out = function(**own, sharding=sharding)
    return Group.world().bytes_sent - before, sum(x.nbytes for x in (out, *own.values())), out.shape[2] * dim**2 * 8


def test_it_sends_summaries_or_rows_whichever_is_less(ranks):
    sent, _, summary = zip(*ranks(4).run(bytes_sent, "contiguous", 32), strict=True)
    assert sent == (summary[0], 0, summary[0], 0)
    sent, rows, summary = zip(*ranks(4).run(bytes_sent, "zigzag", 32), strict=True)
    assert sum(sent) == sum(rows) * 3 // 4 + 2 * summary[0]
    split = pieces.DocumentSplit(Mask(), Layout.zigzag(64, 4), 1)
    item, holder, target = split.summary_messages()
    assert split.summary_bytes(1000, 1) == 1000 * (holder != target).sum() + ((holder != target) & (item > 0)).sum()


def check_disagreement():
    sharding, x, weight = cpattn.ContextParallel().sharding(8), torch.ones(1, 4, 2), torch.ones(2, 3)
    with pytest.raises(ValueError, match="disagree on the mask's cu_seqlens"):
        cpattn.causal_conv1d(x, weight, mask=Mask(cu_seqlens=[0, 3 + dist.get_rank(), 8]), sharding=sharding)
    with pytest.raises(ValueError, match="this rank's part has 4"):
        cpattn.causal_conv1d(x[:, :3], weight, sharding=sharding)
    sharding.shard(torch.arange(8) + dist.get_rank(), 0)
    with pytest.raises(ValueError, match="disagree on the batch"):
        cpattn.causal_conv1d(x, weight, sharding=sharding)


def test_ranks_must_agree(ranks):
    ranks(2).run(check_disagreement)


def test_matrix_products_are_never_tf32():
    seen, matmul = set(), torch.Tensor.__matmul__
    function, _, per_token, _, _ = problem("delta", random.Random(0), 1, 9)

    def watched(a, b):
        seen.add(torch.backends.cuda.matmul.fp32_precision)
        return matmul(a, b)

    torch.set_float32_matmul_precision("high")
    try:
        with mock.patch.object(torch.Tensor, "__matmul__", watched):
            function(**{name: x.requires_grad_() for name, x in per_token.items()}).sum().backward()
        assert seen == {"ieee"} and torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"k": torch.ones(1, 4, 2, 5)}, r"k must be \[batch=1, tokens=4, key heads=2, key dim=3\]"),
        ({"q": torch.ones(1, 4, 3, 3), "k": torch.ones(1, 4, 3, 3)}, "3 key heads must divide the 2 heads"),
        ({"v": torch.ones(1, 4, 2, 3).double()}, "one dtype"),
        ({"mask": Mask.tree([4], [-1]) & Mask.tree([2, 2], [-1, 0])}, "but not of a combined mask"),
        ({"mask": Mask(cu_seqlens=[0, 4], cu_seqlens_kv=[0, 3])}, "keys have documents of their own"),
        ({"mask": Mask(cu_seqlens=[0, 5])}, "past the 4 tokens"),
        ({"backend": "fla"}, "needs CUDA"),
        ({"backend": "triton"}, "backend must be"),
    ],
)
def test_refusals(changes, words):
    x = torch.ones(1, 4, 2, 3)
    with pytest.raises((TypeError, ValueError), match=words):
        cpattn.gated_delta_rule(**{"q": x, "k": x, "v": x, "g": -x[..., 0], "beta": x[..., 0]} | changes)
