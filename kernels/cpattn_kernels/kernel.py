"""The one interface between strategies and backends.

Every tensor is `[batch, rows, heads, dim]` with any strides; `lse` and its gradient have `dim` 1.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .accumulators import GradAccumulator, SoftmaxAccumulator
from .bands import Bands
from .indexing.ranges import OrderedRanges, Ranges
from .indexing.rows import Rows
from .runtime.caches import Derives
from .scores import Dense, Scores

ANY_MASK = "mask but a full or causal one"
FEATURES = frozenset(
    [
        "softcap",
        "alibi",
        "bias",
        "visible",
        "dropout",
        "max logit",
        "fp8",
        "scale <= 0",
        ANY_MASK,
        "determinism",  # asked of forward too, since a backend's first check runs its backward
        # Only backward asks for these.
        "deterministic backward",
        "lse gradient",
        "bias gradient",
        "deterministic bias gradient",
    ]
)
DETERMINISM = ("determinism", "deterministic backward")
# The kinds of mask that backends are ranked for. Irregular masks, such as trees, are no plain segments side by side.
WORK = ("dense", "packed", "window", "irregular")
DIRECTIONS = ("forward", "backward")
Settings = Mapping[str, Any]  # a backend's tile sizes and switches, as JSON holds them


class Positions(NamedTuple):
    """Their `index` is the global position of each query row and each key row."""

    queries: Rows
    keys: Rows


class SortedKeys(NamedTuple):
    """A block's work as it would be if its keys ascended."""

    bands: Bands
    rows: Rows  # of the buffer, in ascending position


@dataclass(frozen=True, eq=False)
class Block(Derives):
    """The work between a buffer of queries and a buffer of keys. Backends derive their tables from it.

    `bands` are in buffer rows. `queries` and `keys` are the global positions of those rows, for the
    options that depend on position. Keys that lie as they have arrived may cut the work into more bands than
    ascending ones would. A backend that gathers its keys anyway then does better with `if_sorted`.
    """

    bands: Bands
    queries: Ranges
    keys: OrderedRanges
    if_sorted: SortedKeys | None = field(default=None, kw_only=True)

    @classmethod
    def between(cls, bands: Bands, queries: Ranges, keys: Ranges) -> Block:
        """The part of a mask, given in global positions, that two buffers span."""
        return cls(bands.localize(queries, keys), queries, keys)

    def rows(self, start: int, stop: int) -> Block:
        """The work of some query rows, on the same buffers."""
        bands = self.bands.clip(start, stop) if start < stop else self.bands[:0]
        return Block(bands, self.queries, self.keys)

    @cached_property
    def has_work(self) -> bool:
        return len(self.bands) > 0

    @cached_property
    def positions(self) -> Positions:
        return Positions(Rows(self.queries.starts, self.queries.stops), Rows(self.keys.starts, self.keys.stops))


@dataclass(eq=False)
class Queries(Derives):
    """What backward needs of each query: `out` and `lse` are final, over all keys of all ranks.

    One object serves all rounds of a call, so a backend derives from it what they share.
    """

    q: Tensor
    out: Tensor
    lse: Tensor
    dout: Tensor
    dlse: Tensor | None = None

    def tensors(self) -> list[Tensor]:
        """The fields in order, without a missing `dlse`."""
        tensors = [self.q, self.out, self.lse, self.dout]
        return tensors if self.dlse is None else [*tensors, self.dlse]

    def map(self, function: Callable[[Tensor], Tensor]) -> Queries:
        return Queries(*map(function, self.tensors()))

    def for_heads(self, heads: slice) -> Queries:
        return self.map(lambda x: x[:, :, heads])


class Grads(NamedTuple):
    dq: GradAccumulator
    dk: GradAccumulator
    dv: GradAccumulator

    @classmethod
    def like(cls, q: Tensor, k: Tensor, v: Tensor, one_call: bool = False) -> Grads:
        dtype, device = q.dtype, q.device  # keys and values may be in FP8
        return cls(
            GradAccumulator(q.shape, dtype, device, one_call),
            GradAccumulator(k.shape, dtype, device, one_call),
            GradAccumulator(v.shape, dtype, device, one_call),
        )

    def result(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.dq.result(), self.dk.result(), self.dv.result()


class Request(NamedTuple):
    """What decides which backend serves a call. Forward and backward may get different backends."""

    device: torch.device
    dtype: torch.dtype
    qk_dim: int
    v_dim: int
    features: frozenset[str] = frozenset()
    work: str = "dense"
    direction: str = "forward"
    groups: tuple[int, ...] = (4,)  # the query heads per key head of its kernel calls, which `a2a` can vary
    softcap: float | None = None  # its value, for kernels that are compiled for it
    has_documents: bool = True  # so that the next batch may bring other segments
    has_padding: bool = True  # whether some token may have no part in the mask, and so may hold NaN
    is_staircase: bool = False  # whether its bands share their keys many times over

    @property
    def is_deterministic(self) -> bool:
        return not self.features.isdisjoint(DETERMINISM)

    def with_documents(self) -> Request:
        """The request of the same layer on packed documents."""
        work = "packed" if self.work == "dense" else self.work
        return self._replace(features=self.features | {ANY_MASK}, work=work, has_documents=True)

    def for_job(self, work: str, direction: str) -> Request:
        """A request for one of `WORK` in one of `DIRECTIONS`, with no options."""
        return self._replace(
            features=frozenset([] if work == "dense" else [ANY_MASK]),
            work=work,
            direction=direction,
            has_documents=work in ("packed", "irregular"),
            has_padding=False,
        )


class HeadCounts(NamedTuple):
    """Those of a kernel call."""

    heads: int
    kv_heads: int


class Backend(ABC):
    name: str
    features: frozenset[str]  # those of `FEATURES` that it has
    needs_check = False  # whether to try it against the reference before trusting it on a device
    may_hang = False  # whether a fault in it can hang the device, which no check in this process would survive
    plans_each_shape = False  # whether every new shape costs it a long preparation
    gathers_keys = False  # whether it needs a copy, or a call, for each band that shares its keys
    compiles_for_documents = False  # whether masks with and without documents need different kernels
    syncs_for_each_block = False  # whether a new block makes the host wait for the device; see `prepare`

    @abstractmethod
    def refusal(self, request: Request) -> str | None:
        """Why this backend cannot serve `request`, features aside, or `None` if it can."""

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores, into: SoftmaxAccumulator) -> None:
        """Merge the attention over `block` into `into`."""

    @abstractmethod
    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores, into: Grads) -> None:
        """Add the share of `block` to the gradients."""

    def whole_forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores) -> tuple[Tensor, Tensor]:
        """`out` and `lse`, contiguous, where `block` is all the work."""
        softmax = SoftmaxAccumulator(q, scores.out_dim(v), one_call=True)
        Kernel(self, scores).forward(q, k, v, block, softmax)
        return softmax.result()

    def whole_backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, scores: Scores) -> Sequence[Tensor]:
        """`dq`, `dk` and `dv`, with any strides, where `block` is all the work."""
        grads = Grads.like(queries.q, k, v, one_call=True)
        Kernel(self, scores).backward(queries, k, v, block, grads)
        return grads.result()

    def prepare(self, blocks: Sequence[Block], q: Tensor, v_dim: int, counts: HeadCounts) -> None:
        """Do now whatever makes the host wait, for blocks that will come with a `q` like this but for the heads."""
        return None

    def warm_up(self, request: Request, counts: HeadCounts) -> None:
        """Compile now the kernels that later batches of this job may need."""
        return None

    def version(self) -> str:
        """That of the package behind it."""
        return f"torch {torch.__version__}"

    def for_request(self, request: Request) -> Backend:
        """This backend, set to do what `request` asks beyond the score options, such as determinism."""
        return self

    def beside_transfers(self) -> Backend:
        """This backend, set to leave room on the device for transfers in flight."""
        return self

    def choices(self, request: Request) -> Mapping[str, list[Any]]:
        """For each setting that `cpattn tune` should time, the values to try besides the default."""
        return {}

    def configured(self, settings: Settings) -> Backend:
        """This backend with some values from `choices`."""
        return self


class Kernel(NamedTuple):
    """A backend with a call's score options: all that a strategy knows of either."""

    backend: Backend
    scores: Scores

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, into: SoftmaxAccumulator) -> None:
        if block.has_work and q.numel():
            self.backend.forward(q, k, v, block, self.scores, into)

    def backward(self, queries: Queries, k: Tensor, v: Tensor, block: Block, into: Grads) -> None:
        if block.has_work and queries.q.numel():
            self.backend.backward(queries, k, v, block, self.scores, into)

    def for_heads(self, heads: slice, **moved: Dense) -> Kernel:
        """The kernel for tensors that hold only these query heads. `moved` are options for other query rows."""
        changes: dict[str, Any] = moved
        return Kernel(self.backend, replace(self.scores.for_heads(heads), **changes))
