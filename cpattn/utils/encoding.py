"""Values that enter the attention operator as a tensor of their content.

`torch.compile` then sees one input of dynamic size, and compiles once for every packing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cpattn_kernels.indexing.ranges import Ints, ints, offsets
from cpattn_kernels.runtime.caches import cached, lasting_tensors

from . import torch_state

E = TypeVar("E", bound="Encoded")
_CONTENT = "cpattn_content"  # an attribute of the tensor, which spares a warm call reading and hashing it


class Encoded:
    """An immutable value whose whole state is a few integer arrays, any of which may be `None`.

    Its content is one array: the number of arrays, the size of each or -1 for `None`, and then their values.
    """

    _arrays: list[Ints | None]
    _content: bytes
    _tensor: Tensor

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable; make a new one")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._content == other._content

    def __hash__(self) -> int:
        return hash(self._content)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self._content)


def store(value: Encoded, arrays: Sequence[ArrayLike | None]) -> None:
    """Give a new value its state."""
    given = [None if array is None else ints(array).ravel() for array in arrays]
    sizes = [-1 if array is None else len(array) for array in given]
    present = [array for array in given if array is not None]
    numbers = np.concatenate([[len(sizes), *sizes], *present])
    with lasting_tensors():
        tensor = torch.from_numpy(numbers)
    torch_state.mark_length_dynamic(tensor)
    content = tensor.__dict__[_CONTENT] = numbers.tobytes()
    value.__dict__.update(_arrays=given, _content=content, _tensor=tensor)


def arrays_of(value: Encoded) -> list[Any]:
    return value._arrays


def encode(value: Encoded) -> Tensor:
    return value._tensor


@cached(64)
def _restore(kind: Any, content: bytes) -> Any:
    """Pickles name this function."""
    numbers = np.frombuffer(content, dtype=np.int64)
    count = numbers[0]
    sizes, body = numbers[1 : 1 + count], numbers[1 + count :]
    starts = offsets(np.maximum(sizes, 0))
    value = object.__new__(kind)
    store(value, [None if size < 0 else body[start : start + size] for start, size in zip(starts, sizes, strict=False)])
    return value


def numbers_of(value: Encoded) -> Ints:
    """Its content, for keeping one value inside another."""
    return np.frombuffer(value._content, dtype=np.int64)


def from_numbers(kind: type[E], numbers: Ints) -> E:
    return _restore(kind, numbers.tobytes())


def decode(kind: type[E], tensor: Tensor) -> E:
    return _restore(kind, tensor.__dict__.get(_CONTENT) or tensor.numpy().tobytes())
