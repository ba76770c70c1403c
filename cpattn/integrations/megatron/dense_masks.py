"""Whether the `attention_mask` that Megatron passes says more than the layer's own mask does."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cpattn_kernels.runtime import gpu
from cpattn_kernels.runtime.caches import on_clear

from ...distributed.sharding import Sharding
from ...modules.te.batch import Described
from ...sequence.layout import Layout
from ...sequence.mask import arrays_of
from ...utils.torch_state import count_writes

_ROWS_AT_ONCE = 1024
_VERDICTS = WeakIdKeyDictionary()
on_clear(_VERDICTS.clear)


class _Verdict(NamedTuple):
    question: tuple[object, ...]
    is_redundant: bool


def _differs_from_causal(hidden: Tensor, positions: Tensor) -> Tensor:
    keys = torch.arange(hidden.shape[-1], device=hidden.device)
    parts = zip(hidden.split(_ROWS_AT_ONCE, -2), positions.split(_ROWS_AT_ONCE), strict=True)
    return torch.stack([(rows != (keys > position[:, None])).any() for rows, position in parts]).any()


def _hides_within_documents(hidden: Tensor, positions: Tensor, described: Described) -> Tensor:
    keys = torch.arange(hidden.shape[-1], device=hidden.device)
    document = torch.full_like(keys, -1)
    spans = arrays_of(described.mask).documents
    assert spans is not None
    for number, (start, stop) in enumerate(np.reshape(spans, (-1, 2)).tolist()):
        document[start:stop] = number
    found = []
    for rows, position in zip(hidden.split(_ROWS_AT_ONCE, -2), positions.split(_ROWS_AT_ONCE), strict=True):
        shown = (document[position, None] == document) & (document >= 0)
        if described.mask.causal:
            shown &= keys <= position[:, None]
        found.append((rows & shown).any())
    return torch.stack(found).any()


def _on_any_rank(found: Tensor, sharding: Sharding | None) -> bool:
    if sharding is not None:
        found = sharding.unshard(found.expand(len(sharding.positions)), 0)
    return bool(found.any())


def is_redundant(hidden: Tensor, described: Described, local_len: int, is_packed: bool) -> bool:
    """Whether `hidden` is just the causal mask, or for a packed batch hides nothing that its offsets show.

    All ranks must take the same path, so they ask each other. That costs a sync, once for each tensor.
    """
    if gpu.is_capturing(hidden.device):
        raise RuntimeError(
            "a CUDA graph cannot be captured with an attention_mask on this layer, since a replay would not read it "
            "again; pass none, as with --no-create-attention-mask-in-dataloader"
        )
    sharding = described.sharding
    layout: Layout | None = None if sharding is None else sharding.layout
    # Tensors made in inference mode do not count their writes.
    question = None if hidden.is_inference() else (count_writes(hidden), layout, is_packed and described.mask)
    known = _VERDICTS.get(hidden)
    if known is not None and known.question == question:
        return known.is_redundant

    seq_len = local_len if layout is None else layout.seq_len
    has_own_rows = sharding is not None and hidden.shape[-2:] == (local_len, seq_len)
    positions = sharding.positions if sharding is not None and has_own_rows else torch.arange(hidden.shape[-2])
    positions = positions.to(hidden.device)
    if is_packed and hidden.shape[-1] == seq_len and len(positions) in (local_len, seq_len):
        found = _hides_within_documents(hidden, positions, described)
    else:
        found = _differs_from_causal(hidden, positions)
    verdict = not _on_any_rank(found, sharding)
    if question is not None:
        _VERDICTS[hidden] = _Verdict(question, verdict)
    return verdict
