"""`flashinfer.rope`. q and k are `[T, H, D]` unless a function says otherwise."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rope_triton import functions
from rope_triton.compat._common import pairing, shape_of, split_cache, with_heads
from rope_triton.compat._constants import constant
from rope_triton.compat._flashinfer_fp8 import mla_rope_quantize_fp8 as mla_rope_quantize_fp8
from rope_triton.compat._flashinfer_fp8 import rope_quantize_fp8 as rope_quantize_fp8
from rope_triton.module import Rope
from rope_triton.scaling import Linear, Llama3

type _Pair = tuple[Tensor, Tensor]


def apply_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> _Pair:
    recipe = rotary_dim, rope_theta, rope_scale
    return _rotate(functions.apply_rope, q, k, recipe, interleave, None, indptr, offsets)


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    recipe = rotary_dim, rope_theta, rope_scale
    _rotate(functions.apply_rope_, q, k, recipe, interleave, None, indptr, offsets)


def apply_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> _Pair:
    recipe = rotary_dim, rope_theta, rope_scale
    return _rotate(functions.apply_rope, q, k, recipe, interleave, pos_ids)


def apply_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    recipe = rotary_dim, rope_theta, rope_scale
    _rotate(functions.apply_rope_, q, k, recipe, interleave, pos_ids)


def apply_llama31_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> _Pair:
    recipe = rotary_dim, rope_theta, rope_scale, old_context_len, low_freq_factor, high_freq_factor
    return _rotate(functions.apply_rope, q, k, recipe, interleave, None, indptr, offsets)


def apply_llama31_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    recipe = rotary_dim, rope_theta, rope_scale, old_context_len, low_freq_factor, high_freq_factor
    _rotate(functions.apply_rope_, q, k, recipe, interleave, None, indptr, offsets)


def apply_llama31_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> _Pair:
    recipe = rotary_dim, rope_theta, rope_scale, old_context_len, low_freq_factor, high_freq_factor
    return _rotate(functions.apply_rope, q, k, recipe, interleave, pos_ids)


def apply_llama31_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    recipe = rotary_dim, rope_theta, rope_scale, old_context_len, low_freq_factor, high_freq_factor
    _rotate(functions.apply_rope_, q, k, recipe, interleave, pos_ids)


def apply_rope_with_cos_sin_cache(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> _Pair:
    """query and key are `[T, H * D]`; the cache is `[P, R]`, cosines then sines."""
    q, k = _look_up(functions.apply_rope, positions, query, key, head_size, cos_sin_cache, is_neox)
    return q.view_as(query), k.view_as(key)


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    _look_up(functions.apply_rope_, positions, query, key, head_size, cos_sin_cache, is_neox)


def _look_up(
    call: Callable[..., Any],
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> _Pair:
    q, k = with_heads(query, "query", head_size), with_heads(key, "key", head_size)
    tables = split_cache(cos_sin_cache)
    if positions is None:  # which our calls would count from 0
        raise TypeError("positions must be a tensor, got None")
    if cos_sin_cache.dtype != torch.float32:
        raise ValueError(f"cos_sin_cache must be torch.float32, got {cos_sin_cache.dtype}")
    return call(q, k, tables, positions, layout="thd", pairing=pairing(not is_neox))  # type: ignore[no-any-return]


def _rotate(
    call: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    recipe: tuple[Any, ...],
    interleave: bool,
    pos_ids: Tensor | None,
    indptr: Tensor | None = None,
    offsets: Tensor | int = 0,
) -> _Pair:
    if pos_ids is None and indptr is None:
        raise TypeError("pos_ids or indptr must be a tensor, got None")
    head_dim = int(shape_of(q, "q", 3)[-1])
    freqs = constant(_frequencies, q.device, head_dim, *recipe)
    return call(  # type: ignore[no-any-return]
        q,
        k,
        freqs,
        pos_ids,
        layout="thd",
        offset=offsets,
        cu_seqlens=indptr,
        pairing=pairing(interleave),
    )


def _frequencies(head_dim: int, rotary_dim: int | None, base: float, *scaling: Any) -> Tensor:
    scheme = Linear(*scaling) if len(scaling) == 1 else Llama3(*scaling)
    with torch.device("cpu"):
        return Rope(head_dim, base=base, rotary_dim=rotary_dim, scaling=scheme).frequencies()
