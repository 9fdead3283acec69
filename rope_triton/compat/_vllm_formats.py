"""What vLLM's `kv_cache_dtype` says about a cache's bytes."""

import functools

import torch
from torch import Tensor

from rope_triton._core.torch_private import constant_result
from rope_triton._core.validators import ACTIVATIONS, describe

_UNSCALED = {"auto": ACTIVATIONS, "bfloat16": (torch.bfloat16,), "float16": (torch.float16,)}
# Everywhere else, and on AMD's gfx94x.
_E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_SCALED = {"fp8": _E4M3, "fp8_e4m3": _E4M3, "fp8_e5m2": (torch.float8_e5m2, torch.float8_e5m2fnuz)}


def typed(
    cache: Tensor, name: str, kv_cache_dtype: str, scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The cache in the dtype that it holds, and its scale. vLLM passes one even for bf16."""
    dtypes = _SCALED.get(kv_cache_dtype) or _UNSCALED.get(kv_cache_dtype)
    if dtypes is None:
        raise ValueError(
            f"kv_cache_dtype must be one of {[*_UNSCALED, *_SCALED]}, got "
            f"{describe(kv_cache_dtype)}, a format that cannot be written"
        )
    is_scaled = kv_cache_dtype in _SCALED
    if is_scaled and scale is None:
        raise TypeError(f"{name} needs its scale with kv_cache_dtype={kv_cache_dtype!r}, got None")
    if is_scaled and isinstance(cache, Tensor) and cache.dtype == torch.uint8:
        return cache.view(dtypes[1 if _fp8_is_fnuz() else 0]), scale
    if not isinstance(cache, Tensor) or cache.dtype not in dtypes:
        wanted = " or ".join(map(str, (torch.uint8,) * is_scaled + dtypes))
        raise TypeError(
            f"{name} must be {wanted} with kv_cache_dtype={kv_cache_dtype!r}, got {describe(cache)}"
        )
    return cache, scale if is_scaled else None


@constant_result
def _fp8_is_fnuz() -> bool:
    return torch.version.hip is not None and "gfx94" in _architecture()


@functools.cache
def _architecture() -> str:
    """vLLM, too, asks only the first GPU."""
    return torch.cuda.get_device_properties(0).gcnArchName if torch.cuda.is_available() else ""
