"""`DotProductAttention` against a dense model of TransformerEngine's contract, written without `Mask`."""

import copy
import inspect
import math
import random
from contextlib import contextmanager
from enum import Enum
from itertools import accumulate
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cpattn
from cpattn import DotProductAttention
from cpattn.modules.te.masks import MASK_TYPES
from cpattn.utils import host_copies
from cpattn_kernels.backends.cpu import Cpu
from cpattn_kernels.dispatch import dispatcher
from support import cases

ALWAYS_PASSED = {"thd_attention_policies": None, "thd_attention_policy_dispatch": "auto"}  # by its MultiheadAttention


class LoadBalancing(Enum):
    DUAL_CHUNK_SWAP = "dual_chunk_swap"
    NO_LOAD_BALANCE = "no_load_balance"


def megatron_order(slots, rank, ranks):
    """Each slot is cut into `2 * ranks` chunks, of which a rank holds the `rank`th from either end."""
    chunks = [x.view(2 * ranks, -1) for x in torch.arange(sum(slots)).split(slots) if len(x)]
    return torch.cat([x[index] for x in chunks for index in (rank, 2 * ranks - 1 - rank)])


class Drawn:
    """A random call. `self.documents` has each sequence's row and the ranges of its queries and keys."""

    def __init__(self, seed, ranks):
        rng = self.rng = random.Random(seed)
        torch.manual_seed(seed)
        self.form = rng.choice(["sbhd", "bshd", "thd"])
        self.kind = rng.choice(MASK_TYPES[:-1] if self.form == "thd" else MASK_TYPES)
        self.cross, self.batch = rng.random() < 0.4, 1 if self.form == "thd" else rng.randint(1, 3)
        count = rng.randint(1, 3) if self.form == "thd" else 1
        slots = [[2 * ranks * rng.randint(1, 3) for _ in range(count)] for _ in range(1 + self.cross)]
        self.slots, self.call = (slots[0], slots[-1]), {}
        self.lengths = [sum(side) for side in self.slots]
        by_mask = rng.random() < 0.6
        sides = [self.side(name, side, by_mask) for name, side in zip(("q", "kv"), slots, strict=False)]
        self.documents = [(row, queries, keys) for (row, queries), (_, keys) in zip(sides[0], sides[-1], strict=True)]

        self.kv_heads, self.group, self.dims = rng.choice([1, 2]), rng.choice([1, 3]), rng.choice([(8, 8), (6, 4)])
        self.heads = self.kv_heads * self.group
        self.window = rng.choice([None, (rng.randint(0, 6), 0 if "causal" in self.kind else rng.randint(0, 4))])
        self.bottom_right = None if "causal" in self.kind else rng.choice([None, False, True])
        self.softmax_type, self.scale = rng.choice(["vanilla", "off-by-one", "learnable"]), rng.choice([None, 0.4])
        self.bias_type = rng.choice(["no_bias", "no_bias", "pre_scale_bias", "post_scale_bias", "alibi"])
        self.max_logit = rng.random() < 0.3
        self.softcap, self.is_contiguous = rng.choice([0.0, 0.0, 1.5]), rng.random() < 0.25

    def side(self, name, slots, by_mask):
        rng, length = self.rng, sum(slots)
        if self.form == "thd":
            gaps = rng.random() < 0.6
            real, starts = [rng.randint(0, slot) if gaps else slot for slot in slots], [0, *accumulate(slots)]
            self.call[f"cu_seqlens_{name}"] = torch.tensor([0, *accumulate(real)], dtype=torch.int32)
            self.call[f"cu_seqlens_{name}_padded"] = torch.tensor(starts, dtype=torch.int32) if gaps else None
            return [(0, range(start, start + size)) for start, size in zip(starts, real, strict=False)]
        if "padding" not in self.kind:
            return [(row, range(length)) for row in range(self.batch)]
        real = [rng.randint(0, length) for _ in range(self.batch)]
        spans = [range(length - size, length) if by_mask and rng.random() < 0.5 else range(size) for size in real]
        if by_mask:
            hidden = torch.tensor([[i not in span for i in range(length)] for span in spans])[:, None, None]
            self.call["attention_mask"] = hidden if name == "q" else (self.call["attention_mask"], hidden)
        else:
            self.call[f"cu_seqlens_{name}"] = torch.tensor([0, *accumulate(real)], dtype=torch.int32)
            if rng.random() < 0.5:  # redundant, as TransformerEngine's own tests pass it
                self.call[f"cu_seqlens_{name}_padded"] = self.call[f"cu_seqlens_{name}"].clone()
        return list(enumerate(spans))

    def expected(self, q, k, v, bias, offset):
        visible = torch.zeros(self.batch, 1, *self.lengths, dtype=torch.bool)
        distance = torch.zeros(visible.shape, dtype=torch.float64)
        from_the_end = "bottom_right" in self.kind if "causal" in self.kind else self.bottom_right is not False
        left, right = self.window or (math.inf, 0 if "causal" in self.kind else math.inf)
        for row, queries, keys in self.documents:
            ahead = (
                torch.arange(len(keys))
                - torch.arange(len(queries))[:, None]
                - (len(keys) - len(queries)) * from_the_end
            )
            place = row, 0, slice(queries.start, queries.stop), slice(keys.start, keys.stop)
            visible[place], distance[place] = (ahead >= -left) & (ahead <= right), ahead.abs().double()
        if self.kind == "arbitrary":
            visible = visible & ~self.call["attention_mask"]
        scale = self.scale or self.dims[0] ** -0.5
        if self.bias_type == "alibi":
            exponents = {1: [8], 2: [4, 8], 3: [4, 8, 2], 6: [2, 4, 6, 8, 1, 3]}[self.heads]
            bias = -(2.0 ** -torch.tensor(exponents).double()).view(-1, 1, 1) * distance
        bias = bias * scale if self.bias_type == "pre_scale_bias" else bias
        sinks = {"off-by-one": torch.zeros(self.heads), "learnable": offset}.get(self.softmax_type)
        options = {"scale": scale, "bias": bias, "sinks": sinks, "softcap": self.softcap or None}
        return cpattn.reference_attention(q, k, v, visible, **options, return_max_logit=True)

    def to_format(self, x):
        return x[0] if self.form == "thd" else x.transpose(0, 1) if self.form == "sbhd" else x


def check_random_calls(seeds):
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    for seed in seeds:
        drawn = Drawn(seed, ranks)
        rng, (q_len, kv_len), call = drawn.rng, drawn.lengths, drawn.call
        strategy, group = rng.choice(cases.STRATEGIES[:4]), None
        if ranks > 1:
            group = cases.grid(2 - ranks % 2) if strategy == "a2a+p2p" else dist.group.WORLD
        module = DotProductAttention(
            drawn.heads, drawn.dims, drawn.kv_heads, 0.0, drawn.form, drawn.kind, drawn.window, drawn.bottom_right,
            attention_type="cross" if drawn.cross else "self", softmax_scale=drawn.scale,
            softmax_type=drawn.softmax_type, return_max_logit=drawn.max_logit,
            softcap=9.0 if seed % 2 else drawn.softcap,
        ).to("cpu", torch.float64)  # fmt: skip
        order = LoadBalancing.NO_LOAD_BALANCE if drawn.is_contiguous else LoadBalancing.DUAL_CHUNK_SWAP
        module.set_context_parallel_group(group, list(range(ranks)), None, strategy, order)
        assert (module.cp_group, module.cp_comm_type) == (
            group and (list(group) if strategy == "a2a+p2p" else group),
            strategy,
        )
        call |= {"softcap": drawn.softcap if seed % 2 else None, "num_splits": seed % 3, **ALWAYS_PASSED}

        shapes = [(q_len, drawn.heads, drawn.dims[0]), *((kv_len, drawn.kv_heads, dim) for dim in drawn.dims)]
        q, k, v = (torch.randn(drawn.batch, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
        rows, keys = (megatron_order(side, rank, ranks) for side in drawn.slots)
        if drawn.is_contiguous:
            rows, keys = (torch.arange(length).chunk(ranks)[rank] for length in drawn.lengths)
        leaves, bias = [q, k, v, *module.parameters()], None
        if "scale_bias" in drawn.bias_type:
            b, h = drawn.batch, drawn.heads
            shape = rng.choice([(b, h, q_len), (1, h, q_len), (b, 1, q_len), (1, 1, q_len), (1, 1, 1)])
            leaves.append(bias := torch.randn(*shape, kv_len, dtype=torch.float64, requires_grad=True))
            call["core_attention_bias"] = bias[:, :, rows] if shape[2] > 1 else bias
        if drawn.kind == "arbitrary":
            call["attention_mask"] = torch.rand(rng.choice([1, drawn.batch]), 1, q_len, kv_len) < 0.4
        for offset in module.parameters():
            offset.data.normal_()
        want, want_max = drawn.expected(q, k, v, bias, module.softmax_offset)
        if drawn.kind == "arbitrary" and rng.random() < 0.5:
            call["attention_mask"] = call["attention_mask"][:, :, rows]

        local = (drawn.to_format(x[:, held]) for x, held in ((q, rows), (k, keys), (v, keys)))
        got = module(*local, **call, core_attention_bias_type=drawn.bias_type, checkpoint_core_attention=seed % 4 == 0)
        if drawn.max_logit:
            got, got_max = got
            torch.testing.assert_close(got_max, want_max, atol=1e-10, rtol=0)
        dout = torch.randn(want.shape, dtype=torch.float64)
        assert got.is_contiguous()
        torch.testing.assert_close(got, drawn.to_format(want[:, rows]).flatten(-2), atol=1e-10, rtol=0)
        grads = [x.contiguous() for x in torch.autograd.grad(got, leaves, drawn.to_format(dout[:, rows]).flatten(-2))]
        for grad in grads if ranks > 1 else ():
            dist.all_reduce(grad)
        torch.testing.assert_close(grads, torch.autograd.grad(want, leaves, dout), atol=1e-10, rtol=0)


def test_random_calls_on_one_rank():
    check_random_calls(range(200))


@pytest.mark.parametrize(
    "size, count", [(2, 80), pytest.param(3, 20, marks=pytest.mark.slow), pytest.param(4, 30, marks=pytest.mark.slow)]
)
def test_random_calls_in_megatrons_order(ranks, size, count):
    ranks(size).run(check_random_calls, range(1000 * size, 1000 * size + count))


def test_the_parameters_are_in_transformer_engines_order():
    def positional(function):
        return " ".join(
            p.name for p in inspect.signature(function).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD
        )

    assert positional(DotProductAttention) == (
        "num_attention_heads kv_channels num_gqa_groups attention_dropout qkv_format attn_mask_type window_size "
        "bottom_right_diagonal sequence_parallel tp_size get_rng_state_tracker tp_group layer_number attention_type "
        "cp_group cp_global_ranks cp_stream cp_comm_type softmax_scale softmax_type return_max_logit name"
    )
    assert positional(DotProductAttention(1, 8).forward) == (
        "query_layer key_layer value_layer attention_mask qkv_format cu_seqlens_q cu_seqlens_kv cu_seqlens_q_padded "
        "cu_seqlens_kv_padded max_seqlen_q max_seqlen_kv attn_mask_type window_size bottom_right_diagonal "
        "checkpoint_core_attention core_attention_bias_type core_attention_bias alibi_slopes fast_zero_fill "
        "inference_params pad_between_seqs fp8_output"
    )


@pytest.mark.parametrize("form", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("dim", [-3, -2])
@pytest.mark.parametrize("name, count", [("qkv_layer", 3), ("kv_layer", 2)])
def test_packed_buffers_reach_the_kernel_without_a_copy(form, dim, name, count):
    parts = [torch.randn(*([12] if form == "thd" else [6, 6]), 2, 8) for _ in "qkv"]
    buffer = torch.stack(parts[-count:], dim).requires_grad_()
    module, call = (
        DotProductAttention(2, 8, qkv_format=form),
        {"cu_seqlens_q": torch.tensor([0, 5, 12])} if form == "thd" else {},
    )
    query = {} if count == 3 else {"query_layer": parts[0]}
    with mock.patch.object(Cpu, "call_forward", autospec=True, side_effect=Cpu.call_forward) as kernel:
        got = module(**query, **{name: buffer}, qkv_interleave_dim=dim, **call)
    seen = {x.untyped_storage().data_ptr() for each in kernel.call_args_list for x in each.args[4 - count : 4]}
    assert seen == {buffer.untyped_storage().data_ptr()}
    want = module(*(x.requires_grad_() for x in parts), **call)
    want_grad = torch.stack(torch.autograd.grad(want.square().sum(), parts[-count:]), dim)
    torch.testing.assert_close((got, *torch.autograd.grad(got.square().sum(), buffer)), (want, want_grad))


def test_self_attention_shares_the_queries_gaps():
    x, real, padded = torch.randn(12, 2, 8), torch.tensor([0, 3, 9]), torch.tensor([0, 4, 12])
    got = DotProductAttention(2, 8)(x, x, x, None, "thd", real, real, padded)
    want = cpattn.reference_attention(x, x, x, cpattn.Mask(causal=True, documents=[(0, 3), (4, 10)]))
    torch.testing.assert_close(got, want.flatten(1))


def test_queries_in_another_format_than_the_keys():
    q, k = torch.randn(3, 2, 2, 8), torch.randn(2, 7, 2, 8)
    module = DotProductAttention(2, 8, attn_mask_type="causal_bottom_right")
    torch.testing.assert_close(
        module(q, k, k, qkv_format="sbhd_2bshd"), module(q, k.transpose(0, 1), k.transpose(0, 1))
    )


def check_other_splits():
    torch.manual_seed(0)
    module = DotProductAttention(2, 8, qkv_format="bshd", attn_mask_type="causal,padding")
    x, hidden = torch.randn(2, 14, 2, 8), torch.rand(2, 1, 1, 14) < 0.3  # with holes
    want = cpattn.reference_attention(x, x, x, cpattn.Mask(causal=True), visible=~hidden & ~hidden.mT).flatten(2)
    cp = cpattn.ContextParallel()
    sharding = cp.sharding(14, layout="contiguous")
    got = module(*[sharding.shard(x, 1)] * 3, hidden, sharding=sharding)
    torch.testing.assert_close(got, sharding.shard(want, 1))
    # An odd local length, and a mask that was split with the tokens.
    module.set_context_parallel_group(dist.group.WORLD, None, None)
    sharding = cp.sharding(14, layout="zigzag")
    torch.testing.assert_close(module(*[sharding.shard(x, 1)] * 3, sharding.shard(hidden, 3)), sharding.shard(want, 1))
    module.set_context_parallel_group(None, None, None)
    torch.testing.assert_close(module(x, x, x, hidden), want)


def test_other_splits_and_padding_with_holes(ranks):
    ranks(2).run(check_other_splits)


def check_tensor_parallel():
    cp_group, tp_group = cases.grid(2)
    torch.manual_seed(0)
    x, sharding = torch.randn(8, 2, 4, 8), cpattn.ContextParallel(cp_group).sharding(8, layout="zigzag")
    heads = slice(2 * tp_group.rank(), 2 * tp_group.rank() + 2)
    part = DotProductAttention(4, 8, attention_dropout=0.5, tp_size=2, cp_group=cp_group, cp_comm_type="a2a")
    part.set_tensor_parallel_group(tp_group)
    results = []
    for module, given in (
        (DotProductAttention(4, 8, attention_dropout=0.5), x),
        (part, sharding.shard(x, 0)[:, :, heads]),
    ):
        torch.manual_seed(1)
        results.append(module(given, given, given, core_attention_bias_type="alibi").unflatten(2, (-1, 8)))
    torch.testing.assert_close(results[1], sharding.shard(results[0], 0)[:, :, heads])


def test_tensor_parallel_ranks_get_their_own_heads_dropout_and_slopes(ranks):
    ranks(4).run(check_tensor_parallel)


def test_dropout_draws_from_the_tracker_and_only_in_training():
    @contextmanager
    def fork():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(5)
            yield

    x = torch.randn(8, 1, 2, 8)
    module = DotProductAttention(2, 8, attention_dropout=0.5, get_rng_state_tracker=lambda: mock.Mock(fork=fork))
    state, dropped = torch.get_rng_state(), module(x, x, x)
    assert torch.equal(dropped, module(x, x, x, checkpoint_core_attention=True)) and torch.equal(
        state, torch.get_rng_state()
    )
    assert torch.equal(module.eval()(x, x, x), DotProductAttention(2, 8)(x, x, x))
    assert not torch.equal(dropped, module(x, x, x))


def test_cu_seqlens_on_a_device_is_read_once_per_batch():
    x, cu_seqlens = torch.randn(12, 2, 8), torch.tensor([0, 5, 12], dtype=torch.int32)
    layers = [DotProductAttention(2, 8, qkv_format="thd", attn_mask_type="padding_causal") for _ in range(3)]
    with (
        mock.patch.object(host_copies, "_costs_a_sync", lambda x: True),
        mock.patch.object(host_copies, "_copy", side_effect=host_copies._copy) as reads,
    ):
        for batch, boundary in enumerate((5, 9), 1):
            cu_seqlens[1] = boundary  # the next batch reuses the buffer
            want = cpattn.reference_attention(x, x, x, cpattn.Mask(causal=True, cu_seqlens=[0, boundary, 12]))
            for layer in layers:
                torch.testing.assert_close(
                    layer(x, x, x, cu_seqlens_q=cu_seqlens, cu_seqlens_kv=cu_seqlens), want.flatten(1)
                )
            assert reads.call_count == batch


def test_nvte_variables_switch_backends_off(monkeypatch):
    x, module = torch.randn(8, 1, 2, 8), DotProductAttention(2, 8)
    want = module(x, x, x)
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    with mock.patch.object(Cpu, "forward", side_effect=AssertionError):
        torch.testing.assert_close(module(x, x, x), want)
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    with pytest.raises(ValueError, match=r"no backend.*torch_flash: an NVTE.*tiled: an NVTE"):
        module(x, x, x)


@pytest.mark.parametrize(
    "variable, switched_off, deterministic",
    [
        ("NVTE_FLASH_ATTN_V2", ["flash_attn_2", "torch_flash"], False),
        ("NVTE_FLASH_ATTN_V3", ["flash_attn_3"], False),
        ("NVTE_FLASH_ATTN_V4", ["flash_attn_4"], False),
        ("NVTE_FUSED_ATTN", ["hopper", "cudnn", "cudnn_flex", "triton", "cpu"], False),
        ("NVTE_ALLOW_NONDETERMINISTIC_ALGO", [], True),
    ],
)
def test_nvte_variables_reach_the_choice_of_backend(monkeypatch, variable, switched_off, deterministic):
    monkeypatch.setenv(variable, "0")
    x = torch.randn(8, 1, 2, 8, requires_grad=True)
    cpattn.clear_caches()
    with mock.patch.object(dispatcher, "choose", wraps=dispatcher.choose) as choose:
        DotProductAttention(2, 8)(x, x, x).sum().backward()
    request, _, names = choose.call_args.args
    assert request.direction == "backward" and names.split() == switched_off
    assert ("deterministic backward" in request.features) == deterministic


def check_group_attributes():
    world, x = dist.group.WORLD, torch.randn(4, 1, 2, 8, generator=torch.Generator().manual_seed(dist.get_rank()))
    module = copy.deepcopy(DotProductAttention(4, 8, tp_group=world))
    assert (module.tp_group, module.cp_group, module.cp_comm_type) == (world, None, "p2p")
    module.cp_group, module.cp_comm_type = world, "a2a"  # TransformerEngine's heeds its attributes too
    with pytest.raises(ValueError, match="load_balancing_strategy"):
        module.set_context_parallel_group(None, None, None, "p2p", "zigzag")
    assert (module.cp_group, module.cp_comm_type) == (world, "a2a")
    module.tp_group = None
    assert torch.equal(module(x, x, x), DotProductAttention(2, 8, cp_group=world, cp_comm_type="a2a")(x, x, x))


def test_the_groups_are_attributes(ranks):
    ranks(2).run(check_group_attributes)


def test_a_checkpoint_written_with_transformer_engine_loads():
    model = torch.nn.Sequential(DotProductAttention(4, 8, tp_size=2, softmax_type="learnable"))
    assert {name: x.tolist() for name, x in model.state_dict().items()} == {"0.softmax_offset": [0, 0]}
    model.load_state_dict({"0.softmax_offset": torch.ones(2), "0._extra_state": torch.empty(0, dtype=torch.uint8)})
    assert model[0].softmax_offset.tolist() == [1, 1]


def test_windows_that_the_mask_type_overrides_warn():
    x, module = torch.randn(8, 1, 2, 8), DotProductAttention(2, 8)
    for kind, given, meant in (("no_mask", (-1, 0), None), ("causal", (3, 2), (3, 0))):
        with pytest.warns(UserWarning, match="window_size"):
            got = module(x, x, x, attn_mask_type=kind, window_size=given)
        assert torch.equal(got, module(x, x, x, attn_mask_type=kind, window_size=meant))


X, CU = torch.zeros(8, 2, 2, 8), torch.tensor([0, 3, 8])
HIDDEN = torch.zeros(2, 1, 1, 8, dtype=torch.bool)


@pytest.mark.parametrize(
    "message, constructor, call",
    [
        ("attn_mask_type", {"attn_mask_type": "casual"}, {}),
        ("qkv_format", {}, {"qkv_format": "bhsd"}),
        ("softmax_type", {"softmax_type": "sink"}, {}),
        ("cp_comm_type", {"cp_comm_type": "ring"}, {}),
        ("tp_size=3", {"tp_size": 3}, {}),
        ("key_layer.*1 heads", {"num_gqa_groups": 1}, {}),
        ("or qkv_layer", {}, {"qkv_layer": X}),
        ("needs attention_mask or cu_seqlens_q", {"attn_mask_type": "padding"}, {}),
        ("boolean", {"attn_mask_type": "arbitrary"}, {"attention_mask": X}),
        (r"must be \[2, 1, 1, 8\]", {"attn_mask_type": "padding"}, {"attention_mask": HIDDEN[:1]}),
        ("disagree", {"attn_mask_type": "padding"}, {"attention_mask": HIDDEN, "cu_seqlens_q": CU}),
        ("cu_seqlens_q has no effect", {}, {"cu_seqlens_q": CU}),
        ("core_attention_bias", {}, {"core_attention_bias": X}),
        ("core_attention_bias", {}, {"core_attention_bias_type": "post_scale_bias"}),
        ("alibi_slopes", {}, {"alibi_slopes": torch.ones(2)}),
        ("fp8_output", {}, {"fp8_output": True}),
        ("inference_params must be", {}, {"inference_params": object()}),
        ("score_mod", {}, {"score_mod": print}),
        ("num_splits", {}, {"num_splits": -1}),
        ("softcap", {"softcap": -1.0}, {}),
        ("softcap", {}, {"softcap": math.nan}),
        ("thd_attention_policies", {}, {"thd_attention_policies": [{}]}),
        ("make it equal", {"attn_mask_type": "padding"}, {"cu_seqlens_q": CU, "cu_seqlens_q_padded": CU + 1}),
        ("unexpected keyword argument 'causal'", {}, {"causal": True}),
    ],
)
def test_bad_input(message, constructor, call):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        DotProductAttention(2, 8, **constructor)(X, X, X, **call)
