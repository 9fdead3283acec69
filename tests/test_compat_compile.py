"""Every adapter in one graph with the others, static and dynamic, against its eager self."""

import pytest
import torch

from rope_triton.compat import diffusers, flash_attn, flashinfer, hf, llama, sglang, vllm
from tests.oracle import DEVICE, assert_same_bits, randint, randn, tensor


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def rotations(x, positions, cache, freqs_cis):
    """Out of place, or in place on what the graph made."""
    cos, sin = cache.chunk(2, 1)
    rows, tokens = cache[positions], x.shape[0]
    q, k = flashinfer.apply_rope_pos_ids(x, x, positions, rope_theta=1e4)
    flashinfer.apply_rope_pos_ids_inplace(q, k, positions, rope_theta=50.0)
    q, k = flashinfer.apply_llama31_rope(q, k, positions[:2] * 0 + tensor([0, 2]), positions[:1])
    q, k = flashinfer.apply_rope_with_cos_sin_cache(positions, q.flatten(1), k, 8, cache)
    vllm.rotary_embedding(positions, q, k, 8, cache, True)
    by_axis = torch.stack((rows, rows * 2, rows * 3)).chunk(2, -1)
    q, _ = vllm.triton_mrope(q, k.flatten(1), *by_axis, [2, 1, 1], 8, 8, True, True)
    vllm.fused_qk_norm_rope(q, 1, 1, 1, 8, 0.1, cache[0], cache[1], None, True, None)
    vllm.fused_qk_norm_rope(q, 1, 1, 1, 8, 0.1, cache[0], cache[1], cache, False, positions)
    q = q.view(tokens, 3, 8)
    sglang.apply_rope_with_cos_sin_cache_inplace(q, k, cache, positions, is_neox=True)
    q, k = hf.apply_rotary_pos_emb(q, k, rows, rows)
    q, k = llama.apply_rotary_emb(q[None], k[None], freqs_cis)
    q = diffusers.apply_rotary_emb(q, (rows, rows), sequence_dim=1)
    k = diffusers.apply_rotary_emb(k, freqs_cis[None], use_real=False)
    q = flash_attn.apply_rotary_emb_qkv_(q, cos, sin, num_heads_q=1, seqlen_offsets=-1)
    k = flash_attn.apply_rotary(k, cos, sin, conjugate=True)
    kv = flash_attn.apply_rotary_emb_kv_(torch.stack((q, k), 2), cos, sin, True)
    return flash_attn.apply_rotary_emb(kv.flatten(2, 3), cos, sin, seqlen_offsets=positions[:1])


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True])
def test_rotations(dynamic, launches):
    compiled = torch.compile(rotations, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for tokens in (5, 6)[: 1 + dynamic]:
        freqs_cis = llama.precompute_freqs_cis(8, tokens).to(DEVICE)
        inputs = randn(tokens, 3, 8), randint(0, 9, tokens), randn(20, 8), freqs_cis
        launches.clear()
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 6 else "default"):
            got = compiled(*inputs)
        assert len(launches) == 17
    assert_same_bits(got, rotations(*inputs))


@pytest.mark.slow
def test_export(launches):
    class Rotations(torch.nn.Module):
        forward = staticmethod(rotations)

    freqs_cis = llama.precompute_freqs_cis(8, 5).to(DEVICE)
    inputs = randn(5, 3, 8), randint(0, 9, 5), randn(20, 8), freqs_cis
    got = torch.export.export(Rotations(), inputs).module()(*inputs)
    assert len(launches) == 17
    assert_same_bits(got, rotations(*inputs))


def cache_writes(qkv, positions, slots, tables, scale, pools, kind):
    packed, latent, keys, values = pools
    views = packed.transpose(1, 2).split(8, -1)
    q, k, v = vllm.fused_qknorm_rope_cache(
        qkv, tables[0], tables[1], tables, positions, slots, *views, 2, 1, 8, 8, 1e-6,
        kv_cache_dtype=kind, k_scale=scale, v_scale=scale,
    )  # fmt: skip
    q = q.unflatten(1, (2, 8))
    vllm.concat_and_cache_mla_rope_fused(
        positions, q, k, v, tables, True, slots, latent, kind, scale
    )
    fused = sglang.FusedSetKVBufferArg(v, keys, values, slots)
    sglang.apply_rope_with_cos_sin_cache_inplace(
        q, k[:, None], tables, positions, is_neox=True, fused_args=fused
    )
    return flashinfer.mla_rope_quantize_fp8(q, k, q, v, tables, positions, quant_scale_q=2.0)


BLOCKS = 4099


@pytest.mark.parametrize(
    ("dynamic", "kind", "mode"),
    [
        pytest.param(False, "auto", torch.no_grad, marks=pytest.mark.slow),
        pytest.param(False, "fp8", torch.inference_mode, marks=pytest.mark.slow),
        (True, "fp8", torch.no_grad),
        pytest.param(True, "auto", torch.inference_mode, marks=pytest.mark.slow),
    ],
)
@pytest.mark.versions
def test_inductor_copies_no_cache(dynamic, kind, mode, launches):
    dtype = torch.uint8 if kind == "fp8" else torch.float32
    ours, theirs = (
        [
            torch.zeros(BLOCKS, 1, 4, 16, dtype=dtype, device=DEVICE),
            torch.zeros(BLOCKS, 4, 16, dtype=dtype, device=DEVICE),
            *(torch.zeros(BLOCKS * 4, 8, device=DEVICE) for _ in "kv"),
        ]
        for _ in range(2)
    )
    inputs = randn(3, 32), randint(0, 9, 3), tensor([5, -1, 2]), randn(9, 8), tensor([0.5])
    compiled = torch.compile(cache_writes, fullgraph=True, dynamic=dynamic)
    with mode():
        compiled(*inputs, ours, kind)
        launches.clear()
        with torch.profiler.profile(profile_memory=True) as profile:
            got = compiled(*inputs, ours, kind)
        assert len(launches) == 4
        want = cache_writes(*inputs, theirs, kind)
    for a, b in zip((*got, *ours), (*want, *theirs), strict=True):
        assert b.float().any()
        assert_same_bits(a, b)
    sizes = [max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events()]
    assert 0 < max(sizes) < BLOCKS * 32
