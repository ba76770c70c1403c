"""PyTorch's fused, vectorised and threaded CPU kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..bands import Bands
from ..kernel import Block, Queries, Request
from ..scores import Scores
from .fused import Fused
from .tiles import Tile, as_tiles

_SLAB_ROWS = 1024
_CORE_KEYS = 512


def _cut(bands: Bands, edge_rows: int) -> list[Tile]:
    """The kernel skips nothing under an explicit mask, and under `is_causal` only in steps of 512 keys.

    So tall slabs of each band give unmasked rectangles, and what is left along the diagonals goes in short
    tiles, which waste little.
    """
    full = (bands.lower_corner == 0) & (bands.upper_corner == 0)
    slabs = bands[~full].split_queries(_SLAB_ROWS)
    # One key more than needed goes to each edge, which keeps the widths multiples of the vector size.
    start = slabs.k0 + slabs.lower_corner + (slabs.lower_corner > 0)
    stop = slabs.k1 - slabs.upper_corner - (slabs.upper_corner > 0)
    has_core = stop - start >= _CORE_KEYS
    wide, start, stop = slabs[has_core], start[has_core], stop[has_core]
    edges = Bands.join([slabs[~has_core], wide.clip(k1=start), wide.clip(k0=stop)]).split_queries(edge_rows)
    return as_tiles(Bands.join([bands[full], wide.clip(k0=start, k1=stop), edges]))


class Cpu(Fused[Tile]):
    name = "cpu"

    def refusal(self, request: Request) -> str | None:
        return None if request.device.type == "cpu" else "it needs CPU tensors"

    def calls(self, block: Block, q: Tensor) -> Sequence[Tile]:
        # With few heads per thread, a call's overhead outweighs what a taller tile wastes.
        edge_rows = 128 if len(q) * q.shape[2] > 2 * torch.get_num_threads() else 256
        return block.derive((self.name, edge_rows), lambda: _cut(block.bands, edge_rows))

    @staticmethod
    def _options(tile: Tile, q: Tensor, scores: Scores) -> dict[str, Any]:
        mask = None if tile.is_full or tile.is_causal else tile.additive_mask(q)
        return {"dropout_p": 0.0, "is_causal": tile.is_causal, "attn_mask": mask, "scale": scores.scale}

    def call_forward(self, q: Tensor, k: Tensor, v: Tensor, call: Tile, scores: Scores) -> tuple[Tensor, Tensor]:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **self._options(call, q, scores)
        )
        return out.transpose(1, 2), lse.transpose(1, 2).unsqueeze(3)

    def call_backward(self, queries: Queries, k: Tensor, v: Tensor, call: Tile, scores: Scores) -> Sequence[Tensor]:
        q, out, lse, dout, _ = queries
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *(x.transpose(1, 2) for x in (dout, q, k, v, out, lse.squeeze(3))),
            **self._options(call, q, scores),
        )
        return [grad.transpose(1, 2) for grad in grads]
