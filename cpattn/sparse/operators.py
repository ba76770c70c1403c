"""How PyTorch sees the functions of sparse attention: as one `torch.library` operator each way.

As for attention, masks and the layout enter as tensors of their content, so `torch.compile` compiles once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from cpattn_kernels.accumulators import as_own_tensor
from cpattn_kernels.runtime import uploads

from ..distributed import agreement, comm
from ..distributed.group_spec import INPUT_ERRORS, GroupSpec
from ..distributed.routing import Place
from ..ops.call import schema_of
from ..sequence.layout import Layout, runs_of
from ..sequence.mask import Mask
from ..utils import checks, torch_state
from ..utils.encoding import decode
from ..utils.registration import host_operator
from .fetch import Site
from .groups import Groups, groups_of

_NOT_PER_TOKEN = ("sinks", "bias", "seed")


class Where(NamedTuple):
    """The last arguments of every operator."""

    mask: Tensor | None
    documents: Tensor | None  # a mask whose keys the groups count, and that bounds a window; by default `mask`
    layout: Tensor | None
    group_spec: str | None
    checksum: Tensor | None


class Setting(NamedTuple):
    """A `Where`, decoded."""

    mask: Mask
    documents: Mask
    site: Site
    is_backward: bool

    def groups(self, size: int) -> Groups:
        return groups_of(self.documents, self.site.length, self.site.batch, size)

    @property
    def must_repeat_itself(self) -> bool:
        return self.is_backward and torch.are_deterministic_algorithms_enabled()


class Function:
    """One rank's part of a call. Making it plans, and refuses what must be refused before anything is sent."""

    name: ClassVar[str]
    arguments: ClassVar[Any]  # a `NamedTuple`. Its first field is `[batch, tokens, ...]`.
    differentiable: ClassVar[int] = 0  # so many of its first fields

    def __init__(self, given: Any, setting: Setting) -> None:
        raise NotImplementedError

    @staticmethod
    def empty_results(given: Any) -> list[Tensor]:
        """The result, and then whatever backward needs."""
        raise NotImplementedError

    def forward(self, groups: Sequence[comm.Group]) -> Sequence[Tensor]:
        raise NotImplementedError

    def backward(self, groups: Sequence[comm.Group], results: list[Tensor], dout: Tensor) -> Sequence[Tensor | None]:
        raise NotImplementedError


def _fields(given: Any, where: Where, setting: Setting, number: Tensor | None) -> agreement.Fields:
    def form(name: str, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if name == "window":
            return agreement.mask_fields(decode(Mask, x))
        return f"{x.dtype} of {list(x.shape if name in _NOT_PER_TOKEN else (len(x), ..., *x.shape[2:]))}"

    return {
        agreement.FORWARD_CALL: None if number is None else int(number),
        "seq_len": setting.site.length,
        "the layout": agreement.layout_field(setting.site.layout),
        **agreement.mask_fields(setting.mask),
        "the documents": None if where.documents is None else agreement.mask_fields(setting.documents),
        **{name: form(name, x) for name, x in given._asdict().items() if name != "backend"},
    }


def _group_spec(where: Where) -> GroupSpec | None:
    if where.group_spec is None or where.layout is None or decode(Layout, where.layout).ranks == 1:
        return None
    return GroupSpec.decode(where.group_spec)


def setting_of(x: Tensor, where: Where, is_backward: bool = False) -> Setting:
    """`x` is `[batch, tokens, ...]`."""
    mask = Mask() if where.mask is None else decode(Mask, where.mask)
    documents = mask if where.documents is None else decode(Mask, where.documents)
    layout = Layout.contiguous(x.shape[1], 1) if where.layout is None else decode(Layout, where.layout)
    group_spec = _group_spec(where)
    place = Place((), 0, x.device) if group_spec is None else group_spec.place_of(x.device)
    return Setting(mask, documents, Site(layout, len(x), place), is_backward)


@contextmanager
def opened(
    kind: type[Function], given: Any, where: Where, number: Tensor | None = None
) -> Iterator[tuple[Any, list[comm.Group]]]:
    """`number` is forward's, in backward."""
    tokens, device, group_spec = given[0].shape[1], given[0].device, _group_spec(where)
    uploads.keep_if_capturing(device)
    with torch_state.without_tf32(), torch.autocast(device.type, enabled=False):
        try:
            setting = setting_of(given[0], where, is_backward=number is not None)
            if tokens != (held := runs_of(setting.site.layout).counts[setting.site.place.rank]):
                raise ValueError(
                    f"{kind.name} got {tokens} tokens, but this rank has {held}; pass sharding.shard(x, 1)"
                )
            function = kind(given, setting)
        except INPUT_ERRORS as error:
            if group_spec is not None:
                group_spec.note_refusal(error)
            raise
        if group_spec is None:
            yield function, []
            return
        operation = kind.name if number is None else f"{kind.name}'s backward"
        checksums = [] if where.checksum is None else [where.checksum]
        with group_spec.calling(device, operation, lambda: _fields(given, where, setting, number), checksums) as groups:
            yield function, groups


def register(kind: type[Function]) -> Callable[[Any, Where], Tensor]:
    """Makes `cpattn::<name>` and its backward. The function that it returns calls them."""
    schema, count = schema_of(kind.arguments, Where), len(kind.arguments._fields)

    def split(flat: Sequence[Any]) -> tuple[Any, Where]:
        return kind.arguments(*flat[:count]), Where(*flat[count:])

    @host_operator(kind.name, schema=f"({schema}) -> Tensor[]")
    def forward(*flat: Any) -> list[Tensor]:
        """The results, and which of its group's calls this was."""
        with opened(kind, *split(flat)) as (function, groups):
            number = torch.tensor([comm.calls_on(groups).opened if groups else 0], device="cpu")
            return [*function.forward(groups), number]

    @forward.register_fake
    def _(*flat: Any) -> list[Tensor]:
        return [*kind.empty_results(split(flat)[0]), flat[0].new_empty(1, dtype=torch.int64, device="cpu")]

    def call(given: Any, where: Where) -> Tensor:
        checks.plain_autograd(kind.name, given[: kind.differentiable])
        return forward(*given, *where)[0]

    if not kind.differentiable:
        return call

    @host_operator(
        f"{kind.name}_backward", schema=f"(Tensor[] results, Tensor dout, Tensor number, {schema}) -> Tensor[]"
    )
    def backward(results: list[Tensor], dout: Tensor, number: Tensor, *flat: Any) -> list[Tensor]:
        with opened(kind, *split(flat), number) as (function, groups):
            grads = function.backward(groups, results, dout)
        wanted = [grad for grad, x in zip(grads, flat, strict=False) if x is not None]
        return [as_own_tensor(grad) if grad.numel() else grad.clone() for grad in wanted]  # no two may share memory

    @backward.register_fake
    def _(results: list[Tensor], dout: Tensor, number: Tensor, *flat: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in flat[: kind.differentiable] if x is not None]

    def set_up(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        given, where = split(inputs)
        # The encodings are kept off the saved tensors, so that no hook moves them and no recomputation replaces them.
        tensors = {name: x for name, x in given._asdict().items() if isinstance(x, Tensor) and name != "window"}
        needed = output[:-1] if len(output) > 2 else []  # a lone result may be changed in place
        ctx.save_for_backward(*tensors.values(), *needed)
        ctx.names, ctx.given = list(tensors), given._replace(**dict.fromkeys(tensors))
        ctx.where, ctx.number = where._replace(checksum=None), output[-1]

    def differentiate(ctx: Any, douts: list[Tensor]) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        given = ctx.given._replace(**dict(zip(ctx.names, saved, strict=False)))
        grads = iter(backward(saved[len(ctx.names) :], douts[0], ctx.number, *given, *ctx.where))
        wanted = [None if x is None else next(grads) for x in given[: kind.differentiable]]
        return *wanted, *[None] * (count + len(Where._fields) - len(wanted))

    forward.register_autograd(differentiate, setup_context=set_up)
    return call
