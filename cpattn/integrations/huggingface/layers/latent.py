"""Layers with latent attention (MLA) hand cpattn their latent, and do not expand it to keys and values."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ....utils import torch_state
from .. import internals, zero
from ..batch.masks import LazyMask
from ..checks.trial import OwnValue
from ..wrapping import Forward

_THREAD = threading.local()


class Latent(NamedTuple):
    """The arguments of `latent_attention` that take the place of keys and values."""

    latent: Tensor
    k_rope: Tensor
    up_proj: Tensor


def _has_foreign_code(module: nn.Module) -> bool:
    are_known = (
        torch_state.is_fsdp_hook(each) or zero.is_from_deepspeed(each) for each in torch_state.hooks_of(module)
    )
    return "forward" in vars(module) or not all(are_known)


def _is_lora(module: nn.Module) -> bool:
    return internals.file_and_name(module) in internals.LORA_LAYERS


def _adapters(lora: Any) -> list[str]:
    """Those that its `forward` adds."""
    return [] if lora.disable_adapters or lora.merged else [x for x in lora.active_adapters if x in lora.lora_A]


def _is_linear(module: Any) -> bool:
    """Whether it multiplies by a matrix and does nothing else, dropout aside. A hook may do anything."""
    if _has_foreign_code(module):
        return False
    if not _is_lora(module):
        return internals.file_and_name(module) in internals.LINEAR_LAYERS and module.bias is None
    names = _adapters(module)
    variants = [type(module.lora_variant[name]).__name__ for name in names if name in module.lora_variant]
    parts = [module.base_layer, *(each[name] for name in names for each in (module.lora_A, module.lora_B))]
    return all(map(_is_linear, parts)) and set(variants) <= {internals.DORA}


def _has_dropout(module: Any) -> bool:
    dropouts = [module.lora_dropout[name] for name in _adapters(module)] if _is_lora(module) else []
    return any(each.training and not isinstance(each, nn.Identity) for each in dropouts)


def _matrix(module: Any, like: Tensor) -> Tensor:
    """Of a linear module. A call gives it with its adapters, and gathers the weights that FSDP or ZeRO has sharded."""
    if type(module) is nn.Linear and not zero.is_partitioned(module):
        return module.weight
    return module(torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)).T


def _widened(lora: Any, latent: Tensor) -> tuple[Tensor, Tensor]:
    """Under dropout an adapter differs from token to token. So its few inner numbers join the latent."""
    latents, matrices = [latent], [_matrix(lora.base_layer, latent)]
    for name in _adapters(lora):
        first, second = lora.lora_A[name], lora.lora_B[name]
        inner = first(lora.lora_dropout[name](latent.to(first.weight.dtype)))
        latents.append((inner * lora.scaling[name]).to(latent.dtype))
        matrices.append(_matrix(second, inner).to(matrices[0].dtype))
    return torch.cat(latents, dim=-1), torch.cat(matrices, dim=1)


def _as_latent(projection: Any, latent: Tensor, k_rope: Tensor) -> Latent | None:
    """`None` if the projection must itself run on every token."""
    if not _is_linear(projection):
        return None
    if not _has_dropout(projection):
        return Latent(latent, k_rope, _matrix(projection, latent))
    if projection.lora_variant or torch_state.hooks_of(projection):
        return None
    latent, matrix = _widened(projection, latent)
    return Latent(latent, k_rope, matrix)


class _TouchedKeysError(NotImplementedError, AttributeError):
    def __init__(self) -> None:
        super().__init__("the model computes with its expanded keys, which cpattn does not build")


class Unexpanded:
    """Stands for both the keys and the values. The layer may only read their length, and pass them to attention."""

    def __init__(self, parts: Latent) -> None:
        self.parts = parts
        self.shape = len(parts.latent), None, parts.latent.shape[1], None

    def __getattr__(self, name: str) -> NoReturn:
        raise _TouchedKeysError

    def __getitem__(self, index: Any) -> NoReturn:
        raise _TouchedKeysError

    @classmethod
    def __torch_function__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise _TouchedKeysError


class _KeepsLatent(Forward):
    """For the method that expands. It takes `[batch, 1, seq, dim]`."""

    def __call__(self, latent: Tensor, k_rope: Tensor) -> tuple[Any, Any]:
        is_sharded = getattr(_THREAD, "is_in_sharded_layer", False)
        parts = _as_latent(internals.up_projection(self.module), latent[:, 0], k_rope[:, 0]) if is_sharded else None
        return self.__wrapped__(latent, k_rope) if parts is None else (Unexpanded(parts),) * 2


class _MayKeepLatent(Forward):
    """Only its mask tells a layer that its call is sharded, when activation checkpointing runs it again."""

    needs_keys = False  # as a trial has shown

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        masks = [x for x in (*arguments, *keywords.values()) if isinstance(x, LazyMask)]
        if not masks or self.needs_keys:
            return self.__wrapped__(*arguments, **keywords)
        return self._sharded(masks[0], arguments, keywords)

    @torch_state.unguarded
    def _sharded(self, mask: LazyMask, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        _THREAD.is_in_sharded_layer = True
        try:
            return self.__wrapped__(*arguments, **keywords)
        except (_TouchedKeysError, TypeError):  # an operator, such as `*`, raises the second
            if not isinstance(mask.shard, OwnValue):
                raise
            self.needs_keys = True
        finally:
            _THREAD.is_in_sharded_layer = False
        return self.__wrapped__(*arguments, **keywords)


def wrap_layers(model: nn.Module) -> None:
    """The wrappers pass every unsharded call on."""
    for module in model.modules():
        if internals.EXPAND not in vars(module) and internals.expands_as_known(module):
            _KeepsLatent(module, internals.EXPAND)
            _MayKeepLatent(module)
