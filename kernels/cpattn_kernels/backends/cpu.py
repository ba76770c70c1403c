"""PyTorch's fused, vectorised and threaded CPU kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..bands import Bands
from ..caches import cached, lasting_tensors
from ..kernel import ANY_MASK, DETERMINISM, Block, Queries, Request
from ..merge import accum_dtype
from ..scores import Scores
from .fused import Fused
from .tiles import Tile, as_tiles, grid

_SLAB_ROWS = 1024
_TALL_ROWS = 768  # from here the kernel takes its largest blocks of queries
_STRIP_KEYS = 256
_CORE_KEYS = 512
_VECTOR_KEYS = 16  # floats in the widest vector
_forward = torch._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _tall_causal(bands: Bands, is_backward: bool) -> Bands:
    """Bands with only an upper diagonal, as a rectangle and as calls under `is_causal`.

    Backward merges nothing, so it can afford narrow strips of keys, which waste less.
    """
    diagonal_start = bands.q0 + bands.hi
    causal = bands.clip(k0=diagonal_start)
    if is_backward:
        causal = causal.transpose().split_queries(_STRIP_KEYS).transpose()
    return Bands.join([bands.clip(k1=diagonal_start), causal])


def _cut(block: Block, edge_rows: int, is_backward: bool) -> list[Tile]:
    """The kernel skips nothing under an explicit mask, and under `is_causal` only in steps of 512 keys.

    It is slow on few queries, though, so tall causal bands stay tall. Of the others, tall slabs give unmasked
    rectangles, and what is left along the diagonals goes in short tiles, which waste little.
    """
    bands = block.bands
    full = (bands.lower_corner == 0) & (bands.upper_corner == 0)
    is_tall_causal = ~full & (bands.lower_corner == 0) & (bands.q1 - bands.q0 >= _TALL_ROWS)
    slabs = bands[~full & ~is_tall_causal].split_queries(_SLAB_ROWS)
    # One key more than needed goes to each edge, which keeps the widths multiples of the vector size.
    start = slabs.k0 + slabs.lower_corner + (slabs.lower_corner > 0)
    stop = slabs.k1 - slabs.upper_corner - (slabs.upper_corner > 0)
    has_core = stop - start >= _CORE_KEYS
    cored, start, stop = slabs[has_core], start[has_core], stop[has_core]
    edges = Bands.join([slabs[~has_core], cored.clip(k1=start), cored.clip(k0=stop)]).split_queries(edge_rows)
    tall = _tall_causal(bands[is_tall_causal], is_backward)
    return as_tiles(Bands.join([bands[full], tall, cored.clip(k0=start, k1=stop), edges]), block)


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


def _keys(k: Tensor, v: Tensor, group: int) -> tuple[Tensor, Tensor]:
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    return (k, v) if group == 1 else (k.contiguous(), v.contiguous())


class Cpu(Fused[Tile]):
    name = "cpu"
    features = frozenset(["alibi", "bias", "visible", ANY_MASK, "scale <= 0", *DETERMINISM, "lse gradient"])

    def refusal(self, request: Request) -> str | None:
        return None if request.device.type == "cpu" else "it needs CPU tensors"

    def calls(self, block: Block, q: Tensor, scores: Scores) -> Sequence[Tile]:
        return self._tiles(block, q, scores, is_backward=False)

    def backward_calls(self, block: Block, q: Tensor, scores: Scores) -> Sequence[Tile]:
        return self._tiles(block, q, scores, is_backward=True)

    def _tiles(self, block: Block, q: Tensor, scores: Scores, is_backward: bool) -> Sequence[Tile]:
        if scores.has_terms:
            return grid(block, 256, 512)
        # With few heads per thread, a call's overhead outweighs what a taller tile wastes.
        edge_rows = 128 if len(q) * q.shape[2] > 2 * torch.get_num_threads() else 256
        return block.derive((self.name, edge_rows, is_backward), lambda: _cut(block, edge_rows, is_backward))

    def call_forward(self, q: Tensor, k: Tensor, v: Tensor, call: Tile, scores: Scores) -> tuple[Tensor, Tensor]:
        group, causal, mask = _options(call, q, k, scores)
        if mask is None:
            mask = mask_that_keeps_nan(k.shape[1], q.dtype)
        k, v = _keys(k, v, group)
        out, lse = _forward(_swap(q, group), k, v, 0.0, causal, attn_mask=mask, scale=scores.scale)
        if scores.dense and mask is not None:  # they can hide a whole row, whose lse the kernel gives as 0
            lse.masked_fill_(mask.amax(3) == -math.inf, -math.inf)
        return _swap(out, group), _swap(lse.unsqueeze(3), group)

    def call_backward(self, queries: Queries, k: Tensor, v: Tensor, call: Tile, scores: Scores) -> Sequence[Tensor]:
        group, causal, mask = _options(call, queries.q, k, scores)
        q, out, dout = _swap(queries.q, group), _swap(queries.out, group), _swap(queries.dout, group)
        k, v = _keys(k, v, group)
        lse = _swap(queries.lse, group).squeeze(3)
        if scores.dense:
            lse = lse.where(lse != -math.inf, 0)  # or the kernel gives NaN
        dq, dk, dv = _backward(dout, q, k, v, out, lse, 0.0, causal, attn_mask=mask, scale=scores.scale)
        return _swap(dq, group), dk.transpose(1, 2), dv.transpose(1, 2)
