"""`torch.cuda` and CUDA's autocast, for one pretend GPU in each process."""

import os
import types
from unittest import mock

import torch

from cpattn_kernels.runtime import gpu as gpu_queries

_MULTIPROCESSORS = 4  # the self-check grows with them, and here it runs on a CPU


def _of_cuda(gpu):
    properties = types.SimpleNamespace(name=gpu.model.name, multi_processor_count=_MULTIPROCESSORS)
    return {
        "_lazy_init": lambda: None,
        "_exchange_device": lambda index: 0,
        "_maybe_exchange_device": lambda index: 0,
        "current_device": lambda: 0,
        "device_count": lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "set_device": lambda device: None,
        "get_device_capability": lambda device=None: gpu.model.capability,
        "get_device_name": lambda device=None: gpu.model.name,
        "get_device_properties": lambda device=None: properties,
        "is_current_stream_capturing": lambda: False,
        "max_memory_allocated": lambda device=None: 0,
        "synchronize": lambda device=None: gpu.sync("synchronize"),
        # Random numbers come from the CPU's generator.
        "default_generators": (torch.default_generator,) * int(os.environ.get("LOCAL_WORLD_SIZE", 8)),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }


def _for_the_cpu(function, place=0):
    """`function`, with `cpu` for a device type of `cuda`."""

    def call(*arguments, **keywords):
        arguments = [("cpu" if number == place and x == "cuda" else x) for number, x in enumerate(arguments)]
        return function(*arguments, **keywords | ({"device_type": "cpu"} if "device_type" in keywords else {}))

    return call


def _forget_the_device():
    gpu_queries.capability.cache_clear()
    gpu_queries.multiprocessors.cache_clear()


def install(gpu, stack):
    stack.enter_context(mock.patch.multiple(torch.cuda, **_of_cuda(gpu)))
    stack.enter_context(mock.patch.object(torch.version, "hip", gpu.model.hip))
    stack.enter_context(mock.patch.object(torch.autocast, "__init__", _for_the_cpu(torch.autocast.__init__, place=1)))
    queries = {name: _for_the_cpu(getattr(torch, name)) for name in ("is_autocast_enabled", "get_autocast_dtype")}
    stack.enter_context(mock.patch.multiple(torch, **queries))
    _forget_the_device()
    stack.callback(_forget_the_device)
