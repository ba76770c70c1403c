"""A pretend GPU: CPU tensors that say they are on `cuda:0`, so that cpattn takes its CUDA paths with real values.

It catches three faults that a CPU hides:

- An operator gets tensors of both devices. That raises `DeviceMix`.
- A kernel touches a buffer that a transfer still has. That raises `InFlight`.
- The host waits for the device. That is noted in `Gpu.syncs`.

Our Triton kernels run in Triton's interpreter, the vendors' on their CPU models, and gloo stands in for NCCL. So the
process must have started with `TRITON_INTERPRET=1`. Streams, the allocator, speed and CUDA's own list of operators
for autocast are not modelled.
"""

import copy
import warnings
from contextlib import ExitStack, contextmanager

import torch

from . import cuda, kernels, operators, tensors, transfers
from .state import CUDA, MODELS, DeviceMix, Gpu, InFlight
from .warm import warm

__all__ = ["CUDA", "MODELS", "DeviceMix", "InFlight", "moved", "on_gpu", "pretend_gpu", "warm"]


def moved(tensors, device):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in tensors.items()}


def on_gpu(model):
    """`Module.to` assigns to `data`, which the pretend GPU cannot follow."""
    placed = {id(x): torch.nn.Parameter(x.to(CUDA)) for x in model.parameters()}
    return copy.deepcopy(model, memo=placed | {id(x): x.to(CUDA) for x in model.buffers()})


@contextmanager
def pretend_gpu(model="H100", extra=True, vendors=None):
    """Gives the `Gpu`.

    Args:
        model: One of `MODELS`.
        extra: Whether the `gpu` extra seems to be installed.
        vendors: A `Vendors`. Each call of a package's model then goes through the real package first.
    """
    gpu = Gpu(MODELS[model])
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("error", "cpattn dropped")  # a check must not swallow a fault
        for part in (cuda, tensors, transfers):
            part.install(gpu, stack)
        kernels.install(gpu, stack, extra, vendors)
        operators.install(gpu, stack)
        gpu.is_on = True
        try:
            yield gpu
        finally:
            gpu.is_on = False
