"""Hybrid models under `huggingface.parallelize`, against their documents run one by one."""

import sys
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

import cpattn
from support import cases
from support.hf_models import (
    assert_equal,
    assert_mean_is,
    build,
    collate,
    count_tokens,
    loss_and_gradients,
    one_by_one,
    pair,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("transformers"), reason="needs the huggingface extra")]
LAYERS = {"layer_types": ["linear_attention", "full_attention"]}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRIDS = {
    "qwen3_5_text": LAYERS | DELTA,
    "qwen3_next": LAYERS | DELTA | {"mlp_only_layers": [0, 1]},
    "kimi_linear": LAYERS | {
        "linear_head_dim": 8, "linear_num_heads": 2, "mlp_layer_types": ["dense"] * 2, "num_key_value_heads": 4,
        "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 8,
    },
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "full_attention"], "ssm_state_size": 4, "mamba_num_heads": 4,
        "mamba_head_dim": 8, "n_groups": 2, "chunk_size": 4,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_multiple_of": 8},
    "bamba": {
        "attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4,
    },
}  # fmt: skip


def check_left_padding_that_predicts(name):
    without_biases = {key: x for key, x in HYBRIDS[name].items() if key != "conv_bias"}
    plain, model = pair(build(name, attention="sdpa", **without_biases))
    batch, counts = collate("padded"), count_tokens(model)
    batch["labels"][0, 4] = 7
    assert_equal(plain, model, batch)
    assert counts == [(batch["attention_mask"].sum() + 1) // 2]


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2", "bamba"])
def test_of_left_padding_only_the_token_that_predicts_is_kept(ranks, name):
    ranks(2).run(check_left_padding_that_predicts, name)


def check_bias_on_left_padding():
    import peft

    config = peft.LoraConfig(target_modules=["in_proj_qkv"], init_lora_weights=False, lora_bias=True)
    models = []
    for each in pair(build("qwen3_5_text", **HYBRIDS["qwen3_5_text"])):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(each, config))
    assert_equal(*models, collate("padded"))


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_left_padding_stays_where_a_bias_carries_it_into_the_state(ranks):
    ranks(2).run(check_bias_on_left_padding)


def check_model(name):
    number = list(HYBRIDS).index(name)
    plain, model = pair(build(name, **HYBRIDS[name]), cases.STRATEGIES[number % 2])
    model.gradient_checkpointing_enable({"use_reentrant": number % 2 == 1})
    packed = collate("packed")
    assert_mean_is(loss_and_gradients(model, packed), one_by_one(plain, packed))
    assert_equal(plain, model, collate("padded"))
    tokens = packed["input_ids"][:, :4]  # a rank has one token, and the padding has labels
    assert_equal(plain, model, {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones(2, 4).tril(1)})
    got, want = (each.eval().generate(tokens, max_new_tokens=2, use_cache=True) for each in (model, plain))
    assert torch.equal(got, want)


@pytest.mark.parametrize("name", HYBRIDS)
def test_packed_documents_do_not_see_each_other(ranks, name):
    ranks(3).run(check_model, name)


def check_tree(name):
    from cpattn.integrations import huggingface

    plain, model = pair(build(name, **HYBRIDS[name]))
    model.gradient_checkpointing_enable()
    sequences = [[*range(1, 12), 20, 21], [*range(1, 12), 20, 30, 31], [1, 2, 40], [9, 8, 7]]
    rows = [torch.tensor(each) for each in sequences]
    want = [plain(row[None]).logits[0, :-1].log_softmax(1).gather(1, row[1:, None])[:, 0] for row in rows]
    found = []
    for each, scores in (model, huggingface.token_log_probs(model, cpattn.PrefixTree(sequences))), (plain, want):
        torch.cat(scores).mean().backward()
        found.append({"scores": torch.cat(scores)} | {name: x.grad for name, x in each.named_parameters()})
    assert_mean_is(*found)


@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear", "nemotron_h", "lfm2"])
def test_a_tree_equals_its_sequences(ranks, name):
    ranks(3).run(check_tree, name)


def check_dense_mask():
    plain, model = pair(build("qwen3_next", **HYBRIDS["qwen3_next"]))
    packed = collate("packed")
    document = (packed["position_ids"] == 0).cumsum(1)
    dense = (document[:, :, None] == document[:, None]).tril()[:, None]
    batch = {"input_ids": packed["input_ids"], "labels": packed["labels"], "attention_mask": dense}
    assert_mean_is(loss_and_gradients(model, batch), one_by_one(plain, packed))


def test_a_dense_mask_tells_the_recurrent_layers_its_documents(ranks):
    ranks(2).run(check_dense_mask)


def check_compiled():
    plain, model = pair(build("qwen3_5_text", **HYBRIDS["qwen3_5_text"]))
    torch._dynamo.reset()
    model.compile(backend="aot_eager")
    assert_mean_is(loss_and_gradients(model, collate("packed")), one_by_one(plain, collate("packed")))


@pytest.mark.long
def test_a_hybrid_model_compiles(ranks):
    ranks(2).run(check_compiled)


def check_refusals():
    from cpattn.integrations import huggingface
    from cpattn.integrations.huggingface import patches
    from cpattn.integrations.huggingface.layers import recurrent

    # Its Mamba-1 scan hardly shows in the results of so small weights.
    jamba = build("jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1, initializer_range=1e-4)
    with pytest.raises(ValueError, match="recurrent layer other than"):
        pair(jamba)
    plain, model = pair(build("lfm2", **HYBRIDS["lfm2"]))
    with pytest.raises(ValueError, match=r"only huggingface\.parallelize splits"):
        huggingface.enable(plain)
    with pytest.raises(ValueError, match="a token for each of the 2 ranks"):
        model(torch.ones(1, 1).long(), position_ids=torch.zeros(1, 1).long())

    layer = model.model.layers[0].conv
    forward = layer.forward

    def forgetful(hidden_states, **keywords):
        return forward(hidden_states)

    with mock.patch.object(layer, "forward", forgetful), pytest.raises(NotImplementedError, match="its keywords on"):
        model(**collate("packed"))

    file, x, weight = sys.modules[type(plain).__module__], torch.randn(1, 3, 12).fill_(1).cumsum(2), torch.ones(3, 3)
    sharding = cpattn.ContextParallel().sharding(12)
    shard = mock.Mock(recur=lambda layer, per_token, **others: layer(**per_token, **others, sharding=sharding))
    with patches.standing_in([file.__name__], recurrent.STAND_INS):
        got = file.causal_conv1d_fn(sharding.shard(x, 2), weight, None, "tanh", dilation=2, cpattn_batch=shard)
    torch.testing.assert_close(sharding.unshard(got, 2), file.causal_conv1d_fn(x, weight, None, "tanh", dilation=2))


def test_other_recurrences_are_refused(ranks):
    ranks(2).run(check_refusals)
