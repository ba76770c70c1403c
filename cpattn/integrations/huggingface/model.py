"""Switching a model to cpattn, and refusing one that would come out wrong."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ...utils import checks
from .attention import LazyMask, attend, find_shard
from .batch import KEYWORD, Sealed

_PLAIN_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")


def _reasons(model: Any) -> Iterator[str]:
    config = model.config.get_text_config()
    if getattr(model.config, "is_encoder_decoder", False):
        yield "it has an encoder, and shard_batch splits a single sequence"
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - set(_PLAIN_LAYERS)):
        yield f"its {others[0]} layers need the whole sequence"
    if getattr(model, "_is_stateful", False):
        yield "its recurrent layers need the whole sequence"
    if not model._can_set_attn_implementation():
        yield "it computes attention itself, not through transformers' AttentionInterface"


def _carrying(shard: Any, attention_mask: Tensor) -> dict[str, Any]:
    """The keywords that bring `shard` to attention. A boolean mask reaches the mask function as the same object."""
    mask = attention_mask != 0
    setattr(mask, KEYWORD, shard)
    return {"attention_mask": mask, KEYWORD: shard}


def _own_value(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *rest: Any, **keywords: Any
) -> Any:
    """Stands in for attention: each token's result depends on its own query, key and value alone."""
    if not find_shard(attention_mask, keywords):
        raise NotImplementedError("it passes neither its keywords nor its mask on to attention")
    keywords[KEYWORD] = None
    attend(module, query, key, value, getattr(attention_mask, "dense", attention_mask), *rest, **keywords)  # to refuse
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return (value * (1 + (query + key).mean(3, keepdim=True).tanh())).transpose(1, 2).contiguous(), None


def _trial(model: Any) -> str | None:
    """Apart from attention, a token's result must depend only on the token and its position, not on its row."""
    weight = model.get_input_embeddings().weight
    if any(type(each.data) is not Tensor or each.is_meta for each in model.parameters()):  # it cannot run alone
        return None if model.is_backend_compatible() else "it can be tried only before it is sharded or made on meta"
    order = torch.tensor([5, 2, 7, 0, 3, 6, 1, 4], device=weight.device)
    modes = {module: module.training for module in model.modules()}
    model.eval().set_attn_implementation("cpattn_trial")

    def run(rows: Tensor, **given: Tensor) -> Tensor:
        given |= _carrying(True, torch.ones_like(rows)[None])
        results = model(input_ids=(rows[None] + 11) % len(weight), use_cache=False, **given)[:]
        return next(x for x in results if x.ndim)[0].float()  # a router's loss comes first

    try:
        with torch.no_grad():
            in_order = run(order.sort().values)
            shuffled = run(order, position_ids=order[None])
    except (NotImplementedError, AttributeError, TypeError) as error:
        return f"a trial call failed: {error}"
    finally:
        for module, mode in modes.items():
            module.training = mode
    tolerance = 1e-4 if weight.element_size() > 2 and not torch.is_autocast_enabled(weight.device.type) else 2e-2
    is_per_token = in_order.shape == shuffled.shape and in_order.ndim >= 2
    if not is_per_token or (in_order[order] - shuffled).norm() > tolerance * in_order.norm():
        return "it mixes tokens outside attention, or its positions are not position_ids that count from 0"
    return None


def _open_batch(model: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    sealed = keywords.get("attention_mask")
    if not isinstance(sealed, Sealed):
        return None
    if model.config._attn_implementation != "cpattn":
        raise ValueError("the model's attention was changed after huggingface.enable; call that again")
    if keywords[KEYWORD].sharding.layout.ranks > 1:
        _check_batch(model, keywords)
    return arguments, keywords | _carrying(keywords[KEYWORD], sealed.mask)


def _check_batch(model: Any, keywords: dict[str, Any]) -> None:
    """Refuse what goes wrong only at some lengths or settings."""
    shard = keywords[KEYWORD]
    config = model.config.get_text_config()
    least, most = min(shard.highest_positions), max(shard.highest_positions)
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(each for each in rope.values() if isinstance(each, dict))]:
        # These choose their frequencies by the highest position on the rank.
        kind = parameters.get("rope_type", "")
        scales_apart = "dynamic" in kind and most >= config.max_position_embeddings and least < most
        switches_apart = kind == "longrope" and least < parameters["original_max_position_embeddings"] <= most
        if scales_apart or switches_apart:
            raise ValueError(
                f"at this length the ranks would disagree on {kind} RoPE; use a fixed scaling, such as yarn"
            )
    if getattr(config, "attn_temperature_tuning", False) and shard.sharding.layout.seq_len >= config.floor_scale:
        raise ValueError("attn_temperature_tuning counts a rank's own tokens, not positions; unset it in the config")
    if keywords.get("output_router_logits", getattr(config, "output_router_logits", False)):
        raise ValueError("the router's balancing loss would see only this rank's tokens; unset output_router_logits")


def enable(model: nn.Module) -> None:
    """Make a decoder of transformers use cpattn, or raise with the reason why it would come out wrong.

    Call it before DDP or FSDP. It runs the model on eight tokens, twice. `model` may be a wrapper, such as PEFT's.
    """
    checks.instance("model", model, nn.Module)
    inner = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"model must be a transformers PreTrainedModel, got {type(model).__name__}")
    before = inner.config._attn_implementation
    for name, function in (("cpattn", attend), ("cpattn_trial", _own_value)):
        AttentionInterface.register(name, function)
        AttentionMaskInterface.register(name, LazyMask)  # without this, padding would vanish silently
    reason: str | None = "its trial call failed"
    try:
        reason = next(_reasons(inner), None) or _trial(inner)
    finally:
        if reason is None or inner.config._attn_implementation != before:
            inner.set_attn_implementation(before if reason else "cpattn")
    if reason:
        raise ValueError(f"cpattn cannot shard {type(inner).__name__}: {reason}")
    for module in {inner, inner.base_model}:  # wrappers may call the first one's `forward`, past its hooks
        module.register_forward_pre_hook(_open_batch, with_kwargs=True)
