"""The trainers' calls of `generate`. Long prompts take `huggingface.generate`'s way."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import ints, offsets

from ....distributed import exchange
from ....distributed.context import ContextParallel
from ..generation import call
from ..wrapping import Forward

# With shorter prompts, the prefill is small beside the decoding, to which sharding adds a collective in each layer.
LONG_PROMPT = 1024
_OF_TEXT = "input_ids", "attention_mask"


def _up_to_last_end(sequences: Tensor, prompt_width: int, config: Any) -> Tensor:
    """Alone, a rank would have stopped once all its rows had ended."""
    if config.eos_token_id is None:
        return sequences
    is_end = torch.isin(sequences[:, prompt_width:], torch.as_tensor(config.eos_token_id, device=sequences.device))
    is_running = (is_end.cumsum(1) == 0).any(0)
    return sequences[:, : prompt_width + int(is_running.sum()) + 1]


class ForGroup(Forward):
    """All ranks of the group have the same prompts."""

    def __init__(self, model: Any, cp: ContextParallel) -> None:
        super().__init__(model, "generate")
        self.cp = cp

    def can_shard(self, keywords: dict[str, Any]) -> bool:
        return next(call.reasons_to_refuse(self.module, keywords), None) is None

    def __call__(self, **keywords: Any) -> Any:
        if keywords["input_ids"].shape[1] >= LONG_PROMPT and self.can_shard(keywords):
            return call.sharded(self.module, self.__wrapped__, self.cp, keywords)
        return call.unsharded(self.__wrapped__, self.cp, keywords)


class ForOwnPrompts(ForGroup):
    """Each rank has its own. If one is long, the group generates for all of them together."""

    def __call__(self, **keywords: Any) -> Any:
        cp, tokens = self.cp, keywords["input_ids"]
        can_join = keywords.keys() == {*_OF_TEXT, "generation_config"} and self.can_shard(keywords)
        shared = exchange.share(cp, "their prompts' sizes", (*tokens.shape, can_join), tokens.device)
        rows, widths, can_join_by_rank = ints(shared).T
        if widths.max() < LONG_PROMPT or not can_join_by_rank.all():
            return self.__wrapped__(**keywords)

        own = np.stack([keywords[name].cpu().numpy() for name in _OF_TEXT]).astype(np.int32)
        added = int(widths.max()) - tokens.shape[1]
        padded = np.pad(own, ((0, 0), (0, 0), (added, 0)))
        joined = torch.from_numpy(np.concatenate(exchange.share(cp, "their prompts", padded, tokens.device), axis=1))
        all_prompts = dict(zip(_OF_TEXT, joined.to(tokens.device, torch.int64), strict=True))
        sequences = call.sharded(self.module, self.__wrapped__, cp, keywords | all_prompts)
        first, last = offsets(rows)[cp.rank : cp.rank + 2]
        return _up_to_last_end(sequences[first:last, added:], tokens.shape[1], keywords["generation_config"])
