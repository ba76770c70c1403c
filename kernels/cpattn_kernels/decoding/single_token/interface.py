"""What a decoder of single tokens is given, and what it gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...scores import Scores
from .tables import DeviceTables, Token


class Tables(Protocol):
    page_size: int
    rows: list[Token | None] | None  # see `DeviceTables.write`

    def on_device(self) -> DeviceTables: ...


class Work(NamedTuple):
    """One layer's step. The tensors are `[1, rows, heads, dim]`, and rows without a token give zeros."""

    q: Tensor
    new_k: Tensor
    new_v: Tensor
    k_pool: Tensor
    v_pool: Tensor
    tables: Tables
    is_packed: bool  # whether the sequences without a token have no row
    window: int  # how many earlier keys a token sees
    scores: Scores


class TokenDecoder(ABC):
    @abstractmethod
    def partial(self, work: Work) -> Tensor:
        """Store the new keys, and attend to this rank's: `[1, rows, heads, v_dim + 1]`, `out` and then `lse`."""

    @abstractmethod
    def finish(self, parts: Tensor, sinks: Tensor | None, dtype: torch.dtype) -> Tensor:
        """`out`, from all ranks' results of `partial` along axis 0."""

    @abstractmethod
    def whole(self, work: Work, sinks: Tensor | None) -> Tensor:
        """`finish` of `partial`, for a lone rank."""
