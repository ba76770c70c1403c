"""The tensors and batch description of a `DotProductAttention` call, as the arguments of `attention`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.caches import cached
from cpattn_kernels.ranges import Ints

from .. import checks, host_copies, jagged
from ..layout import Layout
from ..mask import Mask
from ..sharding import Sharding
from ..team import Team
from . import te_masks
from .te_masks import Side

_LAYERS = ("query_layer", "key_layer", "value_layer", "qkv_layer", "kv_layer")
_FORMATS = ("sbhd", "bshd", "thd", "sbhd_2bshd", "bshd_2sbhd")


def formats(qkv_format: str) -> tuple[str, str]:
    """The format of the queries, and that of the keys and values."""
    if qkv_format not in _FORMATS:
        raise ValueError(f"qkv_format must be one of {', '.join(_FORMATS)}; got {qkv_format!r}")
    sides = qkv_format.split("_2")
    return sides[0], sides[-1]


def unwrap_jagged(*layers: Any) -> tuple[list[Any], tuple[jagged.Ragged, jagged.Ragged] | None]:
    """The tensors of `unpack` as packed tokens, with the rows of the queries and the keys, if any is jagged."""
    if not any(map(jagged.is_jagged, layers)):
        return list(layers), None
    given = {name: x for name, x in zip(_LAYERS, layers, strict=True) if x is not None}
    tokens, queries, keys = jagged.unwrap_all(given)
    return list(map(dict(zip(given, tokens, strict=True)).get, _LAYERS)), (queries, keys)


def unpack(layers: list[Any], dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of `q`, `k` and `v`, from whichever way they were passed."""
    (q, k, v, qkv, kv), given = layers, tuple(x is not None for x in layers)
    if given == (True, True, True, False, False):
        return q, k, v
    if given not in ((False, False, False, True, False), (True, False, False, False, True)):
        raise ValueError("pass query_layer, key_layer and value_layer; or query_layer and kv_layer; or qkv_layer")
    name, buffer, count = ("qkv_layer", qkv, 3) if kv is None else ("kv_layer", kv, 2)
    if dim not in (-3, -2):
        raise ValueError(f"qkv_interleave_dim must be -3 or -2, got {dim!r}")
    if not isinstance(buffer, Tensor) or buffer.ndim < 4 or buffer.shape[dim] != count:
        raise ValueError(
            f"{name} must have size {count} at qkv_interleave_dim={dim}, got {getattr(buffer, 'shape', None)}"
        )
    parts = [q, *buffer.unbind(dim)]
    return parts[-3], parts[-2], parts[-1]


def batch_first(name: str, x: Tensor, form: str, heads: int, dim: int) -> Tensor:
    checks.instance(name, x, Tensor)
    if x.ndim != len(form) or x.shape[-2:] != (heads, dim):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but should be {form} with {heads} heads of {dim}: the constructor's "
            "num_attention_heads or num_gqa_groups over tp_size, and its kv_channels"
        )
    return x[None] if form == "thd" else x.transpose(0, 1) if form == "sbhd" else x


class Split(NamedTuple):
    """How the queries, or the keys, are split over the ranks."""

    team: Team | None
    ranks: int
    rows: int
    given: Sharding | None

    @property
    def length(self) -> int:
        return self.given.layout.seq_len if self.given else self.rows * self.ranks

    def sharding(self, slots: Ints | None = None) -> Sharding | None:
        """The caller's, or else Megatron's order, within each of the `slots` of a packed row."""
        if self.given is not None or self.team is None:
            return self.given
        return _megatron(
            self.team, self.team.rank(), self.ranks, self.length, None if slots is None else slots.tobytes()
        )


@cached(32)
def _megatron(team: Team, rank: int, ranks: int, length: int, slots: bytes | None) -> Sharding:
    mask = None if slots is None else Mask(cu_seqlens=np.frombuffer(slots, dtype=np.int64).tolist())
    return Sharding(team, rank, Layout.zigzag(length, ranks, mask), None)


class Stated(NamedTuple):
    """What a call says of its mask. The pairs are for the queries and the keys."""

    form: str
    kind: str
    window: Any
    bottom_right: bool | None
    attention_mask: Any
    cu_seqlens: tuple[Any, ...]
    padded: tuple[Any, ...]


def refuse_beside_jagged(stated: Stated, bias: Any) -> None:
    given = stated.attention_mask, *stated.cu_seqlens, *stated.padded, bias
    if stated.kind == "arbitrary" or any(x is not None for x in given):
        raise ValueError("jagged tensors bring their own lengths; pass no attention_mask, cu_seqlens or bias with them")


class Described(NamedTuple):
    mask: Mask
    sharding: Sharding | None
    kv_sharding: Sharding | None
    visible: Tensor | None = None
    hidden_queries: Tensor | None = None  # `[batch, rows, 1, 1]`: padding that `mask` does not cover


def _packed(
    edges: Mask, splits: tuple[Split, Split], cu_seqlens: tuple[Any, ...], padded: tuple[Any, ...]
) -> Described:
    if cu_seqlens[1] is None:
        cu_seqlens, padded = (cu_seqlens[0], cu_seqlens[0]), (padded[0], padded[0] if padded[1] is None else padded[1])
    names = "cu_seqlens_q", "cu_seqlens_kv"
    queries, keys = (te_masks.packed(names[i], cu_seqlens[i], padded[i], splits[i].length) for i in (0, 1))
    mask = te_masks.over(edges, queries, keys)
    return Described(mask, splits[0].sharding(queries.slots), splits[1].sharding(keys.slots))


def _boolean(attention_mask: Any, kind: str) -> Tensor:
    if not isinstance(attention_mask, Tensor) or attention_mask.dtype != torch.bool:
        raise TypeError(f"attn_mask_type={kind!r} needs a boolean tensor as attention_mask, True where hidden")
    return attention_mask


def _arbitrary(edges: Mask, splits: tuple[Split, Split], attention_mask: Any) -> Described:
    hidden, sharding = _boolean(attention_mask, "arbitrary"), splits[0].sharding()
    if sharding is not None and hidden.ndim > 1 and hidden.shape[-2] == splits[0].length > 1:
        hidden = sharding.shard(hidden, -2)
    return Described(edges, sharding, splits[1].sharding(), ~hidden)


def _padding(hidden: Any, split: Split, batch: int) -> tuple[Side, Tensor]:
    sharding, shape = split.sharding(), tuple(_boolean(hidden, "padding").shape)
    # A mask that was split with the tokens is gathered in every layer: ranks might not agree on a cache hit.
    if (
        sharding is not None
        and split.given is None
        and shape == (batch, 1, 1, split.rows) != (batch, 1, 1, split.length)
    ):
        hidden = sharding.unshard(hidden, 3)
    if hidden.shape != (batch, 1, 1, split.length):
        raise ValueError(
            f"attention_mask for padding must be [{batch}, 1, 1, {split.length}], over the whole sequence, or for "
            f"cross attention a pair of such masks; got {shape}"
        )
    return te_masks.by_padding(host_copies.read(hidden)[:, 0, 0]), hidden


def _padded(
    edges: Mask, splits: tuple[Split, Split], batch: int, attention_mask: Any, cu_seqlens: tuple[Any, ...]
) -> Described:
    shardings = splits[0].sharding(), splits[1].sharding()
    if attention_mask is None:
        if cu_seqlens[0] is None:
            raise ValueError("a padding mask type needs attention_mask or cu_seqlens_q")
        queries = te_masks.by_lengths("cu_seqlens_q", cu_seqlens[0], batch, splits[0].length)
        of_keys = cu_seqlens[0] if cu_seqlens[1] is None else cu_seqlens[1]
        keys = te_masks.by_lengths("cu_seqlens_kv", of_keys, batch, splits[1].length)
        return Described(te_masks.over(edges, queries, keys), *shardings)
    pair = attention_mask if isinstance(attention_mask, tuple | list) else (attention_mask, attention_mask)
    if len(pair) != 2:
        raise ValueError("attention_mask for padding must be one mask, or a pair for the queries and the keys")
    queries, hidden_q = keys, hidden_k = _padding(pair[0], splits[0], batch)
    if pair[1] is not attention_mask or splits[1].length != splits[0].length:
        keys, hidden_k = _padding(pair[1], splits[1], batch)
    for name, given, hidden in zip(("cu_seqlens_q", "cu_seqlens_kv"), cu_seqlens, (hidden_q, hidden_k), strict=True):
        real = (~host_copies.read(hidden)).sum(axis=(1, 2, 3))
        if given is not None and not np.array_equal(np.diff(host_copies.read(given)), real):
            raise ValueError(f"{name} and attention_mask disagree on the lengths; pass only one of them")
    hidden_q = (shardings[0].shard(hidden_q, 3) if shardings[0] else hidden_q).permute(0, 3, 1, 2)
    holes = ~hidden_k if keys.has_holes else None, hidden_q if queries.has_holes else None
    return Described(te_masks.over(edges, queries, keys), *shardings, *holes)


def describe(stated: Stated, splits: tuple[Split, Split], batch: int) -> Described:
    form, kind, window, bottom_right, attention_mask, cu_seqlens, padded_offsets = stated
    edges = te_masks.edges(kind, window, bottom_right)
    if form == "thd":
        if kind == "arbitrary":
            raise ValueError("attn_mask_type='arbitrary' needs qkv_format 'sbhd' or 'bshd'")
        return _packed(edges, splits, cu_seqlens, padded_offsets)
    # Offsets that merely repeat the tensors' shape are harmless. Others would go unheeded.
    for name, side, split in zip(("cu_seqlens_q", "cu_seqlens_kv"), (0, 1), splits, strict=True):
        unused = {f"{name}_padded": padded_offsets[side]} | ({} if "padding" in kind else {name: cu_seqlens[side]})
        for label, given in unused.items():
            if given is not None and not np.array_equal(host_copies.read(given), np.arange(batch + 1) * split.length):
                raise ValueError(f"{label} has no effect with {form} and {kind!r}; use 'thd', or a padding mask type")
    if "padding" in kind:
        return _padded(edges, splits, batch, attention_mask, cu_seqlens)
    if kind == "arbitrary":
        return _arbitrary(edges, splits, attention_mask)
    return Described(edges, splits[0].sharding(), splits[1].sharding())
