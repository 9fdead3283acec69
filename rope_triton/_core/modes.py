"""Questions about a call's tensors and about what torch is doing, beyond `torch_private`'s."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def all_plain(tensors: Sequence[Any]) -> bool:
    """Whether the tensors' memory holds their values: no subclass and no lazy negation."""
    return all(x is None or (type(x) in PLAIN_TYPES and not x.is_neg()) for x in tensors)


def needs_grad(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def is_dtensor(x: object) -> bool:
    # Importing the module takes a second, and no DTensor can exist before someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def as_constants(value: Any) -> Any:
    """With `dynamic=True` even options are symbolic, which makes the compiler start over."""
    if not torch.compiler.is_dynamo_compiling():
        return value
    if isinstance(value, tuple):
        return tuple(as_constants(x) for x in value)
    guard = torch.fx.experimental.symbolic_shapes.guard_scalar
    return guard(value) if isinstance(value, (int, float)) else value
