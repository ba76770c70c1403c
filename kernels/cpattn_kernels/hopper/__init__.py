"""The kernels of the `hopper` backend, in Triton's Gluon. Only `records` can be imported without Triton."""
