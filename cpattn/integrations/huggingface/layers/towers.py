"""Dealing images and video frames to the ranks, so that each runs its share through the vision tower.

The model gets the features in place of the pixels, by its `mm_encoder_outputs`, and puts them among its embeddings.

    one batch on all ranks     each takes its share of the pixels, and all get the features
    a batch on each rank       pixels go to the rank that is dealt them, and features come back

A rank that is dealt nothing runs the cheapest picture too, for no result. So all ranks run the same modules, and give
the same weights a gradient, as DDP and FSDP2 need.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Ints, expand, offsets
from cpattn_kernels.runtime.uploads import upload

from ....distributed.exchange import Exchange, share
from ....sequence.layout import of_runs
from ....utils.torch_state import unguarded, untraced
from ..batch.shard import current_shard
from ..batch.whole import WholeCall
from ..wrapping import Forward
from . import noise, pictures
from .pictures import Kind, Pictures

_PAIRS_PER_PATCH_AND_WIDTH = 5  # outside attention, a patch costs as much as so many pairs times the tower's width


def deal(costs: Ints, owners: Ints | None, ranks: int) -> Ints:
    """Pictures stay with their owner up to its share. The others go, dearest first, to the rank with the least."""
    loads, workers = np.zeros(ranks), np.full(len(costs), -1)
    order = np.argsort(-costs, kind="stable").tolist()
    if owners is not None:
        most = max(costs.sum() / ranks, costs.max(initial=0))
        for picture in order:
            if loads[owners[picture]] + costs[picture] <= most:
                workers[picture] = owners[picture]
                loads[workers[picture]] += costs[picture]
    for picture in order:
        if workers[picture] < 0:
            workers[picture] = loads.argmin()
            loads[workers[picture]] += costs[picture]
    return workers


def _rows_of(chosen: Ints, counts: Ints, device: torch.device) -> Tensor:
    """Where a tensor has `counts` rows for each picture."""
    starts = offsets(counts)[chosen]
    return upload(expand(starts, starts + counts[chosen])[1], device)


class _Dealt:
    """The pictures of one kind. `batches` has those of each rank; or just one entry, for a batch that all have."""

    def __init__(self, model: Any, call: WholeCall, kind: Kind, batches: Sequence[Pictures | None]) -> None:
        self._model, self._call, self._kind = model, call, kind
        self._device, rank = call.device, call.cp.rank
        present = [each for each in batches if each is not None]
        self._tensors = present[0].tensors
        self._own = batches[0 if call.passes is None else rank]
        self._owners = np.arange(len(batches)).repeat([0 if each is None else len(each.rows) for each in batches])
        self._first_own = int(self._owners.searchsorted(rank))
        self._rows = np.concatenate([each.rows for each in present])
        self._patches = np.concatenate([each.patches for each in present])
        grids = [each.grids for each in present if each.grids is not None]
        self._grids = np.concatenate(grids) if grids else None

        width = model.config.vision_config.hidden_size
        costs = self._rows * (self._rows + _PAIRS_PER_PATCH_AND_WIDTH * width)
        self._needed = np.flatnonzero(np.concatenate([each.is_needed for each in present]))
        owners = None if call.passes is None else self._owners[self._needed]
        self._workers = deal(costs[self._needed], owners, call.cp.size)
        idle = np.setdiff1d(np.arange(call.cp.size), self._workers)
        self._is_idle = rank in idle
        self._runs = np.append(self._needed, np.full(len(idle), costs.argmin()))  # with `_runners`: who runs which
        self._runners = np.append(self._workers, idle)
        self._own_run = self._runs[self._runners == rank]

    def _inputs(self, name: str, x: Tensor | None) -> Tensor:
        """Of the pictures that this rank runs."""
        cp, device = self._call.cp, self._device
        if self._call.passes is None:
            assert x is not None
            return x.index_select(0, _rows_of(self._own_run, self._rows, x.device))
        owners = self._owners[self._runs]
        if x is None or self._own is None:
            other_axes, dtype = self._tensors[name]
            leaving = torch.empty(0, *other_axes, dtype=dtype, device=device)
        else:
            chosen = self._runs[owners == cp.rank] - self._first_own
            leaving = x.to(device).index_select(0, _rows_of(chosen, self._own.rows, device))
        return Exchange(cp, owners, self._runners, self._rows[self._runs], device).move(leaving)

    def _for_own_batch(self, x: Tensor, counts: Ints) -> Tensor:
        cp, needed = self._call.cp, self._needed
        if self._call.passes is None:
            layout = of_runs(counts[needed], self._workers, cp.size)
            x = cp.sharding(layout.seq_len, layout=layout).unshard(x, 0)
            own_counts, own_needed = counts, needed
        else:
            owners = self._owners[needed]
            x = Exchange(cp, owners, self._workers, counts[needed], self._device).move(x, back=True)
            own_counts, own_needed = counts[self._owners == cp.rank], needed[owners == cp.rank] - self._first_own
        if len(x) == own_counts.sum():
            return x
        places = _rows_of(own_needed, own_counts, x.device)
        return x.new_zeros(int(own_counts.sum()), *x.shape[1:]).index_copy_(0, places, x)

    def _returned(self, field: Any) -> Any:
        """A field of the tower's results is a tensor, a tuple with one for each image or video, or a list of those."""
        if isinstance(field, list):
            return [self._returned(each) for each in field]
        x = torch.cat(field) if isinstance(field, tuple) else field
        counts, rest = np.divmod(self._patches * len(x), self._patches[self._own_run].sum())
        if rest.any():
            raise NotImplementedError("the vision tower's features are not in proportion to each picture's patches")
        x = self._for_own_batch(x[:0] if self._is_idle else x, counts)
        if self._call.passes is not None:
            counts = counts[self._owners == self._call.cp.rank]
            if x.requires_grad:
                self._call.anchors.append(x)
        if not isinstance(field, tuple) or self._own is None:
            return x
        return x.split(np.diff(offsets(counts)[offsets(self._own.frames)]).tolist())

    def features(self, keywords: Mapping[str, Any]) -> Any:
        """What the tower gives for this rank's batch. All ranks must call it."""
        tensors = {name: self._inputs(name, keywords.get(name)) for name in self._tensors}
        grids = None if self._grids is None else self._grids[self._own_run]
        with noise.own_draws(self._call.cp.sharding(self._call.cp.size), self._device):
            results = pictures.run_tower(self._model, self._kind, tensors, grids)
        names = [each.name for each in dataclasses.fields(results)]
        if self._call.returns_only_scores:
            names = [name for name in names if name in pictures.EMBEDDED_FIELDS]
        found = {name: self._returned(field) for name in names if (field := getattr(results, name)) is not None}
        return type(results)(**found)


def _for_this_pass(model: Any, call: WholeCall, keywords: dict[str, Any], own: Any) -> dict[Kind, Pictures] | None:
    """A pass leaves out the pictures of samples that it does not run, and those in copies of a prompt."""
    shard = call.shard if call.is_laid_out else call.lay_out(keywords, for_good=True)
    if own is None or keywords.get("input_ids") is None:
        return own
    tokens = shard.structure.on_host.of(keywords["input_ids"]).ravel()
    is_running = np.zeros(len(tokens), dtype=bool)
    is_running[shard.placement.running()] = True
    placeholders = {kind: tokens == getattr(model.config, kind.placeholder) for kind in own}
    return {kind: pictures.with_needed(each, placeholders[kind], is_running) for kind, each in own.items()}


class DealsPictures(Forward):
    """For the model that holds the tower and the text layers."""

    @unguarded
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        call = current_shard()
        if not isinstance(call, WholeCall):
            return self.__wrapped__(*arguments, **keywords)
        return self.__wrapped__(**self._with_features(call, self.by_name(arguments, keywords)))

    @untraced
    def _with_features(self, call: WholeCall, keywords: dict[str, Any]) -> dict[str, Any]:
        model = self.module
        if call.passes is None and call.cp.size == 1:
            return keywords
        own = pictures.of_batch(model, keywords)
        if (call.passes is not None and call.passes.may_split) or (call.is_laid_out and call.prompts is not None):
            own = _for_this_pass(model, call, keywords, own)
        batches: Any = [own] if call.passes is None else share(call.cp, "their pictures", own, call.device)
        if any(each is None for each in batches):
            return keywords
        by_kind = {kind: [each.get(kind) for each in batches] for kind in pictures.KINDS}
        forms = {kind: {repr(each.tensors) for each in found if each is not None} for kind, found in by_kind.items()}
        if any(len(each) > 1 for each in forms.values()):  # pictures of other shapes cannot run in one call
            return keywords

        features = {kind: _Dealt(model, call, kind, by_kind[kind]).features(keywords) for kind in forms if forms[kind]}
        if not own:
            return keywords
        without_pixels = {name: x for name, x in keywords.items() if name not in {kind.pixels for kind in own}}
        return without_pixels | {pictures.FEATURES: {kind.name: features[kind] for kind in own}}


def wrap(model: Any) -> None:
    if pictures.takes_features(model.base_model):
        DealsPictures(model.base_model)
