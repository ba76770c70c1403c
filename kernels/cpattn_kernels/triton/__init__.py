"""Kernels in Triton. Only `tables` and `tiling` can be imported without it. `runtime/launch.py` loads the others."""
