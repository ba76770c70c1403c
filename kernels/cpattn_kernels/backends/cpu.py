"""PyTorch's fused, vectorised and threaded CPU kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..bands import Bands
from ..kernel import Block, Queries, Request
from ..scores import Scores
from .fused import Fused
from .tiles import Tile, as_tiles, grid

_SLAB_ROWS = 1024
_CORE_KEYS = 512


def _cut(block: Block, edge_rows: int) -> list[Tile]:
    """The kernel skips nothing under an explicit mask, and under `is_causal` only in steps of 512 keys.

    So tall slabs of each band give unmasked rectangles, and what is left along the diagonals goes in short
    tiles, which waste little.
    """
    bands = block.bands
    full = (bands.lower_corner == 0) & (bands.upper_corner == 0)
    slabs = bands[~full].split_queries(_SLAB_ROWS)
    # One key more than needed goes to each edge, which keeps the widths multiples of the vector size.
    start = slabs.k0 + slabs.lower_corner + (slabs.lower_corner > 0)
    stop = slabs.k1 - slabs.upper_corner - (slabs.upper_corner > 0)
    has_core = stop - start >= _CORE_KEYS
    wide, start, stop = slabs[has_core], start[has_core], stop[has_core]
    edges = Bands.join([slabs[~has_core], wide.clip(k1=start), wide.clip(k0=stop)]).split_queries(edge_rows)
    return as_tiles(Bands.join([bands[full], wide.clip(k0=start, k1=stop), edges]), block)


def _has_terms(scores: Scores) -> bool:
    """Whether every tile needs an explicit mask, to carry options."""
    return scores.slopes is not None or bool(scores.dense)


class Cpu(Fused[Tile]):
    name = "cpu"
    features = frozenset(["alibi", "bias", "visible", "lse gradient"])

    def refusal(self, request: Request) -> str | None:
        return None if request.device.type == "cpu" else "it needs CPU tensors"

    def calls(self, block: Block, q: Tensor, scores: Scores) -> Sequence[Tile]:
        if _has_terms(scores):
            return grid(block, 256, 512)
        # With few heads per thread, a call's overhead outweighs what a taller tile wastes.
        edge_rows = 128 if len(q) * q.shape[2] > 2 * torch.get_num_threads() else 256
        return block.derive((self.name, edge_rows), lambda: _cut(block, edge_rows))

    @staticmethod
    def _options(tile: Tile, q: Tensor, scores: Scores) -> dict[str, Any]:
        causal = tile.is_causal and not _has_terms(scores)
        mask = None if causal else tile.additive(scores, q)
        if mask is not None and mask.ndim > 2:  # the kernel broadcasts only over batch and heads
            mask = mask.expand(-1, -1, q.shape[1], tile.band.k1 - tile.band.k0).contiguous()
        return {"dropout_p": 0.0, "is_causal": causal, "attn_mask": mask, "scale": scores.scale}

    def call_forward(self, q: Tensor, k: Tensor, v: Tensor, call: Tile, scores: Scores) -> tuple[Tensor, Tensor]:
        options = self._options(call, q, scores)
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options
        )
        if scores.dense:  # they can hide a whole row, whose lse the kernel gives as 0
            lse.masked_fill_(options["attn_mask"].amax(3) == -math.inf, -math.inf)
        return out.transpose(1, 2), lse.transpose(1, 2).unsqueeze(3)

    def call_backward(self, queries: Queries, k: Tensor, v: Tensor, call: Tile, scores: Scores) -> Sequence[Tensor]:
        q, out, lse, dout, _ = queries
        if scores.dense:
            lse = lse.where(lse != -math.inf, 0)  # or the kernel gives NaN
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *(x.transpose(1, 2) for x in (dout, q, k, v, out, lse.squeeze(3))), **self._options(call, q, scores)
        )
        return [grad.transpose(1, 2) for grad in grads]
