"""flash-attn 2 and 3, through the private entries that accept a final `out` and `lse`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from torch import Tensor

from ..kernel import Backend, Request
from ..runtime import gpu
from ..scores import Scores
from .flash import Flash, Saved
from .package import FromPackage
from .packing import Pack

_SAVED = ("dout", "q", "k", "v", "out", "softmax_lse")


def _packed(pack: Pack, scores: Scores) -> dict[str, Any]:
    """The arguments that every version names alike."""
    return {
        "cu_seqlens_q": pack.cu_seqlens_q,
        "cu_seqlens_k": pack.cu_seqlens_k,
        "max_seqlen_q": pack.max_seqlen_q,
        "max_seqlen_k": pack.max_seqlen_k,
        "softmax_scale": scores.scale,
        "softcap": scores.softcap or 0.0,
        "causal": pack.causal,
        "window_size_left": pack.window.left,
        "window_size_right": pack.window.right,
    }


def _empty_grads(saved: Saved) -> dict[str, Tensor]:
    return {name: x.new_empty(x.shape) for name, x in (("dq", saved.q), ("dk", saved.k), ("dv", saved.v))}


class FlashAttn(Flash, FromPackage):
    features = Flash.features | {"softcap"}

    def misfit(self, request: Request) -> str | None:
        return gpu.refusal(request.device, request.dtype, self.capabilities) or self.head_size_refusal(request)


class FlashAttn2(FlashAttn):
    name = "flash_attn_2"
    distribution, versions, module_name = "flash-attn", ">=2.7,<2.9", "flash_attn.flash_attn_interface"

    def packed_forward(self, q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Sequence[Tensor]:
        return self.module._flash_attn_varlen_forward(q, k, v, dropout_p=0.0, **_packed(pack, scores))

    def packed_backward(self, saved: Saved, pack: Pack, scores: Scores) -> Sequence[Tensor]:
        grads = _empty_grads(saved)
        self.module._flash_attn_varlen_backward(
            *saved.in_flash_order(),
            *grads.values(),
            dropout_p=0.0,
            alibi_slopes=None,
            deterministic=self.deterministic,
            **_packed(pack, scores),
        )
        return list(grads.values())


@cache
def _parameters(entry: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(getattr(entry, "_init_fn", entry)).parameters.values())


@dataclass(frozen=True)
class FlashAttn3(FlashAttn):
    sm_margin: int = 0

    name = "flash_attn_3"
    distribution, versions, module_name = "flash-attn-3", ">=3.0.0b1,<3.1", "flash_attn_interface"
    capabilities = range(9, 10)

    def misfit(self, request: Request) -> str | None:
        if reason := super().misfit(request):
            return reason
        width = max(request.qk_dim, request.v_dim + ("lse gradient" in request.features))
        if "determinism" in request.features and width > 192:
            return "its backward is deterministic only up to head size 192"
        return None

    def beside_transfers(self) -> Backend:
        # Its persistent kernels hold every multiprocessor, and NCCL's would wait for them to end.
        return replace(self, sm_margin=8)

    def _call(self, entry: Callable[..., Any], pack: Pack, scores: Scores, **values: Any) -> Any:
        # Builds that share a version number spell these arguments differently, and the older ones
        # give no defaults. So each parameter is filled by its name.
        values |= _packed(pack, scores) | {"window_size": pack.window, "is_causal": pack.causal}
        values["sm_margin"] = self.sm_margin
        wanted = (p.name for p in _parameters(entry) if p.name in values or p.default is p.empty)
        return entry(**{name: values.get(name) for name in wanted})

    def packed_forward(self, q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Sequence[Tensor]:
        return self._call(self.module._flash_attn_forward, pack, scores, q=q, k=k, v=v)

    def packed_backward(self, saved: Saved, pack: Pack, scores: Scores) -> Sequence[Tensor]:
        grads = _empty_grads(saved)
        tensors = dict(zip(_SAVED, saved.in_flash_order(), strict=True)) | grads
        self._call(self.module._flash_attn_backward, pack, scores, deterministic=self.deterministic, **tensors)
        return list(grads.values())
