"""From the arguments of `latent_attention` to the inputs of attention's operator."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cpattn_kernels.latent import expand
from cpattn_kernels.scores import UpProjection

from .. import fp8
from ..utils import checks


def _check_shapes(q: Tensor, latent: Tensor, k_rope: Tensor | None, up_proj: Tensor) -> int:
    """It returns the values' head size."""
    if q.ndim not in (3, 4) or latent.ndim != q.ndim - 1 or latent.shape[:-2] != q.shape[:-3]:
        raise ValueError(
            "q and latent must be [batch, seq, heads, dim] and [batch, seq, latent dim], or both lack the batch; "
            f"got {tuple(q.shape)} and {tuple(latent.shape)}"
        )
    if k_rope is not None and k_rope.shape[:-1] != latent.shape[:-1]:
        raise ValueError(
            f"k_rope and latent may differ only in their last dim, got {tuple(k_rope.shape)} and {tuple(latent.shape)}"
        )
    heads, latent_dim, rotary_dim = q.shape[-2], latent.shape[-1], 0 if k_rope is None else k_rope.shape[-1]
    plain_dim = q.shape[-1] - rotary_dim
    if heads < 1 or latent_dim < 2 or plain_dim < 0 or q.shape[-1] < 1:
        raise ValueError(
            f"q needs a head, at least as wide as k_rope's {rotary_dim}, and latent a width of 2 or more; "
            f"got {tuple(q.shape)} and {tuple(latent.shape)}"
        )
    if up_proj.shape[1:] != (latent_dim,) or len(up_proj) % heads or len(up_proj) // heads <= plain_dim:
        raise ValueError(
            f"up_proj must be [heads * (plain dim + value dim), latent dim], "
            f"here [{heads} * ({plain_dim} + value dim), {latent_dim}]; got {tuple(up_proj.shape)}"
        )
    return len(up_proj) // heads - plain_dim


def as_inputs(q: Tensor, latent: Tensor, k_rope: Tensor | None, up_proj: Tensor) -> dict[str, Any]:
    """The keywords `q`, `k`, `v` and `up` of `prepare`."""
    given = checks.alike_floats({"q": q, "latent": latent, "up_proj": up_proj, "k_rope": k_rope}, required=3)
    q, latent, up_proj = given["q"], given["latent"], given["up_proj"]
    k_rope = given.get("k_rope")
    v_dim = _check_shapes(q, latent, k_rope, up_proj)
    # Neither part may be empty.
    parts = latent.chunk(2, dim=-1) if k_rope is None or not k_rope.shape[-1] else (latent, k_rope)
    k, v = (x.unsqueeze(-2) for x in parts)
    if q.ndim == 3:
        q, k, v = q[None], k[None], v[None]
    up = up_proj.unflatten(0, (q.shape[2], -1))
    if fp8.current_recipe() is None:
        return {"q": q, "k": k, "v": v, "up": up}
    k, v = expand(k, v, UpProjection(up, v_dim))  # FP8 scales the keys themselves
    return {"q": q, "k": k, "v": v}
