"""Code inside the backbone that reads the sequence's length, draws random numbers, or passes something unknown."""

from importlib.util import find_spec
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cpattn
from support import cases
from support.hf_models import EXPERTS, assert_equal, assert_mean_is, build, collate, loss_and_gradients, pair

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("transformers"), reason="needs the huggingface extra")]

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 4.0, 5.0]}
# A batch has 19 tokens. Under the contiguous layout, only the last rank's positions pass these thresholds.
LONG = {
    "dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 12}),
    "phi3": (
        "phi3",
        {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 12, "max_position_embeddings": 48},
    ),
    "phimoe": (
        "phimoe",
        {
            "rope_parameters": LONG_ROPE
            | {"original_max_position_embeddings": 12, "short_mscale": 1.0, "long_mscale": 1.3},
            "max_position_embeddings": 48,
            "router_jitter_noise": 0.0,
            **EXPERTS,
        },
    ),
    "llama4": ("llama4_text", {"floor_scale": 4, "attn_scale": 0.5, "no_rope_layers": [1, 0]}),
}


def check_long_context(kind):
    from cpattn.integrations import huggingface

    name, changes = LONG[kind]
    plain, whole, enabled = (build(name, **changes).train(kind != "phimoe") for _ in range(3))  # its router samples
    cp = cases.context("p2p")
    huggingface.parallelize(whole, cp, layout="contiguous")
    huggingface.enable(enabled)
    short = {key: x[:, :9] for key, x in collate("padded on the right").items()}
    for number, batch in enumerate((collate("plain"), short, collate("packed"), collate("padded"))):
        if number == 2:
            whole.gradient_checkpointing_enable()
            enabled.gradient_checkpointing_enable({"use_reentrant": True})
        batch["labels"] = batch["labels"] if number else batch["input_ids"]
        want = loss_and_gradients(plain, batch)
        assert_mean_is(loss_and_gradients(whole, batch), want)
        assert_mean_is(loss_and_gradients(enabled, huggingface.shard_batch(batch, cp, layout="contiguous")), want)


@pytest.mark.parametrize("kind", LONG)
def test_layers_that_follow_the_length_get_the_whole_sequences(ranks, kind):
    ranks(2).run(check_long_context, kind)


def check_decoder_that_counts_its_rows():
    plain, model = pair(build("bart", d_model=32, decoder_layers=2, decoder_ffn_dim=32, dropout=0.0, init_std=0.2))
    assert_equal(plain, model, collate("padded on the right"))


def test_a_decoder_without_position_ids_gets_the_whole_sequences_positions(ranks):
    ranks(2).run(check_decoder_that_counts_its_rows)


def check_noise():
    from transformers.integrations.neftune import activate_neftune

    plain, model = pair(build("llama", hidden_size=512))
    tokens = torch.full((1, 16), 5)
    sizes = []
    for each in (plain, model):
        activate_neftune(each, 5.0)
        torch.manual_seed(1)
        embedded = each(tokens, output_hidden_states=True).hidden_states[0][0]
        assert len(embedded.unique(dim=0)) == 16
        sizes.append((embedded - each.get_input_embeddings().weight[5]).abs().max())
    torch.testing.assert_close(*sizes, rtol=0.01, atol=0)
    assert model.get_input_embeddings().neftune_noise_alpha == 5.0
    assert not torch.equal(embedded, model(tokens, output_hidden_states=True).hidden_states[0][0])


def test_neftune_has_its_size_and_each_token_its_own_noise(ranks):
    ranks(2).run(check_noise)


def check_generator():
    _, model = pair(build("bert", "MaskedLM", hidden_dropout_prob=0.5, attention_probs_dropout_prob=0.1))
    batch = {name: x[:, :15].clone() for name, x in collate("plain").items()}
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(loss_and_gradients(model, batch))
        dist.all_gather(states := [torch.get_rng_state(), torch.get_rng_state()], torch.get_rng_state())
        assert torch.equal(*states)
        model.gradient_checkpointing_enable()
    torch.testing.assert_close(*results)


def test_dropout_leaves_the_generators_alike_and_is_recomputed(ranks):
    ranks(2).run(check_generator)


def check_layerdrop():
    _, model = pair(build("opt", num_hidden_layers=6, ffn_dim=32, word_embed_proj_dim=32, layerdrop=0.5))
    torch.manual_seed(0)
    return [sorted(loss_and_gradients(model, collate("plain"))) for _ in range(3)]


def test_all_ranks_drop_the_same_layers(ranks):
    first, second = ranks(2).run(check_layerdrop)
    assert first == second
    assert len(set(map(tuple, first))) > 1


def check_keywords():
    from cpattn.integrations import huggingface

    plain, model = pair(build("llama"))
    batch = collate("plain")
    assert_equal(plain, model, batch | {"origin": ["web", "books"]})
    with pytest.raises(TypeError, match="takes no return_logits"):
        huggingface.token_log_probs(model, batch["input_ids"], return_logits=True)
    with pytest.raises(TypeError, match="takes no top_k"):
        huggingface.token_log_probs(model, batch["input_ids"], top_k=3)
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda module, arguments, keywords: (arguments, keywords | {"logit_shift": 0.0}), with_kwargs=True
    )
    with pytest.raises(NotImplementedError, match="passes logit_shift to its attention"):
        model(**batch)


def test_unknown_keywords_are_refused(ranks):
    ranks(2).run(check_keywords)


def sliding_window_overlay(sliding_window):
    def inner_mask(batch_idx, head_idx, q_idx, kv_idx):
        return kv_idx >= q_idx - sliding_window

    return inner_mask


def causal_mask_function(batch_idx, head_idx, q_idx, kv_idx):
    return (kv_idx <= q_idx) | (kv_idx < 2)


@pytest.mark.parametrize("changed", [sliding_window_overlay, causal_mask_function])
def test_a_mask_function_that_changed_its_meaning_is_noticed(changed):
    from cpattn.integrations import huggingface

    with (
        mock.patch(f"transformers.masking_utils.{changed.__name__}", changed),
        pytest.raises(ValueError, match=f"{changed.__name__} that does not show the pairs"),
    ):
        huggingface.parallelize(build("mistral"), cpattn.ContextParallel())


def check_shared_keys():
    kinds = ["sliding_attention", "full_attention"] * 2
    sizes = {"vocab_size_per_layer_input": 64, "global_head_dim": 8, "hidden_size_per_layer_input": 4}
    plain, model = pair(
        build("gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, layer_types=kinds, sliding_window=5, **sizes)
    )
    for kind in ("packed", "padded"):
        assert_equal(plain, model, collate(kind))


def test_layers_that_share_keys_slice_the_mask(ranks):
    ranks(2).run(check_shared_keys)


def check_edges():
    from cpattn.integrations import huggingface

    plain, model = pair(build("llama"))
    tokens, bounds = collate("plain")["input_ids"][:1], [0, 3, 8, 19]
    want = torch.zeros(1, 18)
    for start, stop in pairwise(bounds):
        scores = plain(tokens[:, start:stop]).logits[:, :-1].log_softmax(2)
        want[:, start : stop - 1] = scores.gather(2, tokens[:, start + 1 : stop, None])[..., 0]
    positions = torch.cat([torch.arange(3), torch.arange(5), torch.arange(11)])[None]
    document = (positions[0] == 0).cumsum(0)
    function = cpattn.Mask.from_function(lambda b, h, q, kv: (document[q] == document[kv]) & (kv <= q), 19, 19)
    for inputs in (
        {"position_ids": positions},
        {"attention_mask": cpattn.Mask(causal=True, cu_seqlens=bounds)},
        {"attention_mask": function},
    ):
        torch.testing.assert_close(huggingface.token_log_probs(model, tokens, **inputs), want, rtol=1e-4, atol=1e-4)
    real = ((torch.arange(19) >= 3) & (torch.arange(19) < 8))[None].long()
    padded = huggingface.token_log_probs(model, tokens, attention_mask=real)
    torch.testing.assert_close(padded, want * (real * real.roll(-1, 1))[:, :-1], rtol=1e-4, atol=1e-4)


def test_no_token_is_scored_across_an_edge(ranks):
    ranks(2).run(check_edges)
