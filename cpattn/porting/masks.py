"""The mask that a call's own arguments describe, narrowed by that of `context_parallel`.

Under `torch.compile` an operator makes it, so that a new packing compiles nothing.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cpattn_kernels.runtime.caches import cached

from ..ops.call import schema_of
from ..sequence.mask import Mask, arrays_of
from ..utils import checks, host_copies
from ..utils.encoding import decode, encode
from ..utils.registration import host_operator

_HEADERS = 64  # the numbers that a narrowed mask's encoding may have beside those of its parts
_MERGEABLE = ("causal", "window", "bottom_right", "cu_seqlens", "documents", "per_row")


class CallMask(NamedTuple):
    """As flash-attn has it: a diagonal runs through the last query and key of its document."""

    causal: bool = False
    left: int = -1
    right: int = -1
    chunk: int = 0
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None


def _boundaries(cu_seqlens: Tensor | None, seq_len: int) -> bytes | None:
    if cu_seqlens is None:
        return None
    values = checks.integers("cu_seqlens", host_copies.read(cu_seqlens))
    if not len(values) or values[-1] != seq_len:
        raise ValueError(
            f"cu_seqlens ends at {values[-1] if len(values) else 0}, but the whole sequence has {seq_len} tokens. "
            "Inside context_parallel it describes the whole sequence, and not this rank's part. "
            "Shard a batch of several rows as one packed row, and make trailing padding a document."
        )
    return values.tobytes()


def _tighter(first: int, second: int) -> int:
    return max(first, second) if min(first, second) < 0 else min(first, second)


def _is_mergeable(mask: Mask) -> bool:
    return all(array is None for name, array in arrays_of(mask)._asdict().items() if name not in _MERGEABLE)


def both(own: Mask, narrowing: Mask | None) -> Mask:
    """`own & narrowing` for self-attention, as a plain mask where it is one: more backends take those."""
    if narrowing is None or narrowing == own or narrowing == Mask():
        return own
    if own == Mask():
        return narrowing
    packings = {(mask.cu_seqlens, mask.documents) for mask in (own, narrowing)} - {(None, None)}
    if len(packings) > 1 or not (_is_mergeable(own) and _is_mergeable(narrowing)):
        return own & narrowing
    cu_seqlens, documents = packings.pop() if packings else (None, None)
    left, right = map(_tighter, own.window or (-1, -1), narrowing.window or (-1, -1))
    return Mask(causal=own.causal or narrowing.causal, window=(left, right), cu_seqlens=cu_seqlens, documents=documents)


@cached(32)
def _narrowed(call: CallMask, queries: bytes | None, keys: bytes | None, narrowing: Mask | None) -> Mask:
    causal, has_own_keys = call.causal or call.right == 0, keys not in (None, queries)
    cu_seqlens: list[Any] = [each and np.frombuffer(each, dtype=np.int64) for each in (queries, keys)]
    own = Mask(
        causal=causal,
        window=(max(call.left, -1), -1 if causal else max(call.right, -1)),
        chunk=call.chunk or None,
        cu_seqlens=cu_seqlens[0],
        cu_seqlens_kv=cu_seqlens[1] if has_own_keys else None,
        bottom_right=has_own_keys,
    )
    return both(own, narrowing)


def narrowed(call: CallMask, narrowing: Mask | None, seq_len: int) -> Mask:
    queries, keys = _boundaries(call.cu_seqlens_q, seq_len), _boundaries(call.cu_seqlens_k, seq_len)
    return _narrowed(CallMask(call.causal, call.left, call.right, call.chunk), queries, keys, narrowing)


def _size(call: CallMask, narrowing: Tensor | None) -> int:
    return _HEADERS + sum(x.shape[0] for x in (call.cu_seqlens_q, call.cu_seqlens_k, narrowing) if x is not None)


@host_operator("narrow_mask", schema=f"(Tensor? narrowing, SymInt seq_len, {schema_of(CallMask)}) -> Tensor")
def _narrow(narrowing: Tensor | None, seq_len: int, *fields: Any) -> Tensor:
    call = CallMask(*fields)
    encoded = encode(narrowed(call, None if narrowing is None else decode(Mask, narrowing), seq_len))
    return pad(encoded, (0, _size(call, narrowing) - len(encoded)))


@_narrow.register_fake
def _(narrowing: Tensor | None, seq_len: int, *fields: Any) -> Tensor:
    return torch.empty(_size(CallMask(*fields), narrowing), dtype=torch.int64, device="cpu")


def encoded(call: CallMask, narrowing: Mask | None, seq_len: int) -> Tensor:
    """The narrowed mask, as attention's operator takes it."""
    if torch.compiler.is_compiling():
        return _narrow(None if narrowing is None else encode(narrowing), seq_len, *call)
    return encode(narrowed(call, narrowing, seq_len))
