"""One call of attention, as the plain values that its operators take. Their schema follows from these records."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from cpattn_kernels.runtime.caches import cached

from ..distributed import agreement
from ..sequence.layout import Layout, runs_of
from ..sequence.mask import Mask
from ..utils.encoding import decode


class Inputs(NamedTuple):
    """The tensors on the device, with the axes that `cpattn_kernels` uses."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    bias: Tensor | None
    up: Tensor | None  # with this `UpProjection.weight`, `k` and `v` are the two parts of a latent's rows
    visible: Tensor | None
    slopes: Tensor | None
    seed: Tensor | None
    amax: Tensor | None  # `[4]`: FP8's delayed amax of q, k, v and out

    def expanded_v_shape(self) -> torch.Size:
        """That of `v`, or of the values that a latent stands for."""
        if self.up is None:
            return self.v.shape
        heads, width, latent_dim = self.up.shape
        rotary_dim = self.k.shape[3] + self.v.shape[3] - latent_dim
        return torch.Size([*self.v.shape[:2], heads, width - (self.q.shape[3] - rotary_dim)])


class Encodings(NamedTuple):
    """The mask and the shardings, in forms that an operator can take."""

    mask: Tensor | None
    layout: Tensor | None = None
    kv_layout: Tensor | None = None
    group_spec: str | None = None
    checksum: Tensor | None = None  # of what the sharding has sharded
    kv_checksum: Tensor | None = None  # only where the keys have a sharding of their own

    def without_checksums(self) -> Encodings:
        return self._replace(checksum=None, kv_checksum=None)


class Options(NamedTuple):
    scale: float
    softcap: float | None
    dropout_p: float
    first_head: int
    return_lse: bool
    return_max_logit: bool
    bias_grad: bool
    up_grad: bool
    fp8: str | None  # the format
    margin: int
    fp8_backward: bool
    deterministic: bool  # even without torch.use_deterministic_algorithms
    backend: str | None
    switched_off: str  # the names of backends, with spaces between


class Call(NamedTuple):
    inputs: Inputs
    encodings: Encodings
    options: Options

    def flatten(self) -> tuple[Any, ...]:
        """The arguments of `SCHEMA`."""
        return *self.inputs, *self.encodings, *self.options

    @staticmethod
    def unflatten(arguments: Sequence[Any]) -> Call:
        return Call(
            Inputs(*arguments[:_FIRST_ENCODING]),
            Encodings(*arguments[_FIRST_ENCODING:_FIRST_OPTION]),
            Options(*arguments[_FIRST_OPTION:]),
        )

    def with_inputs(self, **changes: Any) -> Call:
        return Call(self.inputs._replace(**changes), self.encodings, self.options)

    def decoded_mask(self) -> Mask:
        encoded = self.encodings.mask
        return _full_mask() if encoded is None else decode(Mask, encoded)

    def shared_fields(self, layout: Layout, kv_layout: Layout) -> agreement.Fields:
        """What all ranks must have in common. Seeds, weights and backends may differ without harm to the call."""
        inputs, options = self.inputs, self.options

        def form(x: Tensor | None) -> str | None:
            return None if x is None else f"{x.dtype} for {len(x)} batch rows and {x.shape[2]} heads"

        def per_pair_form(x: Tensor | None) -> str | None:
            if x is None:
                return None
            broadcasts = x.shape[1] == 1 and 1 not in runs_of(layout).counts
            return f"{form(x)}, with {x.shape[3]} keys" + (" and one row for all queries" if broadcasts else "")

        return {
            "the sequence length (seq_len of queries, keys)": [layout.seq_len, kv_layout.seq_len],
            **agreement.mask_fields(self.decoded_mask()),
            "the layout": [agreement.layout_field(each) for each in dict.fromkeys([layout, kv_layout])],
            "dtype": str(inputs.q.dtype),
            "the batch size": len(inputs.q),
            "heads": inputs.q.shape[2],
            "kv_heads": inputs.k.shape[2],
            "the head dim of q and v": (inputs.q.shape[3], inputs.v.shape[3]),
            "the shape of up_proj": None if inputs.up is None else tuple(inputs.up.shape),
            "sinks": inputs.sinks is not None,
            "alibi_slopes": form(inputs.slopes),
            "bias": per_pair_form(inputs.bias),
            "whether bias needs a gradient": options.bias_grad,
            "visible": per_pair_form(inputs.visible),
            "whether FP8 has a history": inputs.amax is not None,
            **{name: value for name, value in options._asdict().items() if name not in _OPTIONS_LEFT_OUT},
        }


_OPTIONS_LEFT_OUT = ("bias_grad", "up_grad", "deterministic", "backend", "switched_off")
_FIRST_ENCODING = len(Inputs._fields)
_FIRST_OPTION = _FIRST_ENCODING + len(Encodings._fields)
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    bool | None: "bool?",
    int: "SymInt",
    list[int] | None: "SymInt[]?",
    float: "float",
    float | None: "float?",
    str: "str",
    str | None: "str?",
}


@cached(1)
def _full_mask() -> Mask:
    return Mask()


def schema_of(*records: type) -> str:
    """The fields of these records, as the arguments of a `torch.library` schema."""
    fields = (field for record in records for field in get_type_hints(record).items())
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in fields)


SCHEMA = schema_of(Inputs, Encodings, Options)
