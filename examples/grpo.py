"""Teach a small model to repeat a value from its prompt, with TRL's `GRPOTrainer` and context parallelism.

    torchrun --nproc-per-node 2 examples/grpo.py

A prompt hides a pass key among other sentences, and asks for it. The reward is 1 if a short answer has the key.
The script takes every flag of `GRPOConfig`. The only lines that are cpattn's are those that make the trainer.
"""

from __future__ import annotations

import os
import random
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from datasets import Dataset
from transformers import HfArgumentParser
from trl import GRPOConfig, GRPOTrainer

from cpattn.integrations import huggingface

_SAMPLES = 1000
_FILLERS = "The sky is blue.", "The grass is green.", "The sun is yellow.", "The river runs to the sea."


@dataclass
class Options:
    model: str = field(
        default="HuggingFaceTB/SmolLM2-135M-Instruct", metadata={"help": "a name on the hub, or a folder"}
    )
    sentences: int = field(default=4, metadata={"help": "around the key; each has about 5 tokens"})
    cp_size: str | None = field(default=None, metadata={"help": 'ranks in a group, or "auto"; by default all ranks'})


def sample(rng: random.Random, sentences: int) -> dict[str, Any]:
    key = str(rng.randint(100, 999))
    text = rng.choices(_FILLERS, k=sentences)
    text.insert(rng.randint(0, sentences), f"The pass key is {key}.")
    question = "What is the pass key? Answer with the number alone."
    return {"prompt": [{"role": "user", "content": f"{' '.join(text)}\n{question}"}], "key": key}


def repeats_the_key(completions: list[Any], key: list[str], **keywords: Any) -> list[float]:
    answers = [completion[0]["content"] for completion in completions]
    return [float(wanted in answer) for answer, wanted in zip(answers, key, strict=True)]


def main() -> None:
    parser = HfArgumentParser([Options, GRPOConfig], description=__doc__)
    has_gpu = torch.cuda.is_available()
    parser.set_defaults(
        use_cpu=not has_gpu,
        bf16=has_gpu,
        output_dir="grpo",
        max_steps=20,
        learning_rate=1e-5,
        num_generations=8,
        per_device_train_batch_size=16,
        max_completion_length=10,
        gradient_checkpointing=False,
        logging_steps=5,
        save_strategy="no",
        report_to="none",
    )
    options, config = parser.parse_args_into_dataclasses()
    if options.sentences < 0:
        parser.error("--sentences must not be negative")
    cp_size = options.cp_size or os.environ.get("WORLD_SIZE", "1")
    rng = random.Random(config.seed)

    trainer = huggingface.with_context_parallel(GRPOTrainer)(
        options.model,
        repeats_the_key,
        config,
        train_dataset=Dataset.from_list([sample(rng, options.sentences) for _ in range(_SAMPLES)]),
        cp_size=int(cp_size) if cp_size.isdecimal() else cp_size,
    )
    trainer.train()
    trainer.accelerator.end_training()
    time.sleep(0.1)  # a thread of gloo that frees its last tensor while Python shuts down would abort the process


if __name__ == "__main__":
    main()
