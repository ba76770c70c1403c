"""Triton's interpreter, with its bf16 and FP8 arithmetic mended. It keeps those as bare integers."""

from dataclasses import replace

import numpy as np
import torch

from cpattn_kernels.runtime import launch


def _spare_repeated_work(interpreter):
    """This halves the time of a launch, and changes nothing that it computes or checks."""
    patch_language, numpy_dtype = interpreter._patch_lang, interpreter._get_np_dtype
    run = interpreter.GridExecutor.__call__
    patched_for, dtypes = set(), {}

    def patch_once_per_launch(function):
        """The interpreter would search all of `triton.language` again in every call of a device function."""
        if function.__module__ not in patched_for:
            patched_for.add(function.__module__)
            return patch_language(function)

    def run_anew(*arguments, **keywords):
        patched_for.clear()
        return run(*arguments, **keywords)

    def remembered_dtype(kind):
        name = kind.scalar.name
        if name not in dtypes:
            dtypes[name] = numpy_dtype(kind)
        return dtypes[name]

    interpreter._patch_lang, interpreter._get_np_dtype = patch_once_per_launch, remembered_dtype
    interpreter.GridExecutor.__call__ = run_anew
    # It would test each integer operation for overflow, and then drop the answer unless `debug` is set.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def start():
    import triton.language as tl
    from triton.runtime import interpreter

    _spare_repeated_work(interpreter)
    builder, convert = interpreter.InterpreterBuilder, interpreter._convert_float
    dot = builder.create_dot
    narrow = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}

    def convert_float(values, source, target, rounding):
        if source.name in narrow and target == tl.float32:
            return torch.from_numpy(np.array(values)).view(narrow[source.name]).float().numpy()
        if source == tl.float32 and target.name in narrow:
            rounded = torch.from_numpy(np.array(values)).to(narrow[target.name])
            return rounded.view(torch.uint8 if rounded.itemsize == 1 else torch.uint16).numpy()
        return convert(values, source, target, rounding)

    def widen(x):
        if x.dtype.scalar.name not in narrow:
            return x
        return interpreter.TensorHandle(convert_float(x.data, x.dtype.scalar, tl.float32, None), tl.float32)

    def convert_argument(x):
        if isinstance(x, bool):  # Triton 3.6's interpreter takes it for a 32-bit integer, and fails
            return tl.tensor(interpreter.TensorHandle(np.array([x]), tl.int1), tl.int1)
        return convert_other(x)

    convert_other, interpreter._implicit_cvt = interpreter._implicit_cvt, convert_argument
    interpreter._convert_float = convert_float
    builder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    refusal = launch.refusal
    launch.refusal = lambda device, dtype: refusal(device, torch.float16 if dtype == torch.bfloat16 else dtype)
    launch.has_fp8 = lambda device: True
