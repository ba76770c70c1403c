"""cpattn as the `core_attention` of megatron-core, with no need for TransformerEngine. See docs/megatron.md."""

from .attention import CoreAttention
from .batch import shard_batch
from .specs import convert_spec, gpt_layer_spec

__all__ = ["CoreAttention", "convert_spec", "gpt_layer_spec", "shard_batch"]
