"""Inputs that could give a wrong result with no word: each is right, NaN, or refused."""

import gc
import io
import itertools
import weakref
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.profiler import ProfilerActivity, profile

import rope_triton as rt
from tests.oracle import (
    DEVICE,
    angles,
    assert_rounded,
    assert_same_bits,
    counted,
    frequencies,
    randint,
    randn,
    rotate,
    tensor,
)

BOTH = pytest.mark.parametrize("module", [rt, rt.reference], ids=["library", "reference"])
FREQS = frequencies(8)


def exact_angles(positions, freqs):
    """From exact products, reduced at 400 bits."""
    with mpmath.workprec(400):
        products = [[Fraction(p) * Fraction(f) for f in freqs.tolist()] for p in positions]
        reduced = [
            [
                float(mpmath.fmod(mpmath.mpf(x.numerator) / x.denominator, 2 * mpmath.pi))
                for x in row
            ]
            for row in products
        ]
    return tensor(reduced, torch.float64)[:, None]


def every_kind_of_frequency():
    """Each exponent, subnormal and largest included, in both signs."""
    bits = torch.arange(255).repeat(2)[:, None] << 23 | torch.randint(2**23, (510, 1))
    freqs = bits.int().view(torch.float32).flatten() * torch.tensor([1, -1]).repeat_interleave(255)
    return torch.cat((freqs, torch.tensor([0.0, torch.finfo().max]))).to(DEVICE)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_every_frequency_at_any_integer_position(dtype, backend):
    top = torch.iinfo(dtype).max
    positions = [0, 1, -7, 131_071, top // 3, top // 2 + 1, top, -top]
    freqs, q = every_kind_of_frequency(), randn(8, 1, 1024)
    got, _ = rt.apply_rope(q, None, freqs, tensor(positions, dtype), layout="thd")
    assert_rounded(got, rotate(q, exact_angles(positions, freqs)))


def test_float_positions_with_a_far_offset(backend):
    positions, offset = tensor([0.0, 0.3, -1e-20, 12345.678, -(2.0**24)]), 2**50 + 1
    freqs, q = every_kind_of_frequency()[::4].contiguous(), randn(5, 1, 256)
    got, _ = rt.apply_rope(q, None, freqs, positions, layout="thd", offset=tensor([offset]))
    sums = [Fraction(p) + offset for p in positions.tolist()]
    assert_rounded(got, rotate(q, exact_angles(sums, freqs)))


def test_a_tiny_angle_keeps_its_relative_accuracy(backend):
    freqs = tensor([1e-30, -1e-12, 3e-7, 1e-3])
    q = tensor([1.0] * 4 + [0.0] * 4).expand(1, 1, 8)
    got, _ = rt.apply_rope(q, None, freqs, layout="thd", offset=77)
    torch.testing.assert_close(
        got[0, 0, 4:].double(), (77 * freqs.double()).sin(), rtol=2e-7, atol=0
    )


def test_what_has_no_angle_comes_back_nan(backend):
    q, top = randn(1, 3, 1, 8), 2**63 - 1
    got, _ = rt.apply_rope(q, None, FREQS, tensor([top, top - 5, 0]), layout="bshd", offset=5)
    assert got.isnan().any(-1).flatten().tolist() == [True, False, False]
    for bad in (torch.inf, torch.nan):
        assert rt.apply_rope(q, None, FREQS * bad, layout="bshd", offset=1)[0].isnan().all()
        assert rt.apply_rope(q, None, FREQS, tensor([bad] * 3), layout="bshd")[0].isnan().all()


@pytest.mark.parametrize("padding", [[0], [0] * 2, [-1] * 3, [0] * 300])
def test_padding_after_the_boundaries_is_ignored(padding, backend):
    q, offset = randn(9, 2, 8), randint(0, 99, 2 + len(padding))
    got, _ = rt.apply_rope(
        q, None, FREQS, layout="thd", cu_seqlens=tensor([0, 3, 8, *padding]), offset=offset
    )
    positions = tensor([0, 1, 2, 0, 1, 2, 3, 4]) + offset[[0] * 3 + [1] * 5]
    assert_rounded(got, torch.cat((rotate(q[:8], angles(positions, FREQS)), q[8:])))


@pytest.mark.parametrize(
    ("bounds", "rows"), [([2, 4, 8, 0], [0, 1, 0, 1, 2, 3]), ([0, -1], []), ([0, 0], [])]
)
def test_padding_after_a_late_start_or_no_sequence(bounds, rows, backend):
    q = randn(9, 2, 8)
    want, inside = q.double(), slice(bounds[0], bounds[0] + len(rows))
    want[inside] = rotate(q[inside], angles(tensor(rows), FREQS))
    assert_rounded(rt.apply_rope(q, None, FREQS, layout="thd", cu_seqlens=tensor(bounds))[0], want)


def test_a_packed_calls_output_may_not_cover_v():
    qkv, q_out = randn(5, 6, 8), randn(5, 2, 8)
    before = qkv.clone()
    with pytest.raises(ValueError, match=r"out.* v"):
        rt.apply_rope_qkv(qkv, FREQS, layout="thd", num_kv_heads=2, out=(q_out, qkv[:, 4:]))
    assert torch.equal(qkv, before)


@pytest.mark.parametrize("freqs", [FREQS, None], ids=["turning", "norm_alone"])
@pytest.mark.parametrize(
    "bounds",
    [
        [0, 8, 3, 9],
        [3, 5, 2],
        [9, 0],
        [0, 3, 8, 5],
        [0, 3, 0, 8, 0],
        [0, *[2] * 300, 1, *[5] * 99, 9],
    ],
    ids=lambda bounds: str(bounds[:5]),
)
def test_boundaries_that_fall_give_nan(bounds, freqs, backend):
    options = {"layout": "thd", "cu_seqlens": tensor(bounds), "norm": rt.QKNorm(None, None)}
    assert rt.apply_rope(randn(9, 2, 8), None, freqs, **options)[0].isnan().all()


@BOTH
@pytest.mark.parametrize(
    ("shape", "message"),
    [((3, 5), r"positions\[:, None\].*expand\(3, 3, 5\)"), ((4, 3, 5), r"got \[4, 3, 5\]")],
)
def test_positions_with_two_readings_or_rows_left_over(module, shape, message):
    options = {"layout": "bshd", "axes": [0, 1, 2, 2]}
    module.apply_rope(randn(2, 5, 1, 8), None, FREQS, randint(0, 9, 3, 5), **options)
    with pytest.raises(ValueError, match=message):
        module.apply_rope(randn(3, 5, 1, 8), None, FREQS, randint(0, 9, *shape), **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("base", 5e5),
        ("scaling", rt.scaling.Linear(2)),
        ("rotary_dim", 4),
        ("head_dim", 16),
        ("learnable", True),
        ("freqs", FREQS),
        ("freqs", torch.nn.Parameter(FREQS)),
    ],
)
def test_a_setting_that_made_the_frequencies_cannot_be_assigned(name, value):
    with pytest.raises(AttributeError, match=f"{name} of a Rope cannot change"):
        setattr(rt.Rope(8), name, value)


def test_the_other_settings_take_effect(launches):
    rope, q, positions = rt.Rope(12, rotary_dim=8).to(DEVICE), randn(3, 1, 12), randint(0, 99, 2, 3)
    rope(q, layout="thd")
    rope.pairing, rope.rotary_start, rope.scale, rope.axes = "interleaved", 4, 2.0, [1] * 4
    want = rotate(q, angles(positions[1], FREQS), pairing="interleaved", start=4, scale=2)
    assert_rounded(rope(q, None, positions, layout="thd")[0], want)
    assert len(launches) == 2


@pytest.mark.parametrize(
    "options", [{"offset": 100}, {"offset": 6}, {"offset": 8, "cu_seqlens": tensor([0, 3])}]
)
def test_a_stated_length_that_the_call_contradicts(options):
    rope = rt.Rope(8, scaling=rt.scaling.DynamicNTK(2.0, 4))
    rope(randn(3, 1, 8), layout="thd", offset=5, seq_len=8)
    with pytest.raises(ValueError, match=r"seq_len must cover .* got 8"):
        rope(randn(3, 1, 8), layout="thd", seq_len=8, **options)


def test_a_16_bit_tables_gradient_is_summed_in_fp32(backend):
    tables = rt.CosSin(*(randn(2, 1, dtype=torch.bfloat16, grad=True) for _ in "cs"))
    q = torch.ones(2048, 1, 2, dtype=torch.bfloat16, device=DEVICE)
    rt.apply_rope(q, None, tables, randint(0, 1, 2048), layout="thd")[0].sum().backward()
    assert tables.cos.grad.flatten().tolist() == [4096, 0]


@BOTH
@pytest.mark.parametrize("delta", [5, [5], [5, 9, 5, 7, 5], [5.0, 9, 5, 7, 5]])
def test_a_slot_named_twice_is_shifted_once(module, delta):
    keys = randn(8, 2, 8)
    want = keys.double()
    want[1] = rotate(keys[1:2], counted(1, FREQS, 5))
    delta = delta if isinstance(delta, int) else tensor(delta)
    module.shift_cached_keys_(rt.KVCache(keys, None), tensor([1, -1, 1, -1, 1]), FREQS, delta)
    assert_rounded(keys, want)


@pytest.mark.parametrize("deltas", [[5, 1, 6], [6.0, 1, 5]])
def test_a_slot_with_two_shifts_comes_back_nan(deltas, backend):
    keys = randn(3, 2, 8)
    rt.shift_cached_keys_(rt.KVCache(keys, None), tensor([1, 2, 1]), FREQS, tensor(deltas))
    assert keys.isnan().flatten(1).all(1).tolist() == [False, True, False]


@BOTH
@pytest.mark.parametrize("name", ["q", "k", "freqs", "positions"])
def test_a_freed_storage_is_refused(module, name):
    for is_freed in (False, True):
        given = {
            "q": randn(4, 2, 8)[1:],
            "k": randn(3, 1, 8),
            "freqs": randn(4),
            "positions": randn(3),
        }
        if not is_freed:
            module.apply_rope(**given, layout="thd")
            continue
        given[name].untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=f"{name} must have its memory"):
            module.apply_rope(**given, layout="thd")


@BOTH
@pytest.mark.parametrize("name", ["freqs", "positions", "q_gain", "norm"])
def test_what_is_read_may_not_lie_in_what_is_written(module, name):
    def call(memory):
        inputs = {"freqs": memory[:4], "positions": memory[:3], "q_gain": memory[:3]}
        inputs["norm"] = rt.QKNorm(memory[:8], None)
        module.apply_rope_(q, None, **{"freqs": FREQS, name: inputs[name]}, layout="thd")

    q = randn(3, 2, 8)
    call(randn(8))
    with pytest.raises(ValueError, match=f"must not overlap {name}"):
        call(q[1, 0])


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("inverse", True, 1),
        ("pdl", False, 0),
        ("rotary_start", 0, False),
        ("rotary_start", (0, 0), (0.0, 0)),
        ("scale", 1, True),
        ("q_gain", 1.0, True),
        ("axes", (0, 0, 0, 0), (0.0, 0, 0, False)),
        ("norm", rt.QKNorm(None, None, center=True), rt.QKNorm(None, None, center=1)),
    ],
)
def test_a_type_does_not_pass_by_history(name, good, bad):
    q = randn(3, 2, 8)
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match=name):
            rt.apply_rope(q, q, FREQS, layout="thd", **{name: bad})
        rt.apply_rope(q, q, FREQS, layout="thd", **{name: good})


KEEPING_HOOKS = {
    "the tensor": lambda: saved_tensors_hooks(lambda x: x, lambda x: x),
    "an alias": lambda: saved_tensors_hooks(torch.Tensor.detach, lambda x: x),
    "save_on_cpu": save_on_cpu,
}


@pytest.mark.versions
@BOTH
@pytest.mark.parametrize(("hooks", "frozen"), itertools.product(KEEPING_HOOKS, [False, True]))
def test_a_tensor_saved_through_hooks_that_have_ended(module, hooks, frozen):
    weight, base, other = randn(8, grad=True), randn(3, 4, 8, grad=not frozen) * 1, randn(3, 2, 8)
    module.apply_rope_(base[:, :2], None, FREQS, layout="thd")
    with KEEPING_HOOKS[hooks]():
        loss = (base * weight).square().sum()
    with pytest.raises(rt.UnsafeWriteError, match="saved one through hooks"):
        module.apply_rope_(base[:, :2], None, FREQS, layout="thd")
    with torch.no_grad(), pytest.raises(RuntimeError, match="saved one through hooks"):
        module.apply_rope(other, None, FREQS, layout="thd", out=(base.detach()[:, :2], None))
    module.apply_rope_(other, None, FREQS, layout="thd")
    loss.backward()
    module.apply_rope_(base.detach(), None, FREQS, layout="thd")


@pytest.mark.versions
def test_hooks_still_work_inside_and_around_compiled_code():
    def step(x):
        with save_on_cpu():
            return x.sin().square().sum()

    x = randn(4, grad=True)
    with saved_tensors_hooks(torch.clone, lambda x: x):
        loss = torch.compile(step, backend="aot_eager")(x)
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], (2 * x).sin())


def test_a_plan_keeps_no_tensor_alive(launches):
    q = randn(3, 5, 8)
    rt.apply_rope_(q, None, FREQS, layout="thd", scale=1.2345)
    reference = weakref.ref(q.untyped_storage())
    del q
    gc.collect()
    assert reference() is None
    assert launches


def test_the_notes_on_hooks_keep_no_tensor_alive():
    x = randn(4, grad=True) * 1
    storage = weakref.ref(x.untyped_storage())
    with saved_tensors_hooks(torch.clone, lambda x: x):
        loss = x.square().sum()
    del x
    assert storage() is None
    assert loss.requires_grad


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


def test_tf32_does_not_reach_the_angles(tf32, backend):
    """A CPU rounds no matrix product, so this also checks that the angles take none."""
    q, positions = tensor([1.0, 0.0]).expand(2, 1, 2), tensor([65536.0, 65537.0])
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as trace:
        got, _ = rt.Rope(2)(q, None, positions, layout="thd")
    assert got[:, 0, 0].tolist() == pytest.approx([-0.72183, -0.97236], abs=1e-5)
    assert not {"aten::mm", "aten::bmm", "aten::matmul"} & {event.name for event in trace.events()}


def test_a_scale_given_as_a_numpy_float_survives_export():
    class Step(torch.nn.Module):
        def forward(self, q):
            return rt.apply_rope(q, None, FREQS, layout="thd", scale=np.float64(2))[0]

    q = randn(3, 1, 8)
    torch.export.save(torch.export.export(Step(), (q,)), file := io.BytesIO())
    file.seek(0)
    assert_same_bits(torch.export.load(file).module()(q), Step()(q))
