"""The memory and the step time of a small Llama under `huggingface.parallelize`, on CPU ranks.

torchrun --nproc-per-node 2 benchmarks/whole_batch.py loss
torchrun --nproc-per-node 8 benchmarks/whole_batch.py ranks
torchrun --nproc-per-node 2 benchmarks/whole_batch.py time
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable

import torch.distributed as dist
import trl
from datasets import Dataset, disable_progress_bars

import cpattn
from cpattn.cli import launch, timing
from cpattn.cli.bench.measure import peak_bytes
from cpattn.integrations import huggingface
from small_models import CPU, Step, against_one_rank, build, parallel, random_tokens, say, tokenizer, training_step

LOCAL_TOKENS = 2048
LOSS_TOKENS = (4096, 6144)  # local tokens, both more than a chunk of logits
VOCABS = (16_384, 32_768)
SMALL_VOCAB = 4096  # so that eight ranks fit on one machine


def peak(step: Step) -> float:
    step()
    return timing.over_ranks([peak_bytes(step, CPU)], CPU)[0]


def plain_step(ranks: int, tokens: int, vocab: int) -> Step:
    model = build(vocab_size=vocab)
    group, _ = dist.new_subgroups(ranks)
    huggingface.parallelize(model, cpattn.ContextParallel(group))
    return training_step(model, ranks * tokens)


def sft_step(ranks: int, tokens: int, vocab: int) -> Step:
    samples = [{"input_ids": random_tokens(ranks * tokens)[0].tolist()}] * dist.get_world_size()
    with tempfile.TemporaryDirectory() as folder:
        trainer = huggingface.with_context_parallel(trl.SFTTrainer)(
            model=build(vocab_size=vocab),
            args=trl.SFTConfig(folder, use_cpu=True, bf16=False, max_length=None, gradient_checkpointing=False),
            train_dataset=Dataset.from_list(samples),
            processing_class=tokenizer(),
            cp_size=ranks,
        )
    batch = trainer.data_collator([trainer.train_dataset[0]])

    def step() -> None:
        trainer.compute_loss(trainer.model.train(), dict(batch)).backward()
        trainer.model.zero_grad()

    return step


def report_loss(name: str, make_step: Callable[..., Step]) -> None:
    """What grows with the tokens alone, or with the vocabulary alone, cancels in the double difference."""
    peaks = {(tokens, vocab): peak(make_step(2, tokens, vocab)) for tokens in LOSS_TOKENS for vocab in VOCABS}
    small, large = (peaks[LOSS_TOKENS[1], vocab] - peaks[LOSS_TOKENS[0], vocab] for vocab in VOCABS)
    per_entry = (large - small) / (LOSS_TOKENS[1] - LOSS_TOKENS[0]) / (VOCABS[1] - VOCABS[0])
    say(f"{name}: {per_entry:.3f} bytes per added local token and vocabulary entry")


def report_ranks(name: str, make_step: Callable[..., Step]) -> None:
    on_two, on_all = (peak(make_step(ranks, LOCAL_TOKENS, SMALL_VOCAB)) for ranks in (2, dist.get_world_size()))
    say(
        f"{name}: a peak of {on_two / 2**20:.0f} MiB on 2 ranks and {on_all / 2**20:.0f} MiB on "
        f"{dist.get_world_size()}, {on_all / on_two - 1:+.1%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["loss", "ranks", "time"])
    what = parser.parse_args().what
    disable_progress_bars()
    with launch.joined("cpu"):
        if what != "time":
            report = report_loss if what == "loss" else report_ranks
            report("parallelize", plain_step)
            report("SFTTrainer", sft_step)
        else:
            against_one_rank("Llama at 16K", lambda group: training_step(parallel(build(), group), 16_384))
