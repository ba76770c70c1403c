"""What the implementations of sparse attention take and give.

Queries are `[queries, heads, dim]`, and keys `[keys, key heads, dim]`, with a last stride of 1. There is no batch axis.

*Pairs* are `[queries, choices, columns]`. The heads are cut into `choices` equal parts, and each part has its own
keys. Pairs have two forms:

    listed    int32    the row of each column's key, or -1. A query lists a row at most once. The last row of the
                       keys is a spare one of zeros, which nothing lists, and whose gradient means nothing.
    dense     bool     whether the query sees the key whose row is that column
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import torch
from torch import Tensor

# What a head adds to a pair's sum, from its product `s = q . k` and its own number `c`.
Term = Literal["relu", "linear", "softmax"]  # `c * relu(s)`, `c * s`, and `exp(scale * s - c)`


class Keys(NamedTuple):
    """Keys and values, or their gradients."""

    k: Tensor
    v: Tensor
    is_shared: bool  # whether `v` is a view of the first columns of `k`

    @staticmethod
    def shared(k: Tensor, v_dim: int) -> Keys:
        return Keys(k, k[..., :v_dim], is_shared=True)


class Dropout(NamedTuple):
    kept: Tensor  # bool `[queries, heads, columns]`
    p: float


class Forward(NamedTuple):
    """What backward needs of forward. `lse` is `[queries, heads]`. It and `out` may have a sink merged in."""

    out: Tensor
    lse: Tensor
    dout: Tensor


class Request(NamedTuple):
    """What decides which implementation serves a call."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    choices: int
    qk_dim: int
    term: Term | None = None  # for `head_sums`; `None` is attention
    v_dim: int = 1
    is_shared: bool = True
    has_dropout: bool = False
    has_positive_scale: bool = True
    is_deterministic: bool = False  # only backward asks for it


class Kernels(ABC):
    """Sums and gradients of keys are in the accumulation dtype."""

    name: str

    @abstractmethod
    def refusal(self, request: Request) -> str | None:
        """Why it cannot serve `request`, or `None`."""

    @abstractmethod
    def forward(
        self, q: Tensor, keys: Keys, pairs: Tensor, scale: float, dropout: Dropout | None
    ) -> tuple[Tensor, Tensor]:
        """`out` and `lse`. A query without keys gives 0 and `-inf`."""

    @abstractmethod
    def backward(
        self, q: Tensor, keys: Keys, pairs: Tensor, scale: float, dropout: Dropout | None, given: Forward, into: Keys
    ) -> Tensor:
        """`dq`, for listed pairs. It adds the keys' and values' gradients to `into`."""

    def head_sums(self, q: Tensor, k: Tensor, pairs: Tensor, term: Term, numbers: Tensor, scale: float = 1.0) -> Tensor:
        """Like `pairs`: the sum of the heads' terms, or 0 without a pair. `numbers` is `[queries, heads]`."""
        raise NotImplementedError

    def head_sums_backward(
        self, q: Tensor, k: Tensor, pairs: Tensor, term: Term, numbers: Tensor, dsums: Tensor, dk: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `q` and `numbers`, for one key head and an indexer's term. It adds to `dk`."""
        raise NotImplementedError


def is_dense(pairs: Tensor) -> bool:
    return pairs.dtype == torch.bool


def shown(pairs: Tensor) -> Tensor:
    return pairs if is_dense(pairs) else pairs >= 0
