"""What the checks of a rotation and of a cache have in common."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from rope_triton._core.call import Call
from rope_triton._core.symbols import peek


def require(
    call: Call, field: str, dtypes: Collection[torch.dtype], fits: Any, shape: object
) -> None:
    x, name = getattr(call, field), call.name_of(field)
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {x.dtype}")
    if not fits:
        raise ValueError(f"{name} must have shape {shape}, got {list(x.shape)}")


def is_like_q(call: Call, x: Any, free: str) -> bool:
    """Whether x has q's shape, but for the dimensions whose letters are `free`."""
    return x.ndim == call.q.ndim and all(
        letter in free or size == own
        for letter, size, own in zip(call.layout, x.shape, call.q.shape, strict=True)
    )


def rows_of(batch: Any) -> str:
    return "1" if peek(batch) == 1 else f"{batch} or 1"


def token_shapes(call: Call, shape: Sequence[Any], lead: str = "") -> tuple[Any, str]:
    """Whether a shape has an entry for each token, and the shapes that do."""
    batch, length, _, _ = call.sizes
    fits: Any = 1 <= len(shape) <= 2 and bool(shape[-1] == length)
    if len(shape) == 2:
        fits &= (shape[0] == 1) | (shape[0] == batch)
    wanted = f"[{lead}{length}]"
    if call.layout != "thd":
        wanted += f" or [{lead}{rows_of(batch)}, {length}]"
    return fits, f"{wanted} in layout {call.layout!r}"
