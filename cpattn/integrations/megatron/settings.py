"""What becomes of each of Megatron's settings that touch attention."""

from __future__ import annotations

import dataclasses
import re
import warnings
from typing import Any

import numpy as np
from megatron.core import __version__ as megatron_version
from megatron.core.fp8_utils import is_first_last_bf16_layer
from packaging.version import Version

from cpattn_kernels.runtime.caches import cached

from ... import fp8
from ...utils import host_copies
from ..fields import HONOURED, IRRELEVANT, REFUSED, Row, refuse_changed, row_in, unlisted

# The fields of `TransformerConfig`, its subclass for MLA, and `PackedSeqParams`, in megatron-core 0.16.1 to 0.21.
TABLE = (
    Row(HONOURED, "the shape", "num_attention_heads num_query_groups kv_channels tensor_model_parallel_size"),
    Row(HONOURED, "the scores", "softmax_scale softmax_type attn_logit_softcapping window_size window_attn_skip_freq"),
    Row(HONOURED, "dropout and its seed", "attention_dropout sequence_parallel"),
    Row(HONOURED, "the largest logit is kept", "qk_clip log_max_attention_logit"),
    Row(HONOURED, "the groups", "context_parallel_size hierarchical_context_parallel_sizes cp_comm_type"),
    Row(HONOURED, "the token order", "attention_cp_layout"),
    Row(HONOURED, "the kernels", "deterministic_mode"),
    Row(HONOURED, "Megatron turns them into NVTE_* variables", "attention_backend flash_attention_version"),
    Row(HONOURED, "the sinks' parameter", "params_dtype use_cpu_initialization"),
    Row(HONOURED, "which layers use FP8", "first_last_layers_bf16 num_layers_at_*"),
    Row(
        HONOURED,
        "per-tensor FP8; `fp8_recipe` refuses the other kinds",
        "fp8 fp8_recipe fp8_recipe_attrs fp8_dot_product_attention fp8_multi_head_attention fp8_margin "
        "fp8_amax_history_len fp8_amax_compute_algo fp4",
    ),
    Row(HONOURED, "a packed batch", "qkv_format cu_seqlens_q cu_seqlens_kv cu_seqlens_q_padded cu_seqlens_kv_padded"),
    Row(HONOURED, "a batch's own group", "cp_group local_cp_size dynamic_context_parallel hybrid_context_parallel"),
    Row(REFUSED, "cpattn's results depend on the batch in their rounding", "batch_invariant_mode"),
    Row(REFUSED, "cpattn has none of Kitchen's quantised attention", "use_kitchen_attention"),
    Row(IRRELEVANT, "details of a refused setting", "batch_invariant_* kitchen_attention_backend"),
    Row(IRRELEVANT, "hints; lengths are read from the offsets", "max_seqlen_q max_seqlen_kv pad_between_seqs"),
    Row(
        IRRELEVANT,
        "the softmax is always fused and in fp32, which leaves the result as it is",
        "attention_softmax_in_fp32 apply_query_key_layer_scaling masked_softmax_fusion fp16 bf16",
    ),
    Row(IRRELEVANT, "sinks start at zero, as in TransformerEngine", "init_method perform_initialization"),
    Row(
        IRRELEVANT,
        "the layer around the core applies them",
        "qk_layernorm qk_l2_norm qk_clip_alpha qk_clip_threshold attention_output_gate mup_attn_scale_power "
        "multi_latent_attention attention_latent_norm_epsilon kv_lora_rank qk_head_dim qk_pos_emb_head_dim "
        "use_fused_mla_kv_rope_quant ep_overlap_early_attn_memory_release mhc_recompute_attn_cuda_graph_split",
    ),
    Row(IRRELEVANT, "Megatron then calls flash-attn itself, not the core", "flash_decode"),
    Row(
        IRRELEVANT,
        "other kinds of layer",
        "experimental_attention_variant* dsa_* csa_* linear_attention_freq linear_cp_mode linear_cp_layout "
        "total_tokens seq_idx tokens_per_sample tp_cp_group cp_scatter_cache",
    ),
    Row(
        IRRELEVANT,
        "how batches are made",
        "max_seqlen_per_dp_cp_rank min_dynamic_context_parallel_size sequence_packing_scheduler "
        "pad_packed_seq_alignment cuda_graph_thd_max_packed_sequences",
    ),
    Row(
        IRRELEVANT,
        "the precision of linear layers",
        "fp8_param fp8_quantizer_factory fp8_interval fp8_wgrad fp8_output_proj activation_func_fp8_input_store fp4_*",
    ),
)
_ATTENTION_WORDS = re.compile(
    r"(^|_)(attention|attn|softmax|window|qk|query|kv|cp|context_parallel|flash|fp8|fp4|deterministic|invariant"
    r"|packed|packing|mask|masked|causal|sink|sinks|alibi)(_|$)"
)


def row_of(name: str) -> Row | None:
    return row_in(TABLE, name)


@cached(8)
def unknown_fields(cls: type, only_attention: bool) -> list[dataclasses.Field[Any]]:
    fields = [field for field in unlisted(TABLE, cls, ("megatron.core.",)) if not field.name.startswith("moe_")]
    return [field for field in fields if not only_attention or _ATTENTION_WORDS.search(field.name)]


def refuse_unknown(settings: Any, only_attention: bool = False) -> None:
    refuse_changed(settings, unknown_fields(type(settings), only_attention), f"megatron-core {megatron_version}")


def _has_early_multi_token_prediction(config: Any) -> bool:
    is_split = config.mtp_num_layers and config.context_parallel_size > 1
    return bool(is_split) and Version(megatron_version) < Version("0.21")


def check_packing(config: Any, packed_seq_params: Any) -> None:
    refuse_unknown(packed_seq_params)
    real, padded = packed_seq_params.cu_seqlens_q, packed_seq_params.cu_seqlens_q_padded
    if real is None or padded is None or not _has_early_multi_token_prediction(config):
        return
    if not np.array_equal(host_copies.read(real), host_copies.read(padded)):
        warnings.warn(
            f"multi-token prediction in megatron-core {megatron_version} shifts tokens and labels by cu_seqlens_q, "
            "without the padding, so its gradients are wrong on this batch. Pass the padded offsets as cu_seqlens_q "
            "and cu_seqlens_kv too, with a loss_mask of 0 at the padding; or use megatron-core 0.21 or later.",
            stacklevel=2,
        )


def check_config(config: Any) -> None:
    for row in TABLE:
        if row.verdict == REFUSED and getattr(config, row.names, False):
            raise NotImplementedError(f"{row.reason}; unset {row.names}")
    refuse_unknown(config, only_attention=True)
    if _has_early_multi_token_prediction(config) and not config.calculate_per_token_loss:
        warnings.warn(
            f"megatron-core {megatron_version} may divide the loss of multi-token prediction by a rank's own number "
            "of labels, which gives NaN gradients where a rank has none; set calculate_per_token_loss=True",
            stacklevel=2,
        )


def fp8_recipe(config: Any, layer_number: int) -> fp8.DelayedScaling | fp8.Float8CurrentScaling | None:
    """The recipe under which Megatron would run this layer's attention, if that is in FP8."""
    quantises = config.fp8 or getattr(config, "fp4", None)
    if not quantises or is_first_last_bf16_layer(config, layer_number - 1):
        return None
    kind = getattr(config.fp8_recipe, "value", config.fp8_recipe) if config.fp8 else "FP4"
    # Megatron does not pass the flag on to every recipe.
    arguments = {"fp8_dpa": bool(config.fp8_dot_product_attention) and kind not in ("blockwise", "custom")}
    recipe: type[fp8.DelayedScaling | fp8.Float8CurrentScaling] = fp8.Float8CurrentScaling
    if kind == "delayed":
        recipe = fp8.DelayedScaling
        arguments |= {
            "margin": config.fp8_margin,
            "amax_history_len": config.fp8_amax_history_len,
            "amax_compute_algo": config.fp8_amax_compute_algo,
            "fp8_mha": config.fp8_multi_head_attention,
        }
    overrides = getattr(config, "fp8_recipe_attrs" if config.fp8 else "fp4_recipe_attrs", None) or {}
    arguments |= {field.name: overrides[field.name] for field in dataclasses.fields(recipe) if field.name in overrides}
    if not arguments["fp8_dpa"] and not arguments.get("fp8_mha"):
        return None
    if kind not in ("delayed", "tensorwise"):
        raise NotImplementedError(
            f"cpattn's attention has FP8 with a scale per tensor, not {kind}; "
            "unset fp8_dot_product_attention, or use fp8_recipe 'delayed' or 'tensorwise'"
        )
    return recipe(**{"fp8_format": config.fp8.upper(), **arguments})
