"""What a model's config tells of why it cannot be sharded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .. import internals, quirks

_PLAIN_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
_HYBRID_LAYERS = ("linear_attention", "conv", "hybrid", "hybrid_sliding", "mlp", "moe")
_INDEXED_LAYERS = ("indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention")


def refusal(model: Any, reason: str) -> ValueError:
    return ValueError(f"cpattn cannot shard {type(model).__name__}: {reason}")


def reasons(model: Any, with_recurrences: bool = False, backbone: Any = None) -> Iterator[str]:
    """`with_recurrences` tells that its recurrent layers have stand-ins. A trial then shows whether they all do.

    With a `backbone`, only that is split, so a tower around it may attend in any way.
    """
    config = model.config.get_text_config()
    if getattr(model.config, "is_encoder_decoder", False):
        yield "it has an encoder, and cpattn splits a single sequence"
    kinds = set(getattr(config, "layer_types", None) or ()) - set(_PLAIN_LAYERS)
    if backbone is None and (indexed := sorted(kinds & set(_INDEXED_LAYERS))):
        yield f"its {indexed[0]} layers need the whole sequence; only huggingface.parallelize splits such layers"
    kinds -= set(_INDEXED_LAYERS)
    if others := sorted(kinds - set(_HYBRID_LAYERS)):
        yield f"its {others[0]} layers need the whole sequence"
    if not with_recurrences and (kinds or internals.has_recurrent_state(model)):
        yield (
            f"its {min(kinds, default='recurrent')} layers need the whole sequence; only huggingface.parallelize "
            "splits such layers, and only causal convolutions, the gated delta rule and Mamba-2"
        )
    yield from quirks.reasons_to_refuse(config)
    if not internals.uses_attention_interface(backbone or model):
        yield "it computes attention itself, not through transformers' AttentionInterface"
