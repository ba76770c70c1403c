"""The batch description of a `DotProductAttention` call, as a mask and shardings."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Ints
from cpattn_kernels.runtime.caches import cached

from ...distributed.group_spec import GroupSpec
from ...distributed.sharding import Sharding
from ...sequence.layout import Layout
from ...sequence.mask import Mask
from ...utils import host_copies
from . import masks


class MaskArgs(NamedTuple):
    """What a call says of its mask."""

    form: str  # of the queries
    kind: str  # its `attn_mask_type`
    window: tuple[int, int] | list[int] | None
    bottom_right: bool | None
    attention_mask: Any
    cu_seqlens_q: Tensor | None
    cu_seqlens_kv: Tensor | None
    cu_seqlens_q_padded: Tensor | None
    cu_seqlens_kv_padded: Tensor | None

    def edges(self) -> Mask:
        return masks.edges(self.kind, self.window, self.bottom_right)


class Split(NamedTuple):
    """How the queries, or the keys, are split over the ranks."""

    group_spec: GroupSpec | None
    ranks: int
    local_len: int
    given: Sharding | None
    is_contiguous: bool = False  # whether the module's own order is one run per rank, and not the zigzag

    @property
    def seq_len(self) -> int:
        return self.local_len * self.ranks if self.given is None else self.given.layout.seq_len

    def sharding(self, slots: Ints | None = None) -> Sharding | None:
        """The caller's, or else the module's own order. A zigzag runs within each of the `slots` of a packed row."""
        if self.given is not None or self.group_spec is None:
            return self.given
        if self.is_contiguous:
            return _contiguous(self.group_spec, self.group_spec.rank(), self.ranks, self.seq_len)
        slot_bytes = None if slots is None else slots.tobytes()
        return _zigzag(self.group_spec, self.group_spec.rank(), self.ranks, self.seq_len, slot_bytes)


@cached(32)
def _contiguous(group_spec: GroupSpec, rank: int, ranks: int, seq_len: int) -> Sharding:
    return Sharding(group_spec, rank, Layout.contiguous(seq_len, ranks), None)


@cached(32)
def _zigzag(group_spec: GroupSpec, rank: int, ranks: int, seq_len: int, slots: bytes | None) -> Sharding:
    mask = None if slots is None else Mask(cu_seqlens=np.frombuffer(slots, dtype=np.int64).tolist())
    return Sharding(group_spec, rank, Layout.zigzag(seq_len, ranks, mask), None)


class Described(NamedTuple):
    mask: Mask
    sharding: Sharding | None
    kv_sharding: Sharding | None
    visible: Tensor | None = None
    hidden_queries: Tensor | None = None  # `[batch, local_len, 1, 1]`: padding that `mask` does not cover


def refuse_beside_jagged(args: MaskArgs, bias: Tensor | None) -> None:
    offsets = args.cu_seqlens_q, args.cu_seqlens_kv, args.cu_seqlens_q_padded, args.cu_seqlens_kv_padded
    if args.kind == "arbitrary" or any(x is not None for x in (args.attention_mask, *offsets, bias)):
        raise ValueError("jagged tensors bring their own lengths; pass no attention_mask, cu_seqlens or bias with them")


def _packed(args: MaskArgs, edges: Mask, split: Split, kv_split: Split) -> Described:
    cu_seqlens_kv, kv_padded = args.cu_seqlens_kv, args.cu_seqlens_kv_padded
    if cu_seqlens_kv is None:
        cu_seqlens_kv = args.cu_seqlens_q
        kv_padded = args.cu_seqlens_q_padded if kv_padded is None else kv_padded
    queries = masks.packed("cu_seqlens_q", args.cu_seqlens_q, args.cu_seqlens_q_padded, split.seq_len)
    keys = masks.packed("cu_seqlens_kv", cu_seqlens_kv, kv_padded, kv_split.seq_len)
    mask = masks.over(edges, queries.spans, keys.spans)
    return Described(mask, split.sharding(queries.slots), kv_split.sharding(keys.slots))


def _boolean(attention_mask: object, kind: str) -> Tensor:
    if not isinstance(attention_mask, Tensor) or attention_mask.dtype != torch.bool:
        raise TypeError(f"attn_mask_type={kind!r} needs a boolean tensor as attention_mask, True where hidden")
    return attention_mask


def _arbitrary(args: MaskArgs, edges: Mask, split: Split, kv_split: Split) -> Described:
    hidden = _boolean(args.attention_mask, "arbitrary")
    sharding = split.sharding()
    has_all_queries = hidden.ndim > 1 and hidden.shape[-2] == split.seq_len and split.seq_len > 1
    if sharding is not None and has_all_queries:
        hidden = sharding.shard(hidden, -2)
    return Described(edges, sharding, kv_split.sharding(), visible=~hidden)


def _whole_padding_mask(attention_mask: object, split: Split, batch: int) -> Tensor:
    given = hidden = _boolean(attention_mask, "padding")
    sharding = split.sharding()
    is_split = given.shape == (batch, 1, 1, split.local_len) and split.local_len != split.seq_len
    if sharding is not None and split.given is None and is_split:
        hidden = sharding.unshard(given, 3)  # in every layer, since ranks might not agree on a cache hit
    if hidden.shape != (batch, 1, 1, split.seq_len):
        raise ValueError(
            f"attention_mask for padding must be [{batch}, 1, 1, {split.seq_len}], over the whole sequence, or for "
            f"cross attention a pair of such masks; got {tuple(given.shape)}"
        )
    return hidden


def _padded_by_lengths(args: MaskArgs, edges: Mask, split: Split, kv_split: Split, batch: int) -> Described:
    if args.cu_seqlens_q is None:
        raise ValueError("a padding mask type needs attention_mask or cu_seqlens_q")
    cu_seqlens_kv = args.cu_seqlens_q if args.cu_seqlens_kv is None else args.cu_seqlens_kv
    queries = masks.by_lengths("cu_seqlens_q", args.cu_seqlens_q, batch, split.seq_len)
    keys = masks.by_lengths("cu_seqlens_kv", cu_seqlens_kv, batch, kv_split.seq_len)
    return Described(masks.over(edges, queries, keys), split.sharding(), kv_split.sharding())


def _read_padding(hidden: Tensor, name: str, cu_seqlens: Tensor | None) -> masks.Padded:
    is_padding = host_copies.read(hidden)[:, 0, 0]
    lengths = (~is_padding).sum(axis=1)
    if cu_seqlens is not None and not np.array_equal(np.diff(host_copies.read_to_check(cu_seqlens)), lengths):
        raise ValueError(f"{name} and attention_mask disagree on the lengths; pass only one of them")
    return masks.by_padding(is_padding)


def _padded_by_mask(args: MaskArgs, edges: Mask, split: Split, kv_split: Split, batch: int) -> Described:
    is_pair = isinstance(args.attention_mask, tuple | list)
    if is_pair and len(args.attention_mask) != 2:
        raise ValueError("attention_mask for padding must be one mask, or a pair for the queries and the keys")
    given_q, given_k = args.attention_mask if is_pair else (args.attention_mask, args.attention_mask)
    hidden_q = hidden_k = _whole_padding_mask(given_q, split, batch)
    if is_pair or kv_split.seq_len != split.seq_len:
        hidden_k = _whole_padding_mask(given_k, kv_split, batch)
    queries = _read_padding(hidden_q, "cu_seqlens_q", args.cu_seqlens_q)
    keys = _read_padding(hidden_k, "cu_seqlens_kv", args.cu_seqlens_kv)

    sharding = split.sharding()
    own_hidden_q = hidden_q if sharding is None else sharding.shard(hidden_q, 3)
    return Described(
        mask=masks.over(edges, queries.spans, keys.spans),
        sharding=sharding,
        kv_sharding=kv_split.sharding(),
        visible=~hidden_k if keys.has_holes else None,
        hidden_queries=own_hidden_q.permute(0, 3, 1, 2) if queries.has_holes else None,
    )


def repeats(given: Tensor, other: Tensor | Ints | None) -> bool:
    return other is not None and np.array_equal(host_copies.read_to_check(given), host_copies.read_to_check(other))


def _refuse_unheeded_offsets(args: MaskArgs, split: Split, kv_split: Split, batch: int) -> None:
    """In a dense format, offsets are harmless if they repeat the tensors' shape, or padded ones the real ones."""
    cu_seqlens_kv = args.cu_seqlens_q if args.cu_seqlens_kv is None else args.cu_seqlens_kv
    for name, real, padded, seq_len in (
        ("cu_seqlens_q", args.cu_seqlens_q, args.cu_seqlens_q_padded, split.seq_len),
        ("cu_seqlens_kv", cu_seqlens_kv, args.cu_seqlens_kv_padded, kv_split.seq_len),
    ):
        whole_rows = np.arange(batch + 1) * seq_len
        given = getattr(args, name)
        if "padding" not in args.kind and given is not None and not repeats(given, whole_rows):
            raise ValueError(
                f"{name} has no effect with {args.form} and {args.kind!r}; use 'thd', or a padding mask type"
            )
        if padded is not None and not repeats(padded, whole_rows) and not repeats(padded, real):
            raise ValueError(f"{name}_padded has no effect with {args.form}; use 'thd', or make it equal to {name}")


def describe(args: MaskArgs, split: Split, kv_split: Split, batch: int) -> Described:
    edges = args.edges()
    if args.form == "thd":
        if args.kind == "arbitrary":
            raise ValueError("attn_mask_type='arbitrary' needs qkv_format 'sbhd' or 'bshd'")
        return _packed(args, edges, split, kv_split)
    _refuse_unheeded_offsets(args, split, kv_split, batch)
    if "padding" in args.kind and args.attention_mask is None:
        return _padded_by_lengths(args, edges, split, kv_split, batch)
    if "padding" in args.kind:
        return _padded_by_mask(args, edges, split, kv_split, batch)
    if args.kind == "arbitrary":
        return _arbitrary(args, edges, split, kv_split)
    return Described(edges, split.sharding(), kv_split.sharding())
