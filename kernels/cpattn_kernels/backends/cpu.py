"""PyTorch's fused, vectorised and threaded CPU kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..bands import Bands
from ..kernel import ANY_MASK, DETERMINISM, Block, Queries, Request
from ..merge import accum_dtype
from ..runtime.caches import cached, lasting_tensors
from ..scores import Scores
from .fused import Fused
from .patchwork import grid_with_patchworks, split_off
from .tiles import Tile, as_repeating_tiles, as_tiles

_LEAST_SCALE = torch.finfo(torch.float32).tiny
_SLAB_ROWS = 1024
_TALL_ROWS = 768  # from here the kernel takes its largest blocks of queries
_LONG_WINDOW_ROWS = 2048
_WIDE_WINDOW = 2048  # keys; beyond this, tall slabs waste little
_WINDOW_SLAB_ROWS = 256
_WINDOW_EDGE_ROWS = 64
_CORE_KEYS = 512
_VECTOR_KEYS = 16  # floats in the widest vector
_forward = torch._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _cores_and_edges(bands: Bands, slab_rows: int, edge_rows: int) -> tuple[Bands, Bands]:
    """Slabs of each band give unmasked rectangles. What is left along the diagonals goes in short tiles."""
    slabs = bands.split_queries(slab_rows)
    # One key more than needed goes to each edge, which keeps the widths multiples of the vector size.
    start = slabs.k0 + slabs.lower_corner + (slabs.lower_corner > 0)
    stop = slabs.k1 - slabs.upper_corner - (slabs.upper_corner > 0)
    has_core = stop - start >= _CORE_KEYS
    cored, start, stop = slabs[has_core], start[has_core], stop[has_core]
    edges = Bands.join([slabs[~has_core], cored.clip(k1=start), cored.clip(k0=stop)]).split_queries(edge_rows)
    return cored.clip(k0=start, k1=stop), edges


def _cut(block: Block, batch: int, edge_rows: int) -> list[Tile]:
    """The kernel skips nothing under an explicit mask, and under `is_causal` only in steps of 512 keys.

    A tall causal band is still best left to `is_causal`. Along a long window the tiles repeat, so they can be
    shorter, and waste less, without taking more calls.
    """
    patchworks, bands = split_off(block)
    full, height = bands.is_rectangle, bands.q1 - bands.q0
    is_tall_causal = ~full & (bands.lower_corner == 0) & (height >= _TALL_ROWS)
    is_long_window = (bands.lower_corner > 0) & (height >= _LONG_WINDOW_ROWS) & (bands.hi - bands.lo <= _WIDE_WINDOW)
    tall = bands[is_tall_causal]
    diagonal_start = tall.q0 + tall.hi
    rest = _cores_and_edges(bands[~full & ~is_tall_causal & ~is_long_window], _SLAB_ROWS, edge_rows)
    cores, edges = _cores_and_edges(bands[is_long_window], _WINDOW_SLAB_ROWS, _WINDOW_EDGE_ROWS)
    single = Bands.join([bands[full], tall.clip(k1=diagonal_start), tall.clip(k0=diagonal_start), *rest, cores])
    return patchworks + as_tiles(single, block) + as_repeating_tiles(edges, block, batch, _WINDOW_SLAB_ROWS)


def _options(tile: Tile, q: Tensor, k: Tensor, scores: Scores) -> tuple[int, bool, Tensor | None]:
    """How many query heads to fold into the rows, whether the call is causal, and its additive mask."""
    group, causal, mask = 1, False, None
    if scores.has_terms:
        mask = tile.additive(scores, q)
        assert mask is not None
        mask = mask.expand(-1, -1, q.shape[1], k.shape[1]).contiguous()  # it broadcasts only batch and heads
    elif not (tile.is_full or (causal := tile.is_causal)):
        # The kernel is slow on short tiles. Folding makes them tall, and along a window the mask is reused.
        group = q.shape[2] // k.shape[2] if tile.has_two_edges else 1
        mask = tile.band_mask(q, group)
    return group, causal, mask


def _split_scale(scale: float, is_causal: bool) -> tuple[float, float]:
    """A factor for `q`, and the kernel's scale. Under `is_causal` the kernel scales the -inf of hidden scores too."""
    if not is_causal or scale >= _LEAST_SCALE:
        return 1.0, scale
    return (-1.0, -scale) if scale <= -_LEAST_SCALE else (scale, 1.0)


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


@cached(2 * _VECTOR_KEYS)
def _zeros(keys: int, dtype: torch.dtype) -> Tensor:
    with lasting_tensors():
        return torch.zeros(1, keys, dtype=accum_dtype(dtype), device="cpu")


def mask_that_keeps_nan(keys: int, dtype: torch.dtype) -> Tensor | None:
    """On less than a vector of keys the kernel turns a row of NaN scores into zeros, unless it has a mask to add."""
    return _zeros(keys, dtype) if keys < _VECTOR_KEYS else None


def _swap(x: Tensor, group: int) -> Tensor:
    """`[batch, rows, heads, dim]` to `[batch, heads / group, rows * group, dim]`, and back."""
    return x.transpose(1, 2) if group == 1 else x.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3)


class Cpu(Fused[Tile]):
    name = "cpu"
    features = frozenset(["alibi", "bias", "visible", ANY_MASK, "scale <= 0", *DETERMINISM, "lse gradient"])

    def refusal(self, request: Request) -> str | None:
        return None if request.device.type == "cpu" else "it needs CPU tensors"

    def calls(self, block: Block, q: Tensor, scores: Scores) -> Sequence[Tile]:
        if scores.has_terms:
            return grid_with_patchworks(block, 256, 512)
        # With few heads per thread, a call's overhead outweighs what a taller tile wastes.
        edge_rows = 128 if len(q) * q.shape[2] > 2 * torch.get_num_threads() else 256
        return block.derive((self.name, len(q), edge_rows), lambda: _cut(block, len(q), edge_rows))

    def call_forward(self, q: Tensor, k: Tensor, v: Tensor, call: Tile, scores: Scores) -> tuple[Tensor, Tensor]:
        group, causal, mask = _options(call, q, k, scores)
        if mask is None:
            mask = mask_that_keeps_nan(k.shape[1], q.dtype)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        factor, scale = _split_scale(scores.scale, causal)
        out, lse = _forward(_swap(_times(q, factor), group), k, v, 0.0, causal, attn_mask=mask, scale=scale)
        if scores.dense and mask is not None:  # they can hide a whole row, whose lse the kernel gives as 0
            lse.masked_fill_(mask.amax(3) == -math.inf, -math.inf)
        return _swap(out, group), _swap(lse.unsqueeze(3), group)

    def call_backward(self, queries: Queries, k: Tensor, v: Tensor, call: Tile, scores: Scores) -> Sequence[Tensor]:
        group, causal, mask = _options(call, queries.q, k, scores)
        q, out, dout = _swap(queries.q, group), _swap(queries.out, group), _swap(queries.dout, group)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        lse = _swap(queries.lse, group).squeeze(3)
        if scores.dense:
            lse = lse.where(lse != -math.inf, 0)  # or the kernel gives NaN
        factor, scale = _split_scale(scores.scale, causal)
        dq, dk, dv = _backward(dout, _times(q, factor), k, v, out, lse, 0.0, causal, attn_mask=mask, scale=scale)
        return _swap(_times(dq, factor), group), dk.transpose(1, 2), dv.transpose(1, 2)
