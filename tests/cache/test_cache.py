"""`InferenceParams`: every step of decoding against the reference on each whole sequence."""

import random
from contextlib import nullcontext
from itertools import accumulate
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

import cpattn
import generate
from cpattn import DotProductAttention, InferenceParams, Mask, reference_attention
from cpattn.cache.params import store_of
from cpattn_kernels.backends.triton import Triton
from cpattn_kernels.decoding import multi_token
from support import cases, flash_models, nccl_rules
from support.training import train_on


def random_steps(rng, count):
    """Sequences join, take chunks, decode, pause, leave and change places."""
    live, names = [], iter(range(99))
    for _ in range(count):
        live = [name for name in rng.sample(live, len(live)) if rng.random() < 0.9]
        decodes = live and rng.random() < 0.6
        live += [] if decodes else [next(names) for _ in range(min(3 - len(live), rng.randint(1, 2)))]
        yield {name: rng.choice([1, 1, 1, 0] if decodes else [0, 1, 2, 3, 11, 17]) for name in live}


def call(module, cache, form, how, parts, cp, **keywords):
    """Each sequence's result, from each one's new `q`, `k` and `v`. `how` is the way they reach the ranks."""
    new, multiple = [len(x) for x in parts[0]], 2 * cp.size if how == "megatron" else 1
    slots, mask, axis = [-(-n // multiple) * multiple for n in new], None, int(form != "sbhd")
    if form == "jagged":
        qkv = [torch.nested.nested_tensor(side, layout=torch.jagged) for side in parts]
    elif form == "thd":
        padded = [
            [pad(x, (0, 0, 0, 0, 0, n - len(x)), value=torch.nan) for x, n in zip(side, slots, strict=True)]
            for side in parts
        ]
        qkv, axis, mask = list(map(torch.cat, padded)), 0, Mask(cu_seqlens=list(accumulate(slots, initial=0)))
        keywords["cu_seqlens_q"] = torch.tensor(list(accumulate(new, initial=0)))
        keywords["cu_seqlens_q_padded"] = torch.tensor(mask.cu_seqlens)
    else:
        qkv = [pad(pad_sequence(side, True, torch.nan), (0, 0, 0, 0, 0, max(slots) - max(new))) for side in parts]
        qkv = [x.transpose(0, 1) for x in qkv] if form == "sbhd" else qkv
    length = qkv[0] if form == "jagged" else qkv[0].shape[axis]
    sharding = cp.sharding(length, layout="zigzag" if how == "megatron" else "contiguous", mask=mask)
    qkv = qkv if how == "whole" else [sharding.shard(x, axis) for x in qkv]
    keywords["sharding"] = sharding if how == "own" else None
    out = module(*qkv, qkv_format=form.replace("jagged", "thd"), inference_params=cache, **keywords)
    out = out if how == "whole" else sharding.unshard(out, axis)
    rows = out.split(slots) if form == "thd" else out.unbind(1 - axis)
    assert not any(x[n:].any() for x, n in zip(rows, new, strict=True))
    return [x[:n] for x, n in zip(rows, new, strict=True)]


def check_steps(seed, strategy=None, device="cpu", dtype=torch.float64, steps=9, tolerance=1e-10):
    rng, group = random.Random(seed), strategy and (cases.grid(2) if strategy == "a2a+p2p" else dist.group.WORLD)
    torch.manual_seed(seed)
    cp = cpattn.ContextParallel(group, strategy or "auto")
    (heads, kv_heads), v_dim, causal = rng.choice([(4, 2), (3, 1), (2, 2)]), rng.choice([16, 8]), rng.random() < 0.8
    window, softmax = rng.choice([None, (5, 0 if causal else 1)]), rng.choice(["vanilla", "learnable", "off-by-one"])
    module = DotProductAttention(
        heads, (16, v_dim), kv_heads, attn_mask_type="padding_causal" if causal else "padding", window_size=window,
        softmax_type=softmax, cp_group=group, cp_comm_type=strategy or "p2p",
    ).to(device).requires_grad_(False)  # fmt: skip
    options = {"sinks": module.softmax_offset.normal_().double()} if softmax == "learnable" else {}
    if softmax == "off-by-one":
        options["sinks"] = torch.zeros(heads, dtype=torch.float64, device=device)
    keywords = {}
    if seed % 3 == 2:
        options["softcap"] = keywords["softcap"] = 1.5
    if rng.random() < 0.25:
        options["alibi_slopes"] = keywords["alibi_slopes"] = torch.rand(heads, device=device)
        keywords["core_attention_bias_type"] = "alibi"
    paging = {"is_paged": True, "page_size": rng.choice([1, 4, 7])} if seed % 2 else {}
    cache, held = InferenceParams(3, 17 * steps, kv_heads, 16, dtype, v_dim, **paging), {}
    mask = Mask(causal=causal, window=window, bottom_right=True)
    for step in random_steps(rng, steps):
        shapes = (heads, 16), (kv_heads, 16), (kv_heads, v_dim)
        parts = [[torch.randn(n, *shape).to(device, dtype) for n in step.values()] for shape in shapes]
        held = {name: [*held.get(name, []), (k, v)] for name, _, k, v in zip(step, *parts, strict=True)}
        form, how = rng.choice(["bshd", "sbhd", "thd", "jagged"]), rng.choice(["whole", "whole", "own", "megatron"])
        if how == "megatron" and (form == "jagged" or max(step.values()) <= 2 or cp.size == 1):
            how = "whole"
        cache.pre_step(step)
        got = call(module, cache, form, how, parts, cp, **keywords)
        want = [
            reference_attention(
                q.double(), *(torch.cat(side).double() for side in zip(*kv, strict=True)), mask, **options
            )
            for q, kv in zip(parts[0], held.values(), strict=True)
        ]
        torch.testing.assert_close(torch.cat(got).double(), torch.cat(want).flatten(1), rtol=0, atol=tolerance)
    for q in (torch.cat(parts[0]), pad_sequence(parts[0], True)):
        out = reference_attention(q.double(), cache, mask=mask, **options)
        out = out if q.ndim == 3 else torch.cat([x[:n] for x, n in zip(out, step.values(), strict=True)])
        torch.testing.assert_close(out, torch.cat(want))


@pytest.mark.parametrize("seed", range(16))
def test_one_process(seed):
    check_steps(seed)


@pytest.mark.parametrize("size, strategy", [(2, "auto"), (3, "p2p"), (3, "all_gather"), (3, "a2a"), (4, "a2a+p2p")])
@pytest.mark.slow
def test_sharded(ranks, size, strategy):
    for seed in range(3):
        ranks(size).run(check_steps, seed + 3 * len(strategy) + size, strategy)


def test_on_a_vendors_kernel():
    with flash_models.modelled("torch_flash"):
        for seed in (2, 3):
            check_steps(seed, dtype=torch.float16, tolerance=4e-3)


def check_pages_in_place(device):
    with (
        mock.patch.object(multi_token, "_FEWEST_KEYS", 4),
        mock.patch.object(Triton, "forward", autospec=True, side_effect=Triton.forward) as forward,
        cases.unchecked() if device == "cpu" else nullcontext(),
    ):
        for seed in (3, 4):
            check_steps(seed, "p2p", device, torch.float32, 5, 1e-5)
        module, cache = simple(device=device, is_paged=True, page_size=2)
        for _ in range(5):
            run(module, cache, {"a": 1, "b": 1}, device=device)
        forward.reset_mock()
        run(module, cache, {"a": 1, "b": 1}, device=device)
        assert not forward.called  # single tokens have a kernel of their own
        run(module, cache, {"a": 2, "b": 2}, device=device)
    assert forward.call_args.args[2] is store_of(cache).layers[1].k


def test_triton_reads_pages_in_place(with_triton):
    with_triton(2, check_pages_in_place)


def simple(longest=64, device="cpu", **paging):
    module = DotProductAttention(4, 8, 2, qkv_format="bshd", cp_group=dist.group.WORLD).to(device)
    return module, InferenceParams(2, longest, 2, 8, torch.float32, **paging)


def run(module, cache, step, seed=0, device="cpu", **keywords):
    cache.pre_step(step)
    generator = torch.Generator().manual_seed(seed)
    qkv = (torch.randn(len(step), max(step.values()), n, 8, generator=generator).to(device) for n in (4, 2, 2))
    return module(*qkv, inference_params=cache, **keywords)


def decode_after(context, paging):
    module, cache = simple(2048, **paging)
    run(module, cache, {0: context, 1: context // 2})
    nccl_rules.CALLS.clear()
    run(module, cache, {0: 1, 1: 1})
    held = store_of(cache).step.held(dist.get_rank(), 4)
    shares = [int((held.stop - held.start)[held.sequence == row].sum()) for row in (0, 1)]
    return store_of(cache).layers[1].k.shape[1], shares, nccl_rules.bytes_sent(nccl_rules.CALLS, dist.get_rank())


@pytest.mark.parametrize("paging", [{}, {"is_paged": True, "page_size": 16}])
@pytest.mark.slow
def test_each_rank_stores_a_share_and_sends_only_out_and_lse(ranks, paging):
    for context in (256, 1024):
        for rows, shares, sent in ranks(4).run(decode_after, context, paging):
            assert rows == 2 * 2048 // 4 and shares == pytest.approx([context / 4, context / 8], abs=1)
            assert sent == 3 * 2 * 4 * (8 + 1) * 4  # peers, tokens, heads, out and lse, bytes


@pytest.mark.parametrize(
    "step, message",
    [({0: 1, 1: 1, 2: 1}, "max_batch_size=2"), ({1: 12}, "max_sequence_length=16"), ({0: 8, 1: 8}, "total_num_pages")],
)
def test_a_full_cache_keeps_what_it_holds(step, message):
    pairs = [simple(16, is_paged=True, page_size=4, total_num_pages=6) for _ in range(2)]
    for each in pairs:
        run(*each, {0: 5, 1: 5})
    with pytest.raises(RuntimeError, match=f"the cache is full.*{message}"):
        pairs[0][1].pre_step(step)
    assert pairs[0][1].sequences == {0: 5, 1: 5}
    assert torch.equal(*(run(*each, {0: 1, 1: 1}, seed=1) for each in pairs))
    pairs[0][1].reset()
    assert torch.equal(run(*pairs[0], {1: 16}), run(*simple(16), {0: 16}))


def test_tensors_as_sequence_ids_go_by_their_value():
    module, cache = simple()
    for length in (3, 6):
        run(module, cache, dict.fromkeys(torch.tensor([7, 9]), 3))
        assert cache.sequences == {7: length, 9: length}
    with pytest.raises(ValueError, match="sequence 7 twice"):
        cache.pre_step(dict.fromkeys(torch.tensor([7, 7]), 1))
    with pytest.raises(ValueError, match="one number"):
        cache.pre_step({torch.tensor([7, 9]): 1})


def take_an_empty_step():
    module, cache = simple()
    assert 1 not in cache.cache_manager.cache
    for form, shape in (("thd", (0,)), ("bshd", (0, 0)), ("thd", (0,))):
        cache.pre_step({})
        qkv = (torch.zeros(*shape, heads, 8) for heads in (4, 2, 2))
        assert module(*qkv, qkv_format=form, inference_params=cache).shape == (*shape, 32)
    assert 1 in cache.cache_manager.cache
    lengths = torch.tensor([0, 5])
    out = run(module, cache, {"a": 5}, cu_seqlens_q=lengths, cu_seqlens_q_padded=lengths.clone())
    assert torch.equal(out, run(*simple(), {"a": 5}))


def test_an_empty_step_leaves_the_group_usable(ranks):
    ranks(2).run(take_an_empty_step)


def test_a_nan_query_stays_nan_over_a_few_keys():
    module, cache = simple()
    run(module, cache, {"a": 3})
    cache.pre_step({"a": 1})
    keys = torch.ones(1, 1, 2, 8)
    assert module(torch.full((1, 1, 4, 8), torch.nan), keys, keys, inference_params=cache).isnan().all()


def test_the_largest_logit():
    (module, cache), q = simple(), torch.randn(1, 1, 4, 8)
    run(module, cache, {0: 9})
    module.return_max_logit = True
    cache.pre_step({0: 1})
    got = module(q, q[:, :, :2], q[:, :, 2:], inference_params=cache)
    want = reference_attention(q, cache, return_max_logit=True)
    torch.testing.assert_close(got, (want[0].flatten(2), want[1]))


def test_what_would_come_out_wrong_is_refused():
    (module, cache), x = simple(), torch.ones(1, 3, 4, 8, requires_grad=True)
    qkv = x, x[:, :, :2], x[:, :, :2]
    with pytest.raises(ValueError, match="pre_step"):
        module(*qkv, inference_params=cache)
    cache.pre_step({0: 3})
    for message, arguments, keywords in (
        ("cu_seqlens_q has lengths", qkv, {"cu_seqlens_q": torch.tensor([0, 2])}),
        ("has only 2", [each[:, :2] for each in qkv], {}),
        ("the cache's dtype", [each.double() for each in qkv], {}),
        ("drop attention_mask", qkv, {"attn_mask_type": "padding", "attention_mask": x.bool()}),
        ("bottom_right_diagonal", qkv, {"bottom_right_diagonal": False}),
        ("bias", qkv, {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": torch.ones(3, 3)}),
    ):
        with pytest.raises(ValueError, match=message):
            module(*arguments, inference_params=cache, **keywords)
    with pytest.raises(RuntimeError, match="no gradient"):
        module(*qkv, inference_params=cache).sum().backward()
    with pytest.raises(ValueError, match="its own layer_number"):
        module(*qkv, inference_params=cache)
    cache.pre_step({0: 3})
    with pytest.raises(ValueError, match="missed a step"):
        run(module, cache, {0: 3})


def disagree():
    rank = dist.get_rank()
    with pytest.raises(ValueError, match=r"disagree on the step's new tokens: \[4\] on rank 0"):
        run(*simple(), {0: 4 + rank})
    with pytest.raises(ValueError, match="those of rank 1 differ"):
        run(*simple(), {0: 1}, seed=rank)
    module, cache = simple()
    cache.pre_step({0: 3})
    with pytest.raises(ValueError, match="all of them or a padded share"):
        module(*(torch.ones(1, 4, n, 8) for n in (4, 2, 2)), inference_params=cache)


def test_ranks_that_decode_different_things_raise(ranks):
    ranks(2).run(disagree)


def write(folder, *flags):
    flags = "--checkpoint-dir", str(folder), "--tokens", "12", "--check", "--prompt", "class Décodeur:\n" * 6, *flags
    return generate.generate(generate.parse_arguments(list(flags)), torch.device("cpu"))


@pytest.mark.slow
def test_the_example_writes_the_same_text_on_any_ranks(ranks, tmp_path):
    train_on(ranks(2), tmp_path, "--checkpoint-dir", tmp_path)
    (want,) = ranks(1).run(write, tmp_path)
    for size, flags in ((2, "--page-size 8 --strategy a2a"), (3, "--chunk 50")):
        for text, logits in ranks(size).run(write, tmp_path, *flags.split()):
            assert text == want[0] != ""
            torch.testing.assert_close(logits, want[1])


def prefill_with_other_tokens():
    sharding = cpattn.ContextParallel().sharding(6)
    sharding.shard(torch.arange(6) + dist.get_rank(), 0)
    cache, x = cpattn.InferenceParams(2, 16, 1, 4, torch.float32), torch.ones(2, 3, 1, 4)
    cache.pre_step({"a": 6, "b": 6})
    attention = cpattn.DotProductAttention(1, 4, qkv_format="bshd", layer_number=1)
    with torch.no_grad(), pytest.raises(ValueError, match="disagree on the batch that they sharded"):
        attention(x, x, x, inference_params=cache, sharding=sharding)


def test_a_padded_prefill_notices_ranks_with_different_tokens(ranks):
    ranks(2).run(prefill_with_other_tokens)
