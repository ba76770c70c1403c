"""The memory and the step time of a small Llama under `huggingface.parallelize`, on CPU ranks.

torchrun --nproc-per-node 8 benchmarks/whole_batch.py memory
torchrun --nproc-per-node 2 benchmarks/whole_batch.py time
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import trl
from datasets import Dataset, disable_progress_bars
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import cpattn
from cpattn.cli import launch, timing
from cpattn.cli.bench.measure import peak_bytes
from cpattn.integrations import huggingface
from small_models import CPU, Step, against_one_rank, build, parallel, random_tokens, say, training_step

LOCAL_TOKENS = 2048
VOCABS = (16_384, 32_768)


def peak(step: Step) -> float:
    step()
    return timing.over_ranks([peak_bytes(step, CPU)], CPU)[0]


def plain_step(ranks: int, tokens: int, vocab: int = VOCABS[1]) -> Step:
    model = build(vocab_size=vocab)
    group, _ = dist.new_subgroups(ranks)
    huggingface.parallelize(model, cpattn.ContextParallel(group))
    return training_step(model, ranks * tokens)


def sft_step(ranks: int, tokens: int, vocab: int = VOCABS[1]) -> Step:
    words: Any = Tokenizer(models.WordLevel({"pad": 0, "end": 1}, unk_token="pad"))
    samples = [{"input_ids": random_tokens(ranks * tokens)[0].tolist()}] * dist.get_world_size()
    with tempfile.TemporaryDirectory() as folder:
        trainer = huggingface.with_context_parallel(trl.SFTTrainer)(
            model=build(vocab_size=vocab),
            args=trl.SFTConfig(folder, use_cpu=True, bf16=False, max_length=None, gradient_checkpointing=False),
            train_dataset=Dataset.from_list(samples),
            processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end"),
            cp_size=ranks,
        )
    batch = trainer.data_collator([trainer.train_dataset[0]])

    def step() -> None:
        trainer.compute_loss(trainer.model.train(), dict(batch)).backward()
        trainer.model.zero_grad()

    return step


def report_memory(name: str, make_step: Callable[..., Step]) -> None:
    """What grows with the tokens alone, or with the vocabulary alone, cancels in the double difference."""
    peaks = {
        (tokens, vocab): peak(make_step(2, tokens, vocab))
        for tokens in (LOCAL_TOKENS, 2 * LOCAL_TOKENS)
        for vocab in VOCABS
    }
    small, large = (peaks[2 * LOCAL_TOKENS, vocab] - peaks[LOCAL_TOKENS, vocab] for vocab in VOCABS)
    per_entry = (large - small) / LOCAL_TOKENS / (VOCABS[1] - VOCABS[0])
    say(f"{name}: {per_entry:.3f} bytes per added local token and vocabulary entry")
    on_two, on_all = peaks[LOCAL_TOKENS, VOCABS[1]], peak(make_step(dist.get_world_size(), LOCAL_TOKENS))
    say(
        f"{name}: a peak of {on_two / 2**20:.0f} MiB on 2 ranks and {on_all / 2**20:.0f} MiB on "
        f"{dist.get_world_size()}, {on_all / on_two - 1:+.1%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "time"])
    what = parser.parse_args().what
    disable_progress_bars()
    with launch.joined("cpu"):
        if what == "memory":
            report_memory("parallelize", plain_step)
            report_memory("SFTTrainer", sft_step)
        else:
            against_one_rank("Llama at 16K", lambda group: training_step(parallel(build(), group), 16_384))
