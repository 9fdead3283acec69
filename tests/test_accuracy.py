"""Exact at any position, and the same bits whatever the tile or the batch."""

import pytest
import torch

import rope_triton as rt
from rope_triton._launch import tiles
from tests.oracle import (
    DEVICE,
    angles,
    assert_rounded,
    assert_same_bits,
    counted,
    frequencies,
    randn,
    rotate,
    tensor,
)

TILES = sorted({tile for bucket in tiles.BUCKETS for tile in bucket.tiles})


@pytest.mark.parametrize("end", [4_000, 131_072, 2**24, 2**31])
def test_exact_at_any_position(end, backend):
    freqs, positions = frequencies(128), end - torch.arange(96, device=DEVICE) * 7
    q = randn(96, 4, 128, dtype=torch.bfloat16)
    # In two steps, since one product would not fit in an fp64.
    want = rotate(
        rotate(q, angles(positions - positions % 4096, freqs)), angles(positions % 4096, freqs)
    )
    got, _ = rt.apply_rope(q, None, freqs, positions, layout="thd")
    correctly_rounded = (got == want.bfloat16()).double().mean()

    got, _ = rt.apply_rope(q.float(), None, freqs, positions, layout="thd")
    lengths = torch.hypot(*want.chunk(2, -1))
    error = (torch.hypot(*(got - want).chunk(2, -1)) / lengths).max()
    print(f"{backend} at {end}: bf16 {correctly_rounded:.3%} correctly rounded, fp32 {error:.1e}")
    assert correctly_rounded >= 0.999
    assert error <= 2e-7


def test_large_and_negative_frequencies(backend):
    freqs, positions = tensor([100.0, -3.14159, 1e-12, 0.0]), tensor([2**31 - 1, -(2**31), 0])
    q = randn(3, 1, 8)
    assert_rounded(
        rt.apply_rope(q, None, freqs, positions, layout="thd")[0],
        rotate(q, angles(positions, freqs)),
    )


def test_int32_positions_and_offsets_add_without_wrapping(backend):
    q, freqs, top = randn(1, 1, 1, 8), frequencies(8), tensor([2**31 - 1], torch.int32)
    got, _ = rt.apply_rope(q, None, freqs, top, layout="bshd", offset=top)
    assert_rounded(got, rotate(q, counted(1, freqs, 2**32 - 2)))


def test_known_values_under_autocast(backend):
    q = tensor([1.0, 0.0]).expand(3, 1, 2)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got, _ = rt.Rope(2)(q, None, tensor([65536, 65537, 131071]), layout="thd")
    assert got[:, 0, 0].tolist() == pytest.approx([-0.72183, -0.97236, -0.817983], abs=1e-5)
    assert got[2, 0, 1].item() == pytest.approx(-0.575242, abs=1e-6)


@pytest.mark.parametrize(
    ("dtype", "pairing", "width", "normed"),
    [
        (torch.bfloat16, "interleaved_to_half", 128, False),
        (torch.float32, "half", 64, True),
        (torch.bfloat16, "half", 72, False),
        (torch.float16, "interleaved", 96, False),
    ],
)
def test_every_tile_gives_the_same_bits(use_tile, launches, dtype, pairing, width, normed):
    q, k = randn(19, 7, 128, dtype=dtype), randn(19, 1, 128, dtype=dtype)
    norm = rt.QKNorm(randn(128), randn(128)) if normed else None
    options = {"layout": "thd", "pairing": pairing, "norm": norm, "offset": 10**6}
    want = rt.apply_rope(q, k, frequencies(width), **options)
    for tile in TILES:
        use_tile(tile)
        count = 2 if tile.heads == 1 else 19
        got = rt.apply_rope_(q[:count].clone(), k[:count].clone(), frequencies(width), **options)
        assert_same_bits(got[0], want[0][:count])
        assert_same_bits(got[1], want[1][:count])
    assert len({(launch.batch.programs, launch.threads) for launch in launches}) > 2


def test_a_token_does_not_depend_on_its_batch_or_alignment(backend):
    q, freqs = randn(2, 4, 3, 64), frequencies(48)
    positions, weight = tensor([[0, 1, 2, 3], [1, 1, 0, 1]]), randn(64)
    options = {"layout": "bshd", "norm": rt.QKNorm(weight, None)}
    whole, _ = rt.apply_rope(q, None, freqs, positions, **options)
    shifted = randn(3 * 64 + 1)[1:].view(1, 1, 3, 64).copy_(q[1:, 3:])
    alone, _ = rt.apply_rope(shifted, None, freqs, positions[1:, 3:], **options)
    assert_same_bits(alone, whole[1:, 3:])


def test_autocast_to_another_dtype_changes_nothing(backend):
    q, rope = randn(3, 2, 16, dtype=torch.float16), rt.Rope(16, rotary_dim=8, pairing="interleaved")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got, _ = rope(q, layout="thd")
    assert_same_bits(got, rope(q, layout="thd")[0])
