"""Megatron's layer of latent attention (MLA), which hands `CoreAttention` its latent in place of keys and values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

from ...utils import torch_state
from .attention import CoreAttention

_WITH_NORM = "TELayerNormColumnParallelLinear"
_LINEAR_LAYERS = ("ColumnParallelLinear", "TEColumnParallelLinear", _WITH_NORM)
# Under these, Megatron needs the projection's own call, or the keys that it makes.
_NEEDS_KEYS = ("fp8", "fp4", "delay_wgrad_compute", "cache_mla_latents", "fine_grained_activation_offloading")


def _is_linear(projection: Any) -> bool:
    """A hook before its call may stay: by that, Megatron waits for its weight."""
    kind = type(projection)
    is_known = kind.__module__.startswith("megatron.core.") and kind.__name__ in _LINEAR_LAYERS
    has_later_hooks = len(torch_state.hooks_of(projection)) > len(list(torch_state.forward_pre_hooks(projection)))
    return is_known and not has_later_hooks and "forward" not in vars(projection)


def _normalized(projection: Any, x: Tensor) -> Tensor:
    """TransformerEngine's layer has the latent's norm inside it."""
    if type(projection).__name__ != _WITH_NORM:
        return x
    weight = projection.layer_norm_weight + 1 if projection.zero_centered_gamma else projection.layer_norm_weight
    if projection.normalization == "RMSNorm":
        return rms_norm(x, x.shape[-1:], weight, projection.eps)
    return layer_norm(x, x.shape[-1:], weight, projection.layer_norm_bias, projection.eps)


class LatentSelfAttention(MLASelfAttention):
    """Megatron's own code still makes the queries, and rotates the shared key."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # `CoreAttention` tells a latent from keys by its shape.
        looks_like_keys = (self.num_attention_heads_per_partition, self.q_head_dim) == (1, self.config.kv_lora_rank)
        if isinstance(self.core_attention, CoreAttention) and not looks_like_keys:
            self.core_attention.up_projection = self._up_projection

    def _up_projection(self) -> Tensor:
        return self.linear_kv_up_proj.weight

    def _sends_latent(self) -> bool:
        config = self.config
        if config.context_parallel_size == 1 or getattr(self.core_attention, "up_projection", None) is None:
            return False
        needs_keys = self.recompute_up_proj or any(getattr(config, name, None) for name in _NEEDS_KEYS)
        return not needs_keys and _is_linear(self.linear_kv_up_proj)

    @contextmanager
    def _without_projection(self) -> Iterator[list[Tensor]]:
        """The projection gives zeros. The list gets what it would have multiplied."""
        projection, latents = self.linear_kv_up_proj, []
        tensor_group = self.pg_collection.tp

        def forward(x: Tensor) -> tuple[Tensor, None]:
            x = _normalized(projection, x)
            if self.config.sequence_parallel:
                latents.append(tensor_parallel.gather_from_sequence_parallel_region(x, group=tensor_group))
            else:
                latents.append(tensor_parallel.copy_to_tensor_model_parallel_region(x, group=tensor_group))
            return x.new_zeros(*latents[-1].shape[:-1], len(projection.weight)), None

        projection.forward = forward
        try:
            yield latents
        finally:
            del projection.forward

    def get_query_key_value_tensors(self, *arguments: Any, **keywords: Any) -> Any:
        """The latent takes the place of the keys, and one head's key, with its rotary part, that of the values."""
        is_inference = len(arguments) > 4 or any(keywords.get(f"inference_{x}") for x in ("context", "params"))
        if is_inference or not self._sends_latent():
            return super().get_query_key_value_tensors(*arguments, **keywords)
        with self._without_projection() as latents:
            query, key, _, *others = super().get_query_key_value_tensors(*arguments, **keywords)
        (latent,) = latents
        if latent.requires_grad:  # of a strided gradient, Megatron would sum only a copy over the tensor-parallel ranks
            latent.register_hook(Tensor.contiguous)
        return query, latent.unsqueeze(-2), key[..., :1, :].clone(), *others
