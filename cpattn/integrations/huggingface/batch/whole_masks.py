"""The masks of a whole batch, in its rows and columns. Under them a token gets the unsharded model's result."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from cpattn_kernels.bands import Bands

from ....sequence import links
from ....sequence.mask import Mask, Regions, has_tree, of_regions, tree_of
from . import masks, trees
from .masks import Edges, Function, LazyMask
from .placement import BatchMask
from .structure import Structure


def _real(real: np.ndarray, of_queries: bool = False) -> Mask:
    """Every query sees every key that is not padding. With `of_queries`, every query that is not padding sees all."""
    row, edge = np.diff(real, prepend=False, append=False).nonzero()
    batch, length = real.shape
    runs, everything = (edge[::2], edge[1::2]), (0, length)
    (q0, q1), (k0, k1) = (runs, everything) if of_queries else (everything, runs)
    return of_regions(Regions(length, length, batch, Bands.of(q0, q1, k0, k1, b0=row[::2], b1=row[::2] + 1)))


def _narrowed(given: Mask, edges: Edges) -> Mask:
    """A mask that the user gave stands for causality. The layer's window or chunks still apply."""
    if edges.window is None and edges.chunk is None:
        return given
    if not has_tree(given):
        return given & Mask(window=edges.window, chunk=edges.chunk)
    tree = tree_of(given)
    if tree is None or edges.window is None or edges.chunk is not None:
        raise ValueError(
            "a model's chunks do not follow a tree's paths, and its window follows only those of a plain Mask.tree; "
            "pass the sequences as separate rows or packed documents"
        )
    window = min(each[0] for each in (edges.window, given.window) if each is not None)
    return Mask.tree(tree.lengths.tolist(), tree.parents.tolist(), window=window)


def is_dense(made: Any) -> bool:
    return isinstance(made, Tensor) and made.ndim == 4


class WholeMasks:
    """`given` is the `Mask` that the user passed as `attention_mask`.

    In transformers, padding sees the real tokens. Here it does so only with `padding_attends`.
    """

    def __init__(self, structure: Structure, given: Mask | None, padding_attends: bool) -> None:
        self._structure = structure
        self._given = given
        self._keys = _real(structure.real) if padding_attends else None

    def plain(self, edges: Edges) -> Mask:
        if self._given is not None:
            return _narrowed(self._given, edges)
        within: dict[str, Any] = {"causal": edges.causal, "window": edges.window, "chunk": edges.chunk}
        if self._keys is None:
            return Mask(documents=self._structure.documents(), **within)
        documents = self._structure.documents_over_padding(leading=not edges.causal and edges.chunk is None)
        return Mask(documents=documents, **within) & self._keys

    def among_real_tokens(self) -> Mask:
        causal = self.plain(Edges(causal=True))
        return causal if self._keys is None else causal & _real(self._structure.real, of_queries=True)

    def with_padding(self) -> Mask:
        if self._keys is None:
            return self.plain(Edges(causal=True))
        return Mask(causal=True, documents=self._structure.documents_over_padding(leading=True))

    def translated(self, made: Any) -> dict[str | None, BatchMask]:
        """What the model around the backbone has made: masks by kind of layer, or under `None` one for all."""
        found = {}
        for name, each in made.items() if isinstance(made, dict) else [(None, made)]:
            if isinstance(each, LazyMask):
                found[name] = BatchMask(self._of_function(each.function), self._edges_alone(each.function))
            elif is_dense(each):
                found[name] = BatchMask(masks.of_tensor(each, self._structure.shape[0]), None)
        return found

    def _edges_alone(self, function: Function) -> Edges | None:
        edges = masks.edges_of(function)
        has_blocks = edges.blocks is not None and (self._structure.on_host.of(edges.blocks) >= 0).any()
        return None if has_blocks else edges._replace(blocks=None)

    def _of_function(self, function: Function) -> Mask:
        """Under a mask that the user gave, the tokens of an image or a prefix still see each other."""
        on_host, edges = self._structure.on_host, masks.edges_of(function)
        if self._given is None:
            return masks.of_whole_function(function, self.plain, on_host)
        without_blocks = _narrowed(self._given, edges)
        if edges.blocks is None or not (on_host.of(edges.blocks) >= 0).any():
            return without_blocks
        if has_tree(self._given):
            trees.check_blocks(self._given, on_host.of(edges.blocks))
        found = links.documents(self._given, self._structure.shape[1])
        spans = np.stack([found.start, found.stop], axis=1)
        documents = [spans[found.batch_row == row].tolist() for row in range(found.batch_size or 1)]

        def along_documents(edges: Edges) -> Mask:
            listed = documents if found.batch_size else documents[0]
            return Mask(documents=listed, causal=edges.causal, window=edges.window, chunk=edges.chunk)

        blocks = masks.of_blocks(edges.blocks, on_host)
        return without_blocks | (masks.of_whole_function(function, along_documents, on_host) & blocks)
