"""`vllm._custom_ops`"""

import torch
from torch import Tensor

from rope_triton.arguments import Layout, QKNorm
from rope_triton.compat._common import constant, pairing, shape_of, split_cache, with_heads
from rope_triton.functions import apply_rope_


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
        with_heads(query, "query", token_dims, head_size),
        None if key is None else with_heads(key, "key", token_dims, head_size),
        split_cache(cos_sin_cache),
        positions,
        layout=layout,
        pairing=pairing(not is_neox),
        rotary_start=rope_dim_offset,
        inverse=inverse,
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
    counts = (num_heads_q, num_heads_k, num_heads_v)
    if min(counts) < 0 or shape_of(qkv, "qkv", 2)[1] != sum(counts) * head_dim:
        raise ValueError(
            f"qkv must hold {counts} heads of size {head_dim}, got shape {list(qkv.shape)}"
        )
    heads = with_heads(qkv, "qkv", 1, head_dim)
    apply_rope_(
        heads[:, :num_heads_q],
        heads[:, num_heads_q : num_heads_q + num_heads_k],
        constant(_no_turn, head_dim, qkv.device)
        if cos_sin_cache is None
        else split_cache(cos_sin_cache),
        position_ids,
        layout="thd",
        pairing=pairing(not is_neox),
        norm=QKNorm(q_weight, k_weight, eps),
    )


def _no_turn(head_dim: int, device: torch.device) -> Tensor:
    return torch.zeros(head_dim // 2, dtype=torch.float32, device=device)
