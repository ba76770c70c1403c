"""`Scope`: the sharding and the mask that `context_parallel` has put in force, and attention under them.

A scope lies on torch's stack of function modes. So each thread has its own, `torch.compile` guards on it, and
`backward()` takes it off.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..distributed.group_spec import INPUT_ERRORS
from ..distributed.sharding import Sharding, note_refusal
from ..ops import operators
from ..ops.prepare import place, prepare
from ..sequence.mask import Mask
from ..utils import checks, torch_state
from . import masks
from .masks import CallMask

# It gets the scope and then the arguments of another package's function, and returns what that function would.
Translation = Callable[..., Any]
LEAVE_ALONE = (
    "If a module's tokens are not sharded, as in a vision tower or in cross attention to a whole prompt, "
    "call cpattn.leave_unsharded(module) once."
)


class Scope(TorchFunctionMode):
    def __init__(self, sharding: Sharding, mask: Mask | None, translations: Mapping[Any, Translation]) -> None:
        self.sharding = sharding
        self.mask = mask
        self.seq_len = sharding.layout.seq_len
        self.tokens = len(sharding.positions)
        self._translations = translations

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
            note_refusal(self.sharding, error)
            raise

    def check_lengths(self, function: str, query: Tensor, key: Tensor, dim: int) -> None:
        checks.local_tensor("query", query)
        checks.local_tensor("key", key)
        if query.shape[dim] != self.tokens or key.shape[dim] != self.tokens:
            raise ValueError(
                f"{function} got {query.shape[dim]} queries and {key.shape[dim]} keys, but inside context_parallel "
                f"this rank holds {self.tokens} of {self.seq_len} tokens. Shard the model's input with "
                f"sharding.shard. {LEAVE_ALONE}"
            )

    def own_rows(self, name: str, dense: Tensor) -> Tensor:
        """Of a tensor with a value for each query and key."""
        checks.local_tensor(name, dense)
        rows, keys = (1, 1, *dense.shape)[-2:]
        if (keys != 1 and keys != self.seq_len) or (rows != 1 and rows != self.tokens and rows != self.seq_len):
            raise ValueError(
                f"{name} is for {rows} queries and {keys} keys, but inside context_parallel it describes the whole "
                f"sequence of {self.seq_len} tokens. Make it before you shard the batch. Better, drop it: "
                "is_causal=True and context_parallel's mask= also skip the hidden pairs."
            )
        return self.sharding.shard(dense, -2) if rows == self.seq_len else dense

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, own: CallMask | Mask, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        """As `attention`, under the call's own mask. `lse` is `None` unless the options ask for it."""
        if isinstance(own, Mask):
            placement = place(own, self.sharding, None)
        else:
            placement = place(None, self.sharding, None)
            encodings = placement.encodings._replace(mask=masks.encoded(own, self.mask, self.seq_len))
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
    place = len(others) - depth
    torch_state.set_function_modes(others if scope is None else [*others[:place], scope, *others[place:]])


@contextmanager
def within(scope: Scope | None) -> Iterator[None]:
    """It takes the place of any outer scope."""
    outer, modes = current(), torch_state.function_modes()
    depth = sum(len(modes) - 1 - place for place, mode in enumerate(modes) if isinstance(mode, Scope))
    make_current(scope)
    try:
        yield
    finally:
        make_current(outer, depth)


def call_within(scope: Scope | None, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    with within(scope):
        return function(*arguments, **keywords)


class Arguments:
    """Those of a call, by name. Each must be taken, or else have its default."""

    def __init__(self, function: str, given: dict[str, Any], defaults: Mapping[str, Any]) -> None:
        self.function = function
        self._given = given
        self._defaults = defaults

    def has(self, name: str) -> bool:
        """Whether this version of the function has that parameter."""
        return name in self._given or name in self._defaults

    def take(self, name: str, otherwise: Any = None) -> Any:
        return self._given.pop(name) if name in self._given else self._defaults.get(name, otherwise)

    def refuse_the_rest(self, but_hints: tuple[str, ...]) -> None:
        """A hint only tunes the other package's kernel."""
        for name, value in self._given.items():
            default = self._defaults.get(name)
            is_default = value is default or (isinstance(value, (int, float)) and value == default)
            if not is_default and name not in but_hints:
                raise ValueError(
                    f"inside context_parallel, {self.function} does not take {name}; drop it, or call "
                    f"cpattn.attention, which has sinks, softcap, alibi_slopes and bias. {LEAVE_ALONE}"
                )


def stand_in(translation: Translation, own: Callable[..., Any]) -> Callable[..., Any]:
    """For a Python function that torch shows to no mode. `translation` gets the scope and the `Arguments`."""
    function, parameters = own.__name__, inspect.signature(own).parameters.values()
    names = tuple(each.name for each in parameters)
    positional = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    def translate(scope: Scope, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        checks.keywords(function, keywords, names)
        given = {**dict(zip(positional, arguments, strict=False)), **keywords}
        is_incomplete = any(name not in given and name not in defaults for name in names)
        if is_incomplete or len(given) != len(arguments) + len(keywords):
            raise TypeError(f"{function} got too few or too many arguments; it takes {', '.join(names)}")
        return translation(scope, Arguments(function, given, defaults))

    def standing_in(*arguments: Any, **keywords: Any) -> Any:
        scope = current()
        if scope is None:
            return own(*arguments, **keywords)
        if torch.compiler.is_compiling():
            return scope.run(translate, arguments, keywords)
        return run_eagerly(None, scope.run, translate, arguments, keywords)  # our own operators need no mode

    # Where the graph breaks at this call, all of it runs eagerly.
    run_eagerly = torch_state.untraced(call_within)
    torch_state.compile_only_with_caller(standing_in.__code__)
    return standing_in
