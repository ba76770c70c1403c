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
from typing import Any, TextIO

import torch
import torch.distributed as dist
from torch import Tensor

import checkpoints
import cpattn
import ranks
from corpus import START, DataError, read_text
from model import Llama, Shape

Window = tuple[int, int] | None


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
    found = checkpoints.latest(folder) if folder.is_dir() else None
    if found is None:
        sys.exit(f"there is no checkpoint in {folder}; make one with train.py --checkpoint-dir {folder}")
    settings = found.manifest["settings"]
    shape = Shape(**{field.name: settings.get(field.name, field.default) for field in fields(Shape)})
    if shape.attention_every > 1:
        sys.exit(f"{folder} holds a hybrid model, and cpattn's cache keeps no recurrent state; train another --model")
    with torch.device("meta"):
        model = Llama(shape)
    model.to_empty(device=device).requires_grad_(False)
    checkpoints.load(found.path, {f"model.{name}": weight.detach() for name, weight in model.named_parameters()})
    return model, shape, settings


def decode(args: argparse.Namespace, model: Llama, shape: Shape, window: Window, prompt: Tensor) -> Iterator[Tensor]:
    """The logits of each next token, after the prompt and then after each greedy choice."""
    cp = cpattn.ContextParallel(strategy=args.strategy, timeout=args.timeout)
    paging: dict[str, Any] = {"is_paged": True, "page_size": args.page_size} if args.page_size else {}
    longest = prompt.shape[1] + args.tokens
    cache = cpattn.InferenceParams(1, longest, shape.kv_heads, shape.head_dim, torch.float32, **paging)
    layers = [
        cpattn.DotProductAttention(
            num_attention_heads=shape.heads,
            kv_channels=shape.head_dim,
            num_gqa_groups=shape.kv_heads,
            qkv_format="bshd",
            window_size=window,
            layer_number=number,
            cp_group=dist.group.WORLD,
        )
        for number in range(shape.layers)
    ]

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
        logits = step(token)[0, 0, : START + 1]
        yield logits
        token = logits.argmax().view(1, 1)
        if token == START:  # the next document begins
            return


def say(text: str, file: TextIO | None = None) -> None:
    if dist.get_rank() == 0:
        print(text, end="", file=file, flush=True)


def check(model: Llama, shape: Shape, window: Window, prompt: Tensor, logits: Tensor) -> None:
    """Compare the logits of decoding with those of one full forward pass over the same tokens."""
    tokens = torch.cat([prompt, logits[None, :-1].argmax(2)], 1)
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    attend = partial(cpattn.attention, mask=cpattn.Mask(causal=True, window=window))
    whole = model(tokens, positions, [attend] * shape.layers)
    error = float((whole[0, -len(logits) :, : START + 1] - logits).abs().max())
    if not error < 1e-3:  # NaN fails too
        sys.exit(f"the logits differ from a full forward pass's by {error:.1e}")
    say(f"the logits are within {error:.1e} of a full forward pass's\n", file=sys.stderr)


def generate(args: argparse.Namespace, device: torch.device) -> tuple[str, Tensor]:
    """The new text, and the logits of each of its tokens."""
    model, shape, settings = load(args.checkpoint_dir, device)
    window = None if settings["window"] is None else (settings["window"], 0)
    text = read_text(args.prompt_file) if args.prompt_file else args.prompt
    prompt = torch.tensor([[START, *text.encode(errors="replace")]], device=device)
    if not args.prompt_file:
        say(text)

    utf8 = codecs.getincrementaldecoder("utf-8")("replace")
    written = ""
    steps = []
    for logits in decode(args, model, shape, window, prompt):
        steps.append(logits)
        token = int(logits.argmax())
        piece = "" if token == START else utf8.decode(bytes([token]))
        written += piece
        say(piece)
    say("\n")
    all_logits = torch.stack(steps)
    if args.check:
        check(model, shape, window, prompt, all_logits)
    return written, all_logits


if __name__ == "__main__":
    with ranks.joined(arguments := parse_arguments()) as own_device:
        try:
            generate(arguments, own_device)
        except (checkpoints.CheckpointError, DataError) as problem:
            sys.exit(str(problem))
