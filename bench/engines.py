"""The CUDA kernels of SGLang, FlashInfer and vLLM, as contenders. They have no backward pass."""

import functools
import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.inputs import (
    BASE,
    BLOCK_SIZE,
    EPS,
    FP8_SCALE,
    START,
    Forward,
    Inputs,
    head_major,
    token_major,
)


def prebuilt_folder() -> Path | None:
    """Of tvm-ffi libraries, which then serve in place of SGLang's and FlashInfer's packages."""
    return Path(folder) if (folder := os.environ.get("ROPE_TRITON_BENCH_LIBRARIES")) else None


@functools.cache
def _prebuilt(name: str) -> Any:
    if (folder := prebuilt_folder()) is None:
        return None
    return importlib.import_module("tvm_ffi").load_module(str(folder / f"{name}.so"))


def _serves(x: Inputs, jobs: str, *forms: str) -> bool:
    return bool(x.q.is_cuda) and x.case.job in jobs.split() and x.case.form in forms


def _sglang_module(name: str) -> Any:
    return importlib.import_module(f"sglang.kernels.ops.{name}")


def _suits_sglang(x: Inputs) -> bool:
    sizes = (128,) if x.norm else (64, 128)
    return x.shape.rotary_dim == x.shape.head_dim in sizes


def sglang(x: Inputs) -> Forward | None:
    """Its norm, where there is one; then its rotation, which also writes the cache."""
    if not (_serves(x, "forward paged flat", "plain", "norm") and _suits_sglang(x)):
        return None
    (q, k, v), angles = x.by_token(), (x.joined_table(), x.positions)
    library = _prebuilt(f"sgl_rope{x.shape.head_dim}")
    arguments: tuple[Any, ...]
    if x.case.job == "forward":
        own, name, arguments = "rope", "apply_rope_inplace", (q, k, *angles)
    else:
        own, name = "rope_store", "apply_rope_inplace_with_kvcache"
        arguments = (q, k, v, *(pool.flatten(1) for pool in x.pools), *angles, x.slots)
    if library is None:
        rotate = x.in_place(
            getattr(_sglang_module("attention.rope"), name), *arguments, is_neox=True
        )
    else:
        rotate = x.in_place(getattr(library, own), *arguments)
    if not x.norm:
        return rotate
    if library is None:
        norm = _sglang_module("layernorm.norm").fused_inplace_qknorm
    else:
        norm = _prebuilt("sgl_qknorm").qknorm

    def run() -> Sequence[Tensor]:
        norm(q, k, x.norm.q_weight, x.norm.k_weight, EPS)
        return rotate()

    return run


def sglang_norm_fused(x: Inputs) -> Forward | None:
    if not (_serves(x, "forward", "norm") and _suits_sglang(x)):
        return None
    arguments = *x.by_token()[:2], *x.norm[:2], x.joined_table(), x.positions
    if (library := _prebuilt("sgl_norm_rope")) is not None:
        return x.in_place(library.norm_rope, *arguments, EPS)
    call = _sglang_module("diffusion.rope.qknorm_rope_jit").fused_inplace_qknorm_rope
    return x.in_place(call, *arguments, is_neox=True, eps=EPS)


def sglang_packed(x: Inputs) -> Forward | None:
    if not (_serves(x, "forward", "norm") and _suits_sglang(x)) or x.packed is None:
        return None
    if (library := _prebuilt("sgl_packed_norm_rope")) is not None:
        call = library.packed_norm_rope
    else:
        call = _sglang_module("attention.fused_qknorm_rope").fused_qk_norm_rope_out
    qkv, size, no_yarn = token_major(x.packed).flatten(1), x.shape.head_dim, (1.0, 0.0, 0.0, 1.0)
    return x.in_place(
        call, qkv, *x.norm[:2], x.positions.int(), *x.counts, size, EPS, BASE, True, *no_yarn, size
    )


def flashinfer(x: Inputs) -> Forward | None:
    if not _serves(x, "forward", "plain") or x.shape.mla_key_dim:
        return None
    (q, k, _), rest = x.by_token(), (x.positions.int(), x.shape.rotary_dim, False, 1.0, BASE)
    if (library := _prebuilt("flashinfer")) is not None:
        return x.in_place(library.apply_rope_pos_ids, q, k, q, k, *rest)
    from flashinfer.rope import apply_rope_pos_ids_inplace

    return x.in_place(apply_rope_pos_ids_inplace, q, k, *rest)


def flashinfer_tables(x: Inputs) -> Forward | None:
    if not _serves(x, "forward", "plain") or x.shape.mla_key_dim or x.case.memory == "bhsd":
        return None
    (q, k, _), table, positions = x.by_token(), x.joined_table(), x.positions.int()
    if (library := _prebuilt("flashinfer")) is not None:
        call = library.apply_rope_pos_ids_cos_sin_cache
        return x.in_place(call, q, k, q, k, table, positions, False)
    from flashinfer.rope import apply_rope_with_cos_sin_cache_inplace as rotate

    return x.in_place(rotate, positions, q.flatten(1), k.flatten(1), x.shape.head_dim, table)


def flashinfer_fused(x: Inputs, pdl: bool = False) -> Forward | None:
    if _serves(x, "fp8", "plain"):
        return _flashinfer_fp8(x, pdl)
    # The one with a norm takes only these heads, and is built by the package alone.
    if not _serves(x, "paged", "norm") or x.shape[:3] != (64, 8, 128) or prebuilt_folder():
        return None
    from flashinfer.cake_fused_qk_rope_append import (
        cake_fused_qk_rmsnorm_rope_append_paged_kv_cache as call,
    )

    pages, tokens, q = x.pages.int(), x.case.tokens, token_major(x.q).clone().contiguous()
    run = functools.partial(
        call, token_major(x.packed).flatten(1), x.joined_table(),
        pages.new_tensor([START + tokens]), pages.new_tensor([0, tokens]), pages[None],
        x.cache.k, x.cache.v, num_q_heads=64, num_kv_heads=8, qk_norm_policy=2,
        q_norm_weight=x.norm.q_weight.float(), k_norm_weight=x.norm.k_weight.float(), eps=EPS,
        out_q=q, clear_unused_last_page_rows=False, enable_pdl=pdl,
    )  # fmt: skip
    return lambda: (head_major(run()),)


def _flashinfer_fp8(x: Inputs, pdl: bool) -> Forward:
    (q, k, v), cut, is_mla = x.by_token(), x.shape.starts[0], bool(x.shape.mla_key_dim)
    q_rope, k_rope, q_out = (y[..., cut:] for y in (q, k, x.q_fp8))
    q_nope, k_nope, q_nope_out = (y[..., :cut] for y in (q, k, x.q_fp8))
    caches = (x.cache.k[:, :, 0, :cut], x.cache.k[:, :, 0, cut:]) if is_mla else x.cache[:2]
    pages, positions, scale = x.pages.int(), x.positions.int(), 1 / FP8_SCALE
    # All tokens are one request's.
    places = pages, pages.new_tensor([0, len(pages)]), torch.zeros_like(positions), positions
    angles = x.joined_table(), positions
    if (library := _prebuilt("flashinfer")) is not None:
        absent = (x.q_fp8.new_empty(0),) * 2
        return x.in_place(
            library.rope_quantize_append_paged_kv_cache, q_rope, k_rope, q_nope, k_nope,
            q.new_empty(0) if is_mla else v, q_out, q_nope_out, *angles,
            *(absent + caches if is_mla else caches + absent), *places,
            0, BLOCK_SIZE, scale, scale, False, pdl,
        )  # fmt: skip
    from flashinfer.rope import rope_quantize_fp8_append_paged_kv_cache as call

    if is_mla:
        k_rope, k_nope = k_rope[:, 0], k_nope[:, 0]
    return x.in_place(
        call, q_rope, k_rope, q_nope, k_nope, v, *angles, caches, *places, quant_scale_q=scale,
        quant_scale_kv=scale, page_size=BLOCK_SIZE, q_rope_out=q_out, q_nope_out=q_nope_out,
        enable_pdl=pdl,
    )  # fmt: skip


def vllm(x: Inputs, fuses: str = "") -> Forward | None:
    """A kernel for each step, or the one that fuses "norm", or "all" of them."""
    is_plain = _serves(x, "forward", "plain") and not fuses and not x.shape.mla_key_dim
    if not (is_plain or _serves(x, "paged", "norm")):
        return None
    from vllm import _custom_ops as kernels

    (q, k, v), table, size = x.by_token(), x.joined_table(x.q.dtype), x.shape.head_dim
    if is_plain:
        return x.in_place(kernels.rotary_embedding, x.positions, q, k, size, table, True)
    qkv, weights, one = token_major(x.packed).flatten(1), x.norm[:2], x.freqs[:1]
    cache_write = x.cache.k, x.cache.v, x.slots, "auto", one, one

    def unfused() -> Sequence[Tensor]:
        new_q, new_k = q.new_empty(q.shape), k.new_empty(k.shape)
        kernels.rms_norm(new_q, q, weights[0], EPS)
        kernels.rms_norm(new_k, k, weights[1], EPS)
        kernels.rotary_embedding(x.positions, new_q, new_k, size, table, True)
        kernels.reshape_and_cache_flash(new_k, v, *cache_write)
        return (head_major(new_q),)

    def norm_fused() -> Sequence[Tensor]:
        kernels.fused_qk_norm_rope(qkv, *x.counts, size, EPS, *weights, table, True, x.positions)
        kernels.reshape_and_cache_flash(k, v, *cache_write)
        return (x.q,)

    def all_fused() -> Sequence[Tensor]:
        new_q, _, _ = kernels.fused_qknorm_rope_cache(
            qkv, *weights, table, x.positions, x.slots, *x.cache[:2], *x.shape[:4], EPS
        )
        return (head_major(new_q.view(q.shape)),)

    return {"": unfused, "norm": norm_fused, "all": all_fused}[fuses]
