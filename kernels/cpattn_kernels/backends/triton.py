"""Our own kernels in Triton: every option, one launch for all of a round's bands, and the merge fused in."""

from __future__ import annotations

import math
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from ..accumulators import SoftmaxAccumulator
from ..indexing.ranges import next_power_of_2
from ..kernel import FEATURES, Backend, Block, Grads, Queries, Request, Settings
from ..runtime import launch, records
from ..runtime.records import disguise
from ..scores import Dense, Scores
from ..triton import tables, tiling

_NO_ALIBI, _NO_PAIRS = records.absent(records.Alibi), records.absent(records.PerPair)
_LARGEST_HEAD = 512
_LARGEST_ROW_STRIDE = 2**23  # a tile's 128 rows must lie within 2**31 elements


def readable(x: Tensor) -> records.Strided:
    """An input in the form that `blocks.load` reads."""
    record = records.strided(x)
    has_dense_columns = x.stride(3) == 1 and None not in (record.batch_stride, record.row_stride, record.head_stride)
    if has_dense_columns and x.stride(1) < _LARGEST_ROW_STRIDE:
        return record
    return records.strided(x.clone(memory_format=torch.contiguous_format))


def _per_pair(option: Dense, x: Tensor) -> records.PerPair:
    """`x` is the option's values or their gradient."""
    strides = (disguise(stride if size > 1 else 0) for size, stride in zip(x.shape, x.stride(), strict=True))
    return records.PerPair(x.view(torch.uint8) if x.dtype == torch.bool else x, option.rows, *strides)


def _alibi(slopes: Tensor, diagonal: Tensor | None) -> records.Alibi:
    return records.Alibi(
        slopes=slopes,
        batch_stride=disguise(slopes.stride(0) if len(slopes) > 1 else 0),
        head_stride=disguise(slopes.stride(2)),
        diagonal=diagonal,
        diagonal_stride=disguise(0 if diagonal is None or len(diagonal) == 1 else diagonal.stride(0)),
    )


def _dropout(scores: Scores) -> records.Dropout:
    assert scores.seed is not None
    return records.Dropout(
        seed=scores.seed,
        first_head=disguise(scores.first_head),
        threshold=int(scores.dropout_p * 2**32) - 2**31,
        boost=1 / (1 - scores.dropout_p),
    )


def _options(block: Block, scores: Scores, device: torch.device) -> records.Options:
    query_positions = key_positions = None
    if scores.slopes is not None or scores.dropout_p or scores.dense:
        query_positions, key_positions = (rows.index(device) for rows in block.positions)
    return records.Options(
        scale=scores.scale,
        softcap=scores.softcap,
        query_positions=query_positions,
        key_positions=key_positions,
        alibi=_NO_ALIBI if scores.slopes is None else _alibi(scores.slopes, scores.diagonal),
        bias=_NO_PAIRS if scores.bias is None else _per_pair(scores.bias, scores.bias.values),
        visible=_NO_PAIRS if scores.visible is None else _per_pair(scores.visible, scores.visible.values),
        dropout=_dropout(scores) if scores.dropout_p else None,
        fp8_units=None if scores.fp8 is None else scores.fp8.units,
    )


def tile_columns(dim: int, element_size: int) -> int:
    """A power of two, and at least the 32 bytes that a tensor-core product needs."""
    return max(next_power_of_2(dim), 32 if element_size == 1 else 16)


def _encoded(scores: Scores, name: str, x: Tensor) -> Tensor:
    return x if scores.fp8 is None else scores.fp8.encode(name, x)


class _Launcher:
    """What the launches over one block share."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores) -> None:
        self.q = q
        self.k = k
        self.v = v
        self._inputs = records.Inputs(readable(q), readable(k), readable(v))
        self._options = _options(block, scores, q.device)

    def start(
        self, name: str, shape: tiling.Tiling, table: tables.Table, blocks_per_program: int, **arguments: Any
    ) -> None:
        q, k, v = self.q, self.k, self.v
        sizes = records.Sizes(
            group=q.shape[2] // k.shape[2],
            qk_dim=q.shape[3],
            v_dim=v.shape[3],
            block_qk=tile_columns(q.shape[3], q.element_size()),
            block_v=tile_columns(v.shape[3], v.element_size()),
            block_m=shape.block_m,
            block_n=shape.block_n,
        )
        launch.start(
            f"triton.attention.{name}",
            table.program_count * blocks_per_program,
            q.device,
            table=table.lines,
            program_count=table.program_count,
            q_rows=q.shape[1],
            k_rows=k.shape[1],
            heads=q.shape[2],
            inputs=self._inputs,
            scoring=self._options,
            SIZES=launch.constants(sizes),
            num_warps=shape.warps,
            num_stages=shape.stages,
            **arguments,
        )


class Triton(Backend):
    name = "triton"
    features = FEATURES - {"deterministic bias gradient"}  # it sums that with atomics
    needs_check = True

    def __init__(self, short: bool = False, settings: Settings | None = None, deterministic: bool = False) -> None:
        """`short` says that forward has few queries per sequence."""
        self._short = short
        self._tuned = {kernel: tiling.Tiling(*sizes) for kernel, sizes in (settings or {}).items()}
        self._deterministic = deterministic

    def version(self) -> str:
        return f"triton {metadata.version('triton')}"

    def refusal(self, request: Request) -> str | None:
        if reason := launch.refusal(request.device, request.dtype):
            return reason
        if "fp8" in request.features and not launch.has_fp8(request.device):
            return "its FP8 needs Hopper or later"
        if max(request.qk_dim, request.v_dim) > _LARGEST_HEAD:
            return f"it takes head sizes up to {_LARGEST_HEAD}"
        return None

    def choices(self, request: Request) -> Mapping[str, list[Any]]:
        width = tile_columns(max(request.qk_dim, request.v_dim), request.dtype.itemsize)
        default = tiling.choose(request.device, width, request.dtype.itemsize, dense_options=False)
        kernels = ["forward"] if request.direction == "forward" else ["dq", "dkv"]
        return {kernel: [list(each) for each in tiling.alternatives(getattr(default, kernel))] for kernel in kernels}

    def configured(self, settings: Settings) -> Backend:
        return Triton(self._short, settings, self._deterministic)

    def for_request(self, request: Request) -> Backend:
        return Triton(self._short, self._tuned, request.is_deterministic)

    def _tilings(self, q: Tensor, v: Tensor, scores: Scores) -> tiling.Tilings:
        width = tile_columns(max(q.shape[3], v.shape[3]), q.element_size())
        shapes = tiling.choose(q.device, width, q.element_size(), bool(scores.dense))
        if self._short:
            short = shapes.forward._replace(block_m=tiling.SHORT, warps=min(shapes.forward.warps, 4))
            return shapes._replace(forward=short)
        if self._tuned and not scores.dense and scores.fp8 is None:  # those need other amounts of shared memory
            return shapes._replace(**self._tuned)
        return shapes

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores, into: SoftmaxAccumulator) -> None:
        q, k, v = _encoded(scores, "q", q), _encoded(scores, "k", k), _encoded(scores, "v", v)
        shape = self._tilings(q, v, scores).forward
        table = tables.by_queries(block, q, shape.block_m, shape.block_n)
        out = into.target(table.gaps)
        row_maxima = None if scores.max_logit is None else torch.full_like(into.lse, -math.inf)
        _Launcher(q, k, v, block, scores).start(
            "forward",
            shape,
            table,
            blocks_per_program=q.shape[2],
            out=records.strided(out.values),
            lse=into.lse,
            max_logit=row_maxima,
            FRESH=out.is_fresh,
        )
        if row_maxima is not None and scores.max_logit is not None:
            scores.max_logit.clamp_min_(row_maxima.amax((0, 1), keepdim=True))

    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Grads) -> None:
        q, dout = queries.derive(
            "encoded", lambda: (_encoded(scores, "q", queries.q), _encoded(scores, "dout", queries.dout))
        )
        k, v = _encoded(scores, "k", k), _encoded(scores, "v", v)
        launcher, shapes = _Launcher(q, k, v, block, scores), self._tilings(q, v, scores)
        lse = queries.lse.contiguous()
        shared = {"dout": readable(dout), "lse": lse, "delta": torch.empty_like(lse)}

        table = tables.by_queries(block, q, shapes.dq.block_m, shapes.dq.block_n)
        dq, bias = into.dq.target(table.gaps), scores.bias
        launcher.start(
            "backward_dq",
            shapes.dq,
            table,
            blocks_per_program=q.shape[2],
            out=readable(queries.out),
            dlse=None if queries.dlse is None else queries.dlse.contiguous(),
            dq=records.strided(dq.values),
            dbias=_NO_PAIRS if bias is None or bias.grad is None else _per_pair(bias, bias.grad),
            FRESH=dq.is_fresh,
            **shared,
        )

        table = tables.by_keys(block, k, shapes.dkv.block_m, shapes.dkv.block_n)
        kv_heads = k.shape[2]
        splits = 1 if self._deterministic else tables.splits(table, kv_heads, q.shape[2] // kv_heads, k.device)
        dk, dv = into.dk.shared_target(table.gaps, splits), into.dv.shared_target(table.gaps, splits)
        launcher.start(
            "backward_dkv",
            shapes.dkv,
            table,
            blocks_per_program=kv_heads * splits,
            dk=records.strided(dk.values),
            dv=records.strided(dv.values),
            FRESH=dk.is_fresh,
            **shared,
        )
