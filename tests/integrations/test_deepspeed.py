"""`with_context_parallel` under real DeepSpeed, against the same trainer without either. See scripts/with-deepspeed."""

import warnings
from functools import partial
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from support import rollouts, vision_models, zero
from support.hf_models import LATENT, build, count_tokens
from support.rollouts import assert_same
from support.trainers import make_trainer, reading_logits, samples, tokenizer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.long,
    pytest.mark.skipif(not find_spec("deepspeed") or not find_spec("trl"), reason="needs scripts/with-deepspeed"),
]
SFT = "sft, padding-free"
OF_WHOLE_STEPS = {"loss", "grad_norm", "train_loss", "num_input_tokens_seen"}  # the others are taken for each call
IN_ORDER = {"train_sampling_strategy": "sequential", "remove_unused_columns": False}


def train(
    kind, folder, cp_size=None, stage=None, given=dict, limit=None, data=None, resume=None, may_gather=False, **changes
):
    """Three steps, so that stage 3 prefetches in the order that it has recorded. The last is short."""
    with zero.launched_at(stage), warnings.catch_warnings():
        warnings.filterwarnings("ignore" if may_gather else "error", ".* needs all tokens at once")
        settings = {"max_steps": 3, "deepspeed": zero.config(stage)}
        more = given() | ({"max_tokens_per_rank": limit} if limit else {})
        data = {"train_dataset": data or samples(kind, 21), "eval_dataset": data or samples(kind, 5)}
        trainer = make_trainer(kind, f"{folder}/{cp_size}", cp_size, data, more, **settings | changes)
        counts = count_tokens(trainer.model)
        trainer.train(resume_from_checkpoint=resume)
        trainer.evaluate()
        return zero.outcome(trainer), counts


def compare(ranks, folder, kind, size, cp_size, stage, limit=None, **common):
    """A fixed group equals one process, and `"auto"` equals DDP. The result is the tokens in each call of rank 0."""
    if cp_size == "auto":
        common = {"per_device_train_batch_size": 2} | common
        want, _ = ranks(size).run(train, kind, folder, **common)[0]
    else:
        want, _ = train(kind, folder, **common)
    results = ranks(size).run(train, kind, folder, cp_size, stage, limit=limit, **common)
    for got, _ in results:
        for each in (got, want) if cp_size not in (size, "auto") else ():
            each["logs"] = [{name: log[name] for name in log.keys() & OF_WHOLE_STEPS} for log in each["logs"]]
        assert_same(got, want)
    return results[0][1]


@pytest.mark.parametrize(
    ("kind", "size", "cp_size", "stage"),
    [
        ("plain", 2, 2, 1),
        (SFT, 2, 2, 2),
        ("reward", 2, 2, 3),
        ("dpo", 4, 2, 3),
        ("dpo", 2, "auto", 2),
        (SFT, 2, "auto", 3),
    ],
)
def test_steps_equal_those_without_deepspeed(ranks, tmp_path, kind, size, cp_size, stage):
    compare(ranks, tmp_path, kind, size, cp_size, stage)


@pytest.mark.parametrize(("kind", "stage", "limit"), [("plain", 1, 14), (SFT, 2, 14), ("dpo", 3, 32)])
def test_a_step_in_several_passes_is_taken_once(ranks, tmp_path, kind, stage, limit):
    assert max(compare(ranks, tmp_path, kind, 2, "auto", stage, limit, max_grad_norm=0.5)) <= limit


@pytest.mark.parametrize("stage", [2, 3])
def test_a_loss_may_read_the_logits(ranks, tmp_path, stage):
    compare(ranks, tmp_path, "plain", 2, 2, stage, subclass=reading_logits)


def model(name, **changes):
    return {"model": build(name, **changes)}


def with_lora(name, targets, **changes):
    import peft

    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    return {"model": peft.get_peft_model(build(name, **changes), config)}


MLA = LATENT | {"first_k_dense_replace": 2}
MODELS = {
    "lora": partial(with_lora, "llama", ["q_proj", "down_proj", "lm_head"]),
    "latent": partial(model, "deepseek_v3", **MLA),
    "hybrid": partial(model, "qwen3_5_text", **vision_models.HYBRID),
}


@pytest.mark.parametrize("name", MODELS)
def test_weights_that_are_read_outside_their_module_under_checkpointing(ranks, tmp_path, name):
    compare(ranks, tmp_path, "plain", 2, 2, 3, given=MODELS[name], gradient_checkpointing=True)


def loading(path):
    """Once the trainer's arguments are made, `from_pretrained` partitions the weights as it builds them."""

    def load():
        from transformers import AutoModelForCausalLM

        loaded = AutoModelForCausalLM.from_pretrained(path)
        assert (loaded.lm_head.weight.numel() == 0) == torch.distributed.is_initialized()
        return loaded

    return {"model": None, "model_init": load}


def test_a_model_that_is_loaded_in_parts_is_saved_whole_and_resumed(ranks, tmp_path):
    from transformers import AutoModelForCausalLM

    build("gemma2").save_pretrained(tmp_path / "model")  # with tied embeddings and a softcap
    common = {"given": partial(loading, tmp_path / "model"), "eval_strategy": "steps", "eval_steps": 2}
    want, _ = train("plain", tmp_path, **common)
    got, _ = ranks(2).run(train, "plain", tmp_path, 2, 3, save_strategy="steps", save_steps=1, **common)[0]
    assert_same(got, want)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "2/checkpoint-3")
    assert_same(dict(saved.named_parameters()), want["weights"])
    resumed, _ = ranks(2).run(train, "plain", tmp_path, 2, 3, resume=f"{tmp_path}/2/checkpoint-1", **common)[0]
    assert_same(resumed["weights"], want["weights"])


def test_a_reference_model_follows_the_policy(ranks, tmp_path):
    """TRL gathers its weights for that, which fails if the trial run has left some to be prefetched."""
    compare(ranks, tmp_path, "dpo", 2, 2, 3, sync_ref_model=True, ref_model_sync_steps=1)


def predicting_itself(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["tokens"]) for row in rows], batch_first=True)
    labels = tokens.where(tokens > 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels, "shift_labels": labels}


def with_a_bias_in_the_head():
    return model("phi") | {"data_collator": predicting_itself}


@pytest.mark.parametrize("stage", [2, 3])
def test_a_group_with_fewer_tokens_than_ranks_stays_in_step(ranks, tmp_path, stage):
    data = [
        {"tokens": list(range(4 + row, 4 + row + length))} for row, length in enumerate([1, 1, 7, 9, 8, 3, 1, 1] * 3)
    ]
    compare(ranks, tmp_path, "plain", 4, 2, stage, given=with_a_bias_in_the_head, data=data, **IN_ORDER)


def with_a_tower():
    collate = lambda rows: vision_models.with_pictures("qwen3_vl", [row["parts"] for row in rows])  # noqa: E731
    return {"model": vision_models.build("qwen3_vl"), "data_collator": collate}


def test_only_some_ranks_have_pictures(ranks, tmp_path):
    image = "image", 1, 4
    data = [{"parts": row} for row in [[3, image, 4], [2, image, 3, image, 2], [7], [5], [6], [9], [4], [3, image, 2]]]
    common = {"data": data * 3, "per_device_eval_batch_size": 2, "ddp_find_unused_parameters": True} | IN_ORDER
    compare(ranks, tmp_path, "plain", 2, "auto", 3, given=with_a_tower, **common)


def sample_and_train(kind, folder, cp_size=None, stage=None, given=dict, long_prompt=1024, **changes):
    # Without a cache, transformers fails on a rank that has to wait for the others.
    settings = {"generation_kwargs": {"eos_token_id": list(range(2, 12)), "use_cache": True}}
    with (
        zero.launched_at(stage),
        mock.patch("cpattn.integrations.huggingface.trainer.sampling.LONG_PROMPT", long_prompt),
        mock.patch("transformers.modeling_utils.is_deepspeed_zero3_enabled", bool),  # it would draw other weights
    ):
        trainer = rollouts.make_trainer(
            kind, folder, cp_size, given(), deepspeed=zero.config(stage), **settings | changes
        )
        trainer.train()
        return zero.outcome(trainer)


def with_a_reward_model():
    judge = build("llama", "SequenceClassification", num_labels=1)
    judge.config.name_or_path = "judge"
    return {"reward_funcs": judge, "reward_processing_classes": tokenizer()}


def test_grpo_with_sharded_sampling_a_reference_and_a_reward_model(ranks, tmp_path):
    common = {"given": with_a_reward_model, "long_prompt": 8, "beta": 0.1}
    want = sample_and_train("grpo", tmp_path, **common)
    assert_same(ranks(2).run(sample_and_train, "grpo", tmp_path, 2, 3, **common), [want] * 2)


def test_distillation_equals_data_parallelism(ranks, tmp_path):
    want = ranks(2).run(sample_and_train, "distillation", tmp_path)
    assert_same(ranks(2).run(sample_and_train, "distillation", tmp_path, "auto", 3), want)


def double_in_place(logits):
    logits.mul_(2)


def centred(logits):
    return logits - logits.mean(1, keepdim=True)


def calling_the_policy_for_rewards(cls):
    """On all ranks, so that all raise, and none waits for another."""
    return type("Calling", (cls,), {"_calculate_rewards": lambda self, *_: self.model(torch.ones(1, 4).long())})


def with_a_hook(hook):
    given = model("llama")
    given["model"].lm_head.register_forward_hook(lambda module, inputs, logits: hook(logits))
    return given


def test_a_head_that_reads_the_padding_runs_again(ranks, tmp_path):
    compare(ranks, tmp_path, "plain", 2, "auto", 3, given=partial(with_a_hook, centred), may_gather=True)


def check_refusals(folder):
    for part, message in [
        ({"sequence_parallel_size": 2}, "DeepSpeed's own sequence or tensor parallelism"),
        ({"tensor_parallel": {"autotp_size": 2}}, "DeepSpeed's own sequence or tensor parallelism"),
        ({"expert_parallel": {"enabled": True}}, "DeepSpeed's expert parallelism"),
        ({"compile": {"deepcompile": True}}, "DeepCompile"),
    ]:
        with pytest.raises(ValueError, match=message):
            train("plain", folder, 2, 2, deepspeed=zero.config(2) | part)
    with pytest.raises(ValueError, match="ds3_gather_for_generation=False"):
        sample_and_train("grpo", folder, 2, 3, ds3_gather_for_generation=False)
    with pytest.raises(NotImplementedError, match="changes its logits or last hidden states in place"):
        train("plain", folder, 2, 3, given=partial(with_a_hook, double_in_place))
    padded = [{"input_ids": [4] * length} for length in (3, 9)] * 4
    with pytest.raises(NotImplementedError, match="the other groups would not"):
        train("plain", folder, 2, 3, given=partial(with_a_hook, centred), data=padded, may_gather=True, **IN_ORDER)
    with pytest.raises(NotImplementedError, match="cannot call a model that FSDP has sharded, or ZeRO-3"):
        sample_and_train("grpo", folder, 2, 3, subclass=calling_the_policy_for_rewards)


def test_what_would_come_out_wrong_is_refused(ranks, tmp_path):
    ranks(4).run(check_refusals, tmp_path)


def check_tensor_parallelism(folder):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    def split_model():
        config = DistributedConfig(tp_size=2, dp_replicate_size=2)
        return {"model": AutoModelForCausalLM.from_pretrained(folder / "model", distributed_config=config)}

    as_on_gpus = mock.patch("accelerate.Accelerator.multi_device", True)
    with as_on_gpus, pytest.raises(ValueError, match="tensor parallelism under DeepSpeed"):
        train("plain", folder, 2, 2, given=split_model)


def test_transformers_tensor_parallelism_is_refused(ranks, tmp_path):
    build("llama").save_pretrained(tmp_path / "model")
    ranks(4).run(check_tensor_parallelism, tmp_path)
