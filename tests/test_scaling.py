"""The scalings' known values, and the rules for those that depend on the length."""

import dataclasses
import math
import pickle

import pytest
import torch

import rope_triton as rt
from rope_triton.scaling import (
    NTK,
    DynamicNTK,
    Linear,
    Llama3,
    LongRoPE,
    Proportional,
    Scaling,
    Temperature,
    YaRN,
)
from tests.oracle import (
    DEVICE,
    assert_rounded,
    assert_same_bits,
    counted,
    frequencies,
    randn,
    rotate,
    tensor,
)

LONG = LongRoPE([1.0] * 4, [1.0, 2.0, 3.0, 4.0], 16, factor=4.0)


def plain(width, base=10_000.0):
    return rt.Rope(width, base=base).frequencies()


def test_linear_ntk_and_proportional():
    torch.testing.assert_close(rt.Rope(16, scaling=Linear(4)).frequencies(), plain(16) / 4)
    stretched = plain(16, 10_000 * 4 ** (16 / 14))
    torch.testing.assert_close(
        rt.Rope(16, scaling=NTK(4)).frequencies(), stretched, atol=0, rtol=1e-6
    )
    assert rt.Rope(2, scaling=NTK(4)).frequencies().tolist() == [1.0]
    assert rt.Rope(16, scaling=Proportional(0.25)).frequencies().tolist() == [
        *plain(16)[:2],
        *[0] * 6,
    ]


def test_yarn():
    assert YaRN(32, 4096, truncate=False).ramp(150_000, 64) == pytest.approx((8.09278, 17.39802))
    assert YaRN(32, 4096).ramp(150_000, 64) == (8, 18)
    both = YaRN(40, 4096, mscale=0.707, mscale_all_dim=0.707)
    assert (both.scale, both.softmax_factor) == pytest.approx((1, 1.58963), abs=1e-5)
    assert YaRN(40, 4096, attention_factor=2.0).scale == 2


@pytest.mark.parametrize(
    ("base", "length", "ramp"),
    [
        (10_000.0, 64, (0, 3)),  # would start at -1
        (10.0, 1024, (5, 15)),  # would end at 18, and is not cut to the last pair, 7
        (10_000.0, 6, (0, 0)),  # has no width
    ],
)
def test_yarn_clamps_its_ramp(base, length, ramp):
    transformers = pytest.importorskip("transformers")
    assert YaRN(4, length).ramp(base, 16) == ramp
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": length}
    config = transformers.LlamaConfig(
        head_dim=16,
        max_position_embeddings=4 * length,
        rope_parameters={"rope_theta": base, **yarn},
    )
    want, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["yarn"](config)
    got = rt.Rope(16, base=base, scaling=YaRN(4, length)).frequencies()
    torch.testing.assert_close(got, want, atol=0, rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float64])
def test_a_temperature_steps_at_exact_positions(dtype):
    length = 2**30
    positions = torch.tensor([[-length - 5, 0, length - 2], [length - 1, length, 2**31 - 1]])
    rope = rt.Rope(8, temperature=Temperature(0.5, length, offset=1))
    want = torch.tensor([[1 + 0.5 * math.log(n) for n in row] for row in ((1, 1, 1), (2, 2, 3))])
    torch.testing.assert_close(rope.q_gain(positions.to(dtype)), want, atol=0, rtol=2e-7)


def test_a_temperature_is_never_applied_by_itself():
    q, warm = randn(9, 1, 8), rt.Rope(8, temperature=Temperature(0.5, 2))
    assert_same_bits(warm(q, layout="thd")[0], rt.Rope(8)(q, layout="thd")[0])
    assert pickle.loads(pickle.dumps(warm)).temperature == warm.temperature


def test_a_rope_pickled_without_a_temperature_has_no_gain():
    rope = rt.Rope(8)
    del rope.__dict__["temperature"]
    assert pickle.loads(pickle.dumps(rope)).q_gain(torch.arange(4)) is None


def test_llama3():
    freqs = rt.Rope(64, base=500_000, scaling=Llama3(32)).frequencies()
    assert freqs[-1].item() == pytest.approx(9.4183e-8, rel=1e-5)
    step = rt.Rope(64, scaling=Llama3(8, 8192, 2, 2)).frequencies()
    assert set((plain(64) / step).tolist()) == {1, 8}


def test_dynamic_ntk_keeps_no_history():
    rope = rt.Rope(128, scaling=DynamicNTK(2, 2048))
    first, second, third = (rope.frequencies(n) for n in (100, 4096, 100))
    assert torch.equal(first, third)
    assert torch.equal(first, plain(128))
    torch.testing.assert_close(second, plain(128, 30527.74), atol=0, rtol=1e-6)


@pytest.mark.parametrize("scaling", [LONG, DynamicNTK(2, 16)])
def test_length_follows_from_a_whole_sequence(scaling):
    rope = rt.Rope(8, scaling=scaling)
    for length in (16, 17, 40, 5):
        q, freqs = randn(length, 1, 8), rope.frequencies(length).to(DEVICE)
        assert_rounded(
            rope(q, layout="thd")[0], rotate(q, counted(length, freqs), scale=rope.scale)
        )
        assert torch.equal(freqs.cpu(), plain(8)) == (length <= 16)


@pytest.mark.parametrize("scaling", [LONG, DynamicNTK(2, 16)])
def test_a_decode_loop_never_mixes_frequencies(scaling):
    rope, x = rt.Rope(8, scaling=scaling), randn(20, 1, 8)
    unknown = [{"offset": 16}, {"offset": tensor([3])}, {"positions": tensor([3])}]
    for arguments in unknown:
        with pytest.raises(ValueError, match="seq_len is needed"):
            rope(x[:1], layout="thd", **arguments)
    pieces = [
        rope(x[a:b], layout="thd", offset=a, seq_len=20)[0]
        for a, b in ((0, 14), (14, 15), (15, 20))
    ]
    assert_same_bits(torch.cat(pieces), rope(x, layout="thd")[0])


def test_a_scaling_of_ones_own():
    class Reversed(Scaling):
        scale = 2.0

        def frequencies(self, base, rotary_dim, seq_len=None):
            return rt.scaling.geometric(base, rotary_dim).flip(0)

    q = randn(3, 1, 8)
    want = rotate(q, counted(3, frequencies(8).flip(0)), scale=2)
    assert_rounded(rt.Rope(8, scaling=Reversed())(q, layout="thd")[0], want)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Linear(0), "factor must be positive, got 0"),
        (lambda: NTK(float("nan")), "factor must be finite"),
        (lambda: Linear(1e-320), r"factor must be .* from 1e-30 to 1e\+30, got 1e-320"),
        (lambda: NTK(10**5000), "factor must be finite, got an int of 16610 bits"),
        (lambda: YaRN(2, 64, beta_slow=1e-320), "beta_slow must be .* got 1e-320"),
        (
            lambda: Llama3(2, 10**400),
            "original_length must fit in 64 bits, got an int of 1329 bits",
        ),
        (lambda: Temperature(-0.1, 8), "beta must be positive, got -0.1"),
        (lambda: Temperature(0.1, 0), "length must be at least 1, got 0"),
        (lambda: Temperature(0.1, 8).gain([1]), r"positions must be .* got \[1\]"),
        (lambda: Temperature(0.1, 8).gain(torch.ones(1).bfloat16()), "positions must be"),
        (lambda: rt.Rope(8, temperature=0.1), "temperature must be .* got 0.1"),
        (lambda: Linear("2"), "factor must be a number"),
        (lambda: DynamicNTK(2, 0), "original_length must be at least 1"),
        (lambda: YaRN(2, 64, beta_fast=1, beta_slow=32), "beta_fast must be at least"),
        (lambda: YaRN(2, 64, mscale=-1), "mscale must be positive"),
        (lambda: YaRN(2, 64, truncate="false"), "truncate must be True or False"),
        (lambda: Llama3(8, 64, 4, 1), "high_freq_factor must be at least"),
        (lambda: LongRoPE([1], [1, 2], 64), "got 1 and 2"),
        (lambda: LongRoPE([1, 0], [1, 2], 64), r"short_factor\[1\] must be positive"),
        (lambda: rt.Rope(16, scaling=LONG), "rotary_dim / 2 = 8 entries, got 4"),
        (lambda: Proportional(1.5), "fraction must be at most 1"),
        (lambda: rt.axes.sections([2, -1]), "counts must give"),
        (lambda: rt.Rope(8, scaling=rt.axes.Axial([1, 1])), "counts must add up"),
    ],
)
def test_nonsense_is_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_scalings_are_frozen_values():
    assert hash(LONG) == hash(dataclasses.replace(LONG))
    with pytest.raises(dataclasses.FrozenInstanceError):
        LONG.factor = 2
