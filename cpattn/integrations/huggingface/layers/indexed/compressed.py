"""The layers of DeepSeek V4, which attend to a window of tokens and to pooled keys in one softmax.

Such a layer appends the pooled keys to its own, and their mask to that of the window. Here the pooled keys have a row
for each token, as `pool_keys` gives them, and their mask has no rows at all.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .....utils.torch_state import unguarded, untraced
from ... import internals
from ...batch.masks import LazyMask
from ...wrapping import Forward
from .masks import IndexedMask, SparseMask


class Compression(IndexedMask):
    """The mask of one call of a layer's compressor.

    Attributes:
        indices: Those that its indexer has chosen. Without an indexer, a query sees all finished groups.
    """

    def __init__(self, of: IndexedMask, device: torch.device) -> None:
        of_no_query = torch.zeros(1, 1, dtype=torch.long, device=device)
        super().__init__(of.shard, of.steps, counts=of_no_query)
        self.indices: Tensor | None = None


class _Window(SparseMask):
    """The mask of one call of a layer's attention."""

    dtype = torch.float32

    def __init__(self, window: LazyMask, compression: Compression, group: int) -> None:
        super().__init__(window.shard, window.function)
        self._window = window
        self._compression = compression
        self._group = group

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """The layer appends the mask of the pooled keys."""
        is_appended = function is torch.cat and isinstance(args[0][0], cls) and kwargs == {"dim": -1}
        return args[0][0] if is_appended else super().__torch_function__()

    def attend(self, q: Tensor, keys: Any, **options: Any) -> Tensor:
        k, v = keys
        if v is not k or k.shape[1] != 2 * q.shape[1]:
            raise NotImplementedError(
                "the model joins its pooled keys to the others in a way that cpattn does not know"
            )
        k, pooled = k.chunk(2, dim=1)
        options |= {"group": self._group, "pooled_k": pooled, "window": self._window.resolve()}
        return self._compression.steps.attend(q, k, None, self._compression.indices, **options)


class AttendsToPooled(Forward):
    """For the attention module. It gets all of the model's masks, by their kind."""

    @unguarded
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        keywords = self.by_name(arguments, keywords)
        masks = keywords.get("attention_mask")
        if isinstance(masks, dict) and isinstance(masks.get(internals.COMPRESSION_MASK), IndexedMask):
            keywords = keywords | {"attention_mask": self._of_call(masks, keywords["hidden_states"].device)}
        return self.__wrapped__(**keywords)

    @untraced
    def _of_call(self, masks: dict[str, Any], device: torch.device) -> dict[str, Any]:
        compression = Compression(masks[internals.COMPRESSION_MASK], device)
        window = _Window(masks["sliding_attention"], compression, self.module.compressor.compress_rate)
        return {internals.COMPRESSION_MASK: compression, "sliding_attention": window}
