"""All that is special to single models, or to one family. A model is known by its attributes, never by its name.

The sections, in order:

    dynamic RoPE, Llama 4, BART     layers that read the sequence's length off their input
    OPT, RoBERTa                    other ways to number the tokens
    BERT, Doge                      modules that need all tokens
    Qwen3-VL                        features of images for the first layers
    ESM, Inkling                    what is refused
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cpattn_kernels.runtime.uploads import upload

from ...sequence import geometry
from ...utils.torch_state import untraced
from .batch.masks import LazyMask
from .batch.shard import Shard, current_shard
from .batch.whole import WholeShard
from .wrapping import Forward

# ---- Layers that read the sequence's length off their input. They get the whole sequence's, and run their own code.

_HIGHEST = "cpattn_highest_position"  # an attribute of the positions, where a recomputed layer still finds it


def _may_follow_length(rotary: Any) -> bool:
    kinds = getattr(rotary, "rope_type", "default")
    return any(kind != "default" for kind in (kinds.values() if isinstance(kinds, dict) else [kinds]))


class _SeesHighestPosition(Forward):
    """Dynamic RoPE and LongRoPE choose their frequencies by the highest position. It is added as one more token."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not _may_follow_length(self.module):
            return self.__wrapped__(*arguments, **keywords)
        keywords = self.by_name(arguments, keywords)
        positions = _with_highest(keywords.get("position_ids"))
        if positions is None:
            return self.__wrapped__(**keywords)

        def without_last(table: Any) -> Tensor:
            if not isinstance(table, Tensor) or table.shape[-2:-1] != positions.shape[-1:]:
                raise NotImplementedError(f"{type(self.module).__name__} does not return a row for each position")
            return table[..., :-1, :].contiguous()

        tables = self.__wrapped__(**keywords | {"position_ids": positions})
        return tuple(map(without_last, tables)) if isinstance(tables, tuple) else without_last(tables)


@untraced
def _with_highest(positions: Tensor | None) -> Tensor | None:
    """`None` in an unsharded call."""
    shard = current_shard()
    if positions is not None and hasattr(shard, "highest_position"):
        setattr(positions, _HIGHEST, shard.highest_position)  # type: ignore[union-attr]
    highest = getattr(positions, _HIGHEST, None)
    if positions is None or highest is None:
        return None
    return torch.cat([positions, positions.new_full((*positions.shape[:-1], 1), highest)], dim=-1)


class _TokensElsewhere:
    """Stands in for a cache. It holds nothing, and tells how many tokens on other ranks come before each token."""

    def __init__(self, counts: Tensor) -> None:
        self._counts = counts

    def get_seq_length(self, layer: int) -> Tensor:
        return self._counts

    def update(self, key: Tensor, value: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        return key, value


class _CountsWholeSequence(Forward):
    """Llama 4's attention sets a token's temperature by its row, plus the length of the cache."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        keywords = self.by_name(arguments, keywords)
        mask = keywords.get("attention_mask")
        if self.module.attn_temperature_tuning and not self.module.use_rope and isinstance(mask, LazyMask):
            name = next(name for name in ("cache", "past_key_values") if name in self.__signature__.parameters)
            keywords = keywords | {name: _tokens_elsewhere(mask.shard, keywords["hidden_states"])}
        return self.__wrapped__(**keywords)


@untraced
def _tokens_elsewhere(shard: Any, hidden_states: Tensor) -> _TokensElsewhere:
    """A trial puts every token first."""
    rows = torch.arange(hidden_states.shape[1], device=hidden_states.device)
    return _TokensElsewhere(upload(shard.own_places(), rows.device) - rows if isinstance(shard, Shard) else -rows)


class _EmbedsGivenPositions(Forward):
    """The decoders of BART and its kin take no `position_ids`. They count their rows, and hand those to this layer."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        positions = _given_positions()
        if positions is None:
            return self.__wrapped__(*arguments, **keywords)
        embedded = self.__wrapped__(**self.by_name(arguments, keywords) | {"position_ids": positions.flatten()})
        return embedded.reshape(*positions.shape, -1)


@untraced
def _given_positions() -> Tensor | None:
    return getattr(current_shard(), "position_ids", None)


def _takes_positions(module: nn.Module) -> bool:
    return "position_ids" in inspect.signature(module.forward).parameters


def wrap_layers(model: nn.Module) -> None:
    """The wrappers pass every unsharded call on."""
    for parent in model.modules():
        for name, module in parent.named_children():
            if isinstance(module.forward, _SeesHighestPosition | _CountsWholeSequence | _EmbedsGivenPositions):
                continue
            if hasattr(module, "rope_type") and _takes_positions(module):
                _SeesHighestPosition(module)
            elif hasattr(module, "attn_temperature_tuning"):
                _CountsWholeSequence(module)
            elif name == "embed_positions" and _takes_positions(module) and not _takes_positions(parent):
                _EmbedsGivenPositions(module)


# ---- The ways in which models number their tokens when no `position_ids` are given.

# From the backbone, its `input_ids` or `inputs_embeds`, and its 2-D `attention_mask`.
Numbering = Callable[[Any, Tensor, Tensor], Tensor]


def by_place(backbone: Any, tokens: Tensor, real: Tensor) -> Tensor:
    return torch.arange(real.shape[1], device=real.device)[None]


def by_real_tokens(backbone: Any, tokens: Tensor, real: Tensor) -> Tensor:
    """As in OPT, whose table has rows for padding before position 0."""
    offset = getattr(getattr(backbone, "embed_positions", None), "offset", 0)
    return (real.cumsum(1) * real - 1).clamp(min=-offset)


def by_embeddings(backbone: Any, tokens: Tensor, real: Tensor) -> Tensor:
    """As in RoBERTa."""
    embeddings = backbone.embeddings
    source = "inputs_embeds" if tokens.is_floating_point() else "input_ids"
    return getattr(embeddings, f"create_position_ids_from_{source}")(tokens, embeddings.padding_idx)


def numberings_of(backbone: Any) -> list[Numbering]:
    has_own = hasattr(getattr(backbone, "embeddings", None), "create_position_ids_from_input_ids")
    return [by_embeddings] if has_own else [by_place, by_real_tokens]


# ---- Modules inside a backbone that need all tokens, under `parallelize`.

POOLS = "the backbone would pool only this rank's tokens; build it without its pooler, and pool its last_hidden_state"
_MAKES_BIAS = "prepare_dynamic_mask"


class GathersInput(Forward):
    """For the pooler of BERT and its kin, which lies inside the backbone and reads the first token."""

    def __call__(self, hidden_states: Tensor) -> Any:
        shard = current_shard()
        if isinstance(shard, WholeShard):
            if hidden_states.ndim != 3:
                raise NotImplementedError(POOLS)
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


def wrap_gathering_modules(backbone: Any) -> list[Forward]:
    wrappers: list[Forward] = []
    if isinstance(getattr(backbone, "pooler", None), nn.Module):
        wrappers.append(GathersInput(backbone.pooler))
    wrappers += [GathersKeyBias(module, _MAKES_BIAS) for module in backbone.modules() if hasattr(module, _MAKES_BIAS)]
    return wrappers


def has_made_bias(attention: nn.Module) -> bool:
    """Whether the mask that this module passes to attention comes from `GathersKeyBias`."""
    return isinstance(vars(attention).get(_MAKES_BIAS), Forward)


# ---- Qwen3-VL adds features to its first layers, with a row for each image token of the batch.

_IS_IMAGE, _IMAGE_FEATURES = "visual_pos_masks", "deepstack_visual_embeds"


def read_on_host(keywords: Mapping[str, Any]) -> list[Any]:
    """The backbone's inputs whose values `own_inputs` needs. They join the step's one read."""
    return [keywords.get(_IS_IMAGE)]


def own_inputs(keywords: Mapping[str, Any], shard: WholeShard) -> dict[str, Any]:
    """This rank's part of the backbone's inputs that do not have the batch's shape."""
    if keywords.get(_IMAGE_FEATURES) is None:
        return {}
    is_image = keywords[_IS_IMAGE]
    numbers = shard.structure.on_host.of(is_image).cumsum().reshape(is_image.shape) - 1
    own_numbers = numbers[:, shard.sharding.positions.numpy()]
    rows = upload(own_numbers[shard.own_part_on_host(is_image) > 0], is_image.device)
    return {_IMAGE_FEATURES: [features[rows.to(features.device)] for features in keywords[_IMAGE_FEATURES]]}


# ---- What cannot be split.


def reasons_to_refuse(config: Any) -> Iterator[str]:
    if getattr(config, "token_dropout", False):  # ESM
        yield "its token_dropout counts the masked tokens of the whole sequence; unset it in the config"


def refuse_keyword(name: str, value: Any) -> None:
    """Of those that a model passes to a layer."""
    if name == "position_bias" and value is not None:  # Inkling
        raise NotImplementedError("the model builds a bias for every pair of tokens, and counts them by its rows")
