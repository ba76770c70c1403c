"""Time the Triton kernels' candidate tile sizes on this GPU, and print lines for `triton/tiling.py`."""

from __future__ import annotations

import argparse
from functools import partial
from itertools import product
from typing import Any

import torch
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from cpattn import Mask, plan
from cpattn_kernels.backends.triton import Triton
from cpattn_kernels.kernel import Grads, Queries
from cpattn_kernels.merge import Running
from cpattn_kernels.scores import Scores
from cpattn_kernels.triton.tiling import Tiling, Tilings

CANDIDATES = [Tiling(*sizes) for sizes in product((64, 128), (32, 64, 128), (4, 8), (2, 3))]


class OneKernel(Triton):
    """The backend with one tiling, launching only one of its kernels."""

    def __init__(self, kernel: str, tiling: Tiling) -> None:
        self.kernel, self.tiling = kernel, tiling

    def tilings(self, *_: Any) -> Tilings:
        return Tilings(self.tiling, self.tiling, self.tiling)

    def _launch(self, name: str, *arguments: Any, **keywords: Any) -> None:
        if name == self.kernel:
            super()._launch(name, *arguments, **keywords)


def milliseconds(kernel: str, seq_len: int, dim: int, tiling: Tiling) -> float:
    q, k = (torch.randn(1, seq_len, heads, dim, dtype=torch.bfloat16, device="cuda") for heads in (32, 8))
    block, scores = plan.local_block(Mask(causal=True), seq_len, seq_len), Scores(dim**-0.5)
    backend, lse = OneKernel(kernel, tiling), torch.full((1, seq_len, 32, 1), 20.0, device="cuda")

    def step() -> None:
        if kernel == "forward":
            backend.forward(q, k, k, block, scores, Running(q, dim))
        else:
            backend.backward(Queries(q, q, lse, q), k, k, block, scores, Grads.like(q, k, k))

    try:
        return do_bench(step)
    except OutOfResources:
        return float("inf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seq-len", type=int, default=16_384)
    parser.add_argument("--dim", type=int, nargs="+", choices=[64, 128], default=[128, 64])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU")
    for dim in args.dim:
        kernels = "forward", "backward_dq", "backward_dkv"
        best = [min(CANDIDATES, key=partial(milliseconds, kernel, args.seq_len, dim)) for kernel in kernels]
        sizes = ", ".join(f"Tiling{tuple(each)}" for each in best)
        print(f"({torch.cuda.get_device_capability()[0]}, {dim}): Tilings({sizes}),", flush=True)


if __name__ == "__main__":
    main()
