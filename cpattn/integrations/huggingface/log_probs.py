"""The log-probabilities of labels, from an output layer that runs on a chunk of tokens at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from cpattn_kernels.merge import accum_dtype
from cpattn_kernels.ranges import Ints
from cpattn_kernels.uploads import upload

from .structure import IGNORED

_LOGITS_PER_CHUNK = {"cpu": 2**22, "cuda": 2**28}


class OutputLayer(NamedTuple):
    """`logits = softcap * tanh(scale * project(hidden) / softcap) / temperature`"""

    project: Callable[[Tensor], Tensor]
    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def finish(self, projected: Tensor) -> Tensor:
        logits = projected.to(accum_dtype(projected.dtype))
        if self.softcap is not None:
            return (logits * (self.scale / self.softcap)).tanh() * (self.softcap / self.temperature)
        return logits if self.scale == self.temperature else logits * (self.scale / self.temperature)

    def log_probs(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return self.finish(self.project(hidden)).log_softmax(1).gather(1, labels[:, None])[:, 0]

    def chunks(self, rows: Tensor) -> list[slice]:
        size = max(_LOGITS_PER_CHUNK.get(rows.device.type, _LOGITS_PER_CHUNK["cuda"]) // self.vocabulary, 1)
        return [slice(start, start + size) for start in range(0, len(rows), size)]


class _Conditions:
    """The autocast and the random state of the forward pass, under which backward recomputes it."""

    def __init__(self, x: Tensor) -> None:
        self._device = x.device.type
        self._autocast = torch.get_autocast_dtype(self._device), torch.is_autocast_enabled(self._device)
        self._host_state = torch.get_rng_state()
        self._device_states = get_device_states(x)

    def casting(self) -> torch.autocast:
        """A cast that autocast keeps from a pass without gradients would have none later."""
        return torch.autocast(self._device, *self._autocast, cache_enabled=False)

    @contextmanager
    def same_randomness(self) -> Iterator[None]:
        with torch.random.fork_rng(self._device_states[0]):
            torch.set_rng_state(self._host_state)
            if self._device_states[0]:
                set_device_states(*self._device_states, device_type=self._device)
            yield


class _ChunkedLogProbs(torch.autograd.Function):
    """No logits are saved. The weights' gradients are summed over the chunks in fp32."""

    @staticmethod
    def forward(
        ctx: Any, layer: OutputLayer, hidden: Tensor, rows: Tensor, labels: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.layer, ctx.weights, ctx.conditions = layer, weights, _Conditions(hidden)
        ctx.save_for_backward(hidden, rows, labels)
        result = hidden.new_empty(len(rows), dtype=accum_dtype(hidden.dtype))
        with ctx.conditions.casting():
            for chunk in layer.chunks(rows):
                result[chunk] = layer.log_probs(hidden[rows[chunk]], labels[chunk])
        return result, hidden.new_empty(1, 0, layer.vocabulary)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, rows, labels = ctx.saved_tensors
        hidden_grad = torch.zeros_like(hidden)
        totals = [torch.zeros_like(weight, dtype=accum_dtype(weight.dtype)) for weight in ctx.weights]
        with ctx.conditions.same_randomness():
            for chunk in ctx.layer.chunks(rows):
                part = hidden[rows[chunk]].requires_grad_()
                with torch.enable_grad(), ctx.conditions.casting():
                    result = ctx.layer.log_probs(part, labels[chunk])
                part_grad, *grads = torch.autograd.grad(result, [part, *ctx.weights], grad[chunk], allow_unused=True)
                hidden_grad.index_add_(0, rows[chunk], part_grad)
                for total, each in zip(totals, grads, strict=True):
                    if each is not None:
                        total += each
        weight_grads = (total.to(weight.dtype) for total, weight in zip(totals, ctx.weights, strict=True))
        return None, hidden_grad, None, None, *weight_grads


def score(layer: OutputLayer, weights: Sequence[Tensor], hidden: Tensor, labels: Ints) -> tuple[Tensor, Tensor]:
    """The log-probability of each label, or 0 where it is ignored; and logits for no token.

    `hidden` is `[batch, tokens, width]`. `labels` is `[batch, tokens]`, or has one more axis for several per token.
    The empty logits are for the output layer to return: FSDP gathers its weights when they get their gradient.
    """
    counted = np.flatnonzero(labels != IGNORED)
    table = np.stack([counted, counted // math.prod(labels.shape[2:]), labels.flat[counted]])
    places, rows, tokens = upload(table, hidden.device)
    found, no_logits = _ChunkedLogProbs.apply(layer, hidden.flatten(0, 1), rows, tokens, *weights)
    return found.new_zeros(labels.size).index_copy(0, places, found).view(labels.shape), no_logits
