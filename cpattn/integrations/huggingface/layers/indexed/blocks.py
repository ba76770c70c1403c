"""The indexer of MiniMax M3. Each key head chooses blocks of tokens by their best token's score.

Its `forward` reads the mask itself and uses none of the shared helpers, so it is replaced as a whole.
"""

from __future__ import annotations

import copy
import sys
from typing import Any

import torch
from torch import Tensor

from .....utils.torch_state import untraced
from ... import internals
from ...wrapping import Forward
from ..attention import is_switched
from .masks import Chosen, IndexedMask


class ChoosesBlocks(Forward):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        keywords = self.by_name(arguments, keywords)
        mask = keywords.get("attention_mask")
        if isinstance(mask, IndexedMask):
            chosen = self._choose(keywords["hidden_states"], keywords["position_embeddings"], mask)
            return chosen, chosen  # as blocks, and as tokens
        return self._unsharded(**keywords) if is_switched(self.module.config) else self.__wrapped__(**keywords)

    @untraced
    def _choose(self, hidden_states: Tensor, tables: tuple[Tensor, Tensor], mask: IndexedMask) -> Chosen:
        indexer = self.module
        rotate = getattr(sys.modules[internals.file_and_name(indexer)[0]], internals.ROTATE)
        with torch.no_grad():
            q = indexer.q_norm(indexer.q_proj(hidden_states).unflatten(2, (-1, indexer.head_dim)))
            k = indexer.k_norm(indexer.k_proj(hidden_states)[:, :, None])
            q, k = rotate(q.transpose(1, 2), k.transpose(1, 2), *(x[..., : indexer.head_dim] for x in tables))
        how = {"group": indexer.block_size, "local": indexer.local_blocks, "choices": indexer.num_heads, "relu": False}
        indices = mask.steps.select(q.transpose(1, 2), k[:, 0], None, indexer.topk_blocks, **how)
        return Chosen(mask, indices, indexer.block_size)

    @untraced
    def _unsharded(self, **keywords: Any) -> Any:
        """The indexer lists its tokens only for the attentions that it knows by name."""
        indexer = copy.copy(self.module)
        indexer.config = copy.copy(indexer.config)
        internals.set_attention_name(indexer.config, "eager")
        return type(indexer).forward(indexer, **keywords)
