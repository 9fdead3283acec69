"""Tensors that our calls need and upstream's signatures lack, made without a launch a call."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rope_triton._core.modes import as_constants, is_capturing
from rope_triton._core.torch_private import constant_result, is_watched_past_guards

MOST_CONSTANTS = 256  # dynamic NTK asks for another base at every length
FEWEST_INTEGERS = 2**16

_ready: dict[tuple[Any, ...], Tensor] = {}
_captured: dict[int, Tensor] = {}  # CUDA graphs hold these addresses for good


def constant(build: Callable[..., Tensor], device: torch.device, *arguments: Any) -> Tensor:
    """`build(*arguments)`, which is a short fp32 tensor, on the device."""
    if is_watched_past_guards():  # a tracer's tensors cannot be kept
        if not torch.compiler.is_dynamo_compiling():
            return build(*arguments).to(device, non_blocking=True)
        values = _as_numbers(build, *as_constants(arguments))
        return torch.tensor(values, dtype=torch.float32, device=device)
    found = _ready.get(key := (build, device, arguments))
    if found is None:
        with torch.inference_mode(False):
            found = _upload(build(*arguments), device)
        if len(_ready) >= MOST_CONSTANTS:
            _make_room()
        _ready[key] = found
    elif is_capturing(device):
        _captured[id(found)] = found
    return found


def counting(device: torch.device, *shape: int) -> Tensor:
    """0, 1, 2 and so on, in this shape."""
    if is_watched_past_guards():
        return torch.arange(math.prod(shape), dtype=torch.int32, device=device).view(shape)
    return _counting(device, shape)


@functools.lru_cache(maxsize=8)  # a step's layers all ask for the same
def _counting(device: torch.device, shape: tuple[int, ...]) -> Tensor:
    count = math.prod(shape)
    with torch.inference_mode(False):
        return _integers(device, max(FEWEST_INTEGERS, 1 << count.bit_length()))[:count].view(shape)


@functools.cache  # for good, as a CUDA graph may hold the address; each is twice the last
def _integers(device: torch.device, count: int) -> Tensor:
    return _upload(torch.arange(count, dtype=torch.int32, device="cpu"), device)


def _upload(values: Tensor, device: torch.device) -> Tensor:
    if is_capturing(device):
        raise RuntimeError(
            "this call uploads a small table once, which a CUDA graph cannot capture. "
            "Make the same call before capturing."
        )
    return values.to(device)  # waiting for the copy makes it safe on every stream


@constant_result
def _as_numbers(build: Callable[..., Tensor], *arguments: Any) -> tuple[float, ...]:
    """Dynamo has room for only one constant tensor from each function."""
    return tuple(build(*arguments).tolist())


def _make_room() -> None:
    oldest = list(_ready)[: MOST_CONSTANTS // 2]
    for device in {key[1] for key in oldest if key[1].type == "cuda"}:
        torch.cuda.synchronize(device)  # any stream may still be reading them
    for key in oldest:
        _ready.pop(key, None)
