"""The keys and values that one attention layer keeps on this rank, and a new token's attention over them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cpattn_kernels import sinks as sink_scores
from cpattn_kernels.merge import accum_dtype, merge_all

from ....functional import attention
from .visible import VisibleKeys


def _as_attention_takes_it(x: Tensor) -> Tensor:
    device = x.device.type
    is_cast = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(device) if is_cast else x.dtype, memory_format=torch.contiguous_format)


class Keys:
    """`held` has the keys and the values, `[1, tokens, heads, dim]`; or only keys, which begin with the values."""

    def __init__(self, held: Sequence[Tensor], value_dim: int) -> None:
        self._prompts = [_as_attention_takes_it(x[0]).contiguous() for x in held]
        self._new: list[Tensor] = []  # `[batch, tokens, heads, dim]`
        self._value_dim = value_dim
        self._column = -1

    @property
    def tensors(self) -> list[Tensor]:
        return self._prompts + self._new

    def reorder(self, rows: Tensor) -> None:
        """Beams change places only with those of the same prompt."""
        self._new = [x.index_select(0, rows.to(x.device)) for x in self._new]

    def add(self, arriving: Sequence[Tensor], visible: VisibleKeys) -> None:
        """Layers that share their keys add them once."""
        if self._column == visible.column:
            return
        self._column = visible.column
        self._prompts = [visible.kept_of_prompts(x) for x in self._prompts]
        new = self._new
        if visible.stores_token:
            arriving = [_as_attention_takes_it(x) for x in arriving]
            new = [torch.cat(pair, dim=1) for pair in zip(new, arriving, strict=True)] if new else arriving
        self._new = [x[:, x.shape[1] - visible.new_count :] for x in new]

    def _keys_and_values(self, kept: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return kept[0], kept[-1][..., : self._value_dim]

    def attend(self, q: Tensor, visible: VisibleKeys, sinks: Tensor | None = None, **options: Any) -> Tensor:
        """`q` is `[batch, 1, heads, dim]`. All ranks must call it."""
        q = _as_attention_takes_it(q)
        seed = 0
        if options.get("dropout_p"):  # every rank draws once, even one without keys
            seed = int(torch.randint(2**62, ())) + 2 * visible.rank
        parts = []
        if visible.prompt_mask is not None:
            k, v = self._keys_and_values(self._prompts)
            out, lse = attention(q[:, 0], k, v, visible.prompt_mask, seed=seed, return_lse=True, **options)
            parts.append((out, lse.T[..., None]))
        if visible.new_count:
            k, v = self._keys_and_values(self._new)
            out, lse = attention(q, k, v, visible=visible.new_visible, seed=seed + 1, return_lse=True, **options)
            parts.append((out[:, 0], lse))

        precise = accum_dtype(q.dtype)
        if parts:
            outs, lses = (torch.stack(each).to(precise) for each in zip(*parts, strict=True))
            own = torch.cat(merge_all(outs, lses), dim=2)
        else:
            own = q.new_zeros(len(q), q.shape[2], self._value_dim + 1, dtype=precise)
            own[..., -1] = -torch.inf
        gathered = visible.by_rank.unshard(own[None], 0)
        out, lse = merge_all(gathered[..., :-1], gathered[..., -1:])
        if sinks is not None:
            sink_scores.add_(out, lse, sinks)
        return out.to(q.dtype)[:, None]
