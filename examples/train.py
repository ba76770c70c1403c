"""Train a Llama-style model on packed documents, with each sequence split across all ranks.

torchrun --nproc-per-node 2 examples/train.py
"""

from __future__ import annotations

import argparse
import json
import math
import os
import resource
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import TextIO

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

import cpattn
from corpus import START, Corpus, DataError, read_documents
from model import SHAPES, Llama, Shape


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return integer


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="a text file, a folder or JSON Lines (default: Python's standard library)")
    add("--text-field", default="text", help="the field of a JSON record that holds its text (default: text)")
    add("--steps", type=at_least(1), default=60, help="default: 60")
    add("--seq-len", type=at_least(2), default=2048, help="tokens per step, over all ranks (default: 2048)")
    add(
        "--window",
        type=at_least(0),
        help="how many earlier tokens a token sees (default: its whole document)",
    )
    add("--strategy", choices=["auto", "p2p", "all_gather", "a2a", "a2a+p2p"], default="auto")
    add("--a2a-size", type=at_least(1), help="for a2a+p2p (default: the smallest factor of the ranks)")
    add("--layout", choices=["auto", "contiguous", "zigzag", "balanced"], default="auto")
    add("--model", choices=list(SHAPES), default="tiny", help="the shape that the next flags change")
    for field in fields(Shape):
        add(f"--{field.name.replace('_', '-')}", type=at_least(START + 1 if field.name == "vocab" else 1))
    add("--lr", type=float, help="the peak learning rate (default: 0.4 / dim)")
    add("--seed", type=at_least(0), default=0)
    add("--device", choices=["cpu", "cuda"], help="default: cuda if every rank of the node has a GPU")
    add("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on cuda, float32 on cpu")
    add("--fp8", action="store_true", help="run attention in FP8")
    # torchrun takes --log for a short form of its own options, unless `--` stands before the script.
    add("--log", "--log-file", type=Path, metavar="FILE", help="write one line of JSON per step")
    args = parser.parse_args(argv)
    changes = {field.name: size for field in fields(Shape) if (size := getattr(args, field.name))}
    args.shape = shape = replace(SHAPES[args.model], **changes)
    if shape.dim % (2 * shape.heads) or shape.heads % shape.kv_heads:
        parser.error(f"--dim must be a multiple of twice --heads, and --heads of --kv-heads; got {shape}")
    if args.lr is not None and not 0 < args.lr < math.inf:
        parser.error(f"--lr must be positive, got {args.lr}")
    return args


def start_ranks(wanted: str | None) -> torch.device:
    local_ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if gpus < local_ranks and wanted == "cuda":
        sys.exit(f"--device cuda needs a GPU per rank, but there are {gpus} for {local_ranks} ranks")
    if 0 < gpus < local_ranks and wanted is None:
        print(f"{gpus} GPUs are too few for {local_ranks} ranks, so training runs on the CPU", file=sys.stderr)
    device = torch.device("cpu")
    if gpus >= local_ranks and wanted != "cpu":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


def build_model(shape: Shape, device: torch.device, seed: int) -> Llama:
    torch.manual_seed(seed)  # the same weights on every rank, and for any number of ranks
    with device:
        model = Llama(shape)
    # The ranks share a sequence, so their gradients are averaged just as in data parallelism.
    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def train(args: argparse.Namespace, corpus: Corpus, device: torch.device, log: TextIO | None) -> None:
    ranks = dist.get_world_size()
    if args.strategy == "a2a+p2p" and args.a2a_size is None:
        args.a2a_size = next((size for size in range(2, ranks + 1) if ranks % size == 0), 1)
    cp = cpattn.ContextParallel(strategy=args.strategy, a2a_size=args.a2a_size)
    model = build_model(args.shape, device, args.seed)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr or 0.4 / args.shape.dim, betas=(0.9, 0.95))
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1))
    dtype = args.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    window = None if args.window is None else (args.window, 0)
    if cp.rank == 0:
        size = sum(weight.numel() for weight in model.parameters())
        print(f"{size:,} parameters, {len(corpus.stream):,} tokens of text, {ranks} x {device.type} in {dtype}")

    for step in range(1, args.steps + 1):
        began = time.perf_counter()
        tokens, cu_seqlens = corpus.sequence(step - 1, args.seq_len)
        mask = cpattn.Mask(causal=True, window=window, cu_seqlens=cu_seqlens)
        sharding = cp.sharding(args.seq_len, layout=args.layout, mask=mask)
        batch = sharding.shard_batch(tokens.to(device))

        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == "bfloat16"), cpattn.fp8_autocast(args.fp8):
            logits = model(batch.tokens, batch.positions, mask, sharding)
        loss = cross_entropy(logits.flatten(0, 1).float(), batch.labels.flatten(), reduction="sum") * batch.loss_weight
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warm_up.step()

        mean_loss, peak = loss.detach() / ranks, torch.tensor(peak_memory(device), device=device)
        dist.all_reduce(mean_loss)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        record = {"step": step, "loss": mean_loss.item(), "peak_memory_bytes": peak.item()}
        record["tokens_per_second"] = args.seq_len / (time.perf_counter() - began)
        if not math.isfinite(record["loss"]):
            sys.exit(f"the loss is {record['loss']} at step {step}; try a lower --lr")
        if cp.rank == 0:
            print(
                f"step {step:>{len(str(args.steps))}}/{args.steps}  loss {record['loss']:.4f}  "
                f"{record['tokens_per_second']:,.0f} tokens/s  peak memory {peak.item() / 2**30:.2f} GiB",
                flush=True,
            )
        if log:
            print(json.dumps(record), file=log, flush=True)


def main() -> None:
    args = parse_arguments()
    try:
        corpus = Corpus(read_documents(args.data, args.text_field), args.seed)
    except DataError as error:
        sys.exit(f"--data: {error}")
    device = start_ranks(args.device)
    try:
        if logs := args.log and dist.get_rank() == 0:
            args.log.parent.mkdir(parents=True, exist_ok=True)
        with args.log.open("w") if logs else nullcontext() as log:
            train(args, corpus, device, log)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
