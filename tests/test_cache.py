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

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
EACH_FP8 = pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(x, marks=pytest.mark.skipif(not runtime.supports_fp8(x), reason=f"no {x}"))
        for x in FP8
    ],
)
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


@EACH_FP8
@pytest.mark.parametrize("scales", [[0.3], [1e-6, 7.0], None])
def test_fp8(dtype, scales, backend):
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


@EACH_FP8
def test_fp8_rounds_once_and_keeps_nan(dtype, backend):
    (q, k, v), cache = projection(1, dtype=torch.float32), new_cache(dtype=dtype)
    step = 0.125 if "e4m3" in str(dtype) else 0.25
    # Just past a tie, which a first rounding to fp16 would turn into one.
    v[0, 0, :4] = tensor([1 + step / 2 + 1e-6, -1 - 1.5 * step + 1e-6, 1 + step / 2, torch.nan])
    rt.apply_rope_and_cache_(q, k, v, cache, tensor([0]), frequencies(16), tensor([0]))
    stored = cache.v[0, 0, 0, :4].float()
    assert stored[:3].tolist() == [1 + step, -1 - step, 1]
    assert stored[3].isnan()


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


@EACH_FP8
def test_shift_saturates_in_fp8(dtype, backend):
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


@pytest.mark.parametrize("freqs", [frequencies(16), None], ids=["turning", "not_turning"])
def test_a_position_outside_a_contiguous_cache_touches_no_other_sequence(freqs, backend):
    q, k, v = randn(3, 2, 1, 3, 16).unbind()
    cache = rt.KVCache(*randn(2, 2, 1, 4, 16))
    old, positions = [x.clone() for x in cache[:2]], tensor([[3, 4, -1], [-5, 2**40, 1]])
    rt.apply_rope_and_cache_(q, k, v, cache, None, freqs, positions, layout="bhsd")
    assert q.isnan().all(-1)[:, 0].tolist() == [[False, True, False]] * 2
    for got, want, x in zip(cache[:2], old, (k, v), strict=True):
        want[0, :, 3], want[1, :, 1] = x[0, :, 0], x[1, :, 2]
        assert_same_bits(got, want)


def test_flat_pools_and_a_number_for_a_scale(backend):
    (q, k, v), slots = projection(), tensor([7, 0, -1, 4, 3])
    cache = rt.KVCache(*torch.zeros(2, 9, 2, 16, device=DEVICE).to(FP8[1]), 0.3, 2)
    before = q.clone(), k.clone()
    _, turned = rt.apply_rope(q, k, frequencies(16), slots, layout="thd")
    rt.apply_rope_and_cache_(
        q, k, v, cache, slots, frequencies(16), slots, write_q=False, write_k=False
    )
    kept = slots >= 0
    assert_same_bits(cache.k[slots[kept]], (turned.float() / tensor([0.3]))[kept].to(FP8[1]))
    assert_same_bits(cache.v[slots[kept]], (v.float() / 2)[kept].to(FP8[1]))
    torch.testing.assert_close((q, k), before, atol=0, rtol=0)


def test_outputs_and_channels_of_q_that_lie_apart(backend):
    (q, k, v), cache, slots = projection(), new_cache(), tensor([7, 0, 1, 4, 3])
    nope, out = randn(5, 4, 24, dtype=BF16), (None, torch.empty_like(k), torch.empty_like(v))
    nope_fp8, before = torch.empty_like(nope, dtype=FP8[1]), k.clone()
    want = rt.apply_rope(q, k, frequencies(16), slots, layout="thd")
    got = rt.apply_rope_and_cache_(
        q, k, v, cache, slots, frequencies(16), slots, out=out, q_nope=(nope, nope_fp8), q_scale=0.5
    )
    assert got[0] is q
    assert got[1] is out[1]
    torch.testing.assert_close((*got, out[2], k), (*want, v, before), atol=0, rtol=0)
    assert_same_bits(nope_fp8, (nope.float() * 2).to(FP8[1]))


@pytest.mark.parametrize("scale", [0.3, 1 / 448, 7.0, 0.999999])
def test_every_bf16_is_stored_as_its_rounded_quotient(scale, backend):
    values = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(BF16).view(32, 1, 2048)
    values = values.nan_to_num(0, torch.inf, -torch.inf)
    cache = rt.KVCache(torch.empty_like(values, dtype=FP8[1]), None, scale)
    slots = torch.arange(32, device=DEVICE)
    rt.apply_rope_and_cache_(values[:, :0], values, None, cache, slots, None, None, write_k=False)
    assert_same_bits(cache.k, (values.float() / tensor([scale])).clamp(-57344, 57344).to(FP8[1]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (randn(4, 2, 2, 3, 8), "5-D keys"),
        (randn(4, 3, 2, 9).byte(), "nvfp4"),
        (randn(4, 3, 2, 16).byte(), r"\.view\(torch.float8_e4m3fn\)"),
    ],
)
def test_a_format_that_cannot_be_written_is_refused_by_name(keys, message):
    q, k, _ = projection()
    with pytest.raises((TypeError, ValueError), match=message):
        rt.apply_rope_and_cache_(q, k, None, rt.KVCache(keys, None), randint(0, 9, 5), None, None)
