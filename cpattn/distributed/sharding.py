"""`Sharding`: one rank's part of a sequence, and the way to and from the whole."""

from __future__ import annotations

import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.rows import Rows
from cpattn_kernels.merge import accum_dtype
from cpattn_kernels.runtime import uploads
from cpattn_kernels.runtime.caches import cached

from ..planning.call_plan import PlannedAhead
from ..sequence import geometry, jagged, links
from ..sequence.layout import Layout, end_to_end, runs_of
from ..sequence.mask import Mask
from ..utils import checks
from ..utils.torch_state import untraced
from . import agreement, comm
from .group_spec import GroupSpec, counts_refusals
from .routing import Route

# Device tables are kept by value, so that a step that makes its own `Sharding` finds those of the step before.
_CACHED_TABLES = 8


class Batch(NamedTuple):
    """This rank's part of a batch for next-token training.

    Attributes:
        tokens: `[batch, local tokens]`, or `[local tokens]`.
        labels: Like `tokens`: each token's successor, or `ignore_index`.
        positions: Within each document, for RoPE: `[local tokens]`, or `[batch, local tokens]` where rows differ.
        loss_weight: The factor on this rank's summed loss. Reduced over the ranks as the gradients are, that gives
            the batch's mean loss.
    """

    tokens: Tensor
    labels: Tensor
    positions: Tensor
    loss_weight: Tensor


@dataclass
class ShardingState:
    """What the library needs of a `Sharding`, and users must not rely on."""

    group_spec: GroupSpec
    mask: Mask | None  # that it was laid out for
    some_rank_has_one_token: bool
    checksum: Tensor  # of the integer tensors that it has sharded, for `agreement.check`
    planned_ahead: PlannedAhead | None = None


class Sharding:
    """This rank's part of a sequence. `ContextParallel.sharding` makes one.

    Attributes:
        layout: Which rank holds each position.
        positions: This rank's indices into the whole sequence, ascending, as an int64 tensor on the CPU.
    """

    def __init__(self, team: GroupSpec, rank: int, layout: Layout, mask: Mask | None) -> None:
        # `team` keeps the name under which it was released.
        self.layout = layout
        self.positions = layout.positions(rank)
        self._rank = rank
        # Plain values, which `torch.compile` can trace.
        self._seq_len = layout.seq_len
        self._is_split = layout.ranks > 1
        with torch.inference_mode(False):  # activation checkpointing may save it later
            checksum = torch.zeros((), dtype=torch.int64, device="cpu")
        self._state = ShardingState(team, mask, 1 in runs_of(layout).counts, checksum)

    @property
    def _group_spec(self) -> GroupSpec:
        return self._state.group_spec

    def __getstate__(self) -> dict[str, Any]:
        """Without the jagged batches that it has cut, which are known by the identity of their offsets."""
        return {name: value for name, value in self.__dict__.items() if name != "_jagged"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_state" in state:
            self.__dict__.update(state, _state=replace(state["_state"]))  # a copy has a checksum of its own
            return
        # A pickle of 53f05df, or of c63dde9, which has no rank and another name for the checksum.
        group_spec = state["_team"]
        rank = state["_rank"] if "_rank" in state else group_spec.rank()
        Sharding.__init__(self, group_spec, rank, state["layout"], state["_mask"])
        self._state.checksum = state["_checksum" if "_checksum" in state else "_batch"]

    def __repr__(self) -> str:
        return f"<Sharding with {len(self.positions)} of {self.layout.seq_len} tokens>"

    @counts_refusals
    def shard(self, x: Tensor, dim: int) -> Tensor:
        """Take this rank's part of a tensor. It communicates nothing, and is differentiable.

        Integer tensors, such as tokens, must be the same on every rank. The next call of attention checks that.

        Args:
            x: A tensor of the whole sequence, dense or jagged.
            dim: Its sequence axis.

        Returns:
            `x` at `positions` along `dim`. The part of a jagged `x` is jagged too, with this rank's tokens of each row.

        Raises:
            ValueError: If that axis is not as long as the sequence.
        """
        if jagged.is_jagged(x):
            return self._shard_jagged(x, dim)
        _check_length("x", x, dim, self._seq_len, "the whole sequence")
        if self._is_split and not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool):
            with torch.inference_mode(False):
                self._state.checksum = agreement.add_to_checksum(self._state.checksum, x)
        if torch.compiler.is_compiling():
            return x.index_select(dim, self.positions.to(x.device))
        uploads.keep_if_capturing(x.device)
        return x.index_select(dim, _own_rows(self.layout, self._rank).index(x.device))

    @untraced
    def _shard_jagged(self, x: Tensor, dim: int) -> Tensor:
        values, ragged = _unwrap(x, dim)
        return self._jagged.part(ragged).wrap(self.shard(values, 0))

    @untraced
    @counts_refusals
    def unshard(self, x: Tensor, dim: int, *, grad: str = "sum") -> Tensor:
        """Gather every rank's part of a tensor. All ranks must call it.

        Args:
            x: This rank's part, dense or jagged.
            dim: Its sequence axis.
            grad: With `"sum"`, backward sums the ranks' gradients. With `"slice"` it takes this rank's part of this
                rank's gradient, which suits a loss that every rank repeats.

        Returns:
            The whole tensor, in natural order.

        Raises:
            ValueError: If that axis does not have this rank's tokens, or the ranks disagree on the call.
            RuntimeError: If a rank died or never made the call.
        """
        if grad not in ("sum", "slice"):
            raise ValueError(f"grad must be 'sum' or 'slice', got {grad!r}")
        if jagged.is_jagged(x):
            values, ragged = _unwrap(x, dim)
            return self._jagged.whole("x", ragged).wrap(self.unshard(values, 0, grad=grad))
        _check_length("x", x, dim, len(self.positions), "this rank's part")
        if not self._is_split:
            return x.clone()
        checks.plain_autograd("unshard", [x])
        return _Unshard.apply(x.movedim(dim, 0), self, grad).movedim(0, dim)

    @untraced
    @counts_refusals
    def reshard(self, x: Tensor, dim: int, to: Sharding) -> Tensor:
        """Move `x` from this layout to another. Only tokens that change their rank travel. All ranks must call it.

        Args:
            x: This rank's part under this sharding.
            dim: The axis of its tokens.
            to: A sharding of the same length, from the same `ContextParallel`.

        Returns:
            This rank's part under `to`. Its gradient moves back the same way.

        Raises:
            ValueError: If the two shardings differ in length or group, or the ranks disagree on the call.
        """
        checks.instance("to", to, Sharding)
        if to._group_spec != self._group_spec or to._seq_len != self._seq_len:
            raise ValueError(f"to must shard the same {self._seq_len} tokens, and come from the same ContextParallel")
        if jagged.is_jagged(x):
            raise TypeError("reshard takes a dense tensor; pass the jagged tensor's values()")
        _check_length("x", x, dim, len(self.positions), "this rank's part")
        checks.plain_autograd("reshard", [x])
        return _Reshard.apply(x.movedim(dim, 0), self, to).movedim(0, dim)

    def _move(self, x: Tensor, to: Sharding, forward_call: int | None = None) -> Tensor:
        if not self._is_split:
            return x.clone()
        backward = "" if forward_call is None else "'s backward"
        with self._calling(f"reshard{backward} to {agreement.layout_field(to.layout)}", x, forward_call) as groups:
            uploads.keep_if_capturing(x.device)
            sizes = tuple(group.size for group in groups)
            moved = route_between(self.layout, to.layout, sizes, self._rank, x.device).move(groups, x)
        return x.clone() if self.layout == to.layout else moved

    @untraced
    @counts_refusals
    def shard_batch(
        self, tokens: Tensor, labels: Tensor | None = None, *, ignore_index: int = -100, gradients: str = "mean"
    ) -> Batch:
        """Shift the labels, then shard tokens, labels and positions. It communicates nothing.

        A document's last token and padding get `ignore_index`; the documents are those of the `mask` that
        this sharding was made with. Train on

            cross_entropy(logits, batch.labels, reduction="sum") * batch.loss_weight

        Args:
            tokens: The whole batch, `[batch, seq]` or `[seq]`, the same on every rank. Jagged gives jagged parts.
            labels: Unshifted, like `tokens`, with `ignore_index` at tokens that are not to be predicted.
                The default is `tokens`.
            ignore_index: The label that counts for nothing.
            gradients: How your trainer reduces them over the ranks: `"mean"`, as DDP and FSDP do by default,
                or `"sum"`, as torchtitan does.

        Returns:
            This rank's `Batch`.

        Raises:
            ValueError: If the shapes do not fit the sequence, or the mask is a tree, which needs `PrefixTree.shard`.
        """
        factor = loss_factor(self, gradients)
        if not jagged.is_jagged(tokens):
            return self._shard_batch(tokens, labels, ignore_index, self._state.mask or Mask(), factor)
        named = {"tokens": tokens, "labels": tokens if labels is None else labels}
        (tokens, labels), (whole, whole_labels) = jagged.unwrap_all(named, ndim=2)
        jagged.check_same(list(named), whole, whole_labels)
        packed = self._shard_batch(tokens, labels, ignore_index, jagged.as_documents(None, whole), factor)
        part = self._jagged.part(whole)
        return Batch(
            part.wrap(packed.tokens), part.wrap(packed.labels), part.wrap(packed.positions), packed.loss_weight
        )

    def _shard_batch(self, tokens: Tensor, labels: Tensor | None, ignore_index: int, mask: Mask, factor: int) -> Batch:
        seq_len = self.layout.seq_len
        _check_length("tokens", tokens, -1, seq_len, "the whole sequence")
        labels = tokens if labels is None else labels
        checks.instance("labels", labels, Tensor)
        if (labels.shape, labels.device) != (tokens.shape, tokens.device):
            raise ValueError(
                f"labels must be like tokens, {tuple(tokens.shape)} on {tokens.device}, and not yet shifted; "
                f"got {tuple(labels.shape)} on {labels.device}"
            )
        if labels.is_floating_point():
            raise TypeError(f"tokens and labels must hold integers, got {labels.dtype}")
        geometry.refuse_tree(mask, "shard_batch finds each token's label", "use PrefixTree.shard")
        geometry.check_batch(mask, len(tokens) if tokens.ndim > 1 else 1)
        uploads.keep_if_capturing(tokens.device)
        has_successor, positions = _batch_tables(mask, self.layout, self._rank, tokens.ndim > 1, tokens.device)
        shifted = labels.long().roll(-1, -1).where(has_successor, ignore_index)
        count = (shifted != ignore_index).sum().clamp_min(1)
        weight = factor / count.double()
        return Batch(self.shard(tokens, -1), self.shard(shifted, -1), positions.clone(), weight)

    @cached_property
    def _jagged(self) -> jagged.Shards:
        return jagged.Shards(runs_of(self.layout).held_by(self._rank))

    def _calling(
        self, operation: str, x: Tensor, forward_call: int | None = None
    ) -> AbstractContextManager[list[comm.Group]]:
        def fields() -> agreement.Fields:
            layout = {"seq_len": self.layout.seq_len, "the layout": agreement.layout_field(self.layout)}
            return {
                agreement.FORWARD_CALL: forward_call,
                **layout,
                "dtype": str(x.dtype),
                "the other axes": x.shape[1:],
            }

        return self._group_spec.calling(x.device, operation, fields)

    def _gather(self, x: Tensor, grad: str) -> Tensor:
        rows = x.new_zeros(runs_of(self.layout).longest_shard, *x.shape[1:])
        rows[: len(x)] = x
        with self._calling(f"unshard with grad={grad!r}", x) as groups:
            return comm.gather(groups, rows).index_select(0, _gathered_rows(self.layout, x.device))

    def _reduce_scatter(self, x: Tensor, forward_call: int) -> Tensor:
        rows = x.new_zeros(self.layout.ranks * runs_of(self.layout).longest_shard, *x.shape[1:])
        rows.index_copy_(0, _gathered_rows(self.layout, x.device), x)
        with self._calling("unshard's backward", x, forward_call) as groups:
            for group in reversed(groups):
                counts = dict.fromkeys(range(group.size), len(rows) // group.size)
                parts = group.all_to_all(rows, counts, counts).wait().unflatten(0, (group.size, counts[0]))
                rows = parts.sum(0, dtype=accum_dtype(x.dtype)).to(x.dtype)
        return rows[: len(self.positions)]


def loss_factor(sharding: Sharding, gradients: str) -> int:
    """What undoes the division in the mean over the ranks."""
    return sharding.layout.ranks if checks.one_of("gradients", gradients, ("mean", "sum")) == "mean" else 1


def state_of(sharding: Sharding) -> ShardingState:
    return sharding._state


def add_to_checksum(sharding: Sharding, x: Tensor) -> None:
    """Have the next call check that all ranks hold the same `x`, which is not sharded."""
    if sharding._is_split:
        bits = x.detach().sum(-1, dtype=torch.float32).view(torch.int32) if x.is_floating_point() else x
        with torch.inference_mode(False):
            sharding._state.checksum = agreement.add_to_checksum(sharding._state.checksum, bits)


def note_refusal(sharding: object, error: Exception) -> None:
    """`GroupSpec.note_refusal`, for a `sharding` argument that has not been checked."""
    if isinstance(sharding, Sharding):
        sharding._group_spec.note_refusal(error)


def whole_batch(sharding: Sharding, name: str, part: jagged.Ragged) -> jagged.Ragged:
    """The jagged batch of which `sharding` has cut this part."""
    return sharding._jagged.whole(name, part)


def repeated(sharding: Sharding, times: int) -> Sharding:
    """The sharding of so many batch rows, laid end to end."""
    result = Sharding(sharding._group_spec, sharding._rank, end_to_end(sharding.layout, times), None)
    result._state.checksum = sharding._state.checksum
    return result


@cached(_CACHED_TABLES)
def _own_rows(layout: Layout, rank: int) -> Rows:
    ranges = runs_of(layout).held_by(rank)
    return Rows(ranges.starts, ranges.stops)


@cached(_CACHED_TABLES)
def route_between(source: Layout, target: Layout, sizes: tuple[int, ...], rank: int, device: torch.device) -> Route:
    before, after = (runs_of(each).owners.repeat(runs_of(each).lengths) for each in (source, target))
    return Route(sizes, rank, before, after, device)


@cached(_CACHED_TABLES)
def _places_when_gathered(layout: Layout) -> Rows:
    runs = runs_of(layout)
    first = runs.owners * runs.longest_shard + runs.first_rows
    return Rows(first, first + runs.lengths)


def _gathered_rows(layout: Layout, device: torch.device) -> Tensor:
    """Where each position lies among all ranks' rows, each rank's padded to the longest."""
    uploads.keep_if_capturing(device)
    return _places_when_gathered(layout).index(device)


@cached(_CACHED_TABLES)
def _batch_tables(
    mask: Mask, layout: Layout, rank: int, is_batched: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Which tokens of the whole batch have a successor in their document, and this rank's positions in theirs."""
    seq_len = layout.seq_len
    documents = links.documents(mask, seq_len)
    if (gap := links.first_gap(mask, documents, seq_len)) is not None:
        warnings.warn(
            f"token {gap} does not see the one before it, but other pairs link the two, so shard_batch takes them for "
            "one document. If they are not, order the tokens by document, or use PrefixTree for shared prefixes. "
            "If they are, make the sharding with a mask that states the documents alone.",
            stacklevel=2,
        )
    position = np.arange(seq_len)
    start = documents.fill(seq_len, documents.start, outside=seq_len)
    stop = documents.fill(seq_len, documents.stop, outside=0)
    if documents.batch_size is None or not is_batched:
        start, stop = start[0], stop[0]
    within = np.maximum(position - start, 0).take(runs_of(layout).held_by(rank).positions(), axis=-1)
    return uploads.upload(position + 1 < stop, device), uploads.upload(within, device)


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sharding: Sharding, grad: str) -> Tensor:
        whole = sharding._gather(x, grad)
        ctx.sharding, ctx.grad, ctx.number = sharding, grad, sharding._group_spec.latest_call()
        return whole

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, whole: Tensor) -> tuple[Tensor, None, None]:
        if ctx.grad == "slice":
            return ctx.sharding.shard(whole, 0), None, None
        return ctx.sharding._reduce_scatter(whole, ctx.number), None, None


class _Reshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Sharding, target: Sharding) -> Tensor:
        moved = source._move(x, target)
        ctx.source, ctx.target = source, target
        ctx.number = source._group_spec.latest_call() if source._is_split else 0
        return moved

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, moved: Tensor) -> tuple[Tensor, None, None]:
        return ctx.target._move(moved, ctx.source, ctx.number), None, None


def _unwrap(x: Tensor, dim: int) -> tuple[Tensor, jagged.Ragged]:
    if dim not in (1, 1 - x.ndim):
        raise ValueError(f"a jagged tensor is split along its ragged axis, dim=1; got dim={dim}")
    return jagged.unwrap("x", x)


def _check_length(name: str, x: Tensor, dim: int, length: int, what: str) -> None:
    checks.local_tensor(name, x)
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim={dim} is not an axis of {name}, whose shape is {tuple(x.shape)}")
    if x.shape[dim] != length:
        raise ValueError(f"{name} has {x.shape[dim]} entries along dim={dim}, but {what} has {length}")
