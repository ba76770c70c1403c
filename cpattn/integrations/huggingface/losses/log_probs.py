"""A measure of each label, such as its log-probability, from deferred logits, a chunk of tokens at a time."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Ints
from cpattn_kernels.merge import accum_dtype
from cpattn_kernels.runtime.uploads import upload

from ..batch.structure import IGNORED
from .deferred import Deferred
from .formula import Formula, Input
from .measures import Measure
from .teacher import OwnLogits

_LOGITS_PER_CHUNK = {"cpu": 2**22, "cuda": 2**28}


class _Head(NamedTuple):
    formula: Formula
    teacher: Formula | None
    names: list[Input]  # the inputs of both
    vocabulary: int
    dtype: torch.dtype
    measure: Measure

    def chunks(self, rows: Tensor) -> list[slice]:
        size = max(_LOGITS_PER_CHUNK.get(rows.device.type, _LOGITS_PER_CHUNK["cuda"]) // self.vocabulary, 1)
        return [slice(start, start + size) for start in range(0, len(rows), size)]

    def at_rows(self, inputs: list[Tensor], rows: Tensor) -> list[Tensor]:
        return [x.flatten(0, 1)[rows] if name.has_tokens else x for name, x in zip(self.names, inputs, strict=True)]

    def measured(self, inputs: list[Tensor], labels: Tensor) -> Tensor:
        values = {name: x[None] if name.has_tokens else x for name, x in zip(self.names, inputs, strict=True)}
        teacher_logits = None if self.teacher is None else self.teacher.evaluate(values)[0]
        return self.measure.of(self.formula.evaluate(values)[0], labels[:, None], teacher_logits)[:, 0]


class _ChunkedLogProbs(torch.autograd.Function):
    """No logits are saved. The weights' gradients are summed over the chunks in fp32."""

    @staticmethod
    def forward(ctx: Any, head: _Head, rows: Tensor, labels: Tensor, logits: Deferred, *inputs: Tensor) -> Tensor:
        """`logits` gets no gradient. It is an input so that the hooks of FSDP on it still run."""
        ctx.head = head
        ctx.save_for_backward(rows, labels, *inputs)
        result = rows.new_empty(len(rows), head.measure.width, dtype=accum_dtype(head.dtype))
        for chunk in head.chunks(rows):
            result[chunk] = head.measured(head.at_rows(list(inputs), rows[chunk]), labels[chunk])
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        head, (rows, labels, *inputs) = ctx.head, ctx.saved_tensors
        totals = {}
        for index, (name, x) in enumerate(zip(head.names, inputs, strict=True)):
            if ctx.needs_input_grad[4 + index]:
                totals[index] = x.new_zeros(x.shape, dtype=x.dtype if name.has_tokens else accum_dtype(x.dtype))
        for chunk in head.chunks(rows) if totals else ():
            leaves = [x.detach() for x in head.at_rows(inputs, rows[chunk])]
            wanted = [leaves[index].requires_grad_() for index in totals]
            with torch.enable_grad():
                result = head.measured(leaves, labels[chunk])
            grads = torch.autograd.grad(result, wanted, grad[chunk], materialize_grads=True)
            for (index, total), each in zip(totals.items(), grads, strict=True):
                if head.names[index].has_tokens:
                    total.flatten(0, 1).index_add_(0, rows[chunk], each)
                else:
                    total += each
        found = (totals[index].to(x.dtype) if index in totals else None for index, x in enumerate(inputs))
        return None, None, None, None, *found


def of_own_tokens(logits: Deferred, labels: Ints, measure: Measure, teacher: OwnLogits | None) -> Tensor:
    """`Measure.of` for each of this rank's labels, or zeros where it is ignored.

    `labels` is `[batch, own tokens]`, or has one more axis for several per token.
    """
    counted = np.flatnonzero(labels != IGNORED)
    table = np.stack([counted, counted // math.prod(labels.shape[2:]), labels.flat[counted]])
    places, rows, tokens = upload(table, logits.device)
    logits.is_bypassed = True
    teacher_formula, teacher_inputs = teacher or (None, {})
    inputs = logits.inputs | teacher_inputs
    head = _Head(logits.formula, teacher_formula, list(inputs), logits.shape[2], logits.dtype, measure)
    found = _ChunkedLogProbs.apply(head, rows, tokens, logits, *inputs.values())
    return found.new_zeros(labels.size, measure.width).index_copy(0, places, found).view(*labels.shape, measure.width)
