"""The state of one call of a model whose backbone shards the batch that it is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Bools, Ints

from ....distributed.context import ContextParallel
from ....distributed.sharding import add_to_checksum
from ....sequence import links
from ....sequence.mask import Mask, tree_of
from ....sparse.groups import groups_of
from . import masks
from .masks import Edges, Function, LazyMask
from .pieces import Pieces, from_first_to_last
from .placement import BatchMask, InOneRow, InPieces, InRows, Placement
from .prompts import Prompts
from .shard import Shard
from .structure import IGNORED, Structure
from .whole_masks import WholeMasks, is_dense


def _predicting(targets: np.ndarray, shape: tuple[int, ...]) -> Bools:
    """Which tokens have a target. If the targets are not those of the batch, any may."""
    predicts = (targets != IGNORED).reshape(*targets.shape[:2], -1).any(2)
    return predicts if predicts.shape == shape else np.ones(shape, dtype=bool)


class WholeShard(Shard):
    """This rank's tokens, with masks under which each gets the result of the unsharded model.

    Attributes:
        given: The `Mask` that the user passed as `attention_mask`.
        kept: `[batch, seq]`: the tokens that go through the backbone.
        fixed: The mask of every layer, where the backbone was handed one ready-made.
        with_padding: The causal mask that shows the held padding too, as recurrent layers see it.
        has_pooled_whole: Whether the backbone's pooler has run, on the gathered tokens.
        misses_padding: Whether results of dropped padding were used after all.
    """

    has_pooled_whole = False
    misses_padding = False

    def __init__(self, structure: Structure, call: WholeCall, made: Any) -> None:
        self.structure = structure
        self.given = call.given
        self.for_others = call.for_others
        self.counts_padding = call.counts_padding
        self.highest_position = structure.highest_position
        self.kept = call.kept_tokens(structure)
        self._masks = {}
        self._of_batch = WholeMasks(structure, call.given, bool((self.kept & ~structure.real).any()))
        handed = self._of_batch.translated(made)
        self._stated = call.given or (handed[None].mask if is_dense(made) else None)
        self.placement = self._placed(call, handed, made)
        self.sharding = self.placement.sharding
        self._take_over(handed)
        self.with_padding = self._mask_with_padding()
        for x in call.inputs if call.passes is None else ():
            add_to_checksum(self.sharding, x)

    def _placed(self, call: WholeCall, handed: dict[str | None, BatchMask], made: Any) -> Placement:
        structure = self.structure
        if call.passes is not None:
            by_rows = any(map(is_dense, made.values() if isinstance(made, dict) else [made]))
            pieces = call.pieces_of(structure, self.kept, by_rows)
            return call.passes.place(pieces, structure.device, call.is_causal, call.targets is not None)
        if call.targets is not None:
            pieces = call.pieces_of(structure, self.kept)
            digests = pieces.digests[pieces.prompt_lengths > 0]
            if not self.kept.all() or len(set(digests)) < len(digests) or call.last_columns:
                return InOneRow(call.cp, structure.device, pieces, call.layout, call.is_causal)
        heaviest = handed.get(None) or handed.get("full_attention")
        mask = self._of_batch.plain(Edges(causal=call.is_causal)) if heaviest is None else heaviest.mask
        return InRows(call.cp, structure.device, structure.real, call.layout, mask)

    def _take_over(self, handed: dict[str | None, BatchMask]) -> None:
        self._handed = self.placement.masks(handed)
        self.fixed = self._handed.get(None)

    def _mask_with_padding(self) -> Mask:
        if self._stated is not None:  # the user's own mask tells the documents
            return self.given or self._handed[None]
        if isinstance(self.placement, InPieces):
            return self.placement.row.documents(Edges(causal=True))
        return self._of_batch.with_padding()

    def hand_over(self, made: Any) -> None:
        self._take_over(self._of_batch.translated(made))

    def handed_on(self, made: dict[str, Any], real: Tensor) -> dict[str, Any]:
        """The masks by kind of layer, which the model around the backbone made. `real` is held."""
        handed: dict[str, Any] = dict.fromkeys(made, real if self.placement.has_padding else None)  # recurrent layers
        return handed | {name: LazyMask(self, lambda: None, mask=x) for name, x in self._handed.items() if name}

    def plain(self, edges: Edges) -> Mask:
        placement = self.placement
        if edges not in self._masks:
            if isinstance(placement, InPieces) and placement.are_documents:
                self._masks[edges] = placement.documents(edges)
            else:
                self._masks[edges] = placement.masks({None: BatchMask(self._of_batch.plain(edges), edges)})[None]
        return self._masks[edges]

    def mask(self, function: Function) -> Mask:
        return self.fixed or super().mask(function)

    def causal(self) -> Mask:
        return self.fixed or self.plain(Edges(causal=True))

    def among_real_tokens(self) -> Mask:
        """As `causal`, but padding sees nothing. All ranks must call it."""
        if self.fixed is not None or not self.placement.has_padding:
            return self.causal()
        return self.placement.masks({None: BatchMask(self._of_batch.among_real_tokens(), None)})[None]

    def has_stated_documents(self) -> bool:
        return self._stated is not None or bool(self.structure.packed_starts.any())

    def counts_in_documents(self) -> Ints:
        """`[batch, seq]`: the number of real tokens before each in its document, and 0 for padding."""
        batch, length = self.structure.shape
        groups = groups_of(self._stated or self._of_batch.plain(Edges(causal=True)), length, batch, 1)
        return np.append(groups.before, 0)[groups.of_place].reshape(batch, length)

    def continues(self) -> np.ndarray:
        """Whether each token has a next one in its document, and neither is padding."""
        if self._stated is None:
            return self.structure.continues()
        length = self.structure.shape[1]
        found = links.documents(self._stated, length)
        return np.arange(1, length + 1) < found.fill(length, found.stop, outside=0)

    def own_places(self) -> Ints:
        tree = None if self.given is None else tree_of(self.given)
        return self.placement.columns() if tree is None else tree.positions()[self.placement.columns()]

    def row_lengths(self) -> int | Ints:
        return self.placement.row_lengths()

    def whole(self, x: Tensor) -> Tensor:
        """Of a held tensor, for code that may read any token."""
        self.misses_padding |= self.placement.drops_padding
        return self.placement.completed(self.placement.gather(x))

    def note_use(self, used: Bools) -> None:
        """Of the results of these tokens. All ranks must call it."""
        if self.placement.drops_padding:
            self.misses_padding |= any(self.placement.share("their use of padding", bool((used & ~self.kept).any())))

    def note_scored(self, targets: np.ndarray) -> None:
        self.note_use(_predicting(targets, self.kept.shape))

    def recur(self, layer: Callable[..., Tensor], per_token: Mapping[str, Tensor], **others: Any) -> Tensor:
        return layer(**per_token, **others, mask=self.with_padding, sharding=self.sharding)


class WholeCall:
    """It stands for the running shard outside the backbone, so that masks made there stay lazy.

    Attributes:
        passes: Under `cp_size="auto"`, where each rank has a batch of its own, its `balanced.passes.Passes`.
        inputs: The tensors that all ranks must otherwise have alike.
        results: What the backbone makes of its last hidden states: "gathered" or "deferred".
        own_rows: If it is set, the backbone returns only these held tokens, counted row after row, as one row.
        last_columns: If it is not 0, the backbone gathers only so many columns.
        returns_only_scores: Whether the caller gets nothing but a loss or log-probabilities.
        copies_weights: See `deferred.Source`.
        deferred: The backbone's results that are deferred.
        hidden_states: The `deferred.Source` of the last hidden states, if they are among those.
        draws: The `noise.state_of_draws` before the call.
        may_drop_padding: Whether the model and the keywords allow it.
        targets: `[batch, seq, ...]`, the labels that each token is expected to predict. If set, padding that predicts
            none is dropped.
        prompts: If it is set, and `targets` too, rows with the same prompt share it.
        has_own_positions: Whether the caller gave `position_ids`. If not, the model numbers a tree as one sequence.
        for_others: See `Shard`.
        recurrent_files: The Python modules that define the model's recurrent layers.
        counts_padding: Whether the model's groups of tokens count the padding before them.
        carries_padding: It tells whether the model's recurrent layers may carry something over from that padding.
        anchors: Results whose backward pass must run on every rank, even on one that does not use them.
        shard: That of the backbone's latest call.
    """

    def __init__(
        self, cp: ContextParallel, layout: str, is_causal: bool, keywords: Mapping[str, Any], device: torch.device
    ) -> None:
        self.cp = cp
        self.layout = layout
        self.device = device
        self.is_causal = is_causal
        given = keywords.get("attention_mask")
        self.given = given if isinstance(given, Mask) else None
        self.passes: Any = None
        self.inputs = [x for _, x in sorted(keywords.items()) if isinstance(x, Tensor) and x.ndim]
        self.has_own_positions = keywords.get("position_ids") is not None
        self.for_others: frozenset[str] = frozenset()
        self.recurrent_files: list[str] = []
        self.counts_padding = False
        self.carries_padding: Callable[[], bool] = lambda: False
        self.draws = b""
        self.may_drop_padding = False
        self.targets: Tensor | None = None
        self.prompts: Prompts | None = None
        self.results = "gathered"
        self.own_rows: Tensor | None = None
        self.last_columns = 0
        self.returns_only_scores = False
        self.copies_weights = False
        self.deferred: list[Any] = []
        self.hidden_states: Any = None
        self.anchors: list[Tensor] = []
        self.shard: Any = None
        self.is_laid_out = False
        self._labels = keywords.get("labels"), keywords.get("shift_labels")

    def kept_tokens(self, structure: Structure) -> Bools:
        everything = np.ones(structure.shape, dtype=bool)
        if self.targets is None:
            return everything
        predicts = _predicting(structure.on_host.of(self.targets), structure.shape)
        needed = structure.real | predicts
        if not needed[:, 0].all() and (self.counts_padding or self.carries_padding()):
            needed[:, 0] = needed.any(axis=1)
        kept = from_first_to_last(needed)
        return kept if self.passes is not None or kept.sum() >= self.cp.size else everything

    def pieces_of(self, structure: Structure, kept: Bools, by_rows: bool = False) -> Pieces:
        pieces = Pieces.of(structure, kept, by_rows)
        if self.prompts is None or self.targets is None:
            return pieces
        return self.prompts.marked(pieces, structure, _predicting(structure.on_host.of(self.targets), structure.shape))

    def _new_shard(self, structure: Structure, made: Any) -> WholeShard:
        return WholeShard(structure, self, made)

    def lay_out(self, keywords: Mapping[str, Any], *, for_good: bool = False) -> WholeShard:
        """`keywords` are the backbone's; or with `for_good` the model's own, which settles the layout early."""
        made = keywords.get("attention_mask")
        if self.is_laid_out:
            self.shard.hand_over(made)
            return self.shard
        first = made.get("full_attention", next(iter(made.values()))) if isinstance(made, dict) else made
        padding = first.padding if isinstance(first, LazyMask) else first
        described = {"attention_mask": padding if isinstance(padding, Tensor) and padding.ndim == 2 else None}
        read_later = (
            self.targets,
            *self._labels,
            *masks.blocks_in(made),
            *(self.prompts.per_token if self.prompts else ()),
        )
        others = [x for x in read_later if isinstance(x, Tensor) and not x.is_floating_point()]
        structure = Structure({**keywords, **described}, is_whole=True, others=others)
        self.shard = self._new_shard(structure, made)
        self.is_laid_out = for_good
        return self.shard

    def mask(self, function: Function) -> NoReturn:
        raise NotImplementedError("the model attends to the sequence outside its backbone, which cpattn does not split")

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> NoReturn:
        raise AssertionError("a mask outside the backbone never resolves")

    def attend_to_latent(self, q: Tensor, parts: tuple[Tensor, Tensor, Tensor], mask: Any, **options: Any) -> NoReturn:
        raise AssertionError("a mask outside the backbone never resolves")
