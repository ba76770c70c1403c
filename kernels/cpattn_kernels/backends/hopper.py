"""Our own kernels for Hopper, with the structure of flash-attn 3, over the tile table. See `hopper/`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..accumulators import GradAccumulator, SoftmaxAccumulator
from ..hopper.records import BACKWARD_BLOCK_N, WORKER_ROWS, Scale, Sizes, Tiles, suits_tma
from ..indexing.ranges import cdiv
from ..kernel import ANY_MASK, Backend, Block, Grads, Queries, Request, Settings
from ..runtime import gpu, launch, records
from ..scores import Scores
from ..triton import tables
from .triton import readable

_TILE_COLUMNS = ((64, 64), (128, 128), (256, 128), (256, 256))  # of `q` and `v`
_LOG2_E = math.log2(math.e)
_STATISTICS_ROWS = 32
# The first worker's warps. The registers are those of 12 warps, which the partitions then share out.
_LAUNCH_OPTIONS: dict[str, Any] = {"num_warps": 4, "maxnreg": 168}


def _tile_columns(qk_dim: int, v_dim: int) -> tuple[int, int]:
    return next((qk, v) for qk, v in _TILE_COLUMNS if qk_dim <= qk and v_dim <= v)


def _for_tma(x: Tensor) -> Tensor:
    return x if suits_tma(x) else x.clone(memory_format=torch.contiguous_format)


def _descriptor(x: Tensor, rows: int, columns: int) -> launch.Deferred:
    return launch.Deferred("hopper.gluon.descriptor", Tiles(x, rows, columns))


def _scale(scores: Scores) -> Scale:
    if scores.softcap is None:
        return Scale(inner=1.0, outer=scores.scale * _LOG2_E, plain=scores.scale)
    return Scale(inner=scores.scale / scores.softcap, outer=scores.softcap * _LOG2_E, plain=scores.scale)


class _Prepared(NamedTuple):
    """What all rounds of a backward call read."""

    q: Tensor
    dout: Tensor
    lse: Tensor
    delta: Tensor


def _prepare(queries: Queries, sizes: Sizes, dq: GradAccumulator) -> _Prepared:
    """The same pass zeroes `dq`, if that has no memory yet."""
    q, out, dout = _for_tma(queries.q), queries.out, _for_tma(queries.dout)
    batch, rows, heads, _ = q.shape
    lse, delta = (q.new_empty(batch, heads, rows, dtype=torch.float32) for _ in range(2))
    zeros = q.new_empty(q.shape, dtype=torch.float32) if dq.is_empty else None
    touched = [out, dout, queries.lse, queries.dlse, lse, delta, zeros]
    launch.start(
        "triton.statistics.prepare",
        batch * cdiv(rows, _STATISTICS_ROWS) * heads,
        q.device,
        traffic=lambda: sum(x.nbytes for x in touched if x is not None),
        out=readable(out),
        dout=readable(dout),
        lse=queries.lse.contiguous(),
        dlse=None if queries.dlse is None else queries.dlse.contiguous(),
        lse_base_2=lse,
        delta=delta,
        dq=records.absent(records.Strided) if zeros is None else records.strided(zeros),
        rows=rows,
        heads=heads,
        SIZES=launch.constants(sizes),
        BLOCK_ROWS=_STATISTICS_ROWS,
    )
    if zeros is not None:
        dq.start_from(zeros)
    return _Prepared(q, dout, lse, delta)


@dataclass(frozen=True)
class Hopper(Backend):
    """The fields are the settings that `cpattn tune` tries."""

    block_n: int | None = None  # the keys of one step of forward; by default as many as the registers hold
    stages: int = 2
    take_turns: bool = True
    persistent: bool = True  # whether forward has one block per multiprocessor, which takes many programs
    heads_first: bool = False  # all heads of a tile in a row, for a short tail; else a key head's tiles, for the cache

    name = "hopper"
    features = frozenset({"softcap", ANY_MASK, "determinism", "lse gradient"})
    needs_check = True
    may_hang = True

    def version(self) -> str:
        return f"triton {metadata.version('triton')}"

    def refusal(self, request: Request) -> str | None:
        if reason := gpu.refusal(request.device, request.dtype, range(gpu.HOPPER, gpu.HOPPER + 1)):
            return reason
        if reason := launch.refusal(request.device, request.dtype):
            return reason
        if request.qk_dim % 8 or request.v_dim % 8 or max(request.qk_dim, request.v_dim) > 256:
            return "it takes head sizes that are multiples of 8, up to 256"
        return None

    def beside_transfers(self) -> Backend:
        # A persistent block would wait for the multiprocessor that NCCL holds, with all its programs.
        return replace(self, persistent=False) if self.persistent else self

    def choices(self, request: Request) -> Mapping[str, list[Any]]:
        block_qk, _ = _tile_columns(request.qk_dim, request.v_dim)
        choices: dict[str, list[Any]] = {"heads_first": [True]}
        if request.direction == "forward":
            choices |= {"take_turns": [False], "persistent": [False]}
        if request.direction == "forward" and block_qk <= 128:
            choices["block_n"] = [64]
        if block_qk <= 128:  # wider heads have no room
            choices["stages"] = [3]
        return choices

    def configured(self, settings: Settings) -> Backend:
        return replace(self, **settings)

    def _sizes(self, q: Tensor, v: Tensor, scores: Scores, direction: str) -> Sizes:
        block_qk, block_v = _tile_columns(q.shape[3], v.shape[3])
        is_wide = block_qk > 128
        if direction == "forward":
            block_m, block_n = 2 * WORKER_ROWS, self.block_n or (64 if is_wide else 128)
        else:
            block_m, block_n = WORKER_ROWS if is_wide else 2 * WORKER_ROWS, BACKWARD_BLOCK_N
        return Sizes(
            group=q.shape[2] // v.shape[2],
            qk_dim=q.shape[3],
            v_dim=v.shape[3],
            block_qk=block_qk,
            block_v=block_v,
            block_m=block_m,
            block_n=block_n,
            stages=self.stages,
            take_turns=self.take_turns,
            softcap=scores.softcap is not None,
            fresh=True,
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores, into: SoftmaxAccumulator) -> None:
        sizes, heads = self._sizes(q, v, scores, "forward"), q.shape[2]
        table = tables.by_queries(block, q, sizes.block_m, sizes.block_n)
        out = into.target(table.gaps)
        jobs = table.program_count * heads
        launch.start(
            "hopper.forward.forward",
            min(jobs, gpu.multiprocessors(q.device)) if self.persistent else jobs,
            q.device,
            table=table.lines,
            program_count=table.program_count,
            heads=heads,
            adjacent_heads=heads if self.heads_first else sizes.group,
            q_rows=q.shape[1],
            q=_descriptor(_for_tma(q), WORKER_ROWS, sizes.block_qk),
            k=_descriptor(_for_tma(k), sizes.block_n, sizes.block_qk),
            v=_descriptor(_for_tma(v), sizes.block_n, sizes.block_v),
            scale=_scale(scores),
            out=records.strided(out.values),
            lse=into.lse,
            SIZES=launch.constants(sizes._replace(fresh=out.is_fresh)),
            **_LAUNCH_OPTIONS,
        )

    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Grads) -> None:
        sizes, kv_heads = self._sizes(queries.q, v, scores, "backward"), k.shape[2]
        prepared = queries.derive(_prepare, lambda: _prepare(queries, sizes, into.dq))
        table = tables.by_keys(block, k, sizes.block_m, sizes.block_n)
        splits = tables.splits(table, kv_heads, sizes.group, k.device)
        dq = into.dq.buffer()
        dk, dv = into.dk.shared_target(table.gaps, splits), into.dv.shared_target(table.gaps, splits)
        is_wide = sizes.block_m == WORKER_ROWS
        launch.start(
            "hopper.backward.backward",
            table.program_count * kv_heads * splits,
            k.device,
            table=table.lines,
            program_count=table.program_count,
            kv_heads=kv_heads,
            adjacent_heads=kv_heads if self.heads_first else 1,
            q_rows=prepared.q.shape[1],
            q=_descriptor(prepared.q, sizes.block_n, sizes.block_qk),
            k=_descriptor(_for_tma(k), sizes.block_m, sizes.block_qk),
            v=_descriptor(_for_tma(v), sizes.block_m, sizes.block_v),
            dout=_descriptor(prepared.dout, sizes.block_n, sizes.block_v),
            lse=prepared.lse,
            delta=prepared.delta,
            scale=_scale(scores),
            dq=records.strided(dq) if is_wide else _descriptor(dq, sizes.block_n, sizes.block_qk // 2),
            dk=records.strided(dk.values),
            dv=records.strided(dv.values),
            SIZES=launch.constants(sizes._replace(fresh=dk.is_fresh)),
            **_LAUNCH_OPTIONS,
        )
