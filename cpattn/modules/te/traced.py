"""Reading a `DotProductAttention` batch as one operator, so that `torch.compile` never sees its packing.

The results are encodings, padded to a size that depends only on the inputs' shapes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cpattn_kernels.runtime.caches import cached

from ...distributed.context import ContextParallel, group_spec_of
from ...distributed.group_spec import GroupSpec
from ...distributed.sharding import Sharding
from ...ops.call import Encodings, schema_of
from ...ops.prepare import Placement, place
from ...sequence.layout import Layout
from ...utils.encoding import decode, encode
from ...utils.registration import host_operator
from . import batch
from .batch import MaskArgs, Split


class _Inputs(NamedTuple):
    mask_q: Tensor | None
    mask_kv: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_kv: Tensor | None
    cu_seqlens_q_padded: Tensor | None
    cu_seqlens_kv_padded: Tensor | None
    layout: Tensor | None  # of the caller's shardings
    kv_layout: Tensor | None
    group_spec: str | None
    form: str
    kind: str
    window: list[int] | None
    bottom_right: bool | None
    batch_size: int
    local_len: int
    kv_local_len: int
    ranks: int
    is_contiguous: bool

    def mask_args(self) -> MaskArgs:
        return MaskArgs(
            form=self.form,
            kind=self.kind,
            window=self.window,
            bottom_right=self.bottom_right,
            attention_mask=self.mask_q if self.mask_kv is None else (self.mask_q, self.mask_kv),
            cu_seqlens_q=self.cu_seqlens_q,
            cu_seqlens_kv=self.cu_seqlens_kv,
            cu_seqlens_q_padded=self.cu_seqlens_q_padded,
            cu_seqlens_kv_padded=self.cu_seqlens_kv_padded,
        )

    def split(self, local_len: int, layout: Tensor | None) -> Split:
        group_spec = None if self.group_spec is None else GroupSpec.decode(self.group_spec)
        given = None if group_spec is None or layout is None else _sharding(group_spec, decode(Layout, layout))
        return Split(group_spec, self.ranks, local_len, given, self.is_contiguous)

    def _most_documents(self) -> int:
        return self.batch_size + (0 if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0])

    def mask_size(self) -> int:
        """A header, and for each document two spans and its row's count."""
        return 20 + 5 * self._most_documents()

    def layout_size(self) -> int:
        """A header, and for each zigzag two runs per rank, each with a bound and an owner."""
        zigzags = self._most_documents() if self.form == "thd" else 1
        return 8 + 4 * self.ranks * zigzags

    def visible_shape(self) -> list[int]:
        if self.kind != "arbitrary" or self.mask_q is None:
            return [0]
        shape = list(self.mask_q.shape)
        has_query_axis = len(shape) > 1 and shape[-2] != 1
        return [*shape[:-2], self.local_len, shape[-1]] if has_query_axis else shape


_SCHEMA = f"({schema_of(_Inputs)}) -> (Tensor, Tensor, Tensor, Tensor)"


@cached(16)
def _sharding(group_spec: GroupSpec, layout: Layout) -> Sharding:
    return Sharding(group_spec, group_spec.rank(), layout, None)


def _padded_to(size: int, encoded: Tensor) -> Tensor:
    return pad(encoded, (0, size - len(encoded)))


def _own_layout(sharding: Sharding | None, split: Split, size: int) -> Tensor:
    """Zeros unless the module made the sharding itself."""
    if sharding is None or split.given is not None:
        return torch.zeros(size, dtype=torch.int64, device="cpu")
    return _padded_to(size, encode(sharding.layout))


@host_operator("describe_batch", schema=_SCHEMA)
def _describe(*inputs: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    given = _Inputs(*inputs)
    split = given.split(given.local_len, given.layout)
    kv_split = given.split(given.kv_local_len, given.kv_layout)
    described = batch.describe(given.mask_args(), split, kv_split, given.batch_size)
    if described.hidden_queries is not None or (described.visible is not None and given.kind != "arbitrary"):
        raise ValueError(
            "under torch.compile, padding must lie at the ends of each row; use attn_mask_type='arbitrary'"
        )
    mask = _padded_to(given.mask_size(), encode(described.mask))
    layout = _own_layout(described.sharding, split, given.layout_size())
    kv_layout = _own_layout(described.kv_sharding, kv_split, given.layout_size())
    visible = mask.new_empty(0, dtype=torch.bool) if described.visible is None else described.visible.contiguous()
    return mask, layout, kv_layout, visible


@_describe.register_fake
def _(*inputs: Any) -> tuple[Tensor, ...]:
    given = _Inputs(*inputs)
    mask = torch.empty(given.mask_size(), dtype=torch.int64, device="cpu")
    like = given.mask_q if given.kind == "arbitrary" and given.mask_q is not None else mask
    visible = like.new_empty(given.visible_shape(), dtype=torch.bool)
    return mask, mask.new_empty(given.layout_size()), mask.new_empty(given.layout_size()), visible


def describe(
    args: MaskArgs,
    cp: ContextParallel | None,
    is_contiguous: bool,
    q: Tensor,
    k: Tensor,
    sharding: Sharding | None,
    kv_sharding: Sharding | None,
) -> tuple[Placement, Tensor | None]:
    """`batch.describe` in a form that can be traced: the encodings, and `visible`."""
    placement = place(None, sharding, kv_sharding)
    if sharding is None and cp is not None:
        encodings = Encodings(mask=None, group_spec=group_spec_of(cp).encoded)
        placement = Placement(encodings, group_spec_of(cp).first_rank, some_rank_has_one_token=q.shape[1] == 1)
    encodings = placement.encodings
    hidden = args.attention_mask if "padding" in args.kind or args.kind == "arbitrary" else None
    mask_q, mask_kv = hidden if isinstance(hidden, tuple | list) else (hidden, None)
    inputs = _Inputs(
        mask_q=mask_q,
        mask_kv=mask_kv,
        cu_seqlens_q=args.cu_seqlens_q,
        cu_seqlens_kv=args.cu_seqlens_kv,
        cu_seqlens_q_padded=args.cu_seqlens_q_padded,
        cu_seqlens_kv_padded=args.cu_seqlens_kv_padded,
        layout=encodings.layout,
        kv_layout=encodings.kv_layout,
        group_spec=encodings.group_spec,
        form=args.form,
        kind=args.kind,
        window=None if args.window is None else list(args.window),
        bottom_right=args.bottom_right,
        batch_size=q.shape[0],
        local_len=q.shape[1],
        kv_local_len=k.shape[1],
        ranks=1 if cp is None else cp.size,
        is_contiguous=is_contiguous,
    )
    mask, layout, kv_layout, visible = _describe(*inputs)
    encodings = encodings._replace(mask=mask)
    if encodings.group_spec is not None and sharding is None:
        encodings = encodings._replace(layout=layout, kv_layout=kv_layout)
    return placement._replace(encodings=encodings), visible if args.kind == "arbitrary" else None
