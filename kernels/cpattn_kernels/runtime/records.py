"""The records that the host passes to the Triton kernels. Code for a field that is `None` is compiled out.

Triton compiles a special case of a kernel for each integer that is 1 or a multiple of 16, and cannot be
told not to inside a record. So integers that change with the length are passed through `disguise`.

Triton 3.6 adds four rules. It loses an integer of 1 in a record within a record. A record that holds `None`
can be neither returned nor compared with `None`. No field can be named `values` or `type`. No kernel's
argument can be named `options`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor


def disguise(number: int) -> int:
    """An odd number above 1, from which `blocks.reveal` recovers `number`."""
    return 2 * number + 3


def absent(kind: Any) -> Any:
    """A record with `None` in every field. A kernel tests its first."""
    return kind._make([None] * len(kind._fields))


class Strides(NamedTuple):
    """Those of a tensor `[batch, rows, heads, dim]`. If `dim` is 1, they are disguised; else `None` stands for 1."""

    batch_stride: int | None
    row_stride: int | None
    head_stride: int | None
    column_stride: int | None


class Strided(NamedTuple):
    """A tensor with its `Strides`."""

    pointer: Tensor
    batch_stride: int | None
    row_stride: int | None
    head_stride: int | None
    column_stride: int | None


def strides(x: Tensor) -> Strides:
    batch, rows, heads, dim = x.shape
    batch_stride, row_stride, head_stride, column_stride = x.stride()
    # The stride of an axis of size 1 is unused, and may depend on the length.
    if batch == 1:
        batch_stride = 0
    if rows == 1:
        row_stride = 0
    if heads == 1:
        head_stride = 0
    if dim == 1:
        return Strides(disguise(batch_stride), disguise(row_stride), disguise(head_stride), 0)
    given = batch_stride, row_stride, head_stride, column_stride
    return Strides(*[None if stride == 1 else stride for stride in given])


def strided(x: Tensor) -> Strided:
    return Strided(x, *strides(x))


class Total(NamedTuple):
    """What is known of a tensor whose dtype is chosen at run time. If neither flag is set, there is no such tensor."""

    strides: Strides
    is_narrow: bool
    is_fp32: bool


class PerPair(NamedTuple):
    """An option with a value per query and key, `[batch, rows, heads, all keys]`. Its strides are disguised."""

    pointer: Tensor
    row_of_query: Tensor | None  # where runs of queries share a row
    batch_stride: int
    row_stride: int
    head_stride: int
    key_stride: int


class Alibi(NamedTuple):
    """Its strides are disguised."""

    slopes: Tensor
    batch_stride: int
    head_stride: int
    diagonal: Tensor | None  # the key from which each query's distances are measured
    diagonal_stride: int


class Dropout(NamedTuple):
    seed: Tensor
    first_head: int  # disguised
    threshold: int  # a weight survives if its draw is at least this
    boost: float  # the factor on the survivors


class Options(NamedTuple):
    """What shapes the scores."""

    scale: float
    softcap: float | None
    query_positions: Tensor | None  # the global position of each row, where an option depends on it
    key_positions: Tensor | None
    alibi: Alibi  # these three may be `absent`
    bias: PerPair
    visible: PerPair
    dropout: Dropout | None
    fp8_units: Tensor | None  # what a stored 1 stands for in q, k, v and dout


class TileTable(NamedTuple):
    """See `tables.py`."""

    programs: Any
    entries: Any


class Sizes(NamedTuple):
    """What an attention kernel is compiled for."""

    group: int  # query heads per key head
    qk_dim: int
    v_dim: int
    block_qk: int  # the columns of a tile of `q` or `k`: a power of two
    block_v: int
    block_m: int  # the rows that a program owns
    block_n: int  # the others that it takes in one step


class Inputs(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
