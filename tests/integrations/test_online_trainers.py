"""GRPO, RLOO, KTO and distillation under `with_context_parallel`, against TRL alone on as many processes as groups."""

import re
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from test_hybrid_models import HYBRIDS

from conftest import ROOT
from support import trainers, vision_models, vllm_server
from support.accelerated import launched
from support.commands import run
from support.hf_models import EXPERTS, build, count_tokens
from support.rollouts import assert_same, fixed_rollouts, make_trainer, prompts, train, with_images

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("trl"), reason="needs the trl extra")]
long = pytest.mark.long


def with_rollouts():
    return {"rollout_func": fixed_rollouts}


def rollouts_without_ties(texts, trainer):
    """Equal prefixes have equal entropies, and rounding would decide which of those reach a quantile."""
    found = fixed_rollouts(texts, trainer)
    first = trainer.accelerator.process_index * len(texts)
    completions = [[4 + first + row, *each] for row, each in enumerate(found["completion_ids"])]
    return found | {"completion_ids": completions, "env_mask": [[0, *each] for each in found["env_mask"]]}


def without_ties():
    return {"rollout_func": rollouts_without_ties}


def in_fp64():
    """RLOO's ratio is that of whole completions, which magnifies rounding from step to step."""
    return {"model": build("llama", attention="sdpa").double()}


def with_lora():
    import peft

    return {"peft_config": peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")}


def with_rollouts_and_lora():
    return with_rollouts() | with_lora()


def with_experts():
    return {"model": build("mixtral", attention="sdpa", router_aux_loss_coef=1.0, **EXPERTS)} | with_rollouts()


def with_hybrid():
    return {"model": build("qwen3_5_text", attention="sdpa", rms_norm_eps=0.01, **HYBRIDS["qwen3_5_text"])}


def with_stream():
    return {"train_dataset": prompts("grpo", 48).to_iterable_dataset()} | with_rollouts()


def with_teachers():
    return {"teacher_model": {"a": build("qwen3", attention="sdpa"), "b": build("gemma2", final_logit_softcapping=3.0)}}


def with_images_and_teacher():
    teacher = vision_models.build("gemma3")
    teacher.model.language_model.norm.weight.data += 1
    return with_images() | {"teacher_model": teacher}


def any_prompt_is_long():
    return mock.patch("cpattn.integrations.huggingface.trainer.sampling.LONG_PROMPT", 1)


ITERATIONS = {"beta": 0.1, "num_iterations": 2, "max_steps": 3, "epsilon": 0.01}
SMALL_BATCHES = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
CASES = {
    "grpo": ("grpo", ITERATIONS | SMALL_BATCHES),
    "rloo": ("rloo", ITERATIONS | {"given": in_fp64, "learning_rate": 0.01}),
    "kto": ("kto", {}),
    "distillation": ("distillation", {"beta": 0.5, "log_completions": True}),
    "grpo, images": ("grpo", SMALL_BATCHES | {"given": with_images}),
    "grpo, lora": ("grpo", {"given": with_lora, "beta": 0.1}),
    "grpo, experts": ("grpo", {"given": with_experts}),
    "grpo, hybrid": ("grpo", {"given": with_hybrid}),
    "grpo, stream": ("grpo", {"given": with_stream}),
    "grpo, two steps per generation": ("grpo", {"steps_per_generation": 3, "max_steps": 4, "beta": 0.1}),
    "grpo, two generations per step": ("grpo", {"steps_per_generation": 2, "gradient_accumulation_steps": 4}),
    "grpo, entropy": (
        "grpo",
        {"entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 9.0} | SMALL_BATCHES,
    ),
    "grpo, quantile": ("grpo", {"top_entropy_quantile": 0.5, "given": without_ties} | SMALL_BATCHES),
    "grpo, rewards": ("grpo", {"scale_rewards": "batch", "mask_truncated_completions": True, "given": with_rollouts}),
    "grpo, reference": (
        "grpo",
        ITERATIONS | {"sync_ref_model": True, "ref_model_sync_steps": 1, "cast_lm_head_to_fp32": True},
    ),
    "grpo, compiled": ("grpo", {"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 1}),
    "kto, unpaired": ("kto", {"loss_type": "apo_zero_unpaired", "desirable_weight": 2.0}),
    "distillation, images": ("distillation", {"given": with_images_and_teacher, "max_steps": 1}),
    "distillation, lora": ("distillation", {"given": with_lora}),
} | {
    f"grpo, {loss}": ("grpo", ITERATIONS | SMALL_BATCHES | {"loss_type": loss, "given": with_rollouts})
    for loss in ("grpo", "bnpo", "dr_grpo", "cispo", "sapo", "vespo", "luspo")
}


def cases(*quick):
    return [name if name in quick else pytest.param(name, marks=long) for name in CASES]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", cases("grpo", "kto", "distillation"))
def test_one_group_equals_one_process(ranks, tmp_path, case):
    kind, settings = CASES[case]
    want, _, seen = train(kind, tmp_path, **settings)
    found = ranks(2).run(train, kind, tmp_path, 2, **settings)
    for got, _, _ in found:
        assert_same(got, want)
    assert [each[2] for each in found] == [seen, 0]


@pytest.mark.parametrize("case", [pytest.param(name, marks=long) for name in list(CASES)[1:11]] + ["grpo"])
def test_two_groups_equal_two_processes(ranks, tmp_path, case):
    kind, settings = CASES[case]
    (want, _, seen), _ = ranks(2).run(train, kind, tmp_path, **settings)
    found = ranks(4).run(train, kind, tmp_path, 2, **settings)
    for got, _, _ in found:
        assert_same(got, want)
    assert [each[2] for each in found] == [seen, 0, seen, 0]


def against_data_parallelism(kind, folder, **settings):
    want, _, seen = train(kind, folder, **settings)
    got, counts, seen_by_ours = train(kind, folder, "auto", **settings)
    assert_same(got, want)
    assert seen_by_ours == seen
    return counts


@pytest.mark.parametrize("case", cases("grpo"))
def test_auto_equals_data_parallelism(ranks, tmp_path, case):
    kind, settings = CASES[case]
    ranks(2).run(against_data_parallelism, kind, tmp_path, **settings)


@long
@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_a_limit_on_tokens_changes_nothing(ranks, tmp_path, kind):
    settings = ITERATIONS | {"learning_rate": 0.01}
    for counts in ranks(2).run(against_data_parallelism, kind, tmp_path, limit=30, **settings):
        # The calls of `generate` have all eight rows.
        assert max(count for count in counts if count < 8 * 40) <= 30


@long
@pytest.mark.parametrize("kind", ["grpo", "distillation"])
def test_under_fsdp2(ranks, tmp_path, kind):
    settings = SMALL_BATCHES | {"fsdp": True, "context": any_prompt_is_long}
    (want, _, _), _ = ranks(2).run(train, kind, tmp_path, **SMALL_BATCHES)
    assert_same(ranks(4).run(train, kind, tmp_path, 2, **settings)[0][0], want)


@long
def test_several_teachers(ranks, tmp_path):
    want, _, _ = train("distillation", tmp_path, given=with_teachers)
    assert_same(ranks(2).run(train, "distillation", tmp_path, 2, given=with_teachers)[0][0], want)


@pytest.mark.parametrize("cp_size", [2, "auto"])
@pytest.mark.parametrize("rows", [2, pytest.param(4, marks=long), pytest.param(8, marks=long)])
def test_a_step_computes_each_prompt_once(ranks, tmp_path, cp_size, rows):
    """It has two prompts of at most 50 tokens, each with four rollouts of at most 6."""
    per_rank = max(rows // (2 if cp_size == "auto" else 1), 2)
    steps = 8 // per_rank // (2 if cp_size == "auto" else 1)
    settings = {"per_device_train_batch_size": per_rank, "gradient_accumulation_steps": steps, "max_steps": 1}
    found = ranks(2).run(train, "grpo", tmp_path, cp_size, with_rollouts_and_lora, evaluates=False, **settings)
    assert sum(sum(counts) for _, counts, _ in found) <= 2 * (50 + 4 * 6)


def test_a_batch_size_that_leaves_no_room_gets_a_warning(tmp_path):
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "evaluates": False}
    with pytest.warns(UserWarning, match="times the tokens that it needs"):
        train("grpo", tmp_path, 1, with_rollouts, **settings)


@long
def test_long_prompts_are_generated_from_a_sharded_cache(ranks, tmp_path):
    want, _, _ = train("grpo", tmp_path)
    got, counts, _ = ranks(2).run(train, "grpo", tmp_path, 2, context=any_prompt_is_long)[0]
    assert_same(got, want)
    assert max(counts) < 80

    greedy = {
        "generation_kwargs": {"do_sample": False, "eos_token_id": list(range(2, 45))},
        "context": any_prompt_is_long,
        "max_steps": 1,
    }
    for counts in ranks(2).run(against_data_parallelism, "distillation", tmp_path, **greedy):
        assert counts[0] < 8 * 50 and counts[1] == 16


def tokens_of_dpo(folder, cp_size):
    from datasets import Dataset

    data = Dataset.from_list([{"prompt": " 5 6" * (20 + row), "chosen": " 7 8", "rejected": " 9"} for row in range(4)])
    with launched():
        settings = {"per_device_train_batch_size": 4 if cp_size == 2 else 2, "gradient_accumulation_steps": 1}
        trainer = trainers.make_trainer("dpo", folder, cp_size, {"train_dataset": data}, max_steps=1, **settings)
        counts = [count_tokens(each) for each in (trainer.model, trainer.ref_model)]
        trainer.train()
    return counts


@pytest.mark.parametrize("cp_size", [2, "auto"])
def test_dpo_computes_a_pairs_prompt_once(ranks, tmp_path, cp_size):
    tree = 40 + 42 + 44 + 46 + 4 * (3 + 2)
    assert ranks(2).run(tokens_of_dpo, tmp_path, cp_size) == [[[(tree + 4) // 2]] * 2] * 2  # a last token runs twice


def train_with_vllm(kind, folder, cp_size=None):
    with vllm_server.serving() as server:
        found = train(kind, folder, cp_size, use_vllm=True, vllm_mode="server", vllm_server_base_url=server.url)
    return found[0], server.prompts, server.weights


@long
@pytest.mark.parametrize(
    ("kind", "cp_size", "size"), [("grpo", 2, 4), ("grpo", "auto", 2), ("rloo", 2, 4), ("distillation", 2, 4)]
)
def test_vllms_server_gets_the_same_prompts_and_weights(ranks, tmp_path, kind, cp_size, size):
    want = ranks(2).run(train_with_vllm, kind, tmp_path)[0]
    assert len(want[2]) == 3
    assert_same(ranks(size).run(train_with_vllm, kind, tmp_path, cp_size)[0], want)


@long
@pytest.mark.parametrize("cp_size", [2, "auto"])
def test_resuming(ranks, tmp_path, cp_size):
    settings = {"max_steps": 3, "evaluates": False}
    (want, _, _), _ = ranks(2).run(train, "grpo", tmp_path, cp_size, save_strategy="steps", save_steps=1, **settings)
    (got, _, _), _ = ranks(2).run(train, "grpo", tmp_path, cp_size, resume=str(tmp_path / "checkpoint-1"), **settings)
    assert_same(got["weights"], want["weights"])


def with_a_reward_that_calls_the_policy():
    from cpattn.integrations import huggingface

    model = build("llama", attention="sdpa")

    def likelihood(completion_ids, **keywords):
        rows = [torch.tensor([[5, *each]]) for each in completion_ids]
        torch.rand(1)
        with torch.no_grad():
            if hasattr(model, "_cpattn_setup"):
                return [huggingface.token_log_probs(model, row).mean().item() for row in rows]
            return [-model(row, labels=row).loss.item() for row in rows]

    return {"model": model, "reward_funcs": likelihood}


def with_noisy_advantages(cls):
    class Noisy(cls):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return batch | {"advantages": batch["advantages"] + torch.randn_like(batch["advantages"])}

    return Noisy


@long
def test_a_reward_may_call_the_model_and_a_subclass_may_draw(ranks, tmp_path):
    settings = {"given": with_a_reward_that_calls_the_policy, "subclass": with_noisy_advantages, "max_steps": 1}
    want, _, _ = train("grpo", tmp_path, evaluates=False, **settings)
    assert_same(ranks(2).run(train, "grpo", tmp_path, 2, evaluates=False, **settings)[1][0], want)


def check_reward_under_fsdp(folder):
    with pytest.raises(NotImplementedError, match="cannot call a model that FSDP has sharded"):
        train("grpo", folder, 2, with_a_reward_that_calls_the_policy, fsdp=True, subclass=with_rewards_on_all_ranks)


def with_rewards_on_all_ranks(cls):
    """So that both raise, and neither waits for the other."""

    class Calling(cls):
        def _calculate_rewards(self, *arguments):
            self.model(torch.ones(1, 4).long())

    return Calling


@long
def test_a_reward_cannot_call_a_sharded_model(ranks, tmp_path):
    ranks(2).run(check_reward_under_fsdp, tmp_path)


def check_reward_with_side_effects(folder):
    def reward(completion_ids, **keywords):
        trainer.beta = 5.0
        return [float(each[0]) for each in completion_ids]

    with launched(), pytest.raises(RuntimeError, match="must not change the trainer"):
        trainer = make_trainer("grpo", folder, 2, {"reward_funcs": reward}, beta=0.1)
        trainer.train()


def test_a_reward_that_changes_one_ranks_loss_is_refused(ranks, tmp_path):
    ranks(2).run(check_reward_with_side_effects, tmp_path)


def with_tools(cls):
    """TRL's own check of tools would need a chat template that can call them."""

    class WithTools(cls):
        def create_accelerator_and_postprocess(self):
            self.tools = [len]
            super().create_accelerator_and_postprocess()

    return WithTools


def check_refusals(folder):
    refused = [
        ("grpo", 2, {"per_device_train_batch_size": 1}, "generation batch has 2 rollouts"),
        ("grpo", 2, {"per_device_eval_batch_size": 2, "eval_strategy": "steps"}, "per_device_eval_batch_size times 1"),
        ("grpo", 2, {"subclass": with_tools}, "tools or environment_factory"),
        ("grpo", 2, {"use_vllm": True}, "vllm_mode='server'"),
        ("rloo", "auto", {"use_transformers_continuous_batching": True}, "use_transformers_continuous_batching"),
        ("grpo", "auto", {"given": {"max_tokens_per_rank": 99}, "top_entropy_quantile": 0.5}, "top_entropy_quantile"),
        ("distillation", 2, {"torch_compile": True}, "torch_compile in distillation"),
        ("kto", "auto", {"given": {"max_tokens_per_rank": 99}}, "KTO's own loss"),
        ("distillation", "auto", {"given": {"max_tokens_per_rank": 99}}, "with distillation"),
        ("distillation", "auto", {"given": with_teachers()}, "several teachers"),
    ]
    for kind, cp_size, settings, words in refused:
        with launched(), pytest.raises(ValueError, match=words):
            make_trainer(kind, folder, cp_size, **settings)
    with launched(), pytest.warns(UserWarning, match="=32, set steps_per_generation=8"):
        assert make_trainer("grpo", folder, 2, generation_batch_size=32).args.generation_batch_size == 16


@long
def test_settings_that_would_differ_are_refused(ranks, tmp_path):
    ranks(2).run(check_refusals, tmp_path)


@long
def test_the_example_runs_under_torchrun(tmp_path):
    words = trainers.tokenizer()
    words.chat_template = "{{ messages[0].content }}"
    words.save_pretrained(tmp_path / "model")
    build("llama").save_pretrained(tmp_path / "model")
    flags = "--model", "model", "--max_steps", 1, "--logging_steps", 1, "--use_cpu", "--bf16", "false"
    printed = run("-m", "cpattn.cli.launch", 2, "--", ROOT / "examples" / "grpo.py", *flags, cwd=tmp_path)
    assert float(re.search(r"'entropy': '([\d.]+)'", printed)[1]) > 0
