"""The fraction of a turn that a position and a frequency come to, in integers alone.

Most GPUs have slow fp64. An fp32 frequency is an integer times a power of two, so only a window of
the bits of 1 / (2 pi), chosen by that power, bears on the fraction: Payne and Hanek's reduction.
"""

import triton
import triton.language as tl

# 2^-150 / (2 pi) in words of 32 bits, from its third on. The first two are zero as well.
WORDS = tl.constexpr(
    (
        0x00000000, 0x00000000, 0x000000A2, 0xF9836E4E, 0x441529FC,
        0x2757D1F5, 0x34DDC0DB, 0x6295993C, 0x439041FE, 0x5163ABDE,
    )
)  # fmt: skip
LIMBS = tl.constexpr(4)  # enough for a 64-bit count times a 24-bit mantissa


@triton.jit
def split_float(x: tl.tensor, with_subnormals: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """x has the magnitude `mantissa * 2 ** (exponent - 150)`."""
    bits = x.to(tl.uint32, bitcast=True)
    mantissa, exponent = (bits & 0x7FFFFF) | 0x800000, (bits >> 23) & 0xFF
    if with_subnormals:
        mantissa = tl.where(exponent == 0, (bits & 0x7FFFFF) << 1, mantissa)
    return mantissa, exponent


@triton.jit
def wide(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint64)


@triton.jit
def window(exponent: tl.tensor) -> tuple[tl.tensor, ...]:
    """The fraction of `2 ** (exponent - 150) / (2 pi)`, highest word first. From 64 to 255."""
    is_large, is_odd_half = exponent & 128 != 0, exponent & 64 != 0
    coarse = ()
    for i in tl.static_range(LIMBS + 2):
        large = tl.where(
            is_odd_half, tl.full((), WORDS[i + 4], tl.uint32), tl.full((), WORDS[i + 2], tl.uint32)
        )
        coarse += (tl.where(is_large, large, tl.full((), WORDS[i], tl.uint32)),)
    words = ()
    for i in tl.static_range(LIMBS + 1):
        words += (tl.where(exponent & 32 != 0, coarse[i + 1], coarse[i]),)
    limbs = ()
    for i in tl.static_range(LIMBS):
        both = wide(words[i]) << 32 | wide(words[i + 1])
        limbs += (((both << wide(exponent & 31)) >> 32).to(tl.uint32),)
    return limbs


@triton.jit
def turns_of(count: tl.tensor, mantissa: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """`count * mantissa * 2 ** (exponent - 150)` radians modulo a turn, in units of 2^-32 turns.

    The carries that it drops come to less than 4 units. The compiler drops the last limb where it
    knows that the uint64 `count` is small, which changes no bit.
    """
    low = (count & 0xFFFFFFFF) * wide(mantissa)
    high = (count >> 32) * wide(mantissa) + (low >> 32)
    product = (low & 0xFFFFFFFF, high & 0xFFFFFFFF, high >> 32)
    limbs = window(exponent)
    total = tl.zeros_like(low)
    for i in tl.static_range(LIMBS - 1):
        total += product[i] * wide(limbs[i]) + (product[i] * wide(limbs[i + 1]) >> 32)
    return total.to(tl.uint32)
