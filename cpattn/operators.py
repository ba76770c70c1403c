"""Attention's forward and backward as one `torch.library` operator each, with planning and transfers inside.

Mask and layouts enter as CPU tensors of their content and the ranks by their groups' names. So
`torch.compile` compiles once for any packing, and selective checkpointing can keep the result.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cpattn_kernels import dispatch
from cpattn_kernels.kernel import Kernel, Queries, Request
from cpattn_kernels.merge import wide
from cpattn_kernels.scores import Scores

from . import plan
from .encoding import decode
from .layout import Layout
from .mask import Mask, bands
from .strategies.base import Local, Strategy
from .strategies.build import Problem
from .team import Team


def _prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    layout: Tensor | None,
    kv_layout: Tensor | None,
    team: str | None,
    scale: float,
    return_lse: bool,
    backend: str | None,
) -> tuple[Strategy, Kernel]:
    """Everything that can be refused is refused here, before anything is sent."""
    features = frozenset(["lse"] if return_lse else [])
    chosen = dispatch.choose(Request(q.device, q.dtype, q.shape[3], v.shape[3], features), backend)
    the_mask = Mask() if mask is None else decode(Mask, mask)
    if team is not None and layout is not None and kv_layout is not None:
        ranks, layouts = Team.decode(team), (decode(Layout, layout), decode(Layout, kv_layout))
        for name, x, each in zip("qk", (q, k), layouts, strict=True):
            if x.shape[1] != (held := each._counts[ranks.rank()]):
                raise ValueError(
                    f"{name} has {x.shape[1]} tokens, but its sharding gives this rank {held} of {each.seq_len}. "
                    "Pass [batch, seq, heads, dim] or [tokens, heads, dim] tensors cut by sharding.shard"
                    + (", and kv_sharding if the keys have a length of their own." if name == "k" else ".")
                )
        if layouts[0].ranks > 1:
            bands(the_mask, layouts[0].seq_len, layouts[1].seq_len)
            shape = len(q), q.shape[2], k.shape[2], q.shape[3], v.shape[3], q.element_size(), q.device.type
            strategy = ranks.build(Problem(the_mask, layouts[0], layouts[1], *shape), q.device)
            return strategy, Kernel(chosen.beside_transfers(), Scores(scale))
    return Local(plan.local_block(the_mask, q.shape[1], k.shape[1])), Kernel(chosen, Scores(scale))


@torch.library.custom_op("cpattn::attention", mutates_args=())
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    layout: Tensor | None,
    kv_layout: Tensor | None,
    team: str | None,
    scale: float,
    return_lse: bool,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    """`out` `[batch, seq, heads, v_dim]` and `lse` `[batch, seq, heads, 1]`."""
    with torch.autocast(q.device.type, enabled=False):
        strategy, kernel = _prepare(q, k, v, mask, layout, kv_layout, team, scale, return_lse, backend)
        return strategy.forward(kernel, q, k, v)


@forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(*q.shape[:3], 1, dtype=wide(q.dtype))


@torch.library.custom_op("cpattn::attention_backward", mutates_args=())
def backward(
    dout: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    layout: Tensor | None,
    kv_layout: Tensor | None,
    team: str | None,
    scale: float,
    return_lse: bool,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    with torch.autocast(q.device.type, enabled=False):
        strategy, kernel = _prepare(q, k, v, mask, layout, kv_layout, team, scale, return_lse, backend)
        return strategy.backward(kernel, Queries(q, out, lse, dout, dlse), k, v)


@backward.register_fake
def _(dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Any:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    # The encodings are constants: kept off the saved tensors, no offloading hook moves them to a GPU.
    ctx.save_for_backward(*output, *inputs[:3])
    ctx.constants = inputs[3:]


def _backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
    # Ranks must agree on whether `dlse` travels, so that follows `return_lse` and not what a loss used.
    return_lse = ctx.constants[-2]
    grads = backward(dout, dlse if return_lse else None, *ctx.saved_tensors, *ctx.constants)
    return *grads, *(None for _ in ctx.constants)


forward.register_autograd(_backward, setup_context=_save)
