"""cpattn as the `core_attention` of megatron-core, with no need for TransformerEngine. See docs/megatron.md."""

from __future__ import annotations

import copy
import dataclasses
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.utils import is_layer_window_attention, make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from .. import fp8
from ..distributed import comm
from ..distributed.context import ContextParallel
from ..distributed.sharding import checksum_of, seat_of
from ..modules.te import masks
from ..modules.te.dot_product import DotProductAttention
from ..modules.te.groups import on_other_group
from ..sequence.mask import Mask

__all__ = ["CoreAttention", "convert_spec", "shard_batch"]
_OWN_GROUP = "the module's own"
_OFFSETS = ("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")
_WHOLE = ("cu_seqlens", "cu_seqlens_padded", "max_seqlen", "local_cp_size")  # keys of a batch that are not split


def _group_of_batch(packed_seq_params: Any, default: Any) -> Any:
    """A packed batch may bring its own group, or stay on one rank."""
    group, size = (getattr(packed_seq_params, name, None) for name in ("cp_group", "local_cp_size"))
    if size not in (None, 1 if group is None else group.size()):
        raise ValueError(f"packed_seq_params.local_cp_size={size} needs a cp_group of that many ranks")
    return default if group is None and size is None else group


def _cp_group(strategy: str, pg_collection: Any) -> Any:
    if strategy != "a2a+p2p":
        return pg_collection.cp if pg_collection else parallel_state.get_context_parallel_group()
    groups = pg_collection.hcp if pg_collection else parallel_state.get_hierarchical_context_parallel_groups()
    if not groups:
        raise ValueError("cp_comm_type='a2a+p2p' needs hierarchical_context_parallel_sizes")
    return groups


class CoreAttention(DotProductAttention):
    """Goes into a layer spec as `core_attention`. Megatron builds and calls it."""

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
    ) -> None:
        if getattr(config, "batch_invariant_mode", False):
            raise NotImplementedError(
                "cpattn's results depend on the batch in their rounding; unset batch_invariant_mode"
            )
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
        )
        self.config = config
        self._strategy = strategy
        self._tp_group = tp_group
        self.current_max_attn_logits: Tensor | None = None
        if self.softmax_offset is not None:
            device = "cpu" if config.use_cpu_initialization else self.softmax_offset.device
            self.softmax_offset = nn.Parameter(self.softmax_offset.to(device, config.params_dtype))
            tensor_parallel.set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)

    def _on_group_of(self, packed_seq_params: Any) -> AbstractContextManager[None]:
        group = _group_of_batch(packed_seq_params, default=_OWN_GROUP)
        if group is _OWN_GROUP:
            return nullcontext()
        return on_other_group(self, group, cp_comm_type=self._strategy.removeprefix("a2a+"))

    def _precision(self) -> AbstractContextManager[None]:
        config = self.config
        if not (config.fp8 and config.fp8_dot_product_attention):
            return nullcontext()
        shared: dict[str, Any] = {"fp8_dpa": True, "fp8_format": config.fp8.upper()}
        if config.fp8_recipe != "delayed":
            return fp8.fp8_autocast(True, fp8.Float8CurrentScaling(**shared))
        history = {"amax_history_len": config.fp8_amax_history_len, "amax_compute_algo": config.fp8_amax_compute_algo}
        return fp8.fp8_autocast(True, fp8.DelayedScaling(margin=config.fp8_margin, **history, **shared))

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        if self.config.deterministic_mode and query.is_cuda and not torch.are_deterministic_algorithms_enabled():
            raise RuntimeError("deterministic_mode needs torch.use_deterministic_algorithms(True)")
        kind = self.attn_mask_type if attn_mask_type is None else attn_mask_type.name
        form = getattr(packed_seq_params, "qkv_format", None) or ("thd" if query.ndim == 3 else "sbhd")
        if kind == "padding" and form != "thd" and isinstance(attention_mask, Tensor) and attention_mask.shape[-2] > 1:
            kind = "arbitrary"  # the form that Megatron's own attention takes
        self.v_dim = value.shape[-1]  # MLA may pad the values
        offsets = {name: getattr(packed_seq_params, name) for name in _OFFSETS if packed_seq_params}
        with self._on_group_of(packed_seq_params), self._precision():
            result = super().forward(
                query,
                key,
                value,
                attention_mask,
                qkv_format=form,
                attn_mask_type=kind,
                core_attention_bias_type="no_bias" if attention_bias is None else "post_scale_bias",
                core_attention_bias=attention_bias,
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


def convert_spec(spec: Any) -> Any:
    """A copy of a layer or block spec, with `CoreAttention` as every `core_attention`."""
    replaced = []

    def field(name: str, value: Any) -> Any:
        if name != "core_attention":
            return convert(value)
        builder = getattr(value, "module", value)
        if builder is not CoreAttention and not getattr(builder, "__name__", "").endswith("DotProductAttention"):
            raise ValueError(f"spec has {builder} as core_attention, which is not plain dot-product attention")
        replaced.append(value)
        return CoreAttention if builder is value else dataclasses.replace(value, module=CoreAttention)

    def convert(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(convert, value))
        if isinstance(value, partial):
            keywords = {name: field(name, each) for name, each in value.keywords.items()}
            return partial(value.func, *convert(value.args), **keywords)
        if not dataclasses.is_dataclass(value) or isinstance(value, type):
            return value
        result = copy.copy(value)
        for each in dataclasses.fields(value):
            object.__setattr__(result, each.name, field(each.name, getattr(value, each.name)))
        return result

    result = convert(spec)
    if not replaced:
        raise ValueError("spec has no core_attention; pass a layer spec, such as get_gpt_layer_local_spec()")
    return result


def shard_batch(batch: dict[str, Any], cp_group: Any = None, packed_seq_params: Any = None) -> dict[str, Any]:
    """This rank's part of a batch, in Megatron's token order. All ranks of the group must call it.

    It sends only the check that they have the same batch.

    Args:
        batch: Tensors of `[batch, seq, ...]`, such as `tokens`, `labels`, `loss_mask` and `position_ids`, with
            the labels already shifted. An `attention_mask` is split by its query rows.
        cp_group: By default Megatron's, or the one that `packed_seq_params` brings.
        packed_seq_params: For a packed batch, which is split per padded document. Pass it to the model unchanged.
    """
    group = _group_of_batch(packed_seq_params, cp_group or parallel_state.get_context_parallel_group(False))
    split = {name: x for name, x in batch.items() if isinstance(x, Tensor) and name not in _WHOLE}
    if packed_seq_params is None and batch.get("cu_seqlens") is not None:
        raise ValueError("the batch has cu_seqlens, so it is split per document; pass packed_seq_params too")
    if group is None or group.size() == 1:
        return dict(batch)
    lengths = {x.shape[1] if x.ndim > 1 else None for name, x in split.items() if name != "attention_mask"}
    length = lengths.pop() if len(lengths) == 1 else None
    if length is None:
        shapes = {name: tuple(x.shape) for name, x in split.items()}
        raise ValueError(f"batch must hold tensors of [batch, seq, ...] with one seq, got {shapes}")
    mask, slots = None, []
    if packed_seq_params is not None:
        offsets = packed_seq_params.cu_seqlens_q, packed_seq_params.cu_seqlens_q_padded
        slots = masks.packed("cu_seqlens_q", *offsets, length).slots.tolist()
        mask = Mask(cu_seqlens=slots)
    # Attention would take any length, but Megatron's RoPE finds each token's position from equal chunks.
    uneven = [offset for offset in (*slots, length) if offset % (2 * group.size())]
    if uneven:
        raise ValueError(f"pad each sequence to a multiple of {2 * group.size()} tokens; one ends at {uneven[0]}")
    sharding = ContextParallel(group).sharding(length, layout="zigzag", mask=mask)
    if "attention_mask" in split and split["attention_mask"].shape[-2] == 1:
        del split["attention_mask"]  # a padding mask over the keys stays whole
    parts = {name: sharding.shard(x, -2 if name == "attention_mask" else 1) for name, x in split.items()}
    # Attention never sees this sharding, so it cannot compare the batches as it does elsewhere.
    with seat_of(sharding).team.calling(
        comm.device_of(group), "shard_batch", fields=dict, checksums=[checksum_of(sharding)]
    ):
        return batch | parts
