"""What attention needs of the whole batch, and which batch the running call of a model has."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from cpattn_kernels.indexing.ranges import Ints

from ....distributed.context import ContextParallel
from ....functional import attention, latent_attention
from ....sequence.mask import Mask
from .masks import Attends, Edges, Function, edges_of
from .structure import Structure

KEYWORD = "cpattn_batch"
_THREAD = threading.local()


class Shard:
    """This rank's part of a batch.

    Attributes:
        for_others: The names of the call's keywords that reach every layer, but are meant for none.
        position_ids: This rank's, while the layers run.
    """

    position_ids: Tensor | None = None
    for_others: frozenset[str] = frozenset()

    def __init__(self, structure: Structure, cp: ContextParallel, layout: str) -> None:
        length = structure.shape[1]
        if length < cp.size:
            raise ValueError(f"the batch has {length} tokens per row for {cp.size} ranks; pad it to at least that many")
        self.has_shifted_labels = structure.has_shifted_labels
        self.numbers_padding = structure.numbers_padding
        self._documents = structure.documents()
        self._masks: dict[Edges, Mask] = {}
        self.sharding = cp.sharding(length, layout=layout, mask=self.plain(Edges(causal=True)))
        self.highest_position = structure.highest_position

    def own_places(self) -> Ints:
        """The number of tokens before each of this rank's, in the sequence that the unsharded model would see."""
        return self.sharding.positions.numpy()

    def row_lengths(self) -> int | Ints:
        """Of the rows that the unsharded model would see: one for all of this rank's tokens, or one for each."""
        return self.sharding.layout.seq_len

    def plain(self, edges: Edges) -> Mask:
        if edges not in self._masks:
            self._masks[edges] = Mask(
                documents=self._documents, causal=edges.causal, window=edges.window, chunk=edges.chunk
            )
        return self._masks[edges]

    def mask(self, function: Function) -> Mask:
        """For a function that was made from this rank's tokens."""
        edges = edges_of(function)
        if edges.blocks is not None and (self.sharding.unshard(edges.blocks, 1) >= 0).any():
            raise NotImplementedError(
                "the model lets the tokens of an image or a prefix see each other, which it cannot work out from one "
                "rank's tokens; pass the whole batch to the outer model, under huggingface.parallelize"
            )
        return self.plain(edges._replace(blocks=None))

    def hand_over(self, made: Any) -> None:
        """The model around the backbone has made this mask for its layers."""
        raise NotImplementedError(
            "the model makes its masks outside its text layers; use huggingface.parallelize alone"
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, **options: Any) -> Tensor:
        return attention(q, k, v, mask, self.sharding, **options)

    def attend_to_latent(self, q: Tensor, parts: tuple[Tensor, Tensor, Tensor], mask: Mask, **options: Any) -> Tensor:
        return latent_attention(q, *parts, mask, self.sharding, **options)

    def recur(self, layer: Callable[..., Tensor], per_token: Mapping[str, Tensor], **others: Any) -> Tensor:
        raise NotImplementedError("shard_batch does not split recurrent layers; use huggingface.parallelize")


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


def is_suspended() -> bool:
    return getattr(_THREAD, "is_suspended", False)


@contextmanager
def suspended() -> Iterator[None]:
    """Models that take the whole batch run unsharded."""
    outer = is_suspended()
    _THREAD.is_suspended = True
    try:
        yield
    finally:
        _THREAD.is_suspended = outer
