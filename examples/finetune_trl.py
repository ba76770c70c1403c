"""Fine-tune a pretrained model with TRL's `SFTTrainer`, with each sequence split across all ranks.

torchrun --nproc-per-node 2 examples/finetune_trl.py --max_steps 10

It also takes every flag of `SFTConfig`.
"""

from __future__ import annotations

import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from datasets import Dataset
from transformers import HfArgumentParser
from trl import SFTConfig, SFTTrainer

from corpus import DataError, read_documents
from cpattn.integrations import huggingface


@dataclass
class Arguments:
    model: str = field(
        default="HuggingFaceTB/SmolLM2-135M-Instruct", metadata={"help": "a name on the Hub, or a folder"}
    )
    data: Path | None = field(default=None, metadata={"help": "a file or a folder (default: Python's own library)"})
    cp_size: str | None = field(
        default=None, metadata={"help": "ranks that share a sequence (default: all), or auto to balance each step"}
    )
    max_tokens_per_rank: int | None = field(default=None, metadata={"help": "with --cp_size auto, the most in a pass"})


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = HfArgumentParser([Arguments, SFTConfig], description=__doc__)
    parser.set_defaults(use_cpu=not has_gpu, bf16=has_gpu, per_device_train_batch_size=1, logging_steps=1)
    args, config = parser.parse_args_into_dataclasses()
    try:
        documents = read_documents(args.data, config.dataset_text_field)
    except DataError as error:
        sys.exit(f"--data: {error}")

    cp_size = args.cp_size or os.environ.get("WORLD_SIZE", "1")
    trainer = huggingface.with_context_parallel(SFTTrainer)(
        model=args.model,
        args=config,
        train_dataset=Dataset.from_dict({config.dataset_text_field: documents}),
        cp_size=int(cp_size) if cp_size.isdecimal() else cp_size,
        max_tokens_per_rank=args.max_tokens_per_rank,
    )
    trainer.train()
    trainer.accelerator.end_training()
    time.sleep(0.1)  # a thread of gloo that frees its last tensor while Python shuts down would abort the process


if __name__ == "__main__":
    main()
