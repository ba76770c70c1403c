"""Train megatron-core's GPT on packed documents, with cpattn as its attention and no TransformerEngine.

torchrun --nproc-per-node 2 examples/megatron_gpt.py
"""

from __future__ import annotations

import argparse
import json
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from torch.nn.functional import pad

import ranks
from corpus import Corpus, DataError, read_documents
from cpattn.integrations import megatron

VOCAB = 384  # the corpus's 257 tokens, rounded up for tensor parallelism


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="text, JSON Lines, CSV, Parquet or a folder (default: Python's own library)")
    add("--steps", type=ranks.at_least(1), default=20, help="default: 20")
    add("--seq-len", type=ranks.at_least(2), default=1024, help="tokens per step, before padding (default: 1024)")
    add("--tp-size", type=int, choices=[1, 2, 4], default=1, help="the other ranks are context-parallel")
    add("--cp-comm-type", choices=["p2p", "all_gather", "a2a", "a2a+p2p"], default="p2p")
    add("--log", "--log-file", type=Path, metavar="FILE", help="write one line of JSON per step")
    ranks.add_arguments(parser)
    return parser.parse_args(argv)


def packed_batch(corpus: Corpus, step: int, seq_len: int, multiple: int, device: torch.device) -> tuple[Any, Any]:
    tokens, boundaries = corpus.sequence(step, seq_len)
    columns = []
    for start, stop in pairwise(boundaries):
        document, position = tokens[0, start:stop], torch.arange(stop - start)
        rows = torch.stack([document, document.roll(-1), position < stop - start - 1, position])
        columns.append(pad(rows, (0, (start - stop) % multiple)))
    padded = torch.tensor([0, *(rows.shape[1] for rows in columns)]).cumsum(0).to(device, torch.int32)
    real, longest = padded.new_tensor(boundaries), max(rows.shape[1] for rows in columns)
    whole = torch.cat(columns, dim=1).to(device)[:, None]
    batch = dict(zip(("tokens", "labels", "loss_mask", "position_ids"), whole, strict=True))
    return batch, PackedSeqParams("thd", real, real, padded, padded, longest, longest)


def train(args: argparse.Namespace, corpus: Corpus, device: torch.device) -> list[float]:
    cp_size, on_gpu = dist.get_world_size() // args.tp_size, device.type == "cuda"
    levels = [2, cp_size // 2] if args.cp_comm_type == "a2a+p2p" else None
    if dist.get_world_size() % (args.tp_size * (2 if levels else 1)):
        sys.exit("the number of ranks must be a multiple of --tp-size, and for a2a+p2p of twice that")
    sizes: dict[str, Any] = {"context_parallel_size": cp_size, "hierarchical_context_parallel_sizes": levels}
    parallel_state.initialize_model_parallel(args.tp_size, **sizes)
    torch.manual_seed(0)
    if on_gpu:
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=8,
        num_query_groups=4,
        use_cpu_initialization=True,
        tensor_model_parallel_size=args.tp_size,
        cp_comm_type=args.cp_comm_type,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        **sizes,
    )
    # Positions are learned, because Megatron's RoPE needs a GPU.
    spec = megatron.convert_spec(get_gpt_layer_local_spec())
    model = GPTModel(config, spec, VOCAB, args.seq_len, position_embedding_type="learned_absolute").to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    group, losses = parallel_state.get_context_parallel_group(), []

    for step in range(args.steps):
        whole, packing = packed_batch(corpus, step, args.seq_len, 2 * cp_size, device)
        batch = megatron.shard_batch(whole, packed_seq_params=packing)
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            each = model(
                batch["tokens"], batch["position_ids"], None, labels=batch["labels"], packed_seq_params=packing
            )
        loss = (each * batch["loss_mask"]).sum() / whole["loss_mask"].sum().clamp_min(1)
        loss.backward()
        # Megatron's DistributedDataParallel does this in a real job.
        for total in (loss := loss.detach(), *(weight.grad for weight in model.parameters())):
            dist.all_reduce(total, group=group)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if dist.get_rank() == 0:
            print(f"step {step + 1}/{args.steps}  loss {losses[-1]:.4f}", flush=True)
    parallel_state.destroy_model_parallel()
    return losses


def main() -> None:
    args = parse_arguments()
    try:
        corpus = Corpus(read_documents(args.data), seed=0)
    except DataError as error:
        sys.exit(f"--data: {error}")
    with ranks.joined(args) as device:
        losses = train(args, corpus, device)
        if args.log and dist.get_rank() == 0:
            args.log.write_text("".join(json.dumps({"step": i + 1, "loss": x}) + "\n" for i, x in enumerate(losses)))


if __name__ == "__main__":
    main()
