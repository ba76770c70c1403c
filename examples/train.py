"""Train a Llama-style model on packed documents, with each sequence split across ranks.

torchrun --nproc-per-node 2 examples/train.py
"""

from __future__ import annotations

import argparse
import json
import math
import resource
import sys
import time
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy

import checkpoints
import cpattn
import parallel
import ranks
import step_rows
from corpus import START, DataError
from model import SHAPES, Llama, Recurrences, Shape
from ranks import at_least
from resume import Run, cut_log


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="text, JSON Lines, CSV, Parquet or a folder (default: Python's own library)")
    add("--text-field", default="text", help="the field of a record that holds its text (default: text)")
    add("--keep-readme", action="store_true", help="also train on a folder's README and licence")
    add("--steps", type=at_least(1), default=60, help="default: 60")
    add("--seq-len", type=at_least(2), default=2048, help="tokens per sequence, over all its ranks (default: 2048)")
    add("--batch-size", type=at_least(1), help="sequences per step (default: one per data-parallel replica)")
    add("--window", type=at_least(0), help="how many earlier tokens a token sees (default: its whole document)")
    add("--cp-size", type=at_least(1), help="ranks that share a sequence (default: all that --tp-size leaves)")
    add("--tp-size", type=at_least(1), default=1, help="ranks that share a layer's heads (default: 1)")
    add("--pack-step", action="store_true", help="deal the step's documents to the replicas for equal work")
    add("--max-tokens-per-rank", type=at_least(1), help="with --pack-step, run it in the fewest passes that fit")
    add("--recompute", nargs="?", const="full", choices=["full", "selective"], help="selective keeps attention")
    add("--strategy", choices=["auto", "p2p", "all_gather", "a2a", "a2a+p2p"], default="auto")
    add("--a2a-size", type=at_least(1), help="for a2a+p2p (default: the smallest factor of the ranks)")
    add("--layout", choices=["auto", "contiguous", "zigzag", "balanced"], default="auto")
    add("--model", choices=list(SHAPES), default="tiny", help="the shape that the next flags change")
    for field in fields(Shape):
        add(f"--{field.name.replace('_', '-')}", type=at_least(START + 1 if field.name == "vocab" else 1))
    add("--lr", type=float, help="the peak learning rate (default: 0.4 / dim)")
    add("--seed", type=at_least(0), default=0)
    add("--dropout", type=float, default=0.0, help="of the attention weights (default: 0)")
    add("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on cuda, float32 on cpu")
    add("--fp8", action="store_true", help="run attention in FP8")
    add("--checkpoint-dir", type=Path, metavar="FOLDER", help="save there, and resume from the newest checkpoint")
    add("--checkpoint-every", type=at_least(1), metavar="STEPS", help="also on SIGTERM and at the end (default: 20)")
    ranks.add_arguments(parser)
    # torchrun takes --log for a short form of its own options, unless `--` stands before the script.
    add("--log", "--log-file", type=Path, metavar="FILE", help="write one line of JSON per step")
    args = parser.parse_args(argv)
    changes = {field.name: size for field in fields(Shape) if (size := getattr(args, field.name))}
    args.shape = shape = replace(SHAPES[args.model], **changes)
    if shape.dim % (2 * shape.heads) or shape.heads % shape.kv_heads:
        parser.error(f"--dim must be a multiple of twice --heads, and --heads of --kv-heads; got {shape}")
    if shape.kv_heads % args.tp_size or shape.ffn_dim % args.tp_size:
        parser.error(f"--tp-size {args.tp_size} must divide --kv-heads and --ffn-dim; got {shape}")
    if shape.attention_every > 1 and args.tp_size > 1:
        parser.error("the recurrent layers of a hybrid model have no tensor parallelism; drop --tp-size")
    args.lr = 0.4 / shape.dim if args.lr is None else args.lr
    if not (0 < args.lr < math.inf and 0 <= args.dropout < 1):
        parser.error(f"--lr must be positive and --dropout from 0 to below 1, got {args.lr} and {args.dropout}")
    if args.checkpoint_every and not args.checkpoint_dir:
        parser.error("--checkpoint-every needs --checkpoint-dir")
    if args.a2a_size and args.strategy != "a2a+p2p":
        parser.error("--a2a-size needs --strategy a2a+p2p")
    if args.max_tokens_per_rank and not args.pack_step:
        parser.error("--max-tokens-per-rank needs --pack-step")
    if args.pack_step and args.layout not in ("auto", "balanced"):
        parser.error("--pack-step chooses the layout; drop --layout")
    return args


def summed_loss(args: argparse.Namespace, model: Llama, cp: cpattn.ContextParallel, row: step_rows.Row) -> Tensor:
    """Over this rank's tokens. All ranks of `cp` pass the same row."""
    tokens, mask = row.tokens, row.mask
    sharding = cp.sharding(tokens.shape[1], layout=row.layout, mask=mask)
    batch = sharding.shard_batch(tokens)
    attend = partial(cpattn.attention, mask=mask, sharding=sharding, dropout_p=args.dropout)
    recur = Recurrences(
        partial(cpattn.causal_conv1d, sharding=sharding), partial(cpattn.gated_delta_rule, sharding=sharding)
    )
    mixers = [attend if args.shape.has_attention(layer) else recur for layer in range(args.shape.layers)]
    with torch.autocast(tokens.device.type, torch.bfloat16, args.dtype == "bfloat16"), cpattn.fp8_autocast(args.fp8):
        logits = model(batch.tokens, batch.positions, mixers)
    return cross_entropy(logits[0].float(), batch.labels[0], reduction="sum")


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def report(args: argparse.Namespace, record: dict[str, Any]) -> None:
    print(
        f"step {record['step']:>{len(str(args.steps))}}/{args.steps}  loss {record['loss']:.4f}  "
        f"{record['tokens_per_second']:,.0f} tokens/s  peak memory {record['peak_memory_bytes'] / 2**30:.2f} GiB",
        flush=True,
    )
    if args.log:
        with args.log.open("a") as log:
            print(json.dumps(record), file=log)


def train(args: argparse.Namespace, device: torch.device) -> None:
    meshes = parallel.make_meshes(device, args.cp_size, args.tp_size, args.timeout)
    dp_size, cp_size = meshes.dp.size(), meshes.cp.size()
    is_first_rank = dist.get_rank() == 0
    if args.strategy == "a2a+p2p" and args.a2a_size is None:
        args.a2a_size = next((size for size in range(2, cp_size + 1) if cp_size % size == 0), 1)
    cp = cpattn.ContextParallel(meshes.cp, args.strategy, a2a_size=args.a2a_size, timeout=args.timeout)
    run = Run(args, dp_size)
    corpus = run.corpus
    if args.batch_size % dp_size and not args.pack_step:
        sys.exit(f"--batch-size {args.batch_size} must be a multiple of the {dp_size} replicas, or --cp-size larger")
    args.dtype = args.dtype or ("bfloat16" if device.type == "cuda" else "float32")

    torch.manual_seed(args.seed)
    model = parallel.build_model(args.shape, meshes, device, args.recompute)
    optimizer = torch.optim.AdamW(parallel.weight_groups(model), betas=(0.9, 0.95))
    run.restore(model, optimizer, device)
    if is_first_rank and args.log:
        cut_log(args.log, run.step)
    if is_first_rank:
        print(
            f"{sum(weight.numel() for weight in model.parameters()):,} parameters, {len(corpus.stream):,} tokens of "
            f"text, {dp_size} data x {cp_size} context x {args.tp_size} tensor ranks, {device.type} in {args.dtype}"
        )

    if is_first_rank and run.step >= args.steps:
        print(f"the checkpoint already has {run.step} steps; raise --steps to train on")

    with run.catching_sigterm():
        while run.step < args.steps:
            began = time.perf_counter()
            tokens, cu_seqlens = corpus.sequence(run.rows, args.seq_len, args.batch_size)
            total_loss = torch.zeros((), dtype=torch.float64, device=device)
            for row in step_rows.of_this_replica(args, meshes, tokens, cu_seqlens):
                loss = summed_loss(args, model, cp, row._replace(tokens=row.tokens.to(device))) * row.loss_weight
                loss.backward()
                total_loss += loss.detach()
            dist.all_reduce(total_loss, group=meshes.fsdp.get_group())

            run.step, run.rows = run.step + 1, run.rows + args.batch_size
            parallel.clip_gradients(optimizer.param_groups, 1.0)
            for group in optimizer.param_groups:
                group["lr"] = args.lr * min(run.step / 10, 1)
            optimizer.step()
            optimizer.zero_grad()

            status = torch.tensor([peak_memory(device), run.terminated], device=device)
            dist.all_reduce(status, dist.ReduceOp.MAX)
            peak, terminated = status.tolist()
            mean = float(total_loss) / meshes.fsdp.size()
            if not math.isfinite(mean):
                sys.exit(f"the loss is {mean} at step {run.step}; try a lower --lr")
            if is_first_rank:
                speed = args.batch_size * args.seq_len / (time.perf_counter() - began)
                report(args, {"step": run.step, "loss": mean, "tokens_per_second": speed, "peak_memory_bytes": peak})
            due = terminated or run.step == args.steps or run.step % (args.checkpoint_every or 20) == 0
            if args.checkpoint_dir and due:
                run.save(model, optimizer, device)
            if terminated and run.step < args.steps:
                sys.exit(f"stopped by SIGTERM after saving step {run.step}; run the same command to go on")


def run_on(args: argparse.Namespace, device: torch.device) -> None:
    try:
        with checkpoints.claimed(args.checkpoint_dir) if args.checkpoint_dir else nullcontext():
            train(args, device)
    except DataError as error:
        sys.exit(f"--data: {error}")
    except checkpoints.CheckpointError as error:
        sys.exit(f"--checkpoint-dir: {error}")


if __name__ == "__main__":
    with ranks.joined(arguments := parse_arguments()) as own_device:
        run_on(arguments, own_device)
