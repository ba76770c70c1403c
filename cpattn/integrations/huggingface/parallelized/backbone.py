"""The backbone under `parallelize`: it shards what comes in, and gathers what goes out."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from cpattn_kernels.runtime.uploads import upload

from ....sequence.mask import has_tree
from ....utils.torch_state import unguarded, untraced
from .. import patches, quirks, zero
from ..batch import trees
from ..batch.masks import LazyMask
from ..batch.placement import InPieces
from ..batch.shard import KEYWORD, Shard, current_shard
from ..batch.structure import BOUNDARY_KEYS, tokens_in
from ..batch.whole import WholeCall, WholeShard
from ..checks import limits
from ..checks.keywords import OF_HEAD
from ..checks.trial import OwnValue, Trial
from ..layers import recurrent
from ..layers.indexed import helpers
from ..layers.indexed.modules import files_with_indexers
from ..layers.running import RunsLayers
from ..losses import deferred
from ..losses.source import Source
from ..quirks import Numbering, by_count, by_place
from ..wrapping import replaced

# These speak of the whole sequence. The head acts on them, or the shard has read them.
_WITHHELD = (*BOUNDARY_KEYS, *OF_HEAD, "attention_mask", "position_ids")
CACHES = ("cache", "past_key_values", "cache_params")  # in a sharded call, an empty one that the outer model has made


def backbone_of(model: Any) -> Any:
    """The stack of text layers, without heads or towers for images: the innermost model that holds the embedding."""
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        raise limits.refusal(model, "it has no get_input_embeddings, by which cpattn finds its text layers") from None
    holders = [each for each in model.modules() if isinstance(each, PreTrainedModel) and embedding in each.modules()]
    backbone = holders[-1] if holders else model
    if "labels" in inspect.signature(backbone.forward).parameters:
        raise limits.refusal(
            model, "its layers and its loss lie in one model, with no backbone; use huggingface.enable"
        )
    return backbone


class ShardsTokens(RunsLayers):
    """Takes the whole batch, and runs the layers on this rank's tokens."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.numbering: Numbering | None = None  # known once the trial has passed

    @cached_property
    def indexed_files(self) -> list[str]:
        return files_with_indexers(self.module)

    @unguarded
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        call = current_shard()
        if isinstance(call, OwnValue) and isinstance(keywords.get("attention_mask"), LazyMask):
            keywords["attention_mask"] = None  # in a trial of the model around it, which has made the mask already
        if isinstance(call, Shard) and isinstance(keywords.get("attention_mask"), LazyMask):
            call.hand_over(keywords.pop("attention_mask"))
        if not isinstance(call, WholeCall):
            return self.__wrapped__(*arguments, **keywords)
        shard, own = self._shard(call, self.by_name(arguments, keywords))
        with self.running_on(shard, own["position_ids"]):
            results = self.__wrapped__(**own)
        return _gathered(results, call, shard)

    def try_once(self, recurrent_files: list[str]) -> Numbering:
        self.prepare_layers()
        if self.numbering is None:
            trial = Trial(self.module, self.__wrapped__)
            with (
                patches.standing_in(recurrent_files, recurrent.STAND_INS),
                patches.standing_in(self.indexed_files, helpers.STAND_INS),
            ):
                reason = trial.why_not_per_token(with_any_numbering=True)
                if reason is None and recurrent_files and trial.spreads_nan():
                    reason = "it has a recurrent layer other than causal convolutions, the gated delta rule and Mamba-2"
            if reason is not None:
                raise limits.refusal(self.module, reason)
            self.numbering = trial.numbering
            zero.forget_order(self.module)  # no later call has the trial's
        return self.numbering

    @untraced
    def _shard(self, call: WholeCall, keywords: dict[str, Any]) -> tuple[WholeShard, dict[str, Any]]:
        numbering = self.try_once(call.recurrent_files)
        if keywords.get("encoder_hidden_states") is not None:
            raise NotImplementedError("cpattn splits a single sequence, so it takes no encoder_hidden_states")
        shard = call.lay_out(keywords)
        patches.stand_in_for(shard, call.recurrent_files, recurrent.STAND_INS)
        patches.stand_in_for(shard, self.indexed_files, helpers.STAND_INS)
        placement, (batch, length) = shard.placement, shard.structure.shape
        tokens = tokens_in(keywords)
        real = upload(shard.structure.real, tokens.device).long()
        positions = keywords.get("position_ids")
        is_by_place = positions is None and numbering is by_place
        if positions is None and numbering is by_count and shard.has_stated_documents():
            positions = upload(shard.counts_in_documents(), tokens.device)
        if positions is None:
            positions = numbering(self.module, tokens, real)
        if call.given is not None and has_tree(call.given) and not call.has_own_positions:
            numbered = np.arange(length)[None] if is_by_place else shard.structure.on_host.of(positions)
            along_paths = trees.along_paths(call.given, numbered)
            shard.highest_position = int((along_paths[-3:] if along_paths.ndim == 3 else along_paths).max())
            positions = upload(along_paths, positions.device)

        given = {name: x for name, x in keywords.items() if name not in _WITHHELD + CACHES + quirks.IMAGE_INPUTS}
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor) and x.ndim}
        per_token = {name: x for name, x in tensors.items() if x.shape[:2] in ((batch, length), (1, length))}
        if isinstance(placement, InPieces) and (others := sorted(tensors.keys() - per_token.keys())):
            raise NotImplementedError(
                f"the backbone gets {others[0]}, which has no entry for each token, so cpattn cannot lay the batch's "
                "rows end to end; leave it out, or pass skip_logits=False under a fixed cp_size"
            )
        if call.anchors:
            per_token["inputs_embeds"] = tokens + sum(x[:0].sum().to(tokens.dtype) for x in call.anchors)
        per_token["position_ids"] = positions.movedim(0, 2) if positions.ndim == 3 else positions
        own = given | placement.take_all(per_token) | quirks.own_inputs(self, keywords, shard)
        if own["position_ids"].ndim == 3:
            own["position_ids"] = own["position_ids"].movedim(2, 0)

        # With an attention mask, transformers does not take the jumps in this rank's positions for documents.
        held_real = placement.take(real) if placement.has_padding else real.new_ones(placement.held_shape)
        made = keywords.get("attention_mask")
        own["attention_mask"] = shard.handed_on(made, held_real) if isinstance(made, dict) else held_real
        return shard, own | {"use_cache": False} | ({KEYWORD: shard} if self.takes_any_keyword() else {})


def _whole(x: Any, name: str, shard: WholeShard) -> Any:
    """The backbone's result of that name, for all tokens."""
    held_shape = shard.placement.held_shape
    if x is None or (name == "pooler_output" and shard.has_pooled_whole):
        return x
    if name == "pooler_output":
        raise NotImplementedError(quirks.POOLS)
    if isinstance(x, tuple | list):
        return tuple(_whole(each, name, shard) for each in x)
    if name == "router_logits" and x.ndim == 2:  # with the batch's rows end to end
        return shard.whole(x.unflatten(0, held_shape)).flatten(0, 1)
    if not isinstance(x, Tensor) or x.shape[:2] != held_shape:
        raise NotImplementedError(f"the backbone returns {name}, which cpattn cannot gather by tokens")
    return shard.whole(x)


@untraced
def _gathered(results: Any, call: WholeCall, shard: WholeShard) -> Any:
    held_shape = shard.placement.held_shape

    def later(x: Tensor) -> deferred.Deferred:
        source = Source(shard.placement, shard.kept, x.ndim == 2, x.shape[-1], call.copies_weights)
        call.deferred.append(deferred.of_own_part(x, source))
        return call.deferred[-1]

    if not isinstance(results, Mapping):
        if call.own_rows is not None or call.last_columns:
            raise NotImplementedError("the backbone must return a ModelOutput; drop return_dict=False")
        return _whole(results, "a tuple", shard)
    kept: dict[str, Any] = {}
    last: Any = results.get("last_hidden_state")
    if call.own_rows is not None:
        kept["last_hidden_state"] = last.flatten(0, 1).index_select(0, call.own_rows.to(last.device))[None]
    elif call.last_columns:
        kept["last_hidden_state"] = shard.placement.gather_last(last, call.last_columns)
    elif call.results == "deferred" and last is not None and last.ndim == 3 and last.shape[:2] == held_shape:
        kept["last_hidden_state"] = later(last)
        call.hidden_states = kept["last_hidden_state"].source
    routers = results.get("router_logits") or ()
    if kept and routers and all(isinstance(x, Tensor) and x.shape[:-1] == (math.prod(held_shape),) for x in routers):
        kept["router_logits"] = tuple(map(later, routers))
    gathered = {name: _whole(x, name, shard) for name, x in results.items() if name not in kept}
    return replaced(results, **gathered, **{name: x for name, x in kept.items() if name in results})
