"""Kernels in Triton. `attention`, `blocks` and `softmax` import it; `launch` loads them at first use."""
