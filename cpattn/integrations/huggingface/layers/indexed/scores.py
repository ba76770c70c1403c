"""An indexer's scores, as a formula.

The models multiply all queries by all keys inside their own `forward`, and then spell in several ways

    sum over heads of  weight * relu(q . k)

Here that product gives a `Scores`, which follows those steps and computes nothing. Any other step is refused.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .....utils.torch_state import untraced
from ...wrapping import Forward
from .masks import IndexedMask

_PRODUCTS = torch.matmul, Tensor.matmul, Tensor.__matmul__


class UnknownScoresError(NotImplementedError, AttributeError):
    def __init__(self, step: str) -> None:
        super().__init__(f"the model's indexer scores its keys in a way that cpattn does not know, with {step}")


@dataclass(frozen=True)
class Scores:
    """Stands for `[batch, queries, heads, keys]`.

    Attributes:
        q: `[batch, queries, heads, dim]`.
        k: `[batch, keys, dim]`.
        weights: `[batch, queries, heads]`.
        heads: The size of that axis: all of them, 1 once they are summed, and `None` once the axis is gone.
    """

    q: Tensor
    k: Tensor
    weights: Tensor
    heads: int | None
    has_relu: bool = False
    is_summed: bool = False

    def _check(self, is_known: bool, step: str) -> None:
        if not is_known:
            raise UnknownScoresError(step)

    def with_keys(self, k: Tensor) -> Scores:
        return replace(self, k=k)

    def __mul__(self, factor: Any) -> Scores:
        if isinstance(factor, Real):
            self._check(float(factor) > 0, "a factor that is not positive")
            return replace(self, weights=self.weights * float(factor))
        is_weights = isinstance(factor, Tensor) and factor.shape == (*self.weights.shape, 1)
        self._check(is_weights and self.has_relu and not self.is_summed, "a factor other than a weight for each head")
        return replace(self, weights=self.weights * factor[..., 0])

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Scores:
        self._check(isinstance(divisor, Real), "a division by a tensor")
        return self * (1 / divisor)

    def relu(self, inplace: bool = False) -> Scores:
        self._check(not (inplace or self.has_relu or self.is_summed), "a relu in another place")
        return replace(self, has_relu=True)

    def sum(self, dim: int) -> Scores:
        self._check(dim in (2, -2) and not self.is_summed, "a sum over other than the heads")
        return replace(self, heads=None, is_summed=True)

    def squeeze(self, dim: int) -> Scores:
        self._check(dim in (2, -2) and self.heads == 1 and self.is_summed, "squeeze")
        return replace(self, heads=None)

    def __getattr__(self, name: str) -> NoReturn:
        raise UnknownScoresError(name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Scores:
        if function in (torch.relu, torch.nn.functional.relu):
            return args[0].relu(*args[1:], **kwargs or {})
        if function in _PRODUCTS and isinstance(args[0], Tensor) and args[0].ndim == 4:  # a row of weights
            return replace(args[1] * args[0].mT, heads=1, is_summed=True)
        raise UnknownScoresError(function.__name__)


class _KeepsProduct(TorchFunctionMode):
    """The models cast queries and keys to fp32. The kernels add in fp32 anyway, so that cast is undone."""

    def __init__(self) -> None:
        super().__init__()
        self._casts: list[tuple[Tensor, torch.dtype]] = []

    def _dtype_before(self, x: Tensor) -> torch.dtype:
        return next((dtype for cast, dtype in self._casts if cast is x), x.dtype)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _PRODUCTS and all(isinstance(x, Tensor) and x.ndim == 4 for x in args):
            q, k = args
            if k.shape[1] != 1:
                raise UnknownScoresError("several key heads")
            dtype = torch.promote_types(self._dtype_before(q), self._dtype_before(k))
            dtype = min(dtype, q.dtype, key=lambda each: each.itemsize)
            return Scores(q.to(dtype), k[:, 0].mT.to(dtype), q.new_ones(q.shape[:3]), q.shape[2])
        result = function(*args, **kwargs or {})
        if function in (Tensor.float, Tensor.unsqueeze):
            self._casts.append((result, self._dtype_before(args[0])))
        return result


class KeepsScores(Forward):
    """For an indexer. No gradient flows through its choice."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        is_sharded = any(isinstance(x, IndexedMask) for x in (*arguments, *keywords.values()))
        return (self._sharded if is_sharded else self.__wrapped__)(*arguments, **keywords)

    @untraced
    def _sharded(self, *arguments: Any, **keywords: Any) -> Any:
        with torch.no_grad(), _KeepsProduct():
            return self.__wrapped__(*arguments, **keywords)
