"""What the adapters share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rope_triton._core.modes import as_constants, is_capturing
from rope_triton._core.torch_private import constant_result
from rope_triton.arguments import CosSin, Pairing

_constants: dict[tuple[Any, ...], Tensor] = {}


def pairing(interleaved: bool) -> Pairing:
    return "interleaved" if interleaved else "half"


def shape_of(x: Tensor, name: str, *ranks: int) -> torch.Size:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ValueError(f"{name} must have {wanted} dimensions, got shape {list(x.shape)}")
    return x.shape


def split_cache(cos_sin_cache: Tensor) -> CosSin:
    """`[P, R]` holds each position's cosines, then its sines."""
    half, odd = divmod(shape_of(cos_sin_cache, "cos_sin_cache", 2)[1], 2)
    if odd:
        raise ValueError(f"cos_sin_cache must have an even width, got {list(cos_sin_cache.shape)}")
    return CosSin(*cos_sin_cache.split_with_sizes((half, half), 1))


def with_heads(x: Tensor, name: str, token_dims: int, head_size: int) -> Tensor:
    """A view of `[tokens..., H * D]` or `[tokens..., H, D]` as the latter."""
    shape = shape_of(x, name, token_dims + 1, token_dims + 2)
    is_flat = len(shape) == token_dims + 1
    if head_size < 1 or (shape[-1] % head_size if is_flat else shape[-1] != head_size):
        raise ValueError(f"{name} must hold heads of size {head_size}, got shape {list(shape)}")
    return x.view(*shape[:-1], shape[-1] // head_size, head_size) if is_flat else x


def constant(build: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`build(*arguments)`, made once and kept for good, since a CUDA graph may hold its address."""
    return _cached(build, *as_constants(arguments))


@constant_result
def _cached(build: Callable[..., Tensor], *arguments: Any) -> Tensor:
    result = _constants.get((build, *arguments))
    if result is None:
        with torch.inference_mode(False):
            result = build(*arguments)
        # A tracer's tensor has no values, and one made during capture has none until a replay.
        if type(result) is Tensor and not is_capturing(result.device):
            _constants[build, *arguments] = result
    return result
