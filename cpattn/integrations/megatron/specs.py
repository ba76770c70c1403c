"""Putting `CoreAttention` into Megatron's layer specs."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from functools import partial
from typing import Any

import torch
from megatron.core.extensions import transformer_engine as te_layers
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer

from .attention import CoreAttention
from .latent import LatentSelfAttention

_RECURRENT_LAYERS = ("MambaMixer", "GatedDeltaNet")
_SPARSE = "DSAttention"
_WHY_NOT_SPARSE = (
    f"cpattn does not replace Megatron's {_SPARSE}, whose indexer scores and trains in code of its own that differs "
    "between versions; build the layer from cpattn.select_keys, sparse_attention and indexer_loss, or use "
    "huggingface.parallelize"
)


class _OtherAttention:
    """Stands in for an entry that cpattn cannot replace. Stock specs have such entries that most models never build."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if type(self).__name__ == _SPARSE:
            raise ValueError(_WHY_NOT_SPARSE)
        raise ValueError(
            f"this model has a layer with {type(self).__name__} as core_attention, which is not plain dot-product "
            "attention; leave that layer's spec out of convert_spec"
        )


class _RecurrentLayer:
    """Stands in for one of Megatron's recurrent layers where there is no GPU."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise NotImplementedError(
            f"cpattn does not replace Megatron's {type(self).__name__}, which runs only on a GPU and splits the "
            "sequence by itself; build the layer from cpattn.mamba2_scan or cpattn.gated_delta_rule, or use "
            "huggingface.parallelize"
        )


def _replacement(builder: Any) -> type:
    if isinstance(builder, type) and issubclass(builder, CoreAttention):
        return builder
    if builder is te_layers.TEDotProductAttention:  # a mock, without TransformerEngine
        return CoreAttention
    name = getattr(getattr(builder, "func", builder), "__name__", repr(builder))
    if isinstance(builder, partial) or not name.endswith("DotProductAttention"):
        return type(name, (_OtherAttention,), {})
    if not getattr(getattr(builder, "forward", builder), "__module__", "").startswith("megatron.core."):
        warnings.warn(f"convert_spec replaces {name}, so whatever its own forward adds is lost", stacklevel=2)
    return CoreAttention


def convert_spec(spec: Any) -> Any:
    """Copy a spec, with `CoreAttention` as every `core_attention`.

    A layer of latent attention then sends its latent, where its settings allow that.
    An entry of another kind of attention raises an error if the model builds it. So does one of Megatron's
    recurrent layers where there is no GPU.

    Args:
        spec: A layer, block or `HybridModel` spec.

    Returns:
        The copy.

    Raises:
        ValueError: If the spec has no plain dot-product attention.
    """
    replacements = []

    def field(name: str, value: Any) -> Any:
        is_recurrent = isinstance(value, type) and value.__module__.startswith("megatron.core.ssm.")
        if is_recurrent and value.__name__ in _RECURRENT_LAYERS and not torch.cuda.is_available():
            return type(value.__name__, (_RecurrentLayer,), {})
        if value is MLASelfAttention:
            return LatentSelfAttention
        if name != "core_attention":
            return convert(value)
        builder = getattr(value, "module", value) if isinstance(value, ModuleSpec) else value
        replacements.append(_replacement(builder))
        return replacements[-1] if builder is value else dataclasses.replace(value, module=replacements[-1])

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
    if not replacements:
        raise ValueError("spec has no core_attention; pass a layer spec, such as get_gpt_layer_local_spec()")
    if not any(issubclass(each, CoreAttention) for each in replacements):
        if replacements[0].__name__ == _SPARSE:
            raise ValueError(_WHY_NOT_SPARSE)
        raise ValueError(
            f"spec has {replacements[0].__name__} as core_attention, which is not plain dot-product attention"
        )
    return result


class _GPTLayer(TransformerLayer):
    """Megatron's GPT layer. It takes its submodules from the config, which a spec made at import cannot know."""

    def __init__(self, config: Any, submodules: Any = None, **keywords: Any) -> None:
        if config.num_moe_experts and config.moe_layer_freq != 1:
            raise NotImplementedError(
                "gpt_layer_spec has one kind of layer; with moe_layer_freq, convert get_gpt_decoder_block_spec(config)"
            )
        if config.experimental_attention_variant == "dsa":
            raise NotImplementedError(_WHY_NOT_SPARSE)
        if config.experimental_attention_variant is not None:
            raise NotImplementedError("gpt_layer_spec has plain attention only; unset experimental_attention_variant")
        kind = {
            "num_experts": config.num_moe_experts,
            "moe_grouped_gemm": config.moe_grouped_gemm,
            "qk_layernorm": config.qk_layernorm,
            "qk_l2_norm": config.qk_l2_norm,
            "multi_latent_attention": config.multi_latent_attention,
        }
        if te_layers.HAVE_TE and config.transformer_impl != "local":
            spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
                **kind, use_kitchen=config.use_kitchen, use_te_activation_func=config.use_te_activation_func
            )
        else:
            spec = gpt_layer_specs.get_gpt_layer_local_spec(**kind, normalization=config.normalization)
        super().__init__(config=config, submodules=convert_spec(spec).submodules, **keywords)


gpt_layer_spec = ModuleSpec(module=_GPTLayer)
"""A ready spec, for `pretrain_gpt.py --spec cpattn.integrations.megatron gpt_layer_spec`."""
