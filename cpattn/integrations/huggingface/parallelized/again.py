"""Running a call again with its padding, when deferred results are read after all. It happens once for a model."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from cpattn_kernels.runtime.uploads import upload

from ..balanced.passes import opened
from ..batch.whole import WholeCall
from ..layers import noise
from ..losses.source import READ_AT_ONCE

KEYWORD = "cpattn_finds_call"  # a function that is given the `WholeCall`


class _SecondCall:
    """It must not hold the first call, whose results hold it."""

    def __init__(self, model: Any, setup: Any, call: WholeCall, keywords: dict[str, Any]) -> None:
        self._model = model
        self._setup = setup
        self._keywords = keywords
        self._passes = call.passes
        self._placement, self._kept = call.shard.placement, call.shard.kept
        has_drawn = call.draws != noise.state_of_draws(call.device)  # noise would hide whether the model has changed
        self._first = None if has_drawn or call.hidden_states is None else next(iter(call.deferred[0].inputs.values()))
        device = self._placement.device.type
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self._has_gradient = torch.is_grad_enabled()

    @cached_property
    def _results(self) -> list[Tensor]:
        """Those that the backbone defers, for the whole batch."""
        if self._placement.is_partial:
            raise RuntimeError(f"results of dropped padding are read, under max_tokens_per_rank; {READ_AT_ONCE}")
        calls: list[WholeCall] = []
        self._setup.is_read_later = True
        with opened(self._passes), torch.autocast(*self._autocast), torch.set_grad_enabled(self._has_gradient):
            self._model(**self._keywords, **{KEYWORD: calls.append})
        results = [x.source.evaluate(x.formula, x.inputs) for x in calls[0].deferred]
        if self._first is not None:
            self._check_unchanged(self._placement.gather(self._first.detach()), results[0].detach())
        return results

    def _check_unchanged(self, first: Tensor, second: Tensor) -> None:
        is_half = first.element_size() <= 2 or self._autocast[2]
        apart = (first - second).where(upload(self._kept, first.device)[..., None], 0).float().norm()
        has_changed = bool(apart > (1e-1 if is_half else 1e-3) * first.float().norm())
        if any(self._placement.share("whether the model has changed", has_changed)):
            raise RuntimeError(
                "the logits of padding are computed when they are first read, but the model has changed since its "
                f"call; read them right after it, or {READ_AT_ONCE}"
            )

    def result(self, number: int) -> Tensor:
        return self._results[number]


def offer(model: Any, setup: Any, call: WholeCall, keywords: dict[str, Any]) -> None:
    second = _SecondCall(model, setup, call, keywords)
    for number, x in enumerate(call.deferred):
        x.source.with_padding = partial(second.result, number)
