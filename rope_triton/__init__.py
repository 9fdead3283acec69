"""Rotary position embedding in one Triton launch, exact at any position."""

from rope_triton import axes, compat, reference, scaling
from rope_triton._core.write_rules import UnsafeWriteError
from rope_triton.arguments import CosSin, KVCache, QKNorm
from rope_triton.functions import (
    apply_rope,
    apply_rope_,
    apply_rope_and_cache_,
    apply_rope_qkv,
    shift_cached_keys_,
)
from rope_triton.module import Rope
from rope_triton.patching import patch, unpatch

__version__ = "0.2.0"

__all__ = [
    "CosSin",
    "KVCache",
    "QKNorm",
    "Rope",
    "UnsafeWriteError",
    "apply_rope",
    "apply_rope_",
    "apply_rope_and_cache_",
    "apply_rope_qkv",
    "axes",
    "compat",
    "patch",
    "reference",
    "scaling",
    "shift_cached_keys_",
    "unpatch",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
