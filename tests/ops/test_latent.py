"""`latent_attention` against the reference on keys that autograd has expanded."""

import random
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import cpattn
from cpattn import Layout, Mask
from cpattn.cli.workload import packed_boundaries
from cpattn.distributed.context import group_spec_of
from cpattn.planning import call_plan, cost, problem
from cpattn.planning.hardware.machine import MACHINES
from cpattn.planning.needs import needs_of
from cpattn_kernels import latent as kernels
from support import cases
from support.pretend_gpu import CUDA, pretend_gpu, warm

PACKED = Mask(causal=True, documents=[(0, 9), (9, 30), (33, 40)])
PER_TOKEN = ("q", "latent", "k_rope", "dout")


@dataclass
class Case:
    mask: Mask = PACKED
    seq_len: int = 40
    batch: int = 2
    heads: int = 4
    dims: tuple = (6, 4, 5, 12)  # plain, rotary, value, latent
    layout: str = "balanced"
    options: dict = field(default_factory=dict)

    def inputs(self, dtype=torch.float64, device="cpu"):
        plain, rotary, value, latent = self.dims
        tokens, generator = (self.batch, self.seq_len), torch.Generator().manual_seed(0)
        shapes = {
            "q": (*tokens, self.heads, plain + rotary),
            "latent": (*tokens, latent),
            "k_rope": (*tokens, rotary),
            "dout": (*tokens, self.heads, value),
            "up_proj": (self.heads * (plain + value), latent),
            "sinks": (self.heads,),
        }
        drawn = {name: torch.randn(shape, generator=generator) / 2 for name, shape in shapes.items()}
        return {name: x.bfloat16().to(dtype).to(device) for name, x in drawn.items()}


def expanded_reference(q, latent, k_rope, up_proj, mask, **options):
    heads, plain = q.shape[2], q.shape[3] - k_rope.shape[2]
    projected = (latent @ up_proj.T).unflatten(2, (heads, -1))
    k = torch.cat([projected[..., :plain], k_rope[:, :, None].expand(-1, -1, heads, -1)], dim=3)
    return cpattn.reference_attention(q, k, projected[..., plain:], mask, **options)


def results(function, case, inputs, **keywords):
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items() if name != "dout"}
    out = function(**leaves, mask=case.mask, **case.options, **keywords)
    grads = torch.autograd.grad(out, list(leaves.values()), inputs["dout"], materialize_grads=True)
    return {"dout": out.detach(), **dict(zip(leaves, grads, strict=True))}


def sharded(case, cp, inputs, function=cpattn.latent_attention):
    sharding = cp.sharding(case.seq_len, layout=case.layout, mask=case.mask)
    own = {name: sharding.shard(x, 1) if name in PER_TOKEN else x for name, x in inputs.items()}
    found = results(function, case, own, sharding=sharding)
    by_rank = cp.sharding(cp.size)
    return {
        name: sharding.unshard(x, 1) if name in PER_TOKEN else by_rank.unshard(x[None], 0).sum(0)
        for name, x in found.items()
    }


def check(case, cp, **keywords):
    want = results(expanded_reference, case, case.inputs())
    torch.testing.assert_close(sharded(case, cp, case.inputs(), **keywords), want, rtol=1e-10, atol=1e-10)


def check_random_cases(strategy, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        length, batch = rng.randint(1, 40), rng.choice([1, 2])
        case = Case(
            mask=cases.random_mask(rng, length, None, batch),
            seq_len=length,
            batch=batch,
            heads=rng.choice([1, 3, 4, 8]),
            dims=(rng.choice([0, 6]), 4, 5, 12) if rng.random() < 0.7 else (6, 0, 6, 7),
            layout=rng.choice(cases.LAYOUTS),
            options=rng.choice([{}, {"softcap": 1.5}, {"dropout_p": 0.3, "seed": seed}]),
        )
        with (
            cases.on_nodes([0, 0, 1, 1], round_pairs=rng.choice([1, 2**20]), stage_rows=rng.choice([1, 8192])),
            mock.patch.object(problem, "_MOST_EXPANDED", rng.choice([24, 2**19])),
        ):
            check(case, cases.context(strategy, keep=rng.random() < 0.3))


@pytest.mark.parametrize("strategy", cases.STRATEGIES)
def test_random_cases_match_the_reference(ranks, strategy):
    ranks(4).run(check_random_cases, strategy, range(14))


def test_one_process_matches_the_reference():
    check(Case(), cpattn.ContextParallel())


def test_tokens_without_a_batch_or_a_rotary_key():
    case = Case(batch=1, dims=(6, 0, 5, 12))
    x = case.inputs()
    out, lse = cpattn.latent_attention(x["q"][0], x["latent"][0], None, x["up_proj"], PACKED, return_lse=True)
    want = expanded_reference(x["q"], x["latent"], x["k_rope"], x["up_proj"], PACKED, return_lse=True)
    torch.testing.assert_close((out[None], lse[None]), want)


def check_both_choices_of_auto():
    for prefers_keys in (False, True):
        cpattn.clear_caches()
        with mock.patch.object(cost, "prefers_keys", return_value=False) as choice:
            choice.side_effect = lambda given, *_, keys=prefers_keys: keys and given.latent is not None
            check(Case(), cases.context("auto"))
    cpattn.clear_caches()


def test_auto_is_right_whether_it_sends_latents_or_keys(ranks):
    ranks(2).run(check_both_choices_of_auto)


def check_nan_in_padding(strategy):
    case = Case(mask=Mask(causal=True, documents=[[(0, 9), (12, 40)], [(5, 31)]]))
    inputs = case.inputs()
    for name in PER_TOKEN:
        inputs[name][0, 9:12] = inputs[name][1, :5] = inputs[name][1, 31:] = torch.nan
    want = results(expanded_reference, case, case.inputs())
    torch.testing.assert_close(sharded(case, cases.context(strategy), inputs), want)


@pytest.mark.parametrize("strategy", ["p2p", "a2a"])
def test_padding_may_hold_nan(ranks, strategy):
    ranks(2).run(check_nan_in_padding, strategy)


def check_bytes_and_expansions():
    case = Case(batch=1, heads=8)
    inputs, row_bytes = case.inputs(), (12 + 4) * 8
    for strategy in ("p2p", "a2a"):
        cp = cases.context(strategy)
        sharding = cp.sharding(40, layout="balanced", mask=PACKED)
        own = {name: sharding.shard(x, 1) if name in PER_TOKEN else x for name, x in inputs.items()}
        (group,), saved = group_spec_of(cp).groups(), []
        before = group.bytes_sent
        with (
            mock.patch.object(kernels, "expand", wraps=kernels.expand) as expand,
            torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x.shape) or x, lambda x: x),
        ):
            results(cpattn.latent_attention, case, own, sharding=sharding)
        sent = torch.tensor(group.bytes_sent - before)
        dist.all_reduce(sent)
        assert sum(shape[2:3] == (8,) for shape in saved) == 3  # q, out and lse
        if strategy == "p2p":  # there and again, and the gradient back
            assert sent == 3 * row_bytes * needs_of(PACKED, sharding.layout, sharding.layout).fetched.sum()
        else:
            assert {len(call.args[2].weight) for call in expand.call_args_list} == {2}


def test_only_needed_latents_travel_and_only_own_heads_are_expanded(ranks):
    ranks(4).run(check_bytes_and_expansions)


def check_compiled_and_checkpointed():
    cp = cases.context("p2p")
    check(Case(), cp, function=torch.compile(cpattn.latent_attention, fullgraph=True, backend="aot_eager"))
    check(Case(), cp, function=lambda **given: checkpoint(cpattn.latent_attention, **given, use_reentrant=False))


def test_compiled_and_checkpointed(ranks):
    ranks(2).run(check_compiled_and_checkpointed)


def test_under_fp8_it_is_attention_on_expanded_keys():
    x = Case(dims=(8, 8, 16, 12)).inputs(torch.float32)
    projected = (x["latent"] @ x["up_proj"].T).unflatten(2, (4, -1))
    k = torch.cat([projected[..., :8], x["k_rope"][:, :, None].expand(-1, -1, 4, -1)], dim=3)
    with cpattn.fp8_autocast():
        out = cpattn.latent_attention(x["q"], x["latent"], x["k_rope"], x["up_proj"], PACKED)
        assert torch.equal(out, cpattn.attention(x["q"], k, projected[..., 8:], PACKED))


def check_planned_ahead():
    cp, case = cases.context("auto"), Case()
    check(Case(seq_len=44), cp)  # the ranks meet
    sharding = cp.sharding(40, layout="balanced", mask=PACKED)
    sizes = {"heads": 4, "dim": 10, "v_dim": 5, "latent_dims": (12, 4), "batch": 2}
    cpattn.clear_caches()
    cp.plan_ahead(sharding, PACKED, **sizes, dtype=torch.float64, device="cpu")
    with mock.patch.object(call_plan, "_make", side_effect=AssertionError("planned again")):
        check(case, cp)


def test_a_call_can_be_planned_ahead(ranks):
    ranks(2).run(check_planned_ahead)


def deepseek(mask, ranks, tokens):
    nodes = tuple(rank // 8 for rank in range(ranks))
    layout = Layout.balanced(ranks * tokens, ranks, mask, nodes=nodes)
    sizes = {"batch": 1, "heads": 128, "kv_heads": 1, "qk_dim": 192, "v_dim": 128, "element_size": 2}
    given = problem.Problem(
        mask=mask, layout=layout, kv_layout=layout, device_type="cuda", latent=problem.Latent(512, 64), **sizes
    )
    return given, MACHINES["h100"], nodes


def test_auto_sends_latents_between_nodes_and_keys_where_expanding_costs_more():
    packed = Mask(causal=True, cu_seqlens=packed_boundaries(64 * 8192, 2048, 1.5, 0))
    assert not cost.prefers_keys(*deepseek(packed, 64, 8192))
    short = Mask(causal=True, cu_seqlens=packed_boundaries(8 * 8192, 2048, 1.0, 2))
    assert cost.prefers_keys(*deepseek(short, 8, 8192))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"up_proj": torch.zeros(12, 44).double()}, ValueError, r"up_proj must be .* \[4 \* \(6 \+ value dim\), 12\]"),
        ({"up_proj": torch.zeros(44, 12)}, TypeError, "q and up_proj must have one dtype"),
        ({"up_proj": torch.nn.Linear(12, 44)}, TypeError, "up_proj must be a Tensor"),
        ({"latent": torch.zeros(2, 40, 1, 12).double()}, ValueError, "q and latent must be"),
        ({"k_rope": torch.zeros(2, 39, 4).double()}, ValueError, "k_rope and latent may differ only"),
        ({"k_rope": torch.zeros(2, 40, 11).double()}, ValueError, "at least as wide as k_rope"),
        ({"first_head": 1}, TypeError, "no keyword 'first_head'"),
    ],
)
def test_bad_arguments_are_named(changes, error, words):
    inputs = {name: x for name, x in Case().inputs().items() if name != "dout"}
    with pytest.raises(error, match=words):
        cpattn.latent_attention(**inputs | changes)


def check_on_the_pretend_gpu():
    tree = Mask.tree([20, 12, 8], [-1, 0, 0])
    for strategy, mask in (("p2p", PACKED), ("all_gather", tree), ("a2a", PACKED)):
        case = Case(mask=mask, batch=1, dims=(16, 16, 16, 32))
        want = results(expanded_reference, case, case.inputs())
        with pretend_gpu() as gpu, mock.patch.object(problem, "_MOST_EXPANDED", 48):
            cp, inputs = cases.context(strategy), case.inputs(torch.bfloat16, CUDA)
            got = warm(gpu, cp, lambda case=case, cp=cp, inputs=inputs: sharded(case, cp, inputs))
            assert gpu.syncs == []
            got = {name: x.cpu().double() for name, x in got.items()}
        for name, x in want.items():
            assert (got[name] - x).norm() < 0.02 * x.norm(), name


def test_a_warm_call_on_the_pretend_gpu_is_right_and_never_waits(on_pretend_gpu):
    on_pretend_gpu(2, check_on_the_pretend_gpu)
