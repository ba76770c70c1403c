"""What a layer with an indexer gets as its mask, and what it makes of that."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...batch.masks import LazyMask
from ..latent import Latent
from .steps import Alone, Sharded


class IndexedMask(LazyMask):
    """In transformers, this is the count of real tokens up to each token. `counts` is what a slice of it reads."""

    def __init__(self, shard: Any, steps: Sharded | Alone, counts: Tensor | None = None) -> None:
        super().__init__(shard, lambda: None)
        self.steps = steps
        self._counts = counts

    def __getitem__(self, index: Any) -> Any:
        """A model may number its tokens by the counts, unless it has `position_ids`, as in every sharded call."""
        return super().__getitem__(index) if self._counts is None else self._counts[index]


def _absorbed(q: Tensor, parts: Latent, attend: Any, scale: float | None, **options: Any) -> Tensor:
    """The projection is folded into the queries and the result. All heads then share one key, the latent."""
    latent, k_rope, up_proj = parts
    plain_dim = q.shape[3] - k_rope.shape[2]
    to_keys, to_values = up_proj.unflatten(0, (q.shape[2], -1)).tensor_split([plain_dim], dim=1)
    plain, rotary = q.tensor_split([plain_dim], dim=3)
    folded = torch.cat([torch.einsum("bshd,hdl->bshl", plain, to_keys), rotary], dim=3)
    k = torch.cat([latent, k_rope], dim=2)[:, :, None]
    scale = q.shape[3] ** -0.5 if scale is None else scale
    out = attend(folded, k, None, v_dim=latent.shape[2], scale=scale, **options)
    return torch.einsum("bshl,hvl->bshv", out, to_values)


class SparseMask(LazyMask):
    """A mask under which a layer's attention is `sparse_attention`."""

    def attend(self, q: Tensor, keys: Latent | tuple[Tensor, Tensor], **options: Any) -> Tensor:
        raise NotImplementedError


class Chosen(SparseMask):
    """Stands for an indexer's indices, which later layers may use again, and for the mask that is made from them.

    Attributes:
        of: The indexer's mask.
        indices: From `select_keys`.
    """

    def __init__(self, of: IndexedMask, indices: Tensor, group: int) -> None:
        super().__init__(of.shard, lambda: None)
        self.of = of
        self.indices = indices
        self._group = group

    def repeat_interleave(self, repeats: int, dim: int) -> Chosen:
        """From the key heads to the query heads, as `sparse_attention` reads several choices anyway."""
        if dim != 1:
            raise NotImplementedError("the model repeats its sparse mask along the tokens")
        return self

    def _attend(self, q: Tensor, k: Tensor, v: Tensor | None, **options: Any) -> Tensor:
        return self.of.steps.attend(q, k, v, self.indices, group=self._group, **options)

    def attend(self, q: Tensor, keys: Latent | tuple[Tensor, Tensor], **options: Any) -> Tensor:
        if isinstance(keys, Latent):
            return _absorbed(q, keys, self._attend, **options)
        return self._attend(q, *keys, **options)
