"""The adapters of vLLM, SGLang and FlashInfer against the float64 oracle."""

from importlib.metadata import version

import pytest
import torch

import rope_triton as rt
from rope_triton.compat import _constants, _vllm_formats, flashinfer, sglang, vllm
from tests.oracle import (
    DEVICE,
    angles,
    assert_rounded,
    assert_same_bits,
    frequencies,
    randint,
    randn,
    rms_norm,
    rotate,
    tensor,
)
from tests.test_compat_flash_attn import BOTH_PAIRINGS, pairing, tables

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
CACHE = torch.cat(tables(8), 1)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(*shape, dtype=dtype, device=DEVICE)


def assert_stored(got, want, dtype, scale):
    """`got` holds `want / scale`, saturating, to half a step of `dtype`."""
    limits = torch.finfo(dtype)
    want = (want.double() / scale).clamp(-limits.max, limits.max)
    step = 2.0 ** -{"e4m3": 3, "e5m2": 2}[str(dtype)[13:17]]
    tolerance = {"rtol": step / 2 + 1e-5, "atol": limits.tiny * step}
    torch.testing.assert_close(got.view(dtype).double(), want, **tolerance)


@BOTH_PAIRINGS
@pytest.mark.parametrize("tokens", [(5,), (2, 3)])
@pytest.mark.parametrize("flat", [False, True])
def test_vllm_rotary_embedding(interleaved, tokens, flat, launches):
    packed, positions = randn(*tokens, 4, 16), randint(0, 40, *tokens)
    options = {"pairing": pairing(interleaved), "start": 8, "inverse": flat}
    want = torch.cat(
        (
            rotate(packed[..., :3, :], angles(positions, frequencies(8)), **options),
            packed[..., 3:, :],
        ),
        -2,
    )
    q, k = (x.flatten(-2) if flat else x for x in (packed[..., :2, :], packed[..., 2:3, :]))
    assert (
        vllm.rotary_embedding(
            positions, q, k, 16, torch.cat(tables(8), 1), not interleaved, 8, flat
        )
        is None
    )
    assert_rounded(packed, want)
    assert len(launches) == 1


@pytest.mark.parametrize("rotates", [False, True])
def test_vllm_fused_norm(rotates, launches):
    qkv, weights, positions = randn(5, 4, 16), randn(2, 16), randint(0, 40, 5)
    normed = torch.cat(
        (rms_norm(qkv[:, :2], weights[0], 0.1), rms_norm(qkv[:, 2:3], weights[1], 0.1)), 1
    )
    want = torch.cat((rotate(normed, angles(positions * rotates, frequencies(8))), qkv[:, 3:]), 1)
    cache, positions = (torch.cat(tables(8), 1), positions) if rotates else (None, None)
    vllm.fused_qk_norm_rope(qkv.flatten(1), 2, 1, 1, 16, 0.1, *weights, cache, True, positions)
    assert_rounded(qkv, want)
    assert len(launches) == 1


@pytest.mark.parametrize("scheme", ["rope", "llama31_rope"])
@pytest.mark.parametrize("by_ids", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_flashinfer(scheme, by_ids, inplace, launches):
    q, k, positions = randn(5, 2, 64), randn(5, 1, 64), tensor([9000, 9001, 0, 1, 2], torch.int32)
    scaling = rt.scaling.Linear(2) if scheme == "rope" else rt.scaling.Llama3(2, 8192, 1, 4)
    freqs = (
        rt.Rope(48, base=1e4 if scheme == "rope" else 5e5, scaling=scaling).to(DEVICE).frequencies()
    )
    want = [rotate(x, angles(positions, freqs), pairing=pairing(by_ids)) for x in (q, k)]
    where = [positions] if by_ids else [tensor([0, 2, 5]), tensor([9000, 0])]
    call = getattr(flashinfer, f"apply_{scheme}{'_pos_ids' * by_ids}{'_inplace' * inplace}")
    result = call(q, k, *where, 48, by_ids, 2)
    assert (result is None) == inplace
    for got, truth in zip(result or (q, k), want, strict=True):
        assert_rounded(got, truth)
    assert len(launches) == 1


def test_flashinfer_with_a_cache(launches):
    q, k, positions = randn(5, 32), randn(5, 16), randint(0, 40, 5)
    want = rotate(q.view(5, 2, 16), angles(positions, frequencies(8))).flatten(1)
    arguments = positions, q, k, 16, torch.cat(tables(8), 1)
    new = flashinfer.apply_rope_with_cos_sin_cache(*arguments)
    flashinfer.apply_rope_with_cos_sin_cache_inplace(*arguments)
    assert_rounded(q, want)
    torch.testing.assert_close(new, (q, k), atol=0, rtol=0)
    assert len(launches) == 2


def test_vllm_fused_norm_with_gradients(launches):
    leaf, weights, positions = randn(5, 40, grad=True), randn(2, 8, grad=True), randint(0, 40, 5)
    heads, qkv = leaf[:, 8:].view(5, 4, 8), (leaf * 1)[:, 8:]
    normed = rms_norm(heads[:, :3], weights[tensor([0, 0, 1])], 0.1)
    want = torch.cat((rotate(normed, angles(positions, frequencies(8))), heads[:, 3:]), 1)
    vllm.fused_qk_norm_rope(qkv, 2, 1, 1, 8, 0.1, weights[0], weights[1], CACHE, True, positions)
    assert_rounded(qkv.view(5, 4, 8), want)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sin().sum(), (leaf, weights)) for y in (qkv, want))
    )
    assert len(launches) == 2


@pytest.mark.parametrize(
    ("kind", "rotary_dim", "q_dtype", "slots"),
    [
        ("auto", 8, None, [5, -1, 2]),
        ("auto", 0, torch.float32, []),
        ("fp8", 4, E4M3, [5, -1, 2, 0]),
        ("fp8_e5m2", 8, None, [5, -1, 2]),
    ],
)
def test_vllm_norm_rope_and_cache(kind, rotary_dim, q_dtype, slots, launches):
    heads, weights, positions = randn(4, 5, 16)[:, :4], randn(2, 16), randint(0, 40, 4)
    before, scales = heads.clone(), tensor([0.004, 2.0])
    pool = zeros(2, 1, 4, 32, dtype=torch.float32 if kind == "auto" else torch.uint8)
    q, k, v = vllm.fused_qknorm_rope_cache(
        heads.flatten(1), *weights, CACHE, positions, tensor(slots, torch.int64),
        *pool.transpose(1, 2).split(16, -1), 2, 1, 16, rotary_dim, 0.1, 1.0,
        q_dtype=q_dtype, kv_cache_dtype=kind, q_scale=0.25, k_scale=scales[0], v_scale=scales[1],
    )  # fmt: skip
    want = rms_norm(heads[:, :3], weights[tensor([0, 0, 1])], 0.1, 1.0)
    want = rotate(want, angles(positions, frequencies(8)[: rotary_dim // 2])).flatten(1)
    assert q.dtype == (q_dtype or torch.float32) and all(x.is_contiguous() for x in (q, k, v))
    if q_dtype == E4M3:
        assert_stored(q, want[:, :32], E4M3, 0.25)
    else:
        assert_rounded(q, want[:, :32])
    assert_rounded(k, want[:, 32:])
    assert_same_bits(v, heads[:, 3])
    assert_same_bits(heads, before)
    rows = zeros(8, 32)
    for token, slot in enumerate(slots):
        if slot >= 0:
            rows[slot] = torch.cat((k[token], v[token]))
    if kind == "auto":
        assert_same_bits(pool.view(8, 32), rows)
    else:
        dtype = E4M3 if kind == "fp8" else E5M2
        assert_stored(pool.view(8, 32), rows, dtype, scales.repeat_interleave(16))
    assert len(launches) == 1


@BOTH_PAIRINGS
@pytest.mark.parametrize(
    ("kind", "architecture", "dtype"),
    [
        ("auto", None, None),
        ("fp8", "gfx950", E4M3),
        ("fp8_e4m3", "gfx942:sramecc+:xnack-", torch.float8_e4m3fnuz),
        ("fp8_e5m2", "gfx942", torch.float8_e5m2fnuz),
    ],
)
def test_vllm_mla(interleaved, kind, architecture, dtype, monkeypatch, launches):
    if dtype is not None:
        if DEVICE.type != "cpu":
            pytest.skip("poses as an AMD GPU")
        if "fnuz" in str(dtype) and version("triton").startswith("3.6"):
            pytest.skip("Triton 3.6's interpreter has no fnuz types")
        monkeypatch.setattr(torch.version, "hip", "7.0")
        monkeypatch.setattr(_vllm_formats, "_architecture", lambda: architecture)
    q, latent, positions = randn(4, 2, 24), randn(4, 24), randint(1, 40, 4)
    options = {"pairing": pairing(interleaved), "start": 16}
    angle = angles(positions * tensor([1, 1, 1, 0]), frequencies(8))  # the last is graph padding
    want_q, want_k = rotate(q, angle, **options), rotate(latent[:, None], angle, **options)[:, 0]
    cache = zeros(2, 4, 24, dtype=torch.uint8 if dtype else torch.float32)
    vllm.concat_and_cache_mla_rope_fused(
        positions, q[..., 16:], latent[:, 16:], latent[:, :16], CACHE, not interleaved,
        tensor([6, -1, 1]), cache, kind, tensor([0.005]),
    )  # fmt: skip
    assert_rounded(q, want_q)
    assert_rounded(latent, want_k)
    rows = zeros(8, 24).index_copy(0, tensor([6, 1]), latent[0:3:2])
    if dtype:
        assert_stored(cache.view(8, 24), rows, dtype, 0.005)
    else:
        assert_same_bits(cache.view(8, 24), rows)
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("section", "by_turns", "axes"),
    [
        ([2, 3, 3], False, [0, 0, 1, 1, 1, 2, 2, 2]),
        ([4, 3, 1], True, [0, 1, 2, 0, 1, 0, 0, 1]),
        ([1, 1, 1], False, [0, 1, 2, 2, 2, 2, 2, 2]),
        ([5, 3, 0], False, [0, 0, 0, 0, 0, 1, 1, 1]),
    ],
)
def test_vllm_mrope(section, by_turns, axes, launches):
    for tokens in (5, 3):
        heads, (cos, sin) = randn(tokens, 3, 20), randn(3, tokens, 16).chunk(2, -1)
        own = [x[axes, :, range(8)].T[:, None] for x in (cos, sin)]
        want = rotate(heads, tables=own, pairing=pairing(by_turns))
        q, k = heads.flatten(1).split([40, 20], 1)
        got = vllm.triton_mrope(q, k, cos, sin, section, 20, 16, by_turns, not by_turns)
        assert got[0] is q and got[1] is k
        assert_rounded(heads, want)
    assert len(launches) == 2


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("q_dtype", [torch.bfloat16, torch.float16])
def test_sglang(fused, q_dtype, launches):
    q, kv = randn(4, 3, 8, dtype=q_dtype), randn(4, 4, 8, dtype=torch.bfloat16)
    k, v, positions, slots = (
        kv[:, :2],
        kv[:, 2:].flatten(1),
        randint(0, 40, 4),
        tensor([3, 0, 5, 1]),
    )
    want = [rotate(x, angles(positions, frequencies(8)), pairing=pairing(fused)) for x in (q, k)]
    pools = zeros(2, 6, 16, dtype=torch.bfloat16)
    fused_args = sglang.FusedSetKVBufferArg(v, *pools, slots) if fused else None
    sglang.apply_rope_with_cos_sin_cache_inplace(
        q, k, CACHE, positions, is_neox=not fused, rope_dim=8, fused_args=fused_args
    )
    assert_rounded(q, want[0])
    assert_rounded(k, want[1])
    rows = torch.zeros_like(pools).index_copy(1, slots, torch.stack((k.flatten(1), v)) * fused)
    torch.testing.assert_close(pools, rows, atol=0, rtol=0)
    assert len(launches) == 1 + (q_dtype != k.dtype)


@pytest.mark.parametrize(
    ("k_heads", "nope", "dtype", "has_outs"),
    [((), 16, E4M3, False), ((), 16, E5M2, True), ((2,), 4, E5M2, False), ((2,), 0, E4M3, False)],
)
def test_flashinfer_quantizes(k_heads, nope, dtype, has_outs, launches):
    q, k, positions = randn(5, 4, 8 + nope), randn(5, *k_heads, 8 + nope), randint(0, 40, 5)
    before = q.clone(), k.clone()
    call = flashinfer.rope_quantize_fp8 if k_heads else flashinfer.mla_rope_quantize_fp8
    (q_rope, q_nope), (k_rope, k_nope) = (x.split([8, nope], -1) for x in (q, k))
    parts = [q_rope, k_rope, *((q_nope, k_nope) if nope else (None, None))]
    outs = [torch.empty_like(x, dtype=dtype) for x in parts] if has_outs else []
    asked = None if has_outs or dtype == E4M3 else dtype
    got = call(*parts, CACHE, positions, has_outs, asked, 300.0, 0.5, *outs)
    assert all(x.dtype == dtype for x in got) and all(
        a is b for a, b in zip(outs, got, strict=False)
    )
    for x, kept, halves, scale in zip(
        (q, k), before, (got[::2], got[1::2]), (300, 0.5), strict=True
    ):
        angle = angles(positions, frequencies(8))
        want = rotate(x.view(5, -1, 8 + nope), angle, pairing=pairing(not has_outs)).view_as(x)
        assert_stored(torch.cat([y.view(torch.uint8) for y in halves], -1), want, dtype, 1 / scale)
        assert_same_bits(x, kept)
    assert len(launches) == 1


def test_nothing_grows_with_the_number_of_lengths(monkeypatch):
    monkeypatch.setattr(_constants, "MOST_CONSTANTS", 4)
    monkeypatch.setattr(_constants, "_ready", {})
    monkeypatch.setenv("ROPE_TRITON_BACKEND", "reference")
    for tokens in range(1, 20):
        q, positions = randn(tokens, 1, 8), randint(0, 40, tokens)
        got, _ = flashinfer.apply_rope_pos_ids(q, q, positions, rope_theta=10.0 * tokens)
        assert_rounded(got, rotate(q, angles(positions, frequencies(8, 10.0 * tokens))))
        flashinfer.rope_quantize_fp8(q, q, None, None, CACHE, positions)
    assert len(_constants._ready) <= 4
    assert _constants._counting.cache_info().currsize <= 8
    assert _constants._integers.cache_info().currsize == 1


X, IDS, ONE = randn(2, 5, 3, 8), randint(0, 9, 2), tensor([1.0])
Q, K, BYTES = X[:, 0], X[:, 1, 0], zeros(2, 4, 16, dtype=torch.uint8)


def norm_and_cache(cache, rotary_dim=8, **options):
    arguments = K[0], K[1], CACHE, IDS, IDS, cache, cache.clone(), 1, 1, 8, rotary_dim, 0.1
    vllm.fused_qknorm_rope_cache(Q.flatten(1), *arguments, **options)


def mla(cache, kind):
    vllm.concat_and_cache_mla_rope_fused(IDS, Q, K, K.clone(), CACHE, True, IDS, cache, kind, ONE)


def sglang_call(pool=None, **options):
    if pool is not None:
        options["fused_args"] = sglang.FusedSetKVBufferArg(K.clone(), pool, pool.clone(), IDS)
    sglang.apply_rope_with_cos_sin_cache_inplace(Q, K[:, None], CACHE, IDS, is_neox=True, **options)


def quantize(cache=CACHE, **options):
    flashinfer.rope_quantize_fp8(Q, K, None, None, cache, IDS, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vllm.rotary_embedding(IDS, Q, None, 16, CACHE, True), "heads of size 16"),
        (
            lambda: vllm.fused_qk_norm_rope(X, 1, 1, 1, 8, 0.1, X, X, None, True, None, 2),
            "forced_token",
        ),
        (lambda: mla(BYTES, "fp8_ds_mla"), "'fp8_ds_mla', a format that cannot be written"),
        (lambda: mla(BYTES, "auto"), "kv_cache must be torch.bfloat16 or"),
        (lambda: mla(BYTES.float(), "fp8"), "kv_cache must be torch.uint8 or"),
        (lambda: mla(BYTES.view(E5M2), "fp8"), "kv_cache must be torch.uint8 or"),
        (lambda: mla(BYTES[..., :12], "fp8"), r"block_size, 8 \+ 8"),
        (lambda: norm_and_cache(BYTES, kv_cache_dtype="nvfp4"), "'nvfp4', a format"),
        (lambda: norm_and_cache(BYTES, kv_cache_dtype="fp8"), "key_cache needs its scale"),
        (lambda: norm_and_cache(zeros(2, 1, 1, 4, 8)), "5-D keys"),
        (lambda: norm_and_cache(zeros(2, 4, 1, 8), 16), "width of 8, got 16"),
        (lambda: norm_and_cache(zeros(2, 4, 1, 8), q_dtype=torch.half), "q_dtype must be"),
        (
            lambda: vllm.triton_mrope(Q, Q, X, X, [1, 1, 2], 8, 8, False, True),
            r"must have shape \[3, 2, 4\]",
        ),
        (lambda: sglang_call(rope_dim=4), "the 4 channels that turn"),
        (lambda: sglang_call(fused_args={"key_cache": X}), "got a dict"),
        (lambda: sglang_call(zeros(2, 1, 1, 4, 8)), "5-D keys"),
        (lambda: sglang_call(BYTES.view(16, 8)), "If its bytes are fp8"),
        (lambda: flashinfer.apply_rope_pos_ids(X[0], X[1], None), "pos_ids or indptr"),
        (lambda: flashinfer.apply_rope_with_cos_sin_cache(IDS, Q, Q, 8, CACHE.half()), "float32"),
        (lambda: quantize(backend="cutile"), "backend must be 'cuda'"),
        (lambda: quantize(CACHE[:, :4]), "the 8 channels that turn"),
        (lambda: quantize(quant_scale_kv=0.0), "quant_scale_kv must be positive"),
        (lambda: quantize(quantize_dtype=torch.half), "quantize_dtype must be"),
        (lambda: quantize(k_rope_out=Q.to(E4M3)), r"k_rope_out must be fp8 of shape \[2, 8\]"),
    ],
)
def test_refusals(call, message, launches):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert not launches
