"""Cosines and sines that stay exact at any position, and the rotation itself.

Contraction is off in these kernels and every fused multiply-add is spelled out, so the compiler
cannot round differently for different tiles.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from rope_triton.kernels.channels import Rows, as_fp32, load_chunks, not_a_number
from rope_triton.kernels.parameters import Positions, Rotation
from rope_triton.kernels.positions import Position
from rope_triton.kernels.tokens import Share, Tokens, address, find_pairs
from rope_triton.kernels.turns import split_float, turns_of

SIGN_BIT = tl.constexpr(0x80000000)
QUARTER_TURN = tl.constexpr(2**30)
UNITS_A_RADIAN = tl.constexpr(2**32 / math.tau)  # those of `turns_of`
PI_FIXED = tl.constexpr(round(math.pi * 2**29))


class Angles(NamedTuple):
    """Scaled, for each channel of each pair. Only per-channel tables make the two differ."""

    first_cos: tl.tensor
    first_sin: tl.tensor
    second_cos: tl.tensor
    second_sin: tl.tensor


@triton.jit
def flipped(x: tl.tensor, sign: tl.tensor) -> tl.tensor:
    """-x where the top bit of `sign` is set."""
    sign = sign.to(tl.uint32, bitcast=True) & SIGN_BIT
    return (x.to(tl.uint32, bitcast=True) ^ sign).to(tl.float32, bitcast=True)


@triton.jit
def reduce_angle(
    positions: Positions, position: Position, freqs: tl.tensor, sign: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The angle less whole half turns, and in the top bit, whether their number was odd."""
    count = tl.abs(position.whole).to(tl.uint64)
    if not positions.wide:
        count &= 2**40 - 1  # changes nothing, but the compiler can then drop a limb
    mantissa, exponent = split_float(freqs, positions.floating)
    turns = turns_of(count, mantissa, exponent)
    # The plain product has the sign, and keeps a small angle's relative accuracy.
    rough = position.whole.to(tl.float32) * sign * freqs
    is_large, poison = tl.abs(rough) >= 1.0, freqs * 0.0
    if positions.floating:
        count, power = split_float(position.floating, True)
        power = (exponent + power).to(tl.int32) - 150
        more = turns_of(count.to(tl.uint64), mantissa, power.to(tl.uint32))
        more_rough = position.floating * sign * freqs
        turns = (signed_turns(turns, rough) + signed_turns(more, more_rough)).to(tl.uint32)
        is_large = tl.abs(rough) + tl.abs(more_rough) >= 1.0
        poison = tl.where(power < 256, position.floating * poison, not_a_number())
        rough += more_rough + poison
    # Radians in fixed point too, so that the angle is rounded to fp32 only once.
    fixed = (turns << 1).to(tl.int32, bitcast=True).to(tl.int64) * PI_FIXED >> 32
    x = tl.fma(fixed.to(tl.int32).to(tl.float32), 2.0**-29, poison)
    if not positions.floating:
        x = flipped(x, rough)
    odd = tl.add(turns, QUARTER_TURN, sanitize_overflow=False)
    return tl.where(is_large, x, rough), tl.where(is_large, odd, 0)


@triton.jit
def signed_turns(turns: tl.tensor, rough: tl.tensor) -> tl.tensor:
    """The plain product stands in below a radian, where `turns_of` may be out of its range."""
    turns = turns.to(tl.int64)
    small = (tl.where(tl.abs(rough) < 1.0, rough, 0.0) * UNITS_A_RADIAN).to(tl.int32)
    return tl.where(tl.abs(rough) < 1.0, small, tl.where(rough < 0, -turns, turns))


@triton.jit
def cos_sin(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Minimax fits on [-pi/2, pi/2], good to 5e-9.

    Unlike `tl.sin`, they need no slow path or stack, and they give the same bits on every GPU.
    """
    xx = x * x
    sin = tl.fma(xx, 2.5988525e-06, -0.00019806031)
    sin = tl.fma(xx, sin, 0.008333009)
    sin = tl.fma(xx, sin, -0.16666657)
    sin = tl.fma(xx, sin, 1.0) * x
    cos = tl.fma(xx, -2.620902e-07, 2.477018e-05)
    cos = tl.fma(xx, cos, -0.0013888585)
    cos = tl.fma(xx, cos, 0.041666657)
    cos = tl.fma(xx, cos, -0.5)
    return tl.fma(xx, cos, 1.0), sin


@triton.jit
def load_freqs(rotation: Rotation, share: Share, tokens: Tokens) -> tl.tensor:
    pair = find_pairs(rotation.span, tokens)
    where = address(rotation.freqs, 0, 0, share.freq_row) + pair * rotation.freqs.strides[3]
    return tl.load(where, share.exists & (pair < rotation.span.pairs), other=0.0)


@triton.jit
def look_up(
    table: tl.tuple,
    rotation: Rotation,
    share: Share,
    tokens: Tokens,
    position: Position,
    outside: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A table's entries for the first and the second channel of each pair."""
    row, mask = tokens.row, tokens.live & position.known & share.exists
    if rotation.by_position:
        row = position.whole
        if rotation.pads:
            mask &= (row >= 0) & (row < rotation.table_rows)
    start = address(table, tokens.batch, row, share.freq_row)
    if rotation.per_channel:
        rows = Rows(start, table.strides[3], mask)
        first, second = load_chunks(rows, rotation.span, rotation.table_adjacent)
    else:
        pair = find_pairs(rotation.span, tokens)
        mask &= pair < rotation.span.pairs
        first = tl.load(start + pair * table.strides[3], mask, other=outside)
        second = first
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def find_angles(
    rotation: Rotation, positions: Positions, share: Share, tokens: Tokens, position: Position
) -> Angles:
    """NaN for a live token whose position is not known."""
    scale = tl.where(position.known | ~tokens.live, rotation.scale, not_a_number())
    if not rotation.has_tables:
        freqs = load_freqs(rotation, share, tokens)
        x, odd = reduce_angle(positions, position, freqs, rotation.sign)
        cos, sin = cos_sin(x)
        scale = flipped(scale, odd)
        angles = Angles(cos * scale, sin * scale, cos * scale, sin * scale)
    else:
        cos = look_up(rotation.freqs, rotation, share, tokens, position, 1.0 * rotation.pads)
        sin = look_up(rotation.sin, rotation, share, tokens, position, 0.0)
        if rotation.transposed:
            sin = (sin[1], sin[0])
        signed = scale * rotation.sign
        angles = Angles(cos[0] * scale, sin[0] * signed, cos[1] * scale, sin[1] * signed)
    return angles


@triton.jit
def transposed(angles: Angles) -> Angles:
    """What takes a gradient back through the rotation."""
    return Angles(
        angles.first_cos, angles.second_sin * -1.0, angles.second_cos, angles.first_sin * -1.0
    )


@triton.jit
def turn(x: tl.tuple, angles: Angles) -> tuple[tl.tensor, ...]:
    """Turn the first two chunks, and keep the rest."""
    first, second = as_fp32(x[0]), as_fp32(x[1])
    y = (
        tl.fma(first, angles.first_cos, second * (angles.first_sin * -1.0)),
        tl.fma(second, angles.second_cos, first * angles.second_sin),
    )
    for chunk in tl.static_range(2, len(x)):
        y += (x[chunk],)
    return y
