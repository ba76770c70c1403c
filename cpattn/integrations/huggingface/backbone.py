"""The backbone under `parallelize`: it shards what comes in, and gathers what goes out."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from cpattn_kernels.runtime.uploads import upload

from ...distributed.sharding import Sharding
from ...sequence import geometry
from ...sequence.mask import has_tree
from ...utils.torch_state import unguarded, untraced
from . import deferred, limits, trees
from .layers import RunsLayers
from .masks import LazyMask
from .positions import Numbering, by_place
from .shard import KEYWORD, current_shard
from .structure import BOUNDARY_KEYS
from .trial import OwnValue, Trial
from .whole import WholeCall, WholeShard
from .wrapping import Forward, replaced

# These speak of the whole sequence. The head acts on them, or the shard has read them.
_WITHHELD = (*BOUNDARY_KEYS, "labels", "shift_labels", "logits_to_keep", "attention_mask", "position_ids")
CACHES = ("cache", "past_key_values", "cache_params")  # in a sharded call, an empty one that the outer model has made
_POOLS = "the backbone would pool only this rank's tokens; build it without its pooler, and pool its last_hidden_state"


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


def _own_deepstack(keywords: Mapping[str, Any], shard: WholeShard) -> list[Tensor]:
    """Qwen3-VL adds features to its first layers, with a row for each image token of the batch."""
    is_image = keywords["visual_pos_masks"]
    numbers = shard.structure.on_host.of(is_image).cumsum().reshape(is_image.shape) - 1
    own_numbers = numbers[:, shard.sharding.positions.numpy()]
    rows = upload(own_numbers[shard.own_part_on_host(is_image) > 0], is_image.device)
    return [features[rows.to(features.device)] for features in keywords["deepstack_visual_embeds"]]


class ShardsTokens(RunsLayers):
    """Takes the whole batch, and runs the layers on this rank's tokens."""

    def __init__(self, module: Any, is_hybrid: bool) -> None:
        super().__init__(module)
        self.numbering: Numbering | None = None  # known once the trial has passed
        self._is_hybrid = is_hybrid

    @unguarded
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        call = current_shard()
        if isinstance(call, OwnValue) and isinstance(keywords.get("attention_mask"), LazyMask):
            keywords["attention_mask"] = None  # in a trial of the model around it, which has made the mask already
        if not isinstance(call, WholeCall):
            return self.__wrapped__(*arguments, **keywords)
        shard, own = self._shard(call, self.by_name(arguments, keywords))
        with self.running_on(shard, own["position_ids"]):
            results = self.__wrapped__(**own)
        return _gathered(results, call, shard)

    def try_once(self) -> Numbering:
        self.prepare_layers()
        if self.numbering is None:
            trial = Trial(self.module, self.__wrapped__)
            reason = trial.why_not_per_token(with_any_numbering=True)
            if reason is None and self._is_hybrid and trial.spreads_nan():
                reason = "it has a recurrent layer other than causal convolutions, the gated delta rule and Mamba-2"
            if reason is not None:
                raise limits.refusal(self.module, reason)
            self.numbering = trial.numbering
        return self.numbering

    @untraced
    def _shard(self, call: WholeCall, keywords: dict[str, Any]) -> tuple[WholeShard, dict[str, Any]]:
        numbering = self.try_once()
        if keywords.get("encoder_hidden_states") is not None:
            raise NotImplementedError("cpattn splits a single sequence, so it takes no encoder_hidden_states")
        shard = call.lay_out(keywords)
        sharding, (batch, length) = shard.sharding, shard.structure.shape
        tokens = keywords["inputs_embeds" if keywords.get("input_ids") is None else "input_ids"]
        real = upload(shard.structure.real, tokens.device).long()
        positions = keywords.get("position_ids")
        is_by_place = positions is None and numbering is by_place
        if positions is None:
            positions = numbering(self.module, tokens, real)
        if call.given is not None and has_tree(call.given) and not call.has_own_positions:
            numbered = np.arange(length)[None] if is_by_place else shard.structure.on_host.of(positions)
            along_paths = trees.along_paths(call.given, numbered)
            shard.highest_position = int((along_paths[-3:] if along_paths.ndim == 3 else along_paths).max())
            positions = upload(along_paths, positions.device)

        def own_part(x: Any) -> Any:
            is_per_token = isinstance(x, Tensor) and x.shape[:2] in ((batch, length), (1, length))
            return sharding.shard(x, 1) if is_per_token else x

        own = {name: own_part(x) for name, x in keywords.items() if name not in _WITHHELD + CACHES}
        if keywords.get("deepstack_visual_embeds") is not None:
            own["deepstack_visual_embeds"] = _own_deepstack(keywords, shard)
        # With an attention mask, transformers does not take the jumps in this rank's positions for documents.
        made = keywords.get("attention_mask")
        own["attention_mask"] = shard.handed_on(made) if isinstance(made, dict) else sharding.shard(real, 1)
        own |= {"position_ids": sharding.shard(positions, -1), "use_cache": False}
        return shard, own | ({KEYWORD: shard} if self.takes_any_keyword() else {})


def _whole_tokens(sharding: Sharding, batch: int, x: Tensor) -> Tensor:
    """Router logits have the batch's rows end to end."""
    if x.ndim == 2:
        return sharding.unshard(x.unflatten(0, (batch, -1)), 1).flatten(0, 1)
    return sharding.unshard(x, 1)


@untraced
def _gathered(results: Any, call: WholeCall, shard: WholeShard) -> Any:
    (batch, length), rows = shard.structure.shape, len(shard.sharding.positions)

    def whole(x: Any, name: str) -> Any:
        if x is None or (name == "pooler_output" and shard.has_pooled_whole):
            return x
        if name == "pooler_output":
            raise NotImplementedError(_POOLS)
        if isinstance(x, tuple | list):
            return tuple(whole(each, name) for each in x)
        if name == "router_logits" and x.ndim == 2:
            return _whole_tokens(shard.sharding, batch, x)
        if not isinstance(x, Tensor) or x.shape[:2] != (batch, rows):
            raise NotImplementedError(f"the backbone returns {name}, which cpattn cannot gather by tokens")
        return shard.sharding.unshard(x, 1)

    def later(x: Tensor) -> deferred.Deferred:
        leading = (batch, length) if x.ndim == 3 else (batch * length,)
        gather = partial(_whole_tokens, shard.sharding, batch)
        return deferred.of_own_part(
            x, deferred.Source(shard.sharding, gather, leading, x.shape[-1], call.copies_weights)
        )

    if not isinstance(results, Mapping):
        if call.results == "sharded":
            raise NotImplementedError("the backbone must return a ModelOutput; drop return_dict=False")
        return whole(results, "a tuple")
    kept: dict[str, Any] = {}
    last = results.get("last_hidden_state")
    if call.results == "sharded":
        kept["last_hidden_state"] = last
    elif call.results == "deferred" and last is not None and last.ndim == 3 and last.shape[:2] == (batch, rows):
        kept["last_hidden_state"] = later(last)
        call.hidden_states = kept["last_hidden_state"].source
    routers = results.get("router_logits") or ()
    if kept and routers and all(isinstance(x, Tensor) and x.shape[:-1] == (batch * rows,) for x in routers):
        kept["router_logits"] = tuple(map(later, routers))
    return replaced(results, **{name: kept[name] if name in kept else whole(x, name) for name, x in results.items()})


class GathersInput(Forward):
    """For the pooler of BERT and its kin, which lies inside the backbone and reads the first token."""

    def __call__(self, hidden_states: Tensor) -> Any:
        shard = current_shard()
        if isinstance(shard, WholeShard):
            if hidden_states.ndim != 3:
                raise NotImplementedError(_POOLS)
            hidden_states = shard.sharding.unshard(hidden_states, 1)
            shard.has_pooled_whole = True
        return self.__wrapped__(hidden_states)


class GathersKeyBias(Forward):
    """For Doge's `prepare_dynamic_mask`, which makes a dense bias from a number for each key."""

    @untraced
    def __call__(self, hidden_states: Tensor, dt_states: Tensor, attention_mask: Any = None, **keywords: Any) -> Any:
        if isinstance(attention_mask, LazyMask):
            shard, mask, attention_mask = attention_mask.shard, attention_mask.resolve(), None
            if not isinstance(shard, WholeShard):  # a trial
                return dt_states[:, :, None]
            sharding, length = shard.sharding, shard.structure.shape[1]
            attention_mask = geometry.visible_rows(mask, sharding.positions, length, length).to(dt_states.device)
            dt_states = sharding.unshard(dt_states, 2)
        return self.__wrapped__(hidden_states, dt_states, attention_mask=attention_mask, **keywords)
