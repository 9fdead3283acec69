"""A call through each adapter, with the arguments that its upstream takes."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from bench.inputs import EPS, START, Inputs, token_major
from bench.timing import Call
from rope_triton import compat
from rope_triton.compat import sglang

Arguments = Callable[[Inputs], tuple[Any, ...]]


def _bshd(x: Inputs) -> list[Any]:
    return [y.transpose(1, 2) for y in (x.q, x.k)]


def _flat(x: Inputs) -> list[Any]:
    return [y.flatten(1) for y in x.by_token()]


def _qkv(x: Inputs) -> Any:
    return x.packed.transpose(1, 2)


def _by_ids(x: Inputs) -> tuple[Any, ...]:
    return *x.by_token()[:2], x.positions


def _by_requests(x: Inputs) -> tuple[Any, ...]:
    bounds = x.positions.new_tensor([0, x.case.tokens])
    return *x.by_token()[:2], bounds, bounds.new_tensor([START])


def _by_table(x: Inputs) -> tuple[Any, ...]:
    return x.positions, *_flat(x)[:2], x.shape.head_dim, x.joined_table(), True


def _mrope(x: Inputs) -> tuple[Any, ...]:
    tables = [y.repeat(3, 1, 1) for y in x.tables(rows=x.positions)]
    size = x.shape.head_dim
    return *_flat(x)[:2], *tables, (size // 4, size // 8, size // 8), size, size, False, True


def _mla(x: Inputs) -> tuple[Any, ...]:
    (q, k, v), size = x.by_token(), x.shape.head_dim
    cache, scale = q.new_empty(*x.cache.k.shape[:2], 2 * size), x.freqs[:1]
    return x.positions, q, k[:, 0], v[:, 0], x.joined_table(), True, x.slots, cache, "auto", scale


def _quantized(x: Inputs, is_mla: bool = False) -> tuple[Any, ...]:
    q, k, v = x.by_token()
    parts = (q, k[:, 0], q.clone(), v[:, 0]) if is_mla else (q, k, None, None)
    return *parts, x.joined_table(), x.positions, True, x.q_fp8.dtype


def _sglang_pools(x: Inputs) -> Call:
    keys, values = (y.flatten(1) for y in x.pools)
    pools = sglang.FusedSetKVBufferArg(_flat(x)[2], keys, values, x.slots)
    return functools.partial(_sglang(x), fused_args=pools)


def _sglang(x: Inputs) -> Callable[..., Any]:
    arguments = *x.by_token()[:2], x.joined_table(), x.positions
    return functools.partial(sglang.apply_rope_with_cos_sin_cache_inplace, *arguments, is_neox=True)


def _flash_attn_module(x: Inputs) -> Call:
    rotary = compat.flash_attn.RotaryEmbedding(x.shape.head_dim, device=x.device)
    return functools.partial(rotary, _qkv(x), num_heads_q=x.shape.q_heads)


_ARGUMENTS: dict[str, Arguments] = {
    "hf.apply_rotary_pos_emb": lambda x: (x.q, x.k, *x.token_tables()),
    "llama.apply_rotary_emb": lambda x: (
        *_bshd(x),
        torch.complex(*x.tables(torch.float32, x.positions)),
    ),
    "diffusers.apply_rotary_emb": lambda x: (x.q, [y[0].float() for y in x.token_tables()]),
    "flash_attn.apply_rotary": lambda x: (_bshd(x)[0], *x.tables()),
    "flash_attn.apply_rotary_emb": lambda x: (_bshd(x)[0], *x.tables()),
    "flash_attn.apply_rotary_emb_kv_": lambda x: (torch.stack([_bshd(x)[1]] * 2, 2), *x.tables()),
    "flash_attn.apply_rotary_emb_qkv_": lambda x: (
        _qkv(x), *x.tables(), None, None, False, 0, x.shape.q_heads
    ),
    **{
        f"flashinfer.apply_{name}{ending}": arguments
        for name, arguments in {
            "rope": _by_requests,
            "rope_pos_ids": _by_ids,
            "llama31_rope": _by_requests,
            "llama31_rope_pos_ids": _by_ids,
            "rope_with_cos_sin_cache": _by_table,
        }.items()
        for ending in ("", "_inplace")
    },
    "flashinfer.rope_quantize_fp8": _quantized,
    "flashinfer.mla_rope_quantize_fp8": lambda x: _quantized(x, is_mla=True),
    "vllm.rotary_embedding": _by_table,
    "vllm.triton_mrope": _mrope,
    "vllm.fused_qk_norm_rope": lambda x: (
        token_major(x.packed).flatten(1), *x.counts, x.shape.head_dim, EPS, *x.norm[:2],
        x.joined_table(), True, x.positions,
    ),
    "vllm.fused_qknorm_rope_cache": lambda x: (
        token_major(x.packed).flatten(1), *x.norm[:2], x.joined_table(), x.positions, x.slots,
        *x.cache[:2], *x.shape[:4], EPS,
    ),
    "vllm.concat_and_cache_mla_rope_fused": _mla,
}  # fmt: skip


def _bound(name: str, x: Inputs) -> Call:
    upstream, function = name.split(".")
    return functools.partial(getattr(getattr(compat, upstream), function), *_ARGUMENTS[name](x))


ADAPTERS: dict[str, Callable[[Inputs], Call]] = {
    **{name: functools.partial(_bound, name) for name in _ARGUMENTS},
    "flash_attn.RotaryEmbedding": _flash_attn_module,
    "sglang.apply_rope_with_cos_sin_cache_inplace": _sglang,
    "sglang.apply_rope_with_cos_sin_cache_inplace, fused_args": _sglang_pools,
}


def trained(name: str, x: Inputs) -> Call:
    """An adapter into new tensors, with the arguments that it turns as the leaves."""
    call: Any = ADAPTERS[name](x)
    x.leaves = [y for y in call.args if isinstance(y, torch.Tensor) and y.requires_grad]
    x.grads = [torch.empty_like(y) for y in x.leaves]
    return call if len(x.leaves) > 1 else lambda: (call(),)  # type: ignore[no-any-return]
