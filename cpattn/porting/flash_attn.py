"""The functions of flash-attn 2, 3 and 4. Their parameters differ in order and number, but agree in their names."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from .arguments import Arguments, stand_in
from .masks import CallMask
from .scope import LEAVE_ALONE, Scope

_HINTS = (
    "max_seqlen",
    "max_seqlen_q",
    "max_seqlen_k",
    "min_seqlen_k",
    "num_splits",
    "pack_gqa",
    "sm_margin",
    "seqlen_k_per_split",
    "scheduler_metadata",
    "disable_scheduler_metadata",
    "config",
)


def _unpacked(name: str, x: Tensor, parts: int) -> tuple[Tensor, ...]:
    if x.ndim < 4 or x.shape[-3] != parts:
        raise ValueError(f"{name} must be [..., {parts}, heads, dim], got {tuple(x.shape)}")
    return x.unbind(-3)


def _inputs(given: Arguments) -> tuple[Tensor, ...]:
    if given.has("qkv"):
        return _unpacked("qkv", given.take("qkv"), 3)
    if given.has("kv"):
        return given.take("q"), *_unpacked("kv", given.take("kv"), 2)
    return given.take("q"), given.take("k"), given.take("v")


def _mask(given: Arguments) -> CallMask:
    left, right = (-1 if side is None else side for side in given.take("window_size"))
    return CallMask(
        causal=bool(given.take("causal")),
        left=left,
        right=right,
        chunk=given.take("attention_chunk", 0),
        cu_seqlens_q=given.take("cu_seqlens" if given.has("cu_seqlens") else "cu_seqlens_q"),
        cu_seqlens_k=given.take("cu_seqlens_k"),
    )


def _attend(version: int, scope: Scope, given: Arguments) -> Any:
    (q, k, v), mask = _inputs(given), _mask(given)
    dropout_p = given.take("dropout_p", 0.0)
    # Version 2 has no other way to ask for `lse`. With dropout it would also return all weights.
    returns_three = version == 2 and not dropout_p and given.take("return_attn_probs")
    options = {
        "scale": given.take("softmax_scale"),
        "dropout_p": dropout_p,
        "softcap": given.take("softcap") or None,
        "alibi_slopes": given.take("alibi_slopes"),
        "sinks": given.take("learnable_sink"),
        "deterministic": bool(given.take("deterministic")),
        "return_lse": bool(returns_three or given.take("return_lse")),
    }
    given.refuse_the_rest(_HINTS)
    if q.ndim != (4 if mask.cu_seqlens_q is None else 3):
        raise ValueError(
            f"{given.function} takes [batch, seq, heads, dim], or with cu_seqlens [tokens, heads, dim]; "
            f"q has shape {tuple(q.shape)}"
        )
    scope.check_lengths(given.function, q, k, dim=-3)
    out, lse = scope.attend(q, k, v, mask, **options)
    if returns_three:
        return out, lse, q.new_empty(0)
    return (out, lse) if version == 4 else out


def _refuse_cache(scope: Scope, given: Arguments) -> None:
    raise ValueError(
        f"{given.function} does not run inside context_parallel; decode outside the block, or with "
        f"cpattn.InferenceParams. {LEAVE_ALONE}"
    )


def _stand_ins(version: int) -> dict[str, Any]:
    names = [
        f"flash_attn_{form}{packing}func" for form in ("", "varlen_") for packing in ("", "qkvpacked_", "kvpacked_")
    ]
    attending = dict.fromkeys(names, partial(stand_in, partial(_attend, version)))
    return attending | {"flash_attn_with_kvcache": partial(stand_in, _refuse_cache)}


STAND_INS = {
    "flash_attn.flash_attn_interface": _stand_ins(2),
    "flash_attn_interface": _stand_ins(3),
    "flash_attn_3.flash_attn_interface": _stand_ins(3),
    "flash_attn.cute.interface": _stand_ins(4),
}
