"""From the arguments of `attention` to those of its operator: the checks, the defaults and the axes.

Everything here can be traced by `torch.compile`. Checks that depend on the packing are in the operator.
"""

from __future__ import annotations

import math
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from cpattn_kernels.merge import accum_dtype

from .. import fp8
from ..distributed.sharding import Sharding, state_of, whole_batch
from ..sequence import jagged
from ..sequence.mask import Mask
from ..utils import checks
from ..utils.encoding import encode
from ..utils.torch_state import untraced
from .call import Call, Encodings, Inputs, Options

_FORMS = "q, k and v must all be [batch, seq, heads, dim] or all be [tokens, heads, dim]"


class Placement(NamedTuple):
    """A mask and the shardings, as far as the operator and its checks need them."""

    encodings: Encodings
    first_rank: int = 0
    some_rank_has_one_token: bool = False


def place(mask: Mask | None, sharding: Sharding | None, kv_sharding: Sharding | None) -> Placement:
    if mask is not None:
        checks.instance("mask", mask, Mask, "Describe it with cpattn.Mask, or pass a boolean tensor as visible=.")
    encoded_mask = None if mask is None else encode(mask)
    if sharding is None:
        if kv_sharding is not None:
            raise ValueError("kv_sharding needs sharding too, for the queries")
        return Placement(Encodings(encoded_mask))
    kv_sharding = sharding if kv_sharding is None else kv_sharding
    checks.instance("sharding", sharding, Sharding, "Make one with cp.sharding(seq_len).")
    checks.instance("kv_sharding", kv_sharding, Sharding, "Make one with cp.sharding(kv_len).")
    state = state_of(sharding)
    if state_of(kv_sharding).group_spec.encoded != state.group_spec.encoded:
        raise ValueError("sharding and kv_sharding must come from the same ContextParallel")
    encodings = Encodings(
        mask=encoded_mask,
        layout=encode(sharding.layout),
        kv_layout=encode(kv_sharding.layout),
        group_spec=state.group_spec.encoded,
        checksum=state.checksum,
        kv_checksum=None if kv_sharding is sharding else state_of(kv_sharding).checksum,
    )
    return Placement(encodings, state.group_spec.first_rank, state.some_rank_has_one_token)


@untraced
def jagged_mask(
    mask: Mask | None, sides: jagged.Sides, sharding: Sharding | None, kv_sharding: Sharding | None
) -> Mask:
    """`mask` with the sequences of the whole jagged batch as its documents."""
    place(mask, sharding, kv_sharding)  # for its checks
    queries, keys = sides
    if sharding is not None:
        queries = whole_batch(sharding, "q", queries)
        keys = whole_batch(kv_sharding or sharding, "k", keys)
    return jagged.as_documents(mask, queries, keys)


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    placement: Placement,
    *,
    scale: float | None = None,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
    visible: Tensor | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    backend: str | None = None,
    has_history: bool = False,
    first_head: int = 0,
    switched_off: str = "",
    deterministic: bool = False,
    fp8_backward: bool = True,
    up: Tensor | None = None,
) -> Call:
    """`has_history` says that the caller supplies `amax` under delayed scaling.

    With `up`, the tensors are those of `latent.as_inputs`, which has checked them.
    """
    if up is None:
        q, k, v = _check_tensors(q, k, v)
    if q.ndim == 3:
        q, k, v = q[None], k[None], v[None]
    scale, dropout_p, sinks = checked_scale(scale, q), checked_dropout(dropout_p), checked_sinks(sinks, q)
    if softcap is not None:
        _check_softcap(softcap, q.dtype)
    recipe = fp8.current_recipe()
    if recipe is not None and q.dtype == torch.float64:
        raise TypeError("fp8_autocast takes float32, bfloat16 or float16 tensors, not float64")
    if isinstance(recipe, fp8.DelayedScaling) and not has_history:
        raise ValueError(
            "DelayedScaling needs a history, which only DotProductAttention keeps; use that or Float8CurrentScaling"
        )
    inputs = Inputs(
        q=q,
        k=k,
        v=v,
        sinks=sinks,
        bias=None if bias is None else _dense("bias", bias, q, placement),
        up=up,
        visible=None if visible is None else _dense("visible", visible, q, placement, boolean=True),
        slopes=None if alibi_slopes is None else _slopes(alibi_slopes, q),
        seed=seed_of(seed, q, placement) if dropout_p else None,
        amax=None,
    )
    options = Options(
        scale=scale,
        softcap=None if softcap is None else float(softcap),
        dropout_p=dropout_p,
        first_head=first_head,
        return_lse=checks.flag("return_lse", return_lse),
        return_max_logit=checks.flag("return_max_logit", return_max_logit),
        bias_grad=bias is not None and bias.requires_grad and torch.is_grad_enabled(),
        up_grad=up is not None and up.requires_grad and torch.is_grad_enabled(),
        fp8=None if recipe is None else recipe.fp8_format,
        margin=recipe.margin if isinstance(recipe, fp8.DelayedScaling) else 0,
        fp8_backward=recipe is not None and fp8_backward,
        deterministic=deterministic,
        backend=backend,
        switched_off=switched_off,
    )
    return Call(inputs, placement.encodings, options)


def checked_scale(scale: float | None, q: Tensor) -> float:
    """Kernels hold it and the softcap in the dtype of the scores, some of them times `log2(e)`."""
    if scale is None:
        return q.shape[3] ** -0.5
    if not isinstance(scale, Real) or not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be a finite number, got {scale!r}")
    held_as = accum_dtype(q.dtype)
    if abs(scale) > torch.finfo(held_as).max / 2:
        raise ValueError(f"scale={scale} overflows {held_as}, the dtype of the scores; it is usually dim ** -0.5")
    return float(scale)


def _check_softcap(softcap: float, dtype: torch.dtype) -> None:
    if not isinstance(softcap, Real) or not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be a positive number, or None for no cap; got {softcap!r}")
    held_as = accum_dtype(dtype)
    if not torch.finfo(held_as).tiny <= softcap <= torch.finfo(held_as).max / 2:
        raise ValueError(
            f"softcap={softcap} is outside the range of {held_as}, the dtype of the scores; None is no cap"
        )


def checked_dropout(dropout_p: float) -> float:
    if not isinstance(dropout_p, (float, Real)) or not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {dropout_p!r}")
    return float(dropout_p)


def checked_sinks(sinks: Tensor | None, q: Tensor) -> Tensor | None:
    if sinks is not None and _on_device("sinks", sinks, q).shape != q.shape[2:3]:
        raise ValueError(f"sinks must be [heads], here ({q.shape[2]},); got {tuple(sinks.shape)}")
    return sinks


def _on_device(name: str, x: Tensor, q: Tensor, boolean: bool = False) -> Tensor:
    checks.local_tensor(name, x)
    if x.dtype not in ((torch.bool,) if boolean else checks.DTYPES):
        raise TypeError(f"{name} has dtype {x.dtype}; a boolean mask goes to visible=, and numbers must be floats")
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device} but q is on {q.device}; move them to one device")
    return x


def _slopes(slopes: Tensor, q: Tensor) -> Tensor:
    batch, _, heads, _ = q.shape
    if _on_device("alibi_slopes", slopes, q).shape not in ((heads,), (1, heads), (batch, heads)):
        raise ValueError(f"alibi_slopes must be [{heads}] or [{batch}, {heads}], got {tuple(slopes.shape)}")
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes get no gradient; detach them, or pass the penalty as bias")
    return slopes.reshape(-1, 1, heads, 1)


def _dense(name: str, x: Tensor, q: Tensor, placement: Placement, boolean: bool = False) -> Tensor:
    """An option with a value per query and key, with the axes of `q`."""
    _on_device(name, x, q, boolean)
    batch, rows, heads, _ = q.shape
    shape = (1,) * (4 - x.ndim) + tuple(x.shape)
    if x.ndim > 4 or any(size not in (1, whole) for size, whole in zip(shape, (batch, heads, rows), strict=False)):
        raise ValueError(
            f"{name} must broadcast to [batch, heads, this rank's queries, all keys], here "
            f"[{batch}, {heads}, {rows}, keys]; got {tuple(x.shape)}"
        )
    x = x.reshape(shape).transpose(1, 2)
    # On a rank with one query, a single row could be its own or a broadcast one; all ranks must mean the same.
    return x.expand(-1, rows, -1, -1) if placement.some_rank_has_one_token else x


def seed_of(seed: int | Tensor | None, q: Tensor, placement: Placement) -> Tensor:
    if seed is None:
        # Groups whose generators agree, as under tensor parallelism, must not drop alike.
        return torch.randint(2**62, (), device=q.device) + placement.first_rank
    if isinstance(seed, Tensor):
        if seed.dtype != torch.int64 or seed.numel() != 1:
            raise TypeError(f"seed must be an integer or one int64, got {seed.dtype} of shape {tuple(seed.shape)}")
        return seed.reshape(()).to(q.device, non_blocking=not q.is_cpu, copy=True)
    wrapped = (checks.integer("seed", seed, least=-(2**63)) + 2**63) % 2**64 - 2**63
    return torch.full((), wrapped, dtype=torch.int64, device=q.device)


def _shape(name: str, x: Tensor) -> tuple[int, ...]:
    """That of `q`, `k` or `v`, after the checks that need no other tensor."""
    checks.local_tensor(name, x)
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, or a nested one made with layout=torch.jagged")
    shape = tuple(x.shape)
    if len(shape) not in (3, 4):
        raise ValueError(f"{name} has shape {shape}; {_FORMS}")
    if x.dtype not in checks.DTYPES:
        raise TypeError(f"{name} has dtype {x.dtype}; use float64, float32, bfloat16 or float16")
    if shape[-2] == 0 or shape[-1] == 0:
        raise ValueError(f"{name} has shape {shape}; heads and dim must be at least 1")
    return shape


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Refuse tensors that do not fit together. Under autocast, cast them as PyTorch's attention does."""
    q_shape, k_shape, v_shape = _shape("q", q), _shape("k", k), _shape("v", v)
    device = q.device
    for name, x, shape in (("k", k, k_shape), ("v", v, v_shape)):
        if len(shape) != len(q_shape):
            raise ValueError(f"{name} has shape {shape}; {_FORMS}")
        if x.device != device:
            raise ValueError(f"{name} is on {x.device} but q is on {device}; move them to one device")
    if not q.is_meta and torch.is_autocast_enabled(device.type):
        low = torch.get_autocast_dtype(device.type)
        q, k, v = (x if x.dtype == torch.float64 else x.to(low) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if k_shape[:-1] != v_shape[:-1]:
        raise ValueError(f"k and v may differ only in their last dim, got {k_shape} and {v_shape}")
    if len(q_shape) == 4 and q_shape[0] != k_shape[0]:
        raise ValueError(f"q has batch size {q_shape[0]} but k has {k_shape[0]}; the order is [batch, seq, heads, dim]")
    if q_shape[-1] != k_shape[-1]:
        raise ValueError(f"q and k must have one head dim, got {q_shape[-1]} and {k_shape[-1]}")
    if q_shape[-2] % k_shape[-2]:
        raise ValueError(
            f"q has {q_shape[-2]} heads, which is no multiple of the {k_shape[-2]} heads of k and v. "
            "Heads are the second to last axis."
        )
    return q, k, v
