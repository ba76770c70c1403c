"""What only PyTorch's private interfaces tell or do."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

T = TypeVar("T", bound=Tensor)
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
# For planning on the host: `torch.compile` breaks its graph there. `torch.compiler.disable` would import the compiler.
untraced = torch._disable_dynamo
# For a wrapper that `torch.compile` should pass over, while it still compiles what the wrapper calls.
unguarded = torch._disable_dynamo(recursive=False)

as_plain_tensors = torch._C.DisableTorchFunctionSubclass


def without_storage(kind: type[T], shape: tuple[int, ...], like: Tensor) -> T:
    return Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def map_tensors(kind: type[T], function: Callable[[T], Tensor], nested: Any) -> Any:
    return _pytree.tree_map_only(kind, function, nested)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks)


def forward_pre_hooks(module: torch.nn.Module) -> Iterable[Any]:
    return module._forward_pre_hooks.values()


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """All that a call of it runs, each way."""
    kinds = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for hooks in kinds for hook in hooks.values()]


def is_ddp_marker(node: Any) -> bool:
    """Whether `node` is the identity that DDP puts on all of a model's results together."""
    return type(node).__name__ == "_DDPSinkBackward"


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def is_fsdp_hook(hook: Any) -> bool:
    """FSDP hooks a module's results only to learn when its backward pass begins."""
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp.")


def is_fsdp_marker(node: Any) -> bool:
    """Whether `node` is the identity on a module's inputs, by which FSDP2 learns when its backward pass ends."""
    return type(node).__name__ == "RegisterPostBackwardFunctionBackward"


def mark_length_dynamic(x: Tensor) -> None:
    torch._dynamo.maybe_mark_dynamic(x, 0)


def count_writes(x: Tensor) -> int:
    return x._version


def backward_pass() -> int:
    """A number for the backward pass that is running, or -1."""
    return -1 if torch.compiler.is_compiling() else torch._C._current_graph_task_id()


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which a thread makes them."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


@contextmanager
def with_autograd() -> Iterator[None]:
    """Inside an operator PyTorch has switched autograd off altogether, whatever the grad mode."""
    keys, excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    is_off = torch.is_inference_mode_enabled()
    with excluded(keys.AutogradFunctionality, is_off), excluded(keys.ADInplaceOrView, False):
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Products of fp32 matrices keep their precision, whatever the process has chosen."""
    settings: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    lowered = {each: each.fp32_precision for each in settings if each.fp32_precision not in ("ieee", "none")}
    for each in lowered:
        each.fp32_precision = "ieee"
    try:
        yield
    finally:
        for each, precision in lowered.items():
            each.fp32_precision = precision


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def may_be_transformed() -> bool:
    """Whether forward-mode differentiation or a transform of `torch.func` is active."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def may_have_tangent(x: Tensor) -> bool:
    if forward_ad._current_level < 0:
        return False
    # A transform's wrapper may hide the tangent of an outer level.
    is_hidden = torch.compiler.is_compiling() or _functorch.is_functorch_wrapped_tensor(x)
    return is_hidden or forward_ad.unpack_dual(x).tangent is not None


def is_tracked_by_functorch(x: Tensor) -> bool:
    """Whether `torch.func.grad` or its kin want a gradient through `x`."""
    while not torch.compiler.is_compiling() and _functorch.is_functorch_wrapped_tensor(x):
        if _functorch.is_gradtrackingtensor(x) and x.requires_grad:
            return True
        x = _functorch.get_unwrapped(x)
    return False


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the wrapper that serves `torch.func`, for where `observes_operators` is false."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def observes_operators(tensors: Iterable[Tensor | None]) -> bool:
    """Whether a compiler, a tracer, a dispatch mode or a tensor subclass would see an operator on these tensors."""
    if torch.compiler.is_compiling():
        return True
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return True
    if torch._C._get_tracing_state() is not None:
        return True
    for x in tensors:  # noqa: SIM110 (a generator would cost more than the test)
        if x is not None and (type(x) not in _PLAIN_TENSORS or x.is_meta):
            return True
    return False


def function_modes() -> list[Any]:
    """This thread's stack of `TorchFunctionMode`s, the outermost first."""
    return torch.overrides._get_current_function_mode_stack()


def set_function_modes(modes: list[Any]) -> None:
    """In a checkpoint that it traces, the compiler refuses side effects. So the caller must undo this one there."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(_set_function_modes, modes)
    else:
        _set_function_modes(modes)


def _set_function_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def is_higher_order(function: Any) -> bool:
    """Whether it is an operator that takes functions."""
    return isinstance(function, torch._ops.HigherOrderOperator)


def is_traced_checkpoint(operator: Any) -> bool:
    """Whether it is what `torch.compile` makes of `checkpoint`."""
    return operator is torch.ops.higher_order.tag_activation_checkpoint


def is_replaying_a_trace() -> bool:
    """Whether a graph of `torch.compile` is making the call as it was traced, as under `backend="eager"`."""
    frame = None if torch.compiler.is_compiling() else inspect.currentframe()
    while frame is not None and not frame.f_code.co_filename.startswith("<eval_with_key>"):
        frame = frame.f_back
    return frame is not None and hasattr(frame.f_locals.get("self"), "compile_subgraph_reason")


def saved_tensors_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost pair that is in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def compile_only_with_caller(code: CodeType) -> None:
    """`torch.compile` still traces through this code, but makes no graph that begins in it."""
    torch._dynamo.eval_frame.skip_code(code)


def break_graph(reason: str) -> None:
    """Under `fullgraph=True`, the error then gives this reason."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=reason)


def is_fast_path_enabled() -> bool:
    """What `torch.backends.mha.get_fastpath_enabled` reads. The compiler would not trace a copy of that function."""
    return torch.backends.mha._is_fastpath_enabled


def leaves_of(nested: Any) -> list[Any]:
    return _pytree.tree_leaves(nested)


def unobserved() -> AbstractContextManager[Any]:
    """No dispatch mode, such as that of selective checkpointing, sees the operators in this block."""
    return _python_dispatch._disable_current_modes()
