"""The ways in which models number their tokens when no `position_ids` are given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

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


def candidates(backbone: Any) -> list[Numbering]:
    has_own = hasattr(getattr(backbone, "embeddings", None), "create_position_ids_from_input_ids")
    return [by_embeddings] if has_own else [by_place, by_real_tokens]
