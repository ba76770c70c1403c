"""`CoreAttention`: `DotProductAttention` as Megatron builds and calls it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.utils import is_layer_window_attention, make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from ... import fp8
from ...modules.te import tensors
from ...modules.te.batch import MaskArgs, describe
from ...modules.te.dot_product import DotProductAttention
from ...modules.te.groups import on_other_group
from ...ops import latent
from ...ops.call import Call
from ...utils import checks
from ...utils.torch_state import untraced
from . import dense_masks, settings
from .batch import group_of_batch

_OWN_GROUP = "the module's own"
_OFFSETS = ("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")
_TOKEN_ORDERS = {"zigzag": "dual_chunk_swap", "contiguous": "no_load_balance"}


def _cp_group(strategy: str, pg_collection: Any) -> Any:
    if strategy != "a2a+p2p":
        return pg_collection.cp if pg_collection else parallel_state.get_context_parallel_group()
    groups = pg_collection.hcp if pg_collection else parallel_state.get_hierarchical_context_parallel_groups()
    if not groups:
        raise ValueError("cp_comm_type='a2a+p2p' needs hierarchical_context_parallel_sizes")
    return groups


class CoreAttention(DotProductAttention):
    """Goes into a layer spec as `core_attention`. Megatron builds and calls it.

    It takes the constructor of Megatron's own `DotProductAttention`, and raises for a setting in `config` that it
    cannot honour. docs/megatron.md lists the settings.
    """

    up_projection: Callable[[], Tensor] | None = None  # of the layer around it, if that may pass its latent

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        cp_comm_type: str | None = None,
        pg_collection: Any = None,
        num_splits: int | None = None,  # a hint
    ) -> None:
        settings.check_config(config)
        settings.fp8_recipe(config, layer_number)  # for its checks
        self.config = config
        strategy = cp_comm_type or "p2p"
        cp_group = _cp_group(strategy, pg_collection) if config.context_parallel_size > 1 else None
        tp_group = pg_collection.tp if pg_collection else parallel_state.get_tensor_model_parallel_group(False)
        windowed = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        tracker = tensor_parallel.get_cuda_rng_tracker
        super().__init__(
            num_attention_heads=config.num_attention_heads,
            kv_channels=(k_channels or config.kv_channels, v_channels or config.kv_channels),
            num_gqa_groups=max(config.num_query_groups, config.tensor_model_parallel_size),  # fewer are repeated
            attention_dropout=config.attention_dropout if attention_dropout is None else attention_dropout,
            attn_mask_type=attn_mask_type.name,
            window_size=config.window_size if windowed else None,
            sequence_parallel=config.sequence_parallel,
            tp_size=config.tensor_model_parallel_size,
            get_rng_state_tracker=tracker if tracker().is_initialized() else None,
            tp_group=tp_group,
            layer_number=layer_number,
            attention_type=attention_type,
            cp_group=cp_group,
            cp_comm_type=strategy,
            softmax_scale=softmax_scale,
            softmax_type=config.softmax_type,
            return_max_logit=config.qk_clip or config.log_max_attention_logit,
            softcap=getattr(config, "attn_logit_softcapping", None) or 0.0,
        )
        self._strategy = strategy
        self._tp_group = tp_group
        self.current_max_attn_logits: Tensor | None = None
        if self.softmax_offset is not None:
            device = "cpu" if config.use_cpu_initialization else self.softmax_offset.device
            self.softmax_offset = nn.Parameter(self.softmax_offset.to(device, config.params_dtype))
            tensor_parallel.set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: Sequence[int] | None,
        cp_stream: torch.cuda.Stream | None,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: Any = None,
    ) -> None:
        """By default the token order is the config's `attention_cp_layout`."""
        if load_balancing_strategy is None:
            layout = getattr(self.config, "attention_cp_layout", "zigzag")
            checks.one_of("attention_cp_layout", layout, tuple(_TOKEN_ORDERS))
            load_balancing_strategy = _TOKEN_ORDERS[layout]
        super().set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type, load_balancing_strategy)

    def _is_deterministic(self) -> bool:
        return bool(self.config.deterministic_mode)

    def _is_latent(self, key: Any) -> bool:
        return self.up_projection is not None and key.shape[-2:] == (1, self.config.kv_lora_rank)

    def _batch_first(self, layers: tensors.Layers, qkv_format: str, interleave_dim: int) -> Any:
        query, key, value, _, _ = layers
        if not self._is_latent(key):
            return super()._batch_first(layers, qkv_format, interleave_dim)
        form, _ = tensors.formats(qkv_format)
        given: dict[str, Any] = {"query": query, "key": key, "value": value}
        return tuple(tensors.batch_first(name, x, form, *x.shape[-2:]) for name, x in given.items()), form, None

    def _prepare(self, q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any) -> Call:
        if self.up_projection is not None and self._is_latent(k):
            inputs = latent.as_inputs(q, k[:, :, 0], v[:, :, 0, self.config.qk_head_dim :], self.up_projection())
            q, k, v, options["up"] = inputs["q"], inputs["k"], inputs["v"], inputs.get("up")
        return super()._prepare(q, k, v, *arguments, **options)

    def _on_group_of(self, packed_seq_params: Any) -> AbstractContextManager[None]:
        group = group_of_batch(packed_seq_params, default=_OWN_GROUP)
        if group is _OWN_GROUP:
            return nullcontext()
        return on_other_group(self, group, cp_comm_type=self._strategy.removeprefix("a2a+"))

    def _precision(self) -> AbstractContextManager[None]:
        recipe = settings.fp8_recipe(self.config, self.layer_number or 1)
        return nullcontext() if recipe is None else fp8.fp8_autocast(True, recipe)

    @untraced
    def _mask_type_that_obeys(self, hidden: Tensor, kind: str, form: str, q: Tensor, offsets: dict[str, Any]) -> str:
        """Megatron's own attention applies a given mask in place of the layer's, whatever the layer's type."""
        if hidden.dtype != torch.bool or hidden.ndim < 2:
            raise TypeError("attention_mask must be None, or boolean [batch, 1, queries, keys] and True where hidden")
        local_len = q.shape[1 if form == "bshd" else 0]
        is_over_keys = hidden.shape[-2] == 1
        if form != "thd" and "padding" in kind and is_over_keys:
            return kind
        if form != "thd" and kind not in ("causal", "padding_causal"):
            return "arbitrary"
        split = self._split(q.new_empty(1, local_len), None)
        if form != "thd" and is_over_keys:  # in place of the causal mask it would show the future
            return "padding_causal" if split.seq_len > 1 else "arbitrary"
        args = MaskArgs(form, kind.removeprefix("padding_"), None, None, None, *map(offsets.get, _OFFSETS))
        described = describe(args, split, split, batch=q.shape[0 if form == "bshd" else 1])
        if dense_masks.is_redundant(hidden, described, local_len, is_packed=form == "thd"):
            return kind.removeprefix("padding_")
        if form == "thd":
            raise ValueError("attention_mask hides pairs that packed_seq_params shows; pass only one of them")
        return "arbitrary"

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        num_splits: int | None = None,
        bf16_backward: bool | None = None,
    ) -> Tensor:
        """Attend on this rank's tokens.

        Args:
            query: `[local seq, batch, heads, dim]`, or packed `[local tokens, heads, dim]`.
            key: Likewise, with the key heads.
            value: Likewise.
            attention_mask: Boolean; True hides. It replaces the layer's causal mask.
            attn_mask_type: Megatron's `AttnMaskType`; by default the layer's.
            attention_bias: Added to the scaled scores.
            packed_seq_params: The documents of a packed batch.
            num_splits: A hint that the result never depends on.
            bf16_backward: Keep the backward pass out of FP8.

        Returns:
            Like `query`, with the heads joined.

        Raises:
            ValueError: If the arguments do not fit together, or the ranks disagree on the call.
        """
        kind = self.attn_mask_type if attn_mask_type is None else attn_mask_type.name
        form = getattr(packed_seq_params, "qkv_format", None) or ("thd" if query.ndim == 3 else "sbhd")
        self.v_dim = value.shape[-1]  # MLA may pad the values
        offsets = {name: getattr(packed_seq_params, name) for name in _OFFSETS if packed_seq_params}
        if packed_seq_params is not None and not torch.compiler.is_compiling():
            settings.check_packing(self.config, packed_seq_params)
        with self._on_group_of(packed_seq_params), self._precision():
            if isinstance(attention_mask, Tensor):
                kind = self._mask_type_that_obeys(attention_mask, kind, form, query, offsets)
            result = super().forward(
                query,
                key,
                value,
                attention_mask,
                qkv_format=form,
                attn_mask_type=kind,
                core_attention_bias_type="no_bias" if attention_bias is None else "post_scale_bias",
                core_attention_bias=attention_bias,
                num_splits=num_splits,
                bf16_backward=bf16_backward,
                **offsets,
            )
        if not self.return_max_logit:
            return result
        out, largest = result
        earlier = self.current_max_attn_logits
        self.current_max_attn_logits = largest.detach() if earlier is None else earlier.maximum(largest.detach())
        return out

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        """`softmax_offset`, split over the tensor-parallel ranks."""
        state = {} if self.softmax_offset is None else {"softmax_offset": self.softmax_offset}
        groups = {"tp_group": self._tp_group, "dp_cp_group": (metadata or {}).get("dp_cp_group")}
        return make_sharded_tensors_for_checkpoint(state, prefix, {"softmax_offset": 0}, sharded_offsets, **groups)
