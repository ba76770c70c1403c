"""The kernels that are no operators of PyTorch: ours in Triton's interpreter, and the vendors' on their models."""

import types
from functools import partial
from unittest import mock

from cpattn_kernels.indexing.ranges import cdiv, next_power_of_2
from cpattn_kernels.runtime import launch

from .. import flash_models
from .state import place, tensors_in

_EXTRA = ("flash_attn_4", "cudnn_flex", "cudnn_sparse")
_WRITTEN = (
    "targets",
    "target_narrow",
    "target_fp32",
    "dq",
    "dk",
    "dv",
    "dbias",
    "sums",
    "dnumbers",
    "k_pool",
    "v_pool",
)  # the arguments of our kernels
_MOST_CELLS = 4096  # of a program of the row kernels


def _with_few_programs(each):
    """The interpreter takes about as long for a large tile as for a small one."""
    if "BLOCK_CELLS" not in each.arguments:
        return each
    cells = each.arguments["cells"]
    block = min(next_power_of_2(cells), _MOST_CELLS)
    return each._replace(programs=cdiv(cells, block), arguments=each.arguments | {"BLOCK_CELLS": block})


def _install_triton(gpu, stack):
    run = launch.run

    def run_checked(each):
        names = (*_WRITTEN, "out", "lse") if each.kernel.endswith("forward") else _WRITTEN
        written = tensors_in([each.arguments.get(name) for name in names])
        gpu.launch(each.kernel, tensors_in(each.arguments), written)
        with gpu.off():
            run(_with_few_programs(each))

    stack.enter_context(mock.patch.object(launch, "run", run_checked))


def _as_kernel(gpu, name, model, real, written=slice(0)):
    """A function that runs `real`, if there is one, and then `model`. Both see CPU tensors."""

    def call(*arguments, **keywords):
        gpu.launch(name, tensors_in(arguments, keywords), tensors_in(arguments[written]))
        with gpu.off():
            if real is not None:
                real(*arguments, **keywords)
            results = model(*arguments, **keywords)
        for x in tensors_in(results):
            place(x)
        return results

    return call


def _functions(entries, gpu, model, real):
    kernels = {name: _as_kernel(gpu, name, getattr(model, name), getattr(real, name, None)) for name in entries}
    return types.SimpleNamespace(**kernels)


def _cudnn_flex(gpu, model, real):
    real_plans = {}  # by the model's

    def create_mask_plan(*arguments, **keywords):
        gpu.launch("create_mask_plan", tensors_in(arguments), [])
        gpu.sync("create_mask_plan")
        with gpu.off():
            plan = model.create_mask_plan(*arguments, **keywords)
            if real is not None:
                real_plans[plan] = real.create_mask_plan(*arguments, **keywords)
        return plan

    def with_real_plans(function):
        def call(*arguments, **keywords):
            is_plan = [isinstance(x, model.create_mask_plan) for x in arguments]
            return function(
                *(real_plans[x] if is_it else x for x, is_it in zip(arguments, is_plan, strict=True)), **keywords
            )

        return call

    def executor_class(name, written):
        def make(*samples, **keywords):
            with gpu.off():
                executors = [getattr(model, name)(*samples, **keywords)]
                if real is not None:
                    executors.append(with_real_plans(getattr(real, name))(*samples, **keywords))
                for each in executors:
                    each.compile()
            real_execute = None if real is None else with_real_plans(executors[1].execute)
            return types.SimpleNamespace(
                compile=lambda: None,
                workspace_size=max(each.workspace_size for each in executors),
                execute=_as_kernel(gpu, name, executors[0].execute, real_execute, written),
            )

        return make

    return types.SimpleNamespace(
        create_mask_plan=create_mask_plan,
        FlexAttentionFwd=executor_class("FlexAttentionFwd", written=slice(3, 6)),
        FlexAttentionBwd=executor_class("FlexAttentionBwd", written=slice(6, 9)),
    )


def install(gpu, stack, extra, vendors):
    _install_triton(gpu, stack)
    for name in ("torch_flash", "cudnn"):
        flash_models.INSTALLERS[name](stack)
    real = {} if vendors is None else vendors.modules()
    wrappers = {
        "flash_attn_4": partial(_functions, ("_flash_attn_fwd", "_flash_attn_bwd")),
        "cudnn_flex": _cudnn_flex,
        "cudnn_sparse": partial(_functions, ("sparse_attention_forward_wrapper", "sparse_attention_backward_wrapper")),
    }
    modules = {
        name: wrappers[name](gpu, flash_models.INSTALLERS[name](stack), real.get(name)) for name in _EXTRA if extra
    }
    stack.enter_context(flash_models.installed(modules))
