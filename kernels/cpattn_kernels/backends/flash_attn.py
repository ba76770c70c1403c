"""flash-attn 2, 3 and 4, through the private entries that accept a final `out` and `lse`."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import metadata
from typing import Any

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch import Tensor

from .. import gpu
from ..kernel import Backend, Request
from ..scores import Scores
from .flash import Flash, Saved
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


class _FlashAttn(Flash):
    features = Flash.features | {"softcap"}
    distribution: str
    versions: str
    module_name: str

    @property
    def module(self) -> Any:
        return sys.modules.get(self.module_name) or importlib.import_module(self.module_name)

    def version(self) -> str:
        return f"{self.distribution} {metadata.version(self.distribution)}"

    def missing(self) -> str | None:
        try:
            version = metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return f"{self.distribution} is not installed"
        if not SpecifierSet(self.versions).contains(version, prereleases=True):
            return f"it needs {self.distribution}{self.versions}, not {version}"
        try:
            importlib.import_module(self.module_name)
        except Exception as error:  # a build for another torch fails in many ways
            return f"{self.module_name} failed to import: {error}"
        return None


class FlashAttn2(_FlashAttn):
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
class FlashAttn3(_FlashAttn):
    sm_margin: int = 0

    name = "flash_attn_3"
    distribution, versions, module_name = "flash-attn-3", ">=3.0.0b1,<3.1", "flash_attn_interface"
    capabilities = range(9, 10)

    def refusal(self, request: Request) -> str | None:
        if reason := super().refusal(request):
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


class FlashAttn4(_FlashAttn):
    name = "flash_attn_4"
    distribution, versions, module_name = "flash-attn-4", ">=4.0.0b36,<4.1", "flash_attn.cute.interface"
    capabilities = range(9, 12)

    @cached_property
    def _is_recent(self) -> bool:
        """Whether this release is known to take `dlse`, and wide heads on Blackwell."""
        return Version(metadata.version(self.distribution)) >= Version("4.0.0b43")

    def would_serve_if_installed(self, request: Request) -> bool:
        """Whether installing the package is all that `request` lacks."""
        if gpu.refusal(request.device, request.dtype, self.capabilities) or self.missing() is None:
            return False
        return request.features <= self.features and max(request.qk_dim, request.v_dim) <= 256

    def takes_dlse(self) -> bool:
        return self._is_recent

    def largest_head(self, request: Request) -> int:
        return 256 if gpu.capability(request.device) == gpu.HOPPER or self._is_recent else 128

    def widths(self, qk_dim: int, v_dim: int, device: torch.device) -> tuple[int, int]:
        # On Hopper its backward refuses unequal widths under GQA. Blackwell has two shapes above 128.
        if gpu.capability(device) == gpu.HOPPER or max(qk_dim, v_dim) <= 128:
            return super().widths(qk_dim, v_dim, device)
        return (192, 128) if qk_dim <= 192 and v_dim <= 128 else (256, 256)

    @staticmethod
    def _options(pack: Pack, scores: Scores) -> dict[str, Any]:
        left, right = (None if size < 0 else size for size in pack.window)
        return _packed(pack, scores) | {"window_size_left": left, "window_size_right": right}

    def packed_forward(self, q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Sequence[Tensor]:
        return self.module._flash_attn_fwd(q, k, v, return_lse=True, **self._options(pack, scores))

    def packed_backward(self, saved: Saved, pack: Pack, scores: Scores) -> Sequence[Tensor]:
        options = self._options(pack, scores)
        options["deterministic"] = self.deterministic
        if saved.dlse is not None:
            options["dlse"] = saved.dlse
        return self.module._flash_attn_bwd(saved.q, saved.k, saved.v, saved.out, saved.dout, saved.lse, **options)
