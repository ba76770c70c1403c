"""How PyTorch sees the recurrent layers: as one `torch.library` operator each for forward and backward.

As for attention, mask and layout enter as tensors of their content, so `torch.compile` compiles once for any packing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed import agreement, comm
from ..distributed.group_spec import INPUT_ERRORS, GroupSpec
from ..distributed.routing import Place
from ..sequence import geometry
from ..sequence.layout import Layout, runs_of
from ..sequence.mask import Mask, arrays_of, has_tree, leaves, tree_of
from ..utils import torch_state
from ..utils.encoding import decode
from ..utils.registration import host_operator
from .layers import Layer, Run

_SCHEMA = (
    "str name, Tensor[] per_token, Tensor[] weights, bool flag, float scale, str? backend, "
    "Tensor? mask, Tensor? layout, str? group_spec, Tensor? checksum"
)


class Where(NamedTuple):
    """The operators' arguments after those of `Layer`."""

    mask: Tensor | None
    layout: Tensor | None
    group_spec: str | None
    checksum: Tensor | None


def _split(arguments: Sequence[Any]) -> tuple[Layer, Where]:
    count = len(Layer._fields)
    return Layer(*arguments[:count]), Where(*arguments[count:])


def _check(layer: Layer, mask: Mask, layout: Layout, rank: int) -> None:
    batch, rows = layer.per_token[0].shape[:2]
    if rows != runs_of(layout).counts[rank]:
        held = runs_of(layout).counts[rank]
        raise ValueError(f"{layer.name} got {rows} tokens, but this rank's part has {held}; pass sharding.shard(x, 1)")
    if has_tree(mask) and tree_of(mask) is None:
        raise ValueError(
            f"{layer.name} follows the paths of a plain Mask.tree, but not of a combined mask; pass the tree"
        )
    if any(
        arrays_of(each).cu_seqlens_kv is not None or arrays_of(each).documents_kv is not None for each in leaves(mask)
    ):
        raise ValueError(f"{layer.name} runs over one sequence, but the mask's keys have documents of their own")
    geometry.check_batch(mask, batch)


def _fields(layer: Layer, mask: Mask, layout: Layout, number: Tensor | None) -> agreement.Fields:
    return {
        agreement.FORWARD_CALL: None if number is None else int(number),
        "seq_len": layout.seq_len,
        "the layout": agreement.layout_field(layout),
        **agreement.mask_fields(mask),
        "the shapes": [(len(x), *x.shape[2:]) for x in layer.per_token] + [x.shape for x in layer.weights],
        "the dtypes": [str(x.dtype) for x in layer.per_token],
        "the options": (layer.flag, layer.scale),
    }


@contextmanager
def running(layer: Layer, where: Where, number: Tensor | None) -> Iterator[tuple[Run, list[comm.Group]]]:
    """`number` is forward's, in backward."""
    x = layer.per_token[0]
    mask = Mask() if where.mask is None else decode(Mask, where.mask)
    layout = Layout.contiguous(x.shape[1], 1) if where.layout is None else decode(Layout, where.layout)
    group_spec = GroupSpec.decode(where.group_spec) if where.group_spec is not None and layout.ranks > 1 else None
    with torch_state.with_autograd(), torch_state.without_tf32(), torch.autocast(x.device.type, enabled=False):
        if group_spec is None:
            _check(layer, mask, layout, 0)
            yield Run(layer, mask, layout, Place((), 0, x.device)), []
            return
        try:
            _check(layer, mask, layout, group_spec.rank())
            run = Run(layer, mask, layout, group_spec.place_of(x.device))
        except INPUT_ERRORS as error:
            group_spec.note_refusal(error)
            raise
        operation = layer.name if number is None else f"{layer.name}'s backward"
        checksums = [] if where.checksum is None else [where.checksum]
        with group_spec.calling(x.device, operation, lambda: _fields(layer, mask, layout, number), checksums) as groups:
            yield run, groups


def _apart_from(x: Tensor, given: Sequence[Tensor]) -> Tensor:
    """An operator may not return one of its inputs, as a rank without tokens would."""
    return x.clone() if any(x.untyped_storage() is each.untyped_storage() for each in given) else x


@host_operator("recurrent", schema=f"({_SCHEMA}) -> (Tensor, Tensor)")
def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The result, and which of its group's calls this was."""
    layer, where = _split(arguments)
    with running(layer, where, None) as (run, groups):
        number = torch.tensor([comm.calls_on(groups).opened if groups else 0], device="cpu")
        return _apart_from(run.forward(groups), layer.per_token), number


@forward.register_fake
def _(name: str, per_token: list[Tensor], *others: Any) -> tuple[Tensor, Tensor]:
    x = per_token[0]
    return x.new_empty(x.shape), x.new_empty(1, dtype=torch.int64, device="cpu")


@host_operator("recurrent_backward", schema=f"(Tensor dout, Tensor number, {_SCHEMA}) -> Tensor[]")
def backward(dout: Tensor, number: Tensor, *arguments: Any) -> list[Tensor]:
    with running(*_split(arguments), number) as (run, groups):
        return [_apart_from(grad, [dout]) for grad in run.backward(groups, dout)]


@backward.register_fake
def _(dout: Tensor, number: Tensor, name: str, per_token: list[Tensor], weights: list[Tensor], *others: Any) -> Any:
    return [x.new_empty(x.shape) for x in (*per_token, *weights)]


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    layer, where = _split(inputs)
    ctx.save_for_backward(*layer.per_token, *layer.weights)
    # Kept off the saved tensors, these are neither moved by an offloading hook nor replaced by a recomputation.
    ctx.layer, ctx.count = layer._replace(per_token=[], weights=[]), len(layer.per_token)
    ctx.where, ctx.number = where._replace(checksum=None), output[1]


def _differentiate(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Any, ...]:
    saved, count = list(ctx.saved_tensors), ctx.count
    grads = backward(dout, ctx.number, *ctx.layer._replace(per_token=saved[:count], weights=saved[count:]), *ctx.where)
    return None, grads[:count], grads[count:], *[None] * (len(Layer._fields) - 3 + len(Where._fields))


forward.register_autograd(_differentiate, setup_context=_set_up)
