"""`Scope`: the sharding and the mask that `context_parallel` has put in force, and attention under them.

A scope lies on torch's stack of function modes. So each thread has its own, `torch.compile` guards on it, and
`backward()` takes it off.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..distributed.group_spec import INPUT_ERRORS
from ..distributed.sharding import Sharding, note_refusal, state_of
from ..ops import operators
from ..ops.prepare import place, prepare
from ..sequence.geometry import has_documents
from ..sequence.mask import Mask
from ..utils import checks, torch_state
from . import masks
from .masks import CallMask

# It gets the scope and then the arguments of another package's function, and returns what that function would.
Translation = Callable[..., Any]
LEAVE_ALONE = (
    "If a module's tokens are not sharded, as in a vision tower or in cross attention to a whole prompt, "
    "call cpattn.leave_unsharded(module) once, on one whose forward leads to this call."
)


class Scope(TorchFunctionMode):
    def __init__(self, sharding: Sharding, mask: Mask | None, translations: Mapping[Any, Translation]) -> None:
        self.sharding = sharding
        self.mask = mask
        self._translations = translations
        # The compiler would make a graph for each value of a mode's numbers, but not for each shape of its tensors.
        self._lengths = torch.empty(sharding.layout.seq_len, len(sharding.positions), 0, device="cpu")
        laid_out_for = state_of(sharding).mask
        self._lacks_documents = mask is None and laid_out_for is not None and has_documents(laid_out_for)

    def seq_len(self) -> int:
        return self._lengths.shape[0]

    def tokens(self) -> int:
        """This rank's."""
        return self._lengths.shape[1]

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        # Attention that is still in a traced graph is that of a module which was left unsharded.
        if function in self._translations and not torch_state.is_replaying_a_trace():
            return self.run(self._translations[function], *arguments, **(keywords or {}))
        if torch.compiler.is_compiling():
            function, arguments = self._for_the_compiler(function, arguments)
        return function(*arguments, **(keywords or {}))

    def _for_the_compiler(self, function: Any, arguments: Any) -> tuple[Any, Any]:
        if function is Tensor.unflatten:  # under a mode, the compiler cannot trace this one method
            return torch.unflatten, arguments
        if not torch_state.is_higher_order(function):
            return function, arguments
        # A mode is off during a call that it passes on. Checkpointing and `cond` would trace a model's code meanwhile.
        bodies = arguments[:1] if torch_state.is_traced_checkpoint(function) else arguments
        in_scope = [partial(call_within, self, each) if callable(each) else each for each in bodies]
        return function, (*in_scope, *arguments[len(bodies) :])

    def run(self, translation: Translation, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return translation(self, *arguments, **keywords)
        except INPUT_ERRORS as error:
            if not torch.compiler.is_compiling():
                note_refusal(self.sharding, error)
            raise

    def check_lengths(self, function: str, query: Tensor, key: Tensor, dim: int) -> None:
        checks.local_tensor("query", query)
        checks.local_tensor("key", key)
        if query.shape[dim] != self.tokens() or key.shape[dim] != self.tokens():
            raise ValueError(
                f"{function} got {query.shape[dim]} queries and {key.shape[dim]} keys, but inside context_parallel "
                f"this rank holds {self.tokens()} of {self.seq_len()} tokens. Shard the model's input with "
                f"sharding.shard. {LEAVE_ALONE}"
            )

    def own_rows(self, name: str, dense: Tensor) -> Tensor:
        """Of a tensor with a value for each query and key."""
        checks.local_tensor(name, dense)
        rows, keys = (1, 1, *dense.shape)[-2:]
        has_all_keys = keys == 1 or keys == self.seq_len()
        if not has_all_keys or (rows != 1 and rows != self.tokens() and rows != self.seq_len()):
            raise ValueError(
                f"{name} is for {rows} queries and {keys} keys, but inside context_parallel it describes the whole "
                f"sequence of {self.seq_len()} tokens. Make it before you shard the batch. Better, drop it: "
                "is_causal=True and context_parallel's mask= also skip the hidden pairs."
            )
        if rows != self.seq_len():
            return dense
        if torch.compiler.is_compiling():  # `shard` reads a number
            return dense.index_select(-2, self.sharding.positions.to(dense.device))
        return self.sharding.shard(dense, -2)

    def _warn_of_lacking_documents(self, own: CallMask, options: dict[str, Any]) -> None:
        if own.cu_seqlens_q is None and options.get("bias") is None and options.get("visible") is None:
            warnings.warn(
                "the sharding was made with a mask that has documents or regions, but neither context_parallel nor "
                "this call of attention has one, so they see each other. Pass context_parallel that mask, or "
                "cpattn.Mask() if they should.",
                stacklevel=1,
            )

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, own: CallMask | Mask, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        """As `attention`, under the call's own mask. `lse` is `None` unless the options ask for it."""
        if isinstance(own, Mask):
            placement = place(own, self.sharding, None)
        else:
            if not torch.compiler.is_compiling() and self._lacks_documents:
                self._warn_of_lacking_documents(own, options)
            placement = place(None, self.sharding, None)
            encodings = placement.encodings._replace(mask=masks.encoded(own, self.mask, self.seq_len()))
            placement = placement._replace(encodings=encodings)
        results = operators.attend(prepare(q, k, v, placement, **options))
        lse = results.lse.squeeze(3).transpose(1, 2).contiguous() if options.get("return_lse") else None
        if q.ndim == 3:
            return results.out.squeeze(0), None if lse is None else lse.squeeze(0)
        return results.out, lse


def current() -> Scope | None:
    for mode in torch_state.function_modes():
        if isinstance(mode, Scope):
            return mode
    return None


def make_current(scope: Scope | None, depth: int = 0) -> None:
    """`depth` is the number of other modes that lie inside it."""
    others = [mode for mode in torch_state.function_modes() if not isinstance(mode, Scope)]
    index = len(others) - depth
    torch_state.set_function_modes(others if scope is None else [*others[:index], scope, *others[index:]])


@contextmanager
def within(scope: Scope | None) -> Iterator[None]:
    """It takes the place of any outer scope."""
    outer, modes = current(), torch_state.function_modes()
    depth = sum(len(modes) - 1 - index for index, mode in enumerate(modes) if isinstance(mode, Scope))
    make_current(scope)
    try:
        yield
    finally:
        make_current(outer, depth)


def call_within(scope: Scope | None, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    with within(scope):
        return function(*arguments, **keywords)
