"""Each library's way of doing a case, or None where it has none.

Rivals get their tables ready-made, as a model shares them among its layers.
"""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import rope_triton as rt
from bench.cases import (
    BLOCK_SIZE,
    CACHE_JOBS,
    INTERPRETED,
    MAIN,
    Forward,
    Inputs,
    head_major,
    token_major,
)

OURS = "rope_triton"
EPS = 1e-6


def ours(x: Inputs, library: ModuleType = rt) -> Forward:
    norm = rt.QKNorm(x.q_weight, x.k_weight, EPS) if x.case.has_norm else None
    if x.case.has_backward and x.packed is not None:
        options = {"layout": "bhsd", "num_kv_heads": x.shape.k_heads}
        return functools.partial(library.apply_rope_qkv, x.packed, x.freqs, **options)
    if x.case.has_backward:
        return lambda: library.apply_rope(x.q, x.k, x.freqs, layout="bhsd", norm=norm)
    q, k, v = map(token_major, (x.q, x.k, x.v))
    if x.case.job in CACHE_JOBS:
        cache = rt.KVCache(x.k_cache, x.v_cache, x.cache_scale, x.cache_scale)
        if x.case.job == "shift":
            return _in_place(x, library.shift_cached_keys_, cache, x.slots, x.freqs, -64)
        return _in_place(
            x,
            library.apply_rope_and_cache_,
            q,
            k,
            v,
            cache,
            x.slots,
            x.freqs,
            x.positions,
            norm=norm,
        )
    if x.cu_seqlens is not None:
        return _in_place(
            x, library.apply_rope_, q, k, x.freqs, layout="thd", cu_seqlens=x.cu_seqlens
        )
    return lambda: library.apply_rope_(x.q, x.k, x.freqs, x.positions, layout="bhsd")


def ours_with_pdl(x: Inputs) -> Forward | None:
    return functools.partial(ours(x), pdl=True) if x.case.job == "serve" else None  # type: ignore[call-arg]


def _in_place(x: Inputs, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Forward:
    def run(**more: Any) -> Sequence[Tensor]:
        call(*args, **kwargs, **more)
        return x.q, x.k

    return run


def _torch_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def _chain(
    x: Inputs,
    rotate: Callable[[Tensor, Tensor], Any],
    norm: Callable[[Tensor, Tensor], Tensor] = _torch_norm,
) -> Forward:
    """The case's other steps around a rival's rotation, unfused."""
    if x.case.job == "serve":
        place = x.slots // BLOCK_SIZE, x.slots % BLOCK_SIZE

    def run() -> Sequence[Tensor]:
        q, k, v = x.split()
        if x.case.has_norm:  # token-major, as Qwen3 has it
            q = norm(q.transpose(1, 2), x.q_weight).transpose(1, 2)
            k = norm(k.transpose(1, 2), x.k_weight).transpose(1, 2)
        q, k = rotate(q, k)
        if x.case.job == "serve":
            x.k_cache[place], x.v_cache[place] = token_major(k), token_major(v)
        return (q, k, v) if x.case.has_backward and x.packed is not None else (q, k)

    return run


def eager(x: Inputs) -> Forward:
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
    from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb as apply_partial

    chosen = apply_rotary_pos_emb if x.shape.rotary_dim == x.shape.head_dim else apply_partial
    apply = getattr(chosen, "forward", chosen)  # with the `kernels` package, it is a module
    if x.case.job == "learnable":
        return _chain(x, lambda q, k: apply(q, k, *x.token_tables()))
    tables = x.token_tables()
    return _chain(x, lambda q, k: apply(q, k, *tables))


def compiled(x: Inputs) -> Forward | None:
    if x.case.model != MAIN or x.case.memory not in ("projection", "packed"):
        return None  # each case takes seconds to compile
    return torch.compile(eager(x), fullgraph=True, dynamic=False)


def liger(x: Inputs) -> Forward | None:
    from liger_kernel.transformers.functional import liger_rms_norm
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    if x.case.job == "learnable" or (x.case.has_norm and INTERPRETED):  # its norm fails there
        return None
    tables = x.token_tables()
    return _chain(
        x,
        lambda q, k: liger_rotary_pos_emb(q, k, *tables),
        lambda heads, weight: liger_rms_norm(heads, weight, EPS),
    )


def flash_attn(x: Inputs) -> Forward | None:
    from flash_attn.layers.rotary import apply_rotary_emb

    if x.case.job == "learnable" or x.shape.head_dim > 256:
        return None
    options = {
        "inplace": not x.case.has_backward,
        "cu_seqlens": x.cu_seqlens,
        "max_seqlen": x.longest,
    }
    tables = x.tables()

    def rotate(heads: Tensor) -> Any:
        if x.cu_seqlens is None:
            return apply_rotary_emb(heads.transpose(1, 2), *tables, **options).transpose(1, 2)
        return head_major(apply_rotary_emb(token_major(heads), *tables, **options))

    if x.case.has_backward or x.case.has_norm or x.cu_seqlens is not None:
        return _chain(x, lambda q, k: (rotate(q), rotate(k)))
    if x.packed is None:
        q, k = x.q.transpose(1, 2), x.k.transpose(1, 2)
        return _in_place(x, lambda: [apply_rotary_emb(y, *tables, **options) for y in (q, k)])
    both = x.packed[:, : x.shape.q_heads + x.shape.k_heads].transpose(1, 2)
    return _in_place(x, apply_rotary_emb, both, *tables, **options)


def flashinfer(x: Inputs) -> Forward | None:
    from flashinfer.rope import apply_rope_pos_ids_inplace

    if x.case.has_backward or not x.q.is_cuda:
        return None
    arguments = x.positions.int(), x.shape.rotary_dim
    if not x.case.has_norm:
        return _in_place(
            x, apply_rope_pos_ids_inplace, token_major(x.q), token_major(x.k), *arguments
        )

    def rotate(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        apply_rope_pos_ids_inplace(token_major(q), token_major(k), *arguments)
        return q, k

    return _chain(x, rotate)


def vllm(x: Inputs, fuses: str = "") -> Forward | None:
    """Its CUDA kernels: one for each step, or the one that fuses "norm", or "all" of them."""
    if x.case.has_backward or (fuses and x.case.job != "serve") or not x.q.is_cuda:
        return None
    from vllm import _custom_ops as ops

    q_heads, k_heads, head_dim, rotary_dim = x.shape
    q, k, v = map(token_major, (x.q, x.k, x.v))
    table = torch.cat(x.tables(), 1)
    if x.case.job == "forward":
        return _in_place(x, ops.rotary_embedding, x.positions, q, k, head_dim, table, True)
    assert x.packed is not None
    qkv, weights, one = token_major(x.packed).flatten(1), (x.q_weight, x.k_weight), x.freqs[:1]
    cache_write = x.k_cache, x.v_cache, x.slots, "auto", one, one

    def unfused() -> Sequence[Tensor]:
        new_q, new_k = q.new_empty(q.shape), k.new_empty(k.shape)
        ops.rms_norm(new_q, q, x.q_weight, EPS)
        ops.rms_norm(new_k, k, x.k_weight, EPS)
        ops.rotary_embedding(x.positions, new_q, new_k, head_dim, table, True)
        ops.reshape_and_cache_flash(new_k, v, *cache_write)
        return head_major(new_q), head_major(new_k)

    def norm_fused() -> Sequence[Tensor]:
        ops.fused_qk_norm_rope(
            qkv, q_heads, k_heads, k_heads, head_dim, EPS, *weights, table, True, x.positions
        )
        ops.reshape_and_cache_flash(k, v, *cache_write)
        return x.q, x.k

    def all_fused() -> Sequence[Tensor]:
        new_q, new_k, _ = ops.fused_qknorm_rope_cache(
            qkv, *weights, table, x.positions, x.slots, x.k_cache, x.v_cache,
            q_heads, k_heads, head_dim, rotary_dim, EPS,
        )  # fmt: skip
        return head_major(new_q.view(q.shape)), head_major(new_k.view(k.shape))

    return {"": unfused, "norm": norm_fused, "all": all_fused}[fuses]


def copy(x: Inputs) -> Callable[[], Any]:
    """The ceiling: a plain copy that moves the case's least bytes."""
    source = x.q.new_empty(x.case.least_bytes // 2 // x.q.element_size()).normal_()
    return functools.partial(torch.empty_like(source).copy_, source)


# With the package that each needs.
CONTENDERS: dict[str, tuple[Callable[[Inputs], Forward | None], str]] = {
    OURS: (ours, "triton"),
    "copy": (copy, "torch"),
    "Liger": (liger, "liger_kernel"),
    "eager": (eager, "transformers"),
    "flash-attn": (flash_attn, "flash_attn"),
    f"{OURS} (pdl)": (ours_with_pdl, "triton"),
    "torch.compile": (compiled, "transformers"),
    "FlashInfer": (flashinfer, "flashinfer"),
    "vLLM": (vllm, "vllm"),
    "vLLM (norm fused)": (functools.partial(vllm, fuses="norm"), "vllm"),
    "vLLM (all fused)": (functools.partial(vllm, fuses="all"), "vllm"),
}
PEERS = ("Liger", "flash-attn", "FlashInfer", "vLLM", "torch.compile")


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(CONTENDERS[name][1]) is not None
