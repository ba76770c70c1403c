"""The four functions of sparse attention against `support/sparse.py`."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import cpattn
from cpattn import Mask
from cpattn.distributed.context import group_spec_of
from cpattn.sparse import seen
from cpattn_kernels.sparse import chunked
from support import cases, sparse


@contextmanager
def in_chunks_of(pairs):
    cpattn.clear_caches()
    with mock.patch.dict(seen._MOST_PAIRS, cpu=pairs), mock.patch.dict(chunked._MOST_ELEMENTS, cpu=pairs):
        yield


def contexts():
    has_mesh = dist.is_initialized() and dist.get_world_size() == 4
    return [cpattn.ContextParallel(), *[cases.context("a2a+p2p", two_groups=True) for _ in range(has_mesh)]]


def for_seeds(check, seeds):
    choices = contexts()
    for seed in seeds:
        rng = random.Random(seed)
        cp, group = rng.choice(choices), rng.choice([1, 1, 2, 3, 4])
        scene = sparse.random_scene(rng, cp.size, any_mask=group == 1 and check is not check_pool)
        with in_chunks_of(rng.choice([64, 2**20])):
            check(rng, seed, scene, cp, group)


def check_select(rng, seed, scene, cp, group):
    """Small integers give exact scores, and many ties."""
    choices, budget, pooled = rng.choice([1, 1, 2]), rng.randint(1, 7), group > 1 and rng.random() < 0.5
    x = {name: each.round() for name, each in sparse.drawn(scene, seed, q=(4, 3), k=(3,), weights=(4,)).items()}
    x = x if rng.random() < 0.7 else x | {"weights": None}
    options = {"group": group, "pooled": pooled, "choices": choices, "relu": rng.random() < 0.7}
    options |= {"local": rng.randint(0, min(budget, 2)) * (group > 1), "unfinished": pooled and rng.random() < 0.5}
    sharding = scene.sharding(cp)
    own = [None if each is None else sharding.shard(each, 1) for each in x.values()]
    got = cpattn.select_keys(*own, budget, scene.mask, sharding, **options)
    assert torch.equal(sharding.unshard(got, 1), sparse.select(scene, *x.values(), budget, **options)), seed


def check_pool(rng, seed, scene, cp, group):
    shape = rng.choice([(6,), (2, 4)])
    tensors = sparse.drawn(scene, seed, x=shape, **{"gates": shape} if rng.random() < 0.6 else {})
    if rng.random() < 0.5:
        tensors["bias"] = torch.randn(group, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    sparse.check("pool_keys", scene, cp, tensors, {"group": group, "overlap": rng.random() < 0.5})


def check_attend(rng, seed, scene, cp, group):
    kv_heads, is_shared, is_pooled = rng.choice([1, 2]), rng.random() < 0.5, group > 1 and rng.random() < 0.5
    keys = {"k": (kv_heads, 6)} | ({} if is_shared else {"v": (kv_heads, 5)})
    keys |= {f"pooled_{name}": shape for name, shape in keys.items() if is_pooled}
    tensors = sparse.drawn(scene, seed, q=(4, 6), **keys)
    options = {"group": group, "window": rng.choice([None, Mask(window=(3, 1))]), "scale": rng.choice([None, 0.3])}
    options |= {"v": None, "v_dim": rng.choice([None, 4])} if is_shared else {}
    options |= {"dropout_p": 0.3, "seed": seed} if rng.random() < 0.3 else {}
    if is_pooled and rng.random() < 0.3:
        options["indices"] = None
    else:
        tensors["indices"] = sparse.random_indices(scene, seed, *rng.choice([(), (kv_heads,)]), rng.choice([0, 5, 12]))
    if rng.random() < 0.4:
        tensors["sinks"] = torch.linspace(-1, 1, 4, dtype=torch.float64)
    sparse.check("sparse_attention", scene, cp, tensors, options)


def check_loss(rng, seed, scene, cp, group):
    kv_heads, pooled = rng.choice([1, 2]), group > 1 and rng.random() < 0.7
    choices = rng.choice([1, kv_heads])
    tensors = sparse.drawn(scene, seed, index_q=(2, 3), index_k=(3,), weights=(2,), q=(4, 6), k=(kv_heads, 6))
    options = {"group": group, "pooled": pooled, "k_pooled": pooled and rng.random() < 0.5, "choices": choices}
    options["relu"] = rng.random() < 0.7
    if rng.random() < 0.3:
        options["weights"], _ = None, tensors.pop("weights")
    if rng.random() < 0.5:
        options["indices"] = None
    else:
        tensors["indices"] = sparse.random_indices(scene, seed, choices, 9)
    sparse.check("indexer_loss", scene, cp, tensors, options)


CHECKS = [check_select, check_pool, check_attend, check_loss]


@pytest.mark.parametrize("check", CHECKS)
def test_random_cases_on_one_process(check):
    for_seeds(check, range(100, 140))


@pytest.mark.parametrize("check", CHECKS)
def test_random_cases_on_four_ranks(ranks, check):
    ranks(4).run(for_seeds, check, range(30))


def selection_with_repeated_keys():
    """A text of five words, whose equal keys must tie wherever they lie in a matrix product."""
    generator, mask = torch.Generator().manual_seed(0), Mask(causal=True, cu_seqlens=[0, 333, 1001])
    q, weights = torch.randn(1, 1001, 5, 48, generator=generator), torch.randn(1, 1001, 5, generator=generator)
    k = torch.randn(5, 48, generator=generator)[torch.randint(5, (1, 1001), generator=generator)]
    whole = cpattn.select_keys(q, k, weights, 37, mask)
    for layout in cases.LAYOUTS:
        sharding = cpattn.ContextParallel().sharding(1001, layout=layout, mask=mask)
        own = cpattn.select_keys(*(sharding.shard(x, 1) for x in (q, k, weights)), 37, mask, sharding)
        assert torch.equal(sharding.unshard(own, 1), whole)


@pytest.mark.parametrize("size", [2, 4])
def test_ties_break_alike_on_any_number_of_ranks(ranks, size):
    ranks(size).run(selection_with_repeated_keys)


def test_a_nan_score_loses_and_an_infinite_one_counts():
    k = torch.tensor([torch.nan, -torch.inf, 1.0, torch.inf, 2.0]).view(1, 5, 1)
    indices = cpattn.select_keys(torch.ones(1, 5, 1, 1), k, None, 2, Mask(causal=True), relu=False)
    assert indices[0].tolist() == [[0, -1], [0, 1], [0, 2], [2, 3], [3, 4]]


def layer(x, mask, sharding=None):
    """All four functions, as in DeepSeek V4."""
    pooled_index_k = cpattn.pool_keys(x["index_k"], 2, mask, sharding)
    pooled = cpattn.pool_keys(x["k"], 2, mask, sharding, gates=x["gates"])
    grouping, indexer = {"group": 2, "pooled": True}, (x["index_q"], pooled_index_k, x["weights"])
    indices = cpattn.select_keys(*indexer, 3, mask, sharding, **grouping)
    out = cpattn.sparse_attention(x["q"], x["k"], None, indices, mask, sharding, group=2, pooled_k=pooled, window=NEAR)
    losses = [
        cpattn.indexer_loss(*indexer, x["q"], pooled, each, mask, sharding, **grouping, k_pooled=True)
        for each in (indices, None)
    ]
    return out + sum(losses)[:, :, None, None]


NEAR = Mask(window=(2, 0))
LAYER = {"q": (4, 6), "k": (1, 6), "gates": (1, 6), "index_q": (4, 3), "index_k": (3,), "weights": (4,)}


def run_layer(function, scene, cp, tensors):
    return sparse.sharded(lambda mask, sharding, **x: function(x, mask, sharding), scene, cp, tensors, {})


def check_compiled_and_checkpointed():
    cp, graphs = cpattn.ContextParallel(), []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(layer, fullgraph=True, backend=counting)
    for spans in ([(0, 9), (9, 40)], [(2, 20), (21, 30), (30, 38)]):
        scene = sparse.Scene(Mask(causal=True, documents=spans), 40, (spans,))
        tensors = sparse.drawn(scene, 0, **LAYER)
        want = run_layer(layer, scene, cp, tensors)
        torch.testing.assert_close(run_layer(compiled, scene, cp, tensors), want)
        again = run_layer(lambda *given: checkpoint(layer, *given, use_reentrant=False), scene, cp, tensors)
        torch.testing.assert_close(again, want)
    assert len(graphs) == 1


def test_one_compilation_serves_any_packing_and_checkpointing_changes_nothing(ranks):
    ranks(2).run(check_compiled_and_checkpointed)


def check_nan_in_padding():
    scene, cp = sparse.packed(), cpattn.ContextParallel()
    tensors = sparse.drawn(scene, 0, **LAYER)
    is_padding = ~scene.visible().any(2)
    poisoned = {name: x.index_put((is_padding,), x.new_tensor(torch.nan)) for name, x in tensors.items()}
    torch.testing.assert_close(run_layer(layer, scene, cp, poisoned), run_layer(layer, scene, cp, tensors))


def test_padding_may_hold_nan(ranks):
    ranks(2).run(check_nan_in_padding)


def check_bytes():
    scene, cp = sparse.packed(batch=2), cpattn.ContextParallel()
    sharding, (group,) = scene.sharding(cp), group_spec_of(cp).groups()
    x = {name: sharding.shard(each, 1) for name, each in sparse.drawn(scene, 0, **LAYER).items()}
    is_remote = torch.ones(scene.length, dtype=torch.bool).index_fill(0, sharding.positions, False)

    def rows_sent(function):
        before = group.bytes_sent
        function()
        return cp.sharding(cp.size).unshard(torch.tensor([group.bytes_sent - before]), 0).sum() // (6 * 8)

    def rows_seen(table):
        own = (table[:, sharding.positions].any(1) & is_remote).sum()
        return cp.sharding(cp.size).unshard(own[None], 0).sum()

    given = x["q"], x["k"], None, sharding.shard(sparse.random_indices(scene, 0, 3), 1), scene.mask, sharding
    assert rows_sent(lambda: cpattn.sparse_attention(*given)) == rows_seen(scene.visible())
    pooled = rows_seen(sparse.chosen(scene, None, 4, pooled=True)[:, :, 0])
    near = rows_seen(scene.visible() & scene.visible(NEAR))
    assert rows_sent(lambda: cpattn.sparse_attention(*given, group=4, pooled_k=x["k"], window=NEAR)) == pooled + near


def test_only_keys_that_the_mask_shows_are_sent(ranks):
    ranks(4).run(check_bytes)


class Largest(TorchDispatchMode):
    """It looks inside cpattn's operators."""

    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "cpattn":
            with self:
                return function.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments)
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_no_tensor_has_an_entry_for_every_pair():
    scene = sparse.Scene(Mask(causal=True), 512, (((0, 512),),))
    tensors = {name: x.requires_grad_() for name, x in sparse.drawn(scene, 0, **LAYER).items()}
    with in_chunks_of(2**13), Largest() as largest:
        layer(tensors, scene.mask).sum().backward()
    assert 512 * 4 * 6 < largest.elements <= 512 * 512 / 8


def test_no_tokens_give_empty_results():
    x = {name: torch.zeros(2, 0, *shape, requires_grad=True) for name, shape in LAYER.items()}
    out = layer(x, Mask(causal=True))
    out.sum().backward()
    assert out.shape == (2, 0, 4, 6) and x["k"].grad.shape == x["k"].shape


def test_autocast_casts_as_for_attention():
    x = {name: each.float() for name, each in sparse.drawn(sparse.packed(), 0, **LAYER).items()}
    indices = sparse.random_indices(sparse.packed(), 0, 5)
    with torch.autocast("cpu", torch.bfloat16):
        out = cpattn.sparse_attention(x["q"], x["k"].bfloat16(), None, indices)
    assert torch.equal(out, cpattn.sparse_attention(x["q"].bfloat16(), x["k"].bfloat16(), None, indices))


def check_disagreement():
    cp = cpattn.ContextParallel()
    scene = sparse.packed()
    sharding = scene.sharding(cp)
    x = {name: sharding.shard(each, 1) for name, each in sparse.drawn(scene, 0, **LAYER).items()}
    with pytest.raises(ValueError, match="the ranks disagree on budget: 3 on rank 0, 4 on rank 1"):
        cpattn.select_keys(x["index_q"], x["index_k"], None, 3 + cp.rank, scene.mask, sharding)
    with pytest.raises(ValueError, match="got 3 tokens, but this rank has 20"):
        cpattn.pool_keys(x["k"][:, :3], 2, scene.mask, sharding)
    assert layer(x, scene.mask, sharding).isfinite().all()


def test_ranks_that_disagree_are_told_and_can_go_on(ranks):
    ranks(2).run(check_disagreement)


Q, K, INDICES = torch.zeros(1, 8, 4, 6), torch.zeros(1, 8, 2, 6), torch.zeros(1, 8, 3, dtype=torch.int64)
TREE = Mask.tree([4, 2, 2], [-1, 0, 0])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: cpattn.select_keys(Q, K, None, 2), r"k must be \[batch=1, seq=8, dim=6\]"),
        (lambda: cpattn.select_keys(Q, K[:, :, 0], None, 0), "budget must be at least 1"),
        (lambda: cpattn.select_keys(Q, K[:, :, 0], None, 2**30), "past cpattn's limit"),
        (lambda: cpattn.select_keys(Q, K[:, :, 0], None, 2, pooled=True), "pooled needs group="),
        (lambda: cpattn.select_keys(Q, K[:, :, 0], None, 2, unfinished=True), "unfinished goes with pooled"),
        (lambda: cpattn.select_keys(Q, K[:, :, 0], None, 2, local=3), "counts in the budget"),
        (lambda: cpattn.select_keys(Q, K[:, :, 0], None, 2, choices=3), "must divide the indexer's 4 heads"),
        (lambda: cpattn.select_keys(Q, K[:, :, 0], None, 2, TREE, group=2), "not along a tree's paths"),
        (lambda: cpattn.select_keys(Q, K[:, :, 0], None, 2, backend="cudnn_sparse"), "only attention itself"),
        (lambda: cpattn.pool_keys(K, 2, gates=Q), "gates must be like x"),
        (lambda: cpattn.pool_keys(K, 2, bias=torch.zeros(3, 2, 6)), r"bias must be .* \(2, 2, 6\)"),
        (lambda: cpattn.pool_keys(K[..., :5], 2, overlap=True), "two halves"),
        (lambda: cpattn.sparse_attention(Q, K, K, INDICES.float()), "indices must be int32 or int64"),
        (lambda: cpattn.sparse_attention(Q, K, K, INDICES[:, :4]), "indices must be .batch, seq, chosen."),
        (lambda: cpattn.sparse_attention(Q, K, K, None), "needs pooled_k"),
        (lambda: cpattn.sparse_attention(Q, K, K, INDICES, v_dim=4), "v_dim goes with v=None"),
        (lambda: cpattn.sparse_attention(Q, K, K, INDICES, group=2, pooled_k=K), "pass pooled_v"),
        (lambda: cpattn.sparse_attention(Q, K, K, INDICES, window=4), r"Mask\(window=\(127, 0\)\)"),
        (lambda: cpattn.sparse_attention(Q, K, K, INDICES, backend="triton"), "needs tensors on an NVIDIA"),
        (lambda: cpattn.indexer_loss(Q, K[:, :, 0], None, Q, K, choices=4), "choices must be 1 or the 2 heads"),
        (lambda: cpattn.indexer_loss(Q, K[:, :, 0], None, Q, K, group=2, k_pooled=True), "k_pooled goes with"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
