"""What the host passes to the Hopper kernels."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

WORKER_ROWS = 64  # the height of one tensor-core product, which takes four warps
BACKWARD_BLOCK_N = 64  # the queries of one step of backward


class Sizes(NamedTuple):
    """What a kernel is compiled for."""

    group: int  # query heads per key head
    qk_dim: int
    v_dim: int
    block_qk: int  # the columns of a tile of `q` or `k`; those past `qk_dim` hold zeros
    block_v: int
    block_m: int  # the rows that a program owns
    block_n: int  # the others that it takes in one step
    stages: int  # the buffers in a ring of tiles
    take_turns: bool  # whether the workers of forward alternate at the tensor cores
    softcap: bool
    fresh: bool  # whether the results hold nothing yet, and need not be read


class Scale(NamedTuple):
    """A score in base 2 is `outer * q.k`, or under a softcap `outer * tanh(inner * q.k)`."""

    inner: float
    outer: float
    plain: float  # the `scale` of the call


class Tiles(NamedTuple):
    """A tensor `[batch, rows, heads, dim]` that the copy engine (TMA) reads or adds to, a tile at a time.

    A tile must end where its band ends, since the rows after that may be padding that holds NaN. TMA clips
    only at the end of an axis. So the rows get two axes with the same stride, and the base moves back by
    one tile:

        axis            batch   head   end of the wanted rows   row of a tile    column
        size            batch   heads  rows + 1                 tile_rows        dim
        coordinate      b       h      start + n                tile_rows - n    0

    That tile begins at row `start`, and runs off its fourth axis after `n` rows. TMA reads zeros there and
    past `dim`, and writes nothing.
    """

    tensor: Tensor
    tile_rows: int
    tile_columns: int

    def shape(self) -> list[int]:
        batch, rows, heads, dim = self.tensor.shape
        return [batch, heads, rows + 1, self.tile_rows, dim]

    def strides(self) -> list[int]:
        """In elements. An axis of size 1 may have any stride in PyTorch, so it gets one that TMA takes."""
        x = self.tensor
        batch, row, head = (x.stride(axis) if x.shape[axis] > 1 else x.shape[3] for axis in range(3))
        return [batch, head, row, row, 1]

    def base_offset(self) -> int:
        """From the tensor's first element, in elements."""
        return -self.tile_rows * self.strides()[2]

    def block_shape(self) -> list[int]:
        return [1, 1, 1, self.tile_rows, self.tile_columns]


def suits_tma(x: Tensor) -> bool:
    """TMA needs dense columns, and every row of every head on a 16-byte boundary."""
    batch, rows, heads, _ = x.shape
    batch_stride, row_stride, head_stride, column_stride = x.stride()
    for size, stride in ((batch, batch_stride), (rows, row_stride), (heads, head_stride)):
        if size > 1 and (stride == 0 or stride * x.element_size() % 16):
            return False
    return column_stride == 1 and x.data_ptr() % 16 == 0
