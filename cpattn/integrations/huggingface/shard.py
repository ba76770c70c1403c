"""What attention needs of the whole batch, and which batch the running call of a model has."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ...distributed.context import ContextParallel
from ...functional import attention
from ...sequence.mask import Mask
from .structure import Structure

KEYWORD = "cpattn_batch"
_THREAD = threading.local()


class Edges(NamedTuple):
    """A layer's mask, without the batch's documents."""

    causal: bool = False
    window: tuple[int, int] | None = None
    chunk: int | None = None
    blocks: Tensor | None = None  # `[batch, local_len]`: tokens with the same number from 0 up also see each other


class Attends(Protocol):
    def mask(self, edges: Edges) -> Any: ...

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor: ...


class Shard:
    """This rank's part of a batch."""

    def __init__(self, structure: Structure, cp: ContextParallel, layout: str) -> None:
        length = structure.shape[1]
        if length < cp.size:
            raise ValueError(f"the batch has {length} tokens per row for {cp.size} ranks; pad it to at least that many")
        self.has_shifted_labels = structure.has_shifted_labels
        self._documents = structure.documents()
        self._masks: dict[Edges, Mask] = {}
        self.sharding = cp.sharding(length, layout=layout, mask=self.mask(Edges(causal=True)))
        highest = structure.positions.max(axis=0)
        self.highest_positions = [int(highest[self.sharding.layout.positions(rank)].max()) for rank in range(cp.size)]

    def mask(self, edges: Edges) -> Mask:
        if edges.blocks is not None and (self.sharding.unshard(edges.blocks, 1) >= 0).any():
            raise NotImplementedError(
                "the model lets the tokens of an image or a prefix see each other, which cpattn does not split; "
                "pass text alone, with token_type_ids that mark no such block"
            )
        edges = edges._replace(blocks=None)
        if edges not in self._masks:
            self._masks[edges] = Mask(
                documents=self._documents, causal=edges.causal, window=edges.window, chunk=edges.chunk
            )
        return self._masks[edges]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, **options: Any) -> Tensor:
        return attention(q, k, v, mask, self.sharding, **options)


def current_shard() -> Attends | None:
    """Only a model's forward pass has one. Layers that are recomputed later find it on their mask."""
    return getattr(_THREAD, "shard", None)


@contextmanager
def running(shard: Attends | None) -> Iterator[None]:
    outer = current_shard()
    _THREAD.shard = shard
    try:
        yield
    finally:
        _THREAD.shard = outer
