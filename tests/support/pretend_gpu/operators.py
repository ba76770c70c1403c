"""PyTorch's operators on the pretend GPU: which mixes of devices they refuse, and which make the host wait."""

import sys
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cpattn.utils import torch_state

from .state import CPU, DeviceMix, is_inside_torch_distributed, is_on_gpu, place, storage_of, tensors_in, where

aten = torch.ops.aten
# The host needs their values, or the sizes of their results.
_SYNCING = {
    "_local_scalar_dense",
    "_unique2",
    "allclose",
    "bincount",
    "equal",
    "is_nonzero",
    "item",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_RECEIVING = {"recv_", "_allgather_base_", "alltoall_base_"}  # into their first argument


class _Operators(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which would put a frame between the caller and this mode

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if not self._gpu.is_on:
            return function(*arguments, **keywords)
        if function.namespace == "cpattn":  # its inside is what is being tested
            with self:
                return function.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments, **keywords)

        inputs = tensors_in(arguments, keywords)
        result_is_on_gpu = any(map(is_on_gpu, inputs))
        if keywords.get("device") is not None and keywords["device"].type == "cuda":
            result_is_on_gpu, keywords["device"] = True, CPU
        if not inputs and not result_is_on_gpu:
            result_is_on_gpu = _is_made_for_the_gpu(sys._getframe(1))
        if function is aten.copy_.default:
            result_is_on_gpu = is_on_gpu(arguments[0])
        self._check(function, inputs, arguments, keywords, result_is_on_gpu)

        self._gpu.is_on = False
        try:
            result = _on_the_cpu(function, arguments, keywords)
        finally:
            self._gpu.is_on = True
        for x in tensors_in(result) if result_is_on_gpu else ():
            place(x)
        return result

    def _check(self, function, inputs, arguments, keywords, result_is_on_gpu):
        name = function.overloadpacket.__name__
        if function.namespace == "c10d":
            self._note_transfer(name, inputs, arguments)
            return
        if result_is_on_gpu and keywords.get("generator") is not None:
            raise DeviceMix(f"{name} got a generator of the CPU, at {where()}")
        if function.is_view or "empty" in name or not any(map(is_on_gpu, inputs)):
            return
        if "attention" in name:
            self._gpu.launches[name] += 1
        if name == "copy_":
            self._check_copy(*arguments)
        elif name in _INDEXING:
            self._check_indexing(name, *arguments[:3])
        else:
            _check_devices(function, inputs, arguments)
        lacks_size = function is aten.repeat_interleave.Tensor and keywords.get("output_size") is None
        if name in _SYNCING or lacks_size:
            self._gpu.sync(name)
        for parameter, argument in _named(function, arguments, keywords):
            for x in filter(is_on_gpu, tensors_in(argument)):
                self._gpu.touch(x, parameter.alias_info is not None and parameter.alias_info.is_write, name)

    def _note_transfer(self, name, inputs, arguments):
        if self._gpu.posting is None:  # it is not cpattn's
            return
        received = tensors_in(arguments[0]) if name in _RECEIVING else []
        sent = [x for x in inputs if not any(x is each for each in received)]
        self._gpu.launch(f"NCCL's {name}", sent, received)
        self._gpu.posting += [(x, False) for x in sent] + [(x, True) for x in received]

    def _check_copy(self, target, source, non_blocking=False):
        is_asynchronous = non_blocking and getattr(storage_of(source), "is_pretend_pinned", False)
        if is_on_gpu(target) != is_on_gpu(source) and not is_asynchronous and not is_inside_torch_distributed():
            self._gpu.sync("a copy to the GPU" if is_on_gpu(target) else "a copy to the host")

    def _check_indexing(self, name, x, indices, values=None):
        indices = tensors_in(indices)
        if not is_on_gpu(x) or (values is not None and values.ndim and not is_on_gpu(values)):
            raise DeviceMix(f"{name} got tensors on cuda:0 and on the CPU, at {where()}")
        if any(index.ndim and not is_on_gpu(index) for index in indices):
            self._gpu.sync("an index on the host")
        sets_one_value = values is not None and not values.ndim  # which PyTorch does as `masked_fill_`
        if not sets_one_value and any(index.dtype == torch.bool for index in indices):
            self._gpu.sync("a boolean index")


def _named(function, arguments, keywords):
    parameters = function._schema.arguments
    by_keyword = [(each, keywords[each.name]) for each in parameters if each.name in keywords]
    return [*zip(parameters, arguments, strict=False), *by_keyword]


def _check_devices(function, inputs, arguments):
    """A CPU tensor without axes counts as a number, unless it is to be written."""
    on_host = [x for x in inputs if not is_on_gpu(x) and not x.is_meta]
    is_written = function._schema.is_mutable and any(x is arguments[0] for x in on_host)
    if (is_written or any(x.ndim for x in on_host)) and not is_inside_torch_distributed():
        raise DeviceMix(f"{function} got tensors on cuda:0 and on the CPU, at {where()}")


def _is_made_for_the_gpu(caller):
    """Of a new tensor whose maker knows the true device: autograd's zeros for an unused output, or FSDP's buffers."""
    is_autograds = caller.f_code.co_name == "_engine_run_backward"
    return is_autograds or caller.f_globals.get("__name__", "").startswith("torch.distributed.fsdp")


def _on_the_cpu(function, arguments, keywords):
    if function is aten.bmm.dtype:  # which only CUDA has
        return torch.bmm(arguments[0].to(arguments[2]), arguments[1].to(arguments[2]))
    return function(*arguments, **keywords)


def install(gpu, stack):
    observes_operators = torch_state.observes_operators

    def observes_but_for_this_mode(tensors):
        """A real GPU is no dispatch mode, so cpattn takes the same path as there."""
        if torch._C._len_torch_dispatch_stack() > 1:
            return True
        with gpu.off():
            return observes_operators(tensors)

    stack.enter_context(mock.patch.object(torch_state, "observes_operators", observes_but_for_this_mode))
    stack.enter_context(_Operators(gpu))
