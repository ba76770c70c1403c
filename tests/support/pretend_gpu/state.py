"""Which memory is the GPU's, which of it is in flight, and what has happened so far."""

import sys
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
REAL = torch._C.TensorBase  # the methods of a tensor, as they are without this package's patches


class Model(NamedTuple):
    name: str
    capability: tuple[int, int]
    hip: str | None = None


MODELS = {
    "A100": Model("NVIDIA A100", (8, 0)),
    "H100": Model("NVIDIA H100", (9, 0)),
    "B200": Model("NVIDIA B200", (10, 0)),
    "MI300": Model("AMD Instinct MI300X", (9, 4), hip="7.1"),
}


class DeviceMix(RuntimeError):
    pass


class InFlight(AssertionError):
    pass


def tensors_in(*trees):
    return [x for x in tree_leaves(trees) if isinstance(x, Tensor)]


def storage_of(x):
    """That of a wrapper, such as a DTensor or a jagged tensor, is the storage of its values."""
    while hasattr(x, "__tensor_flatten__"):
        x = getattr(x, x.__tensor_flatten__()[0][0])
    with torch._C.DisableTorchFunctionSubclass():  # deferred logits would be computed
        return REAL.untyped_storage(x)


def is_on_gpu(x):
    return getattr(storage_of(x), "is_pretend_gpu", False)


def place(x, on_gpu=True):
    storage_of(x).is_pretend_gpu = on_gpu
    return x


def _callers():
    frame = sys._getframe(1)
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(__package__):
            yield frame.f_globals.get("__name__", ""), frame.f_lineno
        frame = frame.f_back


def where():
    """The nearest line outside PyTorch."""
    return next(f"{module}:{line}" for module, line in _callers() if module.split(".")[0] != "torch")


def is_inside_torch_distributed():
    """FSDP and DTensor run on a mesh of CPUs. To them, `cpu` is the name of this GPU."""
    for module, _ in _callers():
        if module.startswith("torch.distributed."):
            return True
        if module.split(".")[0] not in ("torch", "contextlib", "support"):
            return False
    return False


def _overlaps(x, buffer):
    """Whether `x` has an element in the dense `buffer`, which shares its storage."""
    row_starts = np.array([x.storage_offset()])
    for length, stride in zip(x.shape[:-1], x.stride()[:-1], strict=True):
        row_starts = (row_starts[:, None] + np.arange(length) * stride).ravel()
    row_length = (x.shape[-1] - 1) * x.stride(-1) + 1 if x.ndim else 1
    starts, stops = row_starts * x.element_size(), (row_starts + row_length) * x.element_size()
    first = buffer.storage_offset() * buffer.element_size()
    return bool(((starts < first + buffer.nbytes) & (stops > first)).any())


class Gpu:
    """Attributes:
    syncs: For each time that the host has waited for the device: why, and where.
    launches: How often each of our kernels and of the vendors' has run, by its name.
    """

    def __init__(self, model):
        self.model = model
        self.is_on = False
        self.syncs = []
        self.launches = Counter()
        self.flights = {}  # by transfer: its buffers, each with whether the transfer writes it
        self.posting = None  # the buffers of the transfer that is being started

    def forget(self):
        self.syncs.clear()
        self.launches.clear()

    def sync(self, cause):
        self.syncs.append(f"{cause} at {where()}")

    @contextmanager
    def off(self):
        """For the inside of a kernel, which sees plain CPU tensors."""
        was_on, self.is_on = self.is_on, False
        try:
            with _disable_current_modes():
                yield
        finally:
            self.is_on = was_on

    def touch(self, x, writes, kernel):
        """Reading a buffer that is being sent is fine."""
        for buffers in self.flights.values() if x.numel() else ():
            for buffer, is_received in buffers:
                if (writes or is_received) and storage_of(buffer) is storage_of(x) and _overlaps(x, buffer):
                    raise InFlight(f"{kernel} {'writes' if writes else 'reads'} a buffer in flight, at {where()}")

    def launch(self, kernel, read, written):
        """Check the tensors of a kernel that takes only pointers to the GPU's memory."""
        self.launches[kernel] += 1
        for x in (*read, *written):
            if not is_on_gpu(x):
                raise DeviceMix(f"{kernel} got a CPU tensor, at {where()}")
            self.touch(x, any(x is each for each in written), kernel)
