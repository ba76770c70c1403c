"""The real flash-attn 4 and cuDNN front end without a GPU. On fake tensors they validate and compile, but never launch.

The CuTe DSL reads its target when it is imported, so a process can have only one.
"""

import importlib
import io
import os
import types
import warnings
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.util import find_spec
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_map_only

MULTIPROCESSORS = {90: 132, 100: 148}
_CUDA = torch.device("cuda", 0)


def are_installed():
    return all(find_spec(name) for name in ("flash_attn", "cudnn", "cutlass"))


def _like(x, device):
    """A tensor without values, with the strides and the offset of `x`."""
    size = (
        x.storage_offset() + 1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
    )
    return torch.empty(size, dtype=x.dtype, device=device).as_strided(x.shape, x.stride(), x.storage_offset())


def _index(x, index):
    view = torch._C.TensorBase.__getitem__(_like(x, "cpu"), index)
    return torch.ops.aten.as_strided(x, view.shape, view.stride(), view.storage_offset())


# PyTorch's CPU build lacks the device guard that these ask for, even on fake tensors.
_WITHOUT_DEVICE_GUARD = {
    "__getitem__": _index,
    "__setitem__": lambda x, index, value: None,
    "contiguous": lambda x: x if x.is_contiguous() else torch.empty(x.shape, dtype=x.dtype, device=x.device),
    "copy_": lambda x, source: x,
}


class Vendors:
    """The two packages' modules, for tensors of any device. Results are on the meta device.

    Attributes:
        compiled: The class of each kernel that a package has compiled.
    """

    def __init__(self, arch, compiles):
        """Unless it `compiles`, it only validates, and counts the kernels that would be compiled."""
        os.environ.update(
            CUTE_DSL_ARCH=f"sm_{arch}a",
            FLASH_ATTENTION_ARCH=f"sm_{arch}",
            FLEX_ATTENTION_ARCH=f"sm_{arch}",
            FLASH_ATTENTION_NUM_SMS=str(MULTIPROCESSORS[arch]),
            FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="0",
            FLEX_ATTENTION_CUTE_DSL_CACHE_ENABLED="0",
        )
        self._arch, self.compiles, self.compiled = arch, compiles, []
        self._mode = FakeTensorMode()
        warnings.filterwarnings("ignore", message="Accessing the data pointer of FakeTensor")
        with warnings.catch_warnings(record=True):
            self._cute = importlib.import_module("cutlass.cute")
            self._flash = importlib.import_module("flash_attn.cute.interface")
            self._flex = importlib.import_module("cudnn.flex_attention")
            self._sparse = importlib.import_module("cudnn.deepseek_sparse_attention")
        self._real_compile = self._cute.compile

    def _compile(self, kernel, *arguments, **keywords):
        self.compiled.append(type(kernel).__name__)
        return self._real_compile(kernel, *arguments, **keywords) if self.compiles else mock.Mock()

    @contextmanager
    def _without_a_gpu(self):
        patches = [
            mock.patch.object(self._cute, "compile", self._compile),
            mock.patch("cudnn.flex_attention.plan.validation.get_device_arch", lambda index: self._arch),
            mock.patch.multiple(
                "cutlass.utils.hardware_info.HardwareInfo",
                __init__=lambda info, device_id=0: None,
                get_device_multiprocessor_count=lambda info: MULTIPROCESSORS[self._arch],
            ),
            mock.patch.multiple(torch.cuda, _lazy_init=lambda: None, current_device=lambda: 0),
            mock.patch("torch.cuda.device", lambda device: ExitStack()),
            mock.patch.multiple(FakeTensor, create=True, **_WITHOUT_DEVICE_GUARD),
            redirect_stdout(io.StringIO()),  # cuDNN reports each compilation
            warnings.catch_warnings(record=True),  # the DSL's, of what the packages use, which no filter silences
            mock.patch.object(FakeTensor, "data_ptr", lambda x: x.storage_offset() * x.element_size()),
        ]
        with ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch)
            stack.enter_context(self._mode)
            stack.enter_context(torch.no_grad())
            yield

    def _on_fake_tensors(self, function):
        def call(*arguments, **keywords):
            with self._without_a_gpu():
                arguments, keywords = tree_map_only(torch.Tensor, lambda x: _like(x, _CUDA), (arguments, keywords))
                results = function(*arguments, **keywords)
            return tree_map_only(torch.Tensor, lambda x: _like(x, "meta"), results)

        return call

    def _executor(self, kind):
        vendors = self

        class Executor:
            def __init__(self, *samples, **keywords):
                self._real = vendors._on_fake_tensors(kind)(*samples, **keywords)
                self.compile = vendors._on_fake_tensors(self._real.compile)
                self.execute = vendors._on_fake_tensors(self._real.execute)

            @property
            def workspace_size(self):
                return self._real.workspace_size

        return Executor

    def _sparse_wrapper(self, name):
        """These ask the device more, and start their kernels even on fake tensors."""
        capability = divmod(self._arch, 10)
        properties = types.SimpleNamespace(
            major=capability[0], minor=capability[1], multi_processor_count=MULTIPROCESSORS[self._arch]
        )
        stream = types.SimpleNamespace(cuda_stream=0)
        storages = {}

        def address(x):
            """They refuse buffers that overlap."""
            number = storages.setdefault(x.untyped_storage()._cdata, len(storages) + 1)
            return number * 2**40 + x.storage_offset() * x.element_size()

        def compile_without_launch(*arguments, **keywords):
            self._compile(*arguments, **keywords)
            return mock.Mock()

        def call(*arguments, **keywords):
            with (
                mock.patch.object(self._cute, "compile", compile_without_launch),
                mock.patch.multiple(
                    torch.cuda,
                    get_device_capability=lambda device=None: capability,
                    get_device_properties=lambda device=None: properties,
                    current_stream=lambda device=None: stream,
                    default_stream=lambda device=None: stream,
                    stream=lambda stream: ExitStack(),
                    is_available=lambda: True,
                ),
                mock.patch.multiple(torch.cuda.nvtx, range_push=mock.Mock(), range_pop=mock.Mock()),
                mock.patch.object(FakeTensor, "record_stream", mock.Mock(), create=True),
                mock.patch.object(FakeTensor, "data_ptr", address),
                mock.patch("cuda.bindings.runtime.cudaMemsetAsync", return_value=(0,)),
                mock.patch("cuda.bindings.driver.cuStreamGetDevice", return_value=(0, 0)),
            ):
                return dict(getattr(self._sparse, name)(*arguments, **keywords).items())

        return self._on_fake_tensors(call)

    def modules(self):
        """By backend, for `flash_models.installed`."""
        return {
            "flash_attn_4": types.SimpleNamespace(
                _flash_attn_fwd=self._on_fake_tensors(self._flash._flash_attn_fwd),
                _flash_attn_bwd=self._on_fake_tensors(self._flash._flash_attn_bwd),
            ),
            "cudnn_flex": types.SimpleNamespace(
                create_mask_plan=self._on_fake_tensors(self._flex.create_mask_plan),
                FlexAttentionFwd=self._executor(self._flex.FlexAttentionFwd),
                FlexAttentionBwd=self._executor(self._flex.FlexAttentionBwd),
            ),
            "cudnn_sparse": types.SimpleNamespace(
                **{
                    name: self._sparse_wrapper(name)
                    for name in ("sparse_attention_forward_wrapper", "sparse_attention_backward_wrapper")
                }
            ),
        }
