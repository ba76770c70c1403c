"""How PyTorch sees attention: as one `torch.library` operator each for forward and backward.

Mask and layouts enter as CPU tensors of their content, and the ranks by their groups' names. So
`torch.compile` compiles once for any packing, and selective checkpointing can keep the result.

An operator costs more host time than a small attention call. So where nothing is looking at operators,
the same two functions run under a plain `autograd.Function`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cpattn_kernels.kernel import Queries
from cpattn_kernels.merge import accum_dtype

from ..distributed.group_spec import INPUT_ERRORS, GroupSpec
from ..utils import checks, torch_state
from ..utils.registration import host_operator
from . import execute
from .call import SCHEMA, Call, Inputs, schema_of
from .execute import Gradients, Results
from .setup import setup_of, with_current_determinism


class _FromForward(NamedTuple):
    """What the backward operator takes before the call itself."""

    out: Tensor
    lse: Tensor
    amaxes: Tensor | None
    number: Tensor | None
    dout: Tensor
    dlse: Tensor | None


# What `keep_exchanged` keeps has shapes that a compiler cannot know. So it lives as long as the call's `number` does.
_EXCHANGED = WeakIdKeyDictionary()


def _returning(record: Any) -> str:
    return f"({', '.join(['Tensor'] * len(record._fields))})"


def _as_tensors(record: Results | Gradients, like: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return `None`, and must keep to the strides that its fake gives."""
    return tuple(like.new_empty(0) if x is None else x.contiguous() for x in record)


def _split_backward_arguments(arguments: Sequence[Any]) -> tuple[_FromForward, Call]:
    count = len(_FromForward._fields)
    return _FromForward(*arguments[:count]), Call.unflatten(arguments[count:])


@host_operator("attention", schema=f"({SCHEMA}) -> {_returning(Results)}")
def forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = Call.unflatten(arguments)
    group_spec = call.encodings.group_spec
    exchanged: list[Tensor] = []
    try:
        results = execute.forward(call, setup_of(call), exchanged)
    except INPUT_ERRORS as error:  # in a compiled program, no handler of ours lies further out
        if group_spec is not None:
            GroupSpec.decode(group_spec).note_refusal(error)
        raise
    if group_spec is not None and results.number is None:  # a lone rank, which the fake cannot tell from several
        results = results._replace(number=torch.zeros(1, dtype=torch.int64, device="cpu"))
    if exchanged and results.number is not None:
        _EXCHANGED[results.number.untyped_storage()] = exchanged
    return _as_tensors(results, results.lse)


@forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, encodings, options = Call.unflatten(arguments)
    batch, rows, heads, _ = inputs.q.shape
    lse = inputs.q.new_empty(batch, rows, heads, 1, dtype=accum_dtype(inputs.q.dtype))
    results = Results(
        out=inputs.q.new_empty(batch, rows, heads, inputs.expanded_v_shape()[3]),
        lse=lse,
        max_logit=lse.new_empty(heads) if options.return_max_logit else None,
        amaxes=lse.new_empty(2, 4) if options.fp8 else None,
        number=None if encodings.group_spec is None else lse.new_empty(1, dtype=torch.int64, device="cpu"),
    )
    return _as_tensors(results, lse)


@host_operator(
    "attention_backward",
    schema=f"({schema_of(_FromForward)}, {SCHEMA}) -> {_returning(Gradients)}",
)
def backward(*arguments: Any) -> tuple[Tensor, ...]:
    given, call = _split_backward_arguments(arguments)
    queries = Queries(call.inputs.q, given.out, given.lse, given.dout, given.dlse)
    exchanged = [] if given.number is None else _EXCHANGED.pop(given.number.untyped_storage(), [])
    grads = execute.backward(call, setup_of(call), queries, given.amaxes, given.number, exchanged)
    return _as_tensors(grads, given.out)


@backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    given, (inputs, _, options) = _split_backward_arguments(arguments)
    bias, up = inputs.bias if options.bias_grad else None, inputs.up if options.up_grad else None
    wanted = inputs.q, inputs.k, inputs.v, inputs.sinks, bias, up
    return tuple(given.out.new_empty(0) if x is None else x.new_empty(x.shape) for x in wanted)


def _save(ctx: Any, call: Call, results: Results, exchanged: Sequence[Tensor] = ()) -> None:
    ctx.save_for_backward(results.out, results.lse, results.amaxes, *call.inputs, *exchanged)
    # Kept off the saved tensors, these are neither moved by an offloading hook nor replaced by a recomputation.
    ctx.encodings, ctx.options = call.encodings, call.options
    ctx.number = None if call.encodings.group_spec is None else results.number


def _restore(ctx: Any, dout: Tensor, dlse: Tensor | None) -> tuple[_FromForward, Call, list[Tensor]]:
    checks.plain_autograd("attention's backward", (dout, dlse))
    out, lse, amaxes, *others = ctx.saved_tensors
    inputs, exchanged = others[: len(Inputs._fields)], others[len(Inputs._fields) :]
    # Ranks must agree on whether `dlse` travels, so that follows `return_lse` and not what a loss used.
    given = _FromForward(out, lse, amaxes, ctx.number, dout, dlse if ctx.options.return_lse else None)
    return given, Call(Inputs(*inputs), ctx.encodings, ctx.options), exchanged


def _gradients_from_operator(given: _FromForward, call: Call) -> Gradients:
    encodings = call.encodings.without_checksums()  # forward has compared them
    grads = Gradients(*backward(*given, *call._replace(encodings=encodings).flatten()))
    return grads._replace(
        sinks=None if call.inputs.sinks is None else grads.sinks,
        bias=grads.bias if call.options.bias_grad else None,
        up=grads.up if call.options.up_grad else None,
    )


def _set_up_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    results = Results(*output)
    _save(ctx, Call.unflatten(inputs), results)
    ctx.mark_non_differentiable(results.max_logit, results.amaxes)


def _differentiate_operator(ctx: Any, dout: Tensor, dlse: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    given, call, _exchanged = _restore(ctx, dout, dlse)
    grads = _gradients_from_operator(given, call)
    return *grads, *(None for _ in call.flatten()[len(grads) :])


forward.register_autograd(_differentiate_operator, setup_context=_set_up_operator)


class _Eager(torch.autograd.Function):
    """It returns `out` alone if nothing else is wanted, since each output costs host time."""

    @staticmethod
    def forward(ctx: Any, call: Call, *differentiable: Tensor | None) -> Tensor | tuple[Tensor | None, ...]:
        ctx.setup = setup_of(call)
        exchanged: list[Tensor] = []
        results, options = execute.forward(call, ctx.setup, exchanged), call.options
        _save(ctx, call, results, exchanged)
        if not (options.return_lse or options.return_max_logit or options.fp8):
            return results.out
        ctx.mark_non_differentiable(*(x for x in (results.max_logit, results.amaxes) if x is not None))
        # Autograd would make a gradient of zeros for an `lse` that nobody wants.
        return results.out, results.lse if options.return_lse else None, results.max_logit, results.amaxes

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor | None = None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        given, call, exchanged = _restore(ctx, dout, dlse)
        # With gradients enabled, the operator is what refuses a second derivative.
        if torch.is_grad_enabled() or torch_state.observes_operators((dout, dlse)):
            return None, *_gradients_from_operator(given, call)
        queries = Queries(call.inputs.q, given.out, given.lse, dout, given.dlse)
        setup = with_current_determinism(ctx.setup)
        return None, *execute.backward(call, setup, queries, given.amaxes, given.number, exchanged)


_apply_eagerly = torch_state.direct_apply(_Eager)


def attend(call: Call) -> Results:
    """Differentiable attention. Only the results that the options ask for mean anything."""
    inputs = call.inputs
    checks.plain_autograd("attention", inputs)
    if torch_state.observes_operators(inputs):
        return Results(*forward(*call.flatten()))
    results = _apply_eagerly(call, inputs.q, inputs.k, inputs.v, inputs.sinks, inputs.bias, inputs.up)
    return Results(*results) if type(results) is tuple else Results(results)
