"""`sglang.kernels.ops.attention.rope`"""

from dataclasses import dataclass

from torch import Tensor

from rope_triton._core.validators import ACTIVATIONS, describe
from rope_triton.arguments import KVCache
from rope_triton.compat._common import pairing, shape_of, split_cache, with_heads
from rope_triton.functions import apply_rope_, apply_rope_and_cache_


@dataclass
class FusedSetKVBufferArg:
    """`[T, Hk * D]` values, two `[slots, Hk * D]` pools, and each token's slot.

    SGLang's own class serves as well.
    """

    value: Tensor
    k_buffer: Tensor
    v_buffer: Tensor
    cache_loc: Tensor


def apply_rope_with_cos_sin_cache_inplace(
    q: Tensor,
    k: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    *,
    is_neox: bool,
    rope_dim: int = 0,
    fused_args: FusedSetKVBufferArg | None = None,
) -> None:
    """In place on `[T, H, D]`. With `fused_args`, k and the values also go into their pools."""
    tables, pairs = split_cache(cos_sin_cache, rope_dim or None), pairing(not is_neox)
    shape_of(positions, "positions", 1)
    tokens, _, size = shape_of(k, "k", 3)
    q_shape, own_launch = shape_of(q, "q", 3), None
    if q.dtype != k.dtype:  # a launch has one dtype, and the second must not fail
        if q.dtype not in ACTIVATIONS or (*q_shape[::2], q.device) != (tokens, size, k.device):
            raise ValueError(f"q must be [{tokens}, Hq, {size}] floats beside k, got {describe(q)}")
        own_launch, q = q, k[:, :0]
    if fused_args is None:
        apply_rope_(q, k, tables, positions, layout="thd", pairing=pairs)
    else:
        if not hasattr(fused_args, "k_buffer"):
            raise TypeError(
                f"fused_args must be a FusedSetKVBufferArg, got a {type(fused_args).__name__}"
            )
        v = with_heads(fused_args.value, "fused_args.value", size)
        pools = KVCache(
            _pool(fused_args.k_buffer, "fused_args.k_buffer", size),
            _pool(fused_args.v_buffer, "fused_args.v_buffer", size),
        )
        if fused_args.cache_loc is None:  # which our call would take for a contiguous cache
            raise TypeError("fused_args.cache_loc must be a tensor, got None")
        apply_rope_and_cache_(
            q, k, v, pools, fused_args.cache_loc, tables, positions, pairing=pairs
        )
    if own_launch is not None:
        apply_rope_(own_launch, None, tables, positions, layout="thd", pairing=pairs)


def _pool(buffer: Tensor, name: str, head_size: int) -> Tensor:
    """Our call takes the others as they are, or refuses their format by name."""
    return with_heads(buffer, name, head_size) if len(shape_of(buffer, name)) < 3 else buffer
