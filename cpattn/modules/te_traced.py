"""Reading a `DotProductAttention` batch as one operator, so that `torch.compile` never sees its packing.

The results are encodings, padded to a size that depends only on the inputs' shapes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cpattn_kernels.caches import cached

from ..arguments import Placement, place
from ..call import Encodings, schema_of
from ..context import ContextParallel
from ..encoding import decode
from ..layout import Layout
from ..sharding import Sharding
from ..team import Team
from . import te_batch, te_masks
from .te_batch import Split, Stated


class _Inputs(NamedTuple):
    mask_q: Tensor | None
    mask_kv: Tensor | None
    cu_q: Tensor | None
    cu_kv: Tensor | None
    padded_q: Tensor | None
    padded_kv: Tensor | None
    layout: Tensor | None
    kv_layout: Tensor | None
    team: str | None
    form: str
    kind: str
    window: list[int] | None
    bottom_right: bool | None
    batch: int
    rows: int
    kv_rows: int
    ranks: int

    def sizes(self) -> tuple[int, int]:
        """Bounds on the encodings of the mask and of a layout."""
        documents = self.batch + (0 if self.cu_q is None else self.cu_q.shape[0])
        return 20 + 5 * documents, 8 + 4 * self.ranks * (documents if self.form == "thd" else 1)

    def visible_shape(self) -> list[int]:
        if self.kind != "arbitrary" or self.mask_q is None:
            return [0]
        shape = list(self.mask_q.shape)
        return [*shape[:-2], self.rows, shape[-1]] if len(shape) > 1 and shape[-2] != 1 else shape


_SCHEMA = f"({schema_of(_Inputs)}) -> (Tensor, Tensor, Tensor, Tensor)"


@cached(16)
def _sharding(team: Team, layout: Layout) -> Sharding:
    return Sharding(team, team.rank(), layout, None)


@torch.library.custom_op("cpattn::describe_batch", mutates_args=(), schema=_SCHEMA)
def _describe(*inputs: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    given = _Inputs(*inputs)
    team = None if given.team is None else Team.decode(given.team)
    queries, keys = (
        Split(
            team, given.ranks, rows, None if team is None or layout is None else _sharding(team, decode(Layout, layout))
        )
        for rows, layout in ((given.rows, given.layout), (given.kv_rows, given.kv_layout))
    )
    hidden = given.mask_q if given.mask_kv is None else (given.mask_q, given.mask_kv)
    stated = Stated(given.form, given.kind, given.window, given.bottom_right, hidden, given[2:4], given[4:6])
    batch = te_batch.describe(stated, (queries, keys), given.batch)
    if batch.hidden_queries is not None or (batch.visible is not None and given.kind != "arbitrary"):
        raise ValueError(
            "under torch.compile, padding must lie at the ends of each row; use attn_mask_type='arbitrary'"
        )
    layouts = [
        side.layout._tensor if side and split.given is None else torch.zeros(0, dtype=torch.int64, device="cpu")
        for side, split in zip(batch[1:3], (queries, keys), strict=True)
    ]
    mask_size, layout_size = given.sizes()
    encodings = zip((batch.mask._tensor, *layouts), (mask_size, layout_size, layout_size), strict=True)
    mask, layout, kv_layout = (pad(x, (0, size - len(x))) for x, size in encodings)
    visible = mask.new_empty(0, dtype=torch.bool) if batch.visible is None else batch.visible.contiguous()
    return mask, layout, kv_layout, visible


@_describe.register_fake
def _(*inputs: Any) -> tuple[Tensor, ...]:
    given = _Inputs(*inputs)
    mask, *layouts = (torch.empty(given.sizes()[side], dtype=torch.int64, device="cpu") for side in (0, 1, 1))
    like = given.mask_q if given.kind == "arbitrary" and given.mask_q is not None else mask
    return mask, *layouts, like.new_empty(given.visible_shape(), dtype=torch.bool)


def describe(
    stated: Stated, cp: ContextParallel | None, q: Tensor, k: Tensor, sharding: Sharding | None, kv: Sharding | None
) -> tuple[Placement, Tensor | None]:
    """`te_batch.describe` in a form that can be traced: the encodings, and `visible`."""
    known = place(None, sharding, kv)
    if sharding is None and cp is not None:
        known = Placement(Encodings(None, team=cp._encoded_team), cp._team.first_rank, q.shape[1] == 1)
    encodings = known.encodings
    hidden = stated.attention_mask if "padding" in stated.kind or stated.kind == "arbitrary" else None
    window = None if stated.window is None else list(stated.window)
    mask, layout, kv_layout, visible = _describe(
        *(hidden if isinstance(hidden, tuple | list) else (hidden, None)), *stated.cu_seqlens, *stated.padded,
        encodings.layout, encodings.kv_layout, encodings.team, stated.form, te_masks.mask_type(stated.kind), window,
        stated.bottom_right, q.shape[0], q.shape[1], k.shape[1], 1 if cp is None else cp.size,
    )  # fmt: skip
    if encodings.team is not None and sharding is None:
        encodings = encodings._replace(layout=layout, kv_layout=kv_layout)
    return known._replace(encodings=encodings._replace(mask=mask)), visible if stated.kind == "arbitrary" else None
