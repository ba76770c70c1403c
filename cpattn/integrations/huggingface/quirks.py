"""All that is special to single models, or to one family. A model is known by its attributes, never by its name.

The sections, in order:

    dynamic RoPE, Llama 4, BART     layers that read the sequence's length off their input
    OPT, RoBERTa, DeepSeek V4       other ways to number the tokens
    BERT, Doge, Qwen4               modules that need other tokens
    Qwen3-VL                        features of images for the first layers
    PEFT                            adapters by row, copied layers, and activated adapters
    ESM, Kolibri, Inkling           what is refused
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from cpattn_kernels.runtime.uploads import upload

from ...recurrent.functional import causal_conv1d
from ...sequence import geometry
from ...utils.torch_state import forward_pre_hooks, untraced
from .batch.masks import LazyMask
from .batch.placement import Placement
from .batch.shard import KEYWORD, Shard, current_shard
from .batch.whole import WholeCall, WholeShard
from .wrapping import Forward

# ---- Layers that read the sequence's length off their input. They get the whole sequence's, and run their own code.

_HIGHEST = "cpattn_highest_position"  # an attribute of the positions, where a recomputed layer still finds it


def _rope_kinds(rotary: Any) -> list[str]:
    kinds = getattr(rotary, "rope_type", "default")
    return list(kinds.values()) if isinstance(kinds, dict) else [kinds]


def _may_follow_length(rotary: Any) -> bool:
    return any(kind != "default" for kind in _rope_kinds(rotary))


def follows_length(rotary: Any) -> bool:
    """As transformers tells those kinds."""
    return any("dynamic" in kind or kind == "longrope" for kind in _rope_kinds(rotary))


def has_rope_by_length(model: nn.Module) -> bool:
    return any(map(follows_length, model.modules()))


class _SeesHighestPosition(Forward):
    """Dynamic RoPE and LongRoPE choose their frequencies by the highest position. It is added as one more token.

    Where each rank has a batch of its own, the tables are made on that rank, and sent after the tokens.
    """

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not _may_follow_length(self.module):
            return self.__wrapped__(*arguments, **keywords)
        keywords = self.by_name(arguments, keywords)
        positions, placement = _with_highest(self.module, keywords.get("position_ids"))
        if positions is None:
            return self.__wrapped__(**keywords)

        def without_last(table: Any) -> Tensor:
            if not isinstance(table, Tensor) or table.shape[-2:-1] != positions.shape[-1:]:
                raise NotImplementedError(f"{type(self.module).__name__} does not return a row for each position")
            table = table[..., :-1, :]
            return table.contiguous() if placement is None else _held(placement, table)

        tables = self.__wrapped__(**keywords | {"position_ids": positions})
        return tuple(map(without_last, tables)) if isinstance(tables, tuple) else without_last(tables)


@untraced
def _with_highest(rotary: Any, positions: Tensor | None) -> tuple[Tensor | None, Placement | None]:
    """`None` in an unsharded call. With a placement, they are the positions of this rank's batch."""
    shard: Any = current_shard()
    if positions is not None and hasattr(shard, "highest_position"):
        is_away = isinstance(shard, WholeShard) and shard.placement.has_own_batch and follows_length(rotary)
        setattr(positions, _HIGHEST, (shard.highest_position, shard.placement if is_away else None))
    highest, placement = getattr(positions, _HIGHEST, (None, None))
    if positions is None or highest is None:
        return None, None
    if placement is not None:
        positions = placement.gather(positions.movedim((-2, -1), (0, 1))).movedim((0, 1), (-2, -1))
    return torch.cat([positions, positions.new_full((*positions.shape[:-1], 1), highest)], dim=-1), placement


@untraced
def _held(placement: Placement, table: Tensor) -> Tensor:
    """`table` is `[..., batch, seq, width]`."""
    return placement.take(table.movedim((-3, -2), (0, 1))).movedim((0, 1), (-3, -2))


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


def by_count(backbone: Any, tokens: Tensor, real: Tensor) -> Tensor:
    """As in DeepSeek V4, whose pooled keys have such positions whatever those of the tokens are."""
    return (real.cumsum(1) - 1).clamp(min=0)


def numberings_of(backbone: Any) -> list[Numbering]:
    if any(hasattr(module, "compress_rate") for module in backbone.modules()):
        return [by_count]
    has_own = hasattr(getattr(backbone, "embeddings", None), "create_position_ids_from_input_ids")
    return [by_embeddings] if has_own else [by_place, by_real_tokens]


# ---- Modules inside a backbone that need other tokens, under `parallelize`.

POOLS = "the backbone would pool only this rank's tokens; build it without its pooler, and pool its last_hidden_state"
_MAKES_BIAS = "prepare_dynamic_mask"


class GathersInput(Forward):
    """For the pooler of BERT and its kin, which lies inside the backbone and reads the first token."""

    def __call__(self, hidden_states: Tensor) -> Any:
        shard = current_shard()
        if isinstance(shard, WholeShard):
            if hidden_states.ndim != 3:
                raise NotImplementedError(POOLS)
            hidden_states = shard.whole(hidden_states)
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


class SeesEarlierTokens(Forward):
    """For the embedding of Qwen4's n-grams. Each token becomes a row of its own, after the few tokens before it."""

    def __call__(self, input_ids: Tensor, cache: Any, **keywords: Any) -> Any:
        shard = keywords.get(KEYWORD) or current_shard()
        if shard is None or isinstance(shard, WholeCall):
            return self.__wrapped__(input_ids, cache, **keywords)
        return self.__wrapped__(self._ngrams(shard, input_ids).flatten(0, 1), None)[:, -1].unflatten(0, input_ids.shape)

    @untraced
    def _ngrams(self, shard: Any, input_ids: Tensor) -> Tensor:
        """A convolution with one tap for each channel shifts the ids. Before a document, they are the end token."""
        size, end = self.module.ngram_size, self.module.eos_token_id
        x = (input_ids - end).double()[:, :, None].expand(-1, -1, size)
        taps = torch.eye(size, dtype=x.dtype, device=x.device)
        return shard.recur(causal_conv1d, {"x": x}, weight=taps).round().long() + end


def wrap_gathering_modules(backbone: Any) -> list[Forward]:
    wrappers: list[Forward] = []
    if isinstance(getattr(backbone, "pooler", None), nn.Module):
        wrappers.append(GathersInput(backbone.pooler))
    wrappers += [GathersKeyBias(module, _MAKES_BIAS) for module in backbone.modules() if hasattr(module, _MAKES_BIAS)]
    return wrappers + [SeesEarlierTokens(each) for each in backbone.modules() if hasattr(each, "ngram_embedding")]


def needs_rows(backbone: nn.Module) -> bool:
    """Whether its tokens must stay in the rows of their batch."""
    return any(hasattr(module, _MAKES_BIAS) for module in backbone.modules())


def has_made_bias(attention: nn.Module) -> bool:
    """Whether the mask that this module passes to attention comes from `GathersKeyBias`."""
    return isinstance(vars(attention).get(_MAKES_BIAS), Forward)


# ---- Qwen3-VL adds features to its first layers, with a row for each image token of the batch.

IMAGE_INPUTS = _IS_IMAGE, _IMAGE_FEATURES = "visual_pos_masks", "deepstack_visual_embeds"


def own_inputs(backbone: Forward, keywords: Mapping[str, Any], shard: WholeShard) -> dict[str, Any]:
    """Held features, with zeros at the tokens of text. They take the place of the inputs in `IMAGE_INPUTS`."""
    if _IMAGE_FEATURES not in backbone.__signature__.parameters:
        return {}
    placement, layers = shard.placement, keywords.get(_IMAGE_FEATURES) or []
    shared = placement.share("their images", [(x.shape[1], x.dtype, x.requires_grad) for x in layers])
    if not any(shared):
        return {}
    if layers:
        is_image = keywords[_IS_IMAGE].flatten()
        numbers = (is_image.cumsum(0) * is_image).index_select(0, upload(placement.sources, is_image.device))
        rows = [pad(x, (0, 0, 1, 0)).index_select(0, numbers.to(x.device)) for x in layers]
    else:
        zeros = partial(torch.zeros, len(placement.sources), device=placement.device)
        rows = [zeros(width, dtype=dtype, requires_grad=has_grad) for width, dtype, has_grad in max(shared, key=len)]
    everywhere = torch.ones(placement.held_shape, dtype=torch.bool, device=placement.device)
    return {_IS_IMAGE: everywhere, _IMAGE_FEATURES: [placement.send(x).flatten(0, 1) for x in rows]}


# ---- PEFT. For adapters by row, it hooks its layers with a value for each row of the batch.


def _hooked_values(model: nn.Module) -> Iterator[str]:
    for module in model.modules():
        for hook in forward_pre_hooks(module):
            yield from getattr(hook, "keywords", ())


def has_adapters_by_row(model: nn.Module) -> bool:
    """PEFT takes their names only in evaluation."""
    return hasattr(model, "peft_config") and not model.training and "adapter_names" in _hooked_values(model)


def copied_configs(model: Any) -> list[Any]:
    """PEFT copies a text layer in `modules_to_save` together with its config."""
    copies = (module for name, module in model.named_modules() if "modules_to_save" in name.split("."))
    configs = (vars(module).get("config") for module in copies)
    return [config for config in configs if type(config) is type(model.config.get_text_config())]


def refuse_activated_adapters(model: nn.Module) -> None:
    configs = getattr(model, "peft_config", {}).values()
    if any(getattr(each, "alora_invocation_tokens", None) for each in configs):
        raise NotImplementedError(
            "an activated LoRA counts its tokens from the end of the row, of which a rank has only a part; "
            "use a plain LoRA, or train without cpattn"
        )


# ---- What cannot be split.


def reasons_to_refuse(config: Any) -> Iterator[str]:
    if getattr(config, "token_dropout", False):  # ESM
        yield "its token_dropout counts the masked tokens of the whole sequence; unset it in the config"
    if getattr(config, "index_pool_size", None) is not None:  # Kolibri
        yield "its indexer chooses in two stages, and hands a mask of all queries and groups from layer to layer"


def refuse_keyword(name: str, value: Any) -> None:
    """Of those that a model passes to a layer."""
    if name == "position_bias" and value is not None:  # Inkling
        raise NotImplementedError("the model builds a bias for every pair of tokens, and counts them by its rows")
