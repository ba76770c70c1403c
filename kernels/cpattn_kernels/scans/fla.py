"""The scans of flash-linear-attention, whose Triton kernels take pieces end to end, each with its initial state."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..indexing.ranges import offsets
from ..runtime.uploads import upload
from .interface import Pieces, Selection, Tokens


def kernel_for(has_beta: bool, has_channel_gates: bool) -> Any:
    """Mamba-2 is what that package calls simple gated linear attention."""
    name = "simple_gla" if not has_beta else "kda" if has_channel_gates else "gated_delta_rule"
    return getattr(import_module(f"fla.ops.{name}"), f"chunk_{name}")


def _run(tokens: Tokens, pieces: Pieces, initial: Tensor | None, wants_ends: bool) -> tuple[Tensor, Tensor]:
    bounds = offsets(pieces.lengths)
    on_device, on_host = pieces.derive("bounds", lambda: (upload(bounds, pieces.device), torch.from_numpy(bounds)))
    named = {name: x[None].contiguous() for name, x in tokens._asdict().items() if x is not None}
    if tokens.beta is None or tokens.g.ndim == 3:  # only the plain delta rule shares key heads in every version
        group = tokens.v.shape[1] // tokens.k.shape[1]
        named |= {name: named[name].repeat_interleave(group, 2) for name in "qk" if group > 1}
    out, ends = kernel_for(tokens.beta is not None, tokens.g.ndim == 3)(
        **named,
        scale=1.0,
        initial_state=None if initial is None else initial.contiguous(),
        output_final_state=wants_ends,
        cu_seqlens=on_device,
        cu_seqlens_cpu=on_host,  # which spares a sync
    )
    return out[0], ends


class FlaScan:
    def __init__(self, tokens: Tokens, pieces: Pieces) -> None:
        self._tokens = tokens
        self._pieces = pieces

    def summaries(self, selection: Selection) -> Tensor:
        return _run(selection.take(self._tokens), selection.pieces(), None, wants_ends=True)[1]

    def transitions(self, selection: Selection) -> Tensor:
        tokens, pieces = selection.take(self._tokens), selection.pieces()
        count, (rows, heads, _), dim = len(pieces.lengths), tokens.v.shape, tokens.k.shape[2]
        if tokens.beta is None:
            piece = pieces.derive("piece", lambda: upload(np.arange(count).repeat(pieces.lengths), pieces.device))
            return tokens.g.new_zeros(count, heads).index_add(0, piece, tokens.g).exp()[..., None, None]
        identity = torch.eye(dim, device=pieces.device, dtype=torch.float32).expand(count, heads, dim, dim)
        return _run(tokens._replace(v=tokens.v.new_zeros(rows, heads, dim)), pieces, identity, wants_ends=True)[1]

    def outputs(self, initial: Tensor) -> Tensor:
        return _run(self._tokens, self._pieces, initial, wants_ends=False)[0]
