"""Models whose indexer chooses keys, against their own unsharded runs. Documents are well past the budgets."""

import copy
import gc
import pickle
import sys
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from torch.nn.functional import relu

import cpattn
from support import cases, trainers
from support.hf_models import (
    LATENT,
    assert_equal,
    assert_mean_is,
    build,
    collate,
    loss_and_gradients,
    one_by_one,
    pair,
)
from support.pretend_gpu import CUDA, moved, on_gpu, pretend_gpu

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("trl"), reason="needs the trl extra")]
# With few index heads many scores are 0, and transformers breaks their ties as it likes.
INDEXER = {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 4}
DENSE = {"mlp_layer_types": ["dense"] * 2}
EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
QWEN = {
    "layer_types": ["linear_attention", "indexed_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 4,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "hc_count": 2, "hc_lowrank": 4, "indexer_n_heads": 24,
    "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 6, "indexer_compress_ratio": 3,
}  # fmt: skip
SPARSE = {
    "deepseek_v32": LATENT | INDEXER | DENSE,
    "hy_v4": LATENT | INDEXER | DENSE | {"indexer_types": ["full", "shared"]},  # with sinks
    "qwen4_text": QWEN,
    "qwen4_exp_text": QWEN | {
        "ple_layer_ids": [1], "ngram_vocab_size_base": 11, "heads_per_ngram": 2, "ple_embed_dim": 16,
        "eos_token_id": 5, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    },
    "minimax_m3_vl_text": DENSE | {
        "layer_types": ["indexed_attention", "full_attention"], "index_n_heads": 2, "index_head_dim": 8,
        "index_block_size": 3, "index_topk_blocks": 2, "dense_intermediate_size": 16, "rotary_dim": 4,
    },
    "deepseek_v4": INDEXER | EXPERTS | {
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"], "index_topk": 2,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 5}, "sliding_window": 3,
        "num_key_value_heads": 1, "head_dim": 16, "q_lora_rank": 8, "o_groups": 2, "o_lora_rank": 8,
        "mlp_layer_types": ["moe"] * 2,
    },
}  # fmt: skip
KINDS = ["deepseek_v32", "qwen4_text", "minimax_m3_vl_text", "deepseek_v4"]


def sparse(name, **changes):
    model = build(name, **SPARSE[name] | changes)
    for weight in model.parameters():  # some start at 0
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def with_holes():
    batch = collate("padded")
    batch["attention_mask"][0, 9:11] = 0
    batch["labels"][0, 9:12] = -100
    return batch


def check_model(name):
    plain, model = pair(sparse(name))
    assert_equal(plain, model, collate("padded"))
    assert_equal(plain, model, with_holes(), skip_logits=False)
    model.gradient_checkpointing_enable({"use_reentrant": list(SPARSE).index(name) % 2 == 1})
    assert_equal(plain, model, with_holes())
    packed = collate("packed")
    assert_mean_is(loss_and_gradients(model, packed), one_by_one(plain, packed))
    tokens = packed["input_ids"]
    got, want = (each.eval().generate(tokens, max_new_tokens=4, use_cache=True) for each in (model, plain))
    assert torch.equal(got, want)


@pytest.mark.parametrize("name", SPARSE)
def test_padded_and_packed_batches_give_the_unsharded_loss_and_gradients(ranks, name):
    ranks(3).run(check_model, name)


def check_no_pairs(name):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                largest.append(result.numel())
            return result

    _, model = pair(sparse(name))
    sizes = []
    for length in (1024, 2048):
        largest, tokens = [], torch.ones(1, length, dtype=torch.long)
        with Shapes(), torch.no_grad():
            model(tokens)
        sizes.append(max(largest))
    assert sizes[1] <= 2 * sizes[0] < 2048 * 1024


@pytest.mark.parametrize("name", KINDS)
def test_the_layers_make_no_tensor_of_all_pairs(ranks, name):
    ranks(2).run(check_no_pairs, name)


def check_lora_and_fsdp(name):
    import peft
    from torch.distributed.fsdp import fully_shard

    targets = ["kv_b_proj", "wq_b", "kv_proj", "q_b_proj", "q_proj", "index_qk_proj"]
    plain, model = pair(
        peft.get_peft_model(sparse(name), peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for each in (*model.base_model.model.model.layers, model):
        fully_shard(each)
    got = loss_and_gradients(model, collate("padded"))
    got = {name: x if name == "loss" else x.full_tensor() for name, x in got.items()}
    assert_mean_is(got, loss_and_gradients(plain, collate("padded")))


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_they_take_lora_under_fsdp(ranks, name):
    ranks(2).run(check_lora_and_fsdp, name)


def check_half_precision(name):
    from cpattn.integrations.huggingface.layers.indexed import steps

    plain, model = pair(sparse(name).bfloat16())
    with mock.patch.object(steps, "select_keys", wraps=steps.select_keys) as select:
        got = loss_and_gradients(model, collate("padded"))
    assert {x.dtype for call in select.call_args_list for x in call.args[:2]} == {torch.bfloat16}
    torch.testing.assert_close(got["loss"], loss_and_gradients(plain, collate("padded"))["loss"], rtol=2e-2, atol=0)
    plain, model = pair(sparse(name))
    with torch.autocast("cpu"):
        got, want = (each(**collate("padded")).loss for each in (model, plain))
    got.backward()
    torch.testing.assert_close(got, want, rtol=2e-2, atol=0)


@pytest.mark.parametrize("name", KINDS)
def test_the_indexer_keeps_half_precision(ranks, name):
    ranks(2).run(check_half_precision, name)


def check_compiled(name):
    plain, model = pair(sparse(name))
    torch._dynamo.reset()
    model.compile(backend="aot_eager")
    assert_equal(plain, model, collate("padded"))
    assert_mean_is(loss_and_gradients(model, collate("packed")), one_by_one(plain, collate("packed")))


@pytest.mark.long
@pytest.mark.parametrize("name", ["hy_v4", "deepseek_v4"])
def test_they_compile(ranks, name):
    ranks(2).run(check_compiled, name)


def check_trainer(name, folder, limit):
    from transformers import DataCollatorForLanguageModeling

    def given():
        words = trainers.tokenizer()
        words.padding_side = "left" if torch.distributed.get_rank() else "right"
        collator = DataCollatorForLanguageModeling(words, mlm=False)

        def without_first_labels(samples):  # what padding predicts depends on the implementation
            batch = collator(samples)
            batch["labels"][batch["attention_mask"].cumsum(1) == 1] = -100
            return batch

        return {"model": sparse(name), "data_collator": without_first_labels}

    changes = {"per_device_train_batch_size": 2, "gradient_checkpointing": True, "ddp_find_unused_parameters": True}
    trainers.against_data_parallelism("plain", folder, given, limit, max_steps=1, **changes)


@pytest.mark.parametrize("limit", [None, pytest.param(16, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", KINDS)
def test_a_trainer_balances_their_steps(ranks, tmp_path, name, limit):
    ranks(2).run(check_trainer, name, tmp_path, limit)


def check_documents_without_positions():
    plain, model = pair(sparse("deepseek_v4"))
    packed = collate("packed")
    want, document = one_by_one(plain, packed), (packed.pop("position_ids") == 0).cumsum(1)
    mask = cpattn.Mask(causal=True, documents=[[(0, 3), (3, 8), (8, 19)], [(0, 1), (1, 19)]])
    for stated in ({"attention_mask": mask}, {"seq_idx": document}):
        assert_mean_is(loss_and_gradients(model, packed | stated), want)


def test_pooled_keys_and_queries_both_count_from_a_documents_start(ranks):
    ranks(2).run(check_documents_without_positions)


def check_saved_modules():
    import peft

    for name, saved in (
        ("deepseek_v32", "self_attn"),
        ("minimax_m3_vl_text", "indexer"),
        ("minimax_m3_vl_text", "self_attn"),
        ("deepseek_v4", "compressor"),
    ):
        config = peft.LoraConfig(target_modules=["embed_tokens"], modules_to_save=[saved], init_lora_weights=False)
        plain, model = pair(peft.get_peft_model(sparse(name), config))
        assert_equal(plain, model, batch := collate("padded"))
        got, want = (each(batch["input_ids"], use_cache=True).logits for each in (model, plain))
        torch.testing.assert_close(got, want)


def test_peft_may_have_copied_their_modules(ranks):
    ranks(2).run(check_saved_modules)


def check_tree():
    plain, model = pair(sparse("deepseek_v32"))
    tokens = collate("packed")["input_ids"][:1]
    got = model(tokens, attention_mask=cpattn.Mask.tree([8, 6, 5], [-1, 0, 0])).logits
    second_path = [*range(8), *range(14, 19)]
    torch.testing.assert_close(got[:, second_path], plain(tokens[:, second_path]).logits, rtol=1e-4, atol=1e-5)


def test_tokens_are_chosen_along_the_paths_of_a_tree(ranks):
    ranks(2).run(check_tree)


def check_left_as_found():
    file = sys.modules[type(plain := sparse("minimax_m3_vl_text")).__module__]
    before = dict(vars(file))
    _, model = pair(plain)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_equal(plain, each, collate("padded"))
    gc.collect()
    assert vars(file) == before
    with pytest.raises(ValueError, match="parallelize on it too"):
        type(model)(model.config)(collate("padded")["input_ids"])


def test_copies_work_and_the_models_file_is_left_as_it_was(ranks):
    ranks(2).run(check_left_as_found)


def check_refusals():
    from cpattn.integrations import huggingface

    plain = sparse("deepseek_v32")
    with pytest.raises(ValueError, match=r"only huggingface\.parallelize splits"):
        huggingface.enable(plain)
    file = sys.modules[type(plain).__module__]
    for other in (torch.tanh, lambda x: relu(-1 * x), lambda x: relu(x).square()):
        with (
            mock.patch.object(file, "F", mock.Mock(relu=other)),
            pytest.raises(ValueError, match="scores its keys in a way"),
        ):
            pair(plain)
    plain.model.layers[0].self_attn.indexer.wk.register_forward_hook(lambda module, inputs, x: x.cumsum(1))
    with pytest.raises(ValueError, match="mixes tokens"):
        pair(plain)
    _, model = pair(plain := sparse("deepseek_v4"))
    with pytest.raises(ValueError, match="groups of tokens are counted"):
        huggingface.token_log_probs(model, cpattn.PrefixTree([[1, 2, 3, 4], [1, 2, 5]]))
    with pytest.raises(ValueError, match="raise index_topk_blocks"):
        pair(sparse("minimax_m3_vl_text", index_local_blocks=3))
    with pytest.raises(ValueError, match="a token for each"):
        model(torch.ones(1, 1, dtype=torch.long), position_ids=torch.zeros(1, 1, dtype=torch.long))
    compressor = type(plain.model.layers[0].self_attn.compressor)
    with mock.patch.object(compressor, "forward", lambda self: None), pytest.raises(ValueError, match="tested with"):
        pair(plain)


def test_what_cpattn_does_not_know_is_refused(ranks):
    ranks(2).run(check_refusals)


def check_on_pretend_gpu(name):
    from cpattn.integrations import huggingface

    plain, batch = sparse(name), collate("padded")
    want, cp = loss_and_gradients(plain, batch), cases.context("p2p")
    with pretend_gpu() as gpu, cases.unchecked():
        huggingface.parallelize(model := on_gpu(plain), cp)
        got = moved(loss_and_gradients(model, moved(batch, CUDA)), "cpu")
        with gpu.off():
            assert_mean_is(got, want)


@pytest.mark.long
@pytest.mark.parametrize("name", ["deepseek_v32", "minimax_m3_vl_text"])
def test_on_the_pretend_gpu(on_pretend_gpu, name):
    on_pretend_gpu(2, check_on_pretend_gpu, name)
