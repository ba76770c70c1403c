"""Attention's forward and backward as one `torch.library` operator each, with planning and transfers inside.

Mask and layouts enter as CPU tensors of their content and the ranks by their groups' names. So
`torch.compile` compiles once for any packing, and selective checkpointing can keep the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cpattn_kernels import dispatch, sinks
from cpattn_kernels.fp8 import Fp8
from cpattn_kernels.kernel import Kernel, Queries
from cpattn_kernels.merge import wide
from cpattn_kernels.scores import Dense, Scores

from . import comm, geometry, plan
from .call import SCHEMA, Arguments
from .encoding import decode
from .layout import Layout
from .mask import Mask
from .quantize import Quantizer
from .strategies.base import Local, Strategy
from .strategies.build import Problem
from .team import Team

_RESULTS = "Tensor out, Tensor lse, Tensor amaxes"
_BACKWARD_SCHEMA = f"({_RESULTS}, Tensor dout, Tensor? dlse, {SCHEMA}) -> ({', '.join(['Tensor'] * 5)})"
_DIFFERENTIABLE, _ON_DEVICE = Arguments._fields.index("visible"), Arguments._fields.index("mask")


def _layouts(call: Arguments) -> tuple[Layout, Layout] | None:
    """The layouts of the queries and the keys, if they span several ranks."""
    if call.team is None or call.layout is None or call.kv_layout is None:
        return None
    layouts, rank = (decode(Layout, call.layout), decode(Layout, call.kv_layout)), Team.decode(call.team).rank()
    for name, x, layout in zip("qk", (call.q, call.k), layouts, strict=True):
        if x.shape[1] != (held := layout._counts[rank]):
            raise ValueError(
                f"{name} has {x.shape[1]} tokens, but its sharding gives this rank {held} of {layout.seq_len}. "
                "Pass [batch, seq, heads, dim] or [tokens, heads, dim] tensors cut by sharding.shard"
                + (", and kv_sharding if the keys have a length of their own." if name == "k" else ".")
            )
    return layouts if layouts[0].ranks > 1 else None


def scores_of(call: Arguments, mask: Mask, q_len: int, kv_len: int, backward: bool) -> Scores:
    q, bias, visible = call.q, call.bias, call.visible
    for name, option in (("bias", bias), ("visible", visible)):
        if option is not None and option.shape[3] not in (1, kv_len):
            raise ValueError(f"{name} has {option.shape[3]} keys; it needs all {kv_len} of them, in natural order")
    grad = (
        bias.new_zeros(bias.shape, dtype=wide(bias.dtype)) if bias is not None and backward and call.bias_grad else None
    )
    tracked = call.return_max_logit and not backward
    return Scores(
        scale=call.scale,
        softcap=call.softcap,
        slopes=call.slopes,
        diagonal=None if call.slopes is None else geometry.diagonal_keys(mask, q_len, kv_len, q.device),
        bias=None if bias is None else Dense(bias, grad),
        visible=None if visible is None else Dense(visible),
        dropout_p=call.dropout_p,
        seed=call.seed,
        first_head=call.first_head,
        max_logit=q.new_full((1, 1, q.shape[2], 1), -math.inf, dtype=wide(q.dtype)) if tracked else None,
    )


@contextmanager
def _running(call: Arguments, backward: bool) -> Iterator[tuple[Strategy, Kernel, list[comm.Group]]]:
    """Everything that can be refused is refused here, before anything is sent."""
    q, k, v = call[:3]
    if call.backend is not None or call.switched_off:
        dispatch.choose(call.request(), call.backend, call.switched_off)  # backward's refusal must not come late
    mask, layouts = call.decoded_mask(), _layouts(call)
    q_len, kv_len = (q.shape[1], k.shape[1]) if layouts is None else (layouts[0].seq_len, layouts[1].seq_len)
    geometry.check_batch(mask, len(q))
    geometry.bands(mask, q_len, kv_len)
    with torch.autocast(q.device.type, enabled=False):
        request = call.request(forward=not backward, backward=backward)
        backend = dispatch.choose(request, call.backend, call.switched_off)
        scores = scores_of(call, mask, q_len, kv_len, backward)
        if layouts is None or call.team is None:
            yield Local(plan.local_block(mask, q_len, kv_len)), Kernel(backend, scores), []
            return
        team, shape = Team.decode(call.team), (len(q), q.shape[2], k.shape[2], q.shape[3], v.shape[3])
        problem = Problem(mask, *layouts, *shape, q.element_size(), q.device.type, dense_options=bool(scores.dense))
        operation = "attention's backward" if backward else "attention"
        with team.calling(q.device, operation, partial(call.shared_fields, layouts), call.batch) as groups:
            yield team.build(problem, groups, q.device), Kernel(backend.beside_transfers(), scores), groups


def _quantizer(call: Arguments, groups: list[comm.Group]) -> Quantizer:
    layouts = _layouts(call) or (Layout.contiguous(call.q.shape[1], 1), Layout.contiguous(call.k.shape[1], 1))
    rank = Team.decode(call.team).rank() if call.team else 0
    return Quantizer(call.decoded_mask(), layouts, rank, groups, call.fp8 == "HYBRID", call.margin)


def _in_fp8(kernel: Kernel, call: Arguments, scales: Fp8) -> tuple[Kernel, Tensor, Tensor]:
    """To a strategy, the keys and values are then plain bytes."""
    k, v = scales.encode("k", call.k).view(torch.uint8), scales.encode("v", call.v).view(torch.uint8)
    return replace(kernel, scores=replace(kernel.scores, fp8=scales)), k, v


@torch.library.custom_op("cpattn::attention", mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)")
def forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`out` `[batch, seq, heads, v_dim]`, `lse` `[batch, seq, heads, 1]`, the largest logits, and FP8's amaxes.

    The last two are empty unless asked for.
    """
    call = Arguments(*arguments)
    q, k, v = call[:3]
    with _running(call, backward=False) as (strategy, kernel, groups):
        if call.fp8:
            quantizer = _quantizer(call, groups)
            used = quantizer.before_forward(q, k, v, call.amax)
            kernel, k, v = _in_fp8(kernel, call, quantizer.scales(used))
        out, lse = strategy.forward(kernel, q, k, v)
        if call.sinks is not None:
            sinks.add_(out, lse, call.sinks)
        amaxes = quantizer.after_forward(call[:3], out, used, call.amax) if call.fp8 else lse.new_empty(0)
        largest = kernel.scores.max_logit
        return out, lse, lse.new_empty(0) if largest is None else comm.largest(groups, largest.flatten()), amaxes


@forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    call = Arguments(*arguments)
    lse = call.q.new_empty(*call.q.shape[:3], 1, dtype=wide(call.q.dtype))
    extras = lse.new_empty(lse.shape[2] if call.return_max_logit else 0), lse.new_empty((2, 4) if call.fp8 else 0)
    return call.q.new_empty(*lse.shape[:3], call.v.shape[3]), lse, *extras


@torch.library.custom_op("cpattn::attention_backward", mutates_args=(), schema=_BACKWARD_SCHEMA)
def backward(
    out: Tensor, lse: Tensor, amaxes: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any
) -> tuple[Tensor, ...]:
    """The gradients of `q`, `k`, `v`, the sinks and the bias. Those that are not wanted are empty."""
    call = Arguments(*arguments)
    q, k, v = call[:3]
    with _running(call, backward=True) as (strategy, kernel, groups):
        if call.fp8:
            kernel, k, v = _in_fp8(kernel, call, _quantizer(call, groups).scales(amaxes[0], dout))
        queries, bias = Queries(q, out, lse, dout, dlse), kernel.scores.bias
        grads = strategy.backward(kernel, queries, k, v)
        dsinks = out.new_empty(0) if call.sinks is None else sinks.gradient(queries, call.sinks)
        dbias = out.new_empty(0) if bias is None or bias.grad is None else bias.grad.to(bias.values.dtype)
        return *grads, dsinks, dbias


@backward.register_fake
def _(
    out: Tensor, lse: Tensor, amaxes: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any
) -> tuple[Tensor, ...]:
    call = Arguments(*arguments)
    inputs = call.q, call.k, call.v, call.sinks, call.bias if call.bias_grad else None
    return tuple(out.new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    # The encodings are constants: kept off the saved tensors, no offloading hook moves them to a GPU.
    ctx.save_for_backward(*output[:2], output[3], *inputs[:_ON_DEVICE])
    ctx.constants = inputs[_ON_DEVICE:]
    ctx.mark_non_differentiable(*output[2:])


def _backward(ctx: Any, dout: Tensor, dlse: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, amaxes, *tensors = ctx.saved_tensors
    call = Arguments(*tensors, *ctx.constants)._replace(batch=None)
    # Ranks must agree on whether `dlse` travels, so that follows `return_lse` and not what a loss used.
    dq, dk, dv, dsinks, dbias = backward(out, lse, amaxes, dout, dlse if call.return_lse else None, *call)
    grads = dq, dk, dv, None if call.sinks is None else dsinks, dbias if call.bias_grad else None
    return *grads, *(None for _ in call[_DIFFERENTIABLE:])


forward.register_autograd(_backward, setup_context=_save)
