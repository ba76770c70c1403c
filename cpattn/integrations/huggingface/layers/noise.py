"""Random numbers inside the backbone: dropout, NEFTune and LayerDrop.

A group's ranks have seeded their generators alike, so that they load the same batches. But each holds other tokens,
and maybe more of them. So while the layers run, a rank draws from a state of its own.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cpattn_kernels.runtime.uploads import upload

from ....distributed import exchange
from ....distributed.context import ContextParallel
from ....distributed.sharding import Sharding
from ..batch.shard import Shard


def _generator_of(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index or 0]


@contextmanager
def own_draws(sharding: Sharding, device: torch.device) -> Iterator[None]:
    """Afterwards the generator is as it was, or one draw further if the block has used it: alike on all ranks."""
    if sharding.layout.ranks == 1 or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        yield
        return
    generator = _generator_of(device)
    shared = generator.get_state()
    digest = hashlib.blake2b(shared.numpy().tobytes(), digest_size=8, salt=sharding.positions[:1].numpy().tobytes())
    own = generator.manual_seed(int.from_bytes(digest.digest(), "little")).get_state()
    try:
        yield
    finally:
        has_drawn = not torch.equal(generator.get_state(), own)
        generator.set_state(shared)
        if has_drawn:
            torch.rand(1, device=device)


def follow_first_rank(cp: ContextParallel, device: torch.device) -> list[tuple[torch.Generator, Tensor]]:
    """Give torch's generators the states that they have on rank 0. The result lists those that had another one."""
    generators = [torch.default_generator] + [_generator_of(device)] * (device.type != "cpu")
    own = [each.get_state() for each in generators]
    firsts = exchange.of_first_rank(cp, "their random states", [x.numpy() for x in own], device)
    for generator, state in zip(generators, firsts, strict=True):
        generator.set_state(torch.from_numpy(state))
    return [(each, x) for each, x in zip(generators, own, strict=True) if not torch.equal(x, each.get_state())]


@contextmanager
def draws_of_first_rank(cp: ContextParallel, device: torch.device) -> Iterator[None]:
    """A generator that was unlike rank 0's is afterwards as it was."""
    changed = follow_first_rank(cp, device)
    try:
        yield
    finally:
        for generator, state in changed:
            generator.set_state(state)


def state_of_draws(device: torch.device) -> bytes:
    """It changes with every draw."""
    if device.type != "cpu" and (device.type != "cuda" or torch.cuda.is_current_stream_capturing()):
        return b""
    return _generator_of(device).get_state().numpy().tobytes()


@contextmanager
def _with_noise_scaled(embedding: nn.Module, factors: np.ndarray) -> Iterator[None]:
    """What the embedding's hooks add to each token is multiplied by its factor."""
    clean: list[Tensor] = []

    def scale(module: nn.Module, inputs: Any, noisy: Tensor) -> Tensor:
        return clean.pop().lerp(noisy, upload(factors[:, None], noisy.device).to(noisy.dtype))

    first = embedding.register_forward_hook(lambda module, inputs, x: clean.append(x), prepend=True)
    with first, embedding.register_forward_hook(scale):
        yield


@contextmanager
def _with_neftune_scaled(embedding: Any, shard: Shard) -> Iterator[None]:
    """NEFTune divides its noise by the root of the length that it sees."""
    alpha, lengths = embedding.neftune_noise_alpha, np.asarray(shard.row_lengths())
    embedding.neftune_noise_alpha = alpha * math.sqrt(len(shard.sharding.positions) / lengths.min())
    try:
        with _with_noise_scaled(embedding, np.sqrt(lengths.min() / lengths)) if lengths.ndim else nullcontext():
            yield
    finally:
        embedding.neftune_noise_alpha = alpha


class _SameLayersDropped(TorchFunctionMode):
    """LayerDrop decides by `torch.rand([])`. Those draws follow the seed of the rank that holds the first token."""

    def __init__(self, sharding: Sharding, device: torch.device) -> None:
        super().__init__()
        seeds = torch.randint(2**62, (1,), device=device).expand(len(sharding.positions))
        self._generator = torch.Generator().manual_seed(int(sharding.unshard(seeds, 0)[0]))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.rand and not kwargs and args in (([],), ((),)):
            return torch.rand([], generator=self._generator)
        return function(*args, **kwargs or {})


@contextmanager
def as_in_one_process(model: Any, dropping: list[Any], shard: Shard, device: torch.device) -> Iterator[None]:
    """For a call of `model` on this rank's tokens. `dropping` are its modules that have a `layerdrop`."""
    embedding, sharding = model.get_input_embeddings(), shard.sharding
    with ExitStack() as stack:
        stack.enter_context(own_draws(sharding, device))
        if getattr(embedding, "neftune_noise_alpha", None) is not None:
            stack.enter_context(_with_neftune_scaled(embedding, shard))
        if sharding.layout.ranks > 1 and any(module.training and module.layerdrop for module in dropping):
            stack.enter_context(_SameLayersDropped(sharding, device))
        yield
