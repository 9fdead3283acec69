"""The cache write and the shift of cached keys."""

import pytest
import torch

import rope_triton as rt
from rope_triton._launch import runtime
from tests.oracle import (
    DEVICE,
    PAIRINGS,
    angles,
    assert_rounded,
    assert_same_bits,
    bits,
    counted,
    frequencies,
    randint,
    randn,
    rotate,
    tensor,
)

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
BF16 = torch.bfloat16


def projection(tokens=5, q_heads=4, kv_heads=2, dim=16, v_dim=16, dtype=BF16):
    sizes = [q_heads * dim, kv_heads * dim, kv_heads * v_dim]
    q, k, v = randn(tokens, sum(sizes), dtype=dtype).split(sizes, 1)
    return q.unflatten(1, (-1, dim)), k.unflatten(1, (-1, dim)), v.unflatten(1, (-1, v_dim))


def new_cache(order="token_major", heads=2, dim=16, v_dim=16, dtype=BF16):
    if order == "side_by_side":
        return rt.KVCache(
            *randn(4, heads, 3, dim + v_dim, dtype=dtype).transpose(1, 2).split([dim, v_dim], -1)
        )
    if order == "head_major":
        return rt.KVCache(
            *(randn(heads, 4, 3, d, dtype=dtype).permute(1, 2, 0, 3) for d in (dim, v_dim))
        )
    return rt.KVCache(*(randn(4, 3, heads, d, dtype=dtype) for d in (dim, v_dim)))


def with_rows(cache, slots, rows):
    """A copy of a cache, with `rows` in `slots`."""
    flat = cache.contiguous().clone().flatten(0, 1)
    bits(flat)[slots] = bits(rows.to(cache.dtype))
    return flat.view(cache.shape)


def assert_cache(got, want):
    assert_same_bits(got.contiguous(), want.contiguous())


@pytest.mark.parametrize(
    ("order", "v_dim", "pairing", "width", "normed"),
    [
        ("token_major", 16, "half", 16, True),
        ("head_major", 24, "interleaved", 8, False),
        ("side_by_side", 8, "interleaved_to_half", 12, True),
    ],
)
def test_equals_the_training_path(order, v_dim, pairing, width, normed, backend, launches):
    (q, k, v), cache = projection(v_dim=v_dim), new_cache(order, v_dim=v_dim)
    slots, positions = tensor([7, 0, 11, 4, 3], torch.int32), randint(0, 10**6, 2, 5)
    options = {
        "pairing": pairing,
        "rotary_start": 16 - width,
        "scale": 1.1,
        "axes": rt.axes.sections([1, width // 2 - 1]),
    }
    options["norm"] = rt.QKNorm(randn(16), randn(16)) if normed else None
    want_q, want_k = rt.apply_rope(q, k, frequencies(width), positions, layout="thd", **options)
    want = with_rows(cache.k, slots, want_k), with_rows(cache.v, slots, v)
    launches.clear()
    got = rt.apply_rope_and_cache_(q, k, v, cache, slots, frequencies(width), positions, **options)
    assert got[0] is q
    assert got[1] is k
    for a, b in zip((q, k, *cache[:2]), (want_q, want_k, *want), strict=True):
        assert_cache(a, b)
    assert len(launches) == (backend == "kernel")


def test_latent_cache_through_the_module(backend):
    q, k = randn(3, 5, 576, dtype=BF16), randn(3, 1, 576, dtype=BF16)
    rope, positions = rt.Rope(576, rotary_start=512, pairing="interleaved"), tensor([9, 8, 700])
    cache = rt.KVCache(randn(2, 2, 1, 576, dtype=BF16), None)
    want = [
        rotate(x, angles(positions, frequencies(64)), pairing="interleaved", start=512)
        for x in (q, k)
    ]
    old = cache.k.clone()
    rope.apply_and_cache_(q, k, None, cache, tensor([3, 0, 1]), positions)
    assert_rounded(q, want[0])
    assert_rounded(k, want[1])
    assert_cache(cache.k, with_rows(old, [3, 0, 1], k))


@pytest.mark.parametrize("slots", [[5, 6, -1, -1, -7], [5, 6]])
def test_padding_is_skipped(slots, backend):
    (q, k, v), cache = projection(), new_cache()
    q[2:] = k[2:] = v[2:] = torch.nan
    old = [x.clone() for x in cache[:2]]
    rt.apply_rope_and_cache_(q, k, v, cache, tensor(slots), frequencies(16), randint(0, 9, 5))
    assert_cache(cache.k, with_rows(old[0], [5, 6], k[:2]))
    assert_cache(cache.v, with_rows(old[1], [5, 6], v[:2]))
    assert k[:2].isfinite().all()


def test_bad_indices_poison_q_and_cache_nothing(backend):
    (q, k, v), cache = projection(), new_cache()
    old, tables = [x.clone() for x in cache[:2]], rt.CosSin(*randn(2, 10, 8))
    slots, positions = tensor([11, 12, 2**40, 1, 2]), tensor([9, 0, 0, 10, -1])
    rt.apply_rope_and_cache_(q, k, v, cache, slots, tables, positions)
    assert q[0].isfinite().all()
    assert q[1:].isnan().all()
    assert_cache(cache.k, with_rows(old[0], [11], k[:1]))
    assert_cache(cache.v, with_rows(old[1], [11], v[:1]))


@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.parametrize("scales", [[0.3], [1e-6, 7.0], None])
def test_fp8(dtype, scales, backend):
    skip_without_fp8(dtype)
    (q, k, v), cache = projection(), new_cache(dtype=dtype)
    v[0, 0, :3] = tensor([torch.inf, -torch.inf, 1e6])
    scale, q_scale = scales and tensor(scales), randn(4).abs()
    cache, old = cache._replace(k_scale=scale, v_scale=scale), [x.clone() for x in cache[:2]]
    q_fp8, slots = torch.empty(q.shape, dtype=dtype, device=DEVICE), tensor([1, 2, 3, 9, 4])
    rt.apply_rope_and_cache_(
        q, k, v, cache, slots, frequencies(8), slots, q_fp8=q_fp8, q_scale=q_scale
    )

    def stored(x, scale):
        scaled = x.float() if scale is None else x.float() / scale[:, None]
        return scaled.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)

    assert_cache(cache.k, with_rows(old[0], slots, stored(k, scale)))
    assert_cache(cache.v, with_rows(old[1], slots, stored(v, scale)))
    assert_same_bits(q_fp8, stored(q, q_scale))


@pytest.mark.parametrize("dtype", FP8)
def test_fp8_rounds_once_and_keeps_nan(dtype, backend):
    skip_without_fp8(dtype)
    (q, k, v), cache = projection(1, dtype=torch.float32), new_cache(dtype=dtype)
    step = torch.finfo(dtype).eps
    # Just past a tie, which a first rounding to fp16 would turn into one.
    v[0, 0, :4] = tensor([1 + step / 2 + 1e-6, -1 - 1.5 * step + 1e-6, 1 + step / 2, torch.nan])
    rt.apply_rope_and_cache_(q, k, v, cache, tensor([0]), frequencies(16), tensor([0]))
    stored = cache.v[0, 0, 0, :4].float()
    assert stored[:3].tolist() == [1 + step, -1 - step, 1]
    assert stored[3].isnan()


def skip_without_fp8(dtype):
    if not runtime.supports_fp8(dtype):
        pytest.skip(f"this GPU has no {dtype}")


def test_cache_of_many_gigabytes(backend):
    keys = torch.empty(2**17 + 1, 16, 8, 128, dtype=BF16, device=DEVICE)
    q, k, _ = projection(1, 1, 8, 128, 128)
    cache, slots, freqs = rt.KVCache(keys, None), tensor([2**21], torch.int32), frequencies(128)
    rt.apply_rope_and_cache_(q, k, None, cache, slots, freqs, tensor([3]))
    assert_same_bits(keys[-1, :1], k.contiguous())
    rt.shift_cached_keys_(cache, slots, freqs, 4)
    assert_rounded(keys[-1, :1], rotate(k, counted(1, freqs, 4)))


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("delta", [-40, [5, 0, -3, 2, 10**6], [7]])
def test_shift_equals_rotating_at_the_new_position(pairing, delta, backend):
    (q, k, v), cache = (
        projection(dtype=torch.float32),
        new_cache("side_by_side", dtype=torch.float32),
    )
    slots, positions, freqs = tensor([4, -1, 0, 99, 11]), randint(50, 99, 5), frequencies(12)
    options = {"pairing": pairing, "rotary_start": 2}
    want = rotate(k, angles(positions + tensor(delta), freqs), pairing=pairing, start=2)
    rt.apply_rope_and_cache_(q, k, v, cache, slots, freqs, positions, **options)
    old = [x.clone() for x in cache[:2]]
    rt.shift_cached_keys_(
        cache, slots, freqs, delta if isinstance(delta, int) else tensor(delta), **options
    )
    moved = cache.k.flatten(0, 1)[[4, 0, 11]]
    assert_rounded(moved, want[[0, 2, 4]])
    assert_cache(cache.k, with_rows(old[0], [4, 0, 11], moved))
    assert_cache(cache.v, old[1])


@pytest.mark.parametrize("dtype", FP8)
def test_shift_saturates_in_fp8(dtype, backend):
    skip_without_fp8(dtype)
    top = torch.finfo(dtype).max
    keys = tensor([[[[top, 2.0, top, 0.0]]]]).to(dtype)
    cache = rt.KVCache(keys, None, tensor([0.5]))
    rt.shift_cached_keys_(cache, tensor([0]), tensor([torch.pi / 4, torch.pi / 2]), tensor(1))
    assert keys.float().flatten()[1:].tolist() == [0.0, top, 2.0]


def test_the_reference_functions_agree():
    results = []
    for module in (rt, rt.reference):
        torch.manual_seed(0)
        (q, k, v), cache = projection(dtype=torch.float32), new_cache(dtype=torch.float32)
        slots = tensor([1, 2, -1, 7])
        module.apply_rope_and_cache_(
            q, k, v, cache, slots, frequencies(16), randint(0, 99, 5), pdl=True
        )
        module.shift_cached_keys_(cache, slots, frequencies(16), 3)
        results.append((q, k, *cache[:2]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: {"cache": tuple(a["cache"])}, TypeError, "cache must be a KVCache"),
        (lambda a: {"cache": new_cache(heads=3)}, ValueError, "cache.k must have shape"),
        (lambda a: {"cache": new_cache(v_dim=8)}, ValueError, "cache.v must have shape"),
        (
            lambda a: {"cache": rt.KVCache(a["cache"].k, a["cache"].k)},
            ValueError,
            "not overlap cache.v",
        ),
        (
            lambda a: {"cache": a["cache"]._replace(k_scale=randn(1))},
            ValueError,
            "needs an fp8 cache.k",
        ),
        (
            lambda a: {"cache": new_cache(dtype=FP8[1])._replace(k_scale="2")},
            TypeError,
            "cache.k_scale must be a number",
        ),
        (lambda a: {"v": None}, ValueError, "v and cache.v must both"),
        (lambda a: {"v": a["k"]}, ValueError, "k is written in place, so it must not overlap v"),
        (lambda a: {"k": None}, TypeError, "k must be a tensor"),
        (
            lambda a: {"slots": randint(0, 9, 6)},
            ValueError,
            r"slots must have shape \[5\] or shorter",
        ),
        (lambda a: {"slots": randn(5)}, TypeError, "slots must be torch.int32"),
        (lambda a: {"positions": None}, TypeError, "positions must be a tensor"),
        (lambda a: {"q_fp8": a["q"].clone()}, TypeError, "q_fp8 must be torch.float8"),
        (lambda a: {"v": a["v"].clone().requires_grad_()}, RuntimeError, "v needs a gradient"),
    ],
)
@pytest.mark.parametrize("module", [rt, rt.reference])
def test_bad_argument(change, error, message, module, launches):
    q, k, v = projection()
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "cache": new_cache(),
        "slots": randint(0, 9, 5),
        "freqs": frequencies(16),
        "positions": randint(1, 9, 5),
    }
    before = q.clone()
    with pytest.raises(error, match=message):
        module.apply_rope_and_cache_(**arguments | change(arguments))
    assert_same_bits(q.contiguous(), before.contiguous())
    assert not launches


def test_bad_shift():
    cache, slots = new_cache(), tensor([1, 2])
    with pytest.raises(TypeError, match="got a CosSin"):
        rt.shift_cached_keys_(cache, slots, rt.CosSin(*randn(2, 9, 8)), 1)
    with pytest.raises(ValueError, match=r"delta must have shape \[2\]"):
        rt.shift_cached_keys_(cache, slots, frequencies(16), tensor([1, 2, 3]))
    with pytest.raises(RuntimeError, match="freqs needs a gradient"):
        rt.shift_cached_keys_(cache, slots, frequencies(16).requires_grad_(), 1)
