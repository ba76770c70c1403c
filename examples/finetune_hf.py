"""Fine-tune a pretrained Hugging Face model on packed documents, with each sequence split across all ranks.

torchrun --nproc-per-node 2 examples/finetune_hf.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

from __future__ import annotations

import argparse
import json
import random
import sys
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import cpattn
import ranks
from corpus import DataError, read_documents
from cpattn.integrations import huggingface


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    add("--data", type=Path, help="text, JSON Lines, CSV, Parquet or a folder (default: Python's own library)")
    add("--text-field", default="text", help="the field of a record that holds its text (default: text)")
    add("--steps", type=ranks.at_least(1), default=10, help="default: 10")
    add("--seq-len", type=ranks.at_least(2), default=512, help="tokens per step, over all ranks (default: 512)")
    add("--strategy", choices=["auto", "p2p", "all_gather", "a2a"], default="auto")
    add("--lr", type=float, default=2e-5, help="default: 2e-5")
    add("--recompute", action="store_true", help="use gradient checkpointing")
    add("--output", type=Path, metavar="FOLDER", help="save the model and its tokenizer there")
    add("--log", "--log-file", type=Path, metavar="FILE", help="write one line of JSON per step")
    ranks.add_arguments(parser)
    args = parser.parse_args(argv)
    if args.output and args.output.exists() and (args.output.is_file() or any(args.output.iterdir())):
        parser.error(f"--output {args.output} is not an empty folder; name a new one")
    return args


def batches(args: argparse.Namespace, tokenizer: Any) -> Iterator[dict[str, torch.Tensor]]:
    """Documents end to end. Each one's `position_ids` start again at 0."""
    documents = read_documents(args.data, args.text_field)
    random.Random(0).shuffle(documents)
    stream = (pair for text in cycle(documents) for pair in enumerate(tokenizer(text, verbose=False).input_ids))
    while True:
        positions, tokens = torch.tensor(list(islice(stream, args.seq_len))).T[:, None]
        # A document that began in the last batch starts anew.
        positions = torch.minimum(positions, torch.arange(args.seq_len))
        yield {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}


def finetune(args: argparse.Namespace, device: torch.device) -> None:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    huggingface.enable(model)
    if args.recompute:
        model.gradient_checkpointing_enable()
    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*(each for each in model.modules() if type(each).__name__ in model._no_split_modules), model):
        fully_shard(module, mesh=mesh)
    cp = cpattn.ContextParallel(mesh, args.strategy, timeout=args.timeout)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)

    for step, batch in enumerate(islice(batches(args, tokenizer), args.steps), start=1):
        batch = {name: x.to(device) for name, x in batch.items()}
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(**huggingface.shard_batch(batch, cp)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(mean := loss.detach() / cp.size)
        if cp.rank == 0:
            print(f"step {step}/{args.steps}  loss {mean.item():.4f}", flush=True)
        if cp.rank == 0 and args.log:
            with args.log.open("w" if step == 1 else "a") as log:
                print(json.dumps({"step": step, "loss": mean.item()}), file=log)

    if args.output:
        whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if cp.rank == 0:
            model.save_pretrained(args.output, state_dict=whole)
            tokenizer.save_pretrained(args.output)


def main() -> None:
    args = parse_arguments()
    with ranks.joined(args) as device:
        try:
            finetune(args, device)
        except DataError as error:
            sys.exit(f"--data: {error}")


if __name__ == "__main__":
    main()
