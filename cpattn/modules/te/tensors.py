"""The formats and packings in which `DotProductAttention` gets its tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ...sequence import jagged
from ...utils import checks

_FORMATS = ("sbhd", "bshd", "thd", "sbhd_2bshd", "bshd_2sbhd")


class Layers(NamedTuple):
    """The tensor arguments of `forward`."""

    query_layer: Any
    key_layer: Any
    value_layer: Any
    qkv_layer: Any
    kv_layer: Any

    def given(self) -> dict[str, Tensor]:
        return {name: x for name, x in zip(_LAYER_NAMES, self, strict=True) if x is not None}


_LAYER_NAMES = Layers._fields


def formats(qkv_format: str) -> tuple[str, str]:
    """The format of the queries, and that of the keys and values."""
    checks.one_of("qkv_format", qkv_format, _FORMATS)
    sides = qkv_format.split("_2")
    return sides[0], sides[-1]


def unwrap_jagged(layers: Layers) -> tuple[Layers, jagged.Sides | None]:
    """If any tensor is jagged: all as packed tokens, and where their sequences lie."""
    if not any(map(jagged.is_jagged, layers)):
        return layers, None
    given = layers.given()
    tokens, sides = jagged.unwrap_all(given)
    return layers._replace(**dict(zip(given, tokens, strict=True))), sides


def _unbind(name: str, buffer: Tensor, count: int, dim: int) -> tuple[Tensor, ...]:
    if dim not in (-3, -2):
        raise ValueError(f"qkv_interleave_dim must be -3 or -2, got {dim!r}")
    if not isinstance(buffer, Tensor) or buffer.ndim < 4 or buffer.shape[dim] != count:
        shape = getattr(buffer, "shape", None)
        raise ValueError(f"{name} must have size {count} at qkv_interleave_dim={dim}, got {shape}")
    return buffer.unbind(dim)


def unpack(layers: Layers, interleave_dim: int) -> tuple[Tensor, ...]:
    """Views of `q`, `k` and `v`, from whichever way they were passed."""
    given = list(layers.given())
    if given == ["query_layer", "key_layer", "value_layer"]:
        return layers.query_layer, layers.key_layer, layers.value_layer
    if given == ["query_layer", "kv_layer"]:
        return layers.query_layer, *_unbind("kv_layer", layers.kv_layer, 2, interleave_dim)
    if given == ["qkv_layer"]:
        return _unbind("qkv_layer", layers.qkv_layer, 3, interleave_dim)
    raise ValueError("pass query_layer, key_layer and value_layer; or query_layer and kv_layer; or qkv_layer")


def batch_first(name: str, x: Tensor, form: str, heads: int, dim: int) -> Tensor:
    checks.instance(name, x, Tensor)
    if x.ndim != len(form) or x.shape[-2:] != (heads, dim):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but should be {form} with {heads} heads of {dim}: the constructor's "
            "num_attention_heads or num_gqa_groups over tp_size, and its kv_channels"
        )
    if form == "thd":
        return x[None]
    return x.transpose(0, 1) if form == "sbhd" else x


def in_format(out: Tensor, form: str) -> Tensor:
    """Undo `batch_first`, and join the heads."""
    if form == "thd":
        out = out.squeeze(0)
    elif form == "sbhd":
        out = out.transpose(0, 1).contiguous()
    return out.flatten(-2)
