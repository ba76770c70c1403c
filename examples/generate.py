"""Continue a text with a model from train.py. Each rank holds a share of the context's keys and values.

torchrun --nproc-per-node 2 examples/generate.py --checkpoint-dir checkpoints --prompt "def "
"""

from __future__ import annotations

import argparse
import codecs
import sys
from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import checkpoints
import cpattn
import ranks
from corpus import START, DataError, read_text
from model import Llama, Shape


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, source = parser.add_argument, parser.add_mutually_exclusive_group()
    add("--checkpoint-dir", type=Path, required=True, metavar="FOLDER", help="train.py's, or one checkpoint in it")
    source.add_argument("--prompt", default="def ", help="default: 'def '")
    source.add_argument("--prompt-file", type=Path, metavar="FILE")
    add("--tokens", type=ranks.at_least(1), default=200, help="how many bytes to write at most (default: 200)")
    add("--chunk", type=ranks.at_least(1), default=4096, help="tokens per step of prefill (default: 4096)")
    add("--page-size", type=ranks.at_least(1), help="use a paged cache")
    add("--strategy", choices=["auto", "p2p", "all_gather", "a2a"], default="auto", help="for prefill")
    add("--check", action="store_true", help="compare the logits with those of one full forward pass")
    ranks.add_arguments(parser)
    return parser.parse_args(argv)


def load(folder: Path, device: torch.device) -> tuple[Llama, Shape, dict[str, Any]]:
    if not (found := checkpoints.latest(folder) if folder.is_dir() else None):
        sys.exit(f"there is no checkpoint in {folder}; make one with train.py --checkpoint-dir {folder}")
    settings = found[1]["settings"]
    shape = Shape(**{field.name: settings[field.name] for field in fields(Shape)})
    with torch.device("meta"):
        model = Llama(shape)
    model.to_empty(device=device).requires_grad_(False)
    checkpoints.load(found[0], {f"model.{name}": weight.detach() for name, weight in model.named_parameters()})
    return model, shape, settings


def decode(args: argparse.Namespace, model: Llama, shape: Shape, window: Any, prompt: Tensor) -> Iterator[Tensor]:
    """The logits of each next token, after the prompt and then after each greedy choice."""
    cp = cpattn.ContextParallel(strategy=args.strategy, timeout=args.timeout)
    paging: dict[str, Any] = {"is_paged": True, "page_size": args.page_size} if args.page_size else {}
    longest = prompt.shape[1] + args.tokens
    cache = cpattn.InferenceParams(1, longest, shape.kv_heads, shape.head_dim, torch.float32, **paging)
    layers = [
        cpattn.DotProductAttention(
            shape.heads, shape.head_dim, shape.kv_heads, qkv_format="bshd", window_size=window, layer_number=number,
            cp_group=dist.group.WORLD,
        )
        for number in range(shape.layers)
    ]  # fmt: skip

    def step(tokens: Tensor, sharding: cpattn.Sharding | None = None) -> Tensor:
        cache.pre_step({"text": tokens.shape[1]})
        positions = (torch.arange(tokens.shape[1]) + cache.get_seqlens_pre_step()).to(tokens.device)
        if sharding:
            tokens, positions = sharding.shard(tokens, 1), sharding.shard(positions, 0)
        return model(tokens, positions, [partial(each, inference_params=cache, sharding=sharding) for each in layers])

    # In prefill each rank runs the model on its part of a chunk. In decoding all run it on the same token.
    for chunk in prompt[:, :-1].split(args.chunk, 1) if prompt.shape[1] > 1 else ():
        step(chunk, cp.sharding(chunk.shape[1]))
    token = prompt[:, -1:]
    for _ in range(args.tokens):
        yield (logits := step(token)[0, 0, : START + 1])
        if (token := logits.argmax().view(1, 1)) == START:  # the next document begins
            return


def generate(args: argparse.Namespace, device: torch.device) -> tuple[str, Tensor]:
    model, shape, settings = load(args.checkpoint_dir, device)
    window, first = None if settings["window"] is None else (settings["window"], 0), dist.get_rank() == 0
    text = read_text(args.prompt_file) if args.prompt_file else args.prompt
    prompt = torch.tensor([[START, *text.encode(errors="replace")]], device=device)
    decoder, written, steps = codecs.getincrementaldecoder("utf-8")("replace"), "", []
    print(text * (first and not args.prompt_file), end="")
    for logits in decode(args, model, shape, window, prompt):
        steps.append(logits)
        written += (piece := decoder.decode(bytes([byte] if (byte := int(logits.argmax())) < START else [])))
        print(piece * first, end="", flush=True)
    print("\n" * first, end="")
    got = torch.stack(steps)
    if args.check:
        tokens = torch.cat([prompt, got[None, :-1].argmax(2)], 1)
        attend = partial(cpattn.attention, mask=cpattn.Mask(causal=True, window=window))
        whole = model(tokens, torch.arange(tokens.shape[1], device=device), [attend] * shape.layers)
        if not (error := float((whole[0, -len(got) :, : START + 1] - got).abs().max())) < 1e-3:
            sys.exit(f"the logits differ from a full forward pass's by {error:.1e}")
        print(f"the logits are within {error:.1e} of a full forward pass's\n" * first, end="", file=sys.stderr)
    return written, got


if __name__ == "__main__":
    with ranks.joined(arguments := parse_arguments()) as own_device:
        try:
            generate(arguments, own_device)
        except (checkpoints.CheckpointError, DataError) as problem:
            sys.exit(str(problem))
