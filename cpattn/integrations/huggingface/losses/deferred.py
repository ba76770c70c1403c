"""A tensor of the whole batch that is computed only if some code needs its values.

The backbone returns its hidden states as such a tensor, and the model's own head runs on it:

    hidden states --norm, dropout, ...--> at once, on this rank's tokens
                  --output layer, scale, softcap, ...--> recorded as a formula, with the weights that it was given
                  --the standard loss--> the formula, on a few of this rank's tokens at a time
                  --anything else--> the formula, on all ranks' gathered tokens

So nothing is assumed about the head. An operation that is not known to treat each token alone gets the whole tensor.
If the backbone has dropped the padding, it then runs again for that.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ....utils import torch_state
from .. import zero
from ..layers import noise
from . import formula
from .formula import Formula, Input, Operation, Origin
from .source import READ_AT_ONCE, Source

# What a tensor tells without its values.
_DESCRIPTIONS = """
    shape size dim ndim numel __len__ dtype element_size is_floating_point is_complex device is_cuda is_cpu is_meta
    layout is_sparse is_nested stride is_contiguous requires_grad grad_fn is_leaf _base _version __hash__
"""
_DESCRIPTION_NAMES = frozenset(_DESCRIPTIONS.split())
_PLAIN = Tensor, nn.Parameter
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Deferred(Tensor):
    """Its values are `formula` of `inputs`, whose tokens are this rank's."""

    source: Source
    formula: Formula
    inputs: dict[Input, Tensor]
    writes: list[int]  # to each input, when the tensor was made
    node: Any  # the `grad_fn` that `formula` stands for
    whole: Tensor | None = None
    detached_from: Deferred | None = None  # whose memory it shares
    cloned_from: Deferred | None = None  # without gradients, as DDP clones a model's results
    is_bypassed = False  # whether a gradient goes to `inputs` without passing through this tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _apply(function, tuple(args), kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only C++ comes here, such as a backward pass that has saved the tensor."""
        arguments, keywords = torch_state.map_tensors(Deferred, _values, (args, kwargs or {}))
        return function(*arguments, **keywords)


def _blank(source: Source, of: Formula, inputs: dict[Input, Tensor], sample: Tensor) -> Deferred:
    x = torch_state.without_storage(Deferred, (*source.leading, sample.shape[-1]), like=sample)
    x.source, x.formula, x.inputs = source, of, inputs
    x.writes = _count_writes(inputs)
    return x


def _count_writes(inputs: Mapping[Input, Tensor]) -> list[int]:
    return [0 if x.is_inference() else torch_state.count_writes(x) for x in inputs.values()]


def _checksum(weight: Tensor) -> Tensor:
    """For writes that PyTorch does not count: those through `.data`, and those of fused optimizers.

    The sum of a row's bits shows the smallest change. That of its values shows a factor, which the other may miss.
    """
    weight, integers = weight.detach(), _INTEGERS[weight.element_size()]
    return torch.stack([x.sum(-1, dtype=x.dtype).view(integers) for x in (weight, weight.view(integers))])


def _has_changed(x: Deferred) -> bool:
    marked = ((each.checksum, weight) for each, weight in x.inputs.items() if each.checksum is not None)
    return _count_writes(x.inputs) != x.writes or not all(torch.equal(old, _checksum(new)) for old, new in marked)


class _InGraph(torch.autograd.Function):
    """Gives a deferred tensor its place in the graph, for the gradient of code that gets the whole tensor."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Deferred], *tensors: Tensor) -> Deferred:
        """`tensors` are its inputs, and then the deferred tensors that it came from, whose hooks must still run."""
        x = make()
        ctx.source, ctx.formula, ctx.names, ctx.count = x.source, x.formula, list(x.inputs), len(tensors)
        ctx.save_for_backward(*x.inputs.values())
        ctx.set_materialize_grads(False)
        return x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None] * ctx.count
        if grad is not None:
            wanted = [index for index in range(len(ctx.names)) if ctx.needs_input_grad[1 + index]]
            leaves = [x.detach().requires_grad_(index in wanted) for index, x in enumerate(ctx.saved_tensors)]
            with torch.enable_grad():
                whole = ctx.source.evaluate(ctx.formula, dict(zip(ctx.names, leaves, strict=True)))
            found = torch.autograd.grad(whole, [leaves[index] for index in wanted], grad, allow_unused=True)
            for index, each in zip(wanted, found, strict=True):
                grads[index] = each
        return None, *grads


class _Filled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Deferred) -> Tensor:
        return _values(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _values(x: Deferred) -> Tensor:
    if x.whole is not None:
        return x.whole.detach()
    if x.detached_from is not None:
        return _whole(x.detached_from).detach()
    if _has_changed(x):
        raise RuntimeError(
            "the logits are computed when they are first read, but a weight has since been changed in place; "
            f"read them before the optimizer's step, or {READ_AT_ONCE}"
        )
    x.source.was_gathered = True
    with torch.no_grad():
        return x.source.evaluate(x.formula, x.inputs)


def _at_kept_tokens(x: Deferred) -> Tensor:
    return x.source.completed(_Filled.apply(x))


def _is_marked(x: Deferred) -> bool:
    """Whether it has come out of an identity by which FSDP2 or ZeRO follows the backward pass."""
    return torch_state.is_fsdp_marker(x.grad_fn) or (zero.is_marker(x.grad_fn) and x.detached_from is None)


def _with_padding(x: Deferred) -> Tensor:
    """The padding's gradient goes straight to the formula's inputs, past the `grad_fn` of `x`."""
    original = x
    if torch_state.is_ddp_marker(x.grad_fn) and x.cloned_from is not None:
        original = x.cloned_from
    is_direct = original.grad_fn is original.node or _is_marked(original)
    is_direct |= torch_state.is_ddp_marker(original.grad_fn) and original.node is not None
    return x.source.padded(_at_kept_tokens(x), original.formula, original.inputs, is_direct)


def _whole(x: Deferred) -> Tensor:
    """From here on this plain tensor stands for `x`, also when it is changed in place."""
    if x.whole is None:
        with torch.inference_mode(False), torch.enable_grad():  # a later reader may want the gradient
            x.whole = _with_padding(x) if x.detached_from is None else _Filled.apply(x)
    return x.whole


def _made(
    source: Source, of: Formula, inputs: dict[Input, Tensor], sample: Tensor, parents: list[Deferred]
) -> Deferred:
    has_gradient = any(x.requires_grad for x in inputs.values())
    x = _InGraph.apply(lambda: _blank(source, of, inputs, sample), *inputs.values(), *parents * has_gradient)
    x.node = x.grad_fn
    return x


def of_own_part(
    own: Tensor, source: Source, parents: Sequence[Deferred] = (), origin: Origin | None = None
) -> Deferred:
    name = Input(has_tokens=True, origin=origin)
    return _made(source, name, {name: own}, own, list(parents))


def may_bypass(x: Any) -> bool:
    """Whether `x` is deferred, and its formula still tells both its values and its gradient."""
    if not isinstance(x, Deferred) or x.whole is not None or _count_writes(x.inputs) != x.writes:
        return False
    if x.detached_from is not None and not may_bypass(x.detached_from):
        return False
    if _is_marked(x):
        x.grad_fn.set_materialize_grads(False)  # type: ignore[union-attr]  # or it would make zeros for all tokens
        return True
    return x.grad_fn is x.node


def own_part(x: Deferred) -> Tensor:
    """For a tensor that `may_bypass` allows."""
    x.is_bypassed = True
    return x.formula.evaluate(x.inputs)


def _record(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Deferred | None:
    """`None` if the result must be computed from the whole tensors."""
    parents = [x for x in (*arguments, *keywords.values()) if isinstance(x, Deferred)]
    if not parents or not all(x.source is parents[0].source and may_bypass(x) and x.ndim == 3 for x in parents):
        return None
    if not formula.treats_tokens_alone(function, arguments, keywords, lambda x: isinstance(x, Deferred)):
        return None
    source, inputs, shared = parents[0].source, {}, []

    def as_formula(x: Any) -> Any:
        if isinstance(x, Deferred):
            inputs.update(x.inputs)
            return x.formula
        if isinstance(x, Tensor):
            may_change = type(x) in _PLAIN and not source.copies_weights
            shared.append(Input(has_tokens=False, checksum=_checksum(x) if may_change else None))
            inputs[shared[-1]] = x
            return shared[-1]
        return x

    recorded = [as_formula(x) for x in arguments], {name: as_formula(x) for name, x in keywords.items()}
    operation = Operation(function, *recorded, parents[0].device.type)
    if any(type(inputs[each]) not in _PLAIN for each in shared):
        return None
    with torch.no_grad():
        sample = formula.evaluate(operation, inputs, lambda x: x[:, :0])
    is_narrow = sample.shape[2] <= source.width and all(isinstance(x.formula, Input) for x in parents)
    if sample.device != parents[0].device or (function is functional.dropout and not is_narrow):
        return None
    for x in parents:
        x.is_bypassed = True
    if is_narrow:
        with noise.own_draws(source.placement.sharding, sample.device):
            own = operation.evaluate(inputs)
        if not source.placement.drops_padding:
            return of_own_part(own, source, parents)
    if source.copies_weights:
        inputs |= {each: inputs[each].clone() for each in shared}
    if is_narrow:
        return of_own_part(own, source, parents, Origin(operation, inputs))
    if not torch.is_grad_enabled():
        return _made(source, *formula.detached(operation, inputs), sample, parents)
    return _made(source, operation, inputs, sample, parents)


def _changes_nothing(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether PyTorch would return the first argument itself, or a view of all of it."""
    x = arguments[0]
    if function is Tensor.__getitem__:
        index = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
        slices = [each for each in index if each is not ...]
        is_full = (isinstance(each, slice) and each in (slice(None), slice(0, None)) for each in slices)
        return len(slices) <= x.ndim and all(is_full)
    others = *arguments[1:], *keywords.values()
    if not formula.is_cast(function) or any(isinstance(each, Deferred) for each in others):
        return False
    sample = torch.empty(0, dtype=x.dtype, device=x.device)
    return function(sample, *arguments[1:], **keywords) is sample


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name  # the getter of a property


def _only_awaits_backward(hook: Any) -> bool:
    return torch_state.is_fsdp_hook(hook) or zero.is_from_deepspeed(hook)


def _passes_through(name: str, arguments: tuple[Any, ...]) -> bool:
    if torch.is_grad_enabled():
        return False
    if name == "detach":
        return arguments[0].detached_from is None and zero.is_called_by_marker()
    return name == "view_as" and arguments[1] is arguments[0]


def _refuse_marker_after_write(x: Deferred) -> None:
    """The marker would hand its gradient to `x`, past the operation that has changed `x.whole`."""
    is_changed = x.whole is not None and x.whole.requires_grad and torch_state.count_writes(x.whole) > 0
    if is_changed and zero.is_called_by_marker():
        raise NotImplementedError(
            "the model or a hook changes its logits or last hidden states in place, which ZeRO-3's backward pass "
            f"would miss; make a new tensor there, use stage 2, or {READ_AT_ONCE}"
        )


@torch_state.untraced
def _apply(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    name, first = _name_of(function), arguments[0] if arguments else None
    if isinstance(first, Deferred) and name == "detach":
        _refuse_marker_after_write(first)
    if isinstance(first, Deferred) and first.whole is None:
        if name in _DESCRIPTION_NAMES or (name == "register_hook" and _only_awaits_backward(arguments[1])):
            with torch_state.as_plain_tensors():
                return function(*arguments, **keywords)
        if name in ("__repr__", "__format__"):  # one rank may print alone, so this must not gather
            return f"<{first.dtype} tensor of {tuple(first.shape)}, which is computed when all ranks read it>"
        if name in ("register_hook", "retain_grad") and first.is_bypassed:
            raise RuntimeError(
                f"{name} would miss a gradient that goes straight to the tensor's inputs; {READ_AT_ONCE}"
            )
        if _passes_through(name, arguments):
            # An autograd.Function has returned its input, and is about to give this twin a `grad_fn` of its own.
            twin = _blank(first.source, first.formula, first.inputs, first)
            twin.writes, twin.node = first.writes, first.node
            if may_bypass(first):
                return twin
        elif name == "detach" and may_bypass(first):
            twin = _made(first.source, *formula.detached(first.formula, first.inputs), first, [])
            twin.detached_from = first
            return twin
        elif _changes_nothing(function, arguments, keywords):
            return first
        elif name == "__getitem__" and first.detached_from is None and first.source.spares_padding(arguments[1]):
            return _at_kept_tokens(first)[arguments[1]]

    if (result := _record(function, arguments, keywords)) is not None:
        if name == "clone" and not torch.is_grad_enabled():
            result.cloned_from = first
        return result
    arguments, keywords = torch_state.map_tensors(Deferred, _whole, (arguments, keywords))
    return function(*arguments, **keywords)
