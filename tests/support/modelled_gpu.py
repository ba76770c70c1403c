"""What the CPU models of the vendors' kernels know of the GPU that they stand for."""

import torch

from cpattn_kernels.runtime import gpu


def capability():
    """Their tensors are on the CPU, and so cannot tell."""
    return gpu.capability(torch.device("cuda", 0))
