"""The one interface between strategies and backends.

Every tensor is `[batch, rows, heads, dim]` with any strides; `lse` and its gradient have `dim` 1.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .bands import Bands
from .merge import Running, Sum
from .ranges import Ranges
from .rows import Rows
from .scores import Dense, Scores

T = TypeVar("T")
FEATURES = frozenset(
    [
        *("softcap", "alibi", "bias", "visible", "dropout", "max logit", "fp8"),
        "irregular mask",  # any but a full or causal one
        "determinism",  # asked of forward too, since a backend's first check runs its backward
        *("lse gradient", "bias gradient", "deterministic bias gradient"),  # of backward
    ]
)


@dataclass(frozen=True, eq=False)
class Block:
    """The work between a buffer of queries and a buffer of keys.

    `bands` are in buffer rows. `queries` and `keys` are the global positions of those rows, for the
    options that depend on position.
    """

    bands: Bands
    queries: Ranges
    keys: Ranges
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def between(cls, bands: Bands, queries: Ranges, keys: Ranges) -> Block:
        """The part of a mask, given in global positions, that two buffers span."""
        return cls(bands.localize(queries, keys), queries, keys)

    def rows(self, start: int, stop: int) -> Block:
        """The work of some query rows, on the same buffers."""
        return Block(self.bands.clip(start, stop) if start < stop else self.bands[:0], self.queries, self.keys)

    def derive(self, key: Hashable, make: Callable[[], T]) -> T:
        """A backend's table for this block, built once and dropped with the plan that holds the block."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    @cached_property
    def positions(self) -> tuple[Rows, Rows]:
        """Their `index` is the global position of each query row and each key row."""
        return Rows(self.queries.starts, self.queries.stops), Rows(self.keys.starts, self.keys.stops)


class Queries(NamedTuple):
    """What backward needs of each query: `out` and `lse` are final, over all keys of all ranks."""

    q: Tensor
    out: Tensor
    lse: Tensor
    dout: Tensor
    dlse: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> Queries:
        return Queries(*(function(x) for x in self if x is not None))

    def for_heads(self, heads: slice) -> Queries:
        return self.map(lambda x: x[:, :, heads])


class Grads(NamedTuple):
    dq: Sum
    dk: Sum
    dv: Sum

    @classmethod
    def like(cls, q: Tensor, k: Tensor, v: Tensor) -> Grads:
        return cls(Sum(q), Sum(k, dtype=q.dtype), Sum(v, dtype=q.dtype))  # keys and values may be in FP8

    def result(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.dq.result(), self.dk.result(), self.dv.result()


class Request(NamedTuple):
    """What decides whether a backend can serve a call. Forward and backward may get different backends."""

    device: torch.device
    dtype: torch.dtype
    qk_dim: int
    v_dim: int
    features: frozenset[str] = frozenset()


class Backend(ABC):
    name: str
    features: frozenset[str]  # those of `FEATURES` that it has
    needs_check = False  # whether to try it against the reference before trusting it on a device

    @abstractmethod
    def refusal(self, request: Request) -> str | None:
        """Why this backend cannot serve `request`, features aside, or `None` if it can."""

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Running) -> None:
        """Merge the attention over `block` into `into`."""

    @abstractmethod
    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Grads) -> None:
        """Add the share of `block` to the gradients."""

    def version(self) -> str:
        """That of the package behind it."""
        return f"torch {torch.__version__}"

    def beside_transfers(self) -> Backend:
        """This backend, set to leave room on the device for transfers in flight."""
        return self


@dataclass(frozen=True)
class Kernel:
    """A backend with a call's score options: all that a strategy knows of either."""

    backend: Backend
    scores: Scores

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, into: Running) -> None:
        if len(block.bands) and q.numel():
            self.backend.forward(q, k, v, block, self.scores, into)

    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, into: Grads) -> None:
        if len(block.bands) and queries.q.numel():
            self.backend.backward(queries, k, v, block, self.scores, into)

    def for_heads(self, heads: slice, **moved: Dense) -> Kernel:
        """The kernel for tensors that hold only these query heads. `moved` are options for other query rows."""
        changes: dict[str, Any] = moved
        return replace(self, scores=replace(self.scores.for_heads(heads), **changes))
