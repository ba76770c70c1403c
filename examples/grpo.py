"""Teach a small model to repeat a value from its prompt, with TRL's `GRPOTrainer` and context parallelism.

    torchrun --nproc-per-node 2 examples/grpo.py

A prompt lists lockers and their codes, and asks for one code. The reward is 1 for an answer that is this code alone.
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


@dataclass
class Options:
    model: str = field(
        default="HuggingFaceTB/SmolLM2-135M-Instruct", metadata={"help": "a name on the hub, or a folder"}
    )
    lockers: int = field(default=4, metadata={"help": "in each prompt; each takes about 12 tokens"})
    cp_size: str | None = field(default=None, metadata={"help": 'ranks in a group, or "auto"; by default all ranks'})


def sample(rng: random.Random, lockers: int) -> dict[str, Any]:
    codes = [rng.randint(10, 99) for _ in range(lockers)]
    facts = " ".join(f"Locker {number} has the code {code}." for number, code in enumerate(codes, start=1))
    asked = rng.randrange(lockers)
    question = f"What is the code of locker {asked + 1}? Answer with the code alone."
    return {"prompt": [{"role": "user", "content": f"{facts}\n{question}"}], "code": str(codes[asked])}


def repeats_the_code(completions: list[Any], code: list[str], **keywords: Any) -> list[float]:
    """An answer that has the code among other words gets half."""
    answers = [completion[0]["content"].strip(" .\n") for completion in completions]
    return [
        (float(wanted in answer) + float(wanted == answer)) / 2 for answer, wanted in zip(answers, code, strict=True)
    ]


def main() -> None:
    parser = HfArgumentParser([Options, GRPOConfig], description=__doc__)
    has_gpu = torch.cuda.is_available()
    parser.set_defaults(
        use_cpu=not has_gpu,
        bf16=has_gpu,
        output_dir="grpo",
        max_steps=30,
        learning_rate=1e-5,
        num_generations=8,
        per_device_train_batch_size=16,
        max_completion_length=12,
        gradient_checkpointing=False,
        logging_steps=5,
        save_strategy="no",
        report_to="none",
    )
    options, config = parser.parse_args_into_dataclasses()
    if options.lockers < 1:
        parser.error("--lockers must be at least 1")
    cp_size = options.cp_size or os.environ.get("WORLD_SIZE", "1")
    rng = random.Random(config.seed)

    trainer = huggingface.with_context_parallel(GRPOTrainer)(
        options.model,
        repeats_the_code,
        config,
        train_dataset=Dataset.from_list([sample(rng, options.lockers) for _ in range(_SAMPLES)]),
        cp_size=int(cp_size) if cp_size.isdecimal() else cp_size,
    )
    trainer.train()
    trainer.accelerator.end_training()
    time.sleep(0.1)  # a thread of gloo that frees its last tensor while Python shuts down would abort the process


if __name__ == "__main__":
    main()
