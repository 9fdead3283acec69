"""FlashInfer's calls that rotate and quantise. Its scales multiply, where ours divide."""

import torch
from torch import Tensor

from rope_triton._core.validators import FP8, check_divisor, describe
from rope_triton.arguments import KVCache
from rope_triton.compat._common import pairing, shape_of, split_cache
from rope_triton.compat._constants import counting
from rope_triton.functions import apply_rope_and_cache_

type Quantized = tuple[Tensor, Tensor, Tensor, Tensor]


def rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
    backend: str = "cuda",
) -> Quantized:
    """Each of the four inputs, rotated if it is a rope part, times its scale, in fp8.

    They are `[T, H, D]`; for MLA, k's two are `[T, D]`. The inputs are left as they are.
    """
    if backend != "cuda":
        raise ValueError(f"backend must be 'cuda', the default, got {describe(backend)}")
    check_divisor("quant_scale_q", quant_scale_q)
    check_divisor("quant_scale_kv", quant_scale_kv)
    tokens, _, width = shape_of(q_rope, "q_rope", 3)
    is_mla = len(shape_of(k_rope, "k_rope", 2, 3)) == 2
    tables = split_cache(cos_sin_cache, width)
    if quantize_dtype is None:
        quantize_dtype = _dtype_of(q_rope_out, k_rope_out, q_nope_out, k_nope_out)
    if q_nope is None:
        q_nope = q_rope.new_empty(*q_rope.shape[:-1], 0)
    if k_nope is None:
        k_nope = k_rope.new_empty(*k_rope.shape[:-1], 0)
    results = q_rope_out, k_rope_out, q_nope_out, k_nope_out = (
        _target(q_rope, q_rope_out, "q_rope", quantize_dtype),
        _target(k_rope, k_rope_out, "k_rope", quantize_dtype),
        _target(q_nope, q_nope_out, "q_nope", quantize_dtype),
        _target(k_nope, k_nope_out, "k_nope", quantize_dtype),
    )
    if is_mla:
        k_rope, k_rope_out = k_rope.unsqueeze(1), k_rope_out.unsqueeze(1)
        k_nope, k_nope_out = k_nope.unsqueeze(1), k_nope_out.unsqueeze(1)
    # k's outputs are a pool with a slot for each token, and its nope part passes as the values.
    scale = 1 / quant_scale_kv
    v, pool = k_nope, KVCache(k_rope_out, k_nope_out, scale, scale)
    apply_rope_and_cache_(
        q_rope,
        k_rope,
        v if (has_v := v.shape[-1] > 0) else None,
        pool if has_v else KVCache(k_rope_out, None, scale),
        counting(q_rope.device, tokens),
        tables,
        pos_ids,
        pairing=pairing(not is_neox),
        q_fp8=q_rope_out,
        q_scale=1 / quant_scale_q,
        q_nope=(q_nope, q_nope_out) if q_nope.shape[-1] > 0 else None,
        write_q=False,
        write_k=False,
        pdl=bool(enable_pdl),
    )
    return results


def mla_rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor,
    k_nope: Tensor,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
) -> Quantized:
    return rope_quantize_fp8(
        q_rope, k_rope, q_nope, k_nope, cos_sin_cache, pos_ids, is_neox, quantize_dtype,
        quant_scale_q, quant_scale_kv, q_rope_out, k_rope_out, q_nope_out, k_nope_out, enable_pdl,
    )  # fmt: skip


def _dtype_of(*outs: Tensor | None) -> torch.dtype:
    for out in outs:
        if isinstance(out, Tensor):
            return out.dtype
    return torch.float8_e4m3fn


def _target(x: Tensor, out: Tensor | None, name: str, dtype: torch.dtype) -> Tensor:
    shape = shape_of(x, name, 2, 3)
    if out is None:
        if dtype not in FP8:
            raise TypeError(f"quantize_dtype must be an fp8 dtype, got {describe(dtype)}")
        return torch.empty_like(x, dtype=dtype)
    if not isinstance(out, Tensor) or out.dtype not in FP8 or out.shape != shape:
        raise ValueError(f"{name}_out must be fp8 of shape {list(shape)}, got {describe(out)}")
    return out
