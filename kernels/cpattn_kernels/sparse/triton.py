"""Sparse attention on the kernels of `triton/sparse.py`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..indexing.ranges import cdiv, next_power_of_2
from ..runtime import gpu, launch
from .interface import Dropout, Forward, Kernels, Keys, Request, Term, is_dense

_LEAST_TILE = 16  # of a matrix product
_MOST_QK_DIM, _MOST_V_DIM = 640, 512  # tiles of wider heads overflow the shared memory
_TILE_BYTES = 2**14  # of a tile of keys or of queries, unless the least one is larger


class Sizes(NamedTuple):
    """What the kernels are compiled for."""

    HEADS: int
    KV_HEADS: int
    CHOICES: int
    UNITS: int
    GROUP: int
    PARTS: int  # tiles of a unit's heads
    DIM: int
    MAIN: int
    REST: int
    V_DIM: int
    MAIN_IS_VALUE: bool
    BLOCK_V: int
    BLOCK_H: int  # the rows of a tile: heads, or in `dense_sums` queries
    BLOCK_N: int


def _tile(size: int) -> int:
    return max(next_power_of_2(size), _LEAST_TILE)


def _sizes(q: Tensor, keys: Keys, pairs: Tensor, tiles_queries: bool = False) -> Sizes:
    (_, heads, dim), (_, kv_heads, v_dim), choices = q.shape, keys.v.shape, pairs.shape[1]
    units = max(kv_heads, choices)
    main = _tile(dim) if 4 * dim > 3 * _tile(dim) or dim <= 64 else _tile(dim) // 2
    tile_bytes = _TILE_BYTES * (2 if (gpu.capability(q.device) or 0) >= gpu.HOPPER else 1)
    most_rows = min(max(tile_bytes // (max(main, _tile(v_dim)) * q.element_size()), _LEAST_TILE), 128)
    rows = most_rows if tiles_queries else min(_tile(heads // units), most_rows, 64)
    return Sizes(
        HEADS=heads,
        KV_HEADS=kv_heads,
        CHOICES=choices,
        UNITS=units,
        GROUP=heads // units,
        PARTS=cdiv(heads // units, rows),
        DIM=dim,
        MAIN=main,
        REST=_tile(dim - main) if dim > main else 0,
        V_DIM=v_dim,
        MAIN_IS_VALUE=keys.is_shared and v_dim == main,
        BLOCK_V=_tile(v_dim),
        BLOCK_H=rows,
        BLOCK_N=most_rows if tiles_queries else min(most_rows, 64),
    )


def _as_bytes(x: Tensor) -> Tensor:
    return x.contiguous().view(torch.uint8) if x.dtype == torch.bool else x.contiguous()


def _start(kernel: str, programs: int, sizes: Sizes, q: Tensor, k: Tensor, pairs: Tensor, **others: Any) -> None:
    is_large = sizes.BLOCK_H * max(sizes.MAIN, sizes.BLOCK_V) >= 64 * 128
    launch.start(
        f"triton.sparse.{kernel}",
        programs,
        q.device,
        q=q.contiguous(),
        k=k,
        pairs=_as_bytes(pairs),
        k_strides=k.stride()[:2],
        width=pairs.shape[2],
        S=launch.constants(sizes),
        num_warps=8 if is_large else 4,
        num_stages=1 if gpu.is_amd(q.device) else 2,
        **others,
    )


def _attend(kernel: str, q: Tensor, keys: Keys, pairs: Tensor, dropout: Dropout | None, **others: Any) -> None:
    sizes = _sizes(q, keys, pairs)
    if kernel == "backward":  # it also holds a tile of the keys' gradients, in fp32
        sizes = sizes._replace(BLOCK_N=max(sizes.BLOCK_N // 2, _LEAST_TILE))
    others["kept"] = None if dropout is None else _as_bytes(dropout.kept)
    others["kept_scale"] = 1.0 if dropout is None else 1 / (1 - dropout.p)
    programs = len(q) * sizes.UNITS * sizes.PARTS
    _start(kernel, programs, sizes, q, keys.k, pairs, v=keys.v, v_strides=keys.v.stride()[:2], **others)


class Triton(Kernels):
    name = "triton"

    def refusal(self, request: Request) -> str | None:
        if reason := launch.refusal(request.device, request.dtype):
            return reason
        if request.dtype == torch.float32:
            return "it needs bfloat16 or float16"
        if request.qk_dim > _MOST_QK_DIM or request.v_dim > _MOST_V_DIM:
            return f"it takes keys up to {_MOST_QK_DIM} wide, and values up to {_MOST_V_DIM}"
        return "its backward pass is not deterministic" if request.is_deterministic else None

    def forward(
        self, q: Tensor, keys: Keys, pairs: Tensor, scale: float, dropout: Dropout | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = q.new_empty(*q.shape[:2], keys.v.shape[2]), q.new_empty(q.shape[:2], dtype=torch.float32)
        _attend("forward", q, keys, pairs, dropout, scale=scale, out=out, lse=lse)
        return out, lse

    def backward(
        self, q: Tensor, keys: Keys, pairs: Tensor, scale: float, dropout: Dropout | None, given: Forward, into: Keys
    ) -> Tensor:
        assert (into.k.stride(), into.v.stride()) == (keys.k.stride(), keys.v.stride())
        dq, of_forward = q.new_empty(q.shape), {name: x.contiguous() for name, x in given._asdict().items()}
        _attend("backward", q, keys, pairs, dropout, scale=scale, dq=dq, dk=into.k, dv=into.v, **of_forward)
        return dq

    def head_sums(self, q: Tensor, k: Tensor, pairs: Tensor, term: Term, numbers: Tensor, scale: float = 1.0) -> Tensor:
        sums = q.new_empty(pairs.shape, dtype=torch.float32)
        sizes = _sizes(q, Keys.shared(k, 1), pairs, tiles_queries=is_dense(pairs))
        per_query = sizes.CHOICES * cdiv(pairs.shape[2], sizes.BLOCK_N)
        given: dict[str, Any] = {"numbers": numbers.contiguous(), "sums": sums, "scale": scale, "TERM": term}
        if is_dense(pairs):
            _start("dense_sums", cdiv(len(q), sizes.BLOCK_H) * per_query, sizes, q, k, pairs, queries=len(q), **given)
        else:
            _start("listed_sums", len(q) * per_query, sizes, q, k, pairs, **given)
        return sums

    def head_sums_backward(
        self, q: Tensor, k: Tensor, pairs: Tensor, term: Term, numbers: Tensor, dsums: Tensor, dk: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert dk.is_contiguous()
        dq, dnumbers, sizes = (
            q.new_empty(q.shape),
            numbers.new_empty(numbers.shape),
            _sizes(q, Keys.shared(k, 1), pairs),
        )
        given = {"numbers": numbers.contiguous(), "dsums": dsums.contiguous(), "dq": dq, "dnumbers": dnumbers, "dk": dk}
        _start("sums_backward", len(q) * sizes.UNITS * sizes.PARTS, sizes, q, k, pairs, TERM=term, **given)
        return dq, dnumbers
