"""`huggingface.generate`, against the unsharded model's own."""

from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from test_hybrid_models import HYBRIDS

from support import vision_models
from support.hf_models import LATENT, build, count_tokens, pair

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("transformers"), reason="needs the huggingface extra")]
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
MODELS = HYBRIDS | {
    "llama": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 22},
    "mistral": {},
    "gemma2": {},
    "gpt_oss": {},
    "llama4_text": {"floor_scale": 4, "no_rope_layers": [1, 0]},
    "deepseek_v3": LATENT | {"first_k_dense_replace": 2},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 22, "eos_token_id": None},
    "gpt2": {},
    "granite": {"sliding_window": 5},  # which only its cache heeds
    "gemma4_text": {
        "num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 5, "vocab_size_per_layer_input": 64, "global_head_dim": 16, "hidden_size_per_layer_input": 4,
    },
}  # fmt: skip
QUICK = "gpt_oss", "deepseek_v3", "qwen3_5_text"
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None, "pad_token_id": 0}


def prompts(lengths=(19, 7, 19, 2)):
    tokens = torch.randint(3, 60, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    tokens[2:3] = tokens[0]
    real = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return {"input_ids": tokens * real, "attention_mask": real.long()}


def compare(plain, model, batch, **settings):
    """The ranks' generators differ, and that of rank 0 counts."""
    from cpattn.integrations import huggingface

    settings = WITH_LOGITS | {"max_new_tokens": 8} | settings
    torch.manual_seed(0)
    want = plain.eval().generate(**batch, **settings, use_cache=True)
    torch.manual_seed(dist.get_rank())
    got = huggingface.generate(model.eval(), **batch, **settings)
    assert torch.equal(got.sequences, want.sequences) and got.cache is None
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-4, atol=1e-4)


def check_model(name):
    plain, model = pair(build(name, attention="eager" if name in ("gemma2", "gpt_oss") else "sdpa", **MODELS[name]))
    compare(plain, model, prompts())
    compare(plain, model, prompts([9]), do_sample=True, top_k=9, num_return_sequences=3)
    compare(plain, model, prompts([11, 6]), num_beams=2)


@pytest.mark.parametrize(
    "name", [each if each in QUICK else pytest.param(each, marks=pytest.mark.long) for each in MODELS]
)
def test_tokens_and_logits_equal_the_unsharded_models(ranks, name):
    ranks(3).run(check_model, name)


def check_images(name):
    batch = vision_models.with_pictures(name, [[3, ("image", 1, 4), 5], [2, ("image", 1, 4), 6]])
    del batch["labels"]
    plain, model = pair(vision_models.build(name))
    counts = count_tokens(model)
    compare(plain, model, batch, do_sample=True, num_return_sequences=2, suppress_tokens=[62, 63])
    assert name == "paligemma" or counts[0] == 14


@pytest.mark.parametrize(
    "name", ["qwen3_vl", *(pytest.param(each, marks=pytest.mark.long) for each in ("qwen3_5", "gemma3", "paligemma"))]
)
def test_prompts_may_have_images(ranks, name):
    ranks(2).run(check_images, name)


def check_shares(name):
    from cpattn.integrations import huggingface
    from cpattn.integrations.huggingface.generation.steps import ShardedCache

    plain, model = pair(build(name, **{"mistral": {"sliding_window": 100}}.get(name, {})))
    batch, counts, settings = prompts([400]), count_tokens(model), WITH_LOGITS | {"max_new_tokens": 30}
    whole = plain.eval().generate(**batch, **settings, use_cache=True).cache
    with mock.patch.object(ShardedCache, "__init__", autospec=True, side_effect=ShardedCache.__init__) as made:
        huggingface.generate(model.eval(), **batch, **settings)
    assert counts == [200] + [1] * 29
    assert made.call_args.args[0].bytes_held() <= 0.52 * sum(x.keys.nbytes + x.values.nbytes for x in whole.layers)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_rank_runs_and_keeps_its_share(ranks, name):
    ranks(2).run(check_shares, name)


def check_wrappers_and_other_inputs():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "k_proj"], init_lora_weights=False)
    plain, model = pair(build("llama", attention="sdpa"))
    compare(plain, model, {"input_ids": torch.tensor([[5]])}, do_sample=True)  # fewer tokens than ranks
    compare(plain, model, {"inputs_embeds": torch.randn(2, 9, 32, generator=torch.Generator().manual_seed(0))})
    compare(plain, model, prompts([9]), guidance_scale=2.0)
    compare(plain, model, prompts(), eos_token_id=list(range(30)), repetition_penalty=2.0)
    models = []
    for each in plain, model:
        torch.manual_seed(0)
        models.append(peft.get_peft_model(each, config))
    compare(models[0], torch.nn.parallel.DistributedDataParallel(models[1]), prompts())


def test_wrappers_and_other_inputs(ranks):
    ranks(2).run(check_wrappers_and_other_inputs)


def check_compiled_layers():
    plain, model = pair(build("qwen3_5_text", attention="sdpa", **HYBRIDS["qwen3_5_text"]))
    torch._dynamo.reset()
    for layer in model.model.layers:
        layer.compile(backend="eager")
    compare(plain, model, prompts())


@pytest.mark.long
def test_layers_may_be_compiled(ranks):
    ranks(2).run(check_compiled_layers)


def check_refusals():
    from cpattn.integrations import huggingface

    plain, model = pair(build("llama").eval())
    batch = prompts() | {"max_new_tokens": 2}
    for name, value in ("cache_implementation", "static"), ("max_time", 9.0), ("prompt_lookup_num_tokens", 2):
        with pytest.raises(NotImplementedError, match=f"takes no {name}"):
            huggingface.generate(model, **batch, **{name: value})
    with pytest.raises(ValueError, match="padded on the left"):
        huggingface.generate(model, **batch | {"attention_mask": batch["attention_mask"].flip(1)})
    with pytest.raises(ValueError, match="parallelize has prepared"):
        huggingface.generate(plain, **batch)
    with pytest.raises(ValueError, match="different values of eos_token_id"):
        huggingface.generate(model, **batch, eos_token_id=dist.get_rank())
    with pytest.raises(ValueError, match="different tokens"):
        huggingface.generate(model, **batch, logits_processor=[lambda tokens, scores: scores.roll(dist.get_rank(), 1)])
    compare(plain, model, prompts())


def test_what_cannot_be_sharded_is_refused(ranks):
    ranks(2).run(check_refusals)
