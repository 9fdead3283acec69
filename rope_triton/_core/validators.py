"""Checks of single values, and the library's limits."""

import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

MAX_HEAD_DIM = 2048
MAX_NORMED_TOKEN = 16_384  # channels of q, or of k, in a norm over a whole token
MAX_TOKENS = 2**30
MAX_AXES = 8
MAX_OFFSET = 2**32

ACTIVATIONS = (torch.bfloat16, torch.float16, torch.float32)
FLOATS = (*ACTIVATIONS, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
INDICES = (torch.int32, torch.int64)
FP32_MAX = torch.finfo(torch.float32).max


def describe(value: object) -> str:
    """A value as an error message shows it."""
    if hasattr(value, "dtype") and hasattr(value, "stride"):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"  # type: ignore[attr-defined]
    if isinstance(value, int) and abs(value) >= 10**80:
        return f"an int of {value.bit_length()} bits"
    text = repr(value)
    return text if len(text) <= 80 else f"a {type(value).__name__}"


def is_strided(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {describe(value)}")
    if not is_strided(value):
        kind = "a nested tensor" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a strided tensor, got {kind}")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {describe(value)}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {describe(value)}")


def check_int(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {describe(value)}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {describe(value)}")


def check_number(name: str, value: Any, most: float = sys.float_info.max) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, got {describe(value)}")
    if not -most <= value <= most:
        raise ValueError(f"{name} must be finite, got {describe(value)}")


def check_fp32(name: str, value: Any) -> None:
    check_number(name, value, FP32_MAX)


def check_eps(name: str, value: Any) -> None:
    check_fp32(name, value)
    if value < 0:
        raise ValueError(f"{name} must not be negative, got {value}")


def check_divisor(name: str, value: Any) -> None:
    check_fp32(name, value)
    if value < 1 / FP32_MAX:
        raise ValueError(f"{name} must be positive, got {value}")


def check_starts(name: str, value: Any) -> None:
    """One start, or one for q and one for k."""
    if isinstance(value, tuple) and len(value) != 2:
        raise ValueError(f"{name} must be an int or (q_start, k_start), got {describe(value)}")
    for start in value if isinstance(value, tuple) else (value,):
        check_int(name, start, 0)


def check_axes(name: str, axes: tuple[int, ...]) -> None:
    for axis in axes:
        if type(axis) is not int or not 0 <= axis < MAX_AXES:
            raise ValueError(
                f"{name} must hold ints from 0 to {MAX_AXES - 1}, got {describe(axis)}"
            )


def check_axis_count(axes: tuple[int, ...], pairs: int) -> None:
    if len(axes) != pairs:
        raise ValueError(f"axes must have one entry a frequency, {pairs}, got {len(axes)}")


def check_rotary_span(start: int, width: int, head_dim: int) -> None:
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(f"the head size must be at most {MAX_HEAD_DIM}, got {head_dim}")
    if start + width > head_dim:
        raise ValueError(
            f"freqs turn {width} channels from rotary_start={start}, "
            f"but a head has only {head_dim}; there is one frequency for each pair of channels"
        )
