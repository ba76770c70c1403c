"""One batch of every rank, in as many passes as the limit on tokens needs.

Every pass calls the model on the same batch, but only that pass's samples go through the backbone. The others get
the results of earlier passes, or zeros, as constants:

    pass 0     loss(a, 0, 0)     gives the gradient through a
    pass 1     loss(a, b, 0)     that through b
    pass 2     loss(a, b, c)     that through c, and the loss and the metrics of the whole batch

This needs no weights, whatever the loss is divided by. It is exact if every pass makes the same calls, if a sample's
gradient does not depend on the other samples' results, and if no weight is used after the results are gathered. All
three are checked.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....distributed import exchange
from ....utils import torch_state
from ..batch.pieces import Pieces, from_first_to_last
from ..batch.prompts import Prompts
from ..batch.structure import Structure
from .exchanged import Exchanged
from .job import Job

_THREAD = threading.local()
_CURE = "raise max_tokens_per_rank, or leave it out"


@dataclass
class _Result:
    """A tensor that every pass gathers. Each is `[batch, seq, ...]`, and holds where `is_known`."""

    values: Tensor
    is_known: Tensor
    gradient: Tensor | None = None  # that each token had in its own pass
    is_consistent: Tensor | None = None  # whether the last pass has given the same


def _are_alike(first: list[Tensor], second: list[Tensor]) -> bool:
    if [(x.shape, x.dtype) for x in first] != [(x.shape, x.dtype) for x in second]:
        return False
    pairs = zip(first, second, strict=True)
    return all(torch.allclose(x, y, equal_nan=True) if x.is_floating_point() else torch.equal(x, y) for x, y in pairs)


class Passes:
    """The state of one batch's passes. Without `can_repeat`, a batch that needs several is refused.

    Attributes:
        following: This rank's next batch, if it is known. It is planned while this one runs.
        count: How many passes the calls so far need.
        divides_by_step: Whether the model's own loss has divided by the labels of the whole step.
        outputs: Those of the models' calls in this pass.
        answers: While there are any, a call of a model runs nothing, and returns the first of them.
    """

    def __init__(self, job: Job, following: Any = None, *, can_repeat: bool = True) -> None:
        self.following = following
        self.count = 1
        self.divides_by_step = False
        self.outputs: list[Any] = []
        self.answers: list[Any] = []
        self._job = job
        self.can_repeat = can_repeat
        self._inputs: list[list[Tensor]] = []  # of the first pass's calls
        self._has_same_inputs = True
        self._number = 0
        self._results: list[_Result] = []
        self._gathered = 0  # in this pass
        self._before_call = 0, 1  # `_gathered` and `count`
        self._ends: set[Any] = set()  # autograd's nodes for this pass's results

    @property
    def may_split(self) -> bool:
        return self._job.limit is not None

    @property
    def is_last(self) -> bool:
        return self._number + 1 == self.count

    def advance(self) -> None:
        self._number += 1
        self._gathered, self._before_call = 0, (0, self.count)
        self.outputs.clear()
        self._ends.clear()

    def _following_pieces(self, drops_padding: bool, shares_prompts: bool) -> Pieces | None:
        """As far as its batch tells, before the trainer has made a call of it."""
        batch, self.following = self.following, None
        try:
            names = ("input_ids", "completion_mask") * shares_prompts
            others = [batch[name] for name in names if name in batch] if isinstance(batch, Mapping) else None
            structure = None if others is None else Structure(batch, is_whole=True, others=others)
        except ValueError:
            return None
        if structure is None:
            return None
        kept = from_first_to_last(structure.real) if drops_padding else np.ones_like(structure.real)
        pieces = Pieces.of(structure, kept)
        if not shares_prompts or batch.get("completion_mask") is None:
            return pieces
        predicts = np.pad(structure.on_host.of(batch["completion_mask"])[:, 1:] > 0, ((0, 0), (0, 1)))
        return Prompts([batch["input_ids"]], [b""] * len(kept), False).marked(pieces, structure, predicts)

    def place(self, pieces: Pieces, device: torch.device, is_causal: bool, drops_padding: bool) -> Exchanged:
        job = self._job
        following_pieces = self._following_pieces(drops_padding, bool(pieces.prompt_lengths.any()))
        shared = exchange.share(job.cp, "their samples", (pieces, following_pieces), device)
        batches, following = map(list, zip(*shared, strict=True))
        deal = job.deal(batches, is_causal, device)
        if deal.passes > 1 and not self.can_repeat:
            raise NotImplementedError(
                "the batch needs several passes, but your training_step calls the model itself, and cpattn cannot run "
                f"that again; move the call into compute_loss, or {_CURE}"
            )
        self.count = max(self.count, deal.passes)
        placement = Exchanged(job, batches, deal, self._number, device, self._complete)
        if all(each is not None for each in following):
            job.deal_ahead(following, is_causal, device)
        return placement

    def _complete(self, gathered: Tensor, is_new: Tensor) -> Tensor:
        is_new = is_new.view(*is_new.shape, *[1] * (gathered.ndim - 2))
        if self._number == 0:
            self._results.append(_Result(gathered.detach(), torch.zeros_like(is_new)))
        if self._gathered >= len(self._results) or self._results[self._gathered].values.shape != gathered.shape:
            raise RuntimeError(f"the step's passes read different results of the model; {_CURE}")
        result = self._results[self._gathered]
        self._gathered += 1
        completed = gathered.where(is_new, result.values)
        result.values = gathered.detach() if self._number == 0 else completed.detach().clone()
        result.is_known = result.is_known | is_new
        if completed.requires_grad:
            self._ends.add(completed.grad_fn)
            completed.register_hook(partial(self._note_gradient, result, is_new))
        return completed

    def _note_gradient(self, result: _Result, is_new: Tensor, gradient: Tensor | None) -> None:
        if gradient is None or self.count == 1:
            return
        result.gradient = gradient.where(is_new, 0 if result.gradient is None else result.gradient)
        latest = gradient.where(result.is_known, 0).float()
        tolerance = 2e-2 if gradient.element_size() <= 2 else 1e-3
        result.is_consistent = ~((latest - result.gradient).norm() > tolerance * latest.norm())

    def forget_call(self) -> None:
        """The model's call is run again, with more of its padding."""
        self._gathered, self.count = self._before_call
        if self._number == 0:
            del self._results[self._gathered :]

    def close_call(self, inputs: list[Tensor], outputs: Mapping[str, Any]) -> None:
        if not self.may_split:
            return
        self._before_call = self._gathered, self.count
        call = len(self.outputs)
        self.outputs.append(outputs)
        if self._number == 0:
            self._inputs.append([x.detach() for x in inputs])
        else:
            self._has_same_inputs &= call < len(self._inputs) and _are_alike(inputs, self._inputs[call])
        self.check_weights(x for x in map(outputs.get, ("loss", "logits")) if type(x) is Tensor)

    def check_weights(self, results: Iterable[Tensor]) -> None:
        """A weight that these reach past the gathered results would get its gradient in every pass."""
        waiting = [x.grad_fn for x in results] if self.count > 1 else []
        seen = {None, *self._ends}
        while waiting:
            node: Any = waiting.pop()
            if node in seen or torch_state.is_ddp_marker(node):  # `close_call` has checked what lies behind that
                continue
            if isinstance(getattr(node, "variable", None), torch.nn.Parameter):
                raise NotImplementedError(
                    "the step needs several passes, but its loss uses a weight on more than one token at a time, as "
                    f"a pooler or a penalty on the weights does; {_CURE}"
                )
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]

    def close(self, device: torch.device) -> None:
        """After the last pass's backward. All ranks must call it."""
        results, self._results, self.outputs = self._results, [], []
        self._ends.clear()
        if self.count == 1:
            return
        is_consistent = all(bool(each.is_consistent) for each in results if each.is_consistent is not None)
        shared = exchange.share(self._job.cp, "their passes' checks", (self._has_same_inputs, is_consistent), device)
        if not all(has_same_inputs for has_same_inputs, _ in shared):
            raise NotImplementedError(
                "the step needs several passes, but they give the model different inputs: random ones, or ones made "
                f"from its results. Make the inputs in the collator, or {_CURE}"
            )
        if not all(is_consistent for _, is_consistent in shared):
            raise NotImplementedError(
                "the step needs several passes, but its loss is no sum over the samples: it compares them, balances "
                f"experts, or draws random numbers; {_CURE}"
            )


def current_passes() -> Passes | None:
    return getattr(_THREAD, "passes", None)


@contextmanager
def opened(passes: Passes | None) -> Iterator[None]:
    outer = current_passes()
    _THREAD.passes = passes
    try:
        yield
    finally:
        _THREAD.passes = outer
