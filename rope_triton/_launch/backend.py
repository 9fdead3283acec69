"""Which tensors run the Triton kernels, and which the PyTorch reference."""

import functools
import importlib.util
import os

import torch

from rope_triton._core.torch_private import constant_result

VARIABLE = "ROPE_TRITON_BACKEND"


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@constant_result
def uses_kernel(device: torch.device) -> bool:
    setting = os.environ.get(VARIABLE) or "auto"
    if setting not in ("auto", "triton", "reference"):
        raise ValueError(f"{VARIABLE} must be 'auto', 'triton' or 'reference', got {setting!r}")
    if setting == "reference" or device.type not in ("cuda", "cpu"):
        return False
    if not has_triton():
        if setting == "triton":
            raise RuntimeError(f"{VARIABLE}=triton, but Triton is not installed")
        return False
    return device.type == "cuda" or setting == "triton" or _interpreter_requested()


def _interpreter_requested() -> bool:
    if not os.environ.get("TRITON_INTERPRET"):
        return False
    import triton

    return bool(triton.knobs.runtime.interpret)
