"""`FusedScaleMaskSoftmax` and its four autograd functions, with TransformerEngine's interface.

Scores are `[batch, heads, queries, keys]`, and in a mask True hides. A fully hidden row gives zeros.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cpattn_kernels import softmax
from cpattn_kernels.bands import FAR
from cpattn_kernels.merge import accum_dtype

from ...utils import checks
from . import masks


def _check(inputs: Tensor, mask: Tensor | None = None) -> None:
    checks.instance("the input", inputs, Tensor)
    if inputs.ndim != 4 or not inputs.is_floating_point():
        raise ValueError(
            f"the input must be floats of [batch, heads, queries, keys], got {inputs.dtype} {tuple(inputs.shape)}"
        )
    if mask is None:
        return
    if not isinstance(mask, Tensor) or mask.dtype not in (torch.bool, torch.uint8):
        raise TypeError("mask must be a boolean tensor, True where hidden")
    fits = mask.ndim == 4 and all(size in (1, whole) for size, whole in zip(mask.shape, inputs.shape, strict=True))
    if not fits or mask.device != inputs.device:
        raise ValueError(
            f"mask must be [1 or batch, 1, queries, keys] on {inputs.device}, for an input of {tuple(inputs.shape)}; "
            f"got {tuple(mask.shape)} on {mask.device}"
        )


class _Softmax(torch.autograd.Function):
    @staticmethod
    def run(ctx: Any, inputs: Tensor, scale: float, mask: Tensor | None = None, diagonal: int = FAR) -> Tensor:
        _check(inputs, mask)
        ctx.scale = float(scale)
        weights, _ = softmax.forward(inputs, ctx.scale, None if mask is None else mask.bool(), hi=diagonal)
        ctx.save_for_backward(weights)
        return weights

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weights,) = ctx.saved_tensors
        dx = softmax.backward(weights, grad.reshape(weights.shape), ctx.scale)
        return dx.view(grad.shape), *(None for _ in ctx.needs_input_grad[1:])


class ScaledSoftmax(_Softmax):
    """`apply(inputs, scale)` gives the softmax of `scale * inputs`, both `[batch, heads, queries, keys]`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float) -> Tensor:
        return _Softmax.run(ctx, inputs, scale)


class ScaledMaskedSoftmax(_Softmax):
    """`apply(inputs, mask, scale)`: as `ScaledSoftmax`, with a boolean `mask` that broadcasts. True hides."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, mask: Tensor, scale: float) -> Tensor:
        return _Softmax.run(ctx, inputs, scale, mask)


class ScaledUpperTriangMaskedSoftmax(_Softmax):
    """`apply(inputs, scale)`: as `ScaledSoftmax`, and causal from the top left. Batch and heads may be one axis."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float) -> Tensor:
        scores = inputs[None] if inputs.ndim == 3 else inputs
        return _Softmax.run(ctx, scores, scale, diagonal=0).view(inputs.shape)


class ScaledAlignedCausalMaskedSoftmax(_Softmax):
    """`apply(inputs, scale)`: as `ScaledSoftmax`, and causal from the bottom right."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float) -> Tensor:
        return _Softmax.run(ctx, inputs, scale, diagonal=inputs.shape[-1] - inputs.shape[-2])


class _MaskedCausal(_Softmax):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float, mask: Tensor | None, diagonal: int) -> Tensor:
        return _Softmax.run(ctx, inputs, scale, mask, diagonal)


def _hidden(inputs: Tensor, mask: Tensor | None, kind: str) -> tuple[Tensor | None, int]:
    """The mask that counts under `kind`, and the last visible `key - query`."""
    mask = None if kind == "no_mask" else mask
    _check(inputs, mask)
    queries, keys = inputs.shape[2:]
    if mask is None and ("padding" in kind or kind == "arbitrary"):
        raise ValueError(f"attn_mask_type={kind!r} needs a mask, True where hidden")
    mask = None if mask is None else mask.bool()
    if kind == "padding_causal_bottom_right" and mask is not None and inputs.numel():
        # Each batch row's diagonal runs through its last real query and key.
        query, key = torch.arange(queries, device=mask.device)[:, None], torch.arange(keys, device=mask.device)
        last_query = (query * ~mask.all(3, keepdim=True)).amax(2, keepdim=True)
        last_key = (key * ~mask.all(2, keepdim=True)).amax(3, keepdim=True)
        return mask | (key > query + last_key - last_query), FAR
    if "causal" not in kind:
        return mask, FAR
    return mask, keys - queries if "bottom_right" in kind else 0


class FusedScaleMaskSoftmax(nn.Module):
    """Scale, mask and softmax in one kernel on a GPU, and in PyTorch elsewhere.

    Args:
        mask_func: `mask_func(scores, mask)` hides scores on the PyTorch path.
        softmax_in_fp32: Whether the PyTorch path widens half precision. The kernel always does.
    """

    def __init__(self, mask_func: Callable[[Tensor, Tensor], Tensor], softmax_in_fp32: bool = True) -> None:
        super().__init__()
        if not callable(mask_func):
            raise TypeError(f"mask_func must be a function of (scores, mask), got {mask_func!r}")
        self.mask_func = mask_func
        self.softmax_in_fp32 = checks.flag("softmax_in_fp32", softmax_in_fp32)
        self.scaled_masked_softmax_fusion = os.environ.get("NVTE_MASKED_SOFTMAX_FUSION") != "0"
        self.attn_mask_type: str | None = None  # like `_input`, that of the last `forward`
        self._input = torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.float32

    def forward(self, inp: Tensor, mask: Tensor | None, attn_mask_type: str, scale: float | None = None) -> Tensor:
        """The softmax over the keys. A fully hidden row gives zeros.

        Args:
            inp: The scores, `[batch, heads, queries, keys]`.
            mask: Boolean, broadcasting to `inp`; True hides. The causal types apply it too; `no_mask` does not use it.
            attn_mask_type: As in `DotProductAttention`.
            scale: The factor on the scores; by default 1.

        Returns:
            The weights, like `inp`.

        Raises:
            ValueError: If the shapes do not fit, or the mask type is unknown.
        """
        _check(inp)
        self.attn_mask_type = masks.mask_type(attn_mask_type)
        self._input = inp.device, inp.dtype
        if self.is_kernel_available(mask, *inp.shape):
            return self.forward_fused_softmax(inp, mask, scale)
        return self.forward_torch_softmax(inp, mask, scale)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        """Whether the kernel runs, on the device and dtype of the last `forward`. It takes any mask and size."""
        return self.scaled_masked_softmax_fusion and b * np * sq * sk > 0 and softmax.is_fused(*self._input)

    def _kind(self, mask: Tensor | None) -> str:
        return masks.mask_type(self.attn_mask_type or ("no_mask" if mask is None else "arbitrary"))

    def forward_fused_softmax(self, inp: Tensor, mask: Tensor | None, scale: float | None = None) -> Tensor:
        """`forward` through the kernel, with the mask type of the last `forward`."""
        return _MaskedCausal.apply(inp, 1.0 if scale is None else scale, *_hidden(inp, mask, self._kind(mask)))

    def forward_torch_softmax(self, inp: Tensor, mask: Tensor | None, scale: float | None = None) -> Tensor:
        """`forward` in PyTorch, with the mask type of the last `forward`."""
        hidden, diagonal = _hidden(inp, mask, self._kind(mask))
        scores = inp.to(accum_dtype(inp.dtype)) if self.softmax_in_fp32 else inp
        scores = scores * (1.0 if scale is None else scale)  # also a copy, which `mask_func` may change in place
        if diagonal != FAR:
            later = softmax.outside(inp.shape[2], inp.shape[3], -FAR, diagonal, inp.device)[None, None]
            hidden = later if hidden is None else hidden | later
        if hidden is None:
            return scores.softmax(3).to(inp.dtype)
        sees_nothing = hidden.all(3, keepdim=True)
        scores = self.mask_func(scores, hidden).masked_fill(sees_nothing, 0)  # or softmax would give NaN
        return scores.softmax(3).masked_fill(sees_nothing, 0).to(inp.dtype)

    @staticmethod
    def get_batch_per_block(key_seq_len: int) -> int:
        """How many rows of that length one block of the kernel takes."""
        return softmax.rows_per_program(checks.integer("key_seq_len", key_seq_len, least=1))
