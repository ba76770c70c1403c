"""FP8 quantisation. Scales are powers of two, so they change what overflows and underflows, and nothing else."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_NAMES = ("q", "k", "v", "dout")


def unit(amax: Tensor, dtype: torch.dtype, margin: int = 0) -> Tensor:
    """The value that a stored 1 stands for, so that `amax` just fits `dtype`."""
    exponent = torch.frexp(amax.float() / torch.finfo(dtype).max).exponent + margin
    return torch.ldexp(torch.ones_like(amax, dtype=torch.float32), exponent.clamp(-100, 100))


def quantize(x: Tensor, unit: Tensor, dtype: torch.dtype) -> Tensor:
    """`x / unit`, saturated. An infinity becomes NaN, so that a loss scaler still sees it."""
    scaled, most = x.float() / unit, torch.finfo(dtype).max
    return scaled.clamp(-most, most).add_(scaled, alpha=0).to(dtype)


def round_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` rounded to `dtype` with a scale per row, as a kernel rounds the weights and their gradients."""
    step = x.abs().amax(-1, keepdim=True).clamp_min_(1e-30) / 256
    return (x / step).to(dtype).to(x.dtype).mul_(step)


class Fp8(NamedTuple):
    """A call's scales. Keys and values reach a backend encoded, as bytes; `q` and `dout` come as they are."""

    units: Tensor  # `[4]` in fp32: of q, k, v and dout
    grad_dtype: torch.dtype

    def encode(self, name: str, x: Tensor) -> Tensor:
        if x.dtype == torch.uint8:
            return x.view(E4M3)
        return quantize(x, self.units[_NAMES.index(name)], self.grad_dtype if name == "dout" else E4M3)

    def rounded(self, name: str, x: Tensor) -> Tensor:
        """The values that the encoding of `x` stands for, in fp32."""
        return self.encode(name, x).float() * self.units[_NAMES.index(name)]
