"""Refuse calls whose memory is gone, or whose result would depend on the order of their writes."""

import functools
import operator
from typing import Any

from torch import Tensor

from rope_triton._core import overlap
from rope_triton._core.call import Call
from rope_triton._core.overlap import Region
from rope_triton._core.symbols import peek

# A tensor may be its own output, if the two are the very same view.
_SOURCES = {"q_out": ("q", "q_grad"), "k_out": ("k", "k_grad"), "v_out": ("v",)}


def is_in_storage(x: Tensor) -> bool:
    """FSDP and offloading hooks free a storage under its tensors."""
    if x.is_meta or x.numel() == 0:
        return True
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return bool((x.storage_offset() + last + 1) * x.element_size() <= x.untyped_storage().nbytes())


def check_storages(call: Call) -> None:
    for field, x in call.operands().items():
        if not is_in_storage(x):
            raise ValueError(
                f"{call.name_of(field)} must have its memory, got shape {list(x.shape)} on a "
                f"storage of {x.untyped_storage().nbytes()} bytes (was it freed or resized?)"
            )


def is_empty(x: Any) -> bool:
    """Empty tensors are rare, so only their plans pay for asking."""
    return peek(x.numel()) == 0 and bool(x.numel() == 0)


def check_writes(call: Call, v: Any = None) -> None:
    """`v` is that of a packed qkv, which the call returns without reading it."""
    given = call.operands() | ({} if v is None else {"v": v})
    operands = {field: x for field, x in given.items() if not is_empty(x)}
    written = [field for field in call.written() if field in operands]
    for field in written:
        if not overlap.has_own_elements(x := operands[field]):
            raise ValueError(
                f"{call.name_of(field)} is written in place, so its elements must not share memory "
                f"(is it expanded?), got shape {list(x.shape)} with strides {list(x.stride())}; "
                "apply_rope reads such tensors"
            )
    if not written or call.q.device.type == "meta":
        return
    regions = {field: Region.at(*overlap.geometry(x)) for field, x in operands.items()}
    for field in written:
        own = regions.pop(field)
        for other, region in regions.items():
            if other in _SOURCES.get(field, ()) and peek(same := _is_same(own, region)) and same:
                continue
            if not overlap.are_apart(own, region):
                raise ValueError(
                    f"{call.name_of(field)} is written in place, so it must not overlap "
                    f"{call.name_of(other)}, got views that share memory and start "
                    f"{abs(peek(region.start - own.start))} bytes apart"
                )


def _is_same(a: Region, b: Region) -> Any:
    steps = zip(a.shape, a.strides, b.strides, strict=True)
    alike = ((own == other) | (size == 1) for size, own, other in steps)
    return functools.reduce(operator.and_, alike, a.start == b.start)
