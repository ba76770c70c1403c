"""Implementations of `cpattn_kernels.kernel.Backend`."""
