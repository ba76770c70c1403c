"""What the benchmarks of whole models share: a small Llama, and timing all ranks against one."""

from __future__ import annotations

from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import cpattn
from cpattn.cli import timing
from cpattn.integrations import huggingface

CPU = torch.device("cpu")
REPEATS = 5
SHAPE = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "use_cache": False,
}
Step = Callable[[], object]


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def build(name: str = "llama", **changes: Any) -> Any:
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SHAPE | changes))


def tokenizer() -> Any:
    """For trainers that want one, although their samples are tokens already."""
    words: Any = Tokenizer(models.WordLevel({"pad": 0, "end": 1}, unk_token="pad"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")


def parallel(model: Any, group: Any = None) -> Any:
    """Under DDP, so that a step pays for averaging the gradients."""
    huggingface.parallelize(model, cpattn.ContextParallel(group))
    return DistributedDataParallel(model, process_group=group)


def random_tokens(length: int) -> torch.Tensor:
    return torch.randint(SHAPE["vocab_size"], (1, length), generator=torch.Generator().manual_seed(length))


def training_step(model: Any, length: int) -> Step:
    tokens = random_tokens(length)

    def step() -> None:
        model(input_ids=tokens, labels=tokens).loss.backward()
        model.zero_grad()

    return step


def against_one_rank(name: str, make_step: Callable[[Any], Step]) -> None:
    """`make_step` takes a process group. While the first rank runs alone, the others rest."""
    first = dist.new_group([0])
    alone = make_step(first) if dist.get_rank() == 0 else lambda: None
    shared, single = timing.seconds([make_step(None), alone], REPEATS, CPU)
    say(
        f"{name}: {median(shared):.2f} s on {dist.get_world_size()} ranks, {median(single):.2f} s on one: "
        f"{timing.ratio(shared, single):.2f} of its time"
    )
