"""Every layout, seen as [batch, row, head, channel]."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

# Where each layout keeps those four dimensions; None for one that it lacks.
DIMENSIONS: dict[str, tuple[int | None, int, int | None, int]] = {
    "bshd": (0, 1, 2, 3),
    "bhsd": (0, 2, 1, 3),
    "sbhd": (1, 0, 2, 3),
    "thd": (None, 0, 1, 2),
    "bsd": (0, 1, None, 2),
}


def reorder(values: Sequence[Any], layout: str, missing: int) -> list[Any]:
    return [missing if dim is None else values[dim] for dim in DIMENSIONS[layout]]


def sizes(x: Any, layout: str) -> list[Any]:
    return reorder(x.shape, layout, 1)


def strides(x: Any, layout: str) -> list[Any]:
    return reorder(x.stride(), layout, 0)


def from_bshd(x: Tensor, layout: str) -> Tensor:
    if len(layout) == 3:
        return x.squeeze(0 if layout == "thd" else 2)
    if layout == "bshd":
        return x
    return x.transpose(1, 2) if layout == "bhsd" else x.transpose(0, 1)


def split_heads(packed: Any, layout: str, kv_heads: int) -> Sequence[Any]:
    """Views of q, k and v."""
    dim = layout.index("h")
    return packed.split_with_sizes((int(packed.shape[dim]) - 2 * kv_heads, kv_heads, kv_heads), dim)  # type: ignore[no-any-return]


def by_token(values: Sequence[Any], has_axes: bool, missing: int) -> list[Any]:
    """The shape or strides of positions, or of anything shaped so, as [axis, batch, row]."""
    first, rest = (values[0], values[1:]) if has_axes else (missing, values)
    return [first, *[missing] * (2 - len(rest)), *rest]


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """For a tensor without gaps, whose dimensions lie in this order from the outermost."""
    strides, extent = [1] * len(shape), 1
    for dim in reversed(order):
        strides[dim], extent = extent, extent * shape[dim]
    return strides


def to_bshd(x: Tensor, layout: str) -> Tensor:
    return x.unsqueeze(0 if layout == "thd" else 2) if len(layout) == 3 else from_bshd(x, layout)
