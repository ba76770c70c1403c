"""One call of attention, as the plain values that its operators take."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from cpattn_kernels.kernel import Request

from . import agreement, geometry
from .encoding import decode
from .layout import Layout
from .mask import Mask

_no_mask = cache(Mask)


class Arguments(NamedTuple):
    """Tensors have the axes that `cpattn_kernels` uses. The order is that of `SCHEMA`."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    bias: Tensor | None
    visible: Tensor | None
    slopes: Tensor | None
    seed: Tensor | None
    amax: Tensor | None  # `[4]`: FP8's delayed amax of q, k, v and out
    mask: Tensor | None
    layout: Tensor | None
    kv_layout: Tensor | None
    team: str | None
    batch: Tensor | None  # the checksum of what the sharding has sharded
    scale: float
    softcap: float | None
    dropout_p: float
    first_head: int
    return_lse: bool
    return_max_logit: bool
    bias_grad: bool
    fp8: str | None  # the format
    margin: int
    backend: str | None
    switched_off: str  # the names of backends, with spaces between

    def decoded_mask(self) -> Mask:
        return _no_mask() if self.mask is None else decode(Mask, self.mask)

    def shared_fields(self, layouts: tuple[Layout, Layout]) -> agreement.Fields:
        """What all ranks must have in common. Seeds, weights and backends may differ without harm to the call."""

        def form(x: Tensor | None) -> str | None:
            return None if x is None else f"{x.dtype} for {len(x)} batch rows and {x.shape[2]} heads"

        def dense(x: Tensor | None) -> str | None:
            if x is None:
                return None
            one_row = x.shape[1] == 1 and 1 not in layouts[0]._counts
            return f"{form(x)}, with {x.shape[3]} keys{' and one row for all queries' * one_row}"

        numbers = "scale", "softcap", "dropout_p", "first_head", "return_lse", "return_max_logit", "fp8", "margin"
        return {
            "the sequence length (seq_len of queries, keys)": [layout.seq_len for layout in layouts],
            **agreement.mask_fields(self.decoded_mask()),
            "the layout": [agreement.layout_field(layout) for layout in dict.fromkeys(layouts)],
            "dtype": str(self.q.dtype),
            "the batch size": len(self.q),
            "heads": self.q.shape[2],
            "kv_heads": self.k.shape[2],
            "the head dim of q and v": (self.q.shape[3], self.v.shape[3]),
            "sinks": self.sinks is not None,
            "alibi_slopes": form(self.slopes),
            "bias": dense(self.bias),
            "whether bias needs a gradient": self.bias_grad,
            "visible": dense(self.visible),
            "whether FP8 has a history": self.amax is not None,
        } | {name: getattr(self, name) for name in numbers}

    def request(self, *, forward: bool = True, backward: bool = True) -> Request:
        deterministic = torch.are_deterministic_algorithms_enabled()
        wanted = {
            "softcap": self.softcap is not None,
            "alibi": self.slopes is not None,
            "bias": self.bias is not None,
            "visible": self.visible is not None,
            "dropout": self.dropout_p > 0,
            "fp8": self.fp8 is not None,
            "irregular mask": not geometry.is_regular(self.decoded_mask()),
            "max logit": self.return_max_logit and forward,
            "bias gradient": self.bias_grad and backward,
            "lse gradient": self.return_lse and backward,
            "determinism": deterministic,
            "deterministic bias gradient": self.bias_grad and deterministic and backward,
        }
        features = frozenset(name for name, given in wanted.items() if given)
        return Request(self.q.device, self.q.dtype, self.q.shape[3], self.v.shape[3], features)


SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? bias, Tensor? visible, Tensor? slopes, Tensor? seed, "
    "Tensor? amax, Tensor? mask, Tensor? layout, Tensor? kv_layout, str? team, Tensor? batch, float scale, "
    "float? softcap, float dropout_p, SymInt first_head, bool return_lse, bool return_max_logit, bool bias_grad, "
    "str? fp8, SymInt margin, str? backend, str switched_off"
)
