"""From the arguments of the public functions to those of their operators: the checks and the defaults."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpattn_kernels.sparse.choice import NAMES

from ..distributed.sharding import Sharding
from ..ops.prepare import checked_dropout, checked_scale, checked_sinks, place, seed_of
from ..sequence.mask import Mask
from ..utils import checks, limits
from ..utils.encoding import encode
from . import attend, loss, pool, select
from .operators import Where

_QUERIES, _KEYS, _VALUES = "batch, seq, heads, dim", "batch, seq, kv_heads, dim", "batch, seq, kv_heads, v_dim"


class Bounds(NamedTuple):
    """An adapter may pass it as the mask. See `Where`."""

    mask: Mask
    documents: Mask


def where(mask: Mask | Bounds | None, sharding: Sharding | None) -> Where:
    mask, documents = mask if isinstance(mask, Bounds) else (mask, None)
    if mask is not None:
        checks.instance("mask", mask, Mask, "Describe it with cpattn.Mask, or with Mask.from_function.")
    encodings = place(mask, sharding, None).encodings
    encoded = None if documents is None else encode(documents)
    return Where(encodings.mask, encoded, encodings.layout, encodings.group_spec, encodings.checksum)


def _check_axes(given: dict[str, tuple[Tensor | None, str]]) -> dict[str, int]:
    """Axes of one name must have one size."""
    sizes = checks.axes({name: each for name, each in given.items() if each[0] is not None})
    if any(size == 0 for axis, size in sizes.items() if axis not in ("batch", "seq", "chosen")):
        raise ValueError(f"heads and their sizes must be at least 1, got {sizes}")
    if "kv_heads" in sizes and sizes["heads"] % sizes["kv_heads"]:
        raise ValueError(f"q has {sizes['heads']} heads, which is no multiple of the {sizes['kv_heads']} heads of k")
    return sizes


def _beside(name: str, x: Any, other: Tensor) -> Any:
    """A tensor of any floating dtype, or `None`."""
    if x is not None:
        checks.local_tensor(name, x)
        if x.dtype not in checks.DTYPES:
            raise TypeError(f"{name} has dtype {x.dtype}; use float64, float32, bfloat16 or float16")
        if x.device != other.device:
            raise ValueError(f"{name} is on {x.device} but the other tensors are on {other.device}")
    return x


def _check_group(group: int, **needs_groups: bool) -> None:
    limits.check("group", checks.integer("group", group, least=1), "tokens in a group")
    for name, is_set in needs_groups.items():
        if checks.flag(name, is_set) and group == 1:
            raise ValueError(f"{name} needs group=, the number of tokens that pool_keys has pooled")


def _check_backend(backend: str | None) -> None:
    if backend is not None:
        checks.one_of("backend", backend, NAMES)


def _check_choices(choices: int, heads: int) -> None:
    if heads % checks.integer("choices", choices, least=1):
        raise ValueError(f"choices={choices} must divide the indexer's {heads} heads")


def _indices(indices: Tensor, q: Tensor, choices: tuple[int, ...]) -> Tensor:
    """With an axis of choices, whose size is one of these."""
    checks.local_tensor("indices", indices)
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices must be int32 or int64 positions, got {indices.dtype}")
    if indices.device != q.device:
        raise ValueError(f"indices is on {indices.device} but q is on {q.device}")
    with_choices = indices[:, :, None] if indices.ndim == 3 else indices
    if with_choices.ndim != 4 or with_choices.shape[:2] != q.shape[:2] or with_choices.shape[2] not in choices:
        counts = " or ".join(map(str, dict.fromkeys(choices)))
        raise ValueError(
            "indices must be [batch, seq, chosen] or [batch, seq, choices, chosen], "
            f"with batch and seq {tuple(q.shape[:2])} and {counts} choices; got {tuple(indices.shape)}"
        )
    return with_choices


def for_select(given: select.Arguments) -> select.Arguments:
    q, k = checks.alike_floats({"q": given.q, "k": given.k}, required=2).values()
    weights = _beside("weights", given.weights, q)
    _check_axes({"q": (q, _QUERIES), "k": (k, "batch, seq, dim"), "weights": (weights, "batch, seq, heads")})
    limits.check("budget", checks.integer("budget", given.budget, least=1), "chosen keys")
    _check_group(given.group, pooled=given.pooled)
    if checks.flag("unfinished", given.unfinished) and not given.pooled:
        raise ValueError("unfinished goes with pooled=True; otherwise local=1 chooses the query's own group")
    if checks.integer("local", given.local, least=0) > given.budget:
        raise ValueError(f"local={given.local} counts in the budget, which is only {given.budget}")
    _check_choices(given.choices, q.shape[2])
    checks.flag("relu", given.relu)
    _check_backend(given.backend)
    return given._replace(q=q.detach(), k=k.detach(), weights=None if weights is None else weights.detach())


def for_pool(given: pool.Arguments) -> pool.Arguments:
    checks.local_tensor("x", given.x)
    x = _beside("x", given.x, given.x)
    gates, bias = _beside("gates", given.gates, x), _beside("bias", given.bias, x)
    _check_group(given.group)
    if x.is_nested or x.ndim < 3:
        raise ValueError("x must be a dense tensor of [batch, seq, ..., dim]")
    if gates is not None and (gates.shape, gates.dtype) != (x.shape, x.dtype):
        raise ValueError(
            f"gates must be like x, {x.dtype} of {tuple(x.shape)}; got {gates.dtype} of {tuple(gates.shape)}"
        )
    if bias is not None and bias.shape != (given.group, *x.shape[2:]):
        raise ValueError(f"bias must be [group, ..., dim], here {(given.group, *x.shape[2:])}; got {tuple(bias.shape)}")
    if checks.flag("overlap", given.overlap) and x.shape[-1] % 2:
        raise ValueError(f"overlap cuts the channels in two halves, but x has {x.shape[-1]}")
    return given


def for_attend(given: Any, sharding: Sharding | None) -> attend.Arguments:
    """`given` has the fields of the result, with the values of `sparse_attention`'s arguments."""
    names = {"q": _QUERIES, "k": _KEYS, "v": _VALUES, "pooled_k": _KEYS, "pooled_v": _VALUES}
    tensors = checks.alike_floats({name: getattr(given, name) for name in names}, required=2)
    sizes, q = _check_axes({name: (x, names[name]) for name, x in tensors.items()}), tensors["q"]
    if (given.pooled_v is not None) != (given.pooled_k is not None and given.v is not None):
        raise ValueError("pass pooled_v if you pass both pooled_k and v, and only then")
    if given.v_dim is not None and (given.v is not None or checks.integer("v_dim", given.v_dim, 1) > sizes["dim"]):
        raise ValueError(f"v_dim goes with v=None, and is at most the keys' {sizes['dim']}; got {given.v_dim}")
    _check_group(given.group, pooled_k=given.pooled_k is not None)
    if given.indices is None and given.pooled_k is None:
        raise ValueError("indices=None chooses every pooled key, so it needs pooled_k; for all tokens use attention")
    if given.window is not None:
        checks.instance("window", given.window, Mask, "The last 128 tokens are Mask(window=(127, 0)).")
    _check_backend(given.backend)
    dropout_p = checked_dropout(given.dropout_p)
    return given._replace(
        **tensors,
        sinks=checked_sinks(given.sinks, q),
        indices=None if given.indices is None else _indices(given.indices, q, (1, sizes["kv_heads"])),
        seed=seed_of(given.seed, q, place(None, sharding, None)) if dropout_p else None,
        window=None if given.window is None else encode(given.window),
        v_dim=sizes.get("v_dim", given.v_dim or sizes["dim"]),
        scale=checked_scale(given.scale, q),
        dropout_p=dropout_p,
    )


def for_loss(given: Any) -> loss.Arguments:
    """As `for_attend`."""
    index_q, index_k = checks.alike_floats({"index_q": given.index_q, "index_k": given.index_k}, required=2).values()
    q, k = checks.alike_floats({"q": given.q, "k": given.k}, required=2).values()
    axes = {
        "index_q": (index_q, "batch, seq, index heads, index dim"),
        "index_k": (index_k, "batch, seq, index dim"),
        "weights": (_beside("weights", given.weights, index_q), "batch, seq, index heads"),
        "q": (_beside("q", q, index_q), _QUERIES),
        "k": (k, _KEYS),
    }
    sizes = _check_axes(axes)
    _check_group(given.group, pooled=given.pooled)
    if checks.flag("k_pooled", given.k_pooled) and not given.pooled:
        raise ValueError("k_pooled goes with pooled=True, since the indexer must score the keys that attention has")
    _check_choices(given.choices, sizes["index heads"])
    if given.choices not in (1, sizes["kv_heads"]):
        raise ValueError(f"choices must be 1 or the {sizes['kv_heads']} heads of k, got {given.choices}")
    checks.flag("relu", given.relu)
    _check_backend(given.backend)
    indices = None if given.indices is None else _indices(given.indices, q, (given.choices,))
    scale = checked_scale(given.scale, q)
    return given._replace(index_q=index_q, index_k=index_k, q=q.detach(), k=k.detach(), indices=indices, scale=scale)
