"""Attention's forward and backward as one `torch.library` operator each, with planning and transfers inside.

Mask and layouts enter as CPU tensors of their content and the ranks by their groups' names. So
`torch.compile` compiles once for any packing, and selective checkpointing can keep the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpattn_kernels import dispatch, sinks
from cpattn_kernels.kernel import Kernel, Queries, Request
from cpattn_kernels.merge import wide
from cpattn_kernels.scores import Dense, Scores

from . import geometry, plan
from .encoding import decode
from .layout import Layout
from .mask import Mask
from .strategies.base import Local, Strategy
from .strategies.build import Problem
from .team import Team


class Arguments(NamedTuple):
    """The inputs of both operators. Tensors have the axes that `cpattn_kernels` uses."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    bias: Tensor | None
    visible: Tensor | None
    slopes: Tensor | None
    seed: Tensor | None
    mask: Tensor | None
    layout: Tensor | None
    kv_layout: Tensor | None
    team: str | None
    scale: float
    softcap: float | None
    dropout_p: float
    first_head: int
    return_lse: bool
    return_max_logit: bool
    bias_grad: bool
    backend: str | None
    switched_off: str  # the names of backends, with spaces between

    def request(self, *, forward: bool = True, backward: bool = True) -> Request:
        wanted = {
            "softcap": self.softcap is not None,
            "alibi": self.slopes is not None,
            "bias": self.bias is not None,
            "visible": self.visible is not None,
            "dropout": self.dropout_p > 0,
            "max logit": self.return_max_logit and forward,
            "bias gradient": self.bias_grad and backward,
            "lse gradient": self.return_lse and backward,
        }
        features = frozenset(name for name, given in wanted.items() if given)
        return Request(self.q.device, self.q.dtype, self.q.shape[3], self.v.shape[3], features)


_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? bias, Tensor? visible, Tensor? slopes, Tensor? seed, "
    "Tensor? mask, Tensor? layout, Tensor? kv_layout, str? team, float scale, float? softcap, float dropout_p, "
    "SymInt first_head, bool return_lse, bool return_max_logit, bool bias_grad, str? backend, str switched_off"
)
_BACKWARD_SCHEMA = f"(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {_SCHEMA}) -> ({', '.join(['Tensor'] * 5)})"
_DIFFERENTIABLE, _ON_DEVICE = Arguments._fields.index("visible"), Arguments._fields.index("mask")


_no_mask = cache(Mask)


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


def _scores(call: Arguments, mask: Mask, q_len: int, kv_len: int, backward: bool) -> Scores:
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


def _prepare(call: Arguments, backward: bool) -> tuple[Strategy, Kernel]:
    """Everything that can be refused is refused here, before anything is sent."""
    q, k, v = call[:3]
    if call.backend is not None or call.switched_off:
        dispatch.choose(call.request(), call.backend, call.switched_off)  # backward's refusal must not come late
    backend = dispatch.choose(call.request(forward=not backward, backward=backward), call.backend, call.switched_off)
    mask, layouts = _no_mask() if call.mask is None else decode(Mask, call.mask), _layouts(call)
    q_len, kv_len = (q.shape[1], k.shape[1]) if layouts is None else (layouts[0].seq_len, layouts[1].seq_len)
    geometry.check_batch(mask, len(q))
    geometry.bands(mask, q_len, kv_len)
    kernel = Kernel(backend, _scores(call, mask, q_len, kv_len, backward))
    if layouts is None or call.team is None:
        return Local(plan.local_block(mask, q_len, kv_len)), kernel
    shape = len(q), q.shape[2], k.shape[2], q.shape[3], v.shape[3], q.element_size(), q.device.type
    problem = Problem(mask, layouts[0], layouts[1], *shape, dense_options=bool(kernel.scores.dense))
    return Team.decode(call.team).build(problem, q.device), replace(kernel, backend=backend.beside_transfers())


@contextmanager
def _running(call: Arguments, backward: bool) -> Iterator[tuple[Strategy, Kernel]]:
    with torch.autocast(call.q.device.type, enabled=False):
        strategy, kernel = _prepare(call, backward)
        try:
            yield strategy, kernel
        except BaseException as error:
            # Transfers may be in flight. A retry, say after running out of memory, would pair with them.
            for group in Team.decode(call.team).groups() if call.team and not isinstance(strategy, Local) else ():
                group.abandon(f"an attention call ended midway with {type(error).__name__}")
            raise


@torch.library.custom_op("cpattn::attention", mutates_args=(), schema=f"({_SCHEMA}) -> (Tensor, Tensor, Tensor)")
def forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`out` `[batch, seq, heads, v_dim]`, `lse` `[batch, seq, heads, 1]`, and the largest logits or nothing."""
    call = Arguments(*arguments)
    with _running(call, backward=False) as (strategy, kernel):
        out, lse = strategy.forward(kernel, call.q, call.k, call.v)
        if call.sinks is not None:
            sinks.add_(out, lse, call.sinks)
        if (largest := kernel.scores.max_logit) is None:
            return out, lse, lse.new_empty(0)
        for group in Team.decode(call.team).ready(out.device) if call.team else ():
            largest = group.all_gather(largest).wait()
        return out, lse, largest.amax((0, 1, 3))


@forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = Arguments(*arguments)
    lse = call.q.new_empty(*call.q.shape[:3], 1, dtype=wide(call.q.dtype))
    return call.q.new_empty(*lse.shape[:3], call.v.shape[3]), lse, lse.new_empty(lse.shape[2] * call.return_max_logit)


@torch.library.custom_op("cpattn::attention_backward", mutates_args=(), schema=_BACKWARD_SCHEMA)
def backward(out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of `q`, `k`, `v`, the sinks and the bias. Those that are not wanted are empty."""
    call = Arguments(*arguments)
    with _running(call, backward=True) as (strategy, kernel):
        queries, bias = Queries(call.q, out, lse, dout, dlse), kernel.scores.bias
        grads = strategy.backward(kernel, queries, call.k, call.v)
        dsinks = out.new_empty(0) if call.sinks is None else sinks.gradient(queries, call.sinks)
        return (
            *grads,
            dsinks,
            out.new_empty(0) if bias is None or bias.grad is None else bias.grad.to(bias.values.dtype),
        )


@backward.register_fake
def _(out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    call = Arguments(*arguments)
    inputs = call.q, call.k, call.v, call.sinks, call.bias if call.bias_grad else None
    return tuple(out.new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    # The encodings are constants: kept off the saved tensors, no offloading hook moves them to a GPU.
    ctx.save_for_backward(*output[:2], *inputs[:_ON_DEVICE])
    ctx.constants = inputs[_ON_DEVICE:]
    ctx.mark_non_differentiable(output[2])


def _backward(ctx: Any, dout: Tensor, dlse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    call = Arguments(*tensors, *ctx.constants)
    # Ranks must agree on whether `dlse` travels, so that follows `return_lse` and not what a loss used.
    dq, dk, dv, dsinks, dbias = backward(out, lse, dout, dlse if call.return_lse else None, *call)
    grads = dq, dk, dv, None if call.sinks is None else dsinks, dbias if call.bias_grad else None
    return *grads, *(None for _ in call[_DIFFERENTIABLE:])


forward.register_autograd(_backward, setup_context=_save)
