"""From the public calls' arguments to a packed call, in the order of `call.py`'s fields."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rope_triton._core.call import WRITE, Packed
from rope_triton._core.validators import describe
from rope_triton.arguments import CosSin, KVCache, PaddedCosSin, QKNorm

_NO_NORM = QKNorm(None, None, None)


def pack_rotation(
    job: str,
    q: Tensor,
    k: Tensor | None,
    freqs: Any,
    positions: Tensor | None,
    layout: str,
    offset: Any,
    cu_seqlens: Tensor | None,
    pairing: str,
    rotary_start: Any,
    scale: float,
    axes: Sequence[int] | None,
    inverse: bool,
    norm: QKNorm | None,
    q_gain: Any,
    out: Any,
    pdl: bool = False,
    kv_heads: int = 0,
    in_full: bool = False,
) -> Packed:
    """`in_full` leaves no field out, so that more can follow."""
    sin = offsets = None
    per_channel = pads = False
    if isinstance(freqs, CosSin):
        pads = isinstance(freqs, PaddedCosSin)
        freqs, sin, per_channel = freqs
        if freqs is None or sin is None:
            raise TypeError("CosSin.cos and CosSin.sin must be tensors, got None")
    if type(offset) is not int:
        offsets, offset = split_offset(offset, "offset")
    if axes is not None and type(axes) is not tuple:
        axes = as_ints(axes, "axes")
    if type(rotary_start) is list:
        rotary_start = tuple(rotary_start)
    tensors: tuple[Any, ...] = (q, k, freqs, sin, positions, offsets, cu_seqlens)
    options: tuple[Any, ...] = (
        job if out is None else WRITE,
        layout, pairing, rotary_start, scale, axes, inverse, pdl, kv_heads, per_channel, pads,
    )  # fmt: skip
    if norm is None and q_gain is None and out is None and not in_full:
        return tensors, options, offset

    if norm is not None and not isinstance(norm, QKNorm):
        raise TypeError(f"norm must be a QKNorm, got {describe(norm)}")
    q_weight, k_weight, eps, weight_offset, q_bias, k_bias, center, over, after = (
        _NO_NORM if norm is None else norm
    )
    if k is None and not kv_heads:
        k_weight = k_bias = None
    q_gain, gain_number = (q_gain, None) if isinstance(q_gain, Tensor) else (None, q_gain)
    outs = (None, None, None) if out is None else _outs(out, k is not None or kv_heads > 0, in_full)
    return (
        (*tensors, q_gain, q_weight, k_weight, q_bias, k_bias, *outs),
        (*options, gain_number, norm is not None, eps, weight_offset, center, over, after),
        offset,
    )


def _outs(out: Any, has_k: bool, with_cache: bool) -> tuple[Any, ...]:
    if not isinstance(out, (tuple, list)) or not 2 <= len(out) <= (3 if with_cache else 2):
        raise TypeError(f"out must be (q_out, k_out), got {describe(out)}")
    if not with_cache and (out[0] is None or (out[1] is not None) != has_k):
        raise TypeError(
            "out must hold a tensor for q, and one for k just where there is a k, "
            f"got ({describe(out[0])}, {describe(out[1])})"
        )
    return out[0], out[1], out[2] if len(out) > 2 else None


def with_cache(
    call: Packed,
    v: Tensor | None,
    cache: KVCache,
    slots: Tensor | None,
    q_fp8: Tensor | None,
    q_scale: Any,
    q_nope: Any,
    write_q: bool,
    write_k: bool,
) -> Packed:
    check_cache_type(cache)
    if q_nope is None:
        q_nope = (None, None)
    elif not isinstance(q_nope, tuple) or len(q_nope) != 2 or any(x is None for x in q_nope):
        raise TypeError(f"q_nope must be a tensor and an fp8 tensor, got {describe(q_nope)}")
    k_cache, v_cache, k_scale, v_scale = cache
    k_number = v_number = q_number = None
    if not (k_scale is None or isinstance(k_scale, Tensor)):
        k_scale, k_number = None, k_scale
    if not (v_scale is None or isinstance(v_scale, Tensor)):
        v_scale, v_number = None, v_scale
    if not (q_scale is None or isinstance(q_scale, Tensor)):
        q_scale, q_number = None, q_scale
    tensors, options, offset = call
    return (
        (*tensors, v, slots, k_cache, v_cache, k_scale, v_scale, q_fp8, q_scale, *q_nope),
        (*options, write_q, write_k, k_number, v_number, q_number),
        offset,
    )


def check_cache_type(cache: Any) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, got {describe(cache)}")
    if cache.k is None:
        raise TypeError("cache.k must be a tensor, got None")


def as_ints(values: Any, name: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values.tolist() if isinstance(values, Tensor) else values))
    except TypeError:
        raise TypeError(f"{name} must be a sequence of ints, got {describe(values)}") from None


def split_offset(value: Any, name: str) -> tuple[Tensor | None, Any]:
    if isinstance(value, Tensor):
        return value, 0
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
        return None, value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int or a tensor, got {describe(value)}")
    return None, operator.index(value)
