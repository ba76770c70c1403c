"""`check_sharding`: a model's sharded run against its unsharded one, module by module."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..distributed import comm
from ..distributed.sharding import Sharding, loss_factor, state_of
from ..sequence.layout import Layout
from ..utils import checks
from .recording import LOSS, Event, Run, record

_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4}  # a model in fp64 may still have norms in fp32
_HALF_TOLERANCE = 5e-2


def _size(x: Tensor) -> float:
    """The root of the mean square."""
    return math.sqrt(x.abs().double().square().sum().item() / max(x.numel(), 1))


def _error(got: Tensor, want: Tensor, least_size: float = 0.0) -> float:
    """Relative to the size of `want`. Equal infinities, as in a mask, agree."""
    got, want = (x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (got, want))
    difference = _size((got - want).masked_fill(got == want, 0))
    size = max(_size(want.masked_fill(~want.isfinite(), 0)), least_size)
    if difference == 0:
        return 0.0
    return difference / size if size and math.isfinite(difference) else math.inf


def _own_parts(whole: Tensor, shape: torch.Size, sharding: Sharding) -> Iterator[Tensor]:
    """What this rank's part of `whole` may be, if it has that shape. One axis may hold batch rows and tokens."""
    seq_len, tokens = sharding.layout.seq_len, len(sharding.positions)
    axes = [axis for axis, (own, size) in enumerate(zip(shape, whole.shape, strict=False)) if own != size]
    if len(shape) != whole.ndim or len(axes) != 1 or not tokens:
        return
    rows, rest = divmod(whole.shape[axis := axes[0]], seq_len)
    if not rest and shape[axis] == rows * tokens:
        yield sharding.shard(whole.unflatten(axis, (rows, seq_len)), axis + 1).flatten(axis, axis + 1)
        yield sharding.shard(whole.unflatten(axis, (seq_len, rows)), axis).flatten(axis, axis + 1)


def _errors(got: list[Tensor], want: list[Tensor], sharding: Sharding) -> tuple[float, float]:
    """The largest among tensors with a row for each token, and among those of equal shapes. Without any it is -1."""
    by_token, others = [-1.0], [-1.0]
    for own, whole in zip(got, want, strict=False):
        if own.shape == whole.shape:
            others.append(_error(own, whole))
        else:
            by_token.append(min((_error(own, part) for part in _own_parts(whole, own.shape, sharding)), default=-1.0))
    return max(by_token), max(others)


class _Errors(NamedTuple):
    """Of one call of a module."""

    output_by_token: float
    other_output: float
    input: float


def _module_errors(sharded: Run, whole: Run, sharding: Sharding) -> list[_Errors]:
    return [
        _Errors(
            *_errors(sharded.outputs.get(event, []), outputs, sharding),
            max(_errors(sharded.inputs.get(event, []), whole.inputs.get(event, []), sharding)),
        )
        for event, outputs in whole.outputs.items()
    ]


def _cause(model: nn.Module, whole: Run, errors: dict[Event, _Errors], tolerance: float) -> str:
    def named(event: Event | None) -> str:
        if event is None:
            return "loss_of"
        return f"{event.module or 'the model'} ({type(model.get_submodule(event.module)).__name__})"

    def is_in_one_that_agrees(event: Event) -> bool:
        """Then only its rows have another order, as an expert's do."""
        caller = whole.callers[event]
        return caller is not None and (
            0 <= errors[caller].output_by_token <= tolerance or is_in_one_that_agrees(caller)
        )

    for event, found in errors.items():
        of_output = max(found.output_by_token, found.other_output)
        if of_output <= tolerance or is_in_one_that_agrees(event):
            continue
        place = "Its input agrees. So it"
        if found.input > tolerance:
            place = f"Its input differs already. Before that call, {named(whole.callers[event])}"
        return (
            f"The first module whose output differs is {named(event)}, by {of_output:.1e}. "
            f"{place} reads positions, or mixes tokens unseen by context_parallel."
        )
    return (
        "No module's output differs. If the loss does, shift its labels before they are sharded, and weigh it by the "
        "labels of all ranks, as Sharding.shard_batch does. If the difference is only rounding, raise tolerance."
    )


def _check_baselines(sizes: Tensor, tolerance: float) -> None:
    """Each rank's row has its unsharded run's number of calls, and the sizes of its loss and gradients."""
    if not sizes.isfinite().all():
        raise ValueError("the unsharded run's loss or gradients are not finite; mend that first")
    calls, results = sizes[:, 0], sizes[:, 1:]
    if (calls != calls[0]).any() or (results - results[0]).norm(dim=1).max() > tolerance * results[0].norm():
        raise ValueError(
            "the ranks' unsharded runs differ from each other. Give all ranks the same weights and batch, and have "
            "loss_of use the sharding that it gets."
        )


def check_sharding(
    model: nn.Module,
    loss_of: Callable[[Sharding], Tensor],
    sharding: Sharding,
    *,
    gradients: str = "mean",
    tolerance: float | None = None,
) -> float:
    """Compare a model's sharded loss and gradients with its unsharded ones. All ranks must call it.

    Both runs are uncompiled, have the same seed, and have no dropout in `nn.Dropout` and `nn.MultiheadAttention`. The
    model's gradients and buffers are left as they were, and so are the generators. It keeps every module's input and
    output, so use a small batch.

    Args:
        model: With the same weights on all ranks, before DDP, FSDP or tensor parallelism.
        loss_of: It shards the batch by the sharding that it gets, runs the model, and returns this rank's loss. It is
            called with one that gives this rank all tokens, and then with `sharding`.
        sharding: The split to check.
        gradients: Whether the `"mean"` or the `"sum"` of the ranks' losses is the batch's loss.
        tolerance: On the root mean square of a difference, relative to that of the value. The default is 1e-6 in fp64,
            1e-4 in fp32, and 5e-2 where any output has 16 bits, which can hide a fault.

    Returns:
        The largest such error among the loss and the gradients.

    Raises:
        AssertionError: On every rank, if the runs differ. It names the first module whose output does.
        ValueError: If `sharding` has one rank, the model has no parameter to train, or the ranks' unsharded
            runs differ from each other.
    """
    checks.instance("model", model, nn.Module)
    checks.instance("sharding", sharding, Sharding)
    divisor, state = loss_factor(sharding, gradients), state_of(sharding)
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number of at least 0, got {tolerance!r}")
    if sharding.layout.ranks == 1:
        raise ValueError("one rank holds all tokens, so there is nothing to compare; start two or more with torchrun")
    device = next((each.device for each in model.parameters() if each.requires_grad), None)
    if device is None:
        raise ValueError("the model has no parameter that requires a gradient, so there are none to compare")

    alone = replace(state.group_spec, group_names=(), strategy="auto", a2a_size=None, place=None, keep_exchanged=False)
    unsplit = Sharding(alone, 0, Layout.contiguous(sharding.layout.seq_len, 1), state.mask)
    with torch.compiler.set_stance("force_eager"):
        whole, sharded = record(model, loss_of, unsplit, device), record(model, loss_of, sharding, device)

    def of_all_ranks(x: Tensor) -> Tensor:
        return comm.gather(state.group_spec.groups(), x[None].to(device).contiguous())

    if tolerance is None:
        dtypes = {x.real.dtype for tensors in (*whole.outputs.values(), whole.results.values()) for x in tensors}
        tolerance = max(_TOLERANCES.get(dtype, _HALF_TOLERANCE) for dtype in dtypes if dtype.is_floating_point)
    sizes = [_size(x) for x in whole.results.values()]
    _check_baselines(of_all_ranks(torch.tensor([len(whole.outputs), *sizes], dtype=torch.float64)), tolerance)

    # A gradient that is 0 but for rounding, as that of a key's bias, is measured against the typical one.
    typical = math.sqrt(sum(size**2 for size in sizes[1:]) / len(sizes[1:]))
    own_errors = [
        _error(of_all_ranks(x).sum(0) / divisor, whole.results[name], 0.0 if name == LOSS else typical)
        for name, x in sharded.results.items()
    ]
    largest = of_all_ranks(torch.tensor(own_errors, dtype=torch.float64)).amax(0).tolist()
    if max(largest) <= tolerance:
        return max(largest)

    by_result = dict(zip(sharded.results, largest, strict=True))
    loss_error = by_result.pop(LOSS)
    worst = max(by_result, key=by_result.__getitem__)
    by_module = of_all_ranks(torch.tensor(_module_errors(sharded, whole, sharding), dtype=torch.float64)).amax(0)
    by_event = dict(zip(whole.outputs, map(_Errors._make, by_module.tolist()), strict=True))
    cause = _cause(model, whole, by_event, tolerance)
    if whole.has_drawn:
        cause += " The runs drew random numbers: draw them for the whole sequence, or switch them off."
    raise AssertionError(
        f"The sharded run differs from the unsharded one: the loss by {loss_error:.1e}, and {worst} by "
        f"{by_result[worst]:.1e}, where the tolerance is {tolerance:.0e}. {cause}"
    )
