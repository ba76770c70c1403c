"""Backward recomputes under the scope of the forward pass, whenever and on whichever thread it runs.

Every package's activation checkpointing runs a model's code again in one of two places: in the backward of an
`autograd.Function`, or in the hook that unpacks a saved tensor. So each of those remembers the scope in which it was
made. It thereby also keeps the scope alive, and with it the stand-ins.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import saved_tensors_hooks

from ..utils import torch_state
from .scope import Scope, current, make_current, within


def _in_force() -> Scope | None:
    """A graph that was traced in a scope has no further need of it."""
    scope = current()
    return None if scope is None or torch_state.is_replaying_a_trace() else scope


def _before_node(scope: Scope, gradients: Any) -> None:
    """Autograd puts the thread's modes back after each node, also after an error."""
    make_current(scope)


def _apply(own: Callable[..., Any]) -> Callable[..., Any]:
    @torch_state.unguarded
    def apply(*arguments: Any, **keywords: Any) -> Any:
        results = own(*arguments, **keywords)
        _remember_scope(results if isinstance(results, tuple) else (results,))
        return results

    return apply


@torch_state.untraced
def _remember_scope(results: tuple[Any, ...]) -> None:
    if (scope := _in_force()) is None:
        return
    nodes = (x.grad_fn for x in results if isinstance(x, Tensor))
    node: Any = next((node for node in nodes if isinstance(node, FunctionCtx)), None)
    if node is not None:
        node.register_prehook(partial(_before_node, scope))


@torch_state.unguarded
def _unpack(scope: Scope | None, unpack: Callable[[Any], Tensor], packed: Any) -> Tensor:
    with within(scope):
        return unpack(packed)


def _enter_hooks(own: Callable[..., None]) -> Callable[..., None]:
    @torch_state.untraced
    def enter(hooks: saved_tensors_hooks) -> None:
        scope = _in_force()
        own(hooks if scope is None else _in_scope(scope, hooks.pack_hook, hooks.unpack_hook))

    return enter


def _in_scope(scope: Scope | None, pack: Callable[..., Any], unpack: Callable[..., Any]) -> saved_tensors_hooks:
    return saved_tensors_hooks(pack, partial(_unpack, scope, unpack))


def outer_hooks_kept_outside() -> AbstractContextManager[None]:
    """For a scope that opens inside a checkpointed function. That function began without it, and so must again."""
    outer = torch_state.saved_tensors_hooks()
    return nullcontext() if outer is None or current() is not None else _in_scope(None, *outer)


STAND_INS = {
    "torch.autograd.function": {"Function.apply": _apply},
    "torch.autograd.graph": {"saved_tensors_hooks.__enter__": _enter_hooks},
}
