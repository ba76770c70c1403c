# mypy: ignore-errors
"""All that the kernels take from Gluon, under one name for Triton 3.6 to 3.9."""

from functools import cache
from typing import NamedTuple

import torch
from triton._C.libtriton import ir
from triton.experimental.gluon import constexpr_function, jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .records import Tiles

__all__ = [
    "bits",
    "constexpr_function",
    "descriptor",
    "fence_async_shared",
    "gl",
    "jit",
    "mbarrier",
    "sync_warps",
    "tanh",
    "tma_add",
    "tma_load",
    "tma_wait",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]

_DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16, torch.float32: gl.float32}

sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier  # those of one partition
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_wait = tma.store_wait

if hasattr(tma, "async_atomic_add"):
    tma_add = tma.async_atomic_add
else:

    @builtin
    def tma_add(tensor, coordinates, source, _semantic=None):
        coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
        kind = ir.DESCRIPTOR_REDUCE_KIND.ADD
        _semantic.builder.create_async_tma_reduce(kind, tensor.handle, coordinates, source.handle)


@constexpr_function
def bits(dtype):
    return dtype.primitive_bitwidth


@jit
def tanh(x):
    """One instruction, with a relative error of 2**-11."""
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


class _Base(NamedTuple):
    """Stands for a tensor that would begin before its allocation. TMA never reads there."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


_DESCRIPTORS: dict[tuple, TensorDescriptor] = {}
_MOST_DESCRIPTORS = 4096


@cache
def _shared_layout(block_shape: tuple[int, ...], dtype: torch.dtype) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for(list(block_shape), _DTYPES[dtype])


def _new_descriptor(tiles: Tiles) -> TensorDescriptor:
    x, block_shape = tiles.tensor, tiles.block_shape()
    base = _Base(x.data_ptr() + tiles.base_offset() * x.element_size(), x.dtype)
    layout = _shared_layout(tuple(block_shape), x.dtype)
    return TensorDescriptor(base, tiles.shape(), tiles.strides(), block_shape, layout)


def descriptor(tiles: Tiles) -> TensorDescriptor:
    """Making them would be half of a launch's host time. They hold no tensor, and addresses recur."""
    x = tiles.tensor
    key = x.data_ptr(), x.shape, x.stride(), x.dtype, tiles.tile_rows, tiles.tile_columns
    found = _DESCRIPTORS.get(key)
    if found is None:
        if len(_DESCRIPTORS) >= _MOST_DESCRIPTORS:
            _DESCRIPTORS.clear()
        found = _DESCRIPTORS[key] = _new_descriptor(tiles)
    return found
