"""The FP8 scales of one call, on which all ranks agree without a host sync."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels import fp8
from cpattn_kernels.fp8 import E4M3, E5M2, Fp8
from cpattn_kernels.runtime.caches import cached
from cpattn_kernels.runtime.uploads import upload

from ..distributed.comm import Group, largest
from ..sequence import geometry
from ..sequence.layout import Layout, runs_of
from ..sequence.mask import Mask


@cached(8)
def _padding(mask: Mask, layout: Layout, rank: int, keys: bool, device: torch.device) -> Tensor | None:
    """`[batch or 1, rows]`: which of this rank's rows lie outside every document."""
    spans = geometry.documents(mask, layout.seq_len, keys=keys)
    outside = spans.fill(layout.seq_len, np.zeros_like(spans.start), outside=1) > 0
    outside = outside[:, runs_of(layout).held_by(rank).positions()]
    return upload(outside, device) if outside.any() else None


@dataclass(frozen=True)
class Quantizer:
    mask: Mask
    layout: Layout
    kv_layout: Layout
    rank: int
    groups: Sequence[Group]
    hybrid: bool
    margin: int

    def _amax(self, x: Tensor, keys: bool = False) -> Tensor:
        """This rank's largest finite magnitude. Padding may hold anything, so it does not count."""
        if not x.numel():
            return x.new_zeros((), dtype=torch.float32)
        rows = torch.linalg.vector_norm(x, torch.inf, dim=(2, 3)).float().nan_to_num_(0, 0, 0)
        padding = _padding(self.mask, self.kv_layout if keys else self.layout, self.rank, keys, x.device)
        return (rows if padding is None else rows.masked_fill_(padding, 0)).amax()

    def _shared(self, *amaxes: Tensor) -> Tensor:
        return largest(self.groups, torch.stack(amaxes))

    def _input_amaxes(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        return [self._amax(q), self._amax(k, keys=True), self._amax(v, keys=True)]

    def before_forward(self, q: Tensor, k: Tensor, v: Tensor, history: Tensor | None) -> Tensor:
        """The amax by which to scale q, k and v: that of the `history`, or else their own."""
        return self._shared(*self._input_amaxes(q, k, v)) if history is None else history[:3]

    def after_forward(self, inputs: Sequence[Tensor], out: Tensor, used: Tensor, history: Tensor | None) -> Tensor:
        """Round `out` in place. The result is `[2, 4]`: the amax used, and that seen, of q, k, v and out."""
        if history is None:
            used = seen = torch.cat([used, self._shared(self._amax(out))])
        else:
            used, seen = history, self._shared(*self._input_amaxes(*inputs), self._amax(out))
        unit = fp8.unit(used[3], E4M3, self.margin)
        out.copy_(fp8.quantize(out, unit, E4M3).float() * unit)
        return torch.stack([used, seen])

    def scales(self, used: Tensor, dout: Tensor | None = None) -> Fp8:
        """Gradients are always scaled by their own amax, which a loss scaler may change at any step."""
        dtype = E5M2 if self.hybrid else E4M3
        units = fp8.unit(used[:3], E4M3, self.margin)
        last = units.new_ones(1) if dout is None else fp8.unit(self._shared(self._amax(dout)), dtype)
        return Fp8(torch.cat([units, last]), dtype)
