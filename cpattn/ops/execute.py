"""Forward and backward of one call: choose the backend and the strategy, and run them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpattn_kernels import sinks
from cpattn_kernels.fp8 import Fp8
from cpattn_kernels.kernel import Backend, HeadCounts, Kernel, Queries
from cpattn_kernels.merge import accum_dtype
from cpattn_kernels.runtime import uploads
from cpattn_kernels.scores import Dense, Scores, UpProjection

from ..distributed import agreement, comm
from ..distributed.group_spec import GroupSpec
from ..sequence import geometry
from ..sequence.layout import Layout, runs_of
from ..strategies import build
from ..strategies.a2a import Kept
from ..strategies.base import Strategy
from .call import Call, Inputs
from .quantize import Quantizer
from .setup import Setup


class Results(NamedTuple):
    out: Tensor  # `[batch, seq, heads, v_dim]`
    lse: Any = None  # `[batch, seq, heads, 1]`
    max_logit: Tensor | None = None  # `[heads]`
    amaxes: Tensor | None = None  # see `Quantizer.after_forward`
    number: Tensor | None = None  # `[1]` on the CPU: which of its group's calls this was, for backward to compare


class Gradients(NamedTuple):
    """Of the first fields of `Inputs`."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    bias: Tensor | None
    up: Tensor | None


def _check_token_counts(inputs: Inputs, layout: Layout, kv_layout: Layout, group_spec: GroupSpec) -> None:
    if layout.ranks > 1 and group_spec.is_foreign(group_spec.groups()):
        return  # the ranks refuse that together, and it is the true cause
    rank = group_spec.rank() if layout.ranks > 1 else 0
    for name, x, its_layout in (("q", inputs.q, layout), ("k", inputs.k, kv_layout)):
        held = runs_of(its_layout).counts[rank]
        if x.shape[1] != held:
            raise ValueError(
                f"{name} has {x.shape[1]} tokens, but its sharding gives this rank {held} of {its_layout.seq_len}. "
                "Pass [batch, seq, heads, dim] or [tokens, heads, dim] tensors cut by sharding.shard"
                + (", and kv_sharding if the keys have a length of their own." if name == "k" else ".")
            )


def _scores(call: Call, setup: Setup, direction: str) -> Scores:
    if not setup.has_tensor_options:
        return setup.plain_scores
    inputs, options = call.inputs, call.options
    q, bias, visible, slopes = inputs.q, inputs.bias, inputs.visible, inputs.slopes
    tracks_max = options.return_max_logit and direction == "forward"
    for name, option in (("bias", bias), ("visible", visible)):
        if option is not None and option.shape[3] not in (1, setup.kv_len):
            raise ValueError(
                f"{name} has {option.shape[3]} keys; it needs all {setup.kv_len} of them, in natural order"
            )
    dbias = None
    if bias is not None and options.bias_grad and direction == "backward":
        dbias = bias.new_zeros(bias.shape, dtype=accum_dtype(bias.dtype))
    dup = None
    if inputs.up is not None and options.up_grad and direction == "backward":
        dup = q.new_zeros(inputs.up.shape, dtype=accum_dtype(q.dtype))
    return replace(
        setup.plain_scores,
        slopes=slopes,
        diagonal=None if slopes is None else geometry.diagonal_keys(setup.mask, setup.q_len, setup.kv_len, q.device),
        bias=None if bias is None else Dense(bias, dbias),
        visible=None if visible is None else Dense(visible),
        seed=inputs.seed,
        up=None if inputs.up is None else UpProjection(inputs.up.contiguous(), setup.signature.v_shape[3], dup),
        max_logit=q.new_full((1, 1, q.shape[2], 1), -math.inf, dtype=accum_dtype(q.dtype)) if tracks_max else None,
    )


def _backend(call: Call, setup: Setup, direction: str, strategy: Strategy) -> Backend:
    """The one for the strategy's calls, ready for all their blocks."""
    q, (_, _, kv_heads, v_dim) = call.inputs.q, setup.signature.v_shape
    calls = strategy.head_counts(HeadCounts(q.shape[2], kv_heads))
    backend = setup.backend(direction, calls)
    if backend.syncs_for_each_block and q.numel():
        # Between rounds, each such wait would empty the device's queue and stall the transfers.
        for counts in calls:
            backend.prepare(strategy.blocks(), q, v_dim, counts)
    return backend


@contextmanager
def _open_call(
    call: Call, setup: Setup, direction: str, kept: Kept | None, forward_number: Tensor | None = None
) -> Iterator[tuple[Strategy, Kernel, Sequence[comm.Group]]]:
    """Everything that can be refused is refused before the block, and so before anything is sent.

    In backward, `forward_number` is forward's `Results.number`.
    """
    device, signature = setup.signature.device, setup.signature
    if setup.device_type == "cuda":
        uploads.keep_if_capturing(device)
    setup.check_named_backends()
    group_spec = None if call.encodings.group_spec is None else GroupSpec.decode(call.encodings.group_spec)
    if group_spec is not None and signature.layout is not None and signature.kv_layout is not None:
        _check_token_counts(call.inputs, signature.layout, signature.kv_layout, group_spec)
    if group_spec is None or not setup.is_distributed:
        backend = _backend(call, setup, direction, setup.local)
        yield setup.local, Kernel(backend, _scores(call, setup, direction)), ()
        return

    problem = replace(setup.problem, keeps_exchanged=True) if group_spec.keep_exchanged else setup.problem
    scores = _scores(call, setup, direction)
    operation = "attention" if direction == "forward" else "attention's backward"
    given = call.encodings.checksum, call.encodings.kv_checksum
    checksums = [x for x in given if x is not None] if direction == "forward" else []

    def fields() -> agreement.Fields:
        forward_call = {agreement.FORWARD_CALL: None if forward_number is None else int(forward_number)}
        forward_call["whether exchanged heads are kept"] = kept is not None
        return call.shared_fields(problem.layout, problem.kv_layout) | forward_call

    with group_spec.calling(device, operation, fields, checksums) as groups:
        strategy = build.for_groups(group_spec, problem, groups, device, kept)
        backend = _backend(call, setup, direction, strategy)
        yield strategy, Kernel(backend.beside_transfers(), scores), groups


def _without_autocast(device_type: str) -> AbstractContextManager[Any]:
    """Entering `torch.autocast` takes host time, so that is spared where it is off already."""
    return torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext()


def _quantizer(call: Call, setup: Setup, groups: Sequence[comm.Group]) -> Quantizer:
    if setup.is_distributed and call.encodings.group_spec is not None:
        layout, kv_layout = setup.problem.layout, setup.problem.kv_layout
        rank = GroupSpec.decode(call.encodings.group_spec).rank()
    else:
        layout, kv_layout = Layout.contiguous(setup.q_len, 1), Layout.contiguous(setup.kv_len, 1)
        rank = 0
    hybrid = call.options.fp8 == "HYBRID"
    return Quantizer(setup.mask, layout, kv_layout, rank, groups, hybrid=hybrid, margin=call.options.margin)


def _in_fp8(kernel: Kernel, inputs: Inputs, scales: Fp8) -> tuple[Kernel, Tensor, Tensor]:
    """To a strategy, the keys and values are then plain bytes."""
    k = scales.encode("k", inputs.k).view(torch.uint8)
    v = scales.encode("v", inputs.v).view(torch.uint8)
    return Kernel(kernel.backend, replace(kernel.scores, fp8=scales)), k, v


def _kept(call: Call, tensors: list[Tensor] | None) -> Kept | None:
    group_spec, options = call.encodings.group_spec, call.options
    is_rounded_apart = options.fp8 and not options.fp8_backward  # backward then needs other tensors than forward had
    if tensors is None or group_spec is None or is_rounded_apart or not GroupSpec.decode(group_spec).keep_exchanged:
        return None
    return Kept(with_results=call.inputs.sinks is None, tensors=tensors)


def forward(call: Call, setup: Setup, exchanged: list[Tensor]) -> Results:
    """Under `keep_exchanged`, it adds to `exchanged` what `backward` takes."""
    inputs = call.inputs
    q, k, v = inputs.q, inputs.k, inputs.v
    amaxes = max_logit = None
    with (
        _without_autocast(setup.device_type),
        _open_call(call, setup, "forward", _kept(call, exchanged)) as (strategy, kernel, groups),
    ):
        if call.options.fp8:
            quantizer = _quantizer(call, setup, groups)
            used = quantizer.before_forward(q, k, v, inputs.amax)
            kernel, k, v = _in_fp8(kernel, inputs, quantizer.scales(used))
        out, lse = strategy.forward(kernel, q, k, v)
        if inputs.sinks is not None:
            sinks.add_(out, lse, inputs.sinks)
        if call.options.fp8:
            amaxes = quantizer.after_forward((inputs.q, inputs.k, inputs.v), out, used, inputs.amax)
        if kernel.scores.max_logit is not None:
            max_logit = comm.largest(groups, kernel.scores.max_logit.flatten())
        number = torch.tensor([comm.calls_on(groups).opened], device="cpu") if groups else None
    return Results(out, lse, max_logit, amaxes, number)


def backward(
    call: Call, setup: Setup, queries: Queries, amaxes: Tensor | None, number: Tensor | None, exchanged: list[Tensor]
) -> Gradients:
    inputs = call.inputs
    k, v = inputs.k, inputs.v
    with (
        _without_autocast(setup.device_type),
        _open_call(call, setup, "backward", _kept(call, exchanged or None), number) as (strategy, kernel, groups),
    ):
        if call.options.fp8_backward and amaxes is not None:
            kernel, k, v = _in_fp8(kernel, inputs, _quantizer(call, setup, groups).scales(amaxes[0], queries.dout))
        elif call.options.fp8 and amaxes is not None:
            # Forward's `lse` belongs to the rounded values, so backward takes those too.
            scales = _quantizer(call, setup, groups).scales(amaxes[0])
            q, k, v = (scales.rounded(name, getattr(inputs, name)).to(k.dtype) for name in ("q", "k", "v"))
            queries = Queries(q, *queries.tensors()[1:])
        dq, dk, dv = strategy.backward(kernel, queries, k, v)
        dsinks = None if inputs.sinks is None else sinks.gradient(queries, inputs.sinks)
        bias = kernel.scores.bias
        dbias = None if bias is None or bias.grad is None else bias.grad.to(bias.values.dtype)
        up = kernel.scores.up
        dup = None if up is None or up.grad is None else up.grad.to(up.weight.dtype)
    return Gradients(dq, dk, dv, dsinks, dbias, dup)
