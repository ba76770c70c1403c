"""`SFTTrainer` on samples of log-normal lengths: `cp_size="auto"` against plain data parallelism, on CPU ranks.

torchrun --nproc-per-node 2 benchmarks/mixed_lengths.py
"""

from __future__ import annotations

import argparse
import tempfile
import time
from typing import Any

import numpy as np
import torch.distributed as dist
import trl
from datasets import Dataset, disable_progress_bars
from transformers import PrinterCallback, TrainerCallback

from cpattn.cli import launch
from cpattn.integrations import huggingface
from small_models import SHAPE, build, say, tokenizer

WAYS: dict[str, tuple[bool, dict[str, Any]]] = {  # `padding_free`, and the arguments of cpattn
    "padded": (False, {}),
    "padding_free": (True, {}),
    'cp_size="auto"': (False, {"cp_size": "auto"}),
}


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
        self.ends.append(time.perf_counter())


def samples(args: argparse.Namespace) -> Dataset:
    rng = np.random.default_rng(args.seed)
    count = (args.steps + 1) * args.batch_size * dist.get_world_size()
    lengths = np.ceil(rng.lognormal(np.log(args.median), args.sigma, count)).clip(2, args.longest).astype(int)
    return Dataset.from_list([{"input_ids": rng.integers(2, SHAPE["vocab_size"], each).tolist()} for each in lengths])


def run(args: argparse.Namespace, padding_free: bool, ours: dict[str, Any]) -> tuple[float, float]:
    """The seconds per step, with loading and the optimizer but without the first step; and the mean loss."""
    trainer_class = huggingface.with_context_parallel(trl.SFTTrainer) if ours else trl.SFTTrainer
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(
            folder,
            per_device_train_batch_size=args.batch_size,
            max_steps=args.steps + 1,
            padding_free=padding_free,
            max_length=None,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = trainer_class(
            build(), config, train_dataset=samples(args), processing_class=tokenizer(), callbacks=[clock], **ours
        )
        trainer.remove_callback(PrinterCallback)
        loss = trainer.train().training_loss
    return (clock.ends[-1] - clock.ends[0]) / args.steps, loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    defaults = {"median": 128, "sigma": 1.0, "longest": 2048, "batch-size": 8, "steps": 8, "seed": 0}
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default, help=f"default: {default}")
    arguments = parser.parse_args()
    disable_progress_bars()
    with launch.joined("cpu"):
        found = {name: run(arguments, *way) for name, way in WAYS.items()}
        for name, (seconds, loss) in found.items():
            say(f"{name}: {seconds:.2f} s a step, {found['padded'][0] / seconds:.2f} times as fast; loss {loss:.5f}")
