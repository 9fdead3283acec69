"""`vllm._custom_ops`, and `triton_mrope` from its rotary layers."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from rope_triton._core.modes import as_constants
from rope_triton._core.validators import FP8, describe
from rope_triton.arguments import CosSin, KVCache, Layout, QKNorm
from rope_triton.compat._common import (
    allows_any_strides,
    pairing,
    shape_of,
    split_cache,
    with_heads,
)
from rope_triton.compat._constants import counting
from rope_triton.compat._vllm_formats import typed
from rope_triton.functions import apply_rope_, apply_rope_and_cache_


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """In place. positions is `[T]` or `[B, S]`; query and key add `[H * D]` or `[H, D]` to that."""
    token_dims = len(shape_of(positions, "positions", 1, 2))
    layout: Layout = "thd" if token_dims == 1 else "bshd"
    apply_rope_(
        with_heads(query, "query", head_size, token_dims),
        None if key is None else with_heads(key, "key", head_size, token_dims),
        split_cache(cos_sin_cache),
        positions,
        layout=layout,
        pairing=pairing(not is_neox),
        rotary_start=rope_dim_offset,
        inverse=bool(inverse),
    )


def fused_qk_norm_rope(
    qkv: Tensor,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor | None,
    is_neox: bool,
    position_ids: Tensor | None,
    forced_token_heads_per_warp: int = -1,
) -> None:
    """In place on `[T, (Hq + Hk + Hv) * D]`. Without a cache and positions it only normalises."""
    if forced_token_heads_per_warp != -1:
        raise ValueError(
            "forced_token_heads_per_warp must be -1, since the tuner chooses the tile, "
            f"got {forced_token_heads_per_warp}"
        )
    if (cos_sin_cache is None) != (position_ids is None):
        raise ValueError("cos_sin_cache and position_ids must both be given, or neither; got one")
    q, k = _leading_heads(qkv, num_heads_q, num_heads_k, num_heads_v, head_dim)
    apply_rope_(
        q,
        k,
        None if cos_sin_cache is None else split_cache(cos_sin_cache),
        position_ids,
        layout="thd",
        pairing=pairing(not is_neox),
        norm=QKNorm(q_weight, k_weight, eps),
    )


def fused_qknorm_rope_cache(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    rotary_dim: int,
    eps: float,
    norm_weight_bias: float = 0.0,
    *,
    q_dtype: torch.dtype | None = None,
    kv_cache_dtype: str = "auto",
    q_scale: float = 1.0,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Norm and rotate `[T, (Hq + 2 * Hk) * D]` into a new q, k and v, and cache k and v.

    A scale counts only where its tensor is fp8. With `rotary_dim=0` nothing turns.
    """
    key_cache, k_scale = typed(key_cache, "key_cache", kv_cache_dtype, k_scale)
    value_cache, v_scale = typed(value_cache, "value_cache", kv_cache_dtype, v_scale)
    shape_of(slot_mapping, "slot_mapping", 1)
    counts = (num_q_heads, num_kv_heads, num_kv_heads)
    tokens = _count_tokens(qkv, *counts, head_dim)
    q, k, v = qkv.view(tokens, sum(counts), head_dim).split_with_sizes(counts, 1)
    quantizes = q_dtype is not None and q_dtype != qkv.dtype
    if quantizes and q_dtype not in FP8:
        raise TypeError(f"q_dtype must be None, {qkv.dtype} or fp8, got {describe(q_dtype)}")
    dense = torch.contiguous_format
    q_out = torch.empty_like(q, dtype=q_dtype, memory_format=dense)
    k_out = torch.empty_like(k, memory_format=dense)
    v_out = torch.empty_like(k_out)
    apply_rope_and_cache_(
        q,
        k,
        v,
        KVCache(key_cache, value_cache, k_scale, v_scale),
        slot_mapping,
        _leading_pairs(cos_sin_cache, rotary_dim) if rotary_dim else None,
        positions if rotary_dim else None,
        norm=QKNorm(q_weight, k_weight, eps, norm_weight_bias),
        out=(None if quantizes else q_out, k_out, v_out),
        q_fp8=q_out if quantizes else None,
        q_scale=q_scale if quantizes else None,
        write_q=not quantizes,
    )
    return q_out.flatten(1), k_out.flatten(1), v_out.flatten(1)


def concat_and_cache_mla_rope_fused(
    positions: Tensor,
    q_pe: Tensor,
    k_pe: Tensor,
    kv_c: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    slot_mapping: Tensor,
    kv_cache: Tensor,
    kv_cache_dtype: str,
    kv_cache_scale: Tensor,
) -> None:
    """Rotate q_pe `[T, H, R]` and k_pe `[T, R]` in place, and cache kv_c `[T, C]` and k_pe.

    kv_cache is `[blocks, block_size, C + R]`. Tokens past `slot_mapping` are left as they are.
    """
    kv_cache, scale = typed(kv_cache, "kv_cache", kv_cache_dtype, kv_cache_scale)
    (tokens, width), rank = shape_of(k_pe, "k_pe", 2), shape_of(kv_c, "kv_c", 2)[1]
    if shape_of(kv_cache, "kv_cache", 3)[2] != rank + width:
        raise ValueError(
            f"kv_cache must be [blocks, block_size, {rank} + {width}], "
            f"got shape {list(kv_cache.shape)}"
        )
    if (count := shape_of(slot_mapping, "slot_mapping", 1)[0]) < tokens:
        positions, q_pe, k_pe, kv_c = (x[:count] for x in (positions, q_pe, k_pe, kv_c))
    latents, keys = kv_cache.unsqueeze(2).split_with_sizes((rank, width), 3)
    apply_rope_and_cache_(
        q_pe,
        k_pe.unsqueeze(1),
        kv_c.unsqueeze(1),
        KVCache(keys, latents, scale, scale),
        slot_mapping,
        split_cache(cos_sin_cache, width),
        positions,
        pairing=pairing(not is_neox),
    )


def triton_mrope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    mrope_section: Sequence[int],
    head_size: int,
    rotary_dim: int,
    mrope_interleaved: bool,
    is_neox_style: bool,
) -> tuple[Tensor, Tensor]:
    """In place on `[T, H * D]`. cos and sin are `[3, T, R / 2]`, with a row for each axis."""
    q_heads, k_heads = with_heads(q, "q", head_size), with_heads(k, "k", head_size)
    tokens, pairs = q.shape[0], rotary_dim // 2
    table = (3, tokens, pairs)
    if shape_of(cos, "cos") != table or shape_of(sin, "sin") != table or rotary_dim % 2:
        raise ValueError(
            f"cos and sin must have shape [3, {tokens}, {rotary_dim / 2:g}], "
            f"got {list(cos.shape)} and {list(sin.shape)}"
        )
    if torch.compiler.is_dynamo_compiling():
        count, axes = _find_axes(*as_constants((pairs, mrope_interleaved, *mrope_section)))
    else:
        count, axes = _known_axes(pairs, mrope_interleaved, *mrope_section)
    # As one table of 3T rows, in which token t's position on axis a is a * T + t.
    apply_rope_(
        q_heads,
        k_heads,
        CosSin(cos.flatten(0, 1), sin.flatten(0, 1)),
        counting(q.device, count, tokens),
        layout="thd",
        pairing=pairing(not is_neox_style),
        axes=axes,
    )
    return q, k


def _count_tokens(qkv: Tensor, q: int, k: int, v: int, size: int) -> int:
    shape = shape_of(qkv, "qkv", 2)
    if q < 0 or k < 0 or v < 0 or size < 1 or shape[1] != (q + k + v) * size:
        raise ValueError(f"qkv must hold {q, k, v} heads of size {size}, got shape {list(shape)}")
    return shape[0]


def _leading_heads(qkv: Tensor, q: int, k: int, v: int, size: int) -> tuple[Tensor, Tensor]:
    """Views of q and k, but not from a split, which autograd would forbid changing."""
    tokens = _count_tokens(qkv, q, k, v, size)
    if not allows_any_strides(qkv):
        heads = qkv.view(tokens, q + k + v, size)
        return heads[:, :q], heads[:, q : q + k]
    row, step = qkv.stride()
    strides, k_start = (row, size * step, step), qkv.storage_offset() + q * size * step
    return (
        qkv.as_strided((tokens, q, size), strides),
        qkv.as_strided((tokens, k, size), strides, k_start),
    )


def _leading_pairs(cos_sin_cache: Tensor, rotary_dim: int) -> CosSin:
    tables, width = split_cache(cos_sin_cache), cos_sin_cache.shape[1]
    if rotary_dim == width:
        return tables
    if not 0 < rotary_dim < width or rotary_dim % 2:
        raise ValueError(
            f"rotary_dim must be even, from 0 to cos_sin_cache's width of {width}, got {rotary_dim}"
        )
    return CosSin(tables.cos[:, : rotary_dim // 2], tables.sin[:, : rotary_dim // 2])


def _find_axes(pairs: int, interleaved: bool, *section: int) -> tuple[int, tuple[int, ...]]:
    """How many axes the pairs reach, and each pair's. The sections need not add up to `pairs`."""
    if len(section) != 3 or min(section) < 0:
        raise ValueError(f"mrope_section must be three counts, [t, h, w], got {list(section)}")
    if interleaved:
        axes = [i % 3 if i // 3 < section[i % 3] else 0 for i in range(pairs)]
    else:
        axes = [sum(i >= end for end in (section[0], sum(section[:2]))) for i in range(pairs)]
    return max([0, *axes]) + 1, tuple(axes)


_known_axes = functools.lru_cache(maxsize=64)(_find_axes)
