"""`context_parallel` around a whole model: recomputation, threads, nesting and `torch.compile`."""

import copy
import gc
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cpattn
from cpattn import Mask
from cpattn.utils.torch_state import function_modes
from support import ported
from support.ported import Layer, assert_equal, by_documents, compare, randoms, summed

SEQ = 20
PACKINGS = [0, 7, 20], [0, 3, 11, 20], [0, 2, 5, 16, 20], [0, 1, 2, 9, 13, 20]


class OwnCheckpoint(torch.autograd.Function):
    """As Megatron, DeepSpeed and many diffusion models have one."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, upstream):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(upstream)
        return None, x.grad


KEEP_ATTENTION = partial(create_selective_checkpoint_contexts, [torch.ops.cpattn.attention.default])
CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpoint, use_reentrant=False),
    "selective": partial(checkpoint, use_reentrant=False, context_fn=KEEP_ATTENTION),
    "another package's": OwnCheckpoint.apply,
}


class Pictured(nn.Module):
    """Text layers, and a tower whose input is as long as a shard, so that no length would give it away."""

    def __init__(self, run=lambda function, x: function(x)):
        super().__init__()
        torch.manual_seed(0)
        self.tower, self.first, self.second = Tower(run), Layer(), Layer()
        self.picture = nn.Parameter(torch.randn(1, SEQ // 2, ported.WIDTH))
        self.run = run
        self.double()

    def forward(self, x):
        def inner(x):
            return self.run(self.second, x + self.tower(self.picture).mean(1, keepdim=True))

        return self.run(inner, self.run(self.first, x))


class Tower(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.layer, self.run = Layer(), run

    def forward(self, x):
        return self.run(self.layer, x)


def expected_gradients(packings):
    model = Pictured()
    for seed, bounds in enumerate(packings):
        model.first.visible = model.second.visible = by_documents(bounds).tril()
        model(randoms((1, SEQ, ported.WIDTH), seed=seed)[0]).square().sum().backward()
    return [each.grad for each in model.parameters()]


def block_and_input(seed, bounds):
    mask = Mask(cu_seqlens=bounds)
    sharding = cpattn.ContextParallel().sharding(SEQ, mask=mask)
    x = sharding.shard(randoms((1, SEQ, ported.WIDTH), seed=seed)[0], 1)
    return cpattn.context_parallel(sharding, mask), x.requires_grad_()


def assert_gradients(model, packings):
    for parameter, want in zip(model.parameters(), expected_gradients(packings), strict=True):
        assert_equal(summed(parameter.grad), want)
    assert function_modes() == []


def check_recomputation(kind, where):
    model = Pictured(CHECKPOINTS[kind])
    cpattn.leave_unsharded(model.tower)
    loss = 0
    for seed, bounds in enumerate(PACKINGS[:2]):
        block, x = block_and_input(seed, bounds)
        with block:
            loss = loss + model(x).square().sum()
    del block
    gc.collect()
    if where == "on another thread":  # as on a GPU
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(lambda: loss.backward() or function_modes()).result() == []
    else:
        with block_and_input(0, PACKINGS[2])[0] if where == "in another block" else nullcontext():
            torch.autograd.backward(loss)
    assert_gradients(model, PACKINGS[:2])


@pytest.mark.parametrize("where", ["after the block", "in another block", "on another thread"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_backward_recomputes_under_the_block_of_the_forward_pass(ranks, kind, where):
    ranks(2).run(check_recomputation, kind, where)


def check_block_inside_a_checkpoint(kind):
    model = Pictured()

    def whole_model(x):
        features = model.tower(model.picture).mean(1, keepdim=True)
        with block_and_input(0, PACKINGS[0])[0]:
            return OwnCheckpoint.apply(model.second, model.first(x) + features)

    CHECKPOINTS[kind](whole_model, block_and_input(0, PACKINGS[0])[1]).square().sum().backward()
    assert_gradients(model, PACKINGS[:1])


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
def test_a_block_inside_a_checkpointed_function(ranks, kind):
    ranks(2).run(check_block_inside_a_checkpoint, kind)


def check_nothing_is_left_behind():
    def state():
        functions = flex_attention, varlen_attn, torch.autograd.Function.apply
        return [(each.__code__, dict(vars(each))) for each in functions], list(sys.meta_path), function_modes()

    before, layer = state(), Layer().double()
    block, x = block_and_input(0, PACKINGS[0])
    local = layer(x)
    with block, ThreadPoolExecutor(1) as thread:
        loss = checkpoint(layer, x, use_reentrant=False).sum()
        assert_equal(thread.submit(layer, x).result(), local)
        with torch.device("cpu"), cpattn.context_parallel(None):
            assert_equal(layer(x), local)
        assert not torch.allclose(layer(x), local)
    assert state() != before and torch.equal(layer(x), local)
    with pytest.raises(KeyError), block_and_input(0, PACKINGS[0])[0]:
        raise KeyError
    del loss, block
    gc.collect()
    assert state() == before


def test_other_threads_and_later_calls_are_left_alone(ranks):
    ranks(2).close()  # the compiler of an earlier test may hold a scope
    ranks(2).run(check_nothing_is_left_behind)


def check_copies():
    layer = cpattn.leave_unsharded(Layer().double())
    _, x = block_and_input(0, PACKINGS[0])
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        nn.init.zeros_(twin.qkv.bias)
        want = Layer.forward(twin, x)
        with block_and_input(0, PACKINGS[0])[0]:
            assert_equal(twin(x), want)
    assert list(layer.state_dict()) == list(Layer().state_dict())


def test_copies_of_a_module_stay_unsharded(ranks):
    ranks(2).run(check_copies)


def check_compiled(backend, arrangement):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compile_ = partial(torch.compile, backend=counter, fullgraph=True)
    model = Pictured(CHECKPOINTS["reentrant"]) if arrangement == "in a checkpoint" else Pictured()
    cpattn.leave_unsharded(model.tower)
    call = model
    if arrangement == "whole":
        call = compile_(model)
    elif arrangement == "in a checkpoint":
        model.first, model.tower.layer = compile_(model.first), compile_(model.tower.layer)
    else:
        model.run = CHECKPOINTS["not reentrant"]
        model.first = checkpoint_wrapper(model.first)
        call = compile_(model)
    _, x = block_and_input(0, PACKINGS[0])
    assert_equal(call(x), Pictured()(x))  # a graph from outside the block must not serve inside it

    compiled = []
    for seed, bounds in enumerate(PACKINGS):
        block, x = block_and_input(seed, bounds)
        with block:
            loss = call(x).square().sum()
        loss.backward()
        compiled.append(counter.frame_count)
    assert_gradients(model, PACKINGS)
    assert len(set(compiled)) == 1, compiled
    assert_equal(call(x), Pictured()(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "arrangement"),
    [
        ("eager", "whole"),
        ("aot_eager", "whole"),
        ("aot_eager", "in a checkpoint"),
        ("aot_eager", "around a checkpoint"),
        pytest.param("eager", "around a checkpoint", marks=pytest.mark.long),
        pytest.param("inductor", "whole", marks=pytest.mark.long),
    ],
)
def test_a_compiled_model_compiles_once_for_all_packings(ranks, backend, arrangement):
    ranks(2).run(check_compiled, backend, arrangement)


COMPILED_FLEX = torch.compile(flex_attention, backend="aot_eager")
COMPILED_VARLEN = torch.compile(varlen_attn, backend="aot_eager", fullgraph=True)


def check_compiled_functions():
    torch.compiler.reset()
    inputs = randoms(*[(1, 2, SEQ, 4)] * 3)
    for bounds in PACKINGS * 3:  # more often than the compiler would try again
        visible, cu = by_documents(bounds).tril(), torch.tensor(bounds)
        blocks = create_block_mask(lambda b, h, q, kv, table=visible: table[q, kv], None, None, SEQ, SEQ, "cpu", 4)
        compare(partial(COMPILED_FLEX, block_mask=blocks), inputs, 2, partial(sdpa, attn_mask=visible))

        def packed(*inputs, cu=cu):
            out = COMPILED_VARLEN(*(x[0].transpose(0, 1) for x in inputs), cu, cu, SEQ, SEQ, window_size=(-1, 0))
            return out.transpose(0, 1)[None]

        compare(packed, inputs, 2, partial(sdpa, attn_mask=visible))

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, dtype=torch.float64)
    compiled, (x,) = torch.compile(layer, backend="aot_eager", fullgraph=True), randoms((2, SEQ, 8))
    compare(compiled, [x], 1, layer, weights=list(layer.parameters()))
    sharding, want = cpattn.ContextParallel().sharding(SEQ), layer(x)
    layer.eval()
    with torch.no_grad(), cpattn.context_parallel(sharding):
        assert_equal(compiled(sharding.shard(x, 1)), sharding.shard(want, 1))

    @torch.compile(backend="aot_eager")
    def with_the_block_inside(x):
        with cpattn.context_parallel(sharding):
            return layer(x.sin())

    def in_branches(x):
        return torch.cond(x.new_ones((), dtype=torch.bool), lambda x: sdpa(x, x, x).contiguous(), torch.sin, (x,))

    with torch.no_grad(), cpattn.context_parallel(sharding):
        out = torch.compile(in_branches, backend="aot_eager", fullgraph=True)(sharding.shard(x, 1))
    assert_equal(out, sharding.shard(sdpa(x, x, x), 1))
    assert_equal(with_the_block_inside(sharding.shard(x, 1)), sharding.shard(layer(x.sin()), 1))


@pytest.mark.slow
def test_functions_that_were_compiled_beforehand(ranks):
    ranks(2).run(check_compiled_functions)


def check_lengths_and_orders():
    torch.compiler.reset()
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, dtype=torch.float64)
    counter = CompileCounterWithBackend("eager")

    def model(x, hidden):
        return layer(x, hidden) + flex_attention(*[x[:, None].detach()] * 3)[:, 0]

    def outside(x):
        with torch.no_grad():
            assert_equal(torch.compile(model, backend="eager", fullgraph=True)(x, None), layer(x) + sdpa(x, x, x))

    outside(randoms((2, 6, 8))[0])
    compiled = torch.compile(lambda x, hidden: model(x, hidden), backend=counter, fullgraph=True, dynamic=True)
    for length in range(20, 40, 2):
        (x,), hidden = randoms((2, length, 8)), ~ported.by_window(length, 3, 3)
        sharding = cpattn.ContextParallel().sharding(length)
        with cpattn.context_parallel(sharding):
            out = compiled(sharding.shard(x, 1), hidden)
        assert_equal(out, sharding.shard(layer(x, hidden) + sdpa(x, x, x), 1))
    assert counter.frame_count == 1
    torch.compiler.reset()
    outside(x)  # while `out` keeps the stand-ins in place


@pytest.mark.slow
def test_one_graph_serves_all_lengths_and_others_compile_outside_the_block(ranks):
    ranks(2).run(check_lengths_and_orders)
