"""An accelerator's gathers and backward, as if each group were one process."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .dealing import Shares


class OncePerGroup:
    """Gathers take one rank of each group, since the others repeat it.

    Attributes:
        shares: Of the running batch, if it is short.
        has_weighted: Whether `backward` has applied a weight.
    """

    shares: Shares | None = None
    has_weighted = False
    _is_in_full_training_batch = False

    def __init__(self, accelerator: Any, group_size: int) -> None:
        self._group_size = group_size
        self._is_repeat = accelerator.process_index % group_size > 0
        self._groups = accelerator.num_processes // group_size
        self._gather: Callable[..., Any] = accelerator.gather
        self._gather_for_metrics: Callable[..., Any] = accelerator.gather_for_metrics
        self._backward: Callable[..., Any] = accelerator.backward
        accelerator.gather, accelerator.gather_for_metrics = self.gather, self.gather_for_metrics
        accelerator.backward = self.backward

    @contextmanager
    def in_full_training_batch(self) -> Iterator[None]:
        """It may belong to the step of a short one. Then accelerate cuts every gather to that one's size."""
        self._is_in_full_training_batch = True
        try:
            yield
        finally:
            self._is_in_full_training_batch = False

    def _by_group(self, x: Tensor) -> Tensor:
        """`[groups, rows, ...]`, from every rank's equally shaped `x`."""
        rows = len(x) if x.ndim else 1
        return self._gather(x).unflatten(0, (self._groups, self._group_size, rows))[:, 0]

    def _gathered(self, x: Tensor) -> Tensor:
        if self.shares is None:
            return self._by_group(x).flatten(0, 1)
        x = torch.atleast_1d(x)
        rows = self._by_group(x.new_full((), len(x) if self.shares.own else 0, dtype=torch.int64)).flatten().tolist()
        padded = x.new_zeros(max(rows), *x.shape[1:])
        padded[: len(x)] = x[: len(padded)]
        return torch.cat([part[:count] for part, count in zip(self._by_group(padded), rows, strict=True)])

    def gather(self, tensor: Any) -> Any:
        from accelerate.utils import recursively_apply

        return recursively_apply(self._gathered, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        from accelerate.utils import recursively_apply

        is_one_number = isinstance(input_data, Tensor) and input_data.ndim == 0 and not use_gather_object
        if is_one_number and self._is_in_full_training_batch:  # one process would keep it whole
            return self.gather(input_data)
        try:
            recursively_apply(lambda x: x, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        real = self.shares.own if self.shares is not None and self.shares.is_cut else None
        if use_gather_object:
            input_data = [] if self._is_repeat else input_data if real is None else input_data[:real]
        elif real:  # the loss comes repeated for a full batch
            input_data = recursively_apply(lambda x: x[:real] if x.ndim else x, input_data)
        return self._gather_for_metrics(input_data, use_gather_object=use_gather_object)

    def backward(self, loss: Tensor, **keywords: Any) -> None:
        self.has_weighted = True
        self._backward(loss if self.shares is None else loss * self.shares.weight, **keywords)
