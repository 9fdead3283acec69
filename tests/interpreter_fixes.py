"""Make Triton's interpreter round as a GPU does.

Left alone it truncates fp32 to bf16, misrounds fp8 and, before Triton 3.9, rounds inside `fma`.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

DTYPES = {
    tl.float64: torch.float64,
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
    tl.float8e4b8: torch.float8_e4m3fnuz,
    tl.float8e5b16: torch.float8_e5m2fnuz,
}


def convert_float(data, source, target, rounding_mode=None):
    raw = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8))
    converted = raw.view(DTYPES[source]).to(DTYPES[target]).view(torch.uint8).numpy()
    return converted.view(f"u{DTYPES[target].itemsize}").reshape(np.shape(data))


def fused_multiply_add(_builder, x, y, z):
    wide = np.longdouble if z.data.dtype == np.float64 else np.float64
    exact = x.data.astype(wide) * y.data + z.data
    return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)


def install():
    interpreter._convert_float = convert_float
    interpreter.InterpreterBuilder.create_fma = fused_multiply_add
