"""The methods by which a tensor tells its device, or changes it. No dispatch mode sees those."""

from unittest import mock

import torch
from torch import Tensor

from .state import CUDA, REAL, DeviceMix, is_inside_torch_distributed, is_on_gpu, place, storage_of, tensors_in, where


class _Methods:
    def __init__(self, gpu):
        self._gpu = gpu

    def is_cuda(self, x):
        return self._gpu.is_on and is_on_gpu(x) and not is_inside_torch_distributed()

    def device(self, x):
        return CUDA if self.is_cuda(x) else REAL.device.__get__(x)

    def _moved(self, x, device, dtype=None, non_blocking=False, copy=False, **keywords):
        dtype, kind = dtype or x.dtype, None if device is None else torch.device(device).type
        if kind == "meta":
            return REAL.to(x, "meta", dtype)
        stays = kind is None or (kind == "cpu" and is_inside_torch_distributed())
        to_gpu = is_on_gpu(x) if stays else kind == "cuda"
        if to_gpu == is_on_gpu(x):
            return REAL.to(x, dtype, copy=copy, **keywords)
        if not (to_gpu and non_blocking):
            self._gpu.sync("a copy to the GPU" if to_gpu else "a copy to the host")
        return place(REAL.to(x, dtype, copy=True, **keywords), to_gpu)

    def to(self, x, *arguments, copy=False, **keywords):
        if not self._gpu.is_on:
            return REAL.to(x, *arguments, copy=copy, **keywords)
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*arguments, **keywords)
        if arguments and isinstance(arguments[0], Tensor):
            device = self.device(arguments[0])
        layout = {} if memory_format is None else {"memory_format": memory_format}
        return self._moved(x, device, dtype, non_blocking, copy, **layout)

    def numpy(self, x, *, force=False):
        if self.is_cuda(x) and not force:
            raise DeviceMix(f"a tensor on cuda:0 cannot be converted to NumPy, at {where()}")
        return self._read(x, "numpy", force=force)

    def _read(self, x, method, **keywords):
        if self.is_cuda(x):
            self._gpu.sync(method)
        with self._gpu.off():
            return getattr(REAL, method)(x, **keywords)

    def pin_memory(self, x):
        pinned = x.clone()
        storage_of(pinned).is_pretend_pinned = True
        return pinned

    def from_data(self, make):
        """For `torch.tensor` and `torch.as_tensor`, which copy to a GPU before they return."""

        def made(data, *arguments, device=None, **keywords):
            if not self._gpu.is_on:
                return make(data, *arguments, device=device, **keywords)
            if isinstance(data, Tensor):
                return self._moved(make(data, *arguments, **keywords), device)
            if any(map(is_on_gpu, tensors_in(data))):
                self._gpu.sync("a list of tensors")
            with self._gpu.off():
                on_host = make(data, *arguments, **keywords)
            return self._moved(on_host, device)

        return made

    def of_tensor(self):
        def new_tensor(x, data, dtype=None, device=None):
            return torch.tensor(data, dtype=dtype or x.dtype, device=device or self.device(x))

        def make_wrapper(kind, *arguments, make=Tensor._make_wrapper_subclass, **keywords):
            if hasattr(kind, "__tensor_flatten__"):  # it lies where its values do
                return make(kind, *arguments, **keywords)
            return place(make(kind, *arguments, **keywords | {"device": "cpu"}), keywords["device"].type == "cuda")

        return {
            "device": property(self.device),
            "is_cuda": property(lambda x: x.device.type == "cuda"),  # the vendors' fake tensors have their own `device`
            "is_cpu": property(lambda x: REAL.is_cpu.__get__(x) and not self.is_cuda(x)),
            "get_device": lambda x: 0 if self.is_cuda(x) else -1,
            "to": lambda x, *arguments, **keywords: self.to(x, *arguments, **keywords),
            "cpu": lambda x: self.to(x, "cpu"),
            "cuda": lambda x, device=None, non_blocking=False: self.to(x, "cuda", non_blocking=non_blocking),
            "numpy": lambda x, **keywords: self.numpy(x, **keywords),
            "tolist": lambda x: self._read(x, "tolist"),
            "pin_memory": lambda x: self.pin_memory(x),
            "new_tensor": new_tensor,
            "_make_wrapper_subclass": staticmethod(make_wrapper),
        }


def install(gpu, stack):
    methods = _Methods(gpu)
    stack.enter_context(mock.patch.multiple(Tensor, **methods.of_tensor()))
    makers = {name: methods.from_data(getattr(torch, name)) for name in ("tensor", "as_tensor")}
    stack.enter_context(mock.patch.multiple(torch, **makers))
