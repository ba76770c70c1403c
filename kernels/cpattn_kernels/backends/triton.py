"""Our own kernels in Triton: every option, one launch for all of a round's bands, and the merge fused in."""

from __future__ import annotations

import math
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from .. import gpu
from ..kernel import FEATURES, Backend, Block, Grads, Queries, Request
from ..merge import Running
from ..scores import Dense, Scores
from ..triton import launch, tables, tiling


def _strided(x: Tensor) -> tuple[Any, ...]:
    if x.stride(3) != 1 or x.stride(1) >= 2**23:  # a tile's 128 rows must lie within 2**31 elements
        x = x.clone(memory_format=torch.contiguous_format)
    # An unused stride is 0, so that no length shows in what Triton specialises on.
    return x, x.stride(0) * (len(x) > 1), x.stride(1), x.stride(2)


def _opaque(number: int) -> int:
    """Triton compiles special cases for 1 and for multiples of 16, also in tuples. This is neither."""
    return 2 * number + 3


def _dense(option: Dense | None, x: Tensor | None) -> tuple[Any, ...] | None:
    if option is None or x is None:
        return None
    strides = (_opaque(stride * (size > 1)) for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.view(torch.uint8) if x.dtype == torch.bool else x, option.rows, *strides


def _settings(block: Block, scores: Scores, device: torch.device) -> tuple[Any, ...]:
    """Scale, cap, positions, ALiBi, bias, visible, dropout and FP8's units. What is `None` is compiled out."""
    positions = alibi = dropout = None
    if (slopes := scores.slopes) is not None:
        diagonal = scores.diagonal
        row_stride = 0 if diagonal is None or len(diagonal) == 1 else diagonal.stride(0)
        alibi = slopes, slopes.stride(0) * (len(slopes) > 1), slopes.stride(2), diagonal, _opaque(row_stride)
    if p := scores.dropout_p:
        dropout = scores.seed, _opaque(scores.first_head), int(p * 2**32) - 2**31, 1 / (1 - p)
    if alibi or dropout or scores.dense:
        positions = tuple(rows.index(device) for rows in block.positions)
    dense = (_dense(option, option and option.values) for option in (scores.bias, scores.visible))
    return scores.scale, scores.softcap, positions, alibi, *dense, dropout, scores.fp8 and scores.fp8.units


def _width(x: Tensor) -> int:
    """The columns of a tile: a power of two, and the 32 bytes that a tensor-core product needs."""
    return max(1 << (x.shape[3] - 1).bit_length(), 32 if x.element_size() == 1 else 16)


def _operands(scores: Scores, **tensors: Tensor) -> list[Tensor]:
    return [x if scores.fp8 is None else scores.fp8.encode(name, x) for name, x in tensors.items()]


class Triton(Backend):
    name = "triton"
    features = FEATURES - {"deterministic bias gradient"}  # it sums that with atomics
    needs_check = True

    def __init__(self, short: bool = False) -> None:
        self._short = short  # whether forward has few queries per sequence

    def version(self) -> str:
        return f"triton {metadata.version('triton')}"

    def refusal(self, request: Request) -> str | None:
        if reason := launch.refusal(request.device, request.dtype):
            return reason
        if "fp8" in request.features and not launch.has_fp8(request.device):
            return "its FP8 needs Hopper or later"
        return "it takes head sizes up to 256" if max(request.qk_dim, request.v_dim) > 256 else None

    def tilings(self, q: Tensor, v: Tensor, scores: Scores) -> tiling.Tilings:
        width = max(_width(q), _width(v))
        shapes = tiling.choose(gpu.capability(q.device), width, q.element_size(), bool(scores.dense))
        short = shapes.forward._replace(height=tiling.SHORT, warps=min(shapes.forward.warps, 4))
        return shapes._replace(forward=short) if self._short else shapes

    def _launch(
        self, name: str, shape: tiling.Tiling, block: Block, scores: Scores, qkv: list[Tensor], *rest: Any, fresh: bool
    ) -> None:
        (q, k, v), by_keys = qkv, name == "backward_dkv"

        def build() -> tables.Table:
            return tables.build(block.bands.transpose() if by_keys else block.bands, len(q), *shape[:2], q.device)

        table = block.derive((tables.Table, by_keys, len(q), *shape[:2], q.device), build)
        count, settings = len(table.programs), _settings(block, scores, q.device)
        launch.start(
            "attention", name, count * (k if by_keys else q).shape[2],
            *table, count, q.shape[1], k.shape[1], q.shape[2], settings, *map(_strided, qkv), *rest,
            GROUP=q.shape[2] // k.shape[2], DIM=q.shape[3], WIDTH=_width(q), V_DIM=v.shape[3],
            V_WIDTH=_width(v), HEIGHT=shape.height, STEP=shape.step, FRESH=fresh, num_warps=shape.warps,
            num_stages=shape.stages,
        )  # fmt: skip

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Running) -> None:
        fresh, (q, k, v) = into.out.is_empty, _operands(scores, q=q, k=k, v=v)
        largest = None if scores.max_logit is None else torch.full_like(into.lse, -math.inf)
        results = _strided(into.out.destination()), into.lse, largest
        self._launch("forward", self.tilings(q, v, scores).forward, block, scores, [q, k, v], *results, fresh=fresh)
        if largest is not None and scores.max_logit is not None:
            scores.max_logit.clamp_min_(largest.amax((0, 1), keepdim=True))

    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Grads) -> None:
        q, out, lse, dout, dlse = queries
        q, k, v, dout = _operands(scores, q=q, k=k, v=v, dout=dout)
        shapes, bias = self.tilings(q, v, scores), scores.bias
        shared = _strided(dout), lse.contiguous(), lse.new_empty(lse.shape)
        fresh = into.dq.is_empty
        rest = _strided(out), None if dlse is None else dlse.contiguous(), _strided(into.dq.destination())
        dbias = _dense(bias, bias and bias.grad)
        self._launch("backward_dq", shapes.dq, block, scores, [q, k, v], *shared, *rest, dbias, fresh=fresh)
        fresh = into.dk.is_empty and into.dv.is_empty
        results = (_strided(total.destination()) for total in (into.dk, into.dv))
        self._launch("backward_dkv", shapes.dkv, block, scores, [q, k, v], *shared, *results, fresh=fresh)
