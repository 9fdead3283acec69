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
from bench import engines
from bench.cases import CACHE_JOBS, INTERPRETED, MAIN, PLAIN_SHAPES
from bench.inputs import EPS, START, Forward, Inputs, head_major, token_major

OURS = "rope_triton"
type Builder = Callable[[Inputs], Forward | None]


def ours(x: Inputs, library: ModuleType = rt, **options: Any) -> Forward:
    job, turns = x.case.job, x.form.turns
    angles = (x.freqs, x.positions) if turns else (None, None)
    if job == "shift":
        return x.in_place(library.shift_cached_keys_, x.cache, x.slots, x.freqs, -64)
    options |= {"layout": "bhsd", "norm": x.norm, "q_gain": x.gain}
    options |= {"rotary_start": x.shape.starts} if x.shape.mla_key_dim else {}
    if job == "train" and x.packed is not None:
        options["num_kv_heads"] = x.shape.k_heads
        return functools.partial(library.apply_rope_qkv, x.packed, *angles, **options)
    if job == "train" or x.out:
        return functools.partial(library.apply_rope, x.q, x.k, *angles, out=x.out, **options)
    if job == "contiguous":
        cached = x.q, x.k, x.v, x.cache, None
        return x.in_place(library.apply_rope_and_cache_, *cached, *angles, **options)
    if job == "forward" and x.cu_seqlens is None:
        return x.in_place(library.apply_rope_, x.q, x.k, *angles, **options)

    (q, k, v), options["layout"] = x.by_token(), "thd"
    if job == "forward":
        options |= {"cu_seqlens": x.cu_seqlens, "offset": START}
        return x.in_place(library.apply_rope_, q, k, x.freqs, **options)
    if job == "fp8":
        options |= {"q_fp8": x.q_fp8, "q_scale": x.cache.k_scale}
        options |= {"write_q": False, "write_k": False}
    return x.in_place(library.apply_rope_and_cache_, q, k, v, x.cache, x.slots, *angles, **options)


def ours_with_pdl(x: Inputs) -> Forward | None:
    is_served = x.case.job in ("forward", "paged", "fp8") and x.packed is not None
    return ours(x, pdl=True) if is_served else None


def copy(x: Inputs) -> Callable[[], Any]:
    """The ceiling: a plain copy that moves the case's least bytes."""
    source = x.q.new_empty(x.case.least_bytes // 2 // x.q.element_size()).normal_()
    return functools.partial(torch.empty_like(source).copy_, source)


def _torch_rms_norm(heads: Tensor, weight: Tensor | None) -> Tensor:
    if weight is not None and weight.ndim == 2:
        return F.rms_norm(heads, heads.shape[-1:], None, EPS) * weight
    return F.rms_norm(heads, heads.shape[-1:], weight, EPS)


def _chain(
    x: Inputs,
    rotate: Callable[[Tensor, Tensor], Any],
    rms_norm: Callable[[Tensor, Any], Tensor] = _torch_rms_norm,
) -> Forward | None:
    """The case's other steps around a rival's rotation, unfused."""
    job, form, norm = x.case.job, x.form, x.norm
    splits = job == "train" and x.packed is not None  # where autograd must see that

    def normed(heads: Tensor, weight: Any, bias: Any) -> Tensor:
        y = heads.transpose(1, 2)  # token-major, as models have it
        if form.norm == "layer":
            y = F.layer_norm(y, y.shape[-1:], weight, bias, EPS)
        elif form.over == "token":
            y = rms_norm(y.flatten(2), weight).view(y.shape)
        else:
            y = rms_norm(y, weight)
        return y.transpose(1, 2)

    def run() -> Sequence[Tensor]:
        q, k, v = x.packed.split(x.counts, 1) if splits else (x.q, x.k, x.v)
        if form.after:
            q, k = rotate(q, k)
        if norm:
            q, k = normed(q, norm.q_weight, norm.q_bias), normed(k, norm.k_weight, norm.k_bias)
        if form.turns and not form.after:
            q, k = rotate(q, k)
        if x.gain is not None:
            q = q * x.gain[:, None]
        if x.out:
            q, k = x.out[0].copy_(q), x.out[1].copy_(k)
        if job == "fp8":
            q, k, v = (y if y is None else _as_fp8(y, x.cache) for y in (q, k, v))
        if job in CACHE_JOBS:
            for pool, heads in zip(x.pools, (k, v), strict=False):
                pool[x.slots] = token_major(heads)
        return (q, k, v) if splits else (q, k)

    return None if job == "shift" else run


def _as_fp8(heads: Tensor, cache: rt.KVCache) -> Tensor:
    return (heads / cache.k_scale).to(cache.k.dtype)  # type: ignore[operator]


def eager(x: Inputs) -> Forward | None:
    """The same PyTorch calls as transformers makes."""
    ready, width = None if x.form.learns_freqs else x.token_tables(), x.shape.rotary_dim

    def turned(heads: Tensor, start: int, cos: Tensor, sin: Tensor) -> Tensor:
        end, size = start + width, heads.shape[-1]
        y = heads if width == size else heads[..., start:end]
        y = y * cos + torch.cat((-y[..., width // 2 :], y[..., : width // 2]), -1) * sin
        if width == size:
            return y
        return torch.cat((heads[..., :start], y) if start else (y, heads[..., end:]), -1)

    def rotate(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        tables, (q_start, k_start) = ready or x.token_tables(), x.shape.starts
        return turned(q, q_start, *tables), turned(k, k_start, *tables)

    return _chain(x, rotate)


def compiled(x: Inputs) -> Forward | None:
    if (forward := eager(x)) is None or (x.case.model != MAIN and x.case.model in PLAIN_SHAPES):
        return None  # each case takes seconds to compile
    # Tiles that were chosen while other processes used the GPU must not be kept.
    options: Any = {"autotune_local_cache": False}
    return torch.compile(forward, fullgraph=True, dynamic=False, options=options)


def liger(x: Inputs) -> Forward | None:
    from liger_kernel.transformers.functional import liger_rms_norm
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    # Its norm calls libdevice, which the interpreter lacks.
    forms = ("plain",) if INTERPRETED else ("plain", "norm", "tied norm", "whole token")
    if x.case.form not in forms or x.shape.mla_key_dim:
        return None
    cos, sin = x.token_tables()
    return _chain(
        x,
        lambda q, k: liger_rotary_pos_emb(q, k, cos, sin),
        lambda heads, weight: liger_rms_norm(heads, weight, EPS),
    )


def flash_attn(x: Inputs) -> Forward | None:
    from flash_attn.layers.rotary import apply_rotary_emb

    if x.case.form not in ("plain", "norm") or x.shape.head_dim > 256 or x.shape.mla_key_dim:
        return None
    apply = functools.partial(
        apply_rotary_emb, inplace=x.case.job != "train", seqlen_offsets=START,
        cu_seqlens=x.cu_seqlens, max_seqlen=x.longest,
    )  # fmt: skip
    tables = x.tables()

    def rotate(heads: Tensor) -> Any:
        if x.cu_seqlens is None:
            return apply(heads.transpose(1, 2), *tables).transpose(1, 2)
        return head_major(apply(token_major(heads), *tables))

    if x.case[:2] == ("forward", "plain") and x.packed is not None:
        return x.in_place(apply, x.packed[:, : sum(x.counts[:2])].transpose(1, 2), *tables)
    return _chain(x, lambda q, k: (rotate(q), rotate(k)))


# By the package that they need. A package's contenders run in one process.
PACKAGES: dict[str, dict[str, Builder]] = {
    OURS: {OURS: ours, "copy": copy, f"{OURS} (pdl)": ours_with_pdl},
    "sglang": {
        "SGLang": engines.sglang,
        "SGLang (norm fused)": engines.sglang_norm_fused,
        "SGLang (packed)": engines.sglang_packed,
    },
    "flashinfer": {
        "FlashInfer": engines.flashinfer,
        "FlashInfer (tables)": engines.flashinfer_tables,
        "FlashInfer (all fused)": engines.flashinfer_fused,
        "FlashInfer (all fused, pdl)": functools.partial(engines.flashinfer_fused, pdl=True),
    },
    "liger_kernel": {"Liger": liger},
    "torch": {"eager": eager, "torch.compile": compiled},
    "flash_attn": {"flash-attn": flash_attn},
    "vllm": {
        "vLLM": engines.vllm,
        "vLLM (norm fused)": functools.partial(engines.vllm, fuses="norm"),
        "vLLM (all fused)": functools.partial(engines.vllm, fuses="all"),
    },
}
CONTENDERS = {name: build for found in PACKAGES.values() for name, build in found.items()}


def is_available(package: str) -> bool:
    is_prebuilt = package in ("sglang", "flashinfer") and engines.prebuilt_folder() is not None
    return is_prebuilt or importlib.util.find_spec(package) is not None
