"""New q and k for a call whose shapes are known, made as cheaply as compiled code makes them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo import guards


class Outputs(NamedTuple):
    shapes: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]  # with strides, of q and any k
    allocate: Callable[[], tuple[Tensor, Tensor | None]]


def like(q: Tensor, k: Tensor | None) -> Outputs:
    shapes = tuple((tuple(x.shape), x.stride()) for x in (q, k) if x is not None)
    (q_shape, q_strides), (k_shape, k_strides), has_k = shapes[0], shapes[-1], k is not None
    dtype, device, index = q.dtype, q.device, q.device.index if q.is_cuda else None

    def anywhere(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    # These two skip the dispatcher. The first can allocate only on the current device.
    direct = {"cuda": guards._empty_strided_cuda, "cpu": guards._empty_strided_cpu}  # type: ignore[attr-defined]
    fastest = direct.get(device.type, anywhere)

    def allocate() -> tuple[Tensor, Tensor | None]:
        empty = fastest if index is None or torch._C._cuda_getDevice() == index else anywhere
        return empty(q_shape, q_strides, dtype), empty(k_shape, k_strides, dtype) if has_k else None

    return Outputs(shapes, allocate)
