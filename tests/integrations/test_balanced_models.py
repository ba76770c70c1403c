"""`cp_size="auto"` with models that need more than causal attention, against plain data parallelism."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from support import cases, vision_models
from support.accelerated import launched
from support.hf_models import build, collate, loss_and_gradients, mean
from support.pretend_gpu import CUDA, moved, on_gpu, pretend_gpu
from support.trainers import against_data_parallelism, make_trainer, tokenizer
from support.vision_models import HYBRID, count_pictures, with_pictures

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("trl"), reason="needs the trl extra")]
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 4.0, 5.0]}
MODELS = {
    "qwen3_5_text": HYBRID,
    "gemma2": {},
    "llama4_text": {"floor_scale": 4, "attn_scale": 0.5, "no_rope_layers": [1, 0]},
    "llama": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 10},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 10, "max_position_embeddings": 40},
}


def check_model(name, folder, limit):
    def given():
        return {"model": build(name, **MODELS[name])}

    changes = {"per_device_train_batch_size": 2, "gradient_checkpointing": True}
    against_data_parallelism("plain", folder, given, limit, **changes)


@pytest.mark.parametrize("limit", [None, pytest.param(8, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", MODELS)
def test_recurrences_windows_and_layers_that_follow_the_length(ranks, tmp_path, name, limit):
    ranks(2).run(check_model, name, tmp_path, limit)


def check_rope_in_passes(folder):
    """DDP gives every rank the first one's buffers, among which are the frequencies."""
    lengths = 12, 30, 11, 14
    data = {"train_dataset": [{"input_ids": list(range(4, 4 + length))} for length in lengths for _ in range(2)]}
    changes = {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 2, "data": data}
    given = lambda: {"model": build("llama", **MODELS["llama"])}  # noqa: E731
    against_data_parallelism("plain", folder, given, 16, gradient_accumulation_steps=1, **changes)


def test_dynamic_rope_keeps_its_frequencies_through_the_passes(ranks, tmp_path):
    ranks(2).run(check_rope_in_passes, tmp_path)


def check_left_padding_and_lora(folder):
    import peft
    from transformers import DataCollatorForLanguageModeling

    def given():
        words, config = tokenizer(), peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        words.padding_side = "left" if dist.get_rank() else "right"
        model = peft.get_peft_model(build("mistral", attention="sdpa"), config)
        return {"model": model, "data_collator": DataCollatorForLanguageModeling(words, mlm=False)}

    for limit in (None, 20):
        against_data_parallelism("plain", folder, given, limit)


def test_lora_on_batches_that_are_padded_on_either_side(ranks, tmp_path):
    ranks(2).run(check_left_padding_and_lora, tmp_path)


def check_encoder(folder):
    from transformers import DataCollatorForLanguageModeling

    def given():
        words = tokenizer()
        words.mask_token = "1"
        model = build("bert", "MaskedLM", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        return {"model": model, "data_collator": DataCollatorForLanguageModeling(words, mlm_probability=0.5)}

    for limit in (None, 15):
        against_data_parallelism("plain", folder, given, limit)


def test_a_masked_language_model_with_a_random_collator(ranks, tmp_path):
    ranks(2).run(check_encoder, tmp_path)


def noise_by_token(folder):
    def of_own_length(samples):
        tokens = torch.full((1, 8 if dist.get_rank() else 200), 5)
        return {"input_ids": tokens, "labels": tokens}

    with launched():
        trainer = make_trainer("plain", folder, "auto", given={"data_collator": of_own_length}, neftune_noise_alpha=5)
        found, embedding = [], trainer.model.model.embed_tokens

        def note(module, inputs):
            found.append((inputs[0][0] - embedding.weight[5]).detach())

        trainer.model.model.layers[0].register_forward_pre_hook(note)
        trainer.train()
    return found[0]


def test_neftune_follows_the_length_of_each_tokens_own_batch(ranks, tmp_path):
    noise = torch.cat(ranks(2).run(noise_by_token, tmp_path))
    largest = noise.abs().amax(1).sort().values
    assert len(noise.unique(dim=0)) == 208
    for found, length in ((largest[:200], 200), (largest[200:], 8)):
        bound = 5 / (length * 32) ** 0.5
        assert 0.7 * bound < found.min() <= found.max() < 1.001 * bound


IMAGE, VIDEO = ("image", 1, 4), ("video", 3, 2)
ROWS = [[2, IMAGE, 1, IMAGE, 3], [9], [1, VIDEO, 2, ("image", 1, 1), 2], [4], [3, IMAGE, 2], [7], [5], [6]]


def collate_pictures(name, samples):
    return with_pictures(name, [ROWS[each["row"]] for each in samples], seed=samples[0]["row"])


def check_pictures(name, folder, limit, fsdp):
    """Without cpattn FSDP2 would hang on the rank that has no picture, so there the reference is DDP."""
    counts = []

    def given():
        model = vision_models.build(name)
        counts.append(count_pictures(model))
        return {"model": model, "data_collator": partial(collate_pictures, name)}

    rows = [0, 2, 1, 3, 0, 4, 4, 5, 6, 7, 1, 3, 4, 2, 5, 6]  # the second rank has one image in the first step
    changes = {"data": {"train_dataset": [{"row": row} for row in rows]}, "per_device_train_batch_size": 2}
    changes |= {"train_sampling_strategy": "sequential", "remove_unused_columns": False}
    against_data_parallelism("plain", folder, given, limit, ddp_find_unused_parameters=True, only_ours=fsdp, **changes)
    return counts


@pytest.mark.parametrize(
    "name, limit, fsdp",
    [
        ("qwen3_vl", None, {"fsdp": True}),
        ("qwen3_vl", 11, {}),
        ("gemma3", None, {}),
        *(pytest.param(name, 11, {"fsdp": True}, marks=pytest.mark.long) for name in vision_models.MODELS),
    ],
)
def test_pictures_are_dealt_to_ranks_that_have_none(ranks, tmp_path, name, limit, fsdp):
    (_, first), (_, second) = ranks(2).run(check_pictures, name, tmp_path, limit, fsdp)
    assert len(first) == len(second) > 0
    if limit is None:
        assert first[0] + second[0] == (3 if name == "qwen3_vl" else 4) and second[0] > 0


def check_on_pretend_gpu():
    """The trainer cannot run there, so this opens the passes itself."""
    from cpattn.integrations import huggingface
    from cpattn.integrations.huggingface.balanced.job import Job, layer_of
    from cpattn.integrations.huggingface.balanced.passes import Passes, opened
    from cpattn.integrations.huggingface.parallelized.model import take_own_batches

    plain = build("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    batch, cp = collate("padded", seed=dist.get_rank()), cases.context("p2p")
    want = {name: mean(x) for name, x in loss_and_gradients(plain, batch).items()}
    with pretend_gpu() as gpu, cases.unchecked():
        huggingface.parallelize(model := on_gpu(plain), cp)
        take_own_batches(model)
        with opened(Passes(Job(cp, layer_of(model.config, 4, CUDA), None, in_pairs=False))):
            got = moved(loss_and_gradients(model, moved(batch, CUDA)), "cpu")
        with gpu.off():
            torch.testing.assert_close({name: mean(x) for name, x in got.items()}, want, rtol=1e-4, atol=1e-5)


def test_own_batches_on_the_pretend_gpu(on_pretend_gpu):
    on_pretend_gpu(2, check_on_pretend_gpu)
