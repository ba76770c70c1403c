"""Reinforcement learning and distillation with a small Llama, on two CPU ranks.

torchrun --nproc-per-node 2 benchmarks/rollouts.py [time] [memory] [generate]
"""

from __future__ import annotations

import argparse
import tempfile
from statistics import median
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import trl
from datasets import Dataset, disable_progress_bars
from torch.nn.parallel import DistributedDataParallel

import cpattn
from cpattn.cli import launch, timing
from cpattn.integrations import huggingface
from cpattn.integrations.huggingface.generation.steps import ShardedCache
from small_models import CPU, REPEATS, Step, build, random_tokens, say, tokenizer
from whole_batch import report_loss

PROMPT, ROLLOUTS, COMPLETION = 4096, 8, 256
NEW_TOKENS = 32


def count_tokens(model: Any) -> list[int]:
    """A list that gets the number of tokens in each call of the first layer."""
    counts: list[int] = []
    model.model.layers[0].register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[:-1].numel()))
    return counts


def rollouts(prompts: list[str], trainer: Any) -> dict[str, Any]:
    first = trainer.accelerator.process_index * len(prompts)
    completions = random_tokens(ROLLOUTS * COMPLETION).view(ROLLOUTS, COMPLETION)[first : first + len(prompts)]
    prompt_ids = random_tokens(PROMPT).tolist() * len(prompts)
    return {"prompt_ids": prompt_ids, "completion_ids": completions.tolist(), "logprobs": None}


def reward(completion_ids: list[list[int]], **keywords: Any) -> list[float]:
    return [float(each[0] % 5) for each in completion_ids]


def grpo_step(cp_size: int | str | None) -> tuple[Step, list[int]]:
    """The trainer's own step on given rollouts: rewards, scores, the loss, and backward under DDP."""
    rows = ROLLOUTS if isinstance(cp_size, int) else ROLLOUTS // dist.get_world_size()
    samples = [{"prompt": "pad"}] * rows
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "num_generations": ROLLOUTS}
    trainer_class: Any = trl.GRPOTrainer if cp_size is None else huggingface.with_context_parallel(trl.GRPOTrainer)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_class(
            build(),
            reward,
            trl.GRPOConfig(folder, per_device_train_batch_size=rows, **settings),
            train_dataset=Dataset.from_list(samples),
            processing_class=tokenizer(),
            rollout_func=rollouts,
            **({} if cp_size is None else {"cp_size": cp_size}),
        )
    trainer.current_gradient_accumulation_steps = 1
    model = DistributedDataParallel(trainer.model)

    def step() -> None:
        trainer.training_step(model, samples, None)
        model.zero_grad()

    return step, count_tokens(trainer.model)


def report_time() -> None:
    sizes = None, dist.get_world_size(), "auto"
    steps, counts = zip(*map(grpo_step, sizes), strict=True)
    seconds = timing.seconds(list(steps), REPEATS, CPU)
    for size, taken, tokens in zip(sizes, seconds, counts, strict=True):
        share = tokens[-1] * dist.get_world_size() / (PROMPT + ROLLOUTS * COMPLETION)
        say(
            f"{'plain TRL' if size is None else f'cp_size={size}'}: {median(taken):.2f} s, "
            f"{timing.ratio(seconds[0], taken):.2f} times as fast, {share:.3f} times the tokens of the tree"
        )


def scoring_step(ranks: int, tokens: int, vocab: int, has_teacher: bool) -> Step:
    models, row = [build(vocab_size=vocab) for _ in range(1 + has_teacher)], random_tokens(ranks * tokens)
    for model in models:
        huggingface.parallelize(model, cpattn.ContextParallel())
    score: Any = huggingface.token_divergence if has_teacher else huggingface.token_log_probs

    def step() -> None:
        torch.stack(score(*models, row, return_entropy=True)).mean().backward()
        models[0].zero_grad()

    return step


def report_memory() -> None:
    report_loss("with entropy", lambda *sizes: scoring_step(*sizes, has_teacher=False))  # type: ignore[misc]
    report_loss("with a teacher and entropy", lambda *sizes: scoring_step(*sizes, has_teacher=True))  # type: ignore[misc]


def report_generate(samples: int) -> None:
    model, prompt = build().eval(), random_tokens(PROMPT)
    huggingface.parallelize(model, cpattn.ContextParallel())
    settings: dict[str, Any] = {
        "max_new_tokens": NEW_TOKENS,
        "min_new_tokens": NEW_TOKENS,
        "do_sample": True,
        "use_cache": True,
    }
    settings |= {
        "num_return_sequences": samples,
        "return_dict_in_generate": True,
        "attention_mask": torch.ones_like(prompt),
    }
    whole = sum(x.keys.nbytes + x.values.nbytes for x in model.generate(prompt, **settings).cache.layers)
    counts = count_tokens(model)
    with mock.patch.object(ShardedCache, "__init__", autospec=True, side_effect=ShardedCache.__init__) as made:
        huggingface.generate(model, prompt, **settings)
    run, held = timing.over_ranks([counts[0] / PROMPT, made.call_args.args[0].bytes_held() / whole], CPU)
    steps = [lambda: model.generate(prompt, **settings), lambda: huggingface.generate(model, prompt, **settings)]
    plain, sharded = map(median, timing.seconds(steps, REPEATS, CPU))
    say(
        f"{samples} samples: a rank runs {run:.3f} of the prompt, and holds {held:.3f} of model.generate's cache; "
        f"{sharded:.2f} s in place of {plain:.2f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="*", choices=["time", "memory", "generate", []], help="by default all")
    chosen = parser.parse_args().what or ["time", "memory", "generate"]
    disable_progress_bars()
    with launch.joined("cpu"):
        if "time" in chosen:
            report_time()
        if "memory" in chosen:
            report_memory()
        for count in (1, ROLLOUTS) if "generate" in chosen else ():
            report_generate(count)
