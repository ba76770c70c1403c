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

from cpattn_kernels.caches import cached
from cpattn_kernels.ranges import Ints, ints, offsets

E = TypeVar("E", bound="Encoded")
_KEY = "cpattn_content"  # an attribute of the tensor, which spares a warm call reading and hashing it
# For planning on the host: `torch.compile` breaks its graph there. `torch.compiler.disable` would import the compiler.
untraced = torch._disable_dynamo


class Encoded:
    """An immutable value whose whole state is a few integer arrays, any of which may be `None`."""

    _arrays: list[Ints | None]
    _key: bytes
    _tensor: Tensor

    def _store(self, arrays: Sequence[ArrayLike | None]) -> None:
        given = [None if array is None else ints(array).ravel() for array in arrays]
        sizes = [-1 if array is None else len(array) for array in given]
        content = np.concatenate([[len(sizes), *sizes], *(array for array in given if array is not None)])
        with torch.inference_mode(False):
            tensor = torch.from_numpy(content)
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
        key = tensor.__dict__[_KEY] = content.tobytes()
        self.__dict__.update(_arrays=given, _key=key, _tensor=tensor)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable; make a new one")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self._key)


@cached(64)
def _restore(kind: Any, key: bytes) -> Any:
    content = np.frombuffer(key, dtype=np.int64)
    sizes, body = content[1 : 1 + content[0]], content[1 + content[0] :]
    starts = offsets(np.maximum(sizes, 0))
    value = object.__new__(kind)
    value._store([None if size < 0 else body[starts[i] : starts[i + 1]] for i, size in enumerate(sizes)])
    return value


def decode(kind: type[E], tensor: Tensor) -> E:
    return _restore(kind, tensor.__dict__.get(_KEY) or tensor.numpy().tobytes())
