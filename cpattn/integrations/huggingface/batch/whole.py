"""The state of one call of a model that takes the whole batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from cpattn_kernels.bands import Bands
from cpattn_kernels.indexing.ranges import Ints

from ....distributed.context import ContextParallel
from ....distributed.sharding import add_to_checksum
from ....sequence import links
from ....sequence.mask import Mask, Regions, has_tree, of_regions, tree_of
from . import masks, trees
from .masks import Edges, Function, LazyMask
from .shard import Shard
from .structure import IGNORED, Structure


def _real_keys(real: np.ndarray) -> Mask:
    """Every query sees every key that is not padding."""
    row, edge = np.diff(real, prepend=False, append=False).nonzero()
    batch, length = real.shape
    bands = Bands.of(0, length, edge[::2], edge[1::2], b0=row[::2], b1=row[::2] + 1)
    return of_regions(Regions(length, length, batch, bands))


def _predicts_from_padding(targets: np.ndarray, structure: Structure) -> bool:
    predicts = (targets != IGNORED).reshape(*targets.shape[:2], -1).any(2)
    return predicts.shape != structure.shape or bool((predicts & ~structure.real).any())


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


class WholeShard(Shard):
    """This rank's part of a batch, with masks under which every token gets the result of the unsharded model.

    Attributes:
        given: The `Mask` that the user passed as `attention_mask`.
        fixed: The mask of every layer, where the backbone was handed one ready-made.
        has_pooled_whole: Whether the backbone's pooler has run, on the gathered tokens.
    """

    has_pooled_whole = False

    def __init__(self, structure: Structure, call: WholeCall, made: Any) -> None:
        self.structure = structure
        self.given = call.given
        self.for_others = call.for_others
        # In transformers padding sees the real tokens. That is wasted work unless its results are used.
        uses_padding = not structure.real.all() and call.uses_results_at_padding(structure)
        self._keys = _real_keys(structure.real) if uses_padding or structure.has_holes else None
        self.skips_padding = self._keys is None and not structure.real.all()
        self._masks = {}
        self._documents = structure.documents()
        self._handed = {name: self._translated(each) for name, each in made.items()} if isinstance(made, dict) else {}
        self.fixed = None if isinstance(made, dict) else self._translated(made)
        self._has_dense_mask = isinstance(made, Tensor) and made.ndim == 4
        self._recurrences = self._stated() or self._mask_of_recurrences()
        heaviest = self.fixed or self._handed.get("full_attention") or self.plain(Edges(causal=call.is_causal))
        self.lay_out(structure, call.cp, call.layout, heaviest)
        for x in call.inputs:
            add_to_checksum(self.sharding, x)

    def _stated(self) -> Mask | None:
        """The user's own mask, which tells the documents."""
        return self.given or (self.fixed if self._has_dense_mask else None)

    def _mask_of_recurrences(self) -> Mask:
        if self._keys is None:
            return self.plain(Edges(causal=True))
        return Mask(causal=True, documents=self.structure.documents_over_padding(leading=True))

    def _translated(self, made: Any) -> Mask | None:
        if isinstance(made, LazyMask):
            return self._of_function(made.function)
        return masks.of_tensor(made, self.structure.shape[0]) if isinstance(made, Tensor) and made.ndim == 4 else None

    def _of_function(self, function: Function) -> Mask:
        """Under a mask that the user gave, the tokens of an image or a prefix still see each other."""
        on_host, edges = self.structure.on_host, masks.edges_of(function)
        if self.given is None:
            return masks.of_whole_function(function, self.plain, on_host)
        without_blocks = _narrowed(self.given, edges)
        if edges.blocks is None or not (on_host.of(edges.blocks) >= 0).any():
            return without_blocks
        if has_tree(self.given):
            trees.check_blocks(self.given, on_host.of(edges.blocks))
        found = links.documents(self.given, self.structure.shape[1])
        spans = np.stack([found.start, found.stop], axis=1)
        documents = [spans[found.batch_row == row].tolist() for row in range(found.batch_size or 1)]

        def along_documents(edges: Edges) -> Mask:
            listed = documents if found.batch_size else documents[0]
            return Mask(documents=listed, causal=edges.causal, window=edges.window, chunk=edges.chunk)

        blocks = masks.of_blocks(edges.blocks, on_host)
        return without_blocks | (masks.of_whole_function(function, along_documents, on_host) & blocks)

    def continues(self) -> np.ndarray:
        """Whether each token has a next one in its document, and neither is padding."""
        stated = self._stated()
        if stated is None:
            return self.structure.continues()
        length = self.structure.shape[1]
        found = links.documents(stated, length)
        return np.arange(1, length + 1) < found.fill(length, found.stop, outside=0)

    def own_places(self) -> Ints:
        tree = None if self.given is None else tree_of(self.given)
        return super().own_places() if tree is None else tree.positions()[super().own_places()]

    def handed_on(self, made: dict[str, Any]) -> dict[str, Any]:
        """The masks by kind of layer, which the model around the backbone made for the whole batch."""
        found = {name: self._handed.get(name) or self._translated(each) for name, each in made.items()}
        handed: dict[str, Any] = {name: x and LazyMask(self, lambda: None, mask=x) for name, x in found.items()}
        paddings = {name: x for name, x in made.items() if isinstance(x, Tensor) and x.ndim == 2}  # of recurrent layers
        return handed | {name: self.sharding.shard(x, 1) for name, x in paddings.items()}

    def hand_over(self, made: Any) -> None:
        self.fixed = None if isinstance(made, dict) else self._translated(made)

    def plain(self, edges: Edges) -> Mask:
        if self.given is not None:
            return _narrowed(self.given, edges)
        if self._keys is None:
            return super().plain(edges)
        documents = self.structure.documents_over_padding(leading=not edges.causal and edges.chunk is None)
        return Mask(documents=documents, causal=edges.causal, window=edges.window, chunk=edges.chunk) & self._keys

    def own_part_on_host(self, x: Tensor) -> np.ndarray:
        """Of a tensor that is `[batch, seq, ...]`."""
        return self.structure.on_host.of(x)[:, self.sharding.positions.numpy()]

    def mask(self, function: Function) -> Mask:
        return self.fixed or super().mask(function)

    def recur(self, layer: Callable[..., Tensor], per_token: Mapping[str, Tensor], **others: Any) -> Tensor:
        return layer(**per_token, **others, mask=self._recurrences, sharding=self.sharding)


class WholeCall:
    """It stands for the running shard outside the backbone, so that masks made there stay lazy.

    Attributes:
        inputs: The tensors that all ranks must have alike.
        results: What the backbone makes of its last hidden states: "gathered", "deferred" or "sharded".
        copies_weights: See `deferred.Source`.
        hidden_states: The `deferred.Source` of those that are deferred.
        targets: `[batch, seq, ...]`, the labels that each token is expected to predict. If set, padding that predicts
            none does not attend, so its results are not the unsharded model's.
        misses_padding: Whether such results were then used after all.
        has_own_positions: Whether the caller gave `position_ids`. If not, the model numbers a tree as one sequence.
        for_others: See `Shard`.
        recurrent_files: The Python modules that define the model's recurrent layers.
        shard: That of the backbone's latest call.
    """

    def __init__(self, cp: ContextParallel, layout: str, is_causal: bool, keywords: Mapping[str, Any]) -> None:
        self.cp = cp
        self.layout = layout
        self.is_causal = is_causal
        given = keywords.get("attention_mask")
        self.given = given if isinstance(given, Mask) else None
        self.inputs = [x for _, x in sorted(keywords.items()) if isinstance(x, Tensor) and x.ndim]
        self.has_own_positions = keywords.get("position_ids") is not None
        self.for_others: frozenset[str] = frozenset()
        self.recurrent_files: list[str] = []
        self.targets: Tensor | None = None
        self.results = "gathered"
        self.copies_weights = False
        self.hidden_states: Any = None
        self.misses_padding = False
        self.shard: Any = None
        self._is_laid_out = False
        self._labels = keywords.get("labels"), keywords.get("shift_labels")
        self._returns_states = bool(keywords.get("output_hidden_states"))

    def uses_results_at_padding(self, structure: Structure) -> bool:
        if self.targets is None or self._returns_states:
            return True
        return _predicts_from_padding(structure.on_host.of(self.targets), structure)

    def note_scored(self, targets: np.ndarray | None) -> None:
        """`None` stands for a use of every token's results."""
        if self.shard.skips_padding and (targets is None or _predicts_from_padding(targets, self.shard.structure)):
            self.misses_padding = True

    def lay_out(
        self, keywords: Mapping[str, Any], *, for_good: bool = False, also_read: Iterable[Any] = ()
    ) -> WholeShard:
        """`keywords` are the backbone's; or with `for_good` the model's own, which settles the layout early.

        The tensors in `also_read` come to the host together with those that describe the batch.
        """
        made = keywords.get("attention_mask")
        if self._is_laid_out:
            self.shard.hand_over(made)
            return self.shard
        first = made.get("full_attention", next(iter(made.values()))) if isinstance(made, dict) else made
        padding = first.padding if isinstance(first, LazyMask) else first
        described = {"attention_mask": padding if isinstance(padding, Tensor) and padding.ndim == 2 else None}
        read_later = self.targets, *self._labels, *also_read, *masks.blocks_in(made)
        others = [x for x in read_later if isinstance(x, Tensor) and not x.is_floating_point()]
        structure = Structure({**keywords, **described}, is_whole=True, others=others)
        self.shard = WholeShard(structure, self, made)
        self._is_laid_out = for_good
        return self.shard

    def mask(self, function: Function) -> NoReturn:
        raise NotImplementedError("the model attends to the sequence outside its backbone, which cpattn does not split")

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> NoReturn:
        raise AssertionError("a mask outside the backbone never resolves")
