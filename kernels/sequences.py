"""Packed sequences: whether their boundaries make sense, and which one a token is in."""

from typing import NamedTuple

import triton
import triton.language as tl

from rope_triton.kernels.parameters import Batch
from rope_triton.kernels.tokens import Tokens, element

WINDOW = tl.constexpr(128)  # boundaries that a program checks at a time


class Sequences(NamedTuple):
    number: tl.tensor  # without any padding at the end of `cu_seqlens`
    begin: tl.tensor  # the tokens that they cover
    end: tl.tensor
    rising: tl.tensor  # if not, they cover every token, so that none passes in silence


@triton.jit
def survey_sequences(batch: Batch) -> Sequences:
    """Every program checks the first boundaries, and the programs divide the others."""
    if batch.cu_seqlens is None:
        sequences = Sequences(batch.tokens, batch.tokens, batch.tokens, tl.full((), True, tl.int1))
    else:
        begin = tl.load(batch.cu_seqlens.base).to(tl.int64)
        last = tl.load(element(batch.cu_seqlens, batch.sequences)).to(tl.int64)
        number = batch.sequences
        if (last <= begin) & (last <= 0):
            number = count_before_padding(batch, begin, last)
        end = tl.load(element(batch.cu_seqlens, number)).to(tl.int64)

        falls = find_falls(batch, 0, number, end, last)
        step = (tl.num_programs(0) // batch.programs).to(tl.int64) * WINDOW
        first = (tl.program_id(0) // batch.programs + 1).to(tl.int64) * WINDOW
        while first < batch.sequences:
            falls |= find_falls(batch, first, number, end, last)
            first += step
        rising = tl.max(falls.to(tl.int32)) == 0
        begin, end = tl.where(rising, begin, 0), tl.where(rising, end, batch.tokens)
        sequences = Sequences(number, begin, end, rising)
    return sequences


@triton.jit
def count_before_padding(batch: Batch, begin: tl.tensor, padding: tl.tensor) -> tl.tensor:
    """A buffer of fixed size may end in zeros. Bisect for the last boundary above them."""
    index = tl.arange(0, WINDOW)
    inside = index < batch.sequences
    above = inside & (tl.load(element(batch.cu_seqlens, index), inside, other=0) > padding)
    low, high = tl.max(tl.where(above, index, -1)), batch.sequences
    while (low >= 0) & (high - low > 1):
        middle = low + (high - low) // 2
        is_above = tl.load(element(batch.cu_seqlens, middle)) > padding
        low, high = tl.where(is_above, middle, low), tl.where(is_above, high, middle)
    return tl.where(low >= (begin > 0), low, batch.sequences)  # [8, 0] falls; [0, -1] is empty


@triton.jit
def find_falls(
    batch: Batch, first: tl.tensor, number: tl.tensor, end: tl.tensor, padding: tl.tensor
) -> tl.tensor:
    index = first + tl.arange(0, WINDOW)
    inside = index < batch.sequences
    start = tl.load(element(batch.cu_seqlens, index), inside, other=0)
    stop = tl.load(element(batch.cu_seqlens, index + 1), inside, other=0)
    return inside & tl.where(index < number, (stop < start) | (stop > end), stop != padding)


@triton.jit
def find_sequence(
    batch: Batch, sequences: Sequences, tokens: Tokens
) -> tuple[tl.tensor, tl.tensor]:
    """Each token's sequence, and its index in that sequence."""
    sequence, index = tokens.batch, tokens.row
    if batch.cu_seqlens is not None:
        # Bisect for the last boundary at or before the token, which skips empty sequences.
        sequence = tl.zeros_like(tokens.flat)
        candidates = sequences.number
        while candidates > 1:
            half = candidates // 2
            boundary = tl.load(element(batch.cu_seqlens, sequence + half))
            sequence = tl.where(boundary <= tokens.flat, sequence + half, sequence)
            candidates -= half
        index = tokens.flat.to(tl.int64) - tl.load(element(batch.cu_seqlens, sequence))
    return sequence, index
