"""flash-attn 4, through the private entries that accept a final `out` and `lse`.

It compiles a kernel, in about ten seconds, for each new combination of options. Some of those options follow from
the lengths of the segments, so a packed job would stall at one step after another, on one rank after another.
The adapter therefore keeps them fixed, and compiles the few that remain in the job's first step:

| What selects a kernel                   | What the adapter does                                  |
|-----------------------------------------|--------------------------------------------------------|
| A longest segment of only a few tiles   | It states a larger upper bound.                        |
| More than 256 segments                  | It makes several calls.                                |
| Many segments that are nearly empty     | It switches that scheduler off.                        |
| A window with only one edge             | It adds another edge, which hides nothing.             |
| A batch that is one whole document     | It gets the packed kernels; see `dispatch.for_calls`.  |
| Full, causal or windowed segments       | `warm_up` runs each.                                   |
| Query heads that share a backward tile  | `warm_up` runs each way. Only Blackwell has several.   |
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import metadata
from itertools import product
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ..indexing.ranges import cdiv
from ..indexing.rows import Rows
from ..kernel import Backend, HeadCounts, Request
from ..runtime import gpu
from ..scores import Scores
from .flash import Saved
from .flash_attn import FlashAttn
from .fused import common_widths
from .packing import CAUSAL, FULL, Limits, Pack, Window

_TALLEST_TILE = 256
_SEVERAL_TILES = 2 * _TALLEST_TILE
_LIMITS = Limits(segments=256)
# Its choice of query heads per tile falls as the longest segment grows, from the most down to one.
_WARM_UP_BOUNDS = [round(_SEVERAL_TILES * 1.25**step) for step in range(24)]
_WARM_UP_TILES = 4096  # of keys, over all query heads: enough for it to consider every choice


def _as_batch(x: Tensor, pack: Pack) -> Tensor:
    return x.unflatten(0, (pack.segments, -1))


def _statistics_as_batch(x: Tensor, pack: Pack) -> Tensor:
    """From `[heads, tokens]` to `[batch, heads, rows]`."""
    return x.unflatten(1, (pack.segments, -1)).transpose(0, 1).contiguous()


def _segments(pack: Pack) -> dict[str, Any]:
    return {
        "cu_seqlens_q": pack.cu_seqlens_q,
        "cu_seqlens_k": pack.cu_seqlens_k,
        "max_seqlen_q": max(pack.max_seqlen_q, _SEVERAL_TILES),
        "max_seqlen_k": max(pack.max_seqlen_k, _SEVERAL_TILES),
    }


def _options(pack: Pack, scores: Scores) -> dict[str, Any]:
    options: dict[str, Any] = {"softmax_scale": scores.scale, "softcap": scores.softcap or 0.0, "causal": pack.causal}
    if pack.window not in (FULL, CAUSAL):
        left, right = pack.window
        options["window_size_left"] = pack.max_seqlen_k if left < 0 else left
        options["window_size_right"] = pack.max_seqlen_q if right < 0 else right
    return options


@dataclass(frozen=True)
class FlashAttn4(FlashAttn):
    has_documents: bool = True

    name = "flash_attn_4"
    distribution, versions, module_name = "flash-attn-4", ">=4.0.0b36,<4.1", "flash_attn.cute.interface"
    disk_cache_switch = "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"
    capabilities = range(9, 12)
    compiles_for_documents = True

    @cached_property
    def _is_recent(self) -> bool:
        """Whether the release takes `dlse`, and wide heads on Blackwell. One that is yet to be installed does."""
        try:
            return Version(metadata.version(self.distribution)) >= Version("4.0.0b43")
        except metadata.PackageNotFoundError:
            return True

    def for_request(self, request: Request) -> Backend:
        return replace(self, deterministic=request.is_deterministic, has_documents=request.has_documents)

    def takes_dlse(self) -> bool:
        return self._is_recent

    def largest_head(self, request: Request) -> int:
        return 256 if gpu.capability(request.device) == gpu.HOPPER or self._is_recent else 128

    def limits(self, device: torch.device) -> Limits:
        return _LIMITS

    def widths(self, qk_dim: int, v_dim: int, device: torch.device) -> tuple[int, int]:
        common = common_widths(qk_dim, v_dim)
        if common == (192, 128) or (common == (256, 256) and gpu.capability(device) != gpu.HOPPER):
            return common
        return super().widths(qk_dim, v_dim, device)

    def backward_widths(self, qk_dim: int, v_dim: int, device: torch.device, group: int) -> tuple[int, int]:
        if group > 1 and gpu.capability(device) == gpu.HOPPER:  # which it refuses with unequal widths
            return super().widths(qk_dim, v_dim, device)
        return self.widths(qk_dim, v_dim, device)

    def _is_batch(self, pack: Pack) -> bool:
        """Without `cu_seqlens` it has faster kernels. A packed job would compile those for a rare call."""
        return pack.is_uniform and not self.has_documents

    def packed_forward(self, q: Tensor, k: Tensor, v: Tensor, pack: Pack, scores: Scores) -> Sequence[Tensor]:
        entry, options = self.module._flash_attn_fwd, _options(pack, scores)
        if not self._is_batch(pack):
            return entry(q, k, v, return_lse=True, disable_scheduler_metadata=True, **options, **_segments(pack))
        out, lse, *_ = entry(*(_as_batch(x, pack) for x in (q, k, v)), return_lse=True, **options)
        return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)

    def packed_backward(self, saved: Saved, pack: Pack, scores: Scores) -> Sequence[Tensor]:
        entry, options = self.module._flash_attn_bwd, _options(pack, scores) | {"deterministic": self.deterministic}
        tensors = [saved.q, saved.k, saved.v, saved.out, saved.dout]
        statistics = {"lse": saved.lse} if saved.dlse is None else {"lse": saved.lse, "dlse": saved.dlse}
        if not self._is_batch(pack):
            return entry(*tensors, **statistics, **options, **_segments(pack))
        statistics = {name: _statistics_as_batch(x, pack) for name, x in statistics.items()}
        grads = entry(*(_as_batch(x, pack) for x in tensors), **statistics, **options)
        return [grad.flatten(0, 1) for grad in grads]

    def warm_up(self, request: Request, counts: HeadCounts) -> None:
        """On segments of two queries, which take no time. Only the stated bound of their length changes."""
        if not request.has_documents:
            return
        device, scores = request.device, Scores(1.0, request.softcap)
        is_grouped_backward = request.direction == "backward" and counts.heads > counts.kv_heads
        has_choices = is_grouped_backward and gpu.capability(device) != gpu.HOPPER
        tiles = cdiv(_WARM_UP_TILES, counts.heads) if has_choices else 2
        segments = min(tiles, _LIMITS.segments)
        width = 2 + _TALLEST_TILE * (cdiv(tiles, segments) - 1)
        saved = self._zeros(request, counts, queries=2 * segments, keys=width * segments)
        rows = [Rows([0], [len(x)], packed=True) for x in (saved.q, saved.k)]
        bounds = [torch.arange(segments + 1, dtype=torch.int32, device=device) * step for step in (2, width)]

        windows = [FULL, CAUSAL] if request.work == "packed" else [FULL, CAUSAL, Window(1, 0)]
        for window, longest in product(windows, _WARM_UP_BOUNDS if has_choices else [_SEVERAL_TILES]):
            pack = Pack(rows[0], rows[1], bounds[0], bounds[1], longest, max(longest, width), window, is_uniform=False)
            if request.direction == "forward":
                self.packed_forward(saved.q, saved.k, saved.v, pack, scores)
            else:
                self.packed_backward(saved, pack, scores)

    def _zeros(self, request: Request, counts: HeadCounts, queries: int, keys: int) -> Saved:
        """Inputs with the widths that a call of `request` has."""
        (heads, kv_heads), has_dlse = counts, "lse gradient" in request.features
        if request.direction == "forward":
            qk_width, v_width = self.widths(request.qk_dim, request.v_dim, request.device)
        else:
            v_dim = request.v_dim + (has_dlse and not self.takes_dlse())
            qk_width, v_width = self.backward_widths(request.qk_dim, v_dim, request.device, heads // kv_heads)
        zeros = partial(torch.zeros, dtype=request.dtype, device=request.device)
        out, lse = zeros(queries, heads, v_width), zeros(heads, queries, dtype=torch.float32)
        return Saved(
            dout=out,
            q=zeros(queries, heads, qk_width),
            k=zeros(keys, kv_heads, qk_width),
            v=zeros(keys, kv_heads, v_width),
            out=out,
            lse=lse,
            dlse=lse if has_dlse and self.takes_dlse() else None,
        )
