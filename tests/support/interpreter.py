"""Triton's interpreter, with its bf16 and FP8 arithmetic mended. It keeps those as bare integers."""

import numpy as np
import torch

from cpattn_kernels.runtime import launch


def start():
    import triton.language as tl
    from triton.runtime import interpreter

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
