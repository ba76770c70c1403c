"""Which calls may compute a prompt once for all rows that have it. Others run their rows apart."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .. import internals, quirks
from ..batch.prompts import Prompts
from ..layers import pictures

_PER_TOKEN = "input_ids", "attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids"
_OF_HEAD = "labels", "shift_labels", "num_items_in_batch", *internals.FUSED_HEAD_PER_LABEL


def beyond_tokens(model: Any, keywords: Mapping[str, Any]) -> list[bytes] | None:
    """For each row, a digest of what the call gives it besides its tokens. `None` if an input is unknown."""
    given = {name for name, x in keywords.items() if not isinstance(x, bool | int | float | None)} - set(_OF_HEAD)
    others = given - set(_PER_TOKEN)
    if "input_ids" not in given or others - pictures.INPUTS:
        return None
    if not others and "token_type_ids" not in given:
        return [b""] * len(keywords["input_ids"])
    return pictures.digests_by_row(model.base_model, keywords)


def of_call(model: Any, keywords: Mapping[str, Any], digests: list[bytes] | None) -> Prompts | None:
    """`digests` are those of `beyond_tokens`."""
    per_token = {name: keywords[name] for name in _PER_TOKEN if keywords.get(name) is not None}
    if digests is None or not all(isinstance(x, Tensor) and x.ndim > 1 for x in per_token.values()):
        return None
    batch, length = per_token["input_ids"].shape
    if any(x.shape[-2:] not in ((batch, length), (1, length)) for x in per_token.values()):
        return None
    # A batch with images may number its text otherwise than another rank's without any.
    names = " ".join(sorted(name for name, x in keywords.items() if isinstance(x, Tensor))).encode()
    return Prompts(list(per_token.values()), [names + each for each in digests], quirks.has_rope_by_length(model))
